"""Finds and reads the files of a model, in a folder or on Hugging Face. No pickle is read."""

import dataclasses
import functools
import hashlib
import importlib
import os
import re
import types
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError

Weights = dict[str, np.ndarray]  # Under PyTorch's names, and in its layouts.


def require(module: str) -> types.ModuleType:
    """Imports a module of the `pretrained` extra, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"Pretrained models and exports need {module.partition('.')[0]}; "
            'run: pip install "ed-jax[pretrained]"'
        ) from None


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The files of the model `name`, which is a folder or a name on Hugging Face."""

    name: str

    def find(self, file: str) -> epath.Path | None:
        """A file, downloaded if need be, or None if the model has no such file."""
        folder = storage.as_path(self.name)
        if folder.is_dir():
            return folder / file if (folder / file).exists() else None
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            raise InputError(
                f"{self.name} is neither a folder nor a Hugging Face name; give the folder that "
                "holds config.json and model.safetensors, or a name such as timm/resnet18.a1_in1k."
            )
        return _download(self.name, file)

    def json(self, file: str) -> dict[str, Any]:
        """A JSON file's content, which is empty if there is no such file."""
        path = self.find(file)
        content = storage.read_json(path) if path else {}
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold a JSON object; restore it.")
        return content

    def weight_files(self) -> list[epath.Path]:
        """The files that hold the weights. None is a pickle."""
        if path := self.find("model.safetensors"):
            return [path]
        shards = sorted(
            set(self.json("model.safetensors.index.json").get("weight_map", {}).values())
        )
        # OpenAI publishes CLIP without safetensors, but in Flax's format too.
        paths = [self.find(file) for file in shards or ["flax_model.msgpack"]]
        if None in paths:
            raise InputError(
                f"{self.name} has no complete model.safetensors. Pickled weights are not read: "
                "load them in their own library, and write a folder with save_pretrained()."
            )
        return [path for path in paths if path]

    def weights(self) -> Weights:
        """Every array in them, by name."""
        weights: Weights = {}
        for path in self.weight_files():
            read = _read_flax if path.suffix == ".msgpack" else _read_safetensors
            try:
                weights |= read(path.read_bytes())
            except (OSError, MemoryError, InputError):
                raise
            except Exception as error:  # Both readers raise types of their own.
                raise InputError(
                    f"Cannot read {path} ({error!r}); download it again. In a git clone, run "
                    "git lfs pull."
                ) from None
        return weights

    def fingerprint(self) -> str:
        """A hash of the weights, wherever they lie."""
        stamps = [(os.fspath(path), path.stat()) for path in self.weight_files()]
        return "".join(_digest(path, stat.length, stat.mtime) for path, stat in stamps)


@functools.cache
def _digest(path: str, size: int, time: float) -> str:
    digest = hashlib.sha256()
    with epath.Path(path).open("rb") as file:
        while block := file.read(2**24):
            digest.update(block)
    return digest.hexdigest()[:16]


@functools.cache
def _download(name: str, file: str) -> epath.Path | None:
    hub = require("huggingface_hub")
    try:
        return epath.Path(hub.hf_hub_download(name, file))
    except Exception as error:  # The hub raises its own types, and those of its HTTP client.
        # An outage is reported as a missing entry too. A mirror's answer for one that is really
        # absent is a bare 404, and the cache knows what was absent before.
        absent = isinstance(error, hub.errors.RemoteEntryNotFoundError)
        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            absent = status == 404 or hub.try_to_load_from_cache(name, file) is not None
        if absent and file != "config.json":
            return None
        reason = str(error).strip().partition("\n")[0][:160]
        raise InputError(
            f"There is no folder {name}, and its {file} cannot be fetched from Hugging Face "
            f"({reason}). Check the name and the network, or give a local folder."
        ) from None


def _read_safetensors(content: bytes) -> Weights:
    floats: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16}
    return {
        name: np.frombuffer(t["data"], floats[t["dtype"]]).reshape(t["shape"])
        for name, t in require("safetensors").deserialize(content)
        if t["dtype"] in floats
    }


def _read_flax(content: bytes) -> Weights:
    from flax import serialization, traverse_util

    weights = {}
    for (*layer, leaf), x in traverse_util.flatten_dict(
        serialization.msgpack_restore(content)
    ).items():
        if leaf == "kernel":
            x = x.T if x.ndim == 2 else x.transpose(3, 2, 0, 1)
        name = "weight" if leaf in ("kernel", "scale", "embedding") else leaf
        weights[".".join([*layer, name])] = np.asarray(x)
    return weights
