"""Scores a model on data, and summarises a run's scores in a line."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from ed_jax import plots
from ed_jax.calibration import SCALED_SCORES, fit_temperature
from ed_jax.config.keys import Settings
from ed_jax.data import sources
from ed_jax.data.extra_tests import ExtraTest, Groups
from ed_jax.data.images import ImagePipeline
from ed_jax.data.loader import Batch, evaluation_batches
from ed_jax.runs import signals
from ed_jax.runs.loop import Scores
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.problem import Problem
from ed_jax.tasks.task import Task, Variables
from ed_jax.training import sharding

JACKKNIFE_FILE = "jackknife.json"
_JACKKNIFE_GROUPS = 50
_MAX_CALIBRATION_EXAMPLES = 10_000


@functools.partial(jax.jit, static_argnames=("task", "groups", "mesh"))
def _batch_metrics(
    task: Task,
    variables: Variables,
    batch: Batch,
    temperature: float,
    groups: Groups,
    mesh: Mesh | None,
) -> dict[str, Any]:
    """Returns each example's metrics, outputs, label and mask. A `mesh` gives all to each host.

    If a test set has other classes than the model, `groups` lists the model's classes for each.
    """
    outputs = task.predict(variables, task.points(variables, batch["inputs"]))
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    if groups:
        # A group's logit is the largest of its members'. Repeating members fills the short groups.
        widest = max(len(group) for group in groups)
        members = np.array([np.resize(group, widest) for group in groups])
        outputs = outputs[:, members].max(axis=2)
    metrics = task.metrics_at(outputs, batch["labels"], temperature)
    result = {"metrics": metrics, "outputs": (outputs, batch["labels"]), "mask": batch["mask"]}
    if mesh is None:
        return result
    return jax.lax.with_sharding_constraint(result, sharding.replicated(mesh))


def example_metrics(
    task: Task,
    variables: Variables,
    batches: Iterable[Any],
    groups: Groups = (),
    temperature: float = 1.0,
) -> dict[str, np.ndarray]:
    """Returns `Task.metrics_at` of every example in some masked batches, on every host.

    `groups` maps the logits to a test set's classes, as `ExtraTest` describes.
    """
    return _collect("metrics", task, variables, batches, groups, temperature)


def _collect(
    part: str,
    task: Task,
    variables: Variables,
    batches: Iterable[Any],
    groups: Groups = (),
    temperature: float = 1.0,
) -> Any:
    """Joins one `part` of what `_batch_metrics` returns over the batches, without their padding."""
    results = []
    for batch in batches:
        is_local = getattr(batch["mask"], "is_fully_addressable", True)
        mesh = None if is_local else batch["mask"].sharding.mesh
        result = _batch_metrics(task, variables, batch, temperature, groups, mesh)
        results.append((result[part], result["mask"]))
        jax.block_until_ready(results[-2:-1])  # Keeps unprocessed batches from piling up.
        signals.poll()
    arrays, mask = jax.tree.map(lambda *x: np.concatenate(x), *jax.device_get(results))
    return jax.tree.map(lambda x: x[mask.astype(bool)], arrays)


def source_metrics(
    task: Task,
    variables: Variables,
    source: sources.Source,
    pipeline: ImagePipeline,
    rows_per_device: int,
    temperature: float = 1.0,
) -> dict[str, np.ndarray]:
    """Returns `Task.metrics` of every example in a source, computed on this host's devices."""
    mesh = sharding.data_mesh(jax.local_devices())
    size = rows_per_device * mesh.size
    batches = evaluation_batches(source, pipeline, sharding.by_row(mesh), batch_size=size)
    variables = jax.device_put(variables, sharding.replicated(mesh))
    return example_metrics(task, variables, batches, temperature=temperature)


def summarize(task: Task, metrics: Mapping[str, Any], scores: Sequence[str]) -> dict[str, Any]:
    """Computes the named `scores` from each example's metrics, and adds the count of `examples`."""
    all_scores = task.scores(metrics)
    return {name: all_scores[name] for name in scores} | {"examples": len(metrics["loss"])}


def jackknife(
    task: Task, metrics: Mapping[str, np.ndarray], scores: Sequence[str], linked: Any = None
) -> dict[str, list[float]]:
    """Computes each score with each of 50 groups of examples left out in turn.

    The groups are the same for every run. The spread of the values tells how much a score, or a
    difference between runs, owes to the sample. Examples with the same number in `linked`, as in
    `Dataset.groups`, are left out together.
    """
    if linked is None:
        linked = np.arange(len(metrics["loss"]))
    num_units = linked.max() + 1
    if num_units <= 1:  # Leaving it out would leave nothing to score.
        return {name: [] for name in scores}

    groups = sources.fixed_order(num_units)[linked] % _JACKKNIFE_GROUPS
    replicates = task.jackknife_scores(metrics, np.unique(groups, return_inverse=True)[1])
    return {name: [replicate[name] for replicate in replicates] for name in scores}


class Scorer:
    """Scores a run's model on its splits, under names such as `validation_accuracy`."""

    def __init__(self, config: Settings, problem: Problem, mesh: Mesh) -> None:
        self._settings = config.eval
        self._problem = problem
        self._mesh = mesh
        self._batch_size = config.eval.batch_size or config.train.batch_size
        # Each example's metrics by split, from the last time that the split was scored.
        self._latest_metrics: dict[str, dict[str, np.ndarray]] = {}

    def temperature(self, variables: Variables) -> float | None:
        """Fits a classifier's temperature on the validation split. Other tasks have none."""
        if not isinstance(self._problem.task, Classification):
            return None
        validation = self._problem.dataset.splits.get("validation")
        if validation is None:
            return 1.0
        examples = sources.sample(validation, _MAX_CALIBRATION_EXAMPLES)
        return float(fit_temperature(*self.outputs_and_labels(variables, examples)))

    def outputs_and_labels(
        self, variables: Variables, source: sources.Source
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the model's outputs for every example of a source, and their labels."""
        return _collect("outputs", self._problem.task, variables, self._batches(source))

    def during_training(
        self, variables: Variables, briefly: bool = False, temperature: float | None = None
    ) -> Scores:
        """Scores training and validation examples, or `briefly` only one training batch."""
        count = self._batch_size if briefly else self._settings.train_examples
        training_sample = sources.sample(self._problem.dataset.splits["train"], count)
        scores = self.on(variables, {"train": training_sample})
        return scores if briefly else scores | self.on_validation(variables, temperature)

    def on_validation(self, variables: Variables, temperature: float | None = None) -> Scores:
        """Scores the validation splits. A `temperature` is listed among the scores."""
        scores = self.on(variables, self._splits_named("validation"), temperature)
        return scores if temperature is None else scores | {"temperature": temperature}

    def on_tests(self, variables: Variables, temperature: float | None = None) -> Scores:
        """Scores every test set. The extra sets also get their mean, unless one is absent."""
        problem = self._problem
        extra_tests = {f"test_{name}": test for name, test in problem.extra_tests.items() if test}
        scores = self.on(variables, self._splits_named("test") | extra_tests, temperature)
        if extra_tests and not problem.absent_tests:
            main_score = problem.task.main_score
            values = [scores[f"{split}_{main_score}"] for split in extra_tests]
            scores[f"test_extra_mean_{main_score}"] = statistics.fmean(values)
        return scores

    def along_interpolation(self, first: Variables, last: Variables) -> list[Scores]:
        """Scores `(1 − share) · first + share · last` on held-out data (Wortsman et al. 2022)."""
        num_steps = self._settings.interpolation_steps
        rows = []
        for step in range(num_steps + 1):
            share = step / num_steps
            blend = optax.incremental_update(last, first, share)
            rows.append({"share": share, **self.on_validation(blend), **self.on_tests(blend)})
        return rows

    def on(
        self, variables: Variables, splits: Mapping[str, Any], temperature: float | None = None
    ) -> Scores:
        """Scores the given splits, each of which is a source or an `ExtraTest`.

        Without a `temperature`, the scores after temperature scaling are left out.
        """
        task = self._problem.task
        names = self._problem.dataset.scores
        if temperature is None:
            names = tuple(name for name in names if name not in SCALED_SCORES)
        scores: Scores = {}
        for split, data in splits.items():
            source, groups, border = data if isinstance(data, ExtraTest) else ExtraTest(data)
            batches = self._batches(source, border)
            metrics = example_metrics(task, variables, batches, groups, temperature or 1.0)
            self._latest_metrics[split] = metrics
            for name, value in summarize(task, metrics, names).items():
                scores[f"{split}_{name}"] = value
        return scores

    def _batches(self, source: sources.Source, border: int = 0) -> Iterable[Any]:
        batch_size = math.ceil(self._batch_size / self._mesh.size) * self._mesh.size
        pipeline = dataclasses.replace(self._problem.pipeline, border=border)
        by_row = sharding.by_row(self._mesh)
        return evaluation_batches(source, pipeline, by_row, batch_size=batch_size)

    def left_out(self) -> dict[str, list[float]]:
        """Returns the `jackknife` of each held-out split, as that split was last scored."""
        dataset = self._problem.dataset
        replicates = {}
        for split, metrics in self._latest_metrics.items():
            if split == "train":
                continue
            linked = dataset.groups.get(split)
            by_score = jackknife(self._problem.task, metrics, dataset.scores, linked)
            replicates.update({f"{split}_{name}": values for name, values in by_score.items()})
        return replicates

    def _splits_named(self, prefix: str) -> dict[str, Any]:
        splits = self._problem.dataset.splits
        return {name: source for name, source in splits.items() if name.startswith(prefix)}


def describe_ed(results: Scores) -> str:
    """Returns the measured ED as text to append to a summary, or nothing if there is none."""
    return f" ED {results['ed']:.3f} ± {results['ed_stderr']:.3f}." if "ed" in results else ""


def summary(score: str, results: Scores) -> str:
    """Describes a supervised run's results in a line. `score` is the name of the main score."""
    by_split = []
    for name, value in results.items():
        is_another_score = name == "mixup_accuracy" or name.endswith(
            (f"_balanced_{score}", f"_scaled_{score}")
        )
        if name.endswith(f"_{score}") and not is_another_score:
            split = name.removesuffix(f"_{score}")
            by_split.append(f"{split} {plots.format_score(score, value)}")

    text = f"{plots.score_title(score)} after {results['step']:,} steps: {', '.join(by_split)}."
    text += _describe_further_scores(results)
    text += describe_ed(results)
    if results.get("absent_tests"):
        text += f" Absent test sets: {', '.join(results['absent_tests'])}."
    return text


def _describe_further_scores(results: Scores) -> str:
    if "test_r2" in results:
        return f" Test MAE {results['test_mae']:.4g}, R² {results['test_r2']:.3f}."
    if "test_matthews" in results:
        of_class = f" (of {results['f1_class']})" if "f1_class" in results else ""
        matthews = results["test_matthews"]
        return f" Test F1 {results['test_f1']:.2%}{of_class}, Matthews {matthews:.3f}."
    if "test_f1" in results:
        return f" Test F1 {results['test_f1']:.2%}."
    return ""
