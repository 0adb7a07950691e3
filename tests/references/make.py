"""Writes outputs.json: what timm and transformers give for the tests' inputs.

    pip install torch timm transformers && python tests/references/make.py [NAME ...]

With names, it writes only those entries again.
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
ROBERTA = TOWER | dict(vocab_size=len(checkpoints.VOCABULARY), type_vocab_size=1, pad_token_id=0)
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
    # Its positions are stored for 32 pixels, and resized to the 224 of the default processor.
    "dinov2_tiny": transformers.Dinov2ForImageClassification(
        transformers.Dinov2Config(
            image_size=32, patch_size=8, num_labels=3, hidden_size=16, num_hidden_layers=2,
            num_attention_heads=2, mlp_ratio=2,
        )
    ),
    "roberta_tiny": transformers.RobertaForSequenceClassification(
        transformers.RobertaConfig(**ROBERTA)
    ),
    "xlm-roberta_tiny": transformers.XLMRobertaForSequenceClassification(
        transformers.XLMRobertaConfig(num_labels=3, **ROBERTA)
    ),
    "distilbert_tiny": transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(
            vocab_size=len(checkpoints.VOCABULARY), dim=16, hidden_dim=24, n_layers=2, n_heads=2
        )
    ),
}  # fmt: skip


def numbers(x):
    return [float(f"{value:.6g}") for value in np.ravel(x)[checkpoints.picks(np.size(np.array(x)))]]


def pixels(side):
    return torch.tensor(checkpoints.images(side)).permute(0, 3, 1, 2)


def tokenize(name, length, tokenizer_class=transformers.AutoTokenizer):
    tokenizer = tokenizer_class.from_pretrained(name)
    options = dict(padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    batches = [tokenizer(*text, **options) for text in checkpoints.TEXTS]
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def random_model(name, model, folder):
    model.save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "numpy") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    entry = {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}
    checkpoints.write_model(folder, entry)
    model, problems = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    if name.startswith("clip"):
        return entry | clip_outputs(model, entry["config"])
    if name.startswith("vit"):
        return entry | {
            "logits": numbers(model(pixels(16)).logits),
            "logits_at_40": numbers(model(pixels(40), interpolate_pos_encoding=True).logits),
        }
    if name.startswith("dinov2"):
        return entry | {
            "logits": numbers(model(pixels(224)).logits),
            "logits_at_24": numbers(model(pixels(24)).logits),
        }
    tokens = tokenize(folder, 24, transformers.BertTokenizer)
    if name != "bert_tiny":
        del tokens["token_type_ids"]
    return entry | {"logits": numbers(model(**tokens).logits)}


def clip_outputs(model, config):
    words = transformers.CLIPTokenizer(checkpoints.clip_vocabulary(config), merges=[])
    tokens = words(list(checkpoints.PROMPTS), padding=True, return_tensors="pt")
    images = pixels(model.config.vision_config.image_size)
    described = json.loads(words.backend_tokenizer.to_str())
    described["model"]["vocab"] = {}  # `checkpoints.clip_vocabulary` has it.
    smaller = pixels(model.config.vision_config.image_size - model.config.vision_config.patch_size)
    resized = model.get_image_features(smaller, interpolate_pos_encoding=True)
    return {
        "tokenizer": described,
        "features_of_smaller_images": numbers(resized.pooler_output),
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


def published_encoder(name):
    tokens = tokenize(name, 24)
    tokens.pop("token_type_ids", None)
    hidden = transformers.AutoModel.from_pretrained(name)(**tokens).last_hidden_state
    return {key: value.tolist() for key, value in tokens.items()} | {
        "hidden": numbers(hidden[tokens["attention_mask"] == 1]),
        "features": numbers(hidden[:, 0]),
    }


def outputs_of(name):
    if name in RANDOM:
        with tempfile.TemporaryDirectory() as folder:
            return random_model(name, RANDOM[name], pathlib.Path(folder))
    if name in checkpoints.BERTS:
        return bert(name)
    if name in checkpoints.BERT_RELATIVES:
        return published_encoder(name)
    if name == checkpoints.DINOV2:
        model = transformers.AutoModel.from_pretrained(name)
        return {f"features_at_{n}": numbers(model(pixels(n)).pooler_output) for n in (224, 112)}
    if name == checkpoints.VIT:
        model = transformers.ViTForImageClassification.from_pretrained(name)
        return {"logits": numbers(model(pixels(224)).logits)}
    resnet = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    return {"logits": numbers(resnet(pixels(224)))}


@torch.no_grad()
def main():
    path = HERE / "outputs.json"
    entries = json.loads(path.read_text())
    entries["versions"] = {m.__name__: str(m.__version__) for m in (torch, timm, transformers)}
    for name in sys.argv[1:] or (*RANDOM, *checkpoints.PUBLISHED):
        entries[name] = outputs_of(name)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
