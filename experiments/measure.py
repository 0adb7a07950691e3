"""Measures the ED of checkpoints or of pretrained models, and writes a report, JSON and plots.

    ed-jax measure --workdir=runs/A runs/B --all_checkpoints
    ed-jax measure --pretrained=timm/resnet18.a1_in1k --data=PHOTOS

The settings are the first run's, or the paper's. Change them as --config.measure.num_paths=32.
See docs/measure.md.
"""

import argparse
from typing import Any

from ed_jax.core.errors import check_number

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("measure", __doc__)
    many: dict[str, Any] = {"nargs": "*", "action": "extend", "default": []}
    parser.add_argument("folders", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--workdir", help="run folders, or a study's folder", **many)
    parser.add_argument("--pretrained", help="Hugging Face names, or folders of weights", **many)
    parser.add_argument("--model", metavar="MODULE:FACTORY", help="import this for a run's model")
    parser.add_argument("--data", help="the data's location (default: each run's own)")
    parser.add_argument("--unlabelled", action="store_true", help="ignore the data's labels")
    parser.add_argument("--all_checkpoints", action="store_true", help="and not only the last")
    parser.add_argument("--predictors", action="store_true", help="also sharpness and the others")
    parser.add_argument(
        "--target_relative_stderr", type=float, metavar="SHARE", help="add paths until it is met"
    )
    parser.add_argument("--max_paths", type=int, default=10_000, help="where to give up on that")
    parser.add_argument("--memory_limit", type=float, metavar="GIB", help="for ED, on each device")
    parser.add_argument("--out", help="the folder to write to (default: under runs/)")
    flags, overrides = parser.parse_with_overrides(argv)
    if flags.memory_limit is not None:
        check_number("--memory_limit", flags.memory_limit, minimum=1e-9)
    command.set_up_process()

    from tqdm.auto import tqdm

    from ed_jax import storage
    from ed_jax.analysis import measurement_report, run_measurement
    from ed_jax.reporting import page

    overrides |= {"data.path": flags.data} if flags.data else {}
    overrides |= {"measure.predictors": "final"} if flags.predictors else {}
    folder = command.out_folder("measure", flags, overrides)
    for file in (measurement_report.FILE, measurement_report.PAGE):
        storage.check_own(folder / file)
    folders, every = flags.workdir + flags.folders, flags.all_checkpoints
    wanted = run_measurement.find_models(
        folders, flags.pretrained, overrides, all_checkpoints=every, model=flags.model
    )
    if any(key.startswith("data.") for key in overrides):  # A run has told of its own data.
        for note in dict.fromkeys(note for model in wanted for note in model.data.notes):
            print(note)
    target = flags.target_relative_stderr
    options = {
        "target_relative_stderr": target,
        "max_paths": flags.max_paths,
        "memory_limit": flags.memory_limit and flags.memory_limit * 2**30,
    }
    last = {model.name: model for model in wanted}
    found, detailed = [], list(last.values())[: page.MAX_DETAILED]
    for model in tqdm(wanted, unit="model", disable=len(wanted) < 2):
        name, config, data, load, log = model
        run, data = load(), data._replace(class_names=()) if flags.unlabelled else data
        data, why = run_measurement.matched(run, data, config)
        if why:
            print(f"{name} has no scores, as the data has {why}. data.class_names can name them.")
        shown = any(model is own for own in detailed)
        one = run_measurement.measure_model(name, run, data, config, shown, **options)
        found.append(one._replace(reading=one.reading._replace(history=log)))
        measurement_report.write_records(found, folder)
    print(measurement_report.write_report(found, folder))
    if target and any(m.figures["ed_stderr"] > target * m.figures["ed"] for m in found):
        print(f"The target was not met within --max_paths={flags.max_paths}.")
    print(f"Written to {folder}. Open {report.PAGE} there.")


if __name__ == "__main__":
    command.run(main)
