"""Classification of token ids, with paths drawn between their embeddings."""

import dataclasses
from typing import Any

from ed_jax.tasks.classification import Classification
from ed_jax.tasks.task import Variables


@dataclasses.dataclass(frozen=True)
class TokenTask(Classification):
    """For a model with the methods `embed` and `classify`."""

    model: Any
    num_classes: int
    method = "classify"

    @property
    def num_outputs(self) -> int:
        """One logit for each class."""
        return self.num_classes

    def embed(self, variables: Variables, inputs: Any) -> Any:
        """The model's own embedding."""
        return self._adapter.apply(variables, inputs, "embed")
