"""From what an earlier release stored to today's form. No other file knows of those releases."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from ed_jax import storage
from ed_jax.config.keys import declared
from ed_jax.config.load import flatten, schema_of
from ed_jax.core.errors import InputError

# The first default of each key whose default has changed. It is the value of a record that lacks
# the key, and a folder's name hashes the differences from it.
FIRST_DEFAULTS = {
    "augment.crop_sampler": "uniform",
    "data.split": "random",
    "data.stratify": False,
    "data.distinct_names": False,
    "ed.output": "softmax",
    "measure.output": "softmax",
}
# Keys that are gone, each with the value at which it did nothing.
_REMOVED = {
    "ed.every": 1,
    "ed.start_fraction": 0.0,
    "ed.stop_fraction": 1.0,
    "ed.first_block": 0,
    "ed.statistics": "batch",
}
_REPORT_SUFFIXES = (".md", ".csv", ".json", ".png")
_FIRST_PARTS = {"path": "line", "weights": "linear"}


def first_defaults(schema: Any) -> dict[str, Any]:
    """Every dotted key of a class of settings, at the default that it first had."""
    return {name: FIRST_DEFAULTS.get(name, key.default) for name, key in declared(schema).items()}


def upgrade_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """A `config.json`, whose `config` has today's keys, all of them, and dotted.

    Under `retired` are the options that the run trained with, and that no longer exist.
    """
    stored = flatten(record["config"])
    penalised = stored.get("ed.weight") or stored.get("jacobian.weight")
    used = {key: stored[key] for key, idle in _REMOVED.items() if stored.get(key, idle) != idle}
    kept = {
        key: value for key, value in stored.items() if key not in (*_REMOVED, "augment.backend")
    }
    config = first_defaults(schema_of(stored)) | kept
    return {**record, "config": config, "retired": used if penalised else {}}


def upgrade_results(results: Mapping[str, Any]) -> dict[str, Any]:
    """A `results.json`, which names every part of the ED that was measured."""
    if "ed_settings" not in results:
        return dict(results)
    return {"ed_pairs": "random", **results, "ed_settings": _FIRST_PARTS | results["ed_settings"]}


def predates_split(folder: epath.Path) -> bool:
    """Whether it holds a run from before `data.split`, which goes on with its random split."""
    with contextlib.suppress(OSError, InputError, LookupError, TypeError):
        record = storage.read_json(folder / "config.json")
        return "split" not in record["config"]["data"] or record["dataset"]["kept_split"]
    return False


def keep_earlier_report(folder: epath.Path, name: str) -> None:
    """Before a study runs: sets aside a report that today's release would not write again.

    Releases up to 0.1 did not mark the reports that they wrote, and up to 0.2 `compare` had another
    search. Any other file in a report's place must be as ed_jax wrote it.
    """
    files = [file for file in folder.glob(f"{name}*.*") if file.suffix in _REPORT_SUFFIXES]
    run_folders = (path.parent.name for path in folder.glob("*/*/config.json"))
    is_study = any(re.fullmatch("[0-9a-f]{10}", run) for run in run_folders)
    unmarked = not (folder / storage.MARKS).exists() and (folder / f"{name}.md").exists()
    summary = folder / "comparison.json"
    other_search = summary in files and b'"extra_tests"' not in summary.read_bytes()
    if is_study and (unmarked or other_search):
        prefix = "earlier_"
        while any((folder / f"{prefix}{file.name}").exists() for file in files):
            prefix += "earlier_"
        for file in files:
            file.rename(folder / f"{prefix}{file.name}")
    for suffix in _REPORT_SUFFIXES:
        storage.check_own(folder / f"{name}{suffix}")


def hashed_too(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A key that is gone, but is in the names of the ImageNet recipe's folders."""
    recipe = settings.get("augment.crop_sampler") == "tensorflow"
    return {"augment.backend": "opencv"} if recipe else {}
