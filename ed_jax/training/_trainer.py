"""The supervised trainer: a task, its data and the step, put together."""

import contextlib
import dataclasses
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import optax
from etils import epath
from jax.sharding import Mesh
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from ed_jax import plots, storage
from ed_jax.config._checks import check_divisible
from ed_jax.config._overrides import flatten, override, resolve, schema_of
from ed_jax.config._settings import ARCHITECTURE_KEYS, Settings
from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.extra_tests import ExtraTest
from ed_jax.data.transforms import _feeding, loading
from ed_jax.data.transforms.batches import Batches, Unaugmented
from ed_jax.runs import _earlier, _slurm, hosts
from ed_jax.runs.averages import DivergedError
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.metrics import Row
from ed_jax.runs.recorder import Callback, Recorder, Scores, Steps
from ed_jax.runs.trainer import Trainer, _describe_ed
from ed_jax.tasks._problem import Problem
from ed_jax.tasks.task import Variables
from ed_jax.training import _evaluation, _predictors, _step, sharding
from ed_jax.training._sizes import check_sizes
from ed_jax.training._user import UserParts
from ed_jax.training.trained import inherit_variables

_STARVED = 0.1  # The share of its time that a run may wait for data without a warning.


class SupervisedTrainer(Trainer):
    """Trains a `Task` on batches of examples."""

    schema = Settings
    reads_test = True  # A trial that only serves to choose a setting does not.
    _given: Settings | None = None
    _warned = False

    @classmethod
    def build(cls, config: Any, parts: UserParts | None = None, mesh: Mesh | None = None) -> Any:
        """Checks a config, reads its data, and resolves what depends on the data."""
        if schema_of(config) is not cls.schema:
            raise InputError("That config trains a policy; use ed_jax.rl.train_and_evaluate.")
        given, mesh = resolve(config), mesh or sharding.data_mesh()
        parts = UserParts() if parts is None else parts
        config, pretrained = parts.problems.resolve(given)
        source = config.model.pre_logits and config.init_from
        if source and _earlier.predates(storage.as_path(source)):  # Its weights lack that layer.
            config = override(config, {"model.pre_logits": False})
        check_divisible(config, mesh.size)
        trainer = cls(*parts.problems.build(config, pretrained), parts, mesh)
        trainer.as_given = {k: v for k, v in flatten(given).items() if k in ARCHITECTURE_KEYS}
        trainer._given = given
        return trainer

    def _before_its_update(self) -> Self:
        if not self._given or not (former := _earlier.former_values(flatten(self._given))):
            return self
        earlier = self.build(override(self._given, former), self.parts, self.mesh)
        keys = ", ".join(f"{key}={value}" for key, value in former.items())
        earlier.introduction += f"\nThis run began under an earlier release, and keeps {keys}."
        return earlier

    def __init__(self, config: Settings, problem: Problem, parts: UserParts, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.problem, self.parts, dataset = problem, parts, problem.dataset
        self.plan = _step.build_plan(config, problem.task, mesh, parts.penalties, parts.optimizer)
        self.task = self.plan.objective.task
        self.hyperparameters = _step.build_hyperparameters(config)
        check_sizes(config, self.task, problem.example, mesh.size)  # It traces the model too.
        own, self.programs = parts.identify(self.task, self._batch_shapes())
        start = problem.start.fingerprint() if problem.start else {}
        self.fingerprint, self.main_score = dataset.fingerprint | start | own, dataset.main_score
        self._latest: dict[str, dict[str, np.ndarray]] = {}  # Each split's last example metrics.
        self.predictors, self._waits = None, _feeding.Waits()
        if config.measure.predictors != "off":
            self.predictors = _predictors.PredictorSettings.of(config)

        tests = problem.extra_tests
        self.absent_tests = [name for name, test in tests.items() if test is None]
        entries = {
            "predictor_settings": self.predictors and dataclasses.asdict(self.predictors),
            "extra_tests": [name for name, test in tests.items() if test],
            "absent_tests": self.absent_tests,
            "interpolation_steps": config.eval.interpolation_steps,
            "lower_is_better": self.task.lower_is_better,
        }
        self.reporting |= {name: value for name, value in entries.items() if value}
        self.metrics += [f"{split}_{score}" for split in dataset.splits for score in dataset.scores]
        self.metrics += [
            f"test_{name}_{self.task.main_score}" for name in (*tests, "extra_mean") if tests
        ]
        self.shown = ("task_loss", "ed_penalty", f"validation_{self.task.main_score}")
        sizes = ", ".join(f"{len(source):,} {name}" for name, source in dataset.splits.items())
        classes = dataset.class_names and config.task != "regression"
        outputs = f"{dataset.num_classes} {'classes' if classes else 'output(s)'}"
        notes = [f"Data: {sizes}; {outputs}.", *dataset.notes]
        if self.steps * config.train.batch_size < len(dataset.splits["train"]):
            notes.append("The run is too short to see every example; train.epochs sets its length.")
        if config.optimizer.warmup_steps >= self.steps and parts.optimizer is None:
            notes.append("The run ends within optimizer.warmup_steps, below its full rate.")
        self.introduction = "\n".join(notes)
        if self.absent_tests:
            self.introduction += f"\nAbsent test sets: {', '.join(self.absent_tests)}."

    def first_state(self, resuming: bool = False) -> TrainState:
        key, start = jax.random.key(self.config.seed), self.problem.start
        state = _step.init_state(self.plan, key, self.problem.example)
        if start and not resuming:
            state = state._replace(variables=start.fill(state.variables, self._say))
        if (source := self.config.init_from) and not resuming:
            own = self.parts.problems.model
            own = self.config.model.name if own is None and "the model" in self.fingerprint else own
            classes = self.config.task, self.problem.dataset.class_names, self._say
            variables = inherit_variables(
                source, state.variables, classes, model=own, task=self.parts.problems.task
            )
            state = state._replace(variables=variables)
        return state

    def train(self, state: TrainState, start: int) -> Steps:
        config, hyperparameters = self.config, sharding.replicate(self.hyperparameters, self.mesh)
        bits = jax.random.key_data(jax.random.fold_in(jax.random.key(config.seed), 1))
        key = jax.random.wrap_key_data(sharding.replicate(bits, self.mesh))
        batches = loading.train_batches(
            self.problem.dataset.splits["train"],
            self.problem.pipeline,
            sharding.by_row(self.mesh),
            batch_size=config.train.batch_size,
            seed=config.seed,
            steps=range(start, self.steps),
            num_workers=self._workers(),
            _waits=self._waits,
        )
        with contextlib.closing(batches):
            for batch in batches:
                state, metrics = _step.train_step(self.plan, state, batch, hyperparameters, key)
                self._waits.busy = metrics["loss"]
                yield state, metrics

    def run(self, folder: epath.Path, progress: bool, callbacks: Sequence[Callback] = ()) -> Scores:
        hosts.on_all_hosts(self._check_workers)
        return Trainer.run(self._as_stored(lambda _: folder), folder, progress, callbacks)

    def _workers(self) -> int:
        return default_workers() if self.config.data.workers is None else self.config.data.workers

    def _check_workers(self) -> None:
        problem, size = self.problem, self.config.train.batch_size
        plan = Batches(problem.dataset.splits["train"], problem.pipeline, size, np.arange(0))
        if not (self._workers() and plan.needs_host_work(train=True)):
            return
        if self.config.data.workers is None:
            _slurm.check_cores()
        rows, tasks = size // jax.process_count(), _slurm.tasks_on_this_node()
        _feeding.check_shared_memory(self._workers(), problem.example.nbytes, rows, tasks)

    def check(self, state: TrainState) -> None:
        size = self.config.eval.batch_size or self.config.train.batch_size
        batch = sources.sample(self.problem.dataset.splits["train"], size)
        self._check_finite(self.evaluate(state.variables, {"train": batch}), state)

    def _check_finite(self, scores: Scores, state: TrainState) -> None:
        if not np.isfinite(scores.get("train_loss", 0)):
            raise DivergedError(f"Training diverged by step {state.step}: the outputs overflow.")

    def scores(self, state: TrainState) -> Scores:
        splits = self.problem.dataset.splits
        train = sources.sample(splits["train"], self.config.eval.train_examples)
        scores = self.evaluate(state.variables, {"train": train, **self._splits("validation")})
        self._check_finite(scores, state)
        return scores | self.measured(state.variables, last=int(state.step) == self.steps)

    def final_scores(self, run: Recorder) -> Scores:
        variables, early = run.state.variables, run.step < self.steps
        names = self.problem.dataset.scores
        results = self.measured(variables) if early and self.predictors else {}
        if self.reads_test:
            results |= self.test_scores(variables)
            results |= self.task.reference_scores(self.problem.dataset)
        if hosts.is_leader():
            left_out = {
                f"{split}_{name}": values
                for split, metrics in self._latest.items()
                if split != "train"
                for name, values in _evaluation.jackknife(self.task, metrics, names).items()
            }
            storage.write_whole(run.folder / _evaluation.JACKKNIFE_FILE, storage.to_json(left_out))
        if self.config.eval.interpolation_steps and self.reads_test:
            assert self.problem.start
            first = self.problem.start.fill(self.first_state(resuming=True).variables)
            rows = self.along_interpolation(first, variables)
            if hosts.is_leader():
                figure = plots.to_png(plots.interpolation_figure(rows))
                storage.write_whole(run.folder / "interpolation.png", figure)
            return results | {"interpolation": rows}
        return results

    def evaluate(self, variables: Variables, splits: Mapping[str, Any]) -> Scores:
        """The scores on sources or `ExtraTest`s, under names such as `validation_accuracy`."""
        size, devices = self.config.eval.batch_size or self.config.train.batch_size, self.mesh.size
        size, names = math.ceil(size / devices) * devices, self.problem.dataset.scores
        scores: Scores = {}
        for split, data in splits.items():
            source, groups, border = data if isinstance(data, ExtraTest) else ExtraTest(data)
            pipeline = dataclasses.replace(self.problem.pipeline, border=border)
            by_row = sharding.by_row(self.mesh)
            batches = loading.evaluation_batches(source, pipeline, by_row, batch_size=size)
            self._latest[split] = _evaluation.example_metrics(self.task, variables, batches, groups)
            found = _evaluation.summarize(self.task, self._latest[split], names)
            scores |= {f"{split}_{name}": value for name, value in found.items()}
        return scores

    def test_scores(self, variables: Variables) -> Scores:
        """The scores on every test set. The further sets get their mean only if none is absent."""
        extra = {f"test_{name}": test for name, test in self.problem.extra_tests.items() if test}
        scores = self.evaluate(variables, self._splits("test") | extra)
        if extra and not self.absent_tests:
            main = self.task.main_score
            scores[f"test_extra_mean_{main}"] = statistics.fmean(
                scores[f"{x}_{main}"] for x in extra
            )
        return scores

    def along_interpolation(self, first: Variables, last: Variables) -> list[Scores]:
        """The held-out scores of `(1 − share) · first + share · last` (Wortsman et al. 2022)."""
        rows, count = [], self.config.eval.interpolation_steps
        for share in (step / count for step in range(count + 1)):
            blend = optax.incremental_update(last, first, share)
            scores = self.evaluate(blend, self._splits("validation")) | self.test_scores(blend)
            rows.append({"share": share, **scores})
        return rows

    def measured(self, variables: Variables, last: bool = True) -> Scores:
        """ED with the model in float32, and the rival predictors if they are due."""
        if self.measure is None:
            return {}
        task = self.task.in_float32()
        local = jax.tree.map(lambda x: x.addressable_data(0), variables)
        data = Unaugmented(self.problem.dataset.splits["train"], self.problem.pipeline)
        options = {"chunk_size": self.config.measure.chunk_size, "progress": False}
        estimate = _predictors.task_ed(task, local, data, self.measure, **options)
        found = _predictors.ed_figures(estimate)
        if self.predictors and (last or self.config.measure.predictors == "always"):
            found |= _predictors.all_predictors(
                task, local, data, estimate, self.predictors, **options
            )
        return found

    def describe_step(self, row: Row, speed: float) -> Row:
        row = row | {"examples_per_second": speed * self.config.train.batch_size}
        if not self._waits.batches:  # Small arrays stay on the devices.
            return row
        seconds, share = self._waits.take(speed)
        if share > _STARVED and seconds > 1 and not self._warned:
            self._warned = True
            tqdm.write(
                f"Warning: process {jax.process_index()} waited for data {share:.0%} of the time, "
                f"with data.workers={self._workers()} on {_slurm.usable_cores()} cores. Raise "
                "either, or move the data to a local disk. See docs/data.md.",
                file=sys.stderr,
            )
        return row | {"data_wait_fraction": share}

    def describe_data(self) -> dict[str, Any]:
        dataset, example = self.problem.dataset, self.problem.example
        return {
            "examples": {name: len(source) for name, source in dataset.splits.items()},
            "input_shape": example.shape[1:],
            "input_dtype": str(example.dtype),
            "num_classes": dataset.num_classes,
            "class_names": dataset.class_names,
        } | ({"encoding": dataset.encoding} if dataset.encoding else {})

    def save_extras(self, folder: epath.Path) -> None:
        if self.problem.start:
            self.problem.start.save_description(folder)

    def figure(self, rows: list[Row]) -> Figure:
        return plots.training_figure(rows, score=self.task.main_score)

    def summary(self, results: Scores) -> str:
        score, ed = self.task.main_score, _describe_ed(results)
        scores = ", ".join(
            f"{name.removesuffix(f'_{score}')} {plots._format_score(score, value)}"
            for name, value in results.items()
            if name.endswith(f"_{score}") and name != "mixup_accuracy"
        )
        if "test_r2" in results:
            ed = f" Test MAE {results['test_mae']:.4g}, R² {results['test_r2']:.3f}.{ed}"
        elif "test_matthews" in results:
            ed = f" Test F1 {results['test_f1']:.2%}, Matthews {results['test_matthews']:.3f}.{ed}"
        elif "test_f1" in results:
            ed = f" Test F1 {results['test_f1']:.2%}.{ed}"
        if self.absent_tests:
            ed += f" Absent test sets: {', '.join(self.absent_tests)}."
        return f"{plots._score_title(score)} after {results['step']:,} steps: {scores}.{ed}"

    def step_flops(self) -> float:
        return _step.step_flops(self.plan, self._batch_shapes(), self.hyperparameters)

    def _splits(self, prefix: str) -> dict[str, Any]:
        return {k: v for k, v in self.problem.dataset.splits.items() if k.startswith(prefix)}

    def _batch_shapes(self) -> dict[str, Any]:
        target = jax.numpy.asarray(self.problem.dataset.splits["train"][0][1])
        rows = {"inputs": self.problem.example[0], "labels": target}
        size = self.config.train.batch_size
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), rows)


def default_workers() -> int:
    """None beside a CPU backend, which uses every core itself; otherwise most free cores."""
    if jax.default_backend() == "cpu":
        return 0
    return max(_slurm.usable_cores() - 2, 1)
