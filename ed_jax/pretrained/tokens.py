"""Turns texts into token ids, with a checkpoint's own tokenizer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.pretrained.files import ModelFiles, require

Text = str | Sequence[str]  # One text, or a pair.
_CHUNK = 4096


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
        items = [t if isinstance(t, str) else t[0] if len(t) == 1 else tuple(t) for t in texts]
        tokens, cut = np.zeros((len(items), 3, self.max_length), np.int32), 0
        for start in range(0, len(items), _CHUNK):
            for row, found in enumerate(self._backend.encode_batch(items[start:][:_CHUNK]), start):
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
        try:
            text = path.read_bytes().decode("utf-8-sig")
            if path.suffix == ".json":
                backend = library.Tokenizer.from_str(text)
            else:
                words = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
                backend = library.BertWordPieceTokenizer(
                    {word: number for number, word in enumerate(words)},
                    lowercase=options.get("do_lower_case", True),
                    strip_accents=options.get("strip_accents"),
                    handle_chinese_chars=options.get("tokenize_chinese_chars", True),
                )
        except Exception as error:  # tokenizers raises bare `Exception`s.
            raise InputError(f"Cannot read {path} ({error}); restore it.") from None
        backend.no_padding()
        backend.enable_truncation(self.max_length)
        return backend
