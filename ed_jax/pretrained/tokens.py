"""Turns texts into token ids, with a checkpoint's own tokenizer."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax.core.errors import InputError
from ed_jax.pretrained.files import ModelFiles, require
from ed_jax.pretrained.settings import Settings

Text = str | Sequence[str]  # One text, or a pair.
_CHUNK_SIZE = 4096
# transformers lets these settings overrule those of `tokenizer.json`.
_NORMALIZER_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPECIAL_TOKENS = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Maps texts, or pairs, to int32 `[n, 3, length]`: ids, segments and a mask.

    `length` is the longest example's, rounded up to a multiple of 8, and at most `max_length`.
    Of a pair that is too long, the longer text is cut first.

    Attributes:
      vocab_size: the number of tokens that the model has embeddings for. Others are refused.
      has_segments: whether the model tells the two texts of a pair apart by their segment.
    """

    files: ModelFiles
    max_length: int = 128
    vocab_size: int | None = None
    has_segments: bool = True

    def __call__(self, texts: Sequence[Text]) -> np.ndarray:
        return self.encode(texts)[0]

    def encode(self, texts: Sequence[Text]) -> tuple[np.ndarray, int]:
        """Returns the tokens, and the number of examples that were cut."""
        if isinstance(texts, str) or not len(texts):
            raise InputError("Give a list of texts, or of pairs of texts.")
        tokens = np.zeros((len(texts), 3, self.max_length), np.int32)
        num_cut = 0
        for start in range(0, len(texts), _CHUNK_SIZE):
            chunk = [_text_or_pair(text) for text in texts[start : start + _CHUNK_SIZE]]
            for row, encoding in enumerate(self._backend.encode_batch(chunk), start):
                length = len(encoding)
                tokens[row, :, :length] = encoding.ids, encoding.type_ids, encoding.attention_mask
                if encoding.overflowing:
                    num_cut += 1
        self._check_ids(tokens[:, 0])
        if not self.has_segments:
            tokens[:, 1] = 0
        longest = tokens[:, 2].sum(axis=1).max()
        padding = -longest % 8
        return np.ascontiguousarray(tokens[..., : longest + padding]), num_cut

    def _check_ids(self, ids: np.ndarray) -> None:
        highest = int(ids.max())
        if self.vocab_size is not None and highest >= self.vocab_size:
            raise InputError(
                f"The tokenizer of {self.files.name} gives {self._backend.id_to_token(highest)!r} "
                f"the id {highest:,}, but the model has embeddings for {self.vocab_size:,} tokens. "
                "Call resize_token_embeddings in transformers, and save the model again."
            )

    @functools.cached_property
    def _backend(self) -> Any:
        """The `tokenizers.Tokenizer`, which cuts texts to `max_length` and does not pad them."""
        library = require("tokenizers")
        path = self.files.find("tokenizer.json") or self.files.find("vocab.txt")
        if not path:
            raise InputError(
                f"{self.files.name} has no tokenizer.json or vocab.txt; "
                "save its tokenizer there too."
            )
        settings = self.files.json("tokenizer_config.json")
        try:
            loaded = _load_tokenizer(self.files, path, settings)
        except InputError:
            raise
        except Exception as error:  # tokenizers raises bare `Exception`s.
            raise InputError(f"Cannot read {path} ({error}); restore it.") from None
        backend = library.Tokenizer.from_str(loaded.to_str())
        backend.no_padding()
        side = settings.get("truncation_side", "right")
        backend.enable_truncation(self.max_length, direction=side)
        return backend


def _text_or_pair(text: Text) -> str | tuple[str, ...]:
    """Returns an example in the form that tokenizers takes, where a lone text is a string."""
    if isinstance(text, str):
        return text
    return text[0] if len(text) == 1 else tuple(text)


def _load_tokenizer(files: ModelFiles, path: epath.Path, settings: Settings) -> Any:
    """Loads a `tokenizer.json` or a `vocab.txt`, and applies what the files beside it say."""
    text = path.read_bytes().decode("utf-8-sig")
    normalizer = {
        field: settings[key] for key, field in _NORMALIZER_SETTINGS.items() if key in settings
    }
    added_tokens: dict[int, Settings] = {}
    if path.suffix == ".json":
        token_settings = settings
        tokenizer = _from_json(text, normalizer, settings.get("add_prefix_space"))
    else:
        token_settings = settings | files.json("special_tokens_map.json")
        tokenizer = _from_vocabulary(text, normalizer, token_settings)
        for word, token_id in files.json("added_tokens.json").items():
            added_tokens[token_id] = {"content": word}
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        added_tokens[int(token_id)] = token
    _add_tokens(tokenizer, added_tokens, token_settings.get("additional_special_tokens") or ())
    return tokenizer


def _from_json(text: str, normalizer: Settings, add_prefix_space: bool | None) -> Any:
    description = json.loads(text)
    stored_normalizer = description.get("normalizer") or {}
    if stored_normalizer.get("type") == "BertNormalizer":
        description["normalizer"] = stored_normalizer | normalizer
    pre_tokenizer = description.get("pre_tokenizer") or {}
    if pre_tokenizer.get("type") == "ByteLevel" and add_prefix_space is not None:
        pre_tokenizer["add_prefix_space"] = add_prefix_space
    return require("tokenizers").Tokenizer.from_str(json.dumps(description))


def _from_vocabulary(text: str, normalizer: Settings, token_settings: Settings) -> Any:
    """Builds BERT's WordPiece tokenizer from a text with one token on each line."""
    words = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    vocabulary = {word: token_id for token_id, word in enumerate(words)}
    special_tokens = {}
    for name in _SPECIAL_TOKENS:
        if token := token_settings.get(name):
            special_tokens[name] = token["content"] if isinstance(token, dict) else token
    return require("tokenizers").BertWordPieceTokenizer(vocabulary, **normalizer, **special_tokens)


def _add_tokens(
    tokenizer: Any, added_tokens: dict[int, Settings], special_words: Sequence[str]
) -> None:
    """Adds the tokens that the tokenizer lacks, and checks that each has its stored id."""
    library = require("tokenizers")
    for token_id, token in sorted(added_tokens.items()):
        word = token["content"]
        if tokenizer.token_to_id(word) is None:
            is_special = word in special_words
            fields = {"special": is_special, "normalized": not is_special} | token
            tokenizer.add_tokens([library.AddedToken(**fields)])
        if tokenizer.token_to_id(word) != token_id:
            raise ValueError(f"the added token {word} cannot have id {token_id}")
