"""Measures the ED of checkpoints or of pretrained models, and writes a report, JSON and plots.

    ed-jax measure --workdir=runs/A runs/B --all_checkpoints
    ed-jax measure --pretrained=timm/resnet18.a1_in1k --data=PHOTOS

The settings are the first run's, or the paper's. Change them as --config.measure.num_paths=32.
See docs/measure.md.
"""

import argparse
from typing import TYPE_CHECKING

from . import command

if TYPE_CHECKING:
    from ed_jax.analysis.run_measurement import Measurement, ModelToMeasure


def _parser() -> command.Parser:
    parser = command.Parser("measure", __doc__)
    parser.add_argument("folders", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--workdir", nargs="*", action="extend", default=[], help="run folders, or a study's folder"
    )
    parser.add_argument(
        "--pretrained",
        nargs="*",
        action="extend",
        default=[],
        help="Hugging Face names, or folders of weights",
    )
    parser.add_argument("--model", metavar="MODULE:FACTORY", help="import this for a run's model")
    parser.add_argument("--data", help="the data's location (default: each run's own)")
    parser.add_argument("--unlabelled", action="store_true", help="ignore the data's labels")
    parser.add_argument(
        "--all_checkpoints",
        action="store_true",
        help="measure every checkpoint, and not only the last",
    )
    parser.add_argument(
        "--predictors",
        action="store_true",
        help="also measure sharpness and the other rival predictors",
    )
    parser.add_argument(
        "--target_relative_stderr",
        type=float,
        metavar="SHARE",
        help="add paths until the standard error is at most this share of ED",
    )
    parser.add_argument(
        "--max_paths",
        type=int,
        default=10_000,
        help="the most paths to spend on that target (default: %(default)s)",
    )
    parser.add_argument(
        "--memory_limit",
        type=float,
        metavar="GIB",
        help="the memory that measuring ED may take on each device",
    )
    parser.add_argument("--out", help="the folder to write to (default: under runs/)")
    return parser


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    flags, overrides = _parser().parse_with_overrides(argv)

    from ed_jax.core.errors import check_number

    if flags.memory_limit is not None:
        check_number("--memory_limit", flags.memory_limit, minimum=1e-9)
    command.set_up_process()

    from tqdm.auto import tqdm

    from ed_jax import storage
    from ed_jax.analysis import measurement_report, run_measurement
    from ed_jax.reporting import page

    if flags.data:
        overrides["data.path"] = flags.data
    if flags.predictors:
        overrides["measure.predictors"] = "final"
    folder = command.out_folder("measure", flags, overrides)
    for file in (measurement_report.FILE, measurement_report.PAGE):
        storage.check_own(folder / file)

    models = run_measurement.find_models(
        flags.workdir + flags.folders,
        flags.pretrained,
        overrides,
        all_checkpoints=flags.all_checkpoints,
        model=flags.model,
    )
    # The notes on a run's own data were printed when it trained.
    if any(key.startswith("data.") for key in overrides):
        _print_data_notes(models)

    last_checkpoints = {model.name: model for model in models}
    shown_in_detail = list(last_checkpoints.values())[: page.MAX_DETAILED]
    measurements = []
    for model in tqdm(models, unit="model", disable=len(models) < 2):
        detailed = any(model is shown for shown in shown_in_detail)
        measurements.append(_measure(model, flags, detailed))
        measurement_report.write_records(measurements, folder)

    print(measurement_report.write_report(measurements, folder))
    target = flags.target_relative_stderr
    if target and any(_misses_target(measurement, target) for measurement in measurements):
        print(f"The target was not met within --max_paths={flags.max_paths}.")
    print(f"Written to {folder}. Open {measurement_report.PAGE} there.")


def _print_data_notes(models: list["ModelToMeasure"]) -> None:
    """Prints what the data's readers chose or left out, each note once."""
    notes = [note for model in models for note in model.data.notes]
    for note in dict.fromkeys(notes):
        print(note)


def _measure(model: "ModelToMeasure", flags: argparse.Namespace, detailed: bool) -> "Measurement":
    """Loads one model and measures it. A `detailed` measurement has all that a report shows."""
    from ed_jax.analysis import run_measurement

    name, config, data, load, history = model
    run = load()
    if flags.unlabelled:
        data = data._replace(class_names=())
    data, mismatch = run_measurement.matched(run, data, config)
    if mismatch:
        print(f"{name} has no scores, as the data has {mismatch}. data.class_names can name them.")

    measurement = run_measurement.measure_model(
        name,
        run,
        data,
        config,
        detailed,
        target_relative_stderr=flags.target_relative_stderr,
        max_paths=flags.max_paths,
        memory_limit=None if flags.memory_limit is None else flags.memory_limit * 2**30,
    )
    return measurement._replace(reading=measurement.reading._replace(history=history))


def _misses_target(measurement: "Measurement", relative_stderr: float) -> bool:
    return measurement.figures["ed_stderr"] > relative_stderr * measurement.figures["ed"]


if __name__ == "__main__":
    command.run(main)
