"""Trains or recalls the runs of a study. Its only state is their folders, named by their hashes."""

import json
import time
from collections.abc import Sequence
from typing import Any

from etils import epath

from ed_jax import storage
from ed_jax.config.keys import Settings
from ed_jax.config.load import schema_of
from ed_jax.core.errors import InputError
from ed_jax.rl import train as ppo
from ed_jax.runs import migrate
from ed_jax.runs.folder import CONFIG_FILE, RESULTS_FILE, check_reusable
from ed_jax.runs.lock import FolderBusyError
from ed_jax.runs.log import DivergedError
from ed_jax.runs.loop import Callback, Run, follow
from ed_jax.studies.statistics import Result
from ed_jax.training import train as supervised
from ed_jax.training.own import Parts
from ed_jax.training.scores import JACKKNIFE_FILE

_DIVERGED_FILE, _SECONDS_FILE = "diverged.json", "seconds.json"


class Runner:
    """For runs with the same own parts. A trial serves a choice, and so reads no test data."""

    def __init__(
        self, parts: Parts, *, progress: bool = False, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.parts, self._progress, self._callbacks = parts, progress, callbacks

    def prepare(self, config: Any, trial: bool = False) -> Any:
        """The `Run` of a config of either kind."""
        if schema_of(config) is Settings:
            return supervised.prepare(config, self.parts, tested=not trial)
        if self.parts:
            raise InputError(
                "PPO takes no model, data, optimizer, penalties or task; leave them out."
            )
        return ppo.prepare(config, tested=not trial)

    def recall(
        self, run: Run, parent: epath.Path, choice: dict[str, Any], file: str = RESULTS_FILE
    ) -> Result | None:
        """The result of a run under `parent`, or None if it is unfinished.

        `file` holds its results, if rows that differ only in what they report share the run.
        """
        folder, score = parent / run.record.hash, run.report.main_score
        if run.record.programs and (folder / CONFIG_FILE).exists():
            check_reusable(folder, run.record)  # Its name says nothing of the code.
        results = None
        if not (folder / _DIVERGED_FILE).exists():
            results = migrate.upgrade_results(_optional(folder / file) or {})
            wanted = json.loads(storage.to_json(run.report.entries))
            needed = f"test_{score}" if run.tested else "step"
            if needed not in results or any(results.get(k) != x for k, x in wanted.items()):
                return None
        further = _optional(folder / JACKKNIFE_FILE), _optional(folder / _SECONDS_FILE)
        name, seed = f"{parent.name}/{folder.name}", run.record.config.seed
        return Result(choice, seed, name, results, score, *further)

    def train(
        self, run: Run, parent: epath.Path, choice: dict[str, Any], file: str = RESULTS_FILE
    ) -> Result:
        """Trains or resumes a run that `recall` has not found."""
        folder, result = parent / run.record.hash, None
        while result is None:
            start = time.monotonic()
            try:
                results = follow(run, folder, progress=self._progress, callbacks=self._callbacks)
                storage.write_json(folder / file, results)
            except DivergedError as error:
                storage.write_json(folder / _DIVERGED_FILE, {"message": str(error)})
            except FolderBusyError:  # Two rows can share a run, and another job has begun it.
                time.sleep(5)
                result = self.recall(run, parent, choice, file)
                continue
            storage.write_json(folder / _SECONDS_FILE, time.monotonic() - start)
            result = self.recall(run, parent, choice, file)
            assert result is not None
        return result


def _optional(path: epath.Path) -> Any:
    return storage.read_json(path) if path.exists() else None
