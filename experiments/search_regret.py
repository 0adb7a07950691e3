"""How far the search in `compare` falls short of a dense grid, on three cheap problems.

    python -m experiments.search_regret [--only cnn mlp digits] [--searches=4]
    python -m experiments.search_regret --only --idle=120

Both choose on validation data. A method's regret is the test accuracy of the grid's choice less
that of the search's, each over fresh seeds. --idle counts the verdicts on a method that does
nothing, over budgets from the smallest up. The same command resumes. docs/compare.md has the
outcome.
"""

import pathlib
import statistics
from typing import Any

from ed_jax.core.errors import check_integer

from . import command

_MNIST1D = {"data.train_examples": 1000, "data.test_examples": 5000, "train.steps": 1000}
_DIGITS = {"data.name": "digits", "data.label_noise": 0.2, "model.width": 64, "train.steps": 500}
# Each starts from the rate of `tabular`, as a user's own model does. For the CNN that is too low.
PROBLEMS: dict[str, tuple[str, dict[str, Any]]] = {
    "cnn": ("mnist1d_cnn", _MNIST1D | {"optimizer.weight_decay": 0.0}),
    "mlp": ("mnist1d_mlp", _MNIST1D | {"model.width": 64}),
    "digits": ("tabular", _DIGITS),
}
_ALL = {"optimizer.learning_rate": 3e-3, "ed.weight": 0.0, "measure.num_paths": 0}
_BUDGETS = (9, 12, 15, 18, 24, 36)  # Of runs, for three methods.
RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
STRENGTHS = {
    "ed": (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0),
    "weight_decay": (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0),
    "mixup": (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0),
    "label_smoothing": (0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9),
    "regmixup": (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0),
    "input_noise": (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6),
}


def problem_config(name: str, seed: int = 0) -> Any:
    """The baseline of a problem."""
    from ed_jax import training

    base, keys = PROBLEMS[name]
    return training.override(training.load_config(base), keys | _ALL | {"seed": seed})


def grid_scores(name: str, folder: pathlib.Path) -> dict[str, float]:
    """Each method's test accuracy, at the best of 35 settings with two seeds each."""
    from ed_jax import studies
    from ed_jax.studies.methods import METHODS, RATE

    variants = [studies.Variant("baseline", choose={RATE: RATES})]
    for method, strengths in STRENGTHS.items():
        choose = {METHODS[method].key: strengths, RATE: RATES}
        variants.append(studies.Variant(method, METHODS[method].fixed, choose))
    study = studies.study_config(
        problem_config(name), variants=variants, tuning_seeds=(0, 1), seeds=range(2, 8)
    )
    runs = studies.run_study(study, folder, progress=False)["runs"]
    reported = [run for run in runs if run["reported"]]
    return {
        variant.name: statistics.fmean(
            run["test_accuracy"] for run in reported if run["variant"] == variant.name
        )
        for variant in variants
    }


def search_scores(name: str, folder: pathlib.Path, seed: int) -> dict[str, float]:
    """Each method's test accuracy after one default search."""
    from ed_jax import studies

    config = problem_config(name, seed)
    comparison = studies.compare(config, workdir=folder, seeds=3, progress=False)
    return {row["method"]: row["mean"] for row in comparison["rows"]}


def _does_nothing(context: Any) -> Any:
    return 0 * context.outputs.sum()


def idle_verdict(folder: pathlib.Path, number: int) -> str:
    """The verdict on a penalty of 0. Half start at a rate so low that finding a better one wins."""
    from ed_jax import studies, training

    short = {"train.steps": 100, "optimizer.learning_rate": (3e-4, 3e-3)[number % 2]}
    comparison = studies.compare(
        training.override(problem_config("digits", seed=100 * number), short),
        workdir=folder / str(number),
        methods={"nothing": _does_nothing},
        rivals=[],
        runs=_BUDGETS[number // 2 % len(_BUDGETS)],
        progress=False,
    )
    return comparison["rows"][-1]["verdict"]


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("search_regret", __doc__)
    parser.add_argument("--only", nargs="*", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--searches", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--idle", type=int, default=0, help="comparisons; default: none")
    parser.add_argument("--workdir", default="runs/search_regret", help="default: %(default)s")
    flags = parser.parse_args(argv)
    check_integer("--searches", flags.searches, 1)
    command.set_up_process(study=True)

    from ed_jax.analysis import tables

    table = [["Problem", "Method", "Grid (%)", "Regret", "Each search (%)", "Least over baseline"]]
    for name in flags.only:
        folder = pathlib.Path(flags.workdir) / name
        grid = grid_scores(name, folder / "grid")
        seeds = [100 * (1 + i) for i in range(flags.searches)]
        searches = [search_scores(name, folder / f"search_{seed}", seed) for seed in seeds]
        for method, best in grid.items():
            scores = [search[method] for search in searches]
            lead = min(search[method] - search["baseline"] for search in searches)
            regret = best - statistics.fmean(scores)
            each = ", ".join(f"{100 * score:.1f}" for score in scores)
            cells = [f"{100 * best:.1f}", f"{100 * regret:+.1f}", each, f"{100 * lead:+.1f}"]
            table.append([name, method, *cells])
    if flags.only:
        print(tables.markdown(table))
    if flags.idle:
        verdicts = [
            idle_verdict(pathlib.Path(flags.workdir) / "idle", i) for i in range(flags.idle)
        ]
        count = sum(verdict != "unclear" for verdict in verdicts)
        print(f"A method that does nothing got a verdict in {count} of {flags.idle} comparisons.")


if __name__ == "__main__":
    command.run(main)
