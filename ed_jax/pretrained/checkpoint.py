"""A pretrained model: its architecture at once, and its weights on request."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import traverse_util

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.pretrained.architectures import (
    Architecture,
    Family,
    read_architecture,
    refusing_unsupported,
)
from ed_jax.pretrained.files import ModelFiles, Weights
from ed_jax.pretrained.images import ImageFormat
from ed_jax.pretrained.layouts import OPTIONAL_LAYERS, Layout, Tree
from ed_jax.pretrained.positions import resize_positions
from ed_jax.pretrained.sentences import read_sentence_model
from ed_jax.pretrained.settings import TEMPERATURE, head_task

# These are read only if there is no tokenizer.json.
_VOCABULARY_FILES = ("added_tokens.json", "special_tokens_map.json")
_TEXT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt")


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A checkpoint's files, with their architecture."""

    files: ModelFiles
    architecture: Architecture

    @property
    def family(self) -> Family:
        """The entry of `architectures.FAMILIES` that says how it is read and written."""
        return self.architecture.family

    @property
    def kind(self) -> str:
        """The value of `model.name` for its model."""
        return self.family.kind

    @property
    def model(self) -> nn.Module:
        """The Linen model, with the checkpoint's own number of classes."""
        return self.architecture.model

    @property
    def images(self) -> ImageFormat | None:
        """How its images are preprocessed, or None for text."""
        return self.architecture.images

    @property
    def task(self) -> str:
        """The value of the key `task` whose predictions are those of its head."""
        if self.family.transformers_class is None:
            return "classification"
        with refusing_unsupported(self.files):
            return head_task(self.files.json("config.json"))

    @property
    def temperature(self) -> float:
        """What its logits are divided by. Only an export of ours has another than 1."""
        return float(self.files.json("config.json").get(TEMPERATURE, 1.0))

    def at_image_size(self, size: int) -> "Pretrained":
        """Returns the checkpoint for square images of this side. With 0, it stays as it is."""
        if not self.images or not size:
            return self
        model = self.model
        patch_size = getattr(model, "patch_size", 1)
        if size % patch_size:
            below = max(size // patch_size, 1) * patch_size
            raise InputError(
                f"{self.files.name} cuts images into patches of {patch_size} pixels, which do not "
                f"divide data.image_size={size}. Set it to {below} or {below + patch_size}."
            )
        if hasattr(model, "image_size"):
            model = model.clone(image_size=size)
        return self._with(model=model, images=self.images._replace(image_size=size))

    def as_encoder(self, params: Tree) -> "Pretrained":
        """Returns the checkpoint with the model that gives its features, if it has no head."""
        if self.family.encoder is None:
            return self
        with refusing_unsupported(self.files):
            return self._with(model=self.family.encoder(self.model, params, self.files))

    def sentence_length(self) -> int | None:
        """Returns the number of tokens at which a sentence encoder cuts a text, if it names one."""
        with refusing_unsupported(self.files):
            sentence_model = None if self.images else read_sentence_model(self.files)
        return sentence_model.max_length if sentence_model else None

    def _with(self, **changes: Any) -> "Pretrained":
        return dataclasses.replace(self, architecture=self.architecture._replace(**changes))

    def class_names(self, count: int) -> tuple[str, ...]:
        """Returns the names of its head's `count` outputs, or their numbers where it gives none."""
        settings = self.files.json("config.json")
        names = settings.get("id2label")
        if not names:
            listed = settings.get("label_names") or settings.get("labels") or ()
            names = {str(i): name for i, name in enumerate(listed)}
        return tuple(str(names.get(str(i), i)) for i in range(count))

    def variables(self) -> Tree:
        """Reads `params` and `batch_stats` in float32. There is a `head` only if it has one."""
        variables = self.read_weights(self.family.convert, self.family.layout(self.model))
        params = variables["params"]
        if self.images and "position_embedding" in params:
            side = self.images.image_size // self.model.patch_size
            params["position_embedding"] = resize_positions(params["position_embedding"], side)
        self._check_shapes(variables)
        return variables

    def _check_shapes(self, variables: Tree) -> None:
        """Raises an error unless the variables are those of the model in `config.json`."""
        side = self.images.image_size if self.images else 0
        example = jnp.zeros((1, side, side, 3)) if side else jnp.zeros((1, 3, 1), jnp.int32)
        expected_variables = jax.eval_shape(self.model.init, jax.random.key(0), example)
        arrays = traverse_util.flatten_dict(variables)
        for path, expected in traverse_util.flatten_dict(expected_variables).items():
            shape = np.shape(arrays[path]) if path in arrays else None
            optional_and_absent = not shape and path[1] in OPTIONAL_LAYERS
            if shape != expected.shape and not optional_and_absent:
                raise InputError(
                    f"The weights of {self.files.name} do not fit its config.json: "
                    f"{'.'.join(path[1:])} has shape {shape}, not {expected.shape}. "
                    "Restore the files."
                )

    def read_weights(self, convert: Callable[[Weights, Layout], Tree], layout: Layout) -> Tree:
        """Reads the weights, and returns `convert(weights, layout)` in float32."""
        try:
            tree = convert(self.files.weights(), layout)
        except KeyError as error:
            raise InputError(
                f"The weights of {self.files.name} lack {error}, so they are not the {self.kind} "
                "that its config.json describes. Save the whole model again."
            ) from None
        return jax.tree.map(lambda x: np.asarray(x, np.float32, order="C"), tree)

    def save_description(self, folder: epath.Path) -> None:
        """Copies all but the weights, so that `open_pretrained(folder)` needs no network."""
        for name in self.settings_files():
            if path := self.files.find(name):
                storage.write_whole(folder / name, path.read_bytes())

    def settings_files(self) -> tuple[str, ...]:
        """Names the files that describe the model and its preprocessing.

        It names only those that are read. Offline, a file that was never asked for is not known
        to be absent.
        """
        is_from_timm = self.family.transformers_class is None
        if is_from_timm:
            return ("config.json",)
        if self.images:
            if self.files.find("preprocessor_config.json"):
                return "config.json", "preprocessor_config.json"
            return "config.json", "processor_config.json"
        if self.files.find("tokenizer.json"):
            return _TEXT_FILES
        return _TEXT_FILES + _VOCABULARY_FILES


def open_pretrained(name: storage.PathLike) -> Pretrained:
    """Opens a checkpoint of one of the `architectures.FAMILIES`, by Hugging Face name or folder."""
    files = ModelFiles(str(name))
    return Pretrained(files, read_architecture(files))
