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
from ed_jax.pretrained.architectures import Architecture, ImageFormat, read_architecture
from ed_jax.pretrained.convert import Tree
from ed_jax.pretrained.files import ModelFiles, Weights
from ed_jax.pretrained.layouts import OPTIONAL

_VOCABULARY_FILES = ("added_tokens.json", "special_tokens_map.json")
_TEXT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt")


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A checkpoint's files, with their architecture."""

    files: ModelFiles
    architecture: Architecture

    @property
    def kind(self) -> str:
        """A value of `model.name`."""
        return self.architecture.kind

    @property
    def model(self) -> nn.Module:
        """With the checkpoint's own number of classes."""
        return self.architecture.model

    @property
    def images(self) -> ImageFormat | None:
        """How its images are preprocessed, or None for text."""
        return self.architecture.images

    def class_names(self, count: int) -> tuple[str, ...]:
        """The names of its head's `count` outputs, or their numbers where it gives none."""
        settings = self.files.json("config.json")
        listed = settings.get("label_names") or settings.get("labels") or ()
        names = settings.get("id2label") or {str(i): name for i, name in enumerate(listed)}
        return tuple(str(names.get(str(i), i)) for i in range(count))

    def variables(self) -> Tree:
        """`params` and `batch_stats` in float32. `head` is there only if the checkpoint has one."""
        variables = self.converted(self.architecture.convert, self.model)
        side = self.images.image_size if self.images else 0
        example = jnp.zeros((1, side, side, 3)) if side else jnp.zeros((1, 3, 1), jnp.int32)
        expected = jax.eval_shape(self.model.init, jax.random.key(0), example)
        found = traverse_util.flatten_dict(variables)
        for path, like in traverse_util.flatten_dict(expected).items():
            shape = np.shape(found[path]) if path in found else None
            if shape != like.shape and (shape or path[1] not in OPTIONAL):
                raise InputError(
                    f"The weights of {self.files.name} do not fit its config.json: "
                    f"{'.'.join(path[1:])} has shape {shape}, not {like.shape}. Restore the files."
                )
        return variables

    def converted(self, convert: Callable[[Weights, Any], Tree], model: nn.Module) -> Tree:
        """The weights under the names of `model`."""
        try:
            tree = convert(self.files.weights(), model)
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
        """Only those that are read, as one never asked for is not known to be absent offline."""
        if self.kind == "resnet":
            return ("config.json",)
        if self.images:
            older = self.files.find("preprocessor_config.json")
            return "config.json", f"{'pre' * bool(older)}processor_config.json"
        return _TEXT_FILES + (() if self.files.find("tokenizer.json") else _VOCABULARY_FILES)


def open_pretrained(name: storage.PathLike) -> Pretrained:
    """Opens a timm ResNet, or a transformers ViT, BERT or CLIP, by Hugging Face name or folder."""
    files = ModelFiles(str(name))
    return Pretrained(files, read_architecture(files))
