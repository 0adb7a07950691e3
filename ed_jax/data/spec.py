"""Which data to read, and how to split it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ed_jax.config.keys import Data


class Tokenizer(Protocol):
    """Anything that turns texts into a model's inputs."""

    def encode(self, texts: Sequence[Sequence[str]], /) -> tuple[np.ndarray, int]:
        """Returns the tokens of each example, and the number of examples that were cut."""


class Form(NamedTuple):
    """What synthetic data looks like.

    Attributes:
      kind: `photos`, `pixels`, `features`, `symbols` or `texts`.
      size: the side of an image, or the number of features or tokens in an example.
      batch_size: the run's batch size, of which each split holds a multiple.
    """

    kind: str = "pixels"
    size: int = 32
    batch_size: int = 128


class DataSpec(Data):
    """The config's `data.*` keys, with what else decides how data is read.

    Attributes:
      task: the name of the task, which decides how targets are read.
      tokenizer: the model's tokenizer. If there is one, the data is read as text.
      encoding: a run's `Dataset.encoding` as JSON, in place of one from this training split.
      synthetic: the form of the data, if its name is `synthetic`.
    """

    task: str = "classification"
    tokenizer: Tokenizer | None = None
    encoding: str = ""
    synthetic: Form | None = None

    @property
    def stored(self) -> dict[str, Any]:
        """The stored run's `encoding` as a dict, which is empty if there is no such run."""
        return json.loads(self.encoding or "{}")

    @property
    def marks(self) -> dict[str, Any]:
        """The keywords that tell `open_table` what is already known of decimal marks."""
        return {"decimal": self.decimal, "remembered": self.stored.get("marks", {})}
