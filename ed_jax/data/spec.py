"""Which data to read, and how to split it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ed_jax.config.keys import Data


class Tokenizer(Protocol):
    """What turns texts into a model's inputs."""

    def encode(self, texts: Sequence[Sequence[str]], /) -> tuple[np.ndarray, int]:
        """The tokens of each example, and the number of examples that were cut."""


class Form(NamedTuple):
    """Examples are `photos`, `pixels`, `features`, `symbols` or `texts` of some `size`."""

    kind: str = "pixels"
    size: int = 32
    batch_size: int = 128


class DataSpec(Data):
    """The config's `data.*` keys, with what else decides how data is read.

    Attributes:
      tokenizer: with one, the data is text.
      encoding: a run's `Dataset.encoding` as JSON, in place of one from this training split.
      synthetic: the form of the data of that name.
    """

    task: str = "classification"
    tokenizer: Tokenizer | None = None
    encoding: str = ""
    synthetic: Form | None = None

    @property
    def stored(self) -> dict[str, Any]:
        """The `encoding`."""
        return json.loads(self.encoding or "{}")

    @property
    def marks(self) -> dict[str, Any]:
        """What a `Table` knows of decimal marks beforehand."""
        return {"decimal": self.decimal, "remembered": self.stored.get("marks", {})}
