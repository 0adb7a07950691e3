"""The scores of a model on data."""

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
from ed_jax.config.keys import Settings
from ed_jax.data import sources
from ed_jax.data.extra_tests import ExtraTest, Groups
from ed_jax.data.images import ImagePipeline
from ed_jax.data.loader import Batch, evaluation_batches
from ed_jax.runs import signals
from ed_jax.runs.loop import Scores
from ed_jax.tasks.problem import Problem
from ed_jax.tasks.task import Task, Variables
from ed_jax.training import sharding

JACKKNIFE_FILE = "jackknife.json"
_JACKKNIFE_GROUPS = 50


@functools.partial(jax.jit, static_argnames=("task", "groups", "mesh"))
def _metrics(task: Task, variables: Variables, batch: Batch, groups: Groups, mesh: Any) -> Any:
    outputs = task.predict(variables, task.points(variables, batch["inputs"]))
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    if groups:
        widest = max(map(len, groups))
        outputs = outputs[:, np.array([np.resize(group, widest) for group in groups])].max(axis=2)
    found = task.metrics(outputs, batch["labels"]), batch["mask"]
    return jax.lax.with_sharding_constraint(found, sharding.replicated(mesh)) if mesh else found


def example_metrics(
    task: Task, variables: Variables, batches: Iterable[Any], groups: Groups = ()
) -> dict[str, np.ndarray]:
    """`Task.metrics` of every example in masked batches, on every host.

    `groups` maps the logits to a test set's classes, as `ExtraTest` describes.
    """
    parts = []
    for batch in batches:
        local = getattr(batch["mask"], "is_fully_addressable", True)
        mesh = None if local else batch["mask"].sharding.mesh
        parts.append(_metrics(task, variables, batch, groups, mesh))
        jax.block_until_ready(parts[-2:-1])  # Keeps unprocessed batches from piling up.
        signals.poll()
    metrics, mask = jax.tree.map(lambda *x: np.concatenate(x), *jax.device_get(parts))
    return {name: values[mask.astype(bool)] for name, values in metrics.items()}


def source_metrics(
    task: Task,
    variables: Variables,
    source: sources.Source,
    pipeline: ImagePipeline,
    rows_per_device: int,
) -> dict[str, np.ndarray]:
    """The same for a source, on this host's devices."""
    mesh = sharding.data_mesh(jax.local_devices())
    size = rows_per_device * mesh.size
    batches = evaluation_batches(source, pipeline, sharding.by_row(mesh), batch_size=size)
    return example_metrics(task, jax.device_put(variables, sharding.replicated(mesh)), batches)


def summarize(task: Task, metrics: Mapping[str, Any], scores: Sequence[str]) -> dict[str, Any]:
    """The `scores`, and the number of `examples`."""
    found = task.scores(metrics)
    return {**{name: found[name] for name in scores}, "examples": len(metrics["loss"])}


def jackknife(
    task: Task, metrics: Mapping[str, np.ndarray], scores: Sequence[str], linked: Any = None
) -> dict[str, list[float]]:
    """Each score without each of 50 groups of examples, which are the same for every run.

    Their spread tells how much a score, or a difference between runs, owes to the sample.
    Examples that are `linked`, as in `Dataset.groups`, are left out together.
    """
    linked = np.arange(len(metrics["loss"])) if linked is None else linked
    count = linked.max() + 1
    groups = sources.fixed_order(count)[linked] % _JACKKNIFE_GROUPS
    kept = (np.flatnonzero(groups != group) for group in (np.unique(groups) if count > 1 else ()))
    found = [task.scores({name: values[rows] for name, values in metrics.items()}) for rows in kept]
    return {name: [own[name] for own in found] for name in scores}


class Scorer:
    """A run's scores on its splits, under names such as `validation_accuracy`."""

    def __init__(self, config: Settings, problem: Problem, mesh: Mesh) -> None:
        self._eval, self._problem, self._mesh = config.eval, problem, mesh
        self._size = config.eval.batch_size or config.train.batch_size
        self._latest: dict[str, dict[str, np.ndarray]] = {}  # Each split's last example metrics.

    def during_training(self, variables: Variables, briefly: bool = False) -> Scores:
        """On training and validation examples, or `briefly` on one batch of the first."""
        count = self._size if briefly else self._eval.train_examples
        train = {"train": sources.sample(self._problem.dataset.splits["train"], count)}
        return self.on(variables, train if briefly else train | self._splits("validation"))

    def on_tests(self, variables: Variables) -> Scores:
        """On every test set. The further sets get their mean only if none is absent."""
        extra = {f"test_{name}": test for name, test in self._problem.extra_tests.items() if test}
        found, main = (
            self.on(variables, self._splits("test") | extra),
            self._problem.task.main_score,
        )
        if extra and not self._problem.absent_tests:
            found[f"test_extra_mean_{main}"] = statistics.fmean(found[f"{x}_{main}"] for x in extra)
        return found

    def along_interpolation(self, first: Variables, last: Variables) -> list[Scores]:
        """The held-out scores of `(1 − share) · first + share · last` (Wortsman et al. 2022)."""
        rows, count = [], self._eval.interpolation_steps
        for share in (step / count for step in range(count + 1)):
            blend = optax.incremental_update(last, first, share)
            found = self.on(blend, self._splits("validation")) | self.on_tests(blend)
            rows.append({"share": share, **found})
        return rows

    def on(self, variables: Variables, splits: Mapping[str, Any]) -> Scores:
        """On named sources or `ExtraTest`s."""
        task, devices, found = self._problem.task, self._mesh.size, Scores()
        size, by_row = math.ceil(self._size / devices) * devices, sharding.by_row(self._mesh)
        for split, data in splits.items():
            source, groups, border = data if isinstance(data, ExtraTest) else ExtraTest(data)
            pipeline = dataclasses.replace(self._problem.pipeline, border=border)
            batches = evaluation_batches(source, pipeline, by_row, batch_size=size)
            self._latest[split] = example_metrics(task, variables, batches, groups)
            own = summarize(task, self._latest[split], self._problem.dataset.scores)
            found |= {f"{split}_{name}": value for name, value in own.items()}
        return found

    def left_out(self) -> dict[str, list[float]]:
        """The `jackknife` of each held-out split, as it was last scored."""
        task, dataset = self._problem.task, self._problem.dataset
        return {
            f"{split}_{name}": values
            for split, metrics in self._latest.items()
            if split != "train"
            for name, values in jackknife(
                task, metrics, dataset.scores, dataset.groups.get(split)
            ).items()
        }

    def _splits(self, prefix: str) -> dict[str, Any]:
        return {k: v for k, v in self._problem.dataset.splits.items() if k.startswith(prefix)}


def describe_ed(results: Scores) -> str:
    """The measured ED, to follow a summary."""
    return f" ED {results['ed']:.3f} ± {results['ed_stderr']:.3f}." if "ed" in results else ""


def summary(score: str, results: Scores) -> str:
    """A supervised run's results in a line. `score` is the main one."""
    each = ", ".join(
        f"{name.removesuffix(f'_{score}')} {plots.format_score(score, value)}"
        for name, value in results.items()
        if name.endswith(f"_{score}") and name != "mixup_accuracy"
        if not name.endswith(f"_balanced_{score}")
    )
    text = f"{plots.score_title(score)} after {results['step']:,} steps: {each}."
    if "test_r2" in results:
        text += f" Test MAE {results['test_mae']:.4g}, R² {results['test_r2']:.3f}."
    elif "test_matthews" in results:
        named = f" (of {results['f1_class']})" if "f1_class" in results else ""
        text += (
            f" Test F1 {results['test_f1']:.2%}{named}, Matthews {results['test_matthews']:.3f}."
        )
    elif "test_f1" in results:
        text += f" Test F1 {results['test_f1']:.2%}."
    absent = ", ".join(results.get("absent_tests", ()))
    return text + describe_ed(results) + (f" Absent test sets: {absent}." if absent else "")
