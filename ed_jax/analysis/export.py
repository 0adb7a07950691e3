"""Writes a run's weights as safetensors, in their source's own layout if they were pretrained."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from flax import traverse_util

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.targets import Scaling
from ed_jax.pretrained import Pretrained, layouts, open_pretrained
from ed_jax.pretrained.files import ModelFiles, Weights, require
from ed_jax.pretrained.images import FILTERS
from ed_jax.pretrained.settings import PROBLEM_TYPES, TEMPERATURE
from ed_jax.runs import folder
from ed_jax.training.trained import TrainedRun

_RECORD_FILE = "ed_jax.json"
# These describe the source's head or the type of its weights, and not those of the export.
_OUTDATED_SETTINGS = (
    "num_labels",
    "_num_labels",
    "torch_dtype",
    "dtype",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)


class _Export(NamedTuple):
    """The content of an exported folder."""

    tensors: dict[str, Weights]  # The weights of each safetensors file, by the file's stem.
    files: dict[str, Any]  # The other files by name, as bytes or as values to write as JSON.
    how_to_load: str  # A line of Python.


def export_run(run: TrainedRun, workdir: epath.Path, out: epath.Path) -> str:
    """Writes the folder `out`, and returns a line of Python that loads it."""
    save = require("safetensors.numpy").save
    _check_out_folder(out)
    variables = jax.device_get(run.variables)
    run_record = folder.read_record(workdir)
    record = {
        "step": run.step,
        "temperature": run.temperature,
        "config": run.config.to_dict(),
        "dataset": run_record["dataset"],
        "versions": run_record["versions"],
    }
    if run.pretrained:
        export = _in_source_layout(run, run.pretrained, variables, record, out)
    else:
        export = _in_linen_layout(variables, record)

    files = {_RECORD_FILE: record, **export.files}
    for stem, weights in export.tensors.items():
        contiguous = {name: np.array(array, order="C") for name, array in weights.items()}
        files[f"{stem}.safetensors"] = save(contiguous, {"format": "pt"})
    storage.write_own(out, files)
    return export.how_to_load


def _check_out_folder(out: epath.Path) -> None:
    """Raises an error unless `out` is new, is an empty folder, or holds an earlier export."""
    if not out.exists() or (out / _RECORD_FILE).exists():
        return
    if not out.is_dir() or storage.visible_children(out):
        raise InputError(f"--out={out} holds other files, which would be lost; name a new folder.")


def _in_linen_layout(variables: layouts.Tree, record: dict[str, Any]) -> _Export:
    arrays = traverse_util.flatten_dict(variables)
    weights = {".".join(map(str, path)): array for path, array in arrays.items()}
    how_to_load = 'traverse_util.unflatten_dict(safetensors.numpy.load_file(FILE), sep=".")'
    return _Export({"model": weights}, {"config.json": record}, how_to_load)


def _in_source_layout(
    run: TrainedRun,
    source: Pretrained,
    variables: layouts.Tree,
    record: dict[str, Any],
    out: epath.Path,
) -> _Export:
    """Lays out a fine-tuned model so that the library of its `source` checkpoint loads it."""
    if scaling := Scaling.stored(run.encoding, "targets"):
        # The exported head then gives its outputs in the targets' own units.
        head = variables["params"]["head"]
        head["kernel"] = np.float32(head["kernel"] * scaling.scale)
        head["bias"] = np.float32(scaling.undo(head["bias"]))
    weights = layouts.to_theirs(variables, source.family.layout(run.model))
    tensors = {"model": weights}
    files = _read_files(source.files, source.settings_files())
    source_config = source.files.json("config.json")

    class_name = source.family.transformers_class
    if class_name is None:
        files["config.json"] = _timm_config(run, source_config)
        return _Export(tensors, files, f'timm.create_model("local-dir:{out}", pretrained=True)')

    files["config.json"] = _transformers_config(run, source_config, class_name)
    if source.images:
        files.pop("processor_config.json", None)
        files["preprocessor_config.json"] = _image_processor(source.kind, run.config.data)
    else:
        tokenizer_config = source.files.json("tokenizer_config.json")
        tokenizer_config["model_max_length"] = run.config.data.max_length
        files["tokenizer_config.json"] = tokenizer_config
    if source.kind == "clip":
        original = _original_clip(run, record)
        tensors = _with_text_tower(weights, original)
        files |= _read_files(original, ("tokenizer.json", "tokenizer_config.json"))
    return _Export(tensors, files, f'transformers.{class_name}.from_pretrained("{out}")')


def _read_files(source: ModelFiles, names: Sequence[str]) -> dict[str, Any]:
    """Reads the bytes of each named file that the checkpoint has."""
    paths = {name: source.find(name) for name in names}
    return {name: path.read_bytes() for name, path in paths.items() if path}


def _timm_config(run: TrainedRun, source_config: dict[str, Any]) -> dict[str, Any]:
    """Returns timm's `config.json`, with the run's classes and preprocessing."""
    data = run.config.data
    input_size = [3, data.image_size, data.image_size]
    preprocessing = {
        "input_size": input_size,
        "test_input_size": input_size,
        "crop_pct": data.central_fraction,
        "test_crop_pct": data.central_fraction,
        "crop_mode": "squash" if data.resize == "squash" else "center",
        "interpolation": data.interpolation,
        "mean": _for_each_channel(data.mean),
        "std": _for_each_channel(data.std),
        "num_classes": run.task.num_outputs,
    }
    kept = {key: value for key, value in source_config.items() if key != "label_descriptions"}
    return kept | {
        "num_classes": run.task.num_outputs,
        "label_names": run.output_names,
        TEMPERATURE: run.temperature,
        "pretrained_cfg": source_config.get("pretrained_cfg", {}) | preprocessing,
    }


def _transformers_config(
    run: TrainedRun, source_config: dict[str, Any], class_name: str
) -> dict[str, Any]:
    """Returns transformers' `config.json`, with the run's task, classes and image size."""
    kept = {key: value for key, value in source_config.items() if key not in _OUTDATED_SETTINGS}
    if run.pretrained and run.pretrained.images:
        kept |= _with_image_size(kept, run.config.data.image_size)
    if kept["model_type"] == "dinov2":
        kept["use_mask_token"] = False  # Only pretraining uses that token.
    return kept | {
        TEMPERATURE: run.temperature,
        "architectures": [class_name],
        "problem_type": PROBLEM_TYPES[run.config.task],
        "id2label": dict(enumerate(run.output_names)),
        "label2id": {name: i for i, name in enumerate(run.output_names)},
    }


def _with_image_size(settings: dict[str, Any], size: int) -> dict[str, Any]:
    """Returns the settings that say for which images the exported table of positions is made."""
    if settings["model_type"] != "clip":
        return {"image_size": size}
    towers = ["vision_config"]
    if settings.get("vision_config_dict"):
        towers.append("vision_config_dict")
    return {name: (settings.get(name) or {}) | {"image_size": size} for name in towers}


def _image_processor(kind: str, data: Any) -> dict[str, Any]:
    """Returns the settings of a transformers image processor for the config's `data` section."""
    squashes = data.resize == "squash"
    side = round(data.image_size / data.central_fraction)
    crops = not squashes or side != data.image_size
    # CLIP's processor can crop, and a ViT's only squashes.
    processor_type = "CLIPImageProcessor" if crops or kind == "clip" else "ViTImageProcessor"
    filter_numbers = {name: number for number, name in FILTERS.items()}
    return {
        "image_processor_type": processor_type,
        "size": {"height": side, "width": side} if squashes else {"shortest_edge": side},
        "resample": filter_numbers[data.interpolation],
        "do_center_crop": crops,
        "crop_size": {"height": data.image_size, "width": data.image_size},
        "image_mean": _for_each_channel(data.mean),
        "image_std": _for_each_channel(data.std),
    }


def _for_each_channel(values: Sequence[float]) -> list[float]:
    return np.resize(values, 3).tolist()


def _original_clip(run: TrainedRun, record: dict[str, Any]) -> ModelFiles:
    """Opens the CLIP that the run started from, as a run does not store the text tower."""
    original = open_pretrained(run.config.model.pretrained).files
    if original.fingerprint() != record["dataset"]["fingerprint"]["pretrained"]:
        raise InputError(f"{original.name}, which has the text tower, has changed; restore it.")
    return original


def _with_text_tower(trained: Weights, original: ModelFiles) -> dict[str, Weights]:
    """Returns a whole CLIP with the trained image tower, and the head for a file of its own."""
    image_tower = dict(trained)
    head = {"weight": image_tower.pop("head.weight"), "bias": image_tower.pop("head.bias")}
    whole_clip = {name: array.astype(np.float32) for name, array in original.weights().items()}
    return {"model": whole_clip | image_tower, "head": head}
