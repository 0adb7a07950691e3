"""Classification of images, or of rows of features."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from ed_jax.core.errors import InputError
from ed_jax.core.paths import PyTree
from ed_jax.data import augment
from ed_jax.training.task import Variables


@dataclasses.dataclass(frozen=True)
class ImageTask:
    """A `Task` whose paths are drawn between normalised images."""

    model: nn.Module
    num_classes: int
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    pad: int = 0
    flip: bool = False

    def init(self, key: jax.Array, inputs: jax.Array) -> Variables:
        return {"batch_stats": {}, **self.model.init(key, self.prepare(inputs, key))}

    def prepare(self, inputs: jax.Array, key: jax.Array | None = None) -> jax.Array:
        if inputs.ndim == 2:
            if self.pad or self.flip:
                raise InputError("augment.pad and augment.flip need images, not rows of features.")
            return inputs
        if key is not None:
            pad_keys, flip_keys = jax.random.split(key, (2, len(inputs)))
            if self.pad:
                shift = functools.partial(augment.pad_and_crop, padding=self.pad)
                inputs = jax.vmap(shift)(inputs, pad_keys)
            if self.flip:
                inputs = jax.vmap(augment.random_flip)(inputs, flip_keys)
        return augment.normalize(inputs, self.mean, self.std)

    def embed(self, variables: Variables, inputs: jax.Array) -> jax.Array:
        return inputs

    def predict(self, variables: Variables, points: jax.Array) -> jax.Array:
        return jnp.asarray(self.model.apply(variables, points))

    def predict_training(
        self, variables: Variables, points: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        model = self.model.clone(momentum=0.0) if variables["batch_stats"] else self.model
        logits, updated = model.apply(
            variables, points, train=True, rngs={"dropout": key}, mutable="batch_stats"
        )
        return logits, updated.get("batch_stats", {})

    def predict_with_hidden(
        self, variables: Variables, points: jax.Array, key: jax.Array, block: int
    ) -> tuple[jax.Array, jax.Array]:
        """A ViT's logits in training mode, and the tokens that enter `block`."""
        name = f"block_{block - 1}"
        logits, captured = self.model.apply(
            variables, points, train=True, rngs={"dropout": key}, mutable="intermediates",
            capture_intermediates=lambda module, _: module.name == name,
        )  # fmt: skip
        return logits, captured["intermediates"][name]["__call__"][0]

    def predict_from_hidden(self, variables: Variables, tokens: jax.Array, block: int) -> jax.Array:
        """A ViT's logits for tokens that enter `block`."""
        return jnp.asarray(self.model.apply(variables, tokens, first_block=block))

    def in_float32(self) -> "ImageTask":
        return dataclasses.replace(self, model=self.model.clone(dtype=jnp.dtype("float32")))


def build_image_task(config: ConfigDict, num_classes: int) -> ImageTask:
    """`tasks.build_task`, for a config of images."""
    from ed_jax.training.tasks import build_task

    task = build_task(config, num_classes)
    if not isinstance(task, ImageTask):
        raise InputError("That config classifies tokens; use tasks.build_task.")
    return task
