"""transformers' CLIP. Its image tower is the model, and its text tower makes the zero-shot head."""

import numpy as np

from ed_jax import models
from ed_jax.pretrained.files import ModelFiles, Weights
from ed_jax.pretrained.images import ImageFormat, read_image_processor
from ed_jax.pretrained.layouts import Layout, Tree, repeat_block, to_ours
from ed_jax.pretrained.settings import Settings, model_fields

_DEFAULT_FEATURE_DIM = 512
# Early files give this for the end token, though theirs is the last of the vocabulary.
_PLACEHOLDER_END_TOKEN = 2
_BLOCK_NAMES = {
    "attention_norm": "layer_norm1",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
}


def read(settings: Settings, files: ModelFiles) -> tuple[models.ClipClassifier, ImageFormat]:
    """Builds the image tower that `config.json` describes, and reads how images are prepared."""
    read_text_tower(settings)  # An unsupported text tower is refused now, and not when it is used.
    model = models.ClipClassifier(
        num_classes=2,
        feature_dim=settings.get("projection_dim", _DEFAULT_FEATURE_DIM),
        **model_fields(models.ClipClassifier, _tower_settings(settings, "vision")),
    )
    default_images = ImageFormat(
        image_size=model.image_size,
        central_fraction=1.0,
        interpolation="bicubic",
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
    )
    return model, read_image_processor(files, default_images, crops_by_default=True)


def read_text_tower(settings: Settings) -> models.ClipText:
    """Builds the text tower that `config.json` describes."""
    text_settings = _tower_settings(settings, "text")
    fields = model_fields(models.ClipText, text_settings)
    end_token = text_settings.get("eos_token_id", _PLACEHOLDER_END_TOKEN)
    if end_token == _PLACEHOLDER_END_TOKEN:
        end_token = fields.get("vocab_size", models.ClipText.vocab_size) - 1
    feature_dim = settings.get("projection_dim", _DEFAULT_FEATURE_DIM)
    return models.ClipText(end_token=end_token, feature_dim=feature_dim, **fields)


def _tower_settings(settings: Settings, tower: str) -> Settings:
    tower_settings = settings.get(f"{tower}_config") or {}
    overrides = settings.get(f"{tower}_config_dict") or {}
    return tower_settings | overrides


def image_layout(model: models.ClipClassifier) -> Layout:
    """Gives transformers' name for each layer of the image tower."""
    names = repeat_block(_BLOCK_NAMES, "vision_model.encoder.layers", model.depth) | {
        "patch_embedding": "vision_model.embeddings.patch_embedding",
        "class_token": "vision_model.embeddings.class_embedding",
        "position_embedding": "vision_model.embeddings.position_embedding.weight",
        "first_norm": "vision_model.pre_layrnorm",  # So spelt in transformers.
        "final_norm": "vision_model.post_layernorm",
        "projection": "visual_projection",
        "head": "head",  # transformers' CLIP has no head.
    }
    return Layout(names, squeezed_tokens=True)


def text_layout(model: models.ClipText) -> Layout:
    """Gives transformers' name for each layer of the text tower."""
    names = repeat_block(_BLOCK_NAMES, "text_model.encoder.layers", model.depth) | {
        "word_embedding/embedding": "text_model.embeddings.token_embedding.weight",
        "position_embedding": "text_model.embeddings.position_embedding.weight",
        "final_norm": "text_model.final_layer_norm",
        "projection": "text_projection",
    }
    return Layout(names, squeezed_tokens=True)


def convert_text_tower(weights: Weights, layout: Layout) -> Tree:
    """Returns the text tower's `params`, and the checkpoint's `logit_scale`."""
    params = to_ours(weights, layout)["params"]
    return {"params": params, "logit_scale": np.reshape(weights["logit_scale"], ())}
