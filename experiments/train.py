"""Trains a classifier or a policy, or resumes its run.

    python -m experiments.train --config=configs/digits_vit.py --config.ed.weight=0

Any config key can be set as --config.KEY=VALUE. See docs/configs.md.
"""

from typing import Any

from . import command


def main(argv: command.Argv = None) -> None:
    parser = command.Parser("train", __doc__)
    parser.add_argument("--config", required=True, help="a config file, or a shipped one's name")
    parser.add_argument("--workdir", help="the run folder, local or gs:// (default: under runs/)")
    group = parser.add_argument_group("many hosts (detected on Slurm and Cloud TPU)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--num_processes", type=int)
    group.add_argument("--process_id", type=int)
    group.add_argument("--single_host", action="store_true", help="skip the detection")
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process()

    from ed_jax import rl, training
    from ed_jax.training import defaults, hosts

    config = training.override(training.load_config(flags.config), overrides)
    hosts.join_hosts(
        flags.coordinator, flags.num_processes, flags.process_id, detect=not flags.single_host
    )
    if defaults.is_ppo(config):
        print(_policy_summary(rl.train_and_evaluate(config, flags.workdir)))
        return
    results = training.train_and_evaluate(config, flags.workdir)
    if hosts.is_leader():
        print(_summary(results))


def _policy_summary(results: dict[str, Any]) -> str:
    returns = ", ".join(
        f"{name.replace('_', ' ')} {results[f'{name}_return']:.2f} ± "
        f"{results[f'{name}_return_stderr']:.2f}"
        for name in ("train", "validation", "test", "random_test")
    )
    return f"Return after {results['env_steps']:,} environment steps: {returns}.{_ed(results)}"


def _ed(results: dict[str, Any]) -> str:
    return f" ED {results['ed']:.3f} ± {results['ed_stderr']:.3f}." if "ed" in results else ""


def _summary(results: dict[str, Any]) -> str:
    accuracies = ", ".join(
        f"{name.removesuffix('_accuracy')} {value:.2%}"
        for name, value in results.items()
        if name.endswith("_accuracy") and name != "mixup_accuracy"
    )
    ed = _ed(results)
    if "test_f1" in results:
        ed = f" Test F1 {results['test_f1']:.2%}, Matthews {results['test_matthews']:.3f}.{ed}"
    if "absent_tests" in results:
        ed += f" Absent test sets: {', '.join(results['absent_tests'])}."
    return f"Accuracy after {results['step']:,} steps: {accuracies}.{ed}"


if __name__ == "__main__":
    command.run(main)
