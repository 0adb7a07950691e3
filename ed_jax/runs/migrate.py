"""Brings what earlier releases stored into today's form. No other file knows of those releases."""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from etils import epath

from ed_jax import storage
from ed_jax.config.keys import Settings, declared
from ed_jax.config.load import flatten, schema_of
from ed_jax.core.errors import InputError

# The first default of each key whose default has changed. It is the value of a record that lacks
# the key, and a folder's name hashes the differences from it.
FIRST_DEFAULTS = {
    "augment.crop_sampler": "uniform",
    "data.central_fraction": 1.0,
    "data.mean": (0.5,),
    "data.std": (0.5,),
    "data.interpolation": "bilinear",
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
# The parts of ED that the first releases' results do not name, as there was no choice of them.
_FIRST_PARTS = {"path": "line", "weights": "linear", "kernel": "auto"}


class KeptSettings(NamedTuple):
    """What a run takes over from the stored run of an earlier release that it resumes.

    Attributes:
      keys: values for dotted keys that the user has left open.
      dataset_entries: what is added to `dataset` in `config.json`, so that it is kept next time.
      notes: what the user is told about it.
    """

    keys: Mapping[str, Any] = {}
    dataset_entries: Mapping[str, Any] = {}
    notes: tuple[str, ...] = ()


NOTHING_KEPT = KeptSettings()
_RANDOM_SPLIT = KeptSettings(
    keys={"data.split": "random"},
    dataset_entries={"kept_split": True},
    notes=("This run keeps its random split, which can leak. Another --workdir gets a new one.",),
)


def _first_defaults(schema: Any) -> dict[str, Any]:
    """Returns every dotted key of a class of settings, at the default that it first had."""
    return {name: FIRST_DEFAULTS.get(name, key.default) for name, key in declared(schema).items()}


def upgrade_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the content of a `config.json`, so that `config` has all of today's keys, dotted.

    Under `retired` are the options that the run trained with, and that no longer exist. A run
    that began before `calibrated` existed goes on predicting without a temperature.
    """
    stored = flatten(record["config"])
    gone = (*_REMOVED, "augment.backend")
    config = _first_defaults(schema_of(stored))
    config |= {key: value for key, value in stored.items() if key not in gone}
    retired = {}
    if stored.get("ed.weight") or stored.get("jacobian.weight"):  # Only these read the options.
        retired = {
            key: stored[key] for key, idle in _REMOVED.items() if stored.get(key, idle) != idle
        }
    return {"calibrated": False, **record, "config": config, "retired": retired}


def retired_options(record: Mapping[str, Any]) -> str:
    """Lists the options that are gone, and keep an upgraded record's run from resuming, if any."""
    return ", ".join(f"{key}={value}" for key, value in record["retired"].items())


def upgrade_results(results: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the content of a `results.json`, so that it names every part of the measured ED."""
    if "ed_settings" not in results:
        return dict(results)
    return {"ed_pairs": "random", **results, "ed_settings": _FIRST_PARTS | results["ed_settings"]}


def values_to_hash(values: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the dotted keys that go into a folder's name, which is the same in every release.

    A key at its first default is left out, so that adding a key renames no folder.
    """
    defaults = _first_defaults(schema_of(values))
    hashed = {
        key: value for key, value in values.items() if key not in defaults or value != defaults[key]
    }
    if values.get("augment.crop_sampler") == "tensorflow":
        # This key is gone, but it is in the names of the ImageNet recipe's folders.
        hashed["augment.backend"] = "opencv"
    return hashed


def harmless_differences(different: Collection[str], identity: Mapping[str, Any]) -> set[str]:
    """Returns the keys whose default has changed, but which have no effect on this run.

    Args:
      different: the entries in which a stored run's identity differs from `identity`.
      identity: the identity of the run that is to resume the stored one.
    """
    harmless = set()
    if not any(f"the {split} data" in different for split in ("train", "validation", "test")):
        harmless |= {"data.split", "data.stratify"}
    if "the prompt data" not in different:
        harmless.add("data.distinct_names")
    if not identity.get("augment.inception_crop"):
        harmless.add("augment.crop_sampler")
    return harmless


def may_be_due_to_release(different: Collection[str]) -> bool:
    """Whether a change of release could explain all the entries in which two runs differ."""
    changed_keys = ("data.resize", *FIRST_DEFAULTS)
    return all(key in changed_keys or key.endswith(" data") for key in different)


def advice_on_resuming(different: Collection[str]) -> list[str]:
    """Returns sentences on how to resume a run that differs in entries which a release changed."""
    advice = []
    if "data.resize" in different:
        advice.append("A run whose images were cropped goes on with --config.data.resize=crop.")
    changed_defaults = [key for key in different if key in FIRST_DEFAULTS]
    if changed_defaults:
        advice.append(f"To go on with it, set {' and '.join(changed_defaults)} as there.")
    elif "the train data" in different:
        advice.append("Either the data has changed, or it is now read otherwise: see docs/data.md.")
    return advice


def kept_settings(
    config: Settings,
    workdir: storage.PathLike | None,
    *,
    has_groups: bool,
    data_fingerprint: Callable[[Mapping[str, Any]], Mapping[str, str]],
    default_folder: Callable[[Mapping[str, Any]], epath.Path],
) -> KeptSettings:
    """Finds what a run must keep in order to resume one that an earlier release stored.

    A run from before `data.split` was split at random, and goes on with that split. The two
    functions are called only if there is such a run.

    Args:
      config: the user's settings.
      workdir: the run folder, or None for the default one under `runs/`.
      has_groups: whether `groups=` was passed in Python.
      data_fingerprint: gives the fingerprint of the run's splits, with some dotted keys set.
      default_folder: gives the run's default folder, with some dotted keys set.
    """
    data = config.data
    if data.split != "auto" or data.group_column or data.time_column or has_groups:
        return NOTHING_KEPT  # The user has chosen the split.
    if workdir:
        folders = [storage.as_path(workdir)]
    else:
        folders = list(storage.as_path("runs").glob(f"{config.name}-*"))
    earlier_runs = [folder for folder in folders if _predates_split(folder)]
    if not earlier_runs or data_fingerprint({}) == data_fingerprint(_RANDOM_SPLIT.keys):
        return NOTHING_KEPT
    if workdir or default_folder(_RANDOM_SPLIT.keys) in earlier_runs:
        return _RANDOM_SPLIT
    return NOTHING_KEPT


def _predates_split(folder: epath.Path) -> bool:
    """Whether a folder holds a run that began before the key `data.split` existed."""
    with contextlib.suppress(OSError, InputError, LookupError, TypeError):
        record = storage.read_json(folder / "config.json")
        return "split" not in record["config"]["data"] or record["dataset"]["kept_split"]
    return False


def keep_earlier_report(folder: epath.Path, name: str) -> None:
    """Sets aside a study's report that today's release would not write again.

    It is called before the study runs. Any other file in a report's place must be as ed_jax wrote
    it, or it is refused.
    """
    files = [file for file in folder.glob(f"{name}*.*") if file.suffix in _REPORT_SUFFIXES]
    run_folders = (path.parent.name for path in folder.glob("*/*/config.json"))
    is_study = any(re.fullmatch("[0-9a-f]{10}", run) for run in run_folders)
    # Releases up to 0.1 did not mark the reports that they wrote.
    unmarked = not (folder / storage.MARKS).exists() and (folder / f"{name}.md").exists()
    # Up to 0.2, `compare` had another search.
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
