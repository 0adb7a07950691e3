"""Classification of images, or of rows of features."""

import dataclasses

from ed_jax.tasks._inputs import Images
from ed_jax.tasks.classification import Classification


@dataclasses.dataclass(frozen=True)
class ImageTask(Images, Classification):
    """Its paths are drawn between normalised images."""
