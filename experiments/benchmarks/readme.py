"""Times the README's example in this checkout and in another one, such as an earlier release.

    git worktree add ../earlier COMMIT
    python -m experiments.benchmarks.readme ../earlier

The example may differ between the two, so each checkout's example runs on each checkout's code.
"""

import argparse
import itertools
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile

import ed_jax

from .. import command


def _example(checkout: pathlib.Path) -> str:
    """Returns the first block of Python in a checkout's README."""
    readme = checkout / "README.md"
    if not (readme.is_file() and (checkout / "ed_jax").is_dir()):
        raise ed_jax.InputError(f"{checkout} is not a checkout of ed_jax.")
    return re.findall(r"```python\n(.*?)```", readme.read_text("utf-8"), re.DOTALL)[0]


def _processor_seconds(program: str, checkout: pathlib.Path) -> float:
    """Runs a program in a fresh process that imports this checkout, with no cache on disk."""
    environment = os.environ | {
        "PYTHONPATH": str(checkout.resolve()),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    before = os.times()
    with tempfile.TemporaryDirectory() as folder:
        python = [sys.executable, "-c", program]
        subprocess.run(python, cwd=folder, env=environment, capture_output=True, check=True)
    after = os.times()
    user = after.children_user - before.children_user
    return user + after.children_system - before.children_system


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=pathlib.Path, help="the folder of the other checkout")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    flags = parser.parse_args(argv)
    if flags.rounds < 1:
        raise ed_jax.InputError("--rounds must be at least 1.")

    checkouts = {"other": flags.other, "this": pathlib.Path.cwd()}
    examples = {name: _example(checkout) for name, checkout in checkouts.items()}
    seconds: dict[tuple[str, ...], list[float]] = {
        pair: [] for pair in itertools.product(checkouts, repeat=2)
    }
    for _ in range(flags.rounds):
        for (example, code), rounds in seconds.items():
            rounds.append(_processor_seconds(examples[example], checkouts[code]))

    print("| Example | Code | Processor seconds | Relative to the first row |\n|---|---|---|---|")
    for (example, code), rounds in seconds.items():
        ratios = [a / b for a, b in zip(rounds, seconds["other", "other"], strict=True)]
        median, ratio = statistics.median(rounds), statistics.median(ratios)
        print(f"| {example} | {code} | {median:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    command.run(main)
