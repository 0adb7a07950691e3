"""All that a report shows of one model: its ED, a scale for it, and what lies behind it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.batches import as_batch, count_examples
from ed_jax.core.config import EDConfig
from ed_jax.core.devices import Layout
from ed_jax.core.errors import InputError
from ed_jax.core.estimate import EDByClass, EDEstimate
from ed_jax.core.measure import DEFAULT_CHUNK_SIZE, estimate_ed, measure_ed, read_examples
from ed_jax.core.measured import Configs, Group, Measured, ModelFn, Named
from ed_jax.core.outputs import activate, kept_positions
from ed_jax.core.tracing import wrap_static

SHOWN_PATHS = 3
_MAX_END_OUTPUTS = 2**26  # Past this, the linear scale is taken on fewer paths.
_MAX_COLUMNS = 6


class ShownPath(NamedTuple):
    """One path, from the example at α = 0 to that at α = 1.

    Attributes:
      rows, classes, pictures: of the two examples. Pictures are floats in [0, 1].
      outputs: `[r, C]`, as they are fitted; of the position that varies most, if there are several.
      columns: for rows of features, those that differ most: a name and both values.
    """

    ed: float
    rows: tuple[int, int]
    alphas: np.ndarray
    outputs: np.ndarray
    classes: Sequence[str] = ()
    pictures: np.ndarray | None = None
    columns: Sequence[tuple[str, float, float]] = ()


class Reading(NamedTuple):
    """One model in a report.

    Attributes:
      estimate: its ED, and `ranking` the same in `EDConfig.for_ranking`.
      linear: the ED of a linear model with the same outputs at the ends of the first paths.
      by_class: by its labels, or else by the classes that it `predicted`.
      layers: for a model that returns a dict, each entry's ED.
      history: rows with a `step` and an `ed`.
      scores: further cells for its row of the table.
    """

    name: str
    estimate: EDEstimate
    ranking: EDEstimate
    linear: EDEstimate | None = None
    paths: Sequence[ShownPath] = ()
    by_class: EDByClass | None = None
    predicted: bool = False
    output_names: Sequence[str] = ()
    layers: Mapping[str, EDEstimate] = {}
    history: Sequence[Mapping[str, Any]] = ()
    scores: Mapping[str, str] = {}


@dataclasses.dataclass
class Subject:
    """A model and its data, with the further `options` of `measure_ed`."""

    apply_fn: ModelFn
    params: Any
    source: Any
    options: dict[str, Any]

    def __post_init__(self) -> None:
        if isinstance(self.source, dict) or hasattr(self.source, "shape"):
            batch = as_batch(self.source, floats=self.options.get("embed") is None)
            self.source = jax.tree.map(np.asarray, batch)

    def __len__(self) -> int:
        return count_examples(self.source) if isinstance(self.source, dict) else len(self.source)

    def inputs(self, rows: np.ndarray) -> Any:
        return read_examples(self.source, rows, self.options.get("transform"))

    def rows_of(self, option: str, rows: np.ndarray) -> Any:
        """Of `where` or `context`."""
        given = as_batch(self.options.get(option), floats=False)
        return jax.tree.map(lambda x: np.asarray(x)[rows], given)

    def outputs(self, pairs: np.ndarray, alphas: np.ndarray, path: Any = "line") -> Named:
        """Each of the model's outputs `[P, r, ..., C]` at the same nodes of some paths."""
        options, config = self.options, EDConfig(output="raw", path=path)
        host, chunk = options.get("on_host", False), options.get("chunk_size", DEFAULT_CHUNK_SIZE)
        precision = options.get("precision", "highest")
        model = Measured(self.apply_fn, options.get("embed"), config, precision, host)
        params = self.params if host else wrap_static(self.params)
        layout = None if host else Layout.of(params, options.get("devices"))
        size, parts, program = min(max(chunk // len(alphas), 1), len(pairs)), [], None

        def f(params: Any, group: Group) -> Named:
            return model.outputs(params, group, chunk)

        with jax.set_mesh(layout and layout.ambient):
            params = layout.put(params) if layout and layout.copies else params
            for start in range(0, len(pairs), size):
                own = np.resize(pairs[start : start + size], (size, 2))
                ends = ((self.inputs(i), None, self.rows_of("context", i)) for i in own.T)
                group = Group.between(np.tile(alphas.astype(np.float32), (size, 1)), *ends)
                group = layout.put(group) if layout else group
                program = program or (layout.program(f, params, group, False) if layout else f)
                parts.append(jax.device_get(program(params, group)))

        def joined(*groups: np.ndarray) -> np.ndarray:
            shape = groups[0].shape[2:] or (1,)
            x = np.stack(groups).reshape(len(groups), len(groups[0]), size, -1, *shape)
            x = x.swapaxes(1, 2).reshape(len(groups) * size, -1, *shape)
            return x[: len(pairs), : len(alphas)].astype(np.promote_types(x.dtype, np.float32))

        return jax.tree.map(joined, *parts)


def measure(subject: Subject, key: jax.Array, config: Configs, name: str) -> tuple[Reading, Any]:
    """The estimates, from one pass, and which of the model's outputs they are of."""
    names = list(subject.outputs(np.zeros((1, 2), int), np.zeros(1)))
    main = "logits" if "logits" in names else names[-1]
    if isinstance(config, Mapping) and set(config) != set(names):
        raise InputError(f"config has the names {list(config)}, but the model returns {names}.")
    own = config[main] if isinstance(config, Mapping) else config
    if not isinstance(own, EDConfig):
        raise InputError("config takes an EDConfig, or a dict with one for each output.")
    forms = {"ED": (main, own), "ranking": (main, own.ranking_beside(own.output))}
    for layer in names if len(names) > 1 else ():
        form = config[layer] if isinstance(config, Mapping) else own.ranking_beside("raw")
        forms[f"layer {layer}"] = layer, form

    def apply_fn(*arguments: Any) -> dict[str, Any]:
        found = subject.apply_fn(*arguments)
        return {form: found if x is None else found[x] for form, (x, _) in forms.items()}

    configs = {form: own for form, (_, own) in forms.items()}
    found = measure_ed(
        apply_fn, subject.params, subject.source, key, config=configs, **subject.options
    )
    layers = {str(forms[form][0]): found[form] for form in list(forms)[2:]}
    return Reading(name, found["ED"], found["ranking"], layers=layers), main


def explain(
    reading: Reading,
    subject: Subject,
    key: jax.Array,
    *,
    main: Any = None,
    labels: Any = None,
    class_names: Sequence[str] = (),
    column_names: Sequence[str] = (),
    image_shape: Sequence[int] | None = None,
) -> Reading:
    """Adds the linear scale, the classes and the most complex paths to a model's estimates."""
    estimate, config = reading.estimate, reading.estimate.config
    pairs, worst = np.asarray(estimate.pairs), estimate.most_complex(SHOWN_PATHS)
    count = max(config.degree + 1, 96)
    alphas = np.sin(np.linspace(0, np.pi / 2, count)) ** 2
    along = subject.outputs(pairs[worst], alphas, config.path)[main]
    width, room = along.shape[-1], max(_MAX_END_OUTPUTS // (2 * along[0, 0].size), 2)
    ends = subject.outputs(pairs[:room], np.array([1.0, 0.0]))[main]
    where = subject.rows_of("where", pairs[:room].ravel())
    linear = _linear_ed(ends, where, key, config, subject.options.get("chunk_size"))

    names = [str(name) for name in class_names]
    classes, predicted = None if labels is None else labels[pairs], False
    if classes is None and config.output == "softmax" and ends.shape[:-1] == pairs.shape:
        classes, predicted = ends.argmax(-1) if width > 1 else (ends[..., 0] > 0) * 1, True
    by_class = None
    if classes is not None:
        values = np.unique(classes)
        if names and values.dtype.kind in "iub" and not 0 <= values[0] <= values[-1] < len(names):
            raise InputError(f"class_names has {len(names)} names, and a class is {values[-1]}.")
        compact = estimate._replace(pairs=np.arange(pairs.size).reshape(-1, 2))
        by_class = compact.by_class(classes.ravel())
        if names and values.dtype.kind in "iub":
            by_class = by_class._replace(classes=np.array(names)[values.astype(int)])
            classes = np.array(names)[classes.astype(int)]

    paths = []
    for number, raw in zip(worst, along, strict=True):
        rows, kept = pairs[number, ::-1], subject.rows_of("where", pairs[number])
        values = np.asarray(activate(raw, "raw" if config.scale_free else config.output))
        change = np.abs(np.diff(values, axis=0)).sum(axis=(0, -1))
        if kept is not None:
            change = change * kept_positions(kept, change.shape).all(axis=0)
        values = values.reshape(count, -1, width)[:, change.argmax()]
        own = () if classes is None else [str(x) for x in classes[number, ::-1]]
        shown = _examples(subject.inputs(rows), image_shape, column_names)
        ed = float(estimate.per_path[number])
        paths.append(ShownPath(ed, (int(rows[0]), int(rows[1])), alphas, values, own, *shown))
    return reading._replace(
        linear=linear,
        paths=paths,
        by_class=by_class,
        predicted=predicted,
        output_names=names if len(names) == width else (),
    )


def _linear_ed(ends: np.ndarray, where: Any, key: jax.Array, config: EDConfig, chunk: Any) -> Any:
    """A linear model's outputs run straight from those at one end to those at the other."""
    data = ends.reshape(-1, *ends.shape[2:]).astype(np.float32)
    pairs, config = np.arange(len(data)).reshape(-1, 2), dataclasses.replace(config, path="line")

    def model(_: Any, x: jax.Array) -> jax.Array:  # A product marks them as logits, however small.
        return x @ jnp.eye(x.shape[-1]) if x.shape[-1] == 1 or config.output == "sigmoid" else x

    options = {"pairs": pairs, "where": where, "chunk_size": chunk or DEFAULT_CHUNK_SIZE}
    return estimate_ed(model, None, data, key, config=config, **options)


def _examples(inputs: Any, shape: Sequence[int] | None, names: Sequence[str]) -> tuple[Any, Any]:
    """Two inputs as pictures, or as the columns in which they differ most."""
    if not isinstance(inputs, np.ndarray) or inputs.dtype.kind == "i":  # Such as token ids.
        return None, ()
    if shape is not None and math.prod(shape) != inputs[0].size:
        raise InputError(f"image_shape is {list(shape)}, but an input is {list(inputs.shape[1:])}.")
    x = inputs.astype(float).reshape(2, *(inputs.shape[1:] if shape is None else shape))
    if x.ndim == 2:
        names = names if len(names) == x.shape[1] else [f"feature {i}" for i in range(x.shape[1])]
        differing = np.argsort(-np.abs(x[0] - x[1]) / (np.abs(x).sum(axis=0) + 1), kind="stable")
        return None, [(str(names[i]), *x[:, i]) for i in differing[:_MAX_COLUMNS]]
    x = x[..., None] if x.ndim == 3 else x
    x = np.moveaxis(x, 1, -1) if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4 else x
    if x.ndim != 4 or x.shape[-1] not in (1, 3) or min(x.shape[1:3]) < 4:
        return None, ()
    low, high = (0, 255) if inputs.dtype == np.uint8 else (x.min(), x.max())
    return (x - low) / (high - low or 1), ()
