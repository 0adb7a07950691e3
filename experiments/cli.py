"""The `ed-jax` command."""

import importlib
import sys

import ed_jax

from . import command

COMMANDS = {
    "train": "train a model or a policy, or resume its run",
    "compare": "find out whether ED helps on your problem",
    "plan": "estimate what a config's step needs of some GPUs, without them",
    "predict": "write a run's predictions for new inputs to CSV",
    "evaluate": "score a run on labelled data",
    "export": "write a run's weights as safetensors",
    "measure": "measure the ED of checkpoints or of pretrained models",
    "sweep": "run a study, and write its table",
    "configs": "list the shipped configs and studies",
    "demo": "train on digits with and without ED, and show the difference",
    "prepare": "download and prepare a TFDS data set",
    "benchmark": "measure speed and memory on this machine",
}


def dispatch(argv: command.Argv = None) -> None:
    """Runs the command that the first argument names."""
    words = sys.argv[1:] if argv is None else argv
    name, *arguments = words or ["--help"]
    if name in COMMANDS:
        importlib.import_module(f"{__package__}.{name}").main(arguments)
    elif name == "--version":
        print(f"ed-jax {ed_jax.__version__}")
    elif name in ("-h", "--help"):
        print("usage: ed-jax COMMAND [--help]\n")
        _print_commands()
    else:
        raise ed_jax.InputError(f"Unknown command {name}; choose one of: {', '.join(COMMANDS)}.")


def _print_commands() -> None:
    for name, purpose in COMMANDS.items():
        print(f"  {name:<11}{purpose}")


def main() -> None:
    """Runs `ed-jax` with the arguments of the process, and exits."""
    command.run(dispatch)
