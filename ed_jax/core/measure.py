"""Measuring ED: as one pure function, or by a loop on the host for data of any size."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ed_jax.core import chunks
from ed_jax.core.batches import as_batch, check_rows, count_examples
from ed_jax.core.config import EDConfig
from ed_jax.core.devices import Layout, fitting_chunk
from ed_jax.core.errors import InputError, check_integer, check_number
from ed_jax.core.estimate import EDEstimate
from ed_jax.core.measured import Configs, Group, Measured, ModelFn, Named
from ed_jax.core.numerics import PyTree
from ed_jax.core.pairs import check_pairable, checked_pairs, take_pairs
from ed_jax.core.sharding import automatic
from ed_jax.core.tracing import Program, wrap_static

DEFAULT_CHUNK_SIZE = 256
# Fewer paths than this give too rough a standard error to stop on.
_MIN_PATHS = 16


class Indexable(Protocol):
    """A source of examples that can be read in any order."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def estimate_ed(
    apply_fn: ModelFn,
    params: Any,
    data: PyTree,
    key: jax.Array,
    *,
    where: Any = None,
    context: PyTree = None,
    pairs: ArrayLike | None = None,
    config: Configs = EDConfig.for_measuring(),
    embed: ModelFn | None = None,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    precision: str | None = "highest",
) -> Any:
    """Estimates a model's ED on random paths between the examples of `data`.

    It is pure. Each call traces the model anew, and compiles only if it computes something else:
    other weights, or a fresh lambda, cost no compilation. The ends of each path are drawn
    independently, so the standard error is that over keys for this `data`.

    Args:
      apply_fn: `apply_fn(params, batch)` returns `[n]`, `[n, C]` or `[n, ..., C]`, or a dict of
        such arrays, in inference mode. Each position has paths of its own.
      params: a pytree of arrays, or an NNX or Equinox module. Sharded arrays stay sharded.
      data: an array, a data frame, or a pytree of them, with one row for each example.
      key: a PRNG key. With one key, different models are measured on the same paths.
      where: boolean `[len(data), ...]`. Only positions that are true at both ends count.
      context: a pytree with one row for each example, which is not blended. The model is called
        as `apply_fn(params, batch, context)`, with the context of each path's `x1`.
      pairs: integers `[P, 2]`, the rows of each path's `x1` and `x2`, in place of random ones.
      config: the settings of the method, in which `pairs` overrules `num_paths`. For a model that
        returns a dict it may be a dict too, whose configs agree on the paths and the nodes.
      embed: `embed(params, batch)` maps the ends into the space where paths are drawn.
        `apply_fn` then takes points of that space.
      chunk_size: the most points the model sees at once. It bounds memory, and does not
        change the result beyond rounding.
      precision: the default precision of the model's own matrix products, whose rounding
        would read as high degree. None leaves JAX's setting alone.

    Returns:
      An `EDEstimate`, or a dict of them. What would be refused for its values, such as a model
      in training mode, is NaN under `jax.jit`.

    Examples:
      >>> data = jnp.array([[0.0], [2.0]])
      >>> config = EDConfig.for_measuring(num_paths=4, output="raw")
      >>> result = estimate_ed(lambda w, x: w * x, 3.0, data, jax.random.key(0), config=config)
      >>> round(float(result), 2)  # The line 3 + 3t has c_1 = 3.
      3.0
    """
    model = Measured(apply_fn, embed, config, precision)
    rows = as_batch(data, floats=embed is None), *as_batch((where, context), floats=False)
    size = count_examples(rows[0])
    count, pairs, outside = _checked(model.config, rows, size, pairs, chunk_size)
    group_size = min(max(chunk_size // model.config.num_nodes, 1), count)

    def measure(params: Any, rows: PyTree, key: jax.Array, pairs: Any) -> tuple[Any, Any]:
        def draw(numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
            return automatic(
                _given, chunks.draw_paths(key, numbers, size, model.config), pairs, numbers
            )

        def tally(start: jax.Array) -> tuple[Named, jax.Array]:
            alphas, ends = draw(start + jnp.arange(group_size))  # The last group is filled up.
            group = Group.between(alphas, *take_pairs(rows, ends))
            return chunks.tally(model, params, group, chunk_size), ends

        found = jax.lax.map(tally, jnp.arange(0, count, group_size))
        alphas = chunks.probe_nodes(model, count, chunk_size)
        few = Group.between(
            jnp.asarray(alphas), *take_pairs(rows, draw(jnp.arange(len(alphas)))[1])
        )
        found = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], found)
        return found, chunks.probe(model, params, few)

    arguments = wrap_static(params), rows, key, pairs
    (tallies, ends), differs = Program(measure, *arguments)(*arguments)
    return chunks.summarize(model, tallies, ends, outside, chunks.refuse_training_mode(differs))


def _checked(
    config: EDConfig, rows: tuple[Any, ...], size: int, pairs: Any, chunk_size: int
) -> tuple[int, Any, Any]:
    """Refuses what cannot be measured. Returns the number of paths, and `checked_pairs`."""
    check_integer("chunk_size", chunk_size, 1)
    check_rows(rows[1], rows[2], size)
    if pairs is not None:
        pairs, outside = checked_pairs(pairs, size)
        return len(pairs), pairs, outside
    if config.num_paths is None:
        raise InputError(
            "num_paths=None means half the batch, and a measurement has no batch. "
            "Use EDConfig.for_measuring(), or set num_paths."
        )
    check_pairable(size, config.num_paths)
    return config.num_paths, None, False


def _given(drawn: tuple[Any, Any], pairs: Any, numbers: Any) -> tuple[Any, Any]:
    """The nodes and the pairs that were drawn, or the user's pairs in their place."""
    return drawn if pairs is None else (drawn[0], pairs[numbers % len(pairs)])


def measure_ed(
    apply_fn: ModelFn,
    params: Any,
    source: Indexable | dict[str, Any],
    key: jax.Array,
    *,
    where: Any = None,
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
      chunk_size: the most points that one device sees at once.
      transform: maps an item of `source` to the model's input, on the host.
      target_stderr: after `config.num_paths` paths, go on until the standard error is
        this small, or until `max_paths`.
      target_relative_stderr: the same, for the standard error divided by the mean.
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
    model = Measured(apply_fn, embed, config, precision, on_host)
    # Indexing a sharded array would need its mesh, and a trip to the devices for each row.
    where, context, pairs = _from_devices(as_batch((where, context, pairs), floats=False))
    if isinstance(source, dict) or hasattr(source, "shape"):
        source = _from_devices(as_batch(source, floats=embed is None))
    size = count_examples(source) if isinstance(source, dict) else len(source)
    wanted, pairs, _ = _checked(model.config, (source, where, context), size, pairs, chunk_size)
    targets = target_stderr, target_relative_stderr
    check_integer("max_paths", max_paths, 1)
    for target in (target for target in targets if target is not None):
        check_number("A target standard error", target, minimum=1e-12)
        if pairs is not None:
            raise InputError("pairs= fixes the paths; leave it out, or the target standard error.")
        wanted = max(wanted, min(_MIN_PATHS, max_paths))
    if on_host and (devices or memory_limit is not None):
        raise InputError("With on_host=True, leave out devices and memory_limit; set chunk_size.")

    params = params if on_host else wrap_static(params)
    layout = None if on_host else Layout.of(params, devices)
    ways, bits = layout.ways if layout else 1, np.asarray(jax.random.key_data(key))
    share = math.ceil(wanted / ways)

    def draw(bits: jax.Array, numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))  # Free of any mesh.
        return chunks.draw_paths(own, numbers, size, model.config)

    drawing = functools.cache(lambda count: Program(draw, bits, np.arange(count)))

    def read(start: int, count: int, alphas: Any = None) -> tuple[Group, np.ndarray]:
        numbers = np.arange(start, start + max(count, 16))  # So small groups share one program.
        found = _given(jax.device_get(drawing(len(numbers))(bits, numbers)), pairs, numbers)
        drawn, ends = (x[:count] for x in found)
        rows = (
            (
                read_examples(source, i, transform),
                *jax.tree.map(lambda x, i=i: np.asarray(x[i]), (where, context)),
            )
            for i in ends.T
        )
        group = Group.between(drawn if alphas is None else alphas, *rows)
        return layout.put(group, layout.axes) if layout else group, ends

    def paths_at_once(chunk_size: int) -> int:
        return min(max(chunk_size // model.config.num_nodes, 1), share) * ways

    def evaluator(group: Group, chunk_size: int) -> Any:
        points = chunk_size * (ways if layout and not layout.copies else 1)
        f = functools.partial(chunks.tally, model, chunk_size=points)
        return layout.program(f, params, group, shared=True) if layout else f

    def lower(chunk_size: int) -> jax.stages.Lowered:
        group, _ = read(0, paths_at_once(chunk_size))
        return evaluator(group, chunk_size).lower(params, group)

    with jax.set_mesh(layout and layout.ambient), _progress_bar(wanted, progress) as report:
        params = layout.put(params) if layout and layout.copies else params
        if memory_limit is not None:
            largest = min(chunk_size, share * model.config.num_nodes)
            chunk_size = fitting_chunk(lower, largest, memory_limit)
        alphas = chunks.probe_nodes(model, wanted, chunk_size, ways)
        few, probe = read(0, len(alphas), alphas)[0], functools.partial(chunks.probe, model)
        differs = layout.program(probe, params, few, shared=False) if layout else probe
        chunks.refuse_training_mode(differs(params, few))

        group_size, done, evaluate = paths_at_once(chunk_size), list[Any](), None
        while True:
            for start in range(len(done) * group_size, wanted, group_size):
                group, ends = read(start, group_size)
                evaluate = evaluate or evaluator(group, chunk_size)
                done.append((evaluate(params, group), ends))
                # Waiting for the group before lets reading overlap the devices' work.
                jax.block_until_ready(done[-2:-1])
                report(start, wanted)
            found = jax.tree.map(lambda *parts, n=wanted: np.concatenate(parts)[:n], *done)
            result = chunks.summarize(model, *found)
            report(wanted, wanted)
            each = result.values() if isinstance(result, dict) else [result]
            needed = min(max(_paths_needed(estimate, *targets) for estimate in each), max_paths)
            if needed <= wanted:
                return result
            wanted = needed


def _from_devices(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)


def read_examples(
    source: Any, indices: np.ndarray, transform: Callable[[Any], PyTree] | None
) -> PyTree:
    """Some of the examples that `measure_ed` takes, as a batch."""
    examples = []
    for index in indices.tolist():
        if isinstance(source, dict):
            item = jax.tree.map(lambda x, index=index: x[index], source)
        else:
            item = source[index]
        example = jax.tree.map(np.asarray, transform(item) if transform else item)
        floats = (x for x in jax.tree.leaves(example) if jnp.issubdtype(x.dtype, jnp.floating))
        if not all(np.isfinite(x).all() for x in floats):
            raise InputError(f"Example {index} holds NaN or infinite values; mend or remove it.")
        examples.append(example)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *examples)


def _paths_needed(result: EDEstimate, absolute: float | None, relative: float | None) -> int:
    """How many paths would meet the targets, given that the error falls as `1 / √n`."""
    count, stderr = len(result.per_path), float(result.stderr)
    target = min(absolute or math.inf, relative * float(result.mean) if relative else math.inf)
    if stderr <= target or count < 2:
        return count
    return math.ceil(count * min(1.05 * (stderr / target) ** 2, 2))


@contextlib.contextmanager
def _progress_bar(total: int, show: bool) -> Iterator[Callable[[int, int], None]]:
    if not show:
        yield lambda done, total: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="ED", unit="path", leave=False) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
