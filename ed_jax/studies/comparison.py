"""Does ED help on this problem? Tunes it and its rivals, and repeats them over fresh seeds."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ed_jax import plots, storage
from ed_jax.config import Config, load_config, override
from ed_jax.config.keys import Settings
from ed_jax.config.load import resolve, schema_of
from ed_jax.core.errors import InputError, check_integer
from ed_jax.data.datasets import Dataset
from ed_jax.data.targets import known_labels
from ed_jax.runs.loop import silent
from ed_jax.runs.migrate import keep_earlier_report
from ed_jax.studies import comparison_report
from ed_jax.studies.budget import LEAST_ROUNDS, ROUNDS_FOR_FOLDS, Budget, check_budget
from ed_jax.studies.contest import Contest
from ed_jax.studies.findings import findings
from ed_jax.studies.methods import choose_methods, own_methods
from ed_jax.studies.runner import Job, Runner
from ed_jax.training.own import Parts
from ed_jax.training.train import SupervisedRun

# A comparison needs each run's last scores only.
_LEAN = {"eval.every": 0, "eval.interpolation_steps": 0, "eval.train_examples": 1000}
_LEAN |= {"measure.num_paths": 0, "log.tensorboard": False, "checkpoint.keep": 1}
_MAX_FOLDED = 5000  # Examples.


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
      form: of ED: `full`, as the config has it, or `half_batch`, which has a plain step's FLOPs.
      score: what decides. By default the task's, or `balanced_accuracy` for very unequal classes.
      folds: of cross-validation, or 1 for one split. By default small data without a test set has
        as many as `data.test_fraction` implies.
      trials: the settings of strength and learning rate that each method tries.
      seeds: how often each choice is repeated. By default, while that narrows the interval much.
      runs: a budget, which lowers the folds, `trials`, `seeds` and the default rivals to fit.
      minutes: another, for the time that the runs take.
      progress: whether to print the plan, the progress, and the report.
      command: the line that trains with `config`, to which the report adds the chosen keys.

    Returns:
      The content of `comparison.json`: `verdict`, `sentence`, `form`, `ed_weight`, `difference`,
        `best_rival`, `limited_by`, `folds`, `extra_tests`, `train` and `rows`.
        A row has `method`, `strength`,
        `learning_rate`, `overrides`, `choices`, `mean`, `interval`, `difference`, `verdict`,
        `reason`, `values`, `scores`, `trials`, `extra_tests`, `step_flops` and `step_time`.
        Shares are fractions.
    """
    if config is None and type(model) is Config:
        model, config = None, model
    if config is None:  # A user's own model gets the inputs as they are.
        config = override(load_config("tabular"), {"data.standardize": model is None})
    config = load_config(config) if isinstance(config, str) else config
    if "variants" in config or schema_of(config) is not Settings:
        raise InputError("compare takes the config of one supervised run; for others, use sweep.")
    check_budget(trials, seeds, runs, minutes)
    runner = Runner(Parts(model, data, optimizer, penalties, task, groups))
    settings = override(resolve(config), {**_LEAN, "measure.predictors": "off", "ed.weight": 0})
    base = runner.prepare(Job(settings))
    if "validation" not in base.problem.dataset.splits:
        raise InputError("compare chooses on validation data; set data.validation_fraction.")
    folder = storage.as_path(workdir or f"runs/compare-{settings.name}-{base.record.hash}")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--workdir {folder} is a file; name a folder.")

    chosen, form, notes = choose_methods(
        base, [rivals] if isinstance(rivals, str) else rivals, form
    )
    own = own_methods(methods or {}, base)
    room = max((runs or 10**9) // (LEAST_ROUNDS * (folds or 1)) - len(own), 2)
    if rivals is None and (dropped := list(chosen)[room:]):
        notes.append(f"The budget of runs leaves out {', '.join(dropped)}.")
        chosen = {name: method for name, method in chosen.items() if name not in dropped}
    chosen |= own
    if not (score := score or settings.eval.score) and _is_lopsided(base.problem.dataset):
        score = "balanced_accuracy"
        notes.append("The classes are very unequal, so the score is the mean of their accuracies.")
    # Folds differ in size, and with the same steps they share a compiled program.
    settings = override(settings, {"eval.score": score, "train.steps": base.config.train.steps})
    affordable = not runs or runs >= ROUNDS_FOR_FOLDS * len(chosen) * _usual_folds(base)
    splits = _splits(settings, base, runner, folds if folds is not None or affordable else 1)

    costs = {name: method.cost for name, method in chosen.items()}
    budget = Budget(costs, trials, seeds, runs, minutes, len(splits))
    say: Any = functools.partial(print, flush=True) if progress else silent
    contest = Contest(splits, chosen, runner, folder, budget, say, notes)
    keep_earlier_report(folder, "comparison")
    contest.run(may_unfold=folds is None)
    found = findings(contest, form)
    found["train"] = comparison_report.training_line(found, command)
    found = json.loads(storage.to_json(found))
    text, figure = comparison_report.markdown(found), plots.to_png(comparison_report.figure(found))
    files = {"comparison.png": figure, "comparison.md": text, "comparison.json": found}
    storage.write_own(folder, files)
    say(f"\n{text}\nWritten to {folder / 'comparison'}.md, .json and .png")
    return found


def _is_lopsided(dataset: Dataset) -> bool:
    """Whether the commonest class has four times the others' mean count, and accuracy decides."""
    labels = known_labels(dataset.splits["train"])
    if dataset.main_score != "accuracy" or "confidence" not in dataset.scores or labels is None:
        return False
    *others, most = np.sort(np.unique(labels, return_counts=True)[1])
    return bool(others) and most >= 4 * np.mean(others)


def _usual_folds(base: SupervisedRun) -> int:
    return int(np.clip(round(1 / (base.config.data.test_fraction or 0.1)), 3, 10))


def _splits(config: Settings, base: SupervisedRun, runner: Runner, folds: int | None) -> list[Any]:
    """The baseline's settings on each fold, or on the one split."""
    dataset, asked = base.problem.dataset, folds is not None or config.data.folds
    if folds is None:
        small = dataset.foldable and sum(map(len, dataset.splits.values())) <= _MAX_FOLDED
        folds = config.data.folds or (_usual_folds(base) if small else 1)
    check_integer("folds", folds, 1)
    if folds == 1:
        return [config]
    splits = [override(config, {"data.folds": folds, "data.fold": i}) for i in range(folds)]
    try:
        for split in splits:
            runner.prepare(Job(split))
    except InputError:  # Too few groups, or periods.
        if asked:
            raise
        return [config]
    return splits
