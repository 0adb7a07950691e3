"""transformers' RoBERTa and XLM-R: a BERT that counts its positions from its padding token."""

from ed_jax import models
from ed_jax.pretrained.families import bert
from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.layouts import Layout
from ed_jax.pretrained.settings import Settings


def read(settings: Settings, files: ModelFiles) -> tuple[models.Bert, None]:
    """Builds the RoBERTa that `config.json` describes. It takes text, and has no image format."""
    vocab_size = 50_265 if settings["model_type"] == "roberta" else 30_522  # The defaults.
    model, _ = bert.read({"vocab_size": vocab_size} | settings, files)
    pad_token = settings.get("pad_token_id", 1)
    model = model.clone(pad_token=pad_token, positions_follow_padding=True, pooler_in_head=True)
    return model, None


def layout(model: models.Bert) -> Layout:
    """Gives transformers' name for each layer of a RoBERTa.

    Its classifier's first layer is our pooler. The layer that transformers calls its pooler is not
    read, because RoBERTa's pretraining leaves it random.
    """
    head = {"pooler": "classifier.dense", "head": "classifier.out_proj"}
    return Layout(bert.backbone_names(model, "roberta.") | head, backbone_prefix="roberta.")
