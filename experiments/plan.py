"""Compiles a config's training step for some GPUs, and says what it would need. Nothing is run.

    ed-jax plan --config=imagenet_vits --target=h100 --devices=8

It needs no GPU and no data. Any config key can be set as --config.KEY=VALUE. See docs/running.md.

--out gets `memory_gib`, `temporaries_gib`, `flops`, `collectives` and `library_calls`, the same
under `without_ed`, and `ed_adds`, `fits` and `least_microbatches`.
"""

import sys

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("plan", __doc__)
    parser.add_argument("--config", required=True, help="a config file, or a shipped one's name")
    parser.add_argument(
        "--target", help="h100, a100 or a100-40 (default: this machine's accelerators, or h100)"
    )
    parser.add_argument("--devices", type=int, help="how many (default: all here, or 8)")
    parser.add_argument("--out", help="a JSON file for the figures")
    flags, overrides = parser.parse_with_overrides(argv)

    import jax

    if flags.target:
        jax.config.update("jax_platforms", "cpu")
    command.set_up_process()
    jax.config.update("jax_enable_compilation_cache", False)  # An absent device cannot load one.

    from ed_jax import storage, training

    from .benchmarks import plan

    config = training.override(training.load_config(flags.config), overrides)
    out = storage.as_path(flags.out) if flags.out else None
    if out:
        storage.check_own(out)
    target = flags.target
    if not target and jax.default_backend() == "cpu":
        target = "h100"
    figures = plan.plan(config, target, flags.devices, lambda line: print(line, file=sys.stderr))
    print(plan.summary(figures))
    if out:
        storage.write_own(out.parent, {out.name: figures})


if __name__ == "__main__":
    command.run(main)
