"""Resizes a vision transformer's table of positions, for images of another size."""

import math

import jax
import numpy as np


def resize_positions(table: np.ndarray, side: int) -> np.ndarray:
    """Turns a table `[1, 1 + n², width]` into one for `side × side` patches, as transformers does.

    The first row belongs to the class token, and stays. A table of any other form is returned as
    it is, for the check of the weights' shapes to refuse.
    """
    class_position, patch_positions = table[:, :1], table[0, 1:]
    old_side = math.isqrt(len(patch_positions))
    if old_side == side or old_side**2 != len(patch_positions):
        return table
    grid = patch_positions.reshape(old_side, old_side, -1)
    resized = jax.image.resize(grid, (side, side, grid.shape[2]), "cubic-pytorch", antialias=False)
    return np.concatenate([class_position, np.reshape(resized, (1, side**2, -1))], axis=1)
