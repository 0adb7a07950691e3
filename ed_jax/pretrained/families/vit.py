"""transformers' ViT."""

from ed_jax import models
from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.images import ImageFormat, read_image_processor
from ed_jax.pretrained.layouts import Layout, Tree, repeat_block
from ed_jax.pretrained.settings import (
    Settings,
    check_supported,
    model_fields,
    num_labels,
    square_side,
)

# These are transformers' defaults, where they differ from those of `models.ViT`.
_DEFAULT_FIELDS: Settings = {"width": 768, "num_heads": 12, "activation": "gelu", "epsilon": 1e-12}
_BLOCK_NAMES = {
    "attention_norm": "layernorm_before",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "attention_out": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
}


def read(settings: Settings, files: ModelFiles) -> tuple[models.ViT, ImageFormat]:
    """Builds the ViT that `config.json` describes, and reads how its images are prepared."""
    check_supported(settings, qkv_bias=True, num_channels=3)
    fields = _DEFAULT_FIELDS | model_fields(models.ViT, settings)
    model = models.ViT(
        num_classes=num_labels(settings),
        mlp_ratio=settings.get("intermediate_size", 3072) / fields["width"],
        pool="token",
        positions="learned",
        **fields,
    )
    default_images = ImageFormat(
        image_size=square_side("image_size", settings.get("image_size", 224)),
        central_fraction=1.0,
        interpolation="bilinear",
        mean=(0.5,),
        std=(0.5,),
    )
    return model, read_image_processor(files, default_images, crops_by_default=False)


def layout(model: models.ViT) -> Layout:
    """Gives transformers' name for each layer of a ViT."""
    names = repeat_block(_BLOCK_NAMES, "vit.encoder.layer", model.depth) | {
        "patch_embedding": "vit.embeddings.patch_embeddings.projection",
        "class_token": "vit.embeddings.cls_token",
        "position_embedding": "vit.embeddings.position_embeddings",
        "final_norm": "vit.layernorm",
        "pre_logits": "vit.pooler.dense",
        "head": "classifier",
    }
    return Layout(names, backbone_prefix="vit.")


def encoder(model: models.ViT, params: Tree, files: ModelFiles) -> models.ViT:
    """Returns the model whose features are the pooler's, if there is one, or the class token."""
    if "pre_logits" not in params:
        return model
    check_supported(files.json("config.json"), pooler_act="tanh", pooler_output_size=model.width)
    return model.clone(pre_logits=True)
