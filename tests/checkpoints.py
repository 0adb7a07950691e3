"""Inputs and random checkpoints that the tests share with `references/make.py`."""

import functools
import json
import pathlib
import string

import numpy as np
from safetensors.numpy import save_file

RESNET, VIT = "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"
RESNET_50 = "timm/resnet50.a1_in1k"
BERTS = (
    "google/bert_uncased_L-2_H-128_A-2",
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
)
BERT_RELATIVES = ("FacebookAI/roberta-base", "distilbert/distilbert-base-uncased")
DINOV2 = "facebook/dinov2-small"
PUBLISHED = (RESNET, RESNET_50, VIT, DINOV2, *BERTS, *BERT_RELATIVES)
TEXTS = (
    ("A cat.",),
    ("Naïve CAFÉ owners don't unfollow 東京 ☃\u200b [MASK] $3.50",),
    ("It rained.", "The streets were wet, weren't they?"),
    ("one two three four five six seven " * 4, "a second text that is also cut " * 2),
)
PROMPTS = ("a photo of a cat.", "A DOG's drawing", "näive  42!")
VOCABULARY = (
    "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad",
    *string.ascii_lowercase, *string.digits, *string.punctuation,
    *(f"##{c}" for c in string.ascii_lowercase + string.digits),
)  # fmt: skip


def images(side):
    """Two smooth patterns with noise, already normalised."""
    rng = np.random.RandomState(0)
    coarse = rng.normal(size=(2, 4, 4, 3)).repeat(side // 4, 1).repeat(side // 4, 2)
    return (coarse + 0.3 * rng.normal(size=coarse.shape)).astype(np.float32)


def picks(size):
    """Which entries of an output are stored."""
    return np.sort(np.random.RandomState(0).permutation(size)[:200])


def clip_vocabulary(config):
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{c}</w>" for c in letters)]
    words += [f"unused{i}" for i in range(config["text_config"]["vocab_size"] - 2 - len(words))]
    return {word: i for i, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}


@functools.cache
def references():
    return json.loads((pathlib.Path(__file__).parent / "references/outputs.json").read_text())


def write_model(folder, description):
    """A folder as `save_pretrained` writes it, with random numbers in every tensor."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, weights = np.random.RandomState(0), {}
    for name, shape in sorted(description["shapes"].items()):
        x = rng.uniform(-1, 1, shape)
        if len(shape) > 1:
            x *= np.sqrt(3 / np.prod(shape[1:]))
        else:
            x = 0.2 * x + (2.5 if name == "logit_scale" else name.endswith("weight"))
        weights[name] = np.array(x, np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(description["config"]))
    if description["config"]["model_type"].endswith(("bert", "berta")):
        (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    if tokenizer := description.get("tokenizer"):
        model = tokenizer["model"] | {"vocab": clip_vocabulary(description["config"])}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
    return folder


def write(folder, name):
    return write_model(folder, references()[name])
