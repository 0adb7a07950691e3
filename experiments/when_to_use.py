"""When should I use ED? Tunes it and its rivals on each problem, and then ED on top of the best.

    python -m experiments.when_to_use --only cnn_1000 cnn_4000 cnn_noisy mlp
    python -m experiments.when_to_use --only digits cifar10 cifar10n --cifar10=DIR --worst=FILE.npz

Each problem is searched several times, with other seeds, so that the intervals cover the search.
--worst holds CIFAR-10N's labels under the key `worst`, in the order of --cifar10's training images.
The same command resumes, and --config.KEY=VALUE changes every run. docs/results.md has the outcome.
"""

import collections
import csv
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ed_jax.core.errors import InputError, check_choice, check_integer

from . import command

ROBUST_LOSS = "robust loss"
CHEAP_RIVALS = (
    "weight_decay",
    "mixup",
    "label_smoothing",
    "input_noise",
    "early_stopping",
    ROBUST_LOSS,
)
USUAL_RIVALS = ("mixup", "regmixup", "label_smoothing")
MORE_RIVALS = (*USUAL_RIVALS, "sam", "jacobian", "input_noise")
ALL_RIVALS = ("weight_decay", *MORE_RIVALS)
# The paper's performance preset, on 3 paths for every 16 examples.
PERFORMANCE = {"ed.num_nodes": 15, "ed.degree": 7, "ed.path_fraction": 3 / 16}
ON_TOP = "ED on top"
_SEEDS_PER_SEARCH = 100  # So far apart are the first seeds of two searches.

MethodRow = dict[str, Any]  # One method's entry in the `rows` of `studies.compare`.
Search = dict[str, MethodRow]  # The outcome of one search, by method.
Line = dict[str, Any]  # One method's line in a problem's CSV file.


class Scenario(NamedTuple):
    """A problem on which ED meets its rivals, and the effort to spend on it."""

    config: str  # The name of a shipped config.
    overrides: dict[str, Any]
    rivals: tuple[str, ...]
    searches: int = 4
    trials: int = 8  # Of each method, in each search.
    seeds: int = 3  # With which each search's choices are trained and tested.
    noisy: bool = False  # With noisy labels, a robust loss and early stopping compete too.


_MNIST1D = {"data.test_examples": 20_000}
_CIFAR = {"data.train_examples": 2500, "train.batch_size": 64, "train.steps": 1000}
_ONE_SEARCH: dict[str, Any] = {"searches": 1, "seeds": 5}
PROBLEMS = {
    "cnn_1000": Scenario("mnist1d_cnn", _MNIST1D | {"data.train_examples": 1000}, ALL_RIVALS),
    "cnn_4000": Scenario("mnist1d_cnn", _MNIST1D, ALL_RIVALS),
    "cnn_noisy": Scenario(
        "mnist1d_cnn", _MNIST1D | {"data.label_noise": 0.3}, ALL_RIVALS, noisy=True
    ),
    "mlp": Scenario("mnist1d_mlp", _MNIST1D, ALL_RIVALS),
    "digits": Scenario("digits_vit", {}, MORE_RIVALS, **_ONE_SEARCH),
    "cifar10": Scenario("cifar10_vit_small", _CIFAR, USUAL_RIVALS, **_ONE_SEARCH),
    "cifar10n": Scenario("cifar10_vit_small", _CIFAR, USUAL_RIVALS, noisy=True, **_ONE_SEARCH),
}


def robust_loss(context: Any) -> Any:
    """Generalised cross-entropy with q = 0.7 (Zhang and Sabuncu 2018), as a term of the loss."""
    unsmoothed_targets = context.task.training_targets(context.targets, 0.0)
    log_likelihood = -context.task.loss(context.outputs, unsmoothed_targets)
    return ((1 - np.e ** (0.7 * log_likelihood)) / 0.7).mean()


def data_keys(name: str, cifar10: str, worst: str, root: pathlib.Path) -> dict[str, Any]:
    """Returns the keys that say where a problem's data is, if it comes from outside."""
    if not name.startswith("cifar10"):
        return {}
    if not cifar10 or (name == "cifar10n" and not worst):
        raise InputError(f"{name} needs its data: see --help, or leave it out.")
    if name == "cifar10n":
        return {"data.path": _write_cifar10n(cifar10, worst, root)}
    return {"data.path": cifar10}


def tuned(scenario: Scenario, folder: pathlib.Path, keys: dict[str, Any], **options: Any) -> Search:
    """Compares methods once, and returns each one's row with its `runs`.

    `keys` change the scenario's config, and `options` go to `studies.compare`.
    """
    from ed_jax import studies, training

    config = training.override(training.load_config(scenario.config), scenario.overrides | keys)
    comparison = studies.compare(
        config, workdir=folder, trials=scenario.trials, seeds=scenario.seeds, **options
    )
    for row in comparison["rows"]:
        if not row["folders"]:
            raise FloatingPointError(f"Every trial of {row['method']} diverged in {folder}.")
    return {row["method"]: row | {"runs": _read_runs(folder, row)} for row in comparison["rows"]}


def search(scenario: Scenario, folder: pathlib.Path, keys: dict[str, Any]) -> Search:
    """Tunes ED and its rivals, and then ED on top of the best rival that costs no more FLOPs."""
    rivals = scenario.rivals
    methods: dict[str, Any] = {"ED, r = 15": PERFORMANCE}
    if scenario.noisy:
        rivals += ("early_stopping",)
        methods[ROBUST_LOSS] = robust_loss
    rows = tuned(scenario, folder / "alone", keys, rivals=rivals, methods=methods)

    cheap = _best_on_validation([rows], CHEAP_RIVALS)
    combined_rows = tuned(
        scenario,
        folder / "on_top",
        keys | rows[cheap]["overrides"],
        rivals=[],
        penalties={ROBUST_LOSS: robust_loss} if cheap == ROBUST_LOSS else None,
    )
    return rows | {ON_TOP: combined_rows["ed"] | {"title": ON_TOP}}


def summary(
    rows: Sequence[MethodRow], baselines: Sequence[MethodRow], rivals: Sequence[MethodRow]
) -> Line:
    """Makes a method's line from its row in each search, and those that it is compared with.

    Accuracies are in percent, and a `_95` column is half an interval.
    """
    from ed_jax.studies.statistics import validation_score

    def percent(share: float) -> float:
        return round(100 * share, 2)

    def mean_score(name: str) -> float:
        return statistics.fmean(row["scores"][name] for row in rows)

    less_baseline = gain(rows, baselines)
    less_rival = gain(rows, rivals)
    edges = collections.Counter(key for row in rows for key in row["edges"])
    return {
        "method": rows[0]["title"],
        "key": rows[0]["key"],
        "strength": " ".join(f"{row['strength']:g}" for row in rows),
        "learning_rate": " ".join(f"{row['learning_rate']:g}" for row in rows),
        "trials": len(rows[0]["trials"]),
        "validation": percent(statistics.fmean(validation_score(row["runs"]) for row in rows)),
        "test": percent(mean_score("accuracy")),
        "less_baseline": percent(less_baseline.mean),
        "less_baseline_95": percent(less_baseline.margin),
        "less_rival": percent(less_rival.mean),
        "less_rival_95": percent(less_rival.margin),
        "calibration_error": percent(mean_score("calibration_error")),
        "log_loss": round(mean_score("loss"), 3),
        "scaled_loss": round(mean_score("scaled_loss"), 3),
        "step_flops": round(rows[0]["step_flops"], 2),
        "rival": " / ".join(dict.fromkeys(row["title"] for row in rivals)),
        "edges": " ".join(key for key, count in edges.items() if 2 * count > len(rows)),
        "seeds": " / ".join(
            " ".join(f"{100 * accuracy:.2f}" for accuracy in row["values"]) for row in rows
        ),
    }


def gain(rows: Sequence[MethodRow], others: Sequence[MethodRow]) -> Any:
    """Subtracts the test accuracy of `others` from that of `rows`, search by search.

    The seeds of a search share its choice, so they are not independent. Each search therefore
    counts as one observation, unless there is only one.
    """
    from ed_jax.studies.statistics import Sample, difference

    gaps = [
        difference(row["runs"], other["runs"], "test_accuracy")
        for row, other in zip(rows, others, strict=True)
    ]
    if len(gaps) == 1:
        return gaps[0]
    return Sample(
        values=np.array([gap.mean for gap in gaps]),
        left_out=[np.mean(cast(Any, gap.left_out), axis=0) for gap in gaps],
        resolution=gaps[0].resolution,
    )


def _lines(searches: Sequence[Search]) -> list[Line]:
    """Returns a line for each method, and a last one for ED on top of the best cheap rival."""

    def rows_of(method: str) -> list[MethodRow]:
        return [rows[method] for rows in searches]

    methods = [method for method in searches[0] if method != ON_TOP]
    best_rival = _best_on_validation(searches, (*ALL_RIVALS, *CHEAP_RIVALS))
    cheap_rivals = [rows[_best_on_validation([rows], CHEAP_RIVALS)] for rows in searches]
    lines = [
        summary(rows_of(method), rows_of("baseline"), rows_of(best_rival)) for method in methods
    ]
    return [*lines, summary(rows_of(ON_TOP), rows_of("baseline"), cheap_rivals)]


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("when_to_use", __doc__)
    parser.add_argument("--only", nargs="*", default=list(PROBLEMS), help=" ".join(PROBLEMS))
    parser.add_argument("--cifar10", help="a folder of train_*.npz and test_*.npz")
    parser.add_argument("--worst", help="an .npz file with CIFAR-10N's labels")
    parser.add_argument("--searches", type=int, help="default: 4, or 1 for the ViTs")
    parser.add_argument("--seeds", type=int, help="in each search; default: 3, or 5 for the ViTs")
    parser.add_argument("--workdir", default="runs/when_to_use", help="default: %(default)s")
    flags, overrides = parser.parse_with_overrides(argv)
    for name in flags.only:
        check_choice("--only", name, tuple(PROBLEMS))
    if flags.seeds is not None and flags.seeds < 2:
        raise InputError(f"--seeds={flags.seeds} gives no interval; ask for 2 or more.")
    if flags.searches is not None:
        check_integer("--searches", flags.searches, 1)
    if "seed" in overrides:
        raise InputError("Each search sets its own seed; use --searches or --seeds for more runs.")
    root = pathlib.Path(flags.workdir)
    data = {name: data_keys(name, flags.cifar10, flags.worst, root) for name in flags.only}
    command.set_up_process(study=True)

    from ed_jax import storage
    from ed_jax.analysis import tables

    for name in flags.only:
        scenario = PROBLEMS[name]._replace(seeds=flags.seeds or PROBLEMS[name].seeds)
        searches = []
        for index in range(flags.searches or scenario.searches):
            keys = overrides | data[name] | {"seed": _SEEDS_PER_SEARCH * index}
            searches.append(search(scenario, root / name / f"search_{index}", keys))
            files = {f"{name}.csv": tables.to_csv(_lines(searches))}
            storage.write_own(storage.as_path(root), files)

    lines = {name: _read_lines(root / f"{name}.csv") for name in PROBLEMS}
    several = {name: lines[name] for name in PROBLEMS if PROBLEMS[name].searches > 1}
    single = {name: lines[name] for name in PROBLEMS if name not in several}
    for group in (several, single):
        print(tables.markdown(_table(group)), end="\n\n")


def _read_lines(path: pathlib.Path) -> list[Line]:
    """Reads a problem's CSV file, or gives no lines if the problem has not been run."""
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def _table(lines_by_problem: dict[str, list[Line]]) -> list[list[str]]:
    """Builds a table with a row for each method, and a column for each problem that has been run.

    A cell has the log loss after temperature scaling in brackets. It has a star if most searches
    chose the edge of what they had tried.
    """
    names = [name for name, lines in lines_by_problem.items() if lines]
    cells: dict[str, dict[str, str]] = collections.defaultdict(dict)  # By method, then by problem.
    costs: dict[str, str] = {}
    for name in names:
        baseline, *lines, ed_on_top = lines_by_problem[name]
        cells["baseline"][name] = f"{float(baseline['test']):.1f}{_scaled_loss(baseline)}"
        for line in lines:
            star = "*" if line["edges"] else ""
            gain_text = _interval(line, "less_baseline")
            cells[line["method"]][name] = f"{gain_text}{_scaled_loss(line)}{star}"
            costs.setdefault(line["method"], f"{float(line['step_flops']):.1f}×")
        cells["ED minus the best rival"][name] = _against_rival(lines[0])
        cells["ED added to the best cheap rival"][name] = _against_rival(ed_on_top)

    table = [["Method", "FLOPs", *names]]
    # The rivals come first, then the forms of ED, and then the two rows against the best rival.
    for method in sorted(cells, key=lambda title: ("the best" in title, title.startswith("ED"))):
        by_problem = [cells[method].get(name, "") for name in names]
        table.append([method, costs.get(method, ""), *by_problem])
    return table


def _scaled_loss(line: Line) -> str:
    return f" ({float(line['scaled_loss']):.2f})" if line.get("scaled_loss") else ""


def _interval(line: Line, column: str) -> str:
    mean = float(line[column])
    margin = float(line[f"{column}_95"])
    return f"{mean:+.1f} ± {margin:.1f}"


def _against_rival(line: Line) -> str:
    return f"{_interval(line, 'less_rival')}, {line['rival']}"


def _best_on_validation(searches: Sequence[Search], candidates: Sequence[str]) -> str:
    """Names the candidate whose runs, in all these searches, have the best validation score."""
    from ed_jax.studies.statistics import merit

    methods = [method for method in searches[0] if method in candidates]
    return max(
        methods, key=lambda name: merit([run for rows in searches for run in rows[name]["runs"]])
    )


def _read_runs(folder: pathlib.Path, row: MethodRow) -> list[Any]:
    """Reads the stored results of a method's reported runs, one for each seed."""
    from ed_jax import storage
    from ed_jax.studies.statistics import Result

    def read(run: str, file: str) -> Any:
        path = storage.as_path(folder / run / file)
        return storage.read_json(path) if path.exists() else None  # The run may have diverged.

    return [
        Result({}, seed, run, read(run, "results.json"), jackknife=read(run, "jackknife.json"))
        for seed, run in enumerate(row["folders"])
    ]


def _write_cifar10n(cifar10: str, worst: str, folder: pathlib.Path) -> str:
    """Writes CIFAR-10 with CIFAR-10N's training labels, and returns the file's path.

    Validation is held out from training, so its labels are noisy too. The test's stay clean.
    """
    from ed_jax import storage
    from ed_jax.data.readers.arrays import open_archive, open_npz

    arrays: dict[str, Any] = {}
    for split in ("train", "test"):
        shards = list(storage.as_path(cifar10).glob(f"{split}_*.npz"))
        if not shards:
            raise InputError(f"--cifar10={cifar10} has no {split}_*.npz; name their folder.")
        catalog = open_npz(shards, cifar10)
        source = cast(Any, catalog.open(catalog.splits[0]))  # An `.npz` source holds its arrays.
        arrays[f"x_{split}"] = source.inputs
        arrays[f"y_{split}"] = source.labels
    with open_archive(storage.as_path(worst)) as labels:
        arrays["y_train"] = labels["worst"]
    # It is written anew, as those files may have changed.
    path = storage.as_path(folder / "cifar10n.npz")
    with storage.replacing_own(path) as file:
        np.savez(file, **arrays)
    return str(path)


if __name__ == "__main__":
    command.run(main)
