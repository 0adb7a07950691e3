"""Writes a run's log and its checkpoints, and keeps the two consistent."""

import time
from collections.abc import Callable
from typing import Any

from ed_jax.runs import hosts
from ed_jax.runs.checkpoints import Checkpoints, TrainState
from ed_jax.runs.log import MetricsLog, Row


class RunWriter:
    """Writes into a folder that a run has claimed. Every host has one.

    Args:
      checkpoints: the folder's checkpoints.
      log: the folder's log on the leader, and None on the other hosts.
      check_still_held: raises if another run has taken the folder over.
    """

    def __init__(
        self, checkpoints: Checkpoints, log: MetricsLog | None, check_still_held: Callable[[], None]
    ) -> None:
        self.checkpoints = checkpoints
        self._log = log
        self._check_still_held = check_still_held
        self._saved_at = time.monotonic()

    @property
    def rows(self) -> list[Row]:
        """The rows of the log so far. Hosts other than the leader have none."""
        return self._log.rows if self._log else []

    def has_logged(self, step: int) -> bool:
        """Returns whether the leader's log ends at this step. All hosts must ask together."""
        last_step = self.rows[-1]["step"] if self.rows else 0
        return str(step) in hosts.gather_text(str(last_step))

    def log(self, row: Row) -> None:
        """Appends a row to the log, if this host is the leader."""
        if self._log:
            self._check_still_held()
            self._log.write(row)

    def save(self, step: int, state: TrainState, progress: dict[str, Any]) -> None:
        """Starts to write a checkpoint, after making the log durable up to it."""
        if self._log:
            self._check_still_held()
            self._log.flush()
        self.checkpoints.save(step, state, progress)
        self._saved_at = time.monotonic()

    def seconds_since_save(self) -> float:
        """Returns the time since the last save, or else since the folder was opened."""
        return time.monotonic() - self._saved_at
