"""`measure_ed`: a measurement as a loop on the host, for data of any size and on all devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError, check_integer, check_number
from ed_jax.core.measuring import probe, routes, sizes
from ed_jax.core.measuring.configs import ByOutput, Configs, OutputConfigs
from ed_jax.core.measuring.devices import Placement, fitting_chunk, place_model
from ed_jax.core.measuring.estimate import EDEstimate
from ed_jax.core.measuring.examples import Examples, Indexable, to_host
from ed_jax.core.measuring.groups import Group, count_paths, numbered_rows, path_drawer
from ed_jax.core.measuring.models import HostModel, Model, ModelFn, TracedModel
from ed_jax.core.measuring.sizes import DEFAULT_CHUNK_SIZE
from ed_jax.core.measuring.summary import summarize
from ed_jax.core.numerics import PyTree
from ed_jax.core.pairs import checked_pairs

# Fewer paths than this give too rough a standard error to stop on.
_MIN_PATHS = 16


def measure_ed(
    apply_fn: ModelFn,
    params: Any,
    source: Indexable | dict[str, Any],
    key: jax.Array,
    *,
    where: ArrayLike | None = None,
    context: PyTree = None,
    pairs: ArrayLike | None = None,
    config: Configs = EDConfig.for_measuring(),
    embed: ModelFn | None = None,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    precision: str | None = "highest",
    transform: Callable[[Any], PyTree] | None = None,
    target_stderr: float | None = None,
    target_relative_stderr: float | None = None,
    max_paths: int = 10_000,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
    memory_limit: float | None = None,
    on_host: bool = False,
) -> Any:
    """Measures a model's ED on all local devices, reading only the examples it needs.

    With the same key it measures the same paths as `estimate_ed`, whose arguments it shares.

    Args:
      source: anything with `len` and integer indexing that yields one input at a time
        (an array, a memory map, a list, a grain or TFDS source), a data frame, or a dict
        of arrays.
      chunk_size: the most points that one device sees at once. Large models see fewer.
      transform: maps an item of `source` to the model's input, on the host.
      target_stderr: after `config.num_paths` paths, go on until the standard error is
        this small, or until `max_paths`.
      target_relative_stderr: a target for the standard error divided by the mean.
      max_paths: where to give up on a target.
      devices: the devices to use; by default those of the parameters' mesh if they are sharded,
        or of `jax.set_mesh`, or else all local ones. Other devices each get a whole copy.
      progress: whether to show a progress bar.
      memory_limit: in bytes, for one device's buffers, the parameters included. `chunk_size`
        is lowered until the compiled program fits.
      on_host: call `apply_fn` and `embed` with NumPy arrays, and never trace them, so that they
        can run a PyTorch, ONNX or scikit-learn model. `params` is passed on as it is, and
        float64 data stays float64.

    Returns:
      The estimate, whose `config.num_paths` is the number of paths that were measured.
    """
    model = (HostModel if on_host else TracedModel)(
        apply_fn, embed, OutputConfigs(config), precision
    )
    examples = Examples(source, where, context, transform, floats=embed is None)
    given_pairs = None if pairs is None else checked_pairs(to_host(pairs), len(examples))[0]
    num_paths = count_paths(model.configs.shared, given_pairs, len(examples))
    check_integer("chunk_size", chunk_size, 1)
    check_integer("max_paths", max_paths, 1)
    if on_host and (devices or memory_limit is not None):
        raise InputError("With on_host=True, leave out devices and memory_limit; set chunk_size.")
    targets = [x for x in (target_stderr, target_relative_stderr) if x is not None]
    for target in targets:
        check_number("A target standard error", target, minimum=1e-12)
    if targets and pairs is not None:
        raise InputError("pairs= fixes the paths; leave it out, or the target standard error.")
    if targets:
        num_paths = max(num_paths, min(_MIN_PATHS, max_paths))

    from tqdm.auto import tqdm  # Importing ed_jax needs only jax, numpy and chex.

    with (
        place_model(params, devices, on_host) as placement,
        tqdm(total=num_paths, desc="ED", unit="path", leave=False, disable=not progress) as bar,
    ):
        paths = _NumberedPaths(examples, key, model.configs.shared, given_pairs, num_paths)
        measurement = _Measurement(model, placement, paths, num_paths, chunk_size)
        if memory_limit is not None:
            measurement.fit_in_memory(memory_limit)
        measurement.refuse_training_mode()
        while True:
            bar.total = num_paths
            result = measurement.extend_to(num_paths, lambda done: bar.update(done - bar.n))
            estimates = result.values() if isinstance(result, dict) else [result]
            needed = max(_paths_needed(x, target_stderr, target_relative_stderr) for x in estimates)
            if min(needed, max_paths) <= num_paths:
                return result
            num_paths = min(needed, max_paths)


class _NumberedPaths:
    """Draws the paths that `estimate_ed` draws for the same key, and reads their ends."""

    def __init__(
        self,
        examples: Examples,
        key: jax.Array,
        config: EDConfig,
        pairs: np.ndarray | None,
        num_paths: int,
    ) -> None:
        self._examples, self._pairs = examples, pairs
        # Paths are drawn in blocks of one size, so that all groups share a compiled program.
        self._block_size = sizes.paths_at_once(sizes.MAX_NODES_DRAWN, config.num_nodes, num_paths)
        self._draw = path_drawer(key, config, len(examples), self._block_size)
        self._block = functools.lru_cache(maxsize=1)(self._draw_block)

    def _draw_block(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(self._draw(index * self._block_size))

    def read(self, start: int, count: int) -> tuple[Group, np.ndarray]:
        """The group of `count` paths from the number `start` on, and its pairs."""
        numbers = np.arange(start, start + count)
        places = [divmod(number, self._block_size) for number in numbers.tolist()]
        drawn = [[x[row] for x in self._block(index)] for index, row in places]
        alphas, pairs = (np.stack(column) for column in zip(*drawn, strict=True))
        if self._pairs is not None:
            pairs = numbered_rows(self._pairs, numbers)
        return self._examples.group(numbers, alphas, pairs), pairs


class _Measurement:
    """The groups of paths that have been measured so far. `num_paths` is the least to expect."""

    def __init__(
        self,
        model: Model,
        placement: Placement,
        paths: _NumberedPaths,
        num_paths: int,
        chunk_size: int,
    ) -> None:
        self._model, self._placement, self._paths = model, placement, paths
        self._num_paths, self._num_nodes = num_paths, model.configs.shared.num_nodes
        self._paths_per_share = math.ceil(num_paths / placement.shares)
        self._done: list[tuple[ByOutput, np.ndarray]] = []

        per_call = placement.shares_per_call
        group, _ = paths.read(0, self._share_size(chunk_size) * per_call)
        self._survey = model.survey(
            placement.params, placement.as_one_call(group), chunk_size * per_call
        )
        self._chunk_size = sizes.points_at_once(chunk_size, self._survey.numbers_per_point)
        self._effort = sizes.effort_for(num_paths * self._num_nodes, self._survey.numbers_per_point)

    def fit_in_memory(self, limit: float) -> None:
        """Lowers the chunk size until the compiled program needs at most `limit` bytes."""

        def lower(chunk_size: int) -> jax.stages.Lowered:
            group, _ = self._read(0, chunk_size)
            return self._program(group, chunk_size).lower(self._placement.params, group)

        largest = min(self._chunk_size, self._paths_per_share * self._num_nodes)
        self._chunk_size = fitting_chunk(lower, largest, limit)

    def refuse_training_mode(self) -> None:
        placement = self._placement
        alphas = probe.probe_nodes(self._model, self._num_paths, self._chunk_size, placement.shares)
        group = placement.share_out(self._paths.read(0, len(alphas))[0].at_nodes(alphas))
        f = functools.partial(probe.depends_on_batch, self._model, self._survey)
        effort = sizes.effort_for(2 * alphas.size, self._survey.numbers_per_point)
        program = placement.program(f, group, effort, path_by_path=False)
        probe.refuse_training_mode(program(placement.params, group))

    def extend_to(self, num_paths: int, show_progress: Callable[[int], Any]) -> Any:
        """Measures further groups, and returns the result for the first `num_paths` paths."""
        group_size = self._share_size(self._chunk_size) * self._placement.shares
        for start in range(len(self._done) * group_size, num_paths, group_size):
            group, pairs = self._read(start, self._chunk_size)
            if not self._done:
                self._tally = self._program(group, self._chunk_size)
            self._done.append((self._tally(self._placement.params, group), pairs))
            # Waiting only for the group before lets reading overlap the devices' work.
            jax.block_until_ready(self._done[-2:-1])
            show_progress(start)
        tallies, pairs = jax.tree.map(lambda *parts: np.concatenate(parts)[:num_paths], *self._done)
        show_progress(num_paths)
        return summarize(self._model.configs, self._survey, tallies, pairs)

    def _share_size(self, chunk_size: int) -> int:
        return sizes.paths_at_once(chunk_size, self._num_nodes, self._paths_per_share)

    def _read(self, start: int, chunk_size: int) -> tuple[Group, np.ndarray]:
        group_size = self._share_size(chunk_size) * self._placement.shares
        group, pairs = self._paths.read(start, group_size)
        return self._placement.share_out(group), pairs

    def _program(self, group: Group, chunk_size: int) -> Any:
        points = chunk_size * self._placement.shares_per_call
        f = functools.partial(routes.tally_group, self._model, self._survey, points)
        return self._placement.program(f, group, self._effort, path_by_path=True)


def _paths_needed(estimate: EDEstimate, absolute: float | None, relative: float | None) -> int:
    """How many paths would meet the targets, given that the error falls as `1 / √n`."""
    count, stderr = len(estimate.per_path), float(estimate.stderr)
    target = min(absolute or math.inf, relative * float(estimate.mean) if relative else math.inf)
    if stderr <= target or count < 2:
        return count
    return math.ceil(count * min(1.05 * (stderr / target) ** 2, 2))
