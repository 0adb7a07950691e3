"""transformers' BERT, whose layout and features its relatives build on."""

from ed_jax import models
from ed_jax.pretrained import sentences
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
    head = {"pooler": "bert.pooler.dense", "head": "classifier"}
    return Layout(backbone_names(model, "bert.") | head, backbone_prefix="bert.")


def backbone_names(model: models.Bert, prefix: str) -> dict[str, str]:
    """Gives transformers' names, which begin with `prefix`, for the embeddings and the blocks."""
    return repeat_block(_BLOCK_NAMES, f"{prefix}encoder.layer", model.depth) | {
        "word_embedding/embedding": f"{prefix}embeddings.word_embeddings.weight",
        "segment_embedding/embedding": f"{prefix}embeddings.token_type_embeddings.weight",
        "position_embedding/embedding": f"{prefix}embeddings.position_embeddings.weight",
        "embedding_norm": f"{prefix}embeddings.LayerNorm",
    }


def convert(weights: Weights, bert_layout: Layout) -> Tree:
    """Converts a BERT's weights, and keeps its head only if that classifies whole texts."""
    variables = to_ours(weights, bert_layout)
    if "pooler" not in variables["params"]:  # Then `classifier` labels tokens and not texts.
        variables["params"].pop("head", None)
    return variables


def encoder(model: models.Bert, params: Tree, files: ModelFiles) -> models.Bert:
    """Returns the model whose features are those that the checkpoint asks for.

    They are sentence-transformers' pooling, or else the pooler's, or else the first token.
    """
    if sentence_model := sentences.read_sentence_model(files):
        return model.clone(pooling=sentence_model.pooling, normalize=sentence_model.normalize)
    return model if "pooler" in params else model.clone(pooling="first")
