"""Writes outputs.json: what timm and transformers give for the tests' inputs.

    pip install torch timm transformers && python tests/references/make.py

The random models are PyTorch's own, filled from NumPy's frozen generator, so that the tests
can write the same folders without PyTorch.
"""

import json
import pathlib
import sys
import tempfile

import numpy as np
import timm
import torch
import transformers
from safetensors import safe_open

HERE = pathlib.Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
import checkpoints  # noqa: E402

TOWER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
RANDOM = {
    "clip_tiny": transformers.CLIPModel(
        transformers.CLIPConfig(
            text_config=TOWER | dict(vocab_size=514, bos_token_id=512, eos_token_id=513),
            vision_config=TOWER | dict(image_size=32, patch_size=8),
            projection_dim=12,
        )
    ),
    # With the end token that OpenAI's files give.
    "clip_b32": transformers.CLIPModel(transformers.CLIPConfig(text_config={"eos_token_id": 2})),
    "vit_tiny": transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **TOWER)
    ),
    "bert_tiny": transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=len(checkpoints.VOCABULARY), **TOWER)
    ),
}


def numbers(x):
    return [float(f"{value:.6g}") for value in np.ravel(x)[checkpoints.picks(np.size(np.array(x)))]]


def pixels(side):
    return torch.tensor(checkpoints.images(side)).permute(0, 3, 1, 2)


def tokenize(name, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = dict(padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    batches = [tokenizer(*text, **options) for text in checkpoints.TEXTS]
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def random_model(name, model, folder):
    model.save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "numpy") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    found = {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}
    checkpoints.write_model(folder, found)
    model, problems = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    if name.startswith("vit"):
        return found | {"logits": numbers(model(pixels(16)).logits)}
    if name.startswith("bert"):
        return found | {"logits": numbers(model(**tokenize(folder, 24)).logits)}
    words = transformers.CLIPTokenizer(checkpoints.clip_vocabulary(found["config"]), merges=[])
    tokens = words(list(checkpoints.PROMPTS), padding=True, return_tensors="pt")
    images = pixels(model.config.vision_config.image_size)
    described = json.loads(words.backend_tokenizer.to_str())
    described["model"]["vocab"] = {}  # `checkpoints.clip_vocabulary` has it.
    return found | {
        "tokenizer": described,
        "image_features": numbers(model.get_image_features(images).pooler_output),
        "text_features": numbers(model.get_text_features(**tokens).pooler_output),
        "logits": numbers(model(pixel_values=images, **tokens).logits_per_image),
    }


def bert(name):
    tokens = tokenize(name, 24)
    outputs = transformers.BertModel.from_pretrained(name)(**tokens)
    return {
        **{key: value.tolist() for key, value in tokens.items()},
        "hidden": numbers(outputs.last_hidden_state[tokens["attention_mask"] == 1]),
        "pooled": numbers(outputs.pooler_output),
    }


@torch.no_grad()
def main():
    found = {"versions": {m.__name__: str(m.__version__) for m in (torch, timm, transformers)}}
    for name, model in RANDOM.items():
        with tempfile.TemporaryDirectory() as folder:
            found[name] = random_model(name, model, pathlib.Path(folder))
    for name in checkpoints.BERTS:
        found[name] = bert(name)
    for name in (checkpoints.RESNET, checkpoints.RESNET_50):
        resnet = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
        found[name] = {"logits": numbers(resnet(pixels(224)))}
    vit = transformers.ViTForImageClassification.from_pretrained(checkpoints.VIT)
    found[checkpoints.VIT] = {"logits": numbers(vit(pixels(224)).logits)}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    (HERE / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
