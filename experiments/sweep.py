"""Runs a study, and ends with a table, CSV files and a plot.

    ed-jax sweep --config=comparison_digits

The same command resumes. --config.seeds=0,1 and --config.tuning_seeds change the study, and
any other --config.KEY=VALUE changes its base run. See docs/studies.md.
"""

import functools
import re
import sys

import ed_jax

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("sweep", __doc__)
    parser.add_argument("--config", required=True, help="a study's file, or a shipped one's name")
    parser.add_argument("--base", help="a config to use as the base run, in place of the study's")
    parser.add_argument(
        "--workdir", help="the study's folder, local or gs:// (default: under runs/)"
    )
    parser.add_argument(
        "--shard", default="0/1", metavar="I/N", help="run only share I of N, counted from 0"
    )
    flags, overrides = parser.parse_with_overrides(argv)
    shard, num_shards = _parse_shard(flags.shard)
    command.set_up_process(study=True)

    from ed_jax import training
    from ed_jax.studies import design, sweep_report
    from ed_jax.studies.runner import Runner
    from ed_jax.studies.sweep import Sweep
    from ed_jax.training.own import Parts

    if flags.base:
        overrides["base"] = flags.base
    study = design.build_study(training.load_config(flags.config, folder="studies"), overrides)
    say = functools.partial(print, flush=True)
    runner = Runner(Parts(), progress=sys.stderr.isatty())
    sweep = Sweep(study, flags.workdir, runner, say)
    say(f"Study folder: {sweep.workdir}")
    sweep.run(shard, num_shards)
    if outcomes := sweep.outcomes():
        say("\n" + sweep_report.write_report(study, outcomes, sweep.workdir))
        say(f"Written to {sweep.workdir / study.name}.md, .csv and .png")
    else:
        say(f"Share {flags.shard} is done. The last share to finish writes the table.")


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ed_jax.InputError(
            f"--shard is {text!r}; give I/N with I from 0 to N − 1, such as 0/4."
        )
    return int(match[1]), int(match[2])


if __name__ == "__main__":
    command.run(main)
