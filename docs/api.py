"""Prints docs/api.md, from the public names and the first lines of their docstrings."""

import importlib
import inspect
from typing import Any

_INTRODUCTION = """# API

This page lists every public name. `help(ed_jax.ed_penalty)` shows a name's arguments, and so does
the site that `make docs` builds. `import ed_jax` loads only the method, so import the other modules
by name. Bad input raises `ed_jax.InputError`, whose docstring lists what is refused.
"""
_MODULES = {
    "The method": "ed_jax",
    "Calibration": "ed_jax.calibration",
    "Other regularisers": "ed_jax.regularizers",
    "Other predictors of generalisation": "ed_jax.measures",
    "Training": "ed_jax.training",
    "Tasks": "ed_jax.tasks",
    "Studies": "ed_jax.studies",
    "Models": "ed_jax.models",
    "PPO": "ed_jax.rl",
    "Plots": "ed_jax.plots",
}


def _public_names(module: Any) -> list[str]:
    if hasattr(module, "__all__"):
        return module.__all__
    functions = inspect.getmembers(module, inspect.isfunction)
    return [name for name, f in functions if f.__module__ == module.__name__ and name[0] != "_"]


def _summary(value: Any) -> str:
    if not callable(value):
        return f"The config overrides `{dict(value)}`."
    first_paragraph = (inspect.getdoc(value) or "").split("\n\n")[0]
    return " ".join(first_paragraph.split()).replace("|", "∣")


def page() -> str:
    """The Markdown, with a table for each module."""
    text = _INTRODUCTION
    for title, module_name in _MODULES.items():
        module = importlib.import_module(module_name)
        text += f"\n## {title}\n\n| In `{module_name}` | What it is |\n|---|---|\n"
        for name in sorted(_public_names(module), key=str.lower):
            text += f"| `{name}` | {_summary(getattr(module, name))} |\n"
        text += f"\n<!-- The site adds the full docstrings here. -->\n\n::: {module_name}\n"
    return text


if __name__ == "__main__":
    print(page(), end="")
