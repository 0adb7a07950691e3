"""Classification of token ids."""

import dataclasses

from ed_jax.tasks._inputs import Tokens
from ed_jax.tasks.classification import Classification


@dataclasses.dataclass(frozen=True)
class TokenTask(Tokens, Classification):
    """Its paths are drawn between their embeddings."""
