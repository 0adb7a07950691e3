"""A run's weights as safetensors: in their source's own layout, if they were pretrained."""

from typing import Any

import jax
import numpy as np
from etils import epath
from flax import traverse_util

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.targets import Scaling
from ed_jax.pretrained import layouts, open_pretrained
from ed_jax.pretrained.architectures import FILTERS
from ed_jax.pretrained.files import require
from ed_jax.runs import folder
from ed_jax.training.trained import TrainedRun

_RECORD = "ed_jax.json"
_PROBLEMS = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_CLASSES = {
    "vit": "ViTForImageClassification",
    "bert": "BertForSequenceClassification",
    "clip": "CLIPModel",
}


def export_run(run: TrainedRun, workdir: epath.Path, out: epath.Path) -> str:
    """Writes the folder `out`, and returns how to load it."""
    save = require("safetensors.numpy").save
    if (
        out.exists()
        and not (out / _RECORD).exists()
        and (not out.is_dir() or storage.visible_children(out))
    ):
        raise InputError(f"--out={out} holds other files, which would be lost; name a new folder.")
    variables, record = jax.device_get(run.variables), folder.read_record(workdir)
    stored = {key: record[key] for key in ("dataset", "versions")}
    record = {"step": run.step, "config": run.config.to_dict(), **stored}
    if run.pretrained:
        tensors, files, advice = _as_pretrained(run, variables, record, out)
    else:
        flat = traverse_util.flatten_dict(variables)
        tensors = {"model": {".".join(map(str, path)): x for path, x in flat.items()}}
        files = {"config.json": record}
        advice = 'traverse_util.unflatten_dict(safetensors.numpy.load_file(FILE), sep=".")'
    for name, own in tensors.items():
        arrays = {key: np.array(x, order="C") for key, x in own.items()}
        files[f"{name}.safetensors"] = save(arrays, {"format": "pt"})
    storage.write_own(out, {_RECORD: record, **files})
    return advice


def _as_pretrained(
    run: TrainedRun, variables: Any, record: Any, out: epath.Path
) -> tuple[Any, Any, str]:
    assert run.pretrained
    source = run.pretrained.files
    kind = run.pretrained.kind
    data = run.config.data
    count = run.task.num_outputs
    head = variables["params"]["head"]
    if scaling := Scaling.stored(run.encoding, "targets"):  # Its outputs are then in their units.
        head["kernel"] = np.float32(head["kernel"] * scaling.scale)
        head["bias"] = np.float32(scaling.undo(head["bias"]))
    names = run.output_names
    files: Any = {
        name: path.read_bytes()
        for name in run.pretrained.settings_files()
        if (path := source.find(name))
    }
    settings = files["config.json"] = source.json("config.json")
    tensors = {"model": layouts.to_theirs(variables, layouts.LAYOUTS[kind](run.model))}
    mean, std = (np.resize(x, 3).tolist() for x in (data.mean, data.std))
    if kind == "resnet":
        settings.pop("label_descriptions", None)
        size = [3, data.image_size, data.image_size]
        mode = "squash" if data.resize == "squash" else "center"
        images = dict(
            input_size=size,
            test_input_size=size,
            crop_pct=data.central_fraction,
            test_crop_pct=data.central_fraction,
            crop_mode=mode,
        )
        images |= dict(interpolation=data.interpolation, mean=mean, std=std, num_classes=count)
        settings |= dict(
            num_classes=count,
            label_names=names,
            pretrained_cfg=settings.get("pretrained_cfg", {}) | images,
        )
        return tensors, files, f'timm.create_model("local-dir:{out}", pretrained=True)'
    for key in ("num_labels", "_num_labels", "torch_dtype", "dtype"):
        settings.pop(key, None)
    settings |= dict(architectures=[_CLASSES[kind]], problem_type=_PROBLEMS[run.config.task])
    settings |= dict(
        id2label=dict(enumerate(names)), label2id={name: i for i, name in enumerate(names)}
    )
    if kind == "bert":
        files["tokenizer_config.json"] = source.json("tokenizer_config.json") | {
            "model_max_length": data.max_length
        }
    else:
        files.pop("processor_config.json", None)
        files["preprocessor_config.json"] = _image_processor(kind, data) | dict(
            image_mean=mean, image_std=std
        )
    if kind == "clip":
        original = open_pretrained(run.config.model.pretrained).files
        if original.fingerprint() != record["dataset"]["fingerprint"]["pretrained"]:
            raise InputError(f"{original.name}, which has the text tower, has changed; restore it.")
        own = tensors["model"]
        tensors["head"] = {key: own.pop(f"head.{key}") for key in ("weight", "bias")}
        tensors["model"] = {k: x.astype(np.float32) for k, x in original.weights().items()} | own
        files |= {
            name: path.read_bytes()
            for name in ("tokenizer.json", "tokenizer_config.json")
            if (path := original.find(name))
        }
    return tensors, files, f'transformers.{_CLASSES[kind]}.from_pretrained("{out}")'


def _image_processor(kind: str, data: Any) -> dict[str, Any]:
    """CLIP's processor can crop, and a ViT's only squashes."""
    side = round(data.image_size / data.central_fraction)
    square = dict.fromkeys(("height", "width"), data.image_size)
    crops = data.resize != "squash" or side != data.image_size
    return {
        "image_processor_type": "CLIPImageProcessor"
        if crops or kind == "clip"
        else "ViTImageProcessor",
        "size": dict.fromkeys(square, side) if data.resize == "squash" else {"shortest_edge": side},
        "resample": {name: code for code, name in FILTERS.items()}[data.interpolation],
        "do_center_crop": crops,
        "crop_size": square,
    }
