"""All that a report shows of one model: its ED, a scale for it, and what lies behind it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ed_jax.core.compiling import Effort, jit_with
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError
from ed_jax.core.measuring.configs import Configs, OutputConfigs
from ed_jax.core.measuring.estimate import EDByClass, EDEstimate
from ed_jax.core.measuring.from_source import measure_ed
from ed_jax.core.measuring.in_memory import estimate_ed
from ed_jax.core.measuring.ranking import MASKED_BELOW
from ed_jax.core.measuring.sizes import PathOutputs
from ed_jax.core.outputs import activate
from ed_jax.reporting.subject import Subject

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
      estimate: its ED.
      ranking: its ED in the form of `EDConfig.for_ranking`.
      linear: the ED of a linear model with the same outputs at the ends of the first paths.
      by_class: by its labels, or else by the classes that it `predicted`.
      layers: for a model that returns a dict, each entry's ED.
      history: rows with a `step` and an `ed`.
      scores: further cells for its row of the table.
      output_name: for a model that returns a dict, the entry that all but `layers` is about.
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
    output_name: str | None = None


def measure(
    subject: Subject, key: jax.Array, config: Configs, name: str, output_name: str | None = None
) -> Reading:
    """Measures ED, its ranking form and each layer's ED, in one pass."""
    names, main = subject.output_names(output_name)
    configs = OutputConfigs(config)
    configs.check_names(names)
    main_config = configs[main]

    # Each form is one of the model's outputs under one config.
    sources = {"ED": main, "ranking": main}
    forms = {"ED": main_config, "ranking": main_config.ranking_beside(main_config.output)}
    layers = names if len(names) > 1 else []
    for layer in layers:
        sources[f"layer {layer}"] = layer
        given = isinstance(config, Mapping)
        forms[f"layer {layer}"] = configs[layer] if given else main_config.ranking_beside("raw")

    def apply_fn(*arguments: Any) -> dict[str, Any]:
        outputs = subject.apply_fn(*arguments)
        return {form: outputs if x is None else outputs[x] for form, x in sources.items()}

    estimates = measure_ed(
        apply_fn, subject.params, subject.source, key, config=forms, **subject.options
    )
    estimates = jax.device_get(estimates)  # The page's arithmetic is NumPy's, and compiles nothing.
    return Reading(
        name,
        estimates["ED"],
        estimates["ranking"],
        layers={str(layer): estimates[f"layer {layer}"] for layer in layers},
        output_name=main,
    )


def explain(
    reading: Reading,
    subject: Subject,
    key: jax.Array,
    *,
    labels: np.ndarray | None = None,
    class_names: Sequence[str] = (),
    column_names: Sequence[str] = (),
    image_shape: Sequence[int] | None = None,
) -> Reading:
    """Adds the linear scale, the classes and the most complex paths to a model's estimates."""
    estimate, config = reading.estimate, reading.estimate.config
    pairs, most_complex = np.asarray(estimate.pairs), estimate.most_complex(SHOWN_PATHS)
    alphas = np.sin(np.linspace(0, np.pi / 2, max(config.degree + 1, 96))) ** 2
    along = subject.outputs(reading.output_name, config, most_complex, pairs, alphas)
    width = along.values.shape[-1]

    affordable = max(_MAX_END_OUTPUTS // (2 * along.values[0, 0].size), 2)
    first_paths = np.arange(min(affordable, len(pairs)))
    straight = dataclasses.replace(config, path="line")
    ends = subject.outputs(reading.output_name, straight, first_paths, pairs, [1.0, 0.0])

    names = [str(name) for name in class_names]
    classes = None if labels is None else labels[pairs]  # [P, 2]
    one_class_each = ends.values.shape[:-1] == pairs.shape
    predicted = labels is None and config.output == "softmax" and one_class_each
    if predicted:
        classes = ends.values.argmax(-1) if width > 1 else (ends.values[..., 0] > 0).astype(int)
    by_class = None
    if classes is not None:
        by_class, classes = _by_class(estimate, classes, names)

    paths = []
    for number, values, kept in zip(most_complex, along.values, along.kept, strict=True):
        rows = pairs[number, ::-1]  # From the example at α = 0 to that at α = 1.
        pictures, columns = _examples(subject.examples.read(rows).inputs, image_shape, column_names)
        paths.append(
            ShownPath(
                ed=float(estimate.per_path[number]),
                rows=(int(rows[0]), int(rows[1])),
                alphas=alphas,
                outputs=_most_varied_position(values, kept, config),
                classes=() if classes is None else [str(x) for x in classes[number, ::-1]],
                pictures=pictures,
                columns=columns,
            )
        )
    return reading._replace(
        linear=jax.device_get(_linear_ed(ends, key, straight, subject.chunk_size)),
        paths=paths,
        by_class=by_class,
        predicted=predicted,
        output_names=names if len(names) == width else (),
    )


def _by_class(
    estimate: EDEstimate, classes: np.ndarray, names: Sequence[str]
) -> tuple[EDByClass, np.ndarray]:
    """ED by the classes `[P, 2]` of the paths' ends, and those classes by name if they have any."""
    ends_as_examples = estimate._replace(pairs=np.arange(classes.size).reshape(-1, 2))
    table = ends_as_examples.by_class(classes.ravel())
    if not names or classes.dtype.kind not in "iub":
        return table, classes
    if not 0 <= classes.min() <= classes.max() < len(names):
        raise InputError(f"class_names has {len(names)} names, and a class is {classes.max()}.")
    named = np.array(names)
    return table._replace(classes=named[table.classes.astype(int)]), named[classes.astype(int)]


def _most_varied_position(values: np.ndarray, kept: np.ndarray, config: EDConfig) -> np.ndarray:
    """What is fitted `[r, C]`, at the kept position where a path's outputs change most."""
    values = values.reshape(len(values), -1, values.shape[-1])
    if config.scale_free:
        values = np.where(values < MASKED_BELOW, 0, values)
    else:
        compiled = jit_with(Effort.NONE, activate, static_argnums=(1,))
        values = np.asarray(compiled(values, config.output))
    change = np.abs(np.diff(values, axis=0)).sum(axis=(0, 2))
    return values[:, np.where(kept.ravel(), change, -1).argmax()]


def _linear_ed(ends: PathOutputs, key: jax.Array, config: EDConfig, chunk_size: int) -> EDEstimate:
    """A linear model's outputs run straight from those at one end to those at the other."""
    data = ends.values.reshape(-1, *ends.values.shape[2:]).astype(np.float32)
    data = np.maximum(data, 10 * MASKED_BELOW)  # A line to −inf has no points.
    return estimate_ed(
        lambda _, outputs: outputs,
        None,
        data,
        key,
        where=np.repeat(ends.kept, 2, axis=0),
        pairs=np.arange(len(data)).reshape(-1, 2),
        config=dataclasses.replace(config, kernel="plain"),  # Its passes cost nothing.
        chunk_size=chunk_size,
    )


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
