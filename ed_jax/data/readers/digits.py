"""The UCI handwritten digits (Alpaydin and Kaynak), which ship inside scikit-learn."""

import numpy as np

from ed_jax.data.sources import ArraySource, Catalog, fixed_order


def open_digits() -> Catalog:
    """1,797 images of 8×8, split once into 400 to train, 497 to validate and 900 to test."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    labels = digits.target.astype(np.int32)
    parts = np.split(fixed_order(len(labels)), [400, 897])
    splits = {
        name: ArraySource(images[part], labels[part], f"the digits' {name} split")
        for name, part in zip(("train", "validation", "test"), parts, strict=True)
    }
    return Catalog("the digits", tuple(splits), splits.__getitem__, tuple("0123456789"))
