"""Chooses between the paper's procedure, node for node, and the route for smooth paths."""

from typing import Any

from ed_jax.core.measuring import smooth_paths, tally
from ed_jax.core.measuring.configs import ByOutput
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.models import Model, Survey


def tally_group(
    model: Model, survey: Survey, chunk_size: int, params: Any, group: Group
) -> ByOutput:
    """Runs the model along a group of paths, and returns a `Tally` for each of its outputs."""
    if smooth_paths.applies(model, survey):
        return smooth_paths.tally_group(model, chunk_size, params, group)
    return tally.tally_group(model, survey, chunk_size, params, group)
