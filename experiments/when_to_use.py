"""When should I use ED? Tunes it and its rivals on each problem, and then ED on top of the best.

    python -m experiments.when_to_use --only cnn_1000 cnn_4000 cnn_noisy mlp digits
    python -m experiments.when_to_use --only cifar10 cifar10n --cifar10=DIR --worst=labels.npz

--worst holds CIFAR-10N's labels under the key `worst`, in the order of --cifar10's training images.
The same command resumes, and --config.KEY=VALUE changes every run. docs/results.md has the outcome.
"""

import collections
import csv
import pathlib
from typing import Any, NamedTuple, cast

import numpy as np

from ed_jax.core.errors import InputError, check_choice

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
MOST_TRIALS = 20

MethodRow = dict[str, Any]  # One method's entry in the `rows` of `studies.compare`.
Line = dict[str, Any]  # One method's line in a problem's CSV file.


class Scenario(NamedTuple):
    """A problem on which ED meets its rivals, and the effort to spend on it."""

    config: str  # The name of a shipped config.
    overrides: dict[str, Any]
    rivals: tuple[str, ...]
    seeds: int
    trials: int = 10  # The fewest for each method.
    noisy: bool = False  # With noisy labels, a robust loss and early stopping compete too.


_MNIST1D = {"data.test_examples": 20_000}
_CIFAR = {"data.train_examples": 2500, "train.batch_size": 64, "train.steps": 1000}
PROBLEMS = {
    "cnn_1000": Scenario(
        "mnist1d_cnn", _MNIST1D | {"data.train_examples": 1000}, ALL_RIVALS, seeds=20
    ),
    "cnn_4000": Scenario("mnist1d_cnn", _MNIST1D, ALL_RIVALS, seeds=8),
    "cnn_noisy": Scenario(
        "mnist1d_cnn", _MNIST1D | {"data.label_noise": 0.3}, ALL_RIVALS, seeds=12, noisy=True
    ),
    "mlp": Scenario("mnist1d_mlp", _MNIST1D, ALL_RIVALS, seeds=8),
    "digits": Scenario("digits_vit", {}, MORE_RIVALS, seeds=5, trials=8),
    "cifar10": Scenario("cifar10_vit_small", _CIFAR, USUAL_RIVALS, seeds=5, trials=6),
    "cifar10n": Scenario("cifar10_vit_small", _CIFAR, USUAL_RIVALS, seeds=5, trials=6, noisy=True),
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


def tuned(
    name: str,
    folder: pathlib.Path,
    keys: dict[str, Any],
    *,
    trials: int | None = None,
    seeds: int | None = None,
    **options: Any,
) -> dict[str, MethodRow]:
    """Compares methods on a problem, and returns each one's row with its `runs`.

    All methods get more trials for as long as one of them chooses the edge of what it has tried.
    `trials` and `seeds` replace the problem's own, and `options` go to `studies.compare`.
    """
    from ed_jax import studies, training

    scenario = PROBLEMS[name]
    config = training.override(training.load_config(scenario.config), scenario.overrides | keys)
    fewest_trials = scenario.trials if trials is None else trials
    num_seeds = scenario.seeds if seeds is None else seeds

    for num_trials in range(fewest_trials, MOST_TRIALS + 1):
        comparison = studies.compare(config, workdir=folder, trials=num_trials, seeds=2, **options)
        for row in comparison["rows"]:
            if not row["folders"]:
                raise FloatingPointError(f"Every trial of {row['method']} diverged on {name}.")
        if not any(row["at_edge"] for row in comparison["rows"]):
            break
    comparison = studies.compare(
        config, workdir=folder, trials=num_trials, seeds=num_seeds, **options
    )
    return {row["method"]: row | {"runs": _read_runs(folder, row)} for row in comparison["rows"]}


def contest(
    name: str, folder: pathlib.Path, keys: dict[str, Any], **options: Any
) -> tuple[dict[str, MethodRow], str]:
    """Tunes ED and its rivals on a problem, and returns their rows and the best rival's name."""
    scenario = PROBLEMS[name]
    rivals = scenario.rivals
    methods: dict[str, Any] = {"ED, r = 15": PERFORMANCE}
    if scenario.noisy:
        rivals += ("early_stopping",)
        methods[ROBUST_LOSS] = robust_loss
    rows = tuned(name, folder, keys, rivals=rivals, methods=methods, **options)
    return rows, _best_on_validation(rows, (*rivals, ROBUST_LOSS))


def summary(row: MethodRow, baseline: MethodRow, rival: MethodRow) -> Line:
    """Makes a method's line. Accuracies are in percent, and a `_95` column is half an interval."""
    from ed_jax.studies import statistics

    def percent(share: float) -> float:
        return round(100 * share, 2)

    less_baseline = statistics.difference(row["runs"], baseline["runs"], "test_accuracy")
    less_rival = statistics.difference(row["runs"], rival["runs"], "test_accuracy")
    return {
        "method": row["title"],
        "key": row["key"],
        "strength": row["strength"],
        "learning_rate": row["learning_rate"],
        "trials": len(row["trials"]),
        "validation": percent(statistics.validation_score(row["runs"])),
        "test": percent(row["mean"]),
        "less_baseline": percent(less_baseline.mean),
        "less_baseline_95": percent(less_baseline.margin),
        "less_rival": percent(less_rival.mean),
        "less_rival_95": percent(less_rival.margin),
        "calibration_error": percent(row["scores"]["calibration_error"]),
        "log_loss": round(row["scores"]["loss"], 3),
        "step_flops": round(row["step_flops"], 2),
        "rival": rival["title"],
        "edges": " ".join(row["edges"]),
        "seeds": " ".join(f"{100 * accuracy:.2f}" for accuracy in row["values"]),
    }


def _run_problem(name: str, root: pathlib.Path, keys: dict[str, Any], seeds: int) -> list[Line]:
    """Returns a line for each method, and a last one for ED on top of the best cheap rival."""
    rows, best_rival = contest(name, root / name, keys, seeds=seeds)
    cheap_name = _best_on_validation(rows, CHEAP_RIVALS)
    cheap = rows[cheap_name]
    combined_rows = tuned(
        name,
        root / f"{name}_both",
        keys | cheap["overrides"],
        trials=len(cheap["trials"]),
        seeds=seeds,
        rivals=[],
        penalties={ROBUST_LOSS: robust_loss} if cheap_name == ROBUST_LOSS else None,
    )
    ed_on_top = combined_rows["ed"] | {"title": f"ED on top of {cheap['title']}"}

    lines = [summary(row, rows["baseline"], rows[best_rival]) for row in rows.values()]
    lines.append(summary(ed_on_top, rows["baseline"], cheap))
    return lines


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("when_to_use", __doc__)
    parser.add_argument("--only", nargs="*", default=list(PROBLEMS), help=" ".join(PROBLEMS))
    parser.add_argument("--cifar10", help="a folder of train_*.npz and test_*.npz")
    parser.add_argument("--worst", help="an .npz file with CIFAR-10N's labels")
    parser.add_argument("--seeds", type=int, help="default: 5 to 20, by problem")
    parser.add_argument("--workdir", default="runs/when_to_use", help="default: %(default)s")
    flags, overrides = parser.parse_with_overrides(argv)
    for name in flags.only:
        check_choice("--only", name, tuple(PROBLEMS))
    if flags.seeds is not None and flags.seeds < 2:
        raise InputError(f"--seeds={flags.seeds} gives no interval; ask for 2 or more.")
    root = pathlib.Path(flags.workdir)
    data = {name: data_keys(name, flags.cifar10, flags.worst, root) for name in flags.only}
    command.set_up_process(study=True)

    from ed_jax import storage
    from ed_jax.analysis import tables

    for name in flags.only:
        seeds = flags.seeds or PROBLEMS[name].seeds
        lines = _run_problem(name, root, overrides | data[name], seeds)
        storage.write_own(storage.as_path(root), {f"{name}.csv": tables.to_csv(lines)})
    print(tables.markdown(_table(root)))


def _table(root: pathlib.Path) -> list[list[str]]:
    """Builds a table with a row for each method, and a column for each problem that has been run.

    A cell has the log loss in brackets, and a star if the method's choice lay at an edge.
    """
    names = [name for name in PROBLEMS if (root / f"{name}.csv").exists()]
    cells: dict[str, dict[str, str]] = collections.defaultdict(dict)  # By method, then by problem.
    costs: dict[str, str] = {}
    for name in names:
        text = (root / f"{name}.csv").read_text("utf-8")
        baseline, *lines, ed_on_top = csv.DictReader(text.splitlines())
        cells["baseline"][name] = f"{float(baseline['test']):.1f} {_log_loss(baseline)}"
        for line in lines:
            star = "*" if line["edges"] else ""
            cells[line["method"]][name] = (
                f"{_interval(line, 'less_baseline')} {_log_loss(line)}{star}"
            )
            costs.setdefault(line["method"], f"{float(line['step_flops']):.1f}×")
        cells["ED less the best rival"][name] = _against_rival(lines[0])
        cells["ED on top of the best cheap one"][name] = _against_rival(ed_on_top)

    table = [["Method", "FLOPs", *names]]
    # The rivals come first, then the forms of ED, and then the two rows against the best rival.
    for method in sorted(cells, key=lambda title: ("the best" in title, title.startswith("ED"))):
        by_problem = [cells[method].get(name, "") for name in names]
        table.append([method, costs.get(method, ""), *by_problem])
    return table


def _log_loss(line: Line) -> str:
    return f"({float(line['log_loss']):.2f})"


def _interval(line: Line, column: str) -> str:
    mean = float(line[column])
    margin = float(line[f"{column}_95"])
    return f"{mean:+.1f} ± {margin:.1f}"


def _against_rival(line: Line) -> str:
    return f"{_interval(line, 'less_rival')}, {line['rival']}"


def _best_on_validation(rows: dict[str, MethodRow], candidates: tuple[str, ...]) -> str:
    from ed_jax.studies.statistics import merit

    methods = [method for method in rows if method in candidates]
    return max(methods, key=lambda method: merit(rows[method]["runs"]))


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
