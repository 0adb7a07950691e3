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

from . import command

_MNIST1D = {"data.train_examples": 1000, "data.test_examples": 5000, "train.steps": 1000}
_DIGITS = {"data.name": "digits", "data.label_noise": 0.2, "model.width": 64, "train.steps": 500}
# For each problem, a shipped config and its overrides.
PROBLEMS: dict[str, tuple[str, dict[str, Any]]] = {
    "cnn": ("mnist1d_cnn", _MNIST1D | {"optimizer.weight_decay": 0.0}),
    "mlp": ("mnist1d_mlp", _MNIST1D | {"model.width": 64}),
    "digits": ("tabular", _DIGITS),
}
# Each starts from the rate of `tabular`, as a user's own model does. For the CNN that is too low.
_SHARED = {"optimizer.learning_rate": 3e-3, "ed.weight": 0.0, "measure.num_paths": 0}
_IDLE_BUDGETS = (9, 12, 15, 18, 24, 36)  # Numbers of runs, which three methods share.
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
    """Returns the config of a problem's baseline."""
    from ed_jax import training

    base, keys = PROBLEMS[name]
    return training.override(training.load_config(base), keys | _SHARED | {"seed": seed})


def grid_scores(name: str, folder: pathlib.Path) -> dict[str, float]:
    """Returns each method's test accuracy, at the best of 35 settings with two seeds each."""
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
    """Returns each method's test accuracy after one default search."""
    from ed_jax import studies

    config = problem_config(name, seed)
    comparison = studies.compare(config, workdir=folder, seeds=3, progress=False)
    return {row["method"]: row["mean"] for row in comparison["rows"]}


def _does_nothing(context: Any) -> Any:
    return 0 * context.outputs.sum()


def idle_verdict(folder: pathlib.Path, number: int) -> str:
    """Runs one of a series of comparisons, and returns its verdict on a penalty of 0."""
    from ed_jax import studies, training

    # Every second one starts at a rate so low that any method wins by finding a better one.
    rate = 3e-4 if number % 2 == 0 else 3e-3
    short_run = {"train.steps": 100, "optimizer.learning_rate": rate}
    comparison = studies.compare(
        training.override(problem_config("digits", seed=100 * number), short_run),
        workdir=folder / str(number),
        methods={"nothing": _does_nothing},
        rivals=[],
        runs=_IDLE_BUDGETS[(number // 2) % len(_IDLE_BUDGETS)],
        progress=False,
    )
    return comparison["rows"][-1]["verdict"]


def regret_rows(name: str, folder: pathlib.Path, num_searches: int) -> list[list[str]]:
    """Runs a problem's grid and its searches, and returns a row of the table for each method."""
    grid = grid_scores(name, folder / "grid")
    seeds = [100 * (1 + i) for i in range(num_searches)]
    searches = [search_scores(name, folder / f"search_{seed}", seed) for seed in seeds]
    rows = []
    for method, grid_score in grid.items():
        scores = [search[method] for search in searches]
        regret = grid_score - statistics.fmean(scores)
        least_lead = min(search[method] - search["baseline"] for search in searches)
        row = [
            name,
            method,
            f"{100 * grid_score:.1f}",
            f"{100 * regret:+.1f}",
            ", ".join(f"{100 * score:.1f}" for score in scores),
            f"{100 * least_lead:+.1f}",
        ]
        rows.append(row)
    return rows


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("search_regret", __doc__)
    parser.add_argument("--only", nargs="*", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--searches", type=int, default=4, help="default: %(default)s")
    parser.add_argument(
        "--idle",
        type=int,
        default=0,
        help="the comparisons of a method that does nothing (default: 0)",
    )
    parser.add_argument("--workdir", default="runs/search_regret", help="default: %(default)s")
    flags = parser.parse_args(argv)

    from ed_jax.core.errors import check_integer

    check_integer("--searches", flags.searches, 1)
    command.set_up_process(study=True)

    from ed_jax.analysis import tables

    workdir = pathlib.Path(flags.workdir)
    table = [["Problem", "Method", "Grid (%)", "Regret", "Each search (%)", "Least over baseline"]]
    for name in flags.only:
        table += regret_rows(name, workdir / name, flags.searches)
    if flags.only:
        print(tables.markdown(table))
    if flags.idle:
        verdicts = [idle_verdict(workdir / "idle", number) for number in range(flags.idle)]
        count = sum(verdict != "unclear" for verdict in verdicts)
        print(f"A method that does nothing got a verdict in {count} of {flags.idle} comparisons.")


if __name__ == "__main__":
    command.run(main)
