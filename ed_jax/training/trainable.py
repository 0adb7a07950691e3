"""Which weights a run trains, and which it scores: freezing, LoRA and the moving average.

A run's state holds the model's variables, and these additions:

- With LoRA, each adapted layer in `params` also has the factors `lora_in` and `lora_out`.
- With a moving average, the collection `average` has it, for all that training changes.

`for_training` and `for_evaluation` turn them back into variables that the model takes.
"""

import dataclasses
import math
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from ed_jax import models
from ed_jax.config.keys import Settings
from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree
from ed_jax.models.frozen import Frozen, has_prefix
from ed_jax.tasks.task import Task, Variables

Path = tuple[str, ...]
_AVERAGE = "average"
_LORA_LAYERS = ("query", "key", "value", "attention_out", "mlp_in", "mlp_out")
_LORA_IN, _LORA_OUT = "lora_in", "lora_out"


@dataclasses.dataclass(frozen=True)
class Trainable:
    """The keys `model.freeze`, `model.lora_rank` and `optimizer.ema`, as pure functions."""

    frozen: Frozen = Frozen()
    lora_rank: int = 0
    ema: float = 0.0

    def start(self, variables: Variables, key: jax.Array) -> Variables:
        """Adds LoRA's factors and the moving average to a model's variables."""
        if self.lora_rank:
            params = variables["params"]
            variables = {**variables, "params": _overlay(params, self._new_factors(params, key))}
        if self.ema:
            variables = {**variables, _AVERAGE: jax.tree.map(_widened, self._averaged(variables))}
        return variables

    def trained(self, params: PyTree) -> PyTree:
        """Selects the parameters that get a gradient and an optimiser's state."""
        if not self.frozen:
            return params
        return _select(params, lambda path: path not in self.frozen or _is_factor(path))

    def for_training(self, variables: Variables, trained: PyTree) -> Variables:
        """Returns the model's variables, with these values for the `trained` parameters."""
        params = _overlay(variables["params"], trained)
        collections = {name: tree for name, tree in variables.items() if name != _AVERAGE}
        return {**collections, "params": _merge_factors(params) if self.lora_rank else params}

    def for_evaluation(self, variables: Variables) -> Variables:
        """Returns the model's variables as they are scored: averaged, and with LoRA merged."""
        if self.ema:
            variables = _overlay(variables, variables[_AVERAGE])
        return self.for_training(variables, {})

    def after_step(
        self,
        variables: Variables,
        trained: PyTree,
        statistics: PyTree,
        frozen_statistics: Container[Any],
        step: jax.Array,
    ) -> Variables:
        """Stores a step's new parameters and statistics, and moves the average towards them."""
        if self.frozen:
            statistics = _select(statistics, lambda path: path not in frozen_statistics)
        variables = _overlay(variables, {"params": trained, "batch_stats": statistics})
        if not self.ema:
            return variables
        # With Adam's correction, the starting weights have no share in the average.
        share = (1 - self.ema) / -jnp.expm1((step + 1) * math.log(self.ema))

        def move(average: jax.Array, new: jax.Array) -> jax.Array:
            if not jnp.issubdtype(new.dtype, jnp.floating):
                return new
            return average + share * (new - average)  # A frozen statistic stays, bit for bit.

        average = jax.tree.map(move, variables[_AVERAGE], self._averaged(variables))
        return {**variables, _AVERAGE: average}

    def _averaged(self, variables: Variables) -> Variables:
        trained = self.trained(variables["params"])
        return {"params": trained, "batch_stats": variables["batch_stats"]}

    def _new_factors(self, params: PyTree, key: jax.Array) -> PyTree:
        """Draws LoRA's factors. The second starts at 0, so that the model starts unchanged."""
        left_alone = Frozen(self.frozen.prefixes)
        kernels = {
            path[:-1]: array
            for path, array in traverse_util.flatten_dict(params).items()
            if path[-1] == "kernel" and path[-2] in _LORA_LAYERS and path not in left_alone
        }
        factors = {}
        for number, layer in enumerate(sorted(kernels)):
            fan_in, fan_out = kernels[layer].shape
            noise = jax.random.normal(jax.random.fold_in(key, number), (fan_in, self.lora_rank))
            factors[*layer, _LORA_IN, "kernel"] = noise.astype(jnp.float32) / fan_in**0.5
            factors[*layer, _LORA_OUT, "kernel"] = jnp.zeros((self.lora_rank, fan_out), jnp.float32)
        return traverse_util.unflatten_dict(factors)


def build_trainable(config: Settings, task: Task) -> Trainable:
    """Reads the keys that say what is trained."""
    if config.model.lora_rank and not isinstance(task.model, models.FUSABLE):
        raise InputError(
            f"model.lora_rank needs a built-in transformer, and the model is {config.model.name}; "
            "unset it, or use model.freeze."
        )
    names = [name.strip() for name in config.model.freeze.split(",") if name.strip()]
    head: Path = ()
    if "backbone" in names or config.model.lora_rank:
        head = ("head", "pooler") if getattr(task.model, "pooler_in_head", False) else ("head",)
    prefixes = tuple(name for name in names if name != "backbone")
    return Trainable(Frozen(prefixes, all_but=head), config.model.lora_rank, config.optimizer.ema)


def check_frozen(trainable: Trainable, params: PyTree) -> None:
    """Refuses a `model.freeze` that names no layer of the model, or leaves nothing to train."""
    frozen = trainable.frozen
    paths = list(traverse_util.flatten_dict(params))
    layers = f"The model's layers are: {', '.join(params)}."
    for prefix in frozen.prefixes:
        if not any(has_prefix(path, prefix) for path in paths):
            raise InputError(f"model.freeze names {prefix}, with which no path begins. {layers}")
    if frozen.all_but and "head" not in params:
        raise InputError(
            "model.freeze=backbone trains the layer named head, and the model has none. Rename its "
            f"last layer, or list the layers to freeze. {layers}"
        )
    if not trainable.lora_rank and all(path in frozen for path in paths):
        raise InputError("model.freeze leaves no parameter to train; freeze fewer layers.")


def _is_factor(path: Path) -> bool:
    return _LORA_IN in path or _LORA_OUT in path


def _merge_factors(params: PyTree) -> PyTree:
    """Adds the product of each layer's two factors to its kernel, and drops them."""
    if not isinstance(params, dict):
        return params
    if _LORA_IN not in params:
        return {name: _merge_factors(child) for name, child in params.items()}
    layer = dict(params)
    update = layer.pop(_LORA_IN)["kernel"] @ layer.pop(_LORA_OUT)["kernel"]
    return {**layer, "kernel": layer["kernel"] + update}


def _select(tree: PyTree, keep: Callable[[Path], bool]) -> PyTree:
    arrays = traverse_util.flatten_dict(tree)
    return traverse_util.unflatten_dict({path: x for path, x in arrays.items() if keep(path)})


def _overlay(tree: PyTree, changes: PyTree) -> PyTree:
    """Returns nested dicts with some arrays replaced or added. A replaced one keeps its type."""
    if not isinstance(changes, dict):
        return changes if tree is None else changes.astype(tree.dtype)
    tree = tree or {}
    return {**tree, **{name: _overlay(tree.get(name), x) for name, x in changes.items()}}


def _widened(x: jax.Array) -> jax.Array:
    """Returns a float array in at least float32. In bfloat16, an average would not move."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.array(x, jnp.promote_types(x.dtype, jnp.float32) if is_float else None)
