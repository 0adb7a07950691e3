"""Chooses between the paper's procedure, node for node, and the route for smooth paths."""

from typing import Any

from ed_jax.core.measuring import sizes, smooth_paths, tally
from ed_jax.core.measuring.configs import ByOutput
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.models import Model, Survey


def group_size(model: Model, survey: Survey, chunk_size: int, num_paths: int) -> int:
    """How many of `num_paths` paths make one group."""
    if smooth_paths.applies(model, survey):
        return smooth_paths.paths_at_once(model, survey, chunk_size, num_paths)
    return sizes.paths_at_once(chunk_size, model.configs.shared.num_nodes, num_paths)


def tally_group(
    model: Model, survey: Survey, chunk_size: int, params: Any, group: Group
) -> ByOutput:
    """Runs the model along a group of paths, and returns a `Tally` for each of its outputs."""
    if smooth_paths.applies(model, survey):
        return smooth_paths.tally_group(model, chunk_size, params, group)
    return tally.tally_group(model, survey, chunk_size, params, group)
