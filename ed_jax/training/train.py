"""Builds a supervised run from a config: its data, its task, its step and its scores."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath
from jax.sharding import Mesh

from ed_jax import storage
from ed_jax.config.checks import check_divisible
from ed_jax.config.keys import ARCHITECTURE_KEYS, Settings
from ed_jax.config.load import Config, flatten, resolve, schema_of
from ed_jax.core.errors import InputError
from ed_jax.runs import hosts, migrate
from ed_jax.runs.folder import Record, default_workdir
from ed_jax.runs.loop import Callback, launch
from ed_jax.tasks import Task
from ed_jax.tasks.problem import Problem
from ed_jax.training import sharding, step
from ed_jax.training.behaviour import run_behaviour
from ed_jax.training.own import Parts
from ed_jax.training.penalties import Context
from ed_jax.training.run import SupervisedRun
from ed_jax.training.sizes import check_sizes
from ed_jax.training.trainable import check_frozen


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
) -> SupervisedRun:
    """Prepares a run as `prepare` does, with what it must keep of a run stored in its folder."""
    given = _supervised_settings(config)
    parts = Parts() if parts is None else parts
    problems = parts.problems
    mesh = sharding.data_mesh()

    def data_fingerprint(keys: Mapping[str, Any]) -> Mapping[str, str]:
        _, opened = problems.resolve(given, keys, mesh.size)
        return opened.dataset.fingerprint

    def default_folder(keys: Mapping[str, Any]) -> epath.Path:
        settings, problem = problems.build(*problems.resolve(given, keys, mesh.size))
        plan = _build_plan(settings, problem, parts, mesh)
        folder, _ = default_workdir(_build_record(given, settings, problem, plan, parts))
        return folder

    kept = migrate.kept_settings(
        given,
        workdir,
        has_groups=problems.groups is not None,
        data_fingerprint=data_fingerprint,
        default_folder=default_folder,
    )
    settings, problem = problems.build(*problems.resolve(given, kept.keys, mesh.size))
    return build_run(given, settings, problem, parts, mesh, kept=kept)


def prepare(
    config: Any,
    parts: Parts | None = None,
    *,
    mesh: Mesh | None = None,
    scores_test_set: bool = True,
) -> SupervisedRun:
    """Checks a config, reads its data and builds its step. A trial scores no test set."""
    given = _supervised_settings(config)
    parts = Parts() if parts is None else parts
    mesh = mesh or sharding.data_mesh()
    settings, opened = parts.problems.resolve(given, num_devices=mesh.size)
    _, problem = parts.problems.build(settings, opened)
    return build_run(given, settings, problem, parts, mesh, scores_test_set=scores_test_set)


def build_run(
    given: Settings,
    config: Settings,
    problem: Problem,
    parts: Parts,
    mesh: Mesh,
    *,
    scores_test_set: bool = True,
    kept: migrate.KeptSettings = migrate.NOTHING_KEPT,
) -> SupervisedRun:
    """Builds a run from its resolved `config` and its problem.

    `given` are the settings from before they were resolved, some of which name the run's folder.
    """
    plan = _build_plan(config, problem, parts, mesh)
    record = _build_record(given, config, problem, plan, parts, kept)
    return SupervisedRun(record, problem, plan, parts, scores_test_set, kept.notes)


def _supervised_settings(config: Any) -> Settings:
    if schema_of(config) is not Settings:
        raise InputError("That config trains a policy; use ed_jax.rl.train_and_evaluate.")
    return resolve(config)


def _build_plan(config: Settings, problem: Problem, parts: Parts, mesh: Mesh) -> step.StepPlan:
    """Builds the plan of a step, and checks that it fits the devices."""
    check_divisible(config, mesh.size)
    plan = step.build_plan(config, problem.task, mesh, parts.penalties, parts.optimizer)
    check_sizes(config, plan.task, problem.example, mesh.size)  # It traces the model too.
    if plan.trainable.frozen:
        check_frozen(plan.trainable, plan.task.shapes(problem.example)["params"])
    return plan


def _build_record(
    given: Settings,
    config: Settings,
    problem: Problem,
    plan: step.StepPlan,
    parts: Parts,
    kept: migrate.KeptSettings = migrate.NOTHING_KEPT,
) -> Record:
    batch_shapes = problem.batch_shapes(config.train.batch_size)
    parts_fingerprint = parts.identify(config, plan, batch_shapes)
    start_fingerprint = problem.start.fingerprint() if problem.start else {}
    return Record(
        config,
        devices=plan.mesh.devices.ravel().tolist(),
        fingerprint=problem.dataset.fingerprint | start_fingerprint | parts_fingerprint,
        dataset={**problem.describe(), **kept.dataset_entries},
        find_behaviour=functools.partial(run_behaviour, config, problem, plan, parts),
        as_given={key: value for key, value in flatten(given).items() if key in ARCHITECTURE_KEYS},
        save_files=problem.start.save_description if problem.start else None,
    )
