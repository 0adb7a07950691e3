"""transformers' BERT."""

from ed_jax import models
from ed_jax.pretrained.files import ModelFiles, Weights
from ed_jax.pretrained.layouts import Layout, Tree, repeat_block, to_ours
from ed_jax.pretrained.settings import Settings, check_supported, model_fields, num_labels

_BLOCK_NAMES = {
    "attention_norm": "attention.output.LayerNorm",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_out": "attention.output.dense",
    "mlp_norm": "output.LayerNorm",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
}


def read(settings: Settings, files: ModelFiles) -> tuple[models.Bert, None]:
    """Builds the BERT that `config.json` describes. It takes text, and so has no image format."""
    check_supported(settings, position_embedding_type="absolute", is_decoder=False)
    model = models.Bert(num_classes=num_labels(settings), **model_fields(models.Bert, settings))
    return model, None


def layout(model: models.Bert) -> Layout:
    """Gives transformers' name for each layer of a BERT."""
    names = repeat_block(_BLOCK_NAMES, "bert.encoder.layer", model.depth) | {
        "word_embedding/embedding": "bert.embeddings.word_embeddings.weight",
        "segment_embedding/embedding": "bert.embeddings.token_type_embeddings.weight",
        "position_embedding/embedding": "bert.embeddings.position_embeddings.weight",
        "embedding_norm": "bert.embeddings.LayerNorm",
        "pooler": "bert.pooler.dense",
        "head": "classifier",
    }
    return Layout(names, backbone_prefix="bert.")


def convert(weights: Weights, bert_layout: Layout) -> Tree:
    """Converts a BERT's weights, and keeps its head only if that classifies whole texts."""
    variables = to_ours(weights, bert_layout)
    if "pooler" not in variables["params"]:  # Then `classifier` labels tokens and not texts.
        variables["params"].pop("head", None)
    return variables
