"""Does ED predict the gap among models that fit equally well? 27 small ViTs on CIFAR-10.

    python -m experiments.equal_loss --config.data.path=CIFAR10

Each trains at a constant rate until its training loss is at most 0.1, which is checked every 50
steps. The same command resumes. docs/results.md has the outcome.
"""

from . import command

TARGET_LOSS = 0.1


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("equal_loss", __doc__)
    parser.add_argument("--workdir", default="runs/equal_loss", help="default: %(default)s")
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process()

    from ed_jax import studies
    from ed_jax.studies import presets

    grid = presets.optimizer_grid((5e-4, 1e-3, 2e-3), (0.01, 0.1, 0.3), (32, 64, 128))
    keys = {"train.epochs": 100.0, "optimizer.schedule": "constant", "eval.every": 50}
    sizes = {"data.train_examples": 1000, "measure.num_paths": 64}
    keys = presets.SMALL_POOL | keys | sizes | overrides
    study = presets.correlation("cifar10_vit_small", grid, {"ViT": {}}, keys)
    study.name = "equal_loss"
    studies.run_study(
        study, flags.workdir, callbacks=[lambda step, row: row["train_loss"] <= TARGET_LOSS]
    )


if __name__ == "__main__":
    command.run(main)
