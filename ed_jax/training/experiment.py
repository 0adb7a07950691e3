"""Reads a config into the plain objects that training works with."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError
from ed_jax.data.batches import example_input
from ed_jax.data.datasets import Dataset, DataSpec, load_dataset
from ed_jax.data.extra_tests import ExtraTest, open_extra_tests
from ed_jax.data.images import ImagePipeline
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.training import checks, fine_tuning, sharding
from ed_jax.training.config import default_config, fields_of, flatten, override
from ed_jax.training.defaults import is_ppo
from ed_jax.training.objective import Objective, Strengths
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.predictors import Rivals
from ed_jax.training.step import StepPlan, init_state
from ed_jax.training.task import Task
from ed_jax.training.tasks import build_task, for_loops
from ed_jax.training.timetable import Timetable


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A run, ready to start.

    Attributes:
      settings: the resolved config, under dotted keys, as it is stored and compared.
      example: a batch of one input, as the loader gives them.
      measure: how the reported ED is measured, or None for not at all.
      start: the pretrained weights that it starts from.
      extra_tests: further test sets, with None for one that is absent.
      rivals: how the other predictors are measured: at the end, or with `track_rivals` at
        every evaluation.
    """

    settings: dict[str, Any]
    dataset: Dataset
    pipeline: ImagePipeline
    example: np.ndarray
    plan: StepPlan
    strengths: Strengths
    seed: int
    batch_size: int
    workers: int
    init_from: str
    measure: EDConfig | None
    measure_chunk_size: int
    eval_batch_size: int
    eval_train_examples: int
    eval_every: int
    log_every: int
    tensorboard: bool
    checkpoint_every: int
    checkpoint_keep: int
    start: fine_tuning.StartingPoint | None = None
    extra_tests: dict[str, ExtraTest | None] = dataclasses.field(default_factory=dict)
    interpolation_steps: int = 0
    rivals: Rivals | None = None
    track_rivals: bool = False

    @property
    def fingerprint(self) -> dict[str, str]:
        return self.dataset.fingerprint | (self.start.fingerprint() if self.start else {})

    @property
    def absent_tests(self) -> list[str]:
        return [name for name, test in self.extra_tests.items() if test is None]

    @property
    def reporting(self) -> dict[str, Any]:
        """The entries of `results.json` that say how its figures were made."""
        entries = {
            "ed_settings": self.measure and dataclasses.asdict(self.measure),
            "predictor_settings": self.rivals and dataclasses.asdict(self.rivals),
            "extra_tests": [name for name, test in self.extra_tests.items() if test],
            "absent_tests": self.absent_tests,
            "interpolation_steps": self.interpolation_steps,
        }
        return {name: value for name, value in entries.items() if value}

    @property
    def task(self) -> Task:
        return self.plan.objective.task

    @property
    def steps(self) -> int:
        return self.plan.optimizer.steps

    @property
    def mesh(self) -> Mesh:
        return self.plan.mesh

    @property
    def main_score(self) -> str:
        return self.dataset.main_score

    @property
    def metrics(self) -> list[str]:
        """The keys of `results.json` that a study can compare."""
        dataset = self.dataset
        known = [f"{split}_{score}" for split in dataset.splits for score in dataset.scores]
        if self.extra_tests:
            known += [f"test_{name}_accuracy" for name in (*self.extra_tests, "extra_mean")]
        return known + (["ed"] if self.measure else [])

    def describe_data(self) -> dict[str, Any]:
        return {
            "examples": {name: len(source) for name, source in self.dataset.splits.items()},
            "input_shape": self.example.shape[1:],
            "input_dtype": str(self.example.dtype),
            "num_classes": self.dataset.num_classes,
            "class_names": self.dataset.class_names,
        }

    def save_extras(self, folder: epath.Path) -> None:
        if self.start:
            self.start.pretrained.save_description(folder / fine_tuning.FOLDER)


def build_experiment(
    config: ConfigDict,
    *,
    mesh: Mesh | None = None,
    load: Callable[[DataSpec], Dataset] = load_dataset,
) -> Experiment:
    """Checks a config, reads its data, and resolves what depends on the data. Writes nothing."""
    if is_ppo(config):
        raise InputError("That config trains a policy; use ed_jax.rl.train_and_evaluate.")
    config = override(default_config(), flatten(config))
    checks.check_config(config)
    pretrained = open_pretrained(config.model.pretrained) if config.model.pretrained else None
    if pretrained:
        config = fine_tuning.adapt_config(config, pretrained)
        checks.check_config(config)
    mesh = mesh or sharding.data_mesh()
    checks.check_divisible(config, mesh.size)
    spec = build_data_spec(config, pretrained)
    dataset = load(spec)
    batch_size = config.train.batch_size
    if config.train.steps is None:
        examples = config.train.epochs * len(dataset.splits["train"])
        config.train.steps = max(round(examples / batch_size), 1)
    pipeline = build_pipeline(config)
    example = example_input(list(dataset.splits.values()), pipeline)[None]
    plan = build_plan(config, dataset.num_classes, mesh)
    # Tracing finds a model that does not fit the data.
    jax.eval_shape(lambda: init_state(plan, jax.random.key(0), example))
    listing, root = config.data.extra_tests, config.data.extra_path
    extra_tests = open_extra_tests(listing, root, dataset.class_names, spec)
    for test in filter(None, extra_tests.values()):
        check_fits(
            example_input([test.source], pipeline), example.shape[1:], test.source.describe(0)
        )
    start = None
    if pretrained:
        start = fine_tuning.StartingPoint.of(config, pretrained, dataset.class_names)
    workers = config.data.workers
    return Experiment(
        settings=flatten(config),
        dataset=dataset,
        pipeline=pipeline,
        example=example,
        plan=plan,
        strengths=build_strengths(config),
        seed=config.seed,
        batch_size=batch_size,
        workers=_default_workers() if workers is None else workers,
        init_from=config.init_from,
        measure=checks.method_config(config, "measure") if config.measure.num_paths else None,
        measure_chunk_size=config.measure.chunk_size,
        eval_batch_size=math.ceil((config.eval.batch_size or batch_size) / mesh.size) * mesh.size,
        eval_train_examples=config.eval.train_examples,
        eval_every=config.eval.every,
        log_every=config.log.every,
        tensorboard=config.log.tensorboard,
        checkpoint_every=config.checkpoint.every,
        checkpoint_keep=config.checkpoint.keep,
        start=start,
        extra_tests=extra_tests,
        interpolation_steps=config.eval.interpolation_steps,
        rivals=None if config.measure.predictors == "off" else Rivals.of(config),
        track_rivals=config.measure.predictors == "always",
    )


def build_data_spec(config: ConfigDict, pretrained: Pretrained | None = None) -> DataSpec:
    tokenizer = fine_tuning.build_tokenizer(config, pretrained)
    return DataSpec(**fields_of(DataSpec, config.data), tokenizer=tokenizer)


def check_fits(example: np.ndarray, shape: tuple[int, ...], origin: str) -> None:
    """Refuses an input that is not of the model's shape. Texts may have any length."""
    text = example.ndim == len(shape) == 2
    if example.shape != shape and not text:
        raise InputError(
            f"The model takes inputs of shape {list(shape)}, but {origin} has "
            f"{list(example.shape)}; use data like that it was trained on."
        )


def build_pipeline(config: ConfigDict) -> ImagePipeline:
    return ImagePipeline(
        size=config.data.image_size,
        central_fraction=config.data.central_fraction,
        interpolation=config.data.interpolation,
        **fields_of(ImagePipeline, config.augment),
    )


def build_plan(config: ConfigDict, num_classes: int, mesh: Mesh) -> StepPlan:
    """The step's static description. `train.steps` must be set."""
    task = build_task(config, num_classes)
    objective = Objective(
        task=for_loops(task) if config.train.microbatches > 1 else task,
        stored_statistics=config.ed.statistics == "stored",
        mixup=config.mixup.alpha > 0,
        jacobian=config.jacobian.weight > 0,
    )
    always = timetable = Timetable(0, config.train.steps)
    if config.ed.weight:
        timetable = checks.timetable(config)
        method = checks.method_config(config, "ed")
        if config.ed.path_fraction != 0.5:  # Which is what `num_paths=None` means.
            method = dataclasses.replace(method, num_paths=checks.count_paths(config))
        objective = dataclasses.replace(
            objective,
            ed=method,
            first_block=config.ed.first_block,
            task_stride=config.ed.task_stride,
            anchored=config.ed.anchored,
            noise_ends=config.ed.ends == "noise",
        )
    return StepPlan(
        objective=objective,
        optimizer=OptimizerPlan(config.train.steps, **fields_of(OptimizerPlan, config.optimizer)),
        mesh=mesh,
        microbatches=config.train.microbatches,
        ramp_steps=round(config.ed.ramp_fraction * (timetable.stop - timetable.start)),
        sam=config.sam.rho > 0,
        adaptive_sam=config.sam.rho > 0 and config.sam.adaptive,
        batch_norm_momentum=config.model.batch_norm_momentum,
        timetable=None if timetable == always else timetable,
    )


def build_strengths(config: ConfigDict) -> Strengths:
    values = Strengths(
        learning_rate=config.optimizer.learning_rate,
        weight_decay=config.optimizer.weight_decay,
        label_smoothing=config.train.label_smoothing,
        ed_weight=config.ed.weight,
        sam_rho=config.sam.rho,
        mixup_alpha=config.mixup.alpha,
        jacobian_weight=config.jacobian.weight,
    )
    return jax.tree.map(np.float32, values)


def _default_workers() -> int:
    """None beside a CPU backend, which uses every core itself; otherwise most free cores."""
    if jax.default_backend() == "cpu":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) - 2, 1), 32)
