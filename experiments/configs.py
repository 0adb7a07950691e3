"""Lists the shipped configs and studies, each with a line on what it is."""

import ast

from . import command


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    command.Parser("configs", __doc__).parse_args(argv)

    from ed_jax.config.load import builtin_configs

    for folder, title in (
        ("", "Configs, for train and compare"),
        ("studies", "\nStudies, for sweep"),
    ):
        print(f"{title}:")
        for file in sorted((builtin_configs() / folder).glob("[!_]*.py")):
            summary = ast.get_docstring(ast.parse(file.read_bytes())) or ""
            print(f"  {file.stem:<26}{summary.splitlines()[0]}")


if __name__ == "__main__":
    command.run(main)
