"""What a kind of training supplies, so that its runs resume, log, stop and go into studies."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
from etils import epath
from jax.sharding import Mesh
from matplotlib.figure import Figure

from ed_jax import storage
from ed_jax.config._checks import method_config
from ed_jax.config._overrides import flatten
from ed_jax.core.errors import InputError
from ed_jax.runs import _earlier, hosts, recorder, run_folder
from ed_jax.runs.checkpoints import TrainState, saved_steps
from ed_jax.runs.metrics import Row
from ed_jax.runs.recorder import Callback, Recorder, Scores, Steps


class Trainer(abc.ABC):
    """One run, checked and ready to start. Building it writes nothing.

    Attributes:
      schema: the class of its settings, which declares their defaults.
      config: the resolved settings; `settings` has them under dotted keys.
      fingerprint: hashes of what the settings do not say, such as the data.
      programs: hashes of what the user's own code computes.
      as_given: keys that name its folder as they were given, and not as resolved.
      main_score: the score by which settings are chosen.
      metrics: the keys of `results.json` that a study can compare.
      reporting: the entries of `results.json` that say how its figures were made.
      shown: the metrics for the progress bar.
      introduction: what is printed at the start.
    """

    schema: ClassVar[type]
    fingerprint: dict[str, str]
    main_score: str
    shown: Sequence[str]
    introduction: str
    _speaks = False

    def __init__(self, config: Any, mesh: Mesh) -> None:
        self.config, self.settings, self.mesh = config, flatten(config), mesh
        self.steps, self.eval_every = config.train.steps, config.eval.every
        self.log_every, self.tensorboard = config.log.every, config.log.tensorboard
        self.checkpoint_every = config.checkpoint.every
        self.checkpoint_keep = config.checkpoint.keep
        self.measure = method_config(config, "measure") if config.measure.num_paths else None
        self.metrics = ["ed"] if self.measure else []
        self.reporting: dict[str, Any] = {}
        if self.measure:
            self.reporting["ed_settings"] = dataclasses.asdict(self.measure)
            for name in ("kernel", "path", "weights"):  # No key sets them for measuring.
                del self.reporting["ed_settings"][name]
        self.programs: dict[str, str] = {}
        self.as_given: dict[str, Any] = {}

    @abc.abstractmethod
    def first_state(self, resuming: bool = False) -> TrainState:
        """The state before the first step. When `resuming`, only its shapes matter."""

    @abc.abstractmethod
    def train(self, state: TrainState, start: int) -> Steps:
        """Yields the state and the metrics after each remaining step."""

    @abc.abstractmethod
    def scores(self, state: TrainState) -> Scores:
        """An evaluation during the run. It reads no test data."""

    @abc.abstractmethod
    def final_scores(self, run: Recorder) -> Scores:
        """What only `results.json` has, such as the test scores."""

    @abc.abstractmethod
    def describe_step(self, row: Row, speed: float) -> Row:
        """Completes a row of the log, given the steps per second."""

    @abc.abstractmethod
    def describe_data(self) -> dict[str, Any]:
        """What it takes to open the run's model without its data."""

    @abc.abstractmethod
    def figure(self, rows: list[Row]) -> Figure:
        """The log's curves."""

    @abc.abstractmethod
    def summary(self, results: Scores) -> str:
        """The results in a line."""

    @abc.abstractmethod
    def step_flops(self) -> float:
        """An average step's arithmetic, which unlike its time is the same on every run."""

    def check(self, state: TrainState) -> None:  # noqa: B027
        """Quickly raises `DivergedError` for a state that is not worth saving."""

    def save_extras(self, folder: epath.Path) -> None:  # noqa: B027
        """Writes any further files that it takes to open the run."""

    def _as_stored(self, locate: Callable[["Trainer"], epath.Path]) -> Self:
        """Itself, or the run that the same command began under an earlier release."""
        earlier = self._before_its_update()
        return earlier if earlier is not self and _earlier.predates(locate(earlier)) else self

    def _before_its_update(self) -> Self:
        return self

    def _say(self, note: str) -> None:
        if note and self._speaks:
            print(note, flush=True)

    def describe_plan(self) -> str:
        """The data, the steps and the parameters, without training."""
        state = jax.eval_shape(lambda: self.first_state(resuming=True).variables["params"])
        count = sum(x.size for x in jax.tree.leaves(state))
        sizes = f"Steps: {self.steps:,}. Parameters: {count:,}. Devices: {self.mesh.size}."
        return f"{self.introduction}\n{sizes}"

    def start(
        self, workdir: storage.PathLike | None, progress: bool, callbacks: Sequence[Callback] = ()
    ) -> Scores:
        """Says where the run is stored, by default under `runs/`, and runs it."""

        def locate(trainer: Trainer) -> epath.Path:
            return storage.as_path(workdir) if workdir else run_folder.default_workdir(trainer)

        if (earlier := hosts.on_all_hosts(lambda: self._as_stored(locate))) is not self:
            return earlier.start(workdir, progress, callbacks)
        folder = locate(self)
        self._speaks = progress and hosts.is_leader()
        self._say(f"Run folder: {folder}\n{self.introduction}")
        if self._speaks and not workdir and not folder.exists():
            self._say(run_folder._near_miss(self))
        return self.run(folder, progress, callbacks)

    def run(self, folder: epath.Path, progress: bool, callbacks: Sequence[Callback] = ()) -> Scores:
        """Trains or resumes, and returns the content of `results.json`."""
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise InputError("callbacks= takes a list of functions, each fn(step, metrics).")
        state = self.first_state(resuming=folder.is_dir() and bool(saved_steps(folder)))
        with recorder.recording(folder, self, state, progress) as run:
            steps = self.train(run.state, run.start)
            scores = run.follow(steps, self.scores, self.describe_step, self.shown, callbacks)
            results = {"step": run.step, **scores, **self.final_scores(run), **self.reporting}
            results["parameters"] = sum(
                x.size for x in jax.tree.leaves(run.state.variables["params"])
            )
            run.finish(results, self.figure)
        return results


def count_flops(lowered: jax.stages.Lowered) -> float:
    """XLA's count of a program's floating-point operations, or NaN if it gives none."""
    analysis = lowered.cost_analysis() or lowered.compile().cost_analysis() or {}
    return float(analysis.get("flops", math.nan))


def _counting_device() -> Any:
    """A CPU if JAX may use one, as for a GPU it would have to compile the program to count."""
    allowed = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.local_devices(backend="cpu" if allowed else None)[0]


def _describe_ed(results: Scores) -> str:
    return f" ED {results['ed']:.3f} ± {results['ed_stderr']:.3f}." if "ed" in results else ""
