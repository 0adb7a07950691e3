"""A run's log: running means of its steps, `metrics.jsonl` and TensorBoard events."""

import contextlib
import dataclasses
import functools
import json
import operator
import os
import pathlib
import tempfile
import time
from typing import Any

import jax
import numpy as np
from etils import epath

from ed_jax import storage

METRICS_FILE = "metrics.jsonl"
Row = dict[str, Any]
# A bucket cannot append, so its files are uploaded whole, at most this often in seconds.
_UPLOAD_EVERY = 30.0


def read_metrics(workdir: storage.PathLike) -> list[Row]:
    """Reads the rows of a run's `metrics.jsonl`, and skips any line that a crash has torn."""
    path = storage.as_path(workdir) / METRICS_FILE
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            row = json.loads(line)
            if isinstance(row, dict) and "step" in row:
                rows.append(row)
    return rows


class MetricsLog:
    """Writes the rows after `start_step`. Any such rows from before a crash are dropped."""

    def __init__(self, workdir: epath.Path, start_step: int, *, tensorboard: bool = True) -> None:
        self.rows = [row for row in read_metrics(workdir) if row["step"] <= start_step]
        self._workdir = workdir
        self._remote = storage.is_remote(workdir)
        self._write_all()
        self._uploaded_at = time.monotonic()
        self._events = _Events(workdir / "tensorboard", start_step) if tensorboard else None

    def write(self, row: Row) -> None:
        """Appends a row."""
        self.rows.append(row)
        if self._events:
            self._events.write(row)
        if not self._remote:
            with open(self._workdir / METRICS_FILE, "a") as file:
                file.write(storage.to_json(row) + "\n")
        elif time.monotonic() - self._uploaded_at > _UPLOAD_EVERY:
            self.flush()

    def flush(self) -> None:
        """Makes every row durable. Call it before saving, so that no checkpoint is ahead."""
        if self._remote:
            self._write_all()
            self._uploaded_at = time.monotonic()
        else:
            with open(self._workdir / METRICS_FILE, "a") as file:
                os.fsync(file.fileno())
        if self._events:
            self._events.upload()

    def close(self) -> None:
        """Flushes, and releases the files."""
        self.flush()
        if self._events:
            self._events.close()

    def _write_all(self) -> None:
        lines = "".join(storage.to_json(row) + "\n" for row in self.rows)
        storage.write_whole(self._workdir / METRICS_FILE, lines)


class _Events:
    """One TensorBoard event file. It is written in the caller's thread, so errors surface."""

    def __init__(self, folder: epath.Path, start_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._folder = folder
        # Events for a bucket are written to a local folder, from which `upload` copies them.
        self._staging = tempfile.TemporaryDirectory() if storage.is_remote(folder) else None
        local = pathlib.Path(self._staging.name if self._staging else folder)
        local.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(local / "events"), filename_suffix=f".{time.time_ns()}")
        # Tells TensorBoard to forget the steps that will now be repeated.
        restart = SessionLog(status=SessionLog.START)
        self._writer.write_event(
            Event(wall_time=time.time(), step=start_step + 1, session_log=restart)
        )

    def write(self, row: Row) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if name != "step"
        ]
        summary = Summary(value=values)
        self._writer.write_event(Event(wall_time=time.time(), step=row["step"], summary=summary))
        self._writer.flush()

    def upload(self) -> None:
        if self._staging:
            self._writer.flush()
            for file in pathlib.Path(self._staging.name).iterdir():
                storage.write_whole(self._folder / file.name, file.read_bytes())

    def close(self) -> None:
        self._writer.close()
        if self._staging:
            self._staging.cleanup()


Metrics = dict[str, jax.Array]
# Schedules are logged at their last value, and all else as a mean.
_LAST_VALUE = ("ed_weight", "learning_rate", "param_norm")


class DivergedError(FloatingPointError):
    """Training met a NaN or an infinity."""


@dataclasses.dataclass
class MetricAverager:
    """Averages the metrics of the steps since the last row of the log.

    Attributes:
      sums: each metric's sum, or a schedule's last value. Checkpoints keep it.
      count: the number of steps in `sums`. Checkpoints keep it too.
      pending: metrics that the devices may still be computing, each with its last step.
    """

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    count: int = 0
    pending: list[tuple[int, Metrics]] = dataclasses.field(default_factory=list)

    def add(self, step: int, metrics: Metrics) -> None:
        """Notes the metrics of one step, or of several steps that end at `step`."""
        self.pending.append((step, metrics))
        # At most two calls stay queued on the devices, so a request to stop waits for no more.
        if len(self.pending) > 2:
            _, earlier_metrics = self.pending[-3]
            jax.block_until_ready(earlier_metrics.get("loss"))

    def settle(self) -> None:
        """Waits for the steps so far, and raises `DivergedError` if one was not finite."""
        for last_step, metrics in jax.device_get(self.pending):
            # The loss comes first, so that it is the metric which a divergence names.
            names = sorted(metrics, key=lambda name: name != "loss")
            table = np.array([np.ravel(metrics[name]) for name in names], float)
            _check_finite(table, names, last_step)
            for name, values in zip(names, table.tolist(), strict=True):
                if name in _LAST_VALUE:
                    self.sums[name] = values[-1]
                else:  # Added one at a time, the sum is the same however the steps were grouped.
                    self.sums[name] = functools.reduce(
                        operator.add, values, self.sums.get(name, 0.0)
                    )
            self.count += table.shape[1]
        self.pending.clear()

    def take(self) -> dict[str, float]:
        """Returns the values to log, and starts anew."""
        self.settle()
        values = {
            name: total if name in _LAST_VALUE else total / self.count
            for name, total in sorted(self.sums.items())
        }
        self.sums = {}
        self.count = 0
        return values


def _check_finite(table: np.ndarray, names: list[str], last_step: int) -> None:
    """Raises for the earliest value in `table [metrics, steps]` that is not finite."""
    non_finite = np.argwhere(~np.isfinite(table.T))
    if len(non_finite):
        offset, metric = non_finite[0]
        first_step = last_step + 1 - table.shape[1]
        raise DivergedError(
            f"Training diverged at step {first_step + offset}: "
            f"{names[metric]} is {table[metric, offset]}."
        )
