"""Lists the shipped configs and studies, each with a line on what it is."""

import ast
import pathlib

from . import command

# `configs/` lies beside this package, both in a checkout and in a wheel. The library's
# `builtin_configs` gives the same folder, but importing it would load jax.
SHIPPED_CONFIGS = pathlib.Path(__file__).resolve().parents[1] / "configs"


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    command.Parser("configs", __doc__).parse_args(argv)
    print("Configs, for train and compare:")
    _print_summaries(SHIPPED_CONFIGS)
    print("\nStudies, for sweep:")
    _print_summaries(SHIPPED_CONFIGS / "studies")


def _print_summaries(folder: pathlib.Path) -> None:
    """Prints the first line of each config's docstring, without running the file."""
    for file in sorted(folder.glob("[!_]*.py")):
        docstring = ast.get_docstring(ast.parse(file.read_bytes())) or ""
        print(f"  {file.stem:<26}{docstring.splitlines()[0]}")


if __name__ == "__main__":
    command.run(main)
