"""The released `Experiment`: a supervised trainer, as plain fields."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

from etils import epath
from jax.sharding import Mesh

from ed_jax._compat.step import Objective, StepPlan
from ed_jax.config._checks import count_paths, method_config
from ed_jax.config._overrides import flatten, resolve
from ed_jax.data.datasets import load_dataset
from ed_jax.tasks._problem import Problem
from ed_jax.tasks.building import build_task
from ed_jax.training import _ed_variants, _step
from ed_jax.training._trainer import SupervisedTrainer, default_workers
from ed_jax.training._user import UserParts

# Fields that were copies of a config key.
_SHARED_KEYS = {
    "seed": "seed",
    "measure_chunk_size": "measure.chunk_size",
    "eval_every": "eval.every",
    "log_every": "log.every",
    "tensorboard": "log.tensorboard",
    "checkpoint_every": "checkpoint.every",
    "checkpoint_keep": "checkpoint.keep",
}
_KEYS = _SHARED_KEYS | {
    "batch_size": "train.batch_size",
    "workers": "data.workers",
    "init_from": "init_from",
    "eval_batch_size": "eval.batch_size",
    "eval_train_examples": "eval.train_examples",
    "interpolation_steps": "eval.interpolation_steps",
}


class Recorded(Protocol):
    """What a run folder needs to know of an experiment. See `runs.trainer.Trainer`."""

    settings: Any = None
    fingerprint: Any = None
    mesh: Any = None
    steps: Any = None
    eval_every: Any = None
    log_every: Any = None
    tensorboard: Any = None
    checkpoint_every: Any = None
    checkpoint_keep: Any = None

    def describe_data(self) -> dict[str, Any]: ...
    def save_extras(self, folder: epath.Path) -> None: ...


def _from_trainer(name: str) -> Any:
    return property(lambda self: getattr(self._current(), name))


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A run, ready to start."""

    settings: dict[str, Any]
    dataset: Any
    pipeline: Any
    example: Any
    plan: StepPlan
    strengths: Any
    seed: int
    batch_size: int
    workers: int
    init_from: str
    measure: Any
    measure_chunk_size: int
    eval_batch_size: int
    eval_train_examples: int
    eval_every: int
    log_every: int
    tensorboard: bool
    checkpoint_every: int
    checkpoint_keep: int
    start: Any = None
    extra_tests: dict[str, Any] = dataclasses.field(default_factory=dict)
    interpolation_steps: int = 0
    rivals: Any = None
    track_rivals: bool = False

    fingerprint, absent_tests = _from_trainer("fingerprint"), _from_trainer("absent_tests")
    reporting, metrics = _from_trainer("reporting"), _from_trainer("metrics")
    main_score, steps = _from_trainer("main_score"), _from_trainer("steps")
    task = property(lambda self: self.plan.objective.task)
    mesh = property(lambda self: self.plan.mesh)

    def describe_data(self) -> dict[str, Any]:
        """As for a `Trainer`."""
        return self._current().describe_data()

    def save_extras(self, folder: epath.Path) -> None:
        """As for a `Trainer`."""
        self._current().save_extras(folder)

    def _current(self) -> SupervisedTrainer:
        if "_trainer" not in vars(self):
            values = {key: getattr(self, name) for name, key in _KEYS.items()}
            values |= {"train.steps": self.plan.optimizer.steps, **_measure_keys(self.measure)}
            values |= flatten(dataclasses.asdict(self.rivals), "measure.") if self.rivals else {}
            when = "always" if self.track_rivals else "final"
            values["measure.predictors"] = when if self.rivals else "off"
            plan, data = self.plan._current(), (self.dataset, self.pipeline, self.example)
            problem = Problem(plan.objective.task, *data, self.start, self.extra_tests)
            config = resolve(self.settings | values)
            trainer = SupervisedTrainer(config, problem, UserParts(), plan.mesh)
            trainer.plan = plan
            trainer.hyperparameters = self.strengths
            trainer.settings = self.settings
            trainer.as_given, trainer._given = getattr(self, "as_given", {}), config
            vars(self)["_trainer"] = trainer
        return vars(self)["_trainer"]


def _measure_keys(method: Any) -> dict[str, Any]:
    values = dataclasses.asdict(method) if method else {"num_paths": 0}
    return {f"measure.{name}": value for name, value in values.items() if name != "kernel"}


def build_experiment(
    config: Any, *, mesh: Mesh | None = None, load: Callable[..., Any] = load_dataset
) -> Experiment:
    """Checks a config, reads its data, and resolves what depends on the data. Writes nothing."""
    parts = UserParts()
    parts.problems.load = load
    trainer = SupervisedTrainer.build(config, parts, mesh)
    config, fields = trainer.config, trainer.problem._asdict()
    fields |= {name: trainer.settings[key] for name, key in _KEYS.items()}
    size, devices = config.eval.batch_size or config.train.batch_size, trainer.mesh.size
    fields["eval_batch_size"] = math.ceil(size / devices) * devices
    fields["workers"] = default_workers() if config.data.workers is None else config.data.workers
    fields["plan"] = _plan(config, fields.pop("task"), trainer.mesh)
    fields |= {"rivals": trainer.predictors, "track_rivals": config.measure.predictors == "always"}
    experiment = Experiment(
        trainer.settings, strengths=trainer.hyperparameters, measure=trainer.measure, **fields
    )
    vars(experiment)["as_given"] = trainer.as_given
    return experiment


def build_plan(config: Any, num_classes: int, mesh: Mesh) -> StepPlan:
    """The step's static description. `train.steps` must be set."""
    return _plan(resolve(config), build_task(config, num_classes), mesh)


def _plan(config: Any, task: Any, mesh: Mesh) -> StepPlan:
    ed, plan = config.ed, _step.build_plan(config, task, mesh)
    fields = {"stored_statistics": ed.statistics == "stored", "mixup": plan.objective.mixup}
    fields["_mixing"] = plan.objective.mixing
    always = steps = _ed_variants.Timetable(0, config.train.steps)
    if ed.weight:
        steps, method = _ed_variants.timetable(config), method_config(config, "ed")
        if ed.path_fraction != 0.5:
            method = dataclasses.replace(method, num_paths=count_paths(config))
        fields |= {"ed": method, "anchored": ed.anchored, "noise_ends": ed.ends == "noise"}
        fields |= {"first_block": ed.first_block, "task_stride": ed.task_stride}
        fields["_own_anchors"] = count_paths(config) if ed.anchors == "outputs" else 0
    objective = Objective(plan.objective.task, jacobian=config.jacobian.weight > 0, **fields)
    ramp_steps = round(ed.ramp_fraction * (steps.stop - steps.start))
    own: Any = {"ramp_steps": ramp_steps, "timetable": None if steps == always else steps}
    return StepPlan(**vars(plan) | own | {"objective": objective})


def build_strengths(config: Any) -> Any:
    """The run's `Hyperparameters`."""
    return _step.build_hyperparameters(config)


def run_experiment(experiment: Any, folder: epath.Path, *, progress: bool = True) -> dict[str, Any]:
    """`train_and_evaluate`, for an experiment that is already built."""
    return experiment._current().run(folder, progress)


def step_flops(experiment: Any) -> float:
    """`Trainer.step_flops`."""
    return experiment._current().step_flops()
