"""From a config to a supervised run: its data, its task, its step and its scores."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from tqdm.auto import tqdm

from ed_jax import plots, storage
from ed_jax.config.checks import check_divisible
from ed_jax.config.keys import ARCHITECTURE_KEYS, Settings
from ed_jax.config.load import Config, flatten, override, resolve, schema_of
from ed_jax.config.parts import method_entries
from ed_jax.core.errors import InputError
from ed_jax.data import loader, workers
from ed_jax.runs import hosts
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.folder import Record, default_workdir
from ed_jax.runs.log import DivergedError, Row
from ed_jax.runs.loop import Callback, Presentation, Say, Scores, Steps, launch, silent
from ed_jax.runs.migrate import predates_split
from ed_jax.tasks import Task
from ed_jax.tasks.problem import Problem
from ed_jax.training import scanned, scores, sharding, step
from ed_jax.training.behaviour import run_behaviour
from ed_jax.training.measurer import Measurer, PredictorSettings
from ed_jax.training.own import Parts
from ed_jax.training.penalties import Context
from ed_jax.training.sizes import check_sizes
from ed_jax.training.trained import inherit_variables

_STARVED = 0.1  # The share of its time that a run may wait for data without a warning.


def train_and_evaluate(
    config: Config,
    workdir: storage.PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    groups: Any = None,
    optimizer: Any = None,
    penalties: Mapping[str, Callable[[Context], Any]] | None = None,
    callbacks: Sequence[Callback] = (),
    task: str | type[Task] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Trains, or resumes, the experiment that a config describes. See docs/your_own.md.

    Args:
      config: from `load_config` or `default_config`.
      workdir: the run folder, local or `gs://`; by default one under `runs/`.
      model: in place of the `model.*` keys: a Linen module, or `factory(num_outputs, key)` that
        returns a Linen, NNX or Equinox model. Models take a batch.
      data: in place of `data.name` and `data.path`: `(x, y)`, or a source with `len` and
        `[i] -> (x, y)`, or a dict of either under `train`, `validation` and `test`.
      groups: an id for each example of `data`, such as its patient, or a dict of them by split.
        Examples with the same id stay in one split.
      optimizer: an optax transformation, in place of the `optimizer.*` keys.
      penalties: `{name: fn}`. `fn(context)` returns a scalar, which is added to the loss and
        logged under that name.
      callbacks: `fn(step, metrics)`, called at each evaluation. Returning True ends the run.
      task: in place of the key `task`: one of its values, or a subclass of `ed_jax.tasks.Task`.
      progress: whether to print the folder and the data's sizes, and show a progress bar.

    Returns:
      The content of `results.json`.

    Raises:
      InputError: for a bad setting, bad data, or a folder that is not this run's.
      DivergedError: for a loss that is not finite.
      Interrupted: after saving, on SIGTERM or Ctrl-C.
    """
    parts = Parts(model, data, optimizer, penalties, task, groups)
    run = hosts.on_all_hosts(lambda: prepare_in(workdir, config, parts))
    return launch(run, workdir, progress, callbacks)


def prepare_in(
    workdir: storage.PathLike | None, config: Any, parts: Parts | None = None
) -> "SupervisedRun":
    """`prepare`, with the split that a run which is stored there already has."""
    parts = Parts() if parts is None else parts
    run = prepare(config, parts)
    data, pattern = run.config.data, f"{run.config.name}-*"
    asked = data.group_column or data.time_column or parts.problems.groups is not None
    folders = [storage.as_path(workdir)] if workdir else storage.as_path("runs").glob(pattern)
    if data.split == "auto" and not asked and (stored := list(filter(predates_split, folders))):
        kept = prepare(override(config, {"data.split": "random"}), parts)
        differs = kept.record.fingerprint != run.record.fingerprint
        if differs and (workdir or default_workdir(kept.record)[0] in stored):
            dataset = {**kept.record.dataset, "kept_split": True}
            kept.record = dataclasses.replace(kept.record, dataset=dataset)
            note = (
                "This run keeps its random split, which can leak. Another --workdir gets a new one."
            )
            kept.report = kept.report._replace(introduction=f"{kept.report.introduction}\n{note}")
            return kept
    return run


def prepare(
    config: Any, parts: Parts | None = None, *, mesh: Mesh | None = None, tested: bool = True
) -> "SupervisedRun":
    """Checks a config, reads its data and builds its step. Unless `tested`, it scores no test."""
    if schema_of(config) is not Settings:
        raise InputError("That config trains a policy; use ed_jax.rl.train_and_evaluate.")
    given, mesh = resolve(config), mesh or sharding.data_mesh()
    parts = Parts() if parts is None else parts
    config, pretrained = parts.problems.resolve(given)
    check_divisible(config, mesh.size)
    config, problem = parts.problems.build(config, pretrained)
    plan = step.build_plan(config, problem.task, mesh, parts.penalties, parts.optimizer)
    check_sizes(config, plan.task, problem.example, mesh.size)  # It traces the model too.

    users_parts = parts.identify(config, plan, problem.batch_shapes(config.train.batch_size))
    start = problem.start
    record = Record(
        config,
        devices=mesh.devices.ravel().tolist(),
        fingerprint=problem.dataset.fingerprint
        | (start.fingerprint() if start else {})
        | users_parts,
        dataset=problem.describe(),
        find_behaviour=functools.partial(run_behaviour, config, problem, plan, parts),
        as_given={key: value for key, value in flatten(given).items() if key in ARCHITECTURE_KEYS},
        save_files=start.save_description if start else None,
    )
    return SupervisedRun(record, problem, plan, parts, tested)


class SupervisedRun:
    """A `runs.loop.Run` that trains a `Task` on batches of examples.

    Attributes:
      small: whether a study has found that it is `scanned.is_small`, and given it one device.
      scans: whether it then takes many steps in a call.
    """

    small = scans = False

    def __init__(
        self, record: Record, problem: Problem, plan: step.StepPlan, parts: Parts, tested: bool
    ) -> None:
        self.record, self.problem, self.plan, self.parts = record, problem, plan, parts
        self.config, self.task, self.tested = record.config, plan.task, tested
        self.numbers = step.build_hyperparameters(self.config)
        self.scorer = scores.Scorer(self.config, problem._replace(task=plan.task), plan.mesh)
        self.measurer = Measurer(self.config, plan.task, problem.unaugmented)
        self.num_workers = self._count_workers()
        self.report, self._waits, self._warned = self._report(), loader.Waits(), False

    def first_state(self, resuming: bool = False, say: Say = silent) -> TrainState:
        """Fresh weights, or those of `model.pretrained` or `init_from`."""
        config, problem, problems = self.config, self.problem, self.parts.problems
        state = step.init_state(self.plan, jax.random.key(config.seed), problem.example)
        variables = state.variables
        if problem.start and not resuming:
            variables = problem.start.fill(variables, say)
        if config.init_from and not resuming:
            named = problems.model is None and "the model" in self.record.fingerprint
            own = {"model": config.model.name if named else problems.model, "task": problems.task}
            classes = config.task, problem.dataset.class_names
            variables = inherit_variables(config.init_from, variables, *classes, say, **own)
        return state._replace(variables=variables)

    def train(self, state: TrainState, start: int) -> Steps:
        """Yields the state and the metrics after each remaining step."""
        config, mesh = self.config, self.plan.mesh
        bits = jax.random.key_data(jax.random.fold_in(jax.random.key(config.seed), 1))
        numbers, bits = sharding.replicate((self.numbers, bits), mesh)
        key = jax.random.wrap_key_data(bits)
        if self.scans:
            steps = functools.partial(step.train_steps, self.plan, numbers=numbers, key=key)
            yield from scanned.take_steps(steps, config, self.problem, state, start)
            return
        batches = loader.train_batches(
            self.problem.dataset.splits["train"],
            self.problem.pipeline,
            sharding.by_row(mesh),
            batch_size=config.train.batch_size,
            seed=config.seed,
            steps=range(start, config.train.steps),
            num_workers=self.num_workers,
            waits=self._waits,
        )
        with contextlib.closing(batches):
            for batch in batches:
                state, metrics = step.train_step(self.plan, state, batch, numbers, key)
                self._waits.busy = metrics["loss"]
                yield state, metrics

    def evaluate(self, state: TrainState, briefly: bool = False) -> Scores:
        """The training and validation scores, and the measured ED."""
        found = self.scorer.during_training(state.variables, briefly)
        if not np.isfinite(found.get("train_loss", 0)):
            raise DivergedError(f"Training diverged by step {state.step}: the outputs overflow.")
        last = int(state.step) == self.config.train.steps
        return found if briefly else found | self.measurer.figures(state.variables, last)

    def conclude(self, state: TrainState, rows: list[Row], folder: epath.Path) -> Scores:
        """The test scores, with their jackknife and any interpolation."""
        config, variables, results = self.config, state.variables, Scores()
        if int(state.step) < config.train.steps and config.measure.predictors != "off":
            results |= self.measurer.figures(variables, last=True)  # A callback has ended the run.
        if self.tested:
            results |= self.scorer.on_tests(variables)
            results |= self.task.reference_scores(self.problem.dataset)
        if hosts.is_leader() and (self.tested or not config.data.folds):
            storage.write_whole(
                folder / scores.JACKKNIFE_FILE, storage.to_json(self.scorer.left_out())
            )
        if config.eval.interpolation_steps and self.tested:
            assert self.problem.start
            first = self.problem.start.fill(self.first_state(resuming=True).variables)
            results["interpolation"] = self.scorer.along_interpolation(first, variables)
            if hosts.is_leader():
                figure = plots.interpolation_figure(results["interpolation"])
                storage.write_whole(folder / "interpolation.png", plots.to_png(figure))
        return results

    def _count_workers(self) -> int:
        """The processes that read its data, once it is known that the host has room for them."""
        given, problem = self.config.data.workers, self.problem
        count = default_workers() if given is None else given
        if count and loader.needs_host_work(
            problem.dataset.splits["train"], problem.pipeline, True
        ):
            if given is None:
                hosts.check_cores()
            rows = self.config.train.batch_size // jax.process_count()
            workers.check_shared_memory(
                count, problem.example.nbytes, rows, hosts.tasks_on_this_node()
            )
        return count

    def _row(self, row: Row, speed: float) -> Row:
        row = row | {"examples_per_second": speed * self.config.train.batch_size}
        if not self._waits.batches:  # Small arrays stay on the devices.
            return row
        seconds, share = self._waits.take(speed)
        if share > _STARVED and seconds > 1 and not self._warned:
            self._warned = True
            tqdm.write(
                f"Warning: process {jax.process_index()} waited for data {share:.0%} of the time, "
                f"with data.workers={self.num_workers} on {hosts.usable_cores()} cores. Raise "
                "either, or move the data to a local disk. See docs/running.md.",
                file=sys.stderr,
            )
        return row | {"data_wait_fraction": share}

    def _report(self) -> Presentation:
        config, dataset, tests = self.config, self.problem.dataset, self.problem.extra_tests
        score, rivals = (
            config.eval.score or self.task.main_score,
            config.measure.predictors != "off",
        )
        entries = {
            "predictor_settings": rivals and dataclasses.asdict(PredictorSettings.of(config)),
            "extra_tests": [name for name, test in tests.items() if test],
            "absent_tests": self.problem.absent_tests,
            "interpolation_steps": config.eval.interpolation_steps,
            "lower_is_better": self.task.is_minimized(dataset.main_score),
            "f1_class": "f1" in dataset.scores and self._f1_class(),
        }
        metrics = ["ed"] if config.measure.num_paths else []
        metrics += [f"{split}_{name}" for split in dataset.splits for name in dataset.scores]
        metrics += [
            f"test_{name}_{self.task.main_score}" for name in (*tests, "extra_mean") if tests
        ]
        shapes = self.problem.batch_shapes(config.train.batch_size)
        return Presentation(
            introduction=self._introduction(),
            main_score=dataset.main_score,
            metrics=metrics,
            entries=method_entries(config) | {name: x for name, x in entries.items() if x},
            shown=("task_loss", "ed_penalty", f"validation_{score}"),
            row=self._row,
            figure=functools.partial(plots.training_figure, score=score),
            summary=functools.partial(scores.summary, score),
            step_flops=functools.partial(step.step_flops, self.plan, **shapes),
        )

    def _f1_class(self) -> str:
        dataset = self.problem.dataset
        rarer = dataset.encoding.get("f1_class")
        return "" if rarer is None else dataset.class_names[rarer]

    def _introduction(self) -> str:
        config, dataset = self.config, self.problem.dataset
        sizes = ", ".join(f"{len(source):,} {name}" for name, source in dataset.splits.items())
        outputs = "classes" if dataset.class_names and config.task != "regression" else "output(s)"
        notes = [f"Data: {sizes}; {dataset.num_classes} {outputs}.", *dataset.notes]
        if config.train.steps * config.train.batch_size < len(dataset.splits["train"]):
            notes.append("The run is too short to see every example; train.epochs sets its length.")
        if config.optimizer.warmup_steps >= config.train.steps and self.parts.optimizer is None:
            notes.append("The run ends within optimizer.warmup_steps, below its full rate.")
        if self.task.has_hidden_paths:
            notes.append("ED's paths lie between the model's embed and its classify.")
        if absent := self.problem.absent_tests:
            notes.append(f"Absent test sets: {', '.join(absent)}.")
        return "\n".join(notes)


def default_workers() -> int:
    """None beside a CPU backend, which uses every core itself; otherwise most free cores."""
    share = workers.MAX_WORKERS // hosts.tasks_on_this_node()
    return 0 if jax.default_backend() == "cpu" else max(min(hosts.usable_cores() - 2, share), 1)
