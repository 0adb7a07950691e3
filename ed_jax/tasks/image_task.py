"""Classification of images, or of rows of features."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError
from ed_jax.data.transforms import augment
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.task import Variables


@dataclasses.dataclass(frozen=True)
class ImageTask(Classification):
    """Its paths are drawn between normalised images."""

    model: Any
    num_classes: int
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    pad: int = 0
    flip: bool = False

    @property
    def num_outputs(self) -> int:
        """One logit for each class."""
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
