"""Trains a model or a policy, or resumes its run.

    ed-jax train --config=digits_vit --config.ed.weight=0

Any config key can be set as --config.KEY=VALUE. See docs/runs.md.
"""

from typing import Any

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("train", __doc__)
    parser.add_argument("--config", required=True, help="a config file, or a shipped one's name")
    parser.add_argument("--workdir", help="the run folder, local or gs:// (default: under runs/)")
    parser.add_argument(
        "--dry_run", action="store_true", help="check and describe the run, but do not train"
    )
    group = parser.add_argument_group("many hosts (detected on Slurm and Cloud TPU)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--num_processes", type=int)
    group.add_argument("--process_id", type=int)
    group.add_argument("--single_host", action="store_true", help="skip the detection")
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process()

    from ed_jax import training
    from ed_jax.rl import train as ppo
    from ed_jax.runs import hosts, loop
    from ed_jax.training import train as supervised

    config = training.override(training.load_config(flags.config), overrides)
    hosts.join_hosts(
        flags.coordinator, flags.num_processes, flags.process_id, detect=not flags.single_host
    )

    def prepare() -> Any:
        if "env" in config:
            return ppo.prepare(config)
        return supervised.prepare_in(flags.workdir, config)

    run = hosts.on_all_hosts(prepare)
    if flags.dry_run:
        print(loop.describe_plan(run))
        return
    results = loop.launch(run, flags.workdir, progress=True)
    if hosts.is_leader():
        print(run.report.summary(results))


if __name__ == "__main__":
    command.run(main)
