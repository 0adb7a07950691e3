"""Lets a run that began before its shipped config gained a key go on with the same command.

Such a run's `config.json` lacks the key, and goes on lacking it.
"""

from collections.abc import Mapping
from typing import Any

from etils import epath

from ed_jax.config._overrides import flatten
from ed_jax.config._settings import RECIPE_UPDATES, Settings
from ed_jax.runs import run_folder


def former_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults for the keys of a recipe's update, if the settings have the whole of it."""
    defaults = flatten(Settings())
    updates = [update for update in RECIPE_UPDATES if update.items() <= settings.items()]
    return {key: defaults[key] for update in updates for key in update}


def predates(folder: epath.Path) -> bool:
    """Whether the folder holds a run that was stored before the updates' keys existed."""
    if not (folder / run_folder.CONFIG_FILE).exists():
        return False
    stored = flatten(run_folder.read_record(folder)["config"])
    return all(stored.keys().isdisjoint(update) for update in RECIPE_UPDATES)
