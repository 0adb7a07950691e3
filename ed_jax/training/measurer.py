"""ED and its rivals for a task's model, measured on unaugmented training data."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ed_jax import measures
from ed_jax.config.keys import Settings
from ed_jax.config.load import fields_of
from ed_jax.config.parts import method_config, pairing_rule
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import RoundingError
from ed_jax.core.measuring.estimate import EDEstimate
from ed_jax.core.measuring.from_source import measure_ed
from ed_jax.core.measuring.in_memory import estimate_ed
from ed_jax.core.pairs import checked_pairs
from ed_jax.data import sources
from ed_jax.data.loader import Unaugmented
from ed_jax.runs import signals
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.task import Task, Variables

# Every checkpoint of every run on the same data is measured on the same paths.
MEASURE_SEED = 0
Forms = dict[str, EDConfig]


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
        """Those of a run."""
        return cls(**fields_of(cls, config.measure))


class Measurer:
    """ED without anchors, and its rivals, of a task's model in float32.

    Attributes:
      whole: whether the data goes to one device, and into a program that all such runs share.
    """

    whole = False

    def __init__(self, config: Settings, task: Task, data: Unaugmented) -> None:
        self._config, self._task, self._data = config, task.in_float32(), data
        self._method = method_config(config, "measure") if config.measure.num_paths else None
        self._pairs = self._draw_pairs() if self._method else None

    def estimate(self, variables: Variables, forms: Forms, **options: Any) -> dict[str, EDEstimate]:
        """Several forms from one pass. The options are those of `measure_ed`."""
        task, size, source = self._task, self._config.measure.chunk_size, self._data.source
        if self.whole and isinstance(source, sources.ArraySource):
            found = _estimate(task, size, variables, source.inputs, self._pairs, forms)
            if all(
                np.isfinite(form.mean) for form in found.values()
            ):  # Else `measure_ed` says why.
                return found
        apply_fn = functools.partial(_for_each, task, tuple(forms))
        options |= {"pairs": self._pairs, "config": forms, "transform": signals.polled}
        key = jax.random.key(MEASURE_SEED)
        return measure_ed(apply_fn, variables, self._data, key, **self.options, **options)

    @property
    def options(self) -> dict[str, Any]:
        """With which `measure_ed` takes `Task.above_paths`."""
        size = self._config.measure.chunk_size
        return {"embed": functools.partial(_embed, self._task), "chunk_size": size}

    def forms(self, ranking: bool = False, rivals: bool = False) -> Forms:
        """The config's as `ed`. The `rivals` are the paper's four, with and without PCA."""
        assert self._method
        method, found = self._method, {"ed": self._method}
        if ranking or rivals:
            found["ed_ranking"] = method.ranking_beside(self._task.output)
        choices = dict.fromkeys((self._task.output, "raw")), (False, True), (method.pca_dim, 0)
        for output, normalize, axes in itertools.product(*choices) if rivals else ():
            name = f"ed_{output}{'_normalized' * normalize}{'_no_pca' * (axes != method.pca_dim)}"
            found[name] = dataclasses.replace(
                method, output=output, normalize=normalize, pca_dim=axes
            )
        return found

    def figures(self, variables: Variables, last: bool) -> dict[str, float]:
        """What an evaluation during a run reports. The rivals may be due only at the `last`."""
        if self._method is None:
            return {}
        local = jax.tree.map(lambda x: x.addressable_data(0), variables)
        when = self._config.measure.predictors
        due = when == "always" or (when == "final" and last)
        rivals = self.rivals(local) if due else {}
        forms = self.forms(rivals=due)
        try:
            return ed_figures(self.estimate(local, forms, progress=False)) | rivals
        except RoundingError as error:  # The model is sound, and goes on training.
            warnings.warn(f"ED was not measured. {error}", stacklevel=1)
            names = ["ed_residual", "ed_tail", *forms, *(f"{form}_stderr" for form in forms)]
            return dict.fromkeys(names, math.nan) | rivals

    def rivals(self, variables: Variables) -> dict[str, float]:
        """Every predictor that is no form of ED, with standard errors."""
        with jax.default_matmul_precision("highest"):
            return _rivals(self._task, variables, self._data, PredictorSettings.of(self._config))

    def _draw_pairs(self) -> np.ndarray | None:
        """The rows that `measure.pairs` joins, among `measure.examples` of the data."""
        if (rule := pairing_rule(self._config, "measure")) is None:
            return None
        measure, data = self._config.measure, self._data
        rows = sources.fixed_order(len(data))[: measure.examples]
        inputs, labels = _stacked(data.pipeline.read(data.source, row) for row in rows.tolist())
        key = jax.random.key(MEASURE_SEED)
        pairs = rule(self._task.prepare(inputs), jax.numpy.asarray(labels), key, measure.num_paths)
        return rows[np.asarray(checked_pairs(pairs, len(rows))[0])]


def _embed(task: Task, variables: Variables, inputs: Any) -> Any:
    return task.below_paths(variables, task.points(variables, inputs))


def _for_each(task: Task, names: tuple[str, ...], variables: Variables, points: Any) -> Any:
    return dict.fromkeys(names, task.above_paths(variables, points))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _estimate(task: Task, size: int, variables: Any, data: Any, pairs: Any, forms: Forms) -> Any:
    options: Any = {"embed": functools.partial(_embed, task), "chunk_size": size, "pairs": pairs}
    apply_fn, key = functools.partial(_for_each, task, tuple(forms)), jax.random.key(MEASURE_SEED)
    return estimate_ed(apply_fn, variables, data, key, config=forms, **options)


def ed_figures(estimates: Mapping[str, EDEstimate]) -> dict[str, float]:
    """The entries of `Measurer.forms` in a run's log and results."""
    found = {f"ed_{name}": float(getattr(estimates["ed"], name)) for name in ("residual", "tail")}
    for name, estimate in estimates.items():
        found |= {name: float(estimate.mean), f"{name}_stderr": float(estimate.stderr)}
    return found


def _stacked(examples: Iterable[tuple[Any, Any]]) -> list[np.ndarray]:
    return [np.stack(column) for column in zip(*examples, strict=True)]


def _rivals(
    task: Task, variables: Variables, data: Unaugmented, rivals: PredictorSettings
) -> dict[str, float]:
    source = sources.sample(data.source, rivals.examples)
    size = min(rivals.batch_size, len(source))
    count = len(source) // size
    inputs, labels = _stacked(data.pipeline.read(source, index) for index in range(count * size))
    keys = jax.random.split(jax.random.key(MEASURE_SEED), count)

    found = {"l2_norm": float(measures.l2_norm(variables["params"]))}
    by_class = np.argsort(labels.reshape(len(labels), -1)[:, 0], kind="stable").reshape(count, size)
    local = [
        jax.device_get(_local(task, variables, inputs[rows], labels[rows], signals.polled(key)))
        for rows, key in zip(by_class, keys, strict=True)
    ]
    for name in local[0]:
        found |= _mean(name, np.concatenate([batch[name] for batch in local]))
    units = {"": 1.0}
    if found.get("logit_margin"):  # The rivals get the same division as the ranking form.
        units["_over_margin"] = found["logit_margin"]
        for name in ("jacobian_norm", "logit_spread"):
            found[f"{name}_over_margin"] = found[name] / found["logit_margin"]
    batches = np.random.RandomState(MEASURE_SEED).permutation(by_class.size).reshape(count, size)
    measure = functools.partial(_sharpness, task, rivals.normalize_logits, variables)
    for adaptive, radii in ((False, rivals.sharpness_radii), (True, rivals.adaptive_radii)):
        for radius, (how, unit) in itertools.product(radii, units.items()):
            values = [
                signals.polled(
                    np.asarray(measure(inputs[i], labels[i], key, float(radius), adaptive, unit))
                )
                for i, key in zip(batches, keys, strict=True)
            ]
            found |= _mean(f"{'adaptive_' * adaptive}sharpness{how}_{radius:g}", np.array(values))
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
    points, f = task.points(variables, inputs), functools.partial(task.predict, variables)
    found = {"jacobian_norm": measures.jacobian_norms(f, points, key)}
    if isinstance(task, Classification):
        found["mixup_accuracy"] = measures.mixup_hits(f, points, labels)
        top = jax.lax.top_k(logits := f(points), 2)[0]
        found |= {"logit_margin": top[:, 0] - top[:, 1], "logit_spread": logits.std(axis=1)}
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
    unit: ArrayLike,
) -> jax.Array:
    task = task.for_scan()

    def loss(params: Any) -> jax.Array:
        moved = {**variables, "params": params}
        logits = task.predict(moved, task.points(moved, inputs)) / unit
        logits = measures.normalize_logits(logits) if normalize else logits
        return task.metrics(logits, labels)["loss"].mean()

    return measures.sharpness(loss, variables["params"], key, radius, adaptive=adaptive)
