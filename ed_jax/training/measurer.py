"""Measures the ED of a task's model, and its rival predictors, on unaugmented training data."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ed_jax.config.keys import Settings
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
from ed_jax.tasks.task import Task, Variables
from ed_jax.training.rivals import PredictorSettings, measure_rivals, read_examples

# Every checkpoint of every run on the same data is measured on the same paths.
MEASURE_SEED = 0
# The forms of ED that one pass measures, by their names in the log.
Forms = dict[str, EDConfig]


class Measurer:
    """Measures ED without anchors, and its rivals, for a task's model in float32.

    Attributes:
      whole: whether all the data goes to one device, into a program that all such runs share.
    """

    whole = False

    def __init__(self, config: Settings, task: Task, data: Unaugmented) -> None:
        self._config = config
        self._task = task.in_float32()
        self._data = data
        self._method = method_config(config, "measure") if config.measure.num_paths else None
        self._pairs = self._draw_pairs() if self._method else None

    def estimate(self, variables: Variables, forms: Forms, **options: Any) -> dict[str, EDEstimate]:
        """Estimates several forms of ED in one pass. Further options go to `measure_ed`."""
        source = self._data.source
        if self.whole and isinstance(source, sources.ArraySource):
            chunk_size = self._config.measure.chunk_size
            estimates = _estimate_in_memory(
                self._task, chunk_size, variables, source.inputs, self._pairs, forms
            )
            if all(np.isfinite(estimate.mean) for estimate in estimates.values()):
                return estimates
            # An estimate is not finite. Measuring it again with `measure_ed` tells the user why.
        return measure_ed(
            functools.partial(_outputs_for_each_form, self._task, tuple(forms)),
            variables,
            self._data,
            jax.random.key(MEASURE_SEED),
            pairs=self._pairs,
            config=forms,
            transform=signals.polled,
            **self.options,
            **options,
        )

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that `measure_ed` needs in order to measure `Task.above_paths`."""
        chunk_size = self._config.measure.chunk_size
        return {"embed": functools.partial(_embed, self._task), "chunk_size": chunk_size}

    def forms(self, ranking: bool = False, rivals: bool = False) -> Forms:
        """Returns the forms of ED to measure. The one that the config describes is named `ed`.

        `ranking` adds the form that ranks models. `rivals` adds that too, and the paper's four
        forms, each with and without PCA.
        """
        method = self._method
        assert method
        forms = {"ed": method}
        if ranking or rivals:
            forms["ed_ranking"] = method.ranking_beside(self._task.output)
        if rivals:
            forms |= _paper_forms(method, self._task.output)
        return forms

    def figures(self, variables: Variables, last: bool) -> dict[str, float]:
        """Measures what an evaluation reports. The rivals may be due only at a run's `last` one."""
        if self._method is None:
            return {}
        local_variables = jax.tree.map(lambda x: x.addressable_data(0), variables)
        when = self._config.measure.predictors
        rivals_due = when == "always" or (when == "final" and last)
        rivals = self.rivals(local_variables) if rivals_due else {}
        forms = self.forms(rivals=rivals_due)
        try:
            return ed_figures(self.estimate(local_variables, forms, progress=False)) | rivals
        except RoundingError as error:  # The model is sound, and goes on training.
            warnings.warn(f"ED was not measured. {error}", stacklevel=1)
            names = ["ed_residual", "ed_tail", *forms, *(f"{form}_stderr" for form in forms)]
            return dict.fromkeys(names, math.nan) | rivals

    def rivals(self, variables: Variables) -> dict[str, float]:
        """Measures every predictor that is not a form of ED, with standard errors."""
        settings = PredictorSettings.of(self._config)
        with jax.default_matmul_precision("highest"):
            return measure_rivals(self._task, variables, self._data, settings, MEASURE_SEED)

    def _draw_pairs(self) -> np.ndarray | None:
        """Returns the rows that the rule `measure.pairs` joins, among `measure.examples` rows."""
        rule = pairing_rule(self._config, "measure")
        if rule is None:
            return None
        measure = self._config.measure
        rows = sources.fixed_order(len(self._data))[: measure.examples]
        inputs, labels = read_examples(self._data.source, self._data.pipeline, rows.tolist())
        key = jax.random.key(MEASURE_SEED)
        pairs = rule(self._task.prepare(inputs), jax.numpy.asarray(labels), key, measure.num_paths)
        return rows[np.asarray(checked_pairs(pairs, len(rows))[0])]


def _paper_forms(method: EDConfig, task_output: str) -> Forms:
    """Varies a method over activated or raw outputs, over normalising, and over PCA."""
    outputs = ["raw"] if task_output == "raw" else [task_output, "raw"]
    forms = {}
    for output, normalize, pca_dim in itertools.product(
        outputs, (False, True), (method.pca_dim, 0)
    ):
        name = f"ed_{output}"
        if normalize:
            name += "_normalized"
        if pca_dim != method.pca_dim:
            name += "_no_pca"
        forms[name] = dataclasses.replace(
            method, output=output, normalize=normalize, pca_dim=pca_dim
        )
    return forms


def _embed(task: Task, variables: Variables, inputs: Any) -> Any:
    """Maps inputs to the layer in which the task draws its paths."""
    return task.below_paths(variables, task.points(variables, inputs))


def _outputs_for_each_form(
    task: Task, names: tuple[str, ...], variables: Variables, points: Any
) -> dict[str, Any]:
    return dict.fromkeys(names, task.above_paths(variables, points))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _estimate_in_memory(
    task: Task, chunk_size: int, variables: Variables, inputs: Any, pairs: Any, forms: Forms
) -> dict[str, EDEstimate]:
    return estimate_ed(
        functools.partial(_outputs_for_each_form, task, tuple(forms)),
        variables,
        inputs,
        jax.random.key(MEASURE_SEED),
        pairs=pairs,
        config=forms,
        embed=functools.partial(_embed, task),
        chunk_size=chunk_size,
    )


def ed_figures(estimates: Mapping[str, EDEstimate]) -> dict[str, float]:
    """Turns the estimates of `Measurer.forms` into entries of a run's log and results."""
    main = estimates["ed"]
    figures = {"ed_residual": float(main.residual), "ed_tail": float(main.tail)}
    for name, estimate in estimates.items():
        figures[name] = float(estimate.mean)
        figures[f"{name}_stderr"] = float(estimate.stderr)
    return figures
