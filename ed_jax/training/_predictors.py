"""ED and its rivals for a task's model, measured on unaugmented training data."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ed_jax import measures
from ed_jax.config._overrides import fields_of
from ed_jax.config._settings import Settings
from ed_jax.core.config import EDConfig
from ed_jax.core.estimate import EDEstimate
from ed_jax.core.measure import measure_ed
from ed_jax.data import sources
from ed_jax.data.transforms.batches import Unaugmented
from ed_jax.runs import signals
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.task import Embed, Predict, Task, Variables

# Every checkpoint of every run on the same data is measured on the same paths.
MEASURE_SEED = 0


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
        return cls(**fields_of(cls, config.measure))


def task_ed(
    task: Task, variables: Variables, data: Unaugmented, config: EDConfig, **options: Any
) -> EDEstimate:
    """ED without anchors, in the space where the task draws paths. Options as for `measure_ed`."""
    key, options = jax.random.key(MEASURE_SEED), {"transform": signals.polled, **options}
    return measure_ed(
        Predict(task), variables, data, key, config=config, embed=Embed(task), **options
    )


def ed_figures(estimate: EDEstimate) -> dict[str, float]:
    return {
        "ed": float(estimate.mean),
        "ed_stderr": float(estimate.stderr),
        "ed_residual": float(estimate.residual),
        "ed_tail": float(estimate.tail),
    }


def all_predictors(
    task: Task,
    variables: Variables,
    data: Unaugmented,
    estimate: EDEstimate,
    rivals: PredictorSettings,
    **options: Any,
) -> dict[str, float]:
    """ED's four forms and every rival, with standard errors. `estimate` is one of the forms."""
    found: dict[str, float] = {}
    for output, normalize in itertools.product(dict.fromkeys((task.output, "raw")), (False, True)):
        config = dataclasses.replace(estimate.config, output=output, normalize=normalize)
        known = config == estimate.config
        form = estimate if known else task_ed(task, variables, data, config, **options)
        name = f"ed_{output}{'_normalized' if normalize else ''}"
        found |= {name: float(form.mean), f"{name}_stderr": float(form.stderr)}
    with jax.default_matmul_precision("highest"):
        return found | _rivals(task, variables, data, rivals)


def _rivals(
    task: Task, variables: Variables, data: Unaugmented, rivals: PredictorSettings
) -> dict[str, float]:
    source = sources.sample(data.source, rivals.examples)
    size = min(rivals.batch_size, len(source))
    count = len(source) // size
    examples = [data.pipeline.read(source, index) for index in range(count * size)]
    inputs, labels = (np.stack(column) for column in zip(*examples, strict=True))
    keys = jax.random.split(jax.random.key(MEASURE_SEED), count)

    found = {"l2_norm": float(measures.l2_norm(variables["params"]))}
    by_class = np.argsort(labels.reshape(len(labels), -1)[:, 0], kind="stable").reshape(count, size)
    local = [
        jax.device_get(_local(task, variables, inputs[rows], labels[rows], signals.polled(key)))
        for rows, key in zip(by_class, keys, strict=True)
    ]
    for name in local[0]:
        found |= _mean(name, np.concatenate([batch[name] for batch in local]))
    batches = np.random.RandomState(MEASURE_SEED).permutation(by_class.size).reshape(count, size)
    for adaptive, radii in ((False, rivals.sharpness_radii), (True, rivals.adaptive_radii)):
        for radius in radii:
            measure = functools.partial(_sharpness, task, rivals.normalize_logits, variables)
            values = [
                signals.polled(
                    np.asarray(measure(inputs[i], labels[i], key, float(radius), adaptive))
                )
                for i, key in zip(batches, keys, strict=True)
            ]
            found |= _mean(f"{'adaptive_' * adaptive}sharpness_{radius:g}", np.array(values))
    return found


def _mean(name: str, values: np.ndarray) -> dict[str, float]:
    values = values[~np.isnan(values)]
    mean = float(values.mean()) if len(values) else math.nan
    stderr = float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return {name: mean, f"{name}_stderr": stderr}


@functools.partial(jax.jit, static_argnames="task")
def _local(
    task: Task, variables: Variables, inputs: jax.Array, labels: jax.Array, key: jax.Array
) -> dict[str, jax.Array]:
    points, f = Embed(task)(variables, inputs), functools.partial(task.predict, variables)
    found = {"jacobian_norm": measures.jacobian_norms(f, points, key)}
    if isinstance(task, Classification):
        found["mixup_accuracy"] = measures.mixup_hits(f, points, labels)
    return found


@functools.partial(jax.jit, static_argnames=("task", "normalize"))
def _sharpness(
    task: Task,
    normalize: bool,
    variables: Variables,
    inputs: jax.Array,
    labels: jax.Array,
    key: jax.Array,
    radius: ArrayLike,
    adaptive: ArrayLike,
) -> jax.Array:
    task = task.for_scan()

    def loss(params: Any) -> jax.Array:
        moved = {**variables, "params": params}
        logits = task.predict(moved, Embed(task)(moved, inputs))
        logits = measures.normalize_logits(logits) if normalize else logits
        return task.metrics(logits, labels)["loss"].mean()

    return measures.sharpness(loss, variables["params"], key, radius, adaptive=adaptive)
