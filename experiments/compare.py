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
    parser.add_argument("--workdir", help="its folder, local or gs:// (default: under runs/)")
    rivals = "weight_decay,mixup,label_smoothing,regmixup,input_noise"
    parser.add_argument(
        "--rivals", help=f"also cutmix, sam, asam, jacobian, early_stopping, full_ed ({rivals})"
    )
    parser.add_argument(
        "--form", default="full", help="of ED, or the cheaper half_batch (default: %(default)s)"
    )
    parser.add_argument("--score", default="", help="what decides, such as f1, loss or mae")
    parser.add_argument("--folds", type=int, help="1 is one split (default: several if small)")
    parser.add_argument("--trials", type=int, default=6, help="for each method (default: 6)")
    parser.add_argument(
        "--seeds", type=int, help="for each method (default: as the interval needs)"
    )
    parser.add_argument("--runs", type=int, help="a budget, which lowers trials and seeds to fit")
    parser.add_argument("--minutes", type=float, help="likewise, for the time of the runs")
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process(study=True)

    from ed_jax import studies, training

    keys = (f"--config.{key}={value}" for key, value in overrides.items())
    options = ("form", "score", "folds", "trials", "seeds", "runs", "minutes")
    studies.compare(
        config=training.override(training.load_config(flags.config), overrides),
        workdir=flags.workdir,
        rivals=None if flags.rivals is None else flags.rivals.replace(",", " ").split(),
        command=shlex.join(["ed-jax", "train", f"--config={flags.config}", *keys]),
        **{name: getattr(flags, name) for name in options},
    )


if __name__ == "__main__":
    command.run(main)
