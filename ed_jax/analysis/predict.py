"""Writes a run's predictions for unlabelled files to a CSV file, a part at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.analysis.prediction_inputs import Part, stream_inputs
from ed_jax.core.errors import InputError
from ed_jax.training.trained import TrainedRun

MAX_PROBABILITIES = 100  # With more classes, only the predicted one's is written.


def write_predictions(
    run: TrainedRun, data: epath.Path, out: epath.Path, advance: Callable[[int], Any]
) -> int:
    """Writes a row for each input, and returns their number. `out` appears whole or not at all.

    After each part of the inputs, `advance` is called with the number of rows in that part.
    """
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"--out={out} is no CSV file; name one, such as predictions.csv.")
    if out.resolve() == data.resolve():
        raise InputError(f"--out={out} is the input, which would be lost; name another file.")
    parts = stream_inputs(run, data)
    num_rows = 0
    with storage.replacing_own(out) as file:
        for part in parts:
            outputs = _predict(run, part)
            columns = part.id_columns | _prediction_columns(run, outputs)
            if num_rows == 0:
                header = list(columns)
                file.write(storage.csv_text([header]).encode())
            rows = zip(*columns.values(), strict=True)
            file.write(storage.csv_text(rows).encode())
            num_rows += len(outputs)
            advance(len(outputs))
        if num_rows == 0:
            raise InputError(f"{data} holds no inputs; check --data.")
    return num_rows


def _predict(run: TrainedRun, part: Part) -> np.ndarray:
    if part.encoded:
        return run.outputs(part.inputs)
    return run.predict(part.inputs, check_pixels=not run.config.data.pixel_range)


def _prediction_columns(run: TrainedRun, outputs: np.ndarray) -> dict[str, list[str]]:
    """Formats predicted values or probabilities `[n, outputs]` as columns, by their headings."""
    names = run.output_names
    if run.config.task == "regression" or not run.class_names:
        columns = {"prediction": _format_numbers(outputs[:, 0])}
        if len(names) > 1:
            columns |= _column_for_each_output("prediction", names, outputs)
        return columns

    if run.config.task == "multilabel":
        chosen_labels = [np.flatnonzero(row > 0.5) for row in outputs]
        columns = {"prediction": [";".join(names[i] for i in row) for row in chosen_labels]}
    else:
        columns = {
            "prediction": [names[i] for i in outputs.argmax(axis=1)],
            "probability": _format_numbers(outputs.max(axis=1)),
        }
    if len(names) <= MAX_PROBABILITIES:
        columns |= _column_for_each_output("probability", names, outputs)
    return columns


def _column_for_each_output(
    prefix: str, names: Sequence[str], outputs: np.ndarray
) -> dict[str, list[str]]:
    return {f"{prefix}_{name}": _format_numbers(outputs[:, i]) for i, name in enumerate(names)}


def _format_numbers(values: np.ndarray) -> list[str]:
    if values.dtype == np.float64:
        return [f"{value:.10g}" for value in values]
    return [str(value) for value in values]
