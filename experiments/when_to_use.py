"""When should I use ED? Tunes it and its rivals on each problem, and then ED on top of the best.

    python -m experiments.when_to_use --only cnn_1000 cnn_4000 cnn_noisy mlp digits
    python -m experiments.when_to_use --only cifar10 cifar10n --cifar10=DIR --worst=labels.npz

--worst holds CIFAR-10N's labels under the key `worst`, in the order of --cifar10's training images.
The same command resumes, and --config.KEY=VALUE changes every run. docs/results.md has the outcome.
"""

import collections
import csv
import pathlib
from typing import Any, NamedTuple

import numpy as np

from ed_jax.core.errors import InputError, check_choice

from . import command

CHEAP = ("weight_decay", "mixup", "label_smoothing", "input_noise", "early_stopping")
USUAL = ("mixup", "regmixup", "label_smoothing")
MORE = (*USUAL, "sam", "jacobian", "input_noise")
# The paper's performance preset, on 3 paths for every 16 examples.
PERFORMANCE = {"ed.num_nodes": 15, "ed.degree": 7, "ed.path_fraction": 3 / 16}
MOST_TRIALS = 20


class Problem(NamedTuple):
    """A config and its keys. With `noisy` labels, a robust loss and early stopping compete too."""

    config: str
    keys: dict[str, Any]
    rivals: tuple[str, ...]
    seeds: int
    trials: int = 10
    noisy: bool = False


_1D, _ALL = {"data.test_examples": 20_000}, ("weight_decay", *MORE)
_CIFAR = {"data.train_examples": 2500, "train.batch_size": 64, "train.steps": 1000}
PROBLEMS = {
    "cnn_1000": Problem("mnist1d_cnn", _1D | {"data.train_examples": 1000}, _ALL, 20),
    "cnn_4000": Problem("mnist1d_cnn", _1D, _ALL, 8),
    "cnn_noisy": Problem("mnist1d_cnn", _1D | {"data.label_noise": 0.3}, _ALL, 12, noisy=True),
    "mlp": Problem("mnist1d_mlp", _1D, _ALL, 8),
    "digits": Problem("digits_vit", {}, MORE, 5, trials=8),
    "cifar10": Problem("cifar10_vit_small", _CIFAR, USUAL, 5, trials=6),
    "cifar10n": Problem("cifar10_vit_small", _CIFAR, USUAL, 5, trials=6, noisy=True),
}


def robust_loss(context: Any) -> Any:
    """Generalised cross-entropy with q = 0.7 (Zhang and Sabuncu 2018), as a term of the loss."""
    log_likelihood = -context.task.loss(
        context.outputs, context.task.training_targets(context.targets, 0.0)
    )
    return ((1 - np.e ** (0.7 * log_likelihood)) / 0.7).mean()


def data_keys(name: str, cifar10: str, worst: str, root: pathlib.Path) -> dict[str, Any]:
    """The keys that say where a problem's data is, if it comes from outside."""
    if not name.startswith("cifar10"):
        return {}
    if not cifar10 or (name == "cifar10n" and not worst):
        raise InputError(f"{name} needs its data: see --help, or leave it out.")
    return {"data.path": _relabelled(cifar10, worst, root) if name == "cifar10n" else cifar10}


def tuned(name: str, folder: pathlib.Path, keys: dict[str, Any], **options: Any) -> dict[str, Any]:
    """The rows of a comparison by method. All get more trials while one's choice is at an edge."""
    from ed_jax import studies, training

    problem = PROBLEMS[name]
    config = training.override(training.load_config(problem.config), problem.keys | keys)
    least, seeds = options.pop("trials", problem.trials), options.pop("seeds", problem.seeds)
    for trials in range(least, MOST_TRIALS + 1):
        found = studies.compare(config, workdir=folder, trials=trials, seeds=2, **options)
        if lost := [row["method"] for row in found["rows"] if not row["folders"]]:
            raise FloatingPointError(f"Every trial of {lost[0]} diverged on {name}.")
        if not any(row["at_edge"] for row in found["rows"]):
            break
    found = studies.compare(config, workdir=folder, trials=trials, seeds=seeds, **options)
    return {row["method"]: row | {"runs": _runs(folder, row)} for row in found["rows"]}


def contest(
    name: str, folder: pathlib.Path, keys: dict[str, Any], **options: Any
) -> tuple[dict[str, Any], str]:
    """ED and its rivals on a problem, and the rival with the best validation score."""
    problem, own = PROBLEMS[name], dict[str, Any]({"ED, r = 15": PERFORMANCE})
    own |= {"robust loss": robust_loss} if problem.noisy else {}
    rivals = problem.rivals + ("early_stopping",) * problem.noisy
    rows = tuned(name, folder, keys, rivals=rivals, methods=own, **options)
    return rows, _best(rows, {*rivals, "robust loss"})


def summary(row: dict[str, Any], baseline: dict[str, Any], rival: dict[str, Any]) -> dict[str, Any]:
    """A line of a problem's CSV file. Accuracies are in percent, and `_95` is half an interval."""
    from ed_jax.studies import statistics

    line = {"method": row["title"], "key": row["key"], "strength": row["strength"]}
    line |= {"learning_rate": row["learning_rate"], "trials": len(row["trials"])}
    figures = {"validation": statistics.validation_score(row["runs"]), "test": row["mean"]}
    for name, other in (("less_baseline", baseline), ("less_rival", rival)):
        gap = statistics.difference(row["runs"], other["runs"], "test_accuracy")
        figures |= {name: gap.mean, f"{name}_95": gap.margin}
    figures["calibration_error"] = row["scores"]["calibration_error"]
    line |= {name: round(100 * x, 2) for name, x in figures.items()}
    line |= {"log_loss": round(row["scores"]["loss"], 3), "step_flops": round(row["step_flops"], 2)}
    seeds = " ".join(f"{100 * x:.2f}" for x in row["values"])
    return line | {"rival": rival["title"], "edges": " ".join(row["edges"]), "seeds": seeds}


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("when_to_use", __doc__)
    parser.add_argument("--only", nargs="*", default=list(PROBLEMS), help=" ".join(PROBLEMS))
    parser.add_argument("--cifar10", help="a folder of train_*.npz and test_*.npz")
    parser.add_argument("--worst", help="an .npz file")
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
        keys, seeds = overrides | data[name], flags.seeds or PROBLEMS[name].seeds
        rows, rival = contest(name, root / name, keys, seeds=seeds)
        cheap = rows[_best(rows, {*CHEAP, "robust loss"})]
        options: Any = {"trials": len(cheap["trials"]), "seeds": seeds, "rivals": []}
        options |= (
            {"penalties": {"robust loss": robust_loss}} if cheap is rows.get("robust loss") else {}
        )
        both = tuned(name, root / f"{name}_both", keys | cheap["overrides"], **options)["ed"]
        lines = [summary(row, rows["baseline"], rows[rival]) for row in rows.values()]
        both["title"] = f"ED on top of {cheap['title']}"
        lines.append(summary(both, rows["baseline"], cheap))
        storage.write_own(storage.as_path(root), {f"{name}.csv": tables.to_csv(lines)})
    print(tables.markdown(_table(root)))


def _table(root: pathlib.Path) -> list[list[str]]:
    """A column for each problem whose CSV file is there. The log loss is in brackets."""
    cells, costs = collections.defaultdict[str, dict[str, str]](dict), dict[str, str]()
    names = [name for name in PROBLEMS if (root / f"{name}.csv").exists()]
    for name in names:
        text = (root / f"{name}.csv").read_text("utf-8")
        baseline, *rows, both = csv.DictReader(text.splitlines())
        cells["baseline"][name] = "{:.1f} ({:.2f})".format(*_floats(baseline, "test", "log_loss"))
        for row in rows:
            loss = " ({:.2f})".format(*_floats(row, "log_loss"))
            cells[row["method"]][name] = (
                _gap(row, "less_baseline") + loss + "*" * bool(row["edges"])
            )
            costs.setdefault(row["method"], "{:.1f}×".format(*_floats(row, "step_flops")))
        cells["ED less the best rival"][name] = f"{_gap(rows[0], 'less_rival')}, {rows[0]['rival']}"
        cells["ED on top of the best cheap one"][name] = (
            f"{_gap(both, 'less_rival')}, {both['rival']}"
        )
    order = sorted(cells, key=lambda method: ("the best" in method, method.startswith("ED")))
    lines = [[x, costs.get(x, ""), *(cells[x].get(name, "") for name in names)] for x in order]
    return [["Method", "FLOPs", *names], *lines]


def _floats(row: dict[str, str], *columns: str) -> list[float]:
    return [float(row[column]) for column in columns]


def _gap(row: dict[str, str], column: str) -> str:
    return "{:+.1f} ± {:.1f}".format(*_floats(row, column, f"{column}_95"))


def _best(rows: dict[str, Any], names: set[str]) -> str:
    from ed_jax.studies.statistics import merit

    return max((name for name in rows if name in names), key=lambda name: merit(rows[name]["runs"]))


def _runs(folder: pathlib.Path, row: dict[str, Any]) -> list[Any]:
    from ed_jax import storage
    from ed_jax.studies.statistics import Result

    def read(name: str, file: str) -> Any:
        path = storage.as_path(folder / name / f"{file}.json")
        return storage.read_json(path) if path.exists() else None  # The run may have diverged.

    return [
        Result({}, seed, name, read(name, "results"), jackknife=read(name, "jackknife"))
        for seed, name in enumerate(row["folders"])
    ]


def _relabelled(cifar10: str, worst: str, folder: pathlib.Path) -> str:
    """People's labels for training, and so for validation. The test's stay clean."""
    from ed_jax import storage
    from ed_jax.data.readers.arrays import open_archive, open_npz

    arrays: dict[str, Any] = {}
    for split in ("train", "test"):
        if not (shards := list(storage.as_path(cifar10).glob(f"{split}_*.npz"))):
            raise InputError(f"--cifar10={cifar10} has no {split}_*.npz; name their folder.")
        catalog = open_npz(shards, cifar10)
        source: Any = catalog.open(catalog.splits[0])
        arrays |= {f"x_{split}": source.inputs, f"y_{split}": source.labels}
    with open_archive(storage.as_path(worst)) as labels:
        arrays["y_train"] = labels["worst"]
    # It is written anew, as those files may have changed.
    with storage.replacing_own(path := storage.as_path(folder / "cifar10n.npz")) as file:
        np.savez(file, **arrays)
    return str(path)


if __name__ == "__main__":
    command.run(main)
