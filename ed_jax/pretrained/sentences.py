"""Reads what sentence-transformers' files say about turning a text into one vector."""

from typing import NamedTuple

from ed_jax import storage
from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.settings import Settings, UnsupportedError, check_supported

# From a pooling mode, in its older and in its present spelling, to `models.Bert.pooling`.
_POOLINGS = {
    "cls_token": "first",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "cls": "first",
    "mean": "mean",
    "max": "max",
}


class SentenceModel(NamedTuple):
    """How a sentence encoder pools its tokens, and where it cuts a text, if it says so."""

    pooling: str
    normalize: bool
    max_length: int | None


def read_sentence_model(files: ModelFiles) -> SentenceModel | None:
    """Reads the modules that follow the transformer. It returns None if none of them pools."""
    path = files.find("modules.json")
    modules = storage.read_json(path) if path else []
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if "Pooling" not in folders:
        return None
    if others := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise UnsupportedError(f"the sentence-transformers module {min(others)}")
    transformer = files.json("sentence_bert_config.json")
    check_supported(transformer, do_lower_case=False)
    check_supported(files.json("config_sentence_transformers.json"), default_prompt_name=None)
    return SentenceModel(
        pooling=_pooling(files.json(f"{folders['Pooling']}/config.json")),
        normalize="Normalize" in folders,
        max_length=transformer.get("max_seq_length"),
    )


def _pooling(settings: Settings) -> str:
    modes = settings.get("pooling_mode")
    if not modes:  # The older files have a switch for each mode, and the mean's is on by default.
        switches = {"pooling_mode_mean_tokens": True} | settings
        modes = [
            name.removeprefix("pooling_mode_")
            for name, is_on in switches.items()
            if name.startswith("pooling_mode_") and is_on
        ]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise UnsupportedError(f"the pooling mode {mode}")
    return _POOLINGS[mode]
