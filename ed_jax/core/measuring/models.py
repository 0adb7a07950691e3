"""A user's model under measurement, traced or on the host: its outputs along a group of paths."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ed_jax.core.checks import activation, noise
from ed_jax.core.checks.activation import Ending
from ed_jax.core.checks.graph import ancestors, output_nodes
from ed_jax.core.checks.model import check_output_shape
from ed_jax.core.checks.nnx_modules import nnx_modules_copied
from ed_jax.core.errors import InputError, check_memory, numbers_per_row
from ed_jax.core.measuring import sizes
from ed_jax.core.measuring.configs import ByOutput, OutputConfigs, about_output
from ed_jax.core.measuring.float32 import call_in_float32, widen
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.params import unwrap_static
from ed_jax.core.numerics import PyTree
from ed_jax.core.paths import points_along
from ed_jax.core.sharding import with_auto_sharding

ModelFn = Callable[..., PyTree]


class Survey(NamedTuple):
    """What one look at a model tells, before it is measured.

    Attributes:
      endings: for each output, how it is computed last.
      depths: for each output, the length of the longest chain of operations behind it.
      numbers_per_point: the size of the model's largest array, for each point of a batch.
      epsilon: the precision of the narrow floats that it still rounds to, or 0 if it has none.
      exact: whether all of its arithmetic is known to have float32's precision.
      fixed_batch: whether it has refused a batch of one point.
    """

    endings: dict[Any, Ending]
    depths: dict[Any, int]
    numbers_per_point: int
    epsilon: float = 0.0
    exact: bool = False
    fixed_batch: bool = False


class Model(abc.ABC):
    """The functions that a measurement is given, with the config for each output."""

    on_host: bool

    def __init__(
        self,
        apply_fn: ModelFn,
        embed: ModelFn | None,
        configs: OutputConfigs,
        precision: str | None,
    ) -> None:
        self.configs = configs
        self._apply_fn, self._embed, self._precision = apply_fn, embed, precision

    @abc.abstractmethod
    def survey(self, params: Any, group: Group, chunk_size: int) -> Survey:
        """Checks the model's outputs, and finds their sizes."""

    @abc.abstractmethod
    def outputs(self, params: Any, group: Group, chunk_size: int) -> ByOutput:
        """Each output's `PathOutputs`. The model sees at most `chunk_size` points at once."""

    @abc.abstractmethod
    def map(self, f: Callable[[Any], PyTree], rows: Any) -> PyTree:
        """Applies `f` to one row at a time, and stacks the results."""

    def _default_precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision(self._precision or jax.default_matmul_precision.value)

    def _checked(self, returned: Any, num_points: int) -> ByOutput:
        """Names the outputs of one call, and checks their shapes."""
        outputs = self.configs.by_name(returned)
        for name, values in outputs.items():
            config = self.configs[name]
            try:
                output = "raw" if config.scale_free else config.output
                check_output_shape(values, num_points, output)
            except InputError as error:
                raise InputError(about_output(name, str(error))) from None
        remedy = "return fewer positions"
        check_memory(numbers_per_row(outputs), "The outputs for one point", remedy)
        return outputs

    def _keep_positions(self, values: Any, group: Group) -> sizes.PathOutputs:
        shape, num_nodes = values.shape[1:] or (1,), self.configs.shared.num_nodes
        count = sizes.positions_at_once(shape, num_nodes)
        remedy = "lower num_nodes"
        check_memory(num_nodes * count * shape[-1], "The outputs along a path", remedy)
        return with_auto_sharding(
            sizes.keep_positions, values, group.where, group.numbers, count=count
        )


class TracedModel(Model):
    """A model that JAX can trace. It runs in float32."""

    on_host = False

    def survey(self, params: Any, group: Group, chunk_size: int) -> Survey:
        def call(alphas: jax.Array, params: Any, group: Group) -> ByOutput:
            return self._call(params, self._embedded(params, group).at_nodes(alphas))

        def first_piece(alphas: jax.Array, params: Any, group: Group) -> ByOutput:
            num_paths, num_nodes = alphas.shape
            piece = alphas[:, : sizes.piece_length(num_paths, num_nodes, chunk_size)]
            return call_in_float32(call, piece, params, group)

        with self._default_precision():
            trace = jax.make_jaxpr(first_piece, return_shape=True)
            program, shapes = trace(group.paths.alphas, params, group)
        # What depends on the nodes, which are the first input, is computed for each point.
        varying = [i == 0 for i in range(len(program.in_avals))]
        nodes = dict(zip(shapes, output_nodes(program.jaxpr, varying), strict=True))
        endings = {name: activation.ending_of(node) for name, node in nodes.items()}
        for name, ending in endings.items():
            activation.check_ending(ending, self.configs[name].output)

        arrays = [node.aval for node in ancestors(nodes.values()) if node.depth]
        largest = max(math.prod(x.shape) for x in (*arrays, *shapes.values()))
        num_points = len(next(iter(shapes.values())))
        epsilon = noise.narrowest_epsilon(list(nodes.values()))
        return Survey(
            endings,
            depths={name: node.depth for name, node in nodes.items()},
            numbers_per_point=math.ceil(largest / num_points),
            epsilon=epsilon,
            exact=not epsilon and self._precision in ("highest", "float32"),
        )

    def outputs(self, params: Any, group: Group, chunk_size: int) -> ByOutput:
        def in_pieces(params: Any, group: Group) -> ByOutput:
            group = self._embedded(params, group)

            def one_piece(alphas: jax.Array) -> ByOutput:
                outputs = self._call(params, group.at_nodes(alphas))
                return jax.tree.map(lambda x: self._keep_positions(x, group), outputs)

            return self.map(one_piece, sizes.split_nodes(group.paths.alphas, chunk_size))

        with self._default_precision():
            pieces = call_in_float32(in_pieces, params, group)
        num_nodes = group.paths.alphas.shape[1]
        return ByOutput(
            (name, with_auto_sharding(sizes.join_pieces, piece, num_nodes=num_nodes))
            for name, piece in pieces.items()
        )

    def map(self, f: Callable[[Any], PyTree], rows: Any) -> PyTree:
        return jax.lax.map(f, rows)

    def _embedded(self, params: Any, group: Group) -> Group:
        if self._embed is None:
            return group
        x1, x2 = (_call_on_copies(self._embed, params, x) for x in (group.paths.x1, group.paths.x2))
        return group._replace(paths=group.paths._replace(x1=x1, x2=x2))

    def _call(self, params: Any, group: Group) -> ByOutput:
        points = points_along(group.paths, self.configs.shared.path, group.context)
        returned = _call_on_copies(self._apply_fn, params, *points)
        return self._checked(returned, group.paths.alphas.size)


def _call_on_copies(f: ModelFn, params: Any, *arguments: PyTree) -> PyTree:
    """Rebuilds the user's modules within the current trace, where they may change their state."""
    with nnx_modules_copied(f):
        return f(unwrap_static(params), *arguments)


class HostModel(Model):
    """A model of another library, which gets NumPy arrays and is never traced."""

    on_host = True

    def survey(self, params: Any, group: Group, chunk_size: int) -> Survey:
        """Tries a single point first, in case its outputs are huge."""
        group = self._embedded(params, group)
        fixed_batch = False
        try:
            first_path = jax.tree.map(lambda x: x[:1], group)
            outputs = self._call(params, first_path.at_nodes(first_path.paths.alphas[:, :1]))
        except Exception:  # Its batch may have a fixed size. If not, it fails again.
            pieces = np.asarray(sizes.split_nodes(group.paths.alphas, chunk_size))
            outputs = self._call(params, group.at_nodes(pieces[0]))
            fixed_batch = True
        largest = max(map(numbers_per_row, outputs.values()))
        return Survey(
            endings=dict.fromkeys(outputs, Ending.UNKNOWN),
            depths=dict.fromkeys(outputs, 0),
            numbers_per_point=largest,
            fixed_batch=fixed_batch,
        )

    def outputs(self, params: Any, group: Group, chunk_size: int) -> ByOutput:
        group = self._embedded(params, group)

        def one_piece(alphas: np.ndarray) -> ByOutput:
            outputs = self._call(params, group.at_nodes(alphas))
            with float64_if_any(outputs):
                return jax.tree.map(lambda x: self._keep_positions(x, group), outputs)

        pieces = self.map(one_piece, np.asarray(sizes.split_nodes(group.paths.alphas, chunk_size)))
        join = functools.partial(sizes.join_pieces, num_nodes=group.paths.alphas.shape[1])
        with float64_if_any(pieces):
            return ByOutput((name, jax.device_get(join(x))) for name, x in pieces.items())

    def map(self, f: Callable[[Any], PyTree], rows: Any) -> PyTree:
        return jax.tree.map(lambda *results: np.stack(results), *map(f, rows))

    def _embedded(self, params: Any, group: Group) -> Group:
        def embed(inputs: PyTree) -> PyTree:
            if self._embed is not None:
                with self._default_precision():
                    inputs = _copied(self._embed(params, _copied(inputs)))
            return jax.tree.map(widen, inputs)  # In fewer bits, a path's points would form steps.

        paths = group.paths
        return group._replace(paths=paths._replace(x1=embed(paths.x1), x2=embed(paths.x2)))

    def _call(self, params: Any, group: Group) -> ByOutput:
        paths = group.paths
        with float64_if_any((paths.x1, paths.x2)):
            arguments = _copied(points_along(paths, self.configs.shared.path))
        if group.context is not None:  # NumPy repeats it, so that int64 stays int64.
            num_nodes = paths.alphas.shape[1]
            arguments += (jax.tree.map(lambda x: np.repeat(x, num_nodes, axis=0), group.context),)
        with self._default_precision():
            returned = self._apply_fn(params, *arguments)
        return _copied(self._checked(returned, paths.alphas.size))


def _copied(tree: PyTree) -> PyTree:
    """A model on the host may write to its inputs, or reuse the memory of its outputs."""
    return jax.tree.map(lambda x: np.asarray(x).copy(), tree)


def float64_if_any(arrays: PyTree) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX keeps the host's float64, if any of these arrays has it."""
    wide = any(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in jax.tree.leaves(arrays))
    return jax.enable_x64(wide or jax.enable_x64.value)
