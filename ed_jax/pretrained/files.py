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

# From safetensors' name for a type to NumPy's. Arrays of other types are not weights.
_FLOAT_TYPES: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16}
# `torch.compile` and `DataParallel` put these into the names of the weights that they wrap.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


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
        """Returns a file's path, after downloading it if need be, or None if there is none."""
        folder = storage.as_path(self.name)
        if folder.is_dir():
            return folder / file if (folder / file).exists() else None
        is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name)
        if folder.exists() or not is_hub_name:
            raise InputError(
                f"{self.name} is neither a folder nor a Hugging Face name; give the folder that "
                "holds config.json and model.safetensors, or a name such as timm/resnet18.a1_in1k."
            )
        return _download(self.name, file)

    def json(self, file: str) -> dict[str, Any]:
        """Reads a JSON file's content, which is empty if there is no such file."""
        path = self.find(file)
        content = storage.read_json(path) if path else {}
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold a JSON object; restore it.")
        return content

    def weight_files(self) -> list[epath.Path]:
        """Finds the files that hold the weights. A pickle is never among them."""
        if path := self.find("model.safetensors"):
            return [path]
        shard_of_weight = self.json("model.safetensors.index.json").get("weight_map", {})
        shards = sorted(set(shard_of_weight.values()))
        # OpenAI publishes CLIP without safetensors, but in Flax's format too.
        paths = [self.find(file) for file in shards or ["flax_model.msgpack"]]
        if None in paths:
            raise InputError(
                f"{self.name} has no complete model.safetensors. Pickled weights are not read: "
                "load them in their own library, and write a folder with save_pretrained()."
            )
        return [path for path in paths if path]

    def weights(self) -> Weights:
        """Reads every array of the weights, under its name in PyTorch."""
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
        return {_WRAPPERS.sub("", name): array for name, array in weights.items()}

    def fingerprint(self) -> str:
        """Hashes the content of the weights' files, so that it is the same wherever they lie."""
        digests = []
        for path in self.weight_files():
            stat = path.stat()
            digests.append(_digest(os.fspath(path), stat.length, stat.mtime))
        return "".join(digests)


@functools.cache
def _digest(path: str, size: int, modified: float) -> str:
    """Hashes a file. `size` and `modified` only key the cache, so a changed file is read again."""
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
        if _is_absent(error, name, file) and file != "config.json":
            return None
        reason = str(error).strip().partition("\n")[0][:160]
        raise InputError(
            f"There is no folder {name}, and its {file} cannot be fetched from Hugging Face "
            f"({reason}). Check the name and the network, or give a local folder."
        ) from None


def _is_absent(error: Exception, name: str, file: str) -> bool:
    """Tells whether a download failed because the model has no such file."""
    hub = require("huggingface_hub")
    if isinstance(error, hub.errors.LocalEntryNotFoundError):
        # An outage is reported as a missing entry too. A mirror's answer for one that is really
        # absent is a bare 404, and the cache knows what was absent before.
        response = getattr(error.__cause__, "response", None)
        status = getattr(response, "status_code", None)
        return status == 404 or hub.try_to_load_from_cache(name, file) is not None
    return isinstance(error, hub.errors.RemoteEntryNotFoundError)


def _read_safetensors(content: bytes) -> Weights:
    weights = {}
    for name, tensor in require("safetensors").deserialize(content):
        if tensor["dtype"] in _FLOAT_TYPES:
            values = np.frombuffer(tensor["data"], _FLOAT_TYPES[tensor["dtype"]])
            weights[name] = values.reshape(tensor["shape"])
    return weights


def _read_flax(content: bytes) -> Weights:
    """Reads a checkpoint of transformers' Flax models into PyTorch's names and axis orders."""
    from flax import serialization, traverse_util

    arrays = traverse_util.flatten_dict(serialization.msgpack_restore(content))
    weights = {}
    for (*layer, leaf), stored in arrays.items():
        array = np.asarray(stored)
        if leaf == "kernel":
            array = array.T if array.ndim == 2 else array.transpose(3, 2, 0, 1)
        name = "weight" if leaf in ("kernel", "scale", "embedding") else leaf
        weights[".".join([*layer, name])] = array
    return weights
