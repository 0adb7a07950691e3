"""Trains or recalls the runs of a study. Its only state is their folders, named by their hashes.

A small run takes its steps in a compiled loop, on one device, beside others. A large one has all
devices to itself. Both are the trainer's own step, in the trainer's own loop.
"""

import collections
import concurrent.futures
import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from ed_jax import storage
from ed_jax.config.keys import Settings
from ed_jax.config.load import flatten, override, resolve, schema_of
from ed_jax.core.errors import InputError
from ed_jax.rl import train as ppo
from ed_jax.runs import checkpoints, hosts, migrate, signals
from ed_jax.runs.folder import CONFIG_FILE, RESULTS_FILE, check_reusable, short_hash
from ed_jax.runs.lock import FolderBusyError
from ed_jax.runs.log import DivergedError
from ed_jax.runs.loop import Callback, Interrupted, Run, follow
from ed_jax.studies.statistics import Result
from ed_jax.training import scanned, sharding
from ed_jax.training import train as supervised
from ed_jax.training.own import Parts
from ed_jax.training.scores import JACKKNIFE_FILE

_DIVERGED_FILE = "diverged.json"
_SECONDS_FILE = "seconds.json"
_MAX_THREADS = 16


class Job(NamedTuple):
    """One run of a study, whose folder lies under `parent`.

    Attributes:
      choice: what its `Result` says was chosen.
      trial: whether it serves a choice, and so reads no test data.
      kept: whether a small trial saves its weights all the same.
      asked: the keys that the study has set. A small run drops what none of them asks for.
      reported: the keys in which rows that share the run differ. Each has its own results.
      parts: the user's parts for this run, in place of the runner's.
    """

    config: Any
    parent: epath.Path = epath.Path()
    choice: Mapping[str, Any] = {}
    trial: bool = False
    kept: bool = False
    asked: Collection[str] = ()
    reported: Sequence[str] = ()
    parts: Parts | None = None


class _Waiting(NamedTuple):
    """A small run that has yet to be trained, with its position among the jobs."""

    position: int
    job: Job
    run: Any


class Runner:
    """Trains or recalls runs that share the parts which a user has passed in Python."""

    def __init__(
        self, parts: Parts, *, progress: bool = False, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.parts = parts
        self._progress = progress
        self._callbacks = callbacks
        self._locks = collections.defaultdict[str, threading.Lock](threading.Lock)

    def prepare(self, job: Job, device: Any = None) -> Any:
        """Builds a job's supervised or PPO run. A small one goes on `device`, or else the first."""
        if schema_of(job.config) is not Settings:
            if self.parts:
                raise InputError(
                    "PPO takes no model, data, optimizer, penalties or task; leave them out."
                )
            return ppo.prepare(job.config, scores_test_set=not job.trial)
        given = resolve(job.config)
        parts = self.parts if job.parts is None else job.parts
        config, problem = parts.problems.build(*parts.problems.resolve(given))
        is_reported = not job.trial
        if not scanned.is_small(problem):
            mesh = sharding.data_mesh()
            return supervised.build_run(
                given, config, problem, parts, mesh, scores_test_set=is_reported
            )
        mesh = sharding.data_mesh([device or jax.local_devices()[0]])
        lean_config = self._without_unread_output(config, job)
        run = supervised.build_run(
            given, lean_config, problem, parts, mesh, scores_test_set=is_reported
        )
        run.small = True
        run.scans = scanned.suits_a_loop(problem)
        run.measurer.whole = True
        return run

    def _without_unread_output(self, config: Settings, job: Job) -> Settings:
        """Turns off the logs and evaluations of a small run that the study does not read.

        These keys are operational, so the run stays the same experiment.
        """
        values = {"log.tensorboard": False, "log.every": max(config.log.every, scanned.MAX_STEPS)}
        if not self._callbacks and config.measure.predictors == "off":
            values["eval.every"] = 0
            if job.trial:
                values["measure.num_paths"] = 0
        return override(config, {key: x for key, x in values.items() if key not in job.asked})

    def recall(self, job: Job, run: Run | None = None) -> Result | None:
        """Returns a job's stored result, or None if the job is unfinished."""
        run = run or self.prepare(job)
        folder = job.parent / run.record.hash
        if (folder / CONFIG_FILE).exists():
            check_reusable(folder, run.record)  # Its name says nothing of the code.
        results = None
        if not (folder / _DIVERGED_FILE).exists():
            results = _stored_results(folder / _results_file(job, run), run)
            if results is None:
                return None
        name = f"{job.parent.name}/{folder.name}"
        jackknife = _read_if_present(folder / JACKKNIFE_FILE)
        seconds = _read_if_present(folder / _SECONDS_FILE)
        seed = run.record.config.seed
        return Result(
            dict(job.choice), seed, name, results, run.report.main_score, jackknife, seconds
        )

    def finish(
        self, jobs: Sequence[Job], done: Callable[[int, Result], None] = lambda i, result: None
    ) -> list[Result]:
        """Returns each job's result. `done(position, result)` hears of each that is trained."""
        results: dict[int, Result] = {}
        waiting = []
        for position, job in enumerate(jobs):
            run = self.prepare(job)
            if stored := self.recall(job, run):
                results[position] = stored
            elif getattr(run, "small", False):
                waiting.append(_Waiting(position, job, run))
            else:
                results[position] = self._train(job, run)
                done(position, results[position])
        with signals.stop_requests(), contextlib.closing(self._side_by_side(waiting)) as finished:
            try:
                for position, result in finished:
                    results[position] = result
                    done(position, result)
                signals.poll()
            except signals.StopRequested as request:
                raise Interrupted("Stopped. The same command resumes.", *request.args) from None
        return [results[position] for position in range(len(jobs))]

    def _side_by_side(
        self, waiting: Sequence[_Waiting]
    ) -> Generator[tuple[int, Result], None, None]:
        """Trains small runs, and yields each as it ends. Closing it stops those under way."""
        devices = self._devices()[: len(waiting)]
        free_devices = queue.SimpleQueue[Any]()
        for device in devices:
            free_devices.put(device)

        def train(entry: _Waiting, runs_at_once: int) -> tuple[int, Result]:
            device = free_devices.get()
            try:
                run = entry.run
                if run.record.devices != [device]:
                    run = self.prepare(entry.job, device)
                return entry.position, self._train(entry.job, run, runs_at_once)
            finally:
                free_devices.put(device)

        stop = threading.Event()
        threads = concurrent.futures.ThreadPoolExecutor(max(len(devices), 1))
        try:
            # A setting of JAX that a `with` block has made holds in this thread alone.
            threads_agree = threads.submit(lambda: jax.config.values).result() == jax.config.values
            if len(devices) < 2 or not threads_agree:
                for entry in waiting:
                    yield train(entry, runs_at_once=1)
                return
            futures = [
                threads.submit(
                    signals.context_that_also_stops(stop).run, train, entry, len(devices)
                )
                for entry in waiting
            ]
            for future in concurrent.futures.as_completed(futures):
                yield future.result()
        finally:
            stop.set()
            threads.shutdown(cancel_futures=True)

    def _devices(self) -> list[Any]:
        """Returns a device for each small run that can go at once. A CPU takes one a core."""
        devices = jax.local_devices()
        if self._callbacks:  # They may count on seeing one run after another.
            return devices[:1]
        if devices[0].platform == "cpu":
            return devices[:1] * min(hosts.usable_cores(), _MAX_THREADS)
        return devices

    def _train(self, job: Job, run: Any, runs_at_once: int = 1) -> Result:
        """Trains a job unless it is finished. Its seconds are divided by `runs_at_once`."""
        folder = job.parent / run.record.hash
        small = getattr(run, "small", False)
        keeps_weights = job.kept or not (small and job.trial)
        with self._locks[str(folder)]:
            while (result := self.recall(job, run)) is None:
                start = time.monotonic()
                if (folder / RESULTS_FILE).exists() and not checkpoints.saved_steps(folder):
                    check_reusable(folder, run.record)
                    (folder / RESULTS_FILE).unlink(missing_ok=True)  # A trial's, which is rerun.
                try:
                    results = follow(
                        run,
                        folder,
                        progress=self._progress and not small,
                        callbacks=self._callbacks,
                        lean=small,
                        kept=keeps_weights,
                    )
                    if job.reported:
                        storage.write_json(folder / _results_file(job, run), results)
                except DivergedError as error:
                    storage.write_json(folder / _DIVERGED_FILE, {"message": str(error)})
                except FolderBusyError:  # Two rows can share a run, and another job has begun it.
                    time.sleep(signals.polled(5))
                    continue
                seconds = (time.monotonic() - start) / runs_at_once
                storage.write_json(folder / _SECONDS_FILE, seconds)
                result = self.recall(job, run)
                assert result is not None
                break
        return result


def _stored_results(path: epath.Path, run: Run) -> dict[str, Any] | None:
    """Reads a run's results, or returns None unless they hold all that the run would report."""
    results = migrate.upgrade_results(_read_if_present(path) or {})
    entries = json.loads(storage.to_json(run.report.entries))
    split = "test" if run.scores_test_set else "validation"
    has_main_score = f"{split}_{run.report.main_score}" in results
    if not has_main_score or any(results.get(name) != value for name, value in entries.items()):
        return None
    results["lower_is_better"] = entries.get("lower_is_better", False)
    return results


def _results_file(job: Job, run: Run) -> str:
    """Names the file of a job's results. Rows that share a run each have their own."""
    if not job.reported:
        return RESULTS_FILE
    settings = flatten(run.record.config)
    row_settings = {f"row {key}": settings[key] for key in job.reported}
    return f"results_{short_hash(row_settings)}.json"


def _read_if_present(path: epath.Path) -> Any:
    return storage.read_json(path) if path.exists() else None
