"""The model and the data that a report is about."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError
from ed_jax.core.measuring import sizes
from ed_jax.core.measuring.configs import ByOutput, OutputConfigs
from ed_jax.core.measuring.devices import Placement, place_model
from ed_jax.core.measuring.examples import Examples
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.models import HostModel, Model, ModelFn, Survey, TracedModel


class Subject:
    """A model and its data, with the further `options` of `measure_ed`."""

    def __init__(
        self, apply_fn: ModelFn, params: Any, source: Any, options: Mapping[str, Any]
    ) -> None:
        self.apply_fn, self.params, self.source, self.options = apply_fn, params, source, options
        self.chunk_size = options.get("chunk_size", sizes.DEFAULT_CHUNK_SIZE)
        self.examples = Examples(
            source,
            options.get("where"),
            options.get("context"),
            options.get("transform"),
            floats=options.get("embed") is None,
        )
        self._on_host = options.get("on_host", False)

    def output_names(self, chosen: str | None) -> tuple[list[Any], Any]:
        """The names of the model's outputs, and that of the one which the page is about.

        It is the `chosen` one, or `logits`, or the one that the model computes last.
        """
        with place_model(self.params, self.options.get("devices"), self._on_host) as placement:
            depths = self._survey(self._model(EDConfig()), placement).depths
        names = list(depths)
        if chosen is not None and chosen not in names:
            returned = "one array" if names == [None] else names
            raise InputError(f"output_name is {chosen!r}, but the model returns {returned}.")
        if chosen is not None or "logits" in names:
            return names, chosen or "logits"
        deepest = [name for name in names if depths[name] == max(depths.values())]
        if len(deepest) > 1:
            raise InputError(
                f"The model returns {names}, and the page is about one of them. Choose it with "
                "output_name=, or call it logits."
            )
        return names, deepest[0]

    def outputs(
        self, name: Any, config: EDConfig, numbers: np.ndarray, pairs: np.ndarray, alphas: Any
    ) -> sizes.PathOutputs:
        """One output at the same nodes of some paths, at the positions that were measured."""
        model, parts, program = self._model(config), [], None
        with place_model(self.params, self.options.get("devices"), self._on_host) as placement:
            numbers_per_point = self._survey(model, placement).numbers_per_point
            chunk_size = sizes.points_at_once(self.chunk_size, numbers_per_point)
            size = sizes.paths_at_once(chunk_size, len(alphas), len(numbers))
            effort = sizes.effort_for(len(numbers) * len(alphas), numbers_per_point)
            nodes = np.tile(np.asarray(alphas, np.float32), (size, 1))

            def evaluate(params: Any, group: Group) -> ByOutput:
                return model.outputs(params, group, chunk_size)[name]

            for start in range(0, len(numbers), size):
                filled_up = np.resize(numbers[start : start + size], size)
                group = self.examples.group(filled_up, nodes, pairs[filled_up])
                group = placement.replicate(group)
                program = program or placement.program(evaluate, group, effort, path_by_path=False)
                parts.append(jax.device_get(program(placement.params, group)))
        outputs = jax.tree.map(lambda *x: np.concatenate(x)[: len(numbers)], *parts)
        dtype = np.promote_types(outputs.values.dtype, np.float32)
        return outputs._replace(values=outputs.values.astype(dtype))

    def _model(self, config: EDConfig) -> Model:
        configs = OutputConfigs(dataclasses.replace(config, output="raw"))
        embed, precision = self.options.get("embed"), self.options.get("precision", "highest")
        kind = HostModel if self._on_host else TracedModel
        return kind(self.apply_fn, embed, configs, precision)

    def _survey(self, model: Model, placement: Placement) -> Survey:
        one_point = self.examples.group(np.arange(1), np.zeros((1, 1), "f4"), np.zeros((1, 2), int))
        return model.survey(placement.params, placement.replicate(one_point), chunk_size=1)
