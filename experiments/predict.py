"""Writes a run's predictions to CSV, with a row for each input and in their order.

    ed-jax predict --workdir=runs/A --data=PHOTOS --out=predictions.csv

The inputs are what the run trained on: photos, a table, texts (also as lines of a .txt), or an
.npy or .npz array. They stream, except a workbook, one JSON value and an array in Fortran's order.

Each row is named by its `file`, `line`, `row` or `index`, and its id columns. `prediction` holds
the class, the tags joined by `;`, or the value. Classes also get `probability`, up to 100 of them
`probability_NAME`, and several targets `prediction_NAME`. Text that a spreadsheet would run as a
formula gets an apostrophe.
"""

import dataclasses
import sys

import ed_jax

from . import command

_SETTABLE_KEYS = ("data.decimal", "data.layout", "data.pixel_range", "data.text_columns")


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.RunParser("predict", __doc__)
    parser.add_argument("--data", required=True, help="the inputs' file or folder")
    parser.add_argument("--out", default="predictions.csv", help="default: %(default)s")
    flags, overrides = parser.parse_with_overrides(argv)
    for key in overrides:
        if key not in _SETTABLE_KEYS:
            raise ed_jax.InputError(
                f"{key} cannot change a prediction; set {', '.join(_SETTABLE_KEYS)}."
            )
    command.set_up_process()

    from tqdm.auto import tqdm

    from ed_jax import storage, training
    from ed_jax.analysis.predict import write_predictions
    from ed_jax.config.checks import check_values

    check_values(overrides)
    run = training.load_run(flags.workdir, flags.step, model=flags.model)
    run = dataclasses.replace(run, config=training.override(run.config, overrides))
    data = storage.as_path(flags.data)
    out = storage.as_path(flags.out)
    with tqdm(unit="input", disable=not sys.stderr.isatty()) as bar:
        count = write_predictions(run, data, out, bar.update)
    print(f"Wrote {count:,} predictions to {out}")


if __name__ == "__main__":
    command.run(main)
