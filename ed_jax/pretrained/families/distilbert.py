"""transformers' DistilBERT: a BERT without segments, whose classifier begins with a ReLU layer."""

from ed_jax import models
from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.layouts import Layout, repeat_block
from ed_jax.pretrained.settings import Settings, model_fields, num_labels

# From its own name for a setting to BERT's.
_BERT_SETTINGS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
}
_BLOCK_NAMES = {
    "attention_norm": "sa_layer_norm",
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "attention_out": "attention.out_lin",
    "mlp_norm": "output_layer_norm",
    "mlp_in": "ffn.lin1",
    "mlp_out": "ffn.lin2",
}


def read(settings: Settings, files: ModelFiles) -> tuple[models.Bert, None]:
    """Builds the DistilBERT that `config.json` describes. It has no image format."""
    renamed = {bert: settings[name] for name, bert in _BERT_SETTINGS.items() if name in settings}
    model = models.Bert(
        num_classes=num_labels(settings),
        num_segments=0,
        pooling="relu",
        pooler_in_head=True,
        **model_fields(models.Bert, {"num_hidden_layers": 6} | renamed),
    )
    return model, None


def layout(model: models.Bert) -> Layout:
    """Gives transformers' name for each layer of a DistilBERT."""
    names = repeat_block(_BLOCK_NAMES, "distilbert.transformer.layer", model.depth) | {
        "word_embedding/embedding": "distilbert.embeddings.word_embeddings.weight",
        "position_embedding/embedding": "distilbert.embeddings.position_embeddings.weight",
        "embedding_norm": "distilbert.embeddings.LayerNorm",
        "pooler": "pre_classifier",
        "head": "classifier",
    }
    return Layout(names, backbone_prefix="distilbert.")
