"""A run's predictions as a CSV file."""

from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.analysis._streams import stream_inputs
from ed_jax.core.errors import InputError
from ed_jax.training.trained import TrainedRun

MAX_PROBABILITIES = 100  # With more classes, only the predicted one's is written.


def write_predictions(
    run: TrainedRun, data: epath.Path, out: epath.Path, advance: Callable[[int], Any]
) -> int:
    """Writes a row for each input, and returns their number. `out` appears whole or not at all."""
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"--out={out} is no CSV file; name one, such as predictions.csv.")
    if out.exists() and not _holds_predictions(out, data):
        raise InputError(f"--out={out} holds other data, which would be lost; name another file.")
    count, parts = 0, stream_inputs(run, data)
    with storage._replacing(out) as file:
        for names, inputs in parts:
            outputs = run._predict(inputs, check_pixels=not run.config.data.pixel_range)
            columns = names | _columns(run, outputs)
            rows = [*[columns] * (not count), *zip(*columns.values(), strict=True)]
            file.write(storage._csv_text(rows).encode())
            count += len(outputs)
            advance(len(outputs))
        if not count:
            raise InputError(f"{data} holds no inputs; check --data.")
    return count


def _holds_predictions(out: epath.Path, data: epath.Path) -> bool:
    with out.open("rb") as file:
        header = file.readline(2**16)
    return out.resolve() != data.resolve() and (not header or b",prediction" in header)


def _columns(run: TrainedRun, outputs: np.ndarray) -> dict[str, Any]:
    names = run._output_names

    def numbers(values: np.ndarray) -> list[str]:
        return [f"{value:.10g}" if values.dtype == np.float64 else str(value) for value in values]

    def each(prefix: str) -> dict[str, Any]:
        return {f"{prefix}_{name}": numbers(outputs[:, i]) for i, name in enumerate(names)}

    if run.config.task == "regression" or not run.class_names:
        return {"prediction": numbers(outputs[:, 0])} | (
            each("prediction") if len(names) > 1 else {}
        )
    if run.config.task == "multilabel":
        chosen = {
            "prediction": [";".join(names[i] for i in np.flatnonzero(row > 0.5)) for row in outputs]
        }
    else:
        chosen = {
            "prediction": [names[i] for i in outputs.argmax(1)],
            "probability": numbers(outputs.max(1)),
        }
    return chosen | (each("probability") if len(names) <= MAX_PROBABILITIES else {})
