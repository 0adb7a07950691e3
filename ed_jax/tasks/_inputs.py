"""How inputs reach the space where paths are drawn. A task joins one of these to its targets."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError
from ed_jax.data.transforms import augment
from ed_jax.tasks.task import Task, Variables


@dataclasses.dataclass(frozen=True)
class Images(Task):
    """Images, which are normalised, or rows of features."""

    model: Any
    num_classes: int
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    pad: int = 0
    flip: bool = False

    @property
    def num_outputs(self) -> int:
        """The width of the model's outputs."""
        return self.num_classes

    def prepare(self, inputs: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Normalises images, after a random shift and flip if there is a key."""
        if inputs.ndim != 4 and key is not None and (self.pad or self.flip):
            raise InputError("augment.pad and augment.flip need images, not rows of features.")
        if inputs.ndim == 2:
            return inputs
        if key is not None:
            pad_keys, flip_keys = jax.random.split(key, (2, len(inputs)))
            if self.pad:
                shift = functools.partial(augment.pad_and_crop, padding=self.pad)
                inputs = jax.vmap(shift)(inputs, pad_keys)
            if self.flip:
                inputs = jax.vmap(augment.random_flip)(inputs, flip_keys)
        return augment.normalize(inputs, self.mean, self.std)

    def predict_with_hidden(
        self, variables: Variables, points: jax.Array, key: jax.Array, block: int
    ) -> tuple[jax.Array, jax.Array]:
        """A ViT's logits in training mode, and the tokens that enter `block`."""
        name = f"block_{block - 1}"
        capture = {"capture_intermediates": lambda module, _: module.name == name}
        logits, captured = self.model.apply(
            variables, points, train=True, rngs={"dropout": key}, mutable="intermediates", **capture
        )
        return logits, captured["intermediates"][name]["__call__"][0]

    def predict_from_hidden(self, variables: Variables, tokens: jax.Array, block: int) -> jax.Array:
        """A ViT's logits for tokens that enter `block`."""
        return jnp.asarray(self.model.apply(variables, tokens, first_block=block))


@dataclasses.dataclass(frozen=True)
class Tokens(Task):
    """Token ids, for a model with the methods `embed` and `classify`."""

    model: Any
    num_classes: int
    method = "classify"

    @property
    def num_outputs(self) -> int:
        """The width of the model's outputs."""
        return self.num_classes

    def embed(self, variables: Variables, inputs: Any) -> Any:
        """The model's own embedding."""
        return self._adapter.apply(variables, inputs, "embed")
