"""Finds out whether ED helps on your problem, beside a tuned baseline and its rivals.

    ed-jax compare --config=tabular --config.data.path=FILE --config.data.label_column=NAME
    ed-jax compare --config=image_folder --config.data.path=PHOTOS --minutes=60

The same command resumes. Any config key can be set as --config.KEY=VALUE. See docs/compare.md.
"""

import shlex

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("compare", __doc__)
    parser.add_argument("--config", required=True, help="a config file, or a shipped one's name")
    parser.add_argument(
        "--workdir", help="the comparison's folder, local or gs:// (default: under runs/)"
    )
    parser.add_argument(
        "--rivals",
        help="default: weight_decay,mixup,label_smoothing,regmixup,input_noise; "
        "there are also cutmix, sam, asam, jacobian, early_stopping and full_ed",
    )
    parser.add_argument(
        "--form", default="full", help="the form of ED: full (default), or the cheaper half_batch"
    )
    parser.add_argument(
        "--score", default="", help="the score that decides, such as f1, loss or mae"
    )
    parser.add_argument(
        "--folds",
        type=int,
        help="the number of folds; 1 is one split (default: several if the data is small)",
    )
    parser.add_argument(
        "--trials", type=int, default=6, help="tuning trials for each method (default: 6)"
    )
    parser.add_argument(
        "--seeds",
        type=int,
        help="seeds for each method, at least 2 (default: as many as the interval needs)",
    )
    parser.add_argument(
        "--runs", type=int, help="a budget of runs; trials and seeds are lowered to fit it"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help="a budget of time for the runs; trials and seeds are lowered to fit it",
    )
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process(study=True)

    from ed_jax import studies, training

    config = training.override(training.load_config(flags.config), overrides)
    rivals = None if flags.rivals is None else flags.rivals.replace(",", " ").split()
    override_flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    studies.compare(
        config=config,
        workdir=flags.workdir,
        rivals=rivals,
        form=flags.form,
        score=flags.score,
        folds=flags.folds,
        trials=flags.trials,
        seeds=flags.seeds,
        runs=flags.runs,
        minutes=flags.minutes,
        command=shlex.join(["ed-jax", "train", f"--config={flags.config}", *override_flags]),
    )


if __name__ == "__main__":
    command.run(main)
