"""Does ED help on this problem? Tunes it and its rivals, and repeats them over fresh seeds."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import plots, storage
from ed_jax.config import Config, load_config, override
from ed_jax.config.keys import Settings
from ed_jax.config.load import resolve, schema_of
from ed_jax.core.errors import InputError, check_integer
from ed_jax.data.datasets import Dataset
from ed_jax.data.targets import known_labels
from ed_jax.runs.loop import Say, silent
from ed_jax.runs.migrate import keep_earlier_report
from ed_jax.studies import comparison_plot, comparison_report
from ed_jax.studies.budget import LEAST_ROUNDS, ROUNDS_FOR_FOLDS, Budget, check_budget
from ed_jax.studies.comparison_content import Comparison
from ed_jax.studies.contest import Contest
from ed_jax.studies.findings import findings
from ed_jax.studies.methods import Method, choose_methods, user_methods
from ed_jax.studies.runner import Job, Runner
from ed_jax.training.own import Parts
from ed_jax.training.run import SupervisedRun

# A comparison needs each run's last scores only.
_LEAN_KEYS = {
    "eval.every": 0,
    "eval.interpolation_steps": 0,
    "eval.train_examples": 1000,
    "measure.num_paths": 0,
    "log.tensorboard": False,
    "checkpoint.keep": 1,
    "measure.predictors": "off",
}
_MAX_EXAMPLES_FOR_FOLDS = 5000


def compare(
    model: Any = None,
    data: Any = None,
    workdir: storage.PathLike | None = None,
    *,
    config: Config | str | None = None,
    task: Any = None,
    optimizer: Any = None,
    penalties: Any = None,
    groups: Any = None,
    methods: Mapping[str, Any] | None = None,
    rivals: Sequence[str] | None = None,
    form: str = "full",
    score: str = "",
    folds: int | None = None,
    trials: int = 6,
    seeds: int | None = None,
    runs: int | None = None,
    minutes: float | None = None,
    progress: bool = True,
    command: str = "",
) -> dict[str, Any]:
    """Finds out whether ED helps on a problem, or resumes doing so. See docs/compare.md.

    `model`, `data`, `groups`, `task`, `optimizer` and `penalties` are as for
    `training.train_and_evaluate`, and hold for every method.

    Args:
      workdir: the comparison's folder; by default one under `runs/`.
      config: the recipe, or its name; by default `tabular`: 1,000 steps of AdamW.
      methods: your own, as `{name: penalty(context)}`, each with its weight tuned like λ. A dict
        of config keys in place of a function is ED with those keys.
      rivals: by default `weight_decay`, `mixup`, `label_smoothing`, `regmixup` and `input_noise`.
        Also `cutmix`, `sam`, `asam`, `jacobian`, `early_stopping` and `full_ed`.
      form: ED's form. `full` is as the config has it, and `half_batch` has a plain step's FLOPs.
      score: what decides. By default the task's, or `balanced_accuracy` for very unequal classes.
      folds: the number of folds of cross-validation, or 1 for one split. By default small data
        without a test set has as many as `data.test_fraction` implies.
      trials: how many settings of strength and learning rate each method tries.
      seeds: how often each choice is repeated. By default, while that narrows the interval much.
      runs: a budget of runs. The folds, `trials`, `seeds` and default rivals are lowered to fit.
      minutes: a budget for the time that the runs take.
      progress: whether to print the plan, the progress, and the report.
      command: the line that trains with `config`, to which the report adds the chosen keys.

    Returns:
      The content of `comparison.json`: `verdict`, `sentence`, `form`, `ed_weight`, `difference`,
        `best_rival`, `limited_by`, `folds`, `extra_tests`, `train` and `rows`. A row has `method`,
        `strength`, `learning_rate`, `overrides`, `choices`, `mean`, `interval`, `difference`,
        `verdict`, `reason`, `values`, `scores`, `trials`, `extra_tests`, `step_flops` and
        `step_time`. Shares are fractions.
    """
    if config is None and type(model) is Config:  # The call was `compare(config)`.
        config = model
        model = None
    config = _load_recipe(config, has_model=model is not None)
    check_budget(trials, seeds, runs, minutes)
    runner = Runner(Parts(model, data, optimizer, penalties, task, groups))
    settings = override(resolve(config), {**_LEAN_KEYS, "ed.weight": 0})
    base = runner.prepare(Job(settings))
    if "validation" not in base.problem.dataset.splits:
        raise InputError("compare chooses on validation data; set data.validation_fraction.")
    folder = storage.as_path(workdir or f"runs/compare-{settings.name}-{base.record.hash}")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--workdir {folder} is a file; name a folder.")

    if isinstance(rivals, str):
        rivals = [rivals]
    built_in, form, notes = choose_methods(base, rivals, form)
    from_user = user_methods(methods or {}, base)
    if rivals is None and runs:
        room = runs // (LEAST_ROUNDS * (folds or 1)) - len(from_user)
        built_in = _drop_rivals(built_in, room, notes)
    contestants = built_in | from_user

    score = score or settings.eval.score
    if not score and _accuracy_would_mislead(base.problem.dataset):
        score = "balanced_accuracy"
        notes.append("The classes are very unequal, so the score is the mean of their accuracies.")
    # Folds differ in size, and with the same steps they share a compiled program.
    settings = override(settings, {"eval.score": score, "train.steps": base.config.train.steps})
    affords_folds = not runs or runs >= ROUNDS_FOR_FOLDS * len(contestants) * _usual_folds(base)
    wanted_folds = 1 if folds is None and not affords_folds else folds
    splits = _splits(settings, base, runner, wanted_folds)

    costs = {name: method.cost for name, method in contestants.items()}
    budget = Budget(costs, trials, seeds, runs, minutes, len(splits))
    say: Say = functools.partial(print, flush=True) if progress else silent
    contest = Contest(splits, contestants, runner, folder, budget, say, notes)
    keep_earlier_report(folder, "comparison")
    contest.run(may_drop_folds=folds is None)
    # The report and the caller get what the file holds, in which an undefined number is None.
    comparison = json.loads(storage.to_json(findings(contest, form, command)))
    _write_report(comparison, folder, say)
    return comparison


def _load_recipe(config: Config | str | None, has_model: bool) -> Config:
    if config is None:  # A user's own model gets the inputs as they are.
        config = override(load_config("tabular"), {"data.standardize": not has_model})
    recipe = load_config(config) if isinstance(config, str) else config
    if "variants" in recipe or schema_of(recipe) is not Settings:
        raise InputError("compare takes the config of one supervised run; for others, use sweep.")
    return recipe


def _drop_rivals(methods: dict[str, Method], room: int, notes: list[str]) -> dict[str, Method]:
    """Keeps the first `room` methods, and adds a note that names the others."""
    dropped = list(methods)[max(room, 2) :]  # The baseline and ED come first, and always stay.
    if dropped:
        notes.append(f"The budget of runs leaves out {', '.join(dropped)}.")
    return {name: method for name, method in methods.items() if name not in dropped}


def _accuracy_would_mislead(dataset: Dataset) -> bool:
    """Says whether accuracy decides, though one class has four times the others' mean count."""
    labels = known_labels(dataset.splits["train"])
    if dataset.main_score != "accuracy" or "confidence" not in dataset.scores or labels is None:
        return False
    _, class_counts = np.unique(labels, return_counts=True)
    *others, commonest = np.sort(class_counts)
    return bool(others) and commonest >= 4 * np.mean(others)


def _usual_folds(base: SupervisedRun) -> int:
    """Counts the folds that each test on `data.test_fraction` of the data, from 3 to 10."""
    return int(np.clip(round(1 / (base.config.data.test_fraction or 0.1)), 3, 10))


def _default_folds(base: SupervisedRun) -> int:
    dataset = base.problem.dataset
    if dataset.foldable and sum(map(len, dataset.splits.values())) <= _MAX_EXAMPLES_FOR_FOLDS:
        return _usual_folds(base)
    return 1


def _splits(
    config: Settings, base: SupervisedRun, runner: Runner, folds: int | None
) -> list[Settings]:
    """Returns the baseline's settings on each fold, or on the one split."""
    user_chose_folds = folds is not None or config.data.folds
    if folds is None:
        folds = config.data.folds or _default_folds(base)
    check_integer("folds", folds, 1)
    if folds == 1:
        return [config]
    splits = [override(config, {"data.folds": folds, "data.fold": fold}) for fold in range(folds)]
    try:
        for split in splits:
            runner.prepare(Job(split))
    except InputError:  # The data has too few groups, or periods.
        if user_chose_folds:
            raise
        return [config]
    return splits


def _write_report(comparison: Comparison, folder: epath.Path, say: Say) -> None:
    text = comparison_report.markdown(comparison)
    picture = plots.to_png(comparison_plot.figure(comparison))
    files = {"comparison.png": picture, "comparison.md": text, "comparison.json": comparison}
    storage.write_own(folder, files)
    say(f"\n{text}\nWritten to {folder / 'comparison'}.md, .json and .png")
