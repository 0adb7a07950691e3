"""Trains or recalls the runs of a study. Its only state is their folders, named by their hashes.

A small run takes its steps in a compiled loop, on one device, beside others. A large one has all
devices to itself. Both are the trainer's own step, in the trainer's own loop.
"""

import collections
import concurrent.futures
import contextlib
import functools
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

_DIVERGED_FILE, _SECONDS_FILE = "diverged.json", "seconds.json"
_MAX_THREADS = 16


class Job(NamedTuple):
    """One run of a study, whose folder lies under `parent`.

    Attributes:
      choice: what its `Result` says was chosen.
      trial: it serves a choice, and so reads no test data.
      kept: whether a small trial saves its weights all the same.
      asked: the keys that the study has set. A small run drops what none of them asks for.
      reported: the keys in which rows that share the run differ. Each has its own results.
      parts: in place of the runner's.
    """

    config: Any
    parent: epath.Path = epath.Path()
    choice: Mapping[str, Any] = {}
    trial: bool = False
    kept: bool = False
    asked: Collection[str] = ()
    reported: Sequence[str] = ()
    parts: Parts | None = None


class Runner:
    """For runs with the same own parts."""

    def __init__(
        self, parts: Parts, *, progress: bool = False, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.parts, self._progress, self._callbacks = parts, progress, callbacks
        self._locks = collections.defaultdict[str, threading.Lock](threading.Lock)

    def prepare(self, job: Job, device: Any = None) -> Any:
        """The `Run` of a config of either kind. A small one goes on `device`, or the first."""
        if schema_of(job.config) is not Settings:
            if self.parts:
                raise InputError(
                    "PPO takes no model, data, optimizer, penalties or task; leave them out."
                )
            return ppo.prepare(job.config, tested=not job.trial)
        config, parts = resolve(job.config), self.parts if job.parts is None else job.parts
        unread: dict[str, Any] = {"log.tensorboard": False}
        unread |= {"log.every": max(config.log.every, scanned.MAX_STEPS)}
        if not self._callbacks and config.measure.predictors == "off":
            unread |= {"eval.every": 0} | ({"measure.num_paths": 0} if job.trial else {})
        lean = override(config, {k: x for k, x in unread.items() if k not in job.asked})
        problem = parts.problems.build(*parts.problems.resolve(config))[1]
        if not scanned.is_small(problem):
            return supervised.prepare(config, parts, tested=not job.trial)
        mesh = sharding.data_mesh([device or jax.local_devices()[0]])
        run = supervised.prepare(lean, parts, mesh=mesh, tested=not job.trial)
        run.small, run.scans, run.measurer.whole = True, scanned.suits_a_loop(problem), True
        return run

    def recall(self, job: Job, run: Run | None = None) -> Result | None:
        """A job's result, or None if it is unfinished."""
        run = run or self.prepare(job)
        folder, score = job.parent / run.record.hash, run.report.main_score
        if (folder / CONFIG_FILE).exists():
            check_reusable(folder, run.record)  # Its name says nothing of the code.
        results = None
        if not (folder / _DIVERGED_FILE).exists():
            results = migrate.upgrade_results(_optional(folder / _results_file(job, run)) or {})
            wanted = json.loads(storage.to_json(run.report.entries))
            needed = f"{'test' if run.tested else 'validation'}_{score}"
            if needed not in results or any(results.get(k) != x for k, x in wanted.items()):
                return None
            results["lower_is_better"] = wanted.get("lower_is_better", False)
        further = _optional(folder / JACKKNIFE_FILE), _optional(folder / _SECONDS_FILE)
        name, seed = f"{job.parent.name}/{folder.name}", run.record.config.seed
        return Result(dict(job.choice), seed, name, results, score, *further)

    def finish(
        self, jobs: Sequence[Job], done: Callable[[int, Result], None] = lambda i, result: None
    ) -> list[Result]:
        """Each job's result. `done` hears of those that had to be trained, by their positions."""
        results, waiting = dict[int, Result](), []
        for i, job in enumerate(jobs):
            if known := self.recall(job, run := self.prepare(job)):
                results[i] = known
            elif getattr(run, "small", False):
                waiting.append((i, job, run))
            else:
                results[i] = self._train(job, run)
                done(i, results[i])
        with signals.stop_requests(), contextlib.closing(self._side_by_side(waiting)) as finished:
            try:
                for i, results[i] in finished:
                    done(i, results[i])
                signals.poll()
            except signals.StopRequested as request:
                raise Interrupted("Stopped. The same command resumes.", *request.args) from None
        return [results[i] for i in range(len(jobs))]

    def _side_by_side(
        self, waiting: Sequence[tuple[int, Job, Any]]
    ) -> Generator[tuple[int, Result], None, None]:
        """Trains small runs, and yields each as it ends. Closing it stops those under way."""
        devices = self._devices()[: len(waiting)]
        free, stop = queue.SimpleQueue[Any](), threading.Event()
        for device in devices:
            free.put(device)

        def train(i: int, job: Job, run: Any, beside: int = len(devices)) -> tuple[int, Result]:
            device = free.get()
            try:
                run = run if run.record.devices == [device] else self.prepare(job, device)
                return i, self._train(job, run, beside)
            finally:
                free.put(device)

        threads = concurrent.futures.ThreadPoolExecutor(max(len(devices), 1))
        try:
            # A setting of JAX that a `with` block has made holds in this thread alone.
            same = threads.submit(lambda: jax.config.values).result() == jax.config.values
            if len(devices) < 2 or not same:
                yield from (train(*own, beside=1) for own in waiting)
                return
            context = functools.partial(signals.context_that_also_stops, stop)
            futures = [threads.submit(context().run, train, i, job, run) for i, job, run in waiting]
            yield from (future.result() for future in concurrent.futures.as_completed(futures))
        finally:
            stop.set()
            threads.shutdown(cancel_futures=True)

    def _devices(self) -> list[Any]:
        """One for each small run at a time. A CPU takes as many as it has cores."""
        devices = jax.local_devices()
        if self._callbacks:  # They may count on seeing one run after another.
            return devices[:1]
        if devices[0].platform == "cpu":
            return devices[:1] * min(hosts.usable_cores(), _MAX_THREADS)
        return devices

    def _train(self, job: Job, run: Any, beside: int = 1) -> Result:
        """`beside` counts the runs that share its time."""
        folder, small = job.parent / run.record.hash, getattr(run, "small", False)
        options: Any = {"lean": small, "kept": job.kept or not (small and job.trial)}
        options |= {"progress": self._progress and not small, "callbacks": self._callbacks}
        with self._locks[str(folder)]:
            while (result := self.recall(job, run)) is None:
                start = time.monotonic()
                if (folder / RESULTS_FILE).exists() and not checkpoints.saved_steps(folder):
                    check_reusable(folder, run.record)
                    (folder / RESULTS_FILE).unlink(missing_ok=True)  # A trial's, which is rerun.
                try:
                    results = follow(run, folder, **options)
                    if job.reported:
                        storage.write_json(folder / _results_file(job, run), results)
                except DivergedError as error:
                    storage.write_json(folder / _DIVERGED_FILE, {"message": str(error)})
                except FolderBusyError:  # Two rows can share a run, and another job has begun it.
                    time.sleep(signals.polled(5))
                    continue
                storage.write_json(folder / _SECONDS_FILE, (time.monotonic() - start) / beside)
                result = self.recall(job, run)
                assert result is not None
                break
        return result


def _results_file(job: Job, run: Run) -> str:
    if not job.reported:
        return RESULTS_FILE
    settings = flatten(run.record.config)
    return f"results_{short_hash({f'row {key}': settings[key] for key in job.reported})}.json"


def _optional(path: epath.Path) -> Any:
    return storage.read_json(path) if path.exists() else None
