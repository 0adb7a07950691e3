"""Measures the predictors of generalisation with which ED is compared, such as sharpness."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ed_jax import measures
from ed_jax.config.keys import Settings
from ed_jax.config.load import fields_of
from ed_jax.data import sources
from ed_jax.data.images import ImagePipeline
from ed_jax.data.loader import Unaugmented
from ed_jax.runs import signals
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.task import Task, Variables


@dataclasses.dataclass(frozen=True)
class PredictorSettings:
    """How the rival predictors are measured. The fields are the config's `measure.*` keys."""

    sharpness_radii: tuple[float, ...]
    adaptive_radii: tuple[float, ...]
    examples: int
    batch_size: int
    normalize_logits: bool

    @classmethod
    def of(cls, config: Settings) -> "PredictorSettings":
        """Reads the settings from a run's config."""
        return cls(**fields_of(cls, config.measure))


def read_examples(
    source: sources.Source, pipeline: ImagePipeline, rows: Iterable[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Reads some rows of a source, as an array of inputs and an array of labels."""
    inputs, labels = zip(*(pipeline.read(source, row) for row in rows), strict=True)
    return np.stack(inputs), np.stack(labels)


def measure_rivals(
    task: Task, variables: Variables, data: Unaugmented, settings: PredictorSettings, seed: int
) -> dict[str, float]:
    """Measures every predictor that is not a form of ED, on a sample of the data."""
    source = sources.sample(data.source, settings.examples)
    batch_size = min(settings.batch_size, len(source))
    num_batches = len(source) // batch_size
    inputs, labels = read_examples(source, data.pipeline, range(num_batches * batch_size))
    keys = jax.random.split(jax.random.key(seed), num_batches)

    figures = {"l2_norm": float(measures.l2_norm(variables["params"]))}
    figures |= _example_figures(task, variables, inputs, labels, keys)

    # Sharpness is measured for each divisor of the logits, whose suffix goes into its name.
    logit_divisors = {"": 1.0}
    margin = figures.get("logit_margin")
    if margin:  # The rivals get the same division as the ranking form of ED.
        logit_divisors["_over_margin"] = margin
        for name in ("jacobian_norm", "logit_spread"):
            figures[f"{name}_over_margin"] = figures[name] / margin

    batches = np.random.RandomState(seed).permutation(len(labels)).reshape(num_batches, batch_size)
    sharpness = functools.partial(_batch_sharpness, task, settings.normalize_logits, variables)
    for adaptive, radii in ((False, settings.sharpness_radii), (True, settings.adaptive_radii)):
        kind = "adaptive_sharpness" if adaptive else "sharpness"
        for radius, (suffix, divisor) in itertools.product(radii, logit_divisors.items()):
            values = []
            for rows, key in zip(batches, keys, strict=True):
                value = sharpness(inputs[rows], labels[rows], key, float(radius), adaptive, divisor)
                values.append(np.asarray(value))
                signals.poll()
            figures |= _mean_and_stderr(f"{kind}{suffix}_{radius:g}", np.array(values))
    return figures


def _example_figures(
    task: Task, variables: Variables, inputs: np.ndarray, labels: np.ndarray, keys: jax.Array
) -> dict[str, float]:
    """Averages the predictors that have a value for each example, in one batch for each key."""
    # Mixup accuracy mixes examples of one class, so the batches are sorted by class.
    first_labels = labels.reshape(len(labels), -1)[:, 0]
    batches = np.argsort(first_labels, kind="stable").reshape(len(keys), -1)
    results = []
    for rows, key in zip(batches, keys, strict=True):
        signals.poll()
        values = _example_predictors(task, variables, inputs[rows], labels[rows], key)
        results.append(jax.device_get(values))

    figures: dict[str, float] = {}
    for name in results[0]:
        figures |= _mean_and_stderr(name, np.concatenate([result[name] for result in results]))
    return figures


def _mean_and_stderr(name: str, values: np.ndarray) -> dict[str, float]:
    """Returns the entries `name` and `name_stderr` for the values that are not NaN."""
    values = values[~np.isnan(values)]
    mean = float(values.mean()) if len(values) else math.nan
    stderr = float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return {name: mean, f"{name}_stderr": stderr}


@functools.partial(jax.jit, static_argnames="task")
def _example_predictors(
    task: Task, variables: Variables, inputs: jax.Array, labels: jax.Array, key: jax.Array
) -> dict[str, jax.Array]:
    points = task.points(variables, inputs)
    f = functools.partial(task.predict, variables)
    predictors = {"jacobian_norm": measures.jacobian_norms(f, points, key)}
    if isinstance(task, Classification):
        predictors["mixup_accuracy"] = measures.mixup_hits(f, points, labels)
        logits = f(points)
        top_two, _ = jax.lax.top_k(logits, 2)
        predictors["logit_margin"] = top_two[:, 0] - top_two[:, 1]
        predictors["logit_spread"] = logits.std(axis=1)
    return predictors


@functools.partial(jax.jit, static_argnames=("task", "normalize"))
def _batch_sharpness(
    task: Task,
    normalize: bool,
    variables: Variables,
    inputs: jax.Array,
    labels: jax.Array,
    key: jax.Array,
    radius: ArrayLike,
    adaptive: ArrayLike,
    logit_divisor: ArrayLike,
) -> jax.Array:
    task = task.for_scan()

    def loss(params: Any) -> jax.Array:
        perturbed = {**variables, "params": params}
        logits = task.predict(perturbed, task.points(perturbed, inputs)) / logit_divisor
        if normalize:
            logits = measures.normalize_logits(logits)
        return task.metrics(logits, labels)["loss"].mean()

    return measures.sharpness(loss, variables["params"], key, radius, adaptive=adaptive)
