"""Turns texts into token ids, with a checkpoint's own tokenizer."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.pretrained.files import ModelFiles, require

Text = str | Sequence[str]  # One text, or a pair.
_CHUNK = 4096
# transformers lets these settings overrule those of `tokenizer.json`.
_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPECIAL = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Maps texts, or pairs, to int32 `[n, 3, length]`: ids, segments and a mask.

    `length` is the longest example's, rounded up to a multiple of 8, and at most `max_length`.
    Of a pair that is too long, the longer text is cut first.
    """

    files: ModelFiles
    max_length: int = 128

    def __call__(self, texts: Sequence[Text]) -> np.ndarray:
        return self.encode(texts)[0]

    def encode(self, texts: Sequence[Text]) -> tuple[np.ndarray, int]:
        """The tokens, and the number of examples that were cut."""
        if isinstance(texts, str) or not len(texts):
            raise InputError("Give a list of texts, or of pairs of texts.")
        tokens, cut = np.zeros((len(texts), 3, self.max_length), np.int32), 0
        for start in range(0, len(texts), _CHUNK):
            own = texts[start : start + _CHUNK]
            items = [t if isinstance(t, str) else t[0] if len(t) == 1 else tuple(t) for t in own]
            for row, found in enumerate(self._backend.encode_batch(items), start):
                tokens[row, :, : len(found)] = found.ids, found.type_ids, found.attention_mask
                cut += bool(found.overflowing)
        longest = tokens[:, 2].sum(axis=1).max()
        return np.ascontiguousarray(tokens[..., : longest + -longest % 8]), cut

    @functools.cached_property
    def _backend(self) -> Any:
        library, files = require("tokenizers"), self.files
        path = files.find("tokenizer.json") or files.find("vocab.txt")
        if not path:
            raise InputError(
                f"{files.name} has no tokenizer.json or vocab.txt; save its tokenizer there too."
            )
        options = files.json("tokenizer_config.json")
        normalizer = {k: options[key] for key, k in _NORMALIZER.items() if key in options}
        try:
            text = path.read_bytes().decode("utf-8-sig")
            if path.suffix == ".json":
                backend, special, added = _from_json(library, text, normalizer), options, {}
            else:
                special = options | files.json("special_tokens_map.json")
                backend = _from_vocabulary(library, text, normalizer, special)
                words = files.json("added_tokens.json")
                added = {number: {"content": word} for word, number in words.items()}
            added |= {int(i): x for i, x in options.get("added_tokens_decoder", {}).items()}
            _add_tokens(library, backend, added, special.get("additional_special_tokens") or ())
        except InputError:
            raise
        except Exception as error:  # tokenizers raises bare `Exception`s.
            raise InputError(f"Cannot read {path} ({error}); restore it.") from None
        backend = library.Tokenizer.from_str(backend.to_str())
        backend.no_padding()
        side = options.get("truncation_side", "right")
        backend.enable_truncation(self.max_length, direction=side)
        return backend


def _from_json(library: Any, text: str, normalizer: dict[str, Any]) -> Any:
    described = json.loads(text)
    if (described.get("normalizer") or {}).get("type") == "BertNormalizer":
        described["normalizer"] |= normalizer
    return library.Tokenizer.from_str(json.dumps(described))


def _from_vocabulary(
    library: Any, text: str, normalizer: dict[str, Any], special: dict[str, Any]
) -> Any:
    words = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    given = {name: special[name] for name in _SPECIAL if special.get(name)}
    tokens = {name: x["content"] if isinstance(x, dict) else x for name, x in given.items()}
    numbers = {word: number for number, word in enumerate(words)}
    return library.BertWordPieceTokenizer(numbers, **normalizer, **tokens)


def _add_tokens(library: Any, backend: Any, added: dict[int, Any], special: Sequence[str]) -> None:
    for number, token in sorted(added.items()):
        if backend.token_to_id(token["content"]) is None:
            kept = token["content"] in special
            fields = {"special": kept, "normalized": not kept} | token
            backend.add_tokens([library.AddedToken(**fields)])
        if backend.token_to_id(token["content"]) != number:
            raise ValueError(f"the added token {token['content']} cannot have id {number}")
