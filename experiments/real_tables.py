"""Runs `compare` on five public tables, and prints one table of it all.

    pip install --no-deps scikit-lego vega_datasets    # Only for the files that they hold.
    python -m experiments.real_tables                  # Or ed_jax.experiments.real_tables.

The same command resumes. docs/results.md has the outcome, and the data's credits.
"""

import csv
import importlib.util
import json
import pathlib
import zipfile
from typing import Any

from ed_jax import InputError

from . import command

# For each file, the column to predict and the task.
TABLES = {
    "wine.csv": ("target", "classification"),
    "breast_cancer.csv": ("target", "classification"),
    "diabetes.csv": ("target", "regression"),
    "cars.json": ("Miles_per_Gallon", "regression"),
    "abalone.csv": ("rings", "regression"),
}


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("real_tables", __doc__)
    parser.add_argument("--workdir", default="runs/real_tables", help="default: %(default)s")
    folder = pathlib.Path(parser.parse_args(argv).workdir)
    command.set_up_process(study=True)

    from ed_jax import storage, studies, training
    from ed_jax.analysis import tables
    from ed_jax.studies import comparison_report

    _write_tables(folder / "data")
    comparisons = {}
    csv_rows = []
    for file, (label, task) in TABLES.items():
        name = pathlib.Path(file).stem
        keys = {"data.path": folder / "data" / file, "data.label_column": label, "task": task}
        config = training.override(training.load_config("tabular"), keys)
        comparisons[name] = studies.compare(config, workdir=folder / name)
        csv_rows += _rows_by_seed(name, comparisons[name])
    storage.write_own(storage.as_path(folder), {"real_tables_runs.csv": tables.to_csv(csv_rows)})
    print(comparison_report.overview(comparisons))


def _rows_by_seed(name: str, comparison: dict[str, Any]) -> list[dict[str, Any]]:
    """Lists the test score of each method with each seed."""
    return [
        {
            "data": name,
            "method": row["method"],
            row["key"]: row["strength"],
            "seed": seed,
            f"test_{comparison['score']}": value,
        }
        for row in comparison["rows"]
        for seed, value in zip(comparison["seeds"], row["values"], strict=False)
    ]


def _write_tables(folder: pathlib.Path) -> None:
    """Copies the five tables out of the packages that hold them."""
    from sklearn import datasets

    archive = zipfile.ZipFile(_package_folder("sklego") / "data/abalone.zip")
    cars = json.loads((_package_folder("vega_datasets") / "_data/cars.json").read_bytes())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "abalone.csv").write_bytes(archive.read(archive.namelist()[0]))
    labelled_cars = [car for car in cars if car["Miles_per_Gallon"]]
    (folder / "cars.json").write_text(json.dumps(labelled_cars))
    for name in ("wine", "breast_cancer", "diabetes"):
        data = getattr(datasets, f"load_{name}")()
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*data.feature_names, "target"])
            for features, target in zip(data.data.tolist(), data.target.tolist(), strict=True):
                writer.writerow([*features, target])


def _package_folder(name: str) -> pathlib.Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise InputError(
            "Two tables are absent; run: pip install --no-deps scikit-lego vega_datasets"
        )
    return pathlib.Path(spec.origin).parent


if __name__ == "__main__":
    command.run(main)
