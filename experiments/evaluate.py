"""Scores a run on labelled data, and writes a confusion matrix and a reliability plot.

    ed-jax evaluate --workdir=runs/A --data=OTHER_PHOTOS

Classes are matched by name. Set how the data is read as --config.data.KEY=VALUE.
Without --data it scores the run's own test split, and refuses if that data has changed.
The scores go to evaluation.json. Past 2,000 classes there is no confusion matrix.
"""

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.RunParser("evaluate", __doc__)
    parser.add_argument("--data", help="the data's location (default: the run's own)")
    parser.add_argument("--split", default="", help="default: test, or all of unsplit data")
    parser.add_argument("--out", help="the folder to write to (default: under runs/)")
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process()

    from ed_jax import plots, training
    from ed_jax.analysis.evaluate import evaluate_run

    folder = command.out_folder("evaluate", flags, overrides)
    run = training.load_run(flags.workdir, flags.step, model=flags.model)
    if flags.data:
        overrides["data.path"] = flags.data
    evaluation = evaluate_run(run, overrides, flags.split, folder)

    for note in evaluation["notes"]:
        print(note)
    scores = [
        f"{plots.score_words(name)} {plots.format_score(name, value)}"
        for name, value in evaluation.items()
        if isinstance(value, float)
    ]
    print(f"On {evaluation['examples']:,} examples: {', '.join(scores)}.")
    print(f"Written to {folder}")


if __name__ == "__main__":
    command.run(main)
