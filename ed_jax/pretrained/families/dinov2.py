"""transformers' DINOv2: a ViT with layer scale, whose head also reads the mean of the patches."""

from ed_jax import models
from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.images import ImageFormat, processed_side, read_image_processor
from ed_jax.pretrained.layouts import Layout, Tree, repeat_block
from ed_jax.pretrained.settings import Settings, check_supported, model_fields, num_labels

# These are transformers' defaults, where they differ from those of `models.ViT`.
_DEFAULT_FIELDS: Settings = {"width": 768, "num_heads": 12, "activation": "gelu", "patch_size": 14}
_BLOCK_NAMES = {
    "attention_norm": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "attention_out": "attention.output.dense",
    "attention_scale": "layer_scale1.lambda1",
    "mlp_norm": "norm2",
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
    "mlp_scale": "layer_scale2.lambda1",
}


def read(settings: Settings, files: ModelFiles) -> tuple[models.ViT, ImageFormat]:
    """Builds the DINOv2 that `config.json` describes, and reads how its images are prepared."""
    check_supported(settings, qkv_bias=True, num_channels=3, use_swiglu_ffn=False)
    model = models.ViT(
        num_classes=num_labels(settings),
        mlp_ratio=float(settings.get("mlp_ratio", 4)),
        pool="both",
        positions="learned",
        layer_scale=True,
        **_DEFAULT_FIELDS | model_fields(models.ViT, settings),
    )
    # Its positions are stored for larger images than its processor makes, and are then resized.
    default_images = ImageFormat(
        image_size=processed_side(files, default=224),
        central_fraction=1.0,
        interpolation="bicubic",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    return model, read_image_processor(files, default_images, crops_by_default=True)


def layout(model: models.ViT) -> Layout:
    """Gives transformers' name for each layer of a DINOv2."""
    names = repeat_block(_BLOCK_NAMES, "dinov2.encoder.layer", model.depth) | {
        "patch_embedding": "dinov2.embeddings.patch_embeddings.projection",
        "class_token": "dinov2.embeddings.cls_token",
        "position_embedding": "dinov2.embeddings.position_embeddings",
        "final_norm": "dinov2.layernorm",
        "head": "classifier",
    }
    return Layout(names, backbone_prefix="dinov2.")


def encoder(model: models.ViT, params: Tree, files: ModelFiles) -> models.ViT:
    """Returns the model whose features are the class token alone."""
    return model.clone(pool="token")
