"""A run's folder: its `config.json`, when two runs are the same, and its default name."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath

import ed_jax
from ed_jax import storage
from ed_jax.config.keys import ARCHITECTURE_KEYS, Settings, declared
from ed_jax.config.load import Config, completed, flatten, schema_of
from ed_jax.core.errors import InputError
from ed_jax.runs import hosts, lock, migrate
from ed_jax.runs.behaviour import VERSION, Behaviour, changed_parts

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
RESULTS_FILE = "results.json"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
_NFS_SECONDS = 65  # For up to a minute, NFS may tell a host that a new file does not exist.


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run's `config.json` is written from.

    Attributes:
      config: the resolved settings.
      fingerprint: hashes of what the settings do not say, such as the data.
      dataset: what it takes to open the run's model without its data.
      find_behaviour: runs the code on fixed inputs, for `behaviour`.
      as_given: keys that name the folder as they were given, and not as they were resolved.
      save_files: writes any further files that it takes to open the run.
    """

    config: Any
    devices: Sequence[Any]
    fingerprint: Mapping[str, str]
    dataset: Mapping[str, Any]
    find_behaviour: Callable[[], Behaviour] = dict
    as_given: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    save_files: Callable[[epath.Path], None] | None = None

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """All that defines the experiment."""
        return _identity(flatten(self.config), self.fingerprint)

    @functools.cached_property
    def hash(self) -> str:
        """The experiment's short name."""
        return short_hash(self.identity | dict(self.as_given))

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        """What the run's code computes. The folder's name says nothing of that."""
        return self.find_behaviour()


def _identity(settings: Mapping[str, Any], fingerprint: Mapping[str, str]) -> dict[str, Any]:
    """Returns all that defines an experiment: its dotted keys and its fingerprint's entries.

    Data and weights count by their content, so they can move, but not change.
    """
    schema = schema_of(settings)
    keys = declared(schema)
    values = {**settings, **schema.without_effect(settings)}
    if values.get("model.pretrained"):
        values |= {key: keys[key].default for key in ARCHITECTURE_KEYS}
    operational = {name for name, key in keys.items() if key.operational}
    identity = {name: value for name, value in values.items() if name not in operational}
    for name, digest in fingerprint.items():
        identity[name if name.startswith("the ") else f"the {name} data"] = digest
    return identity


def short_hash(values: Mapping[str, Any]) -> str:
    """Hashes the values of some dotted keys into ten hexadecimal digits, for a folder's name."""
    hashed = {
        key: [float(x) for x in value] if isinstance(value, tuple) else value
        for key, value in migrate.values_to_hash(values).items()
    }
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:10]


def _differences(stored: Mapping[str, Any], record: Record) -> dict[str, str]:
    """Describes each entry of the identity in which a stored run is another experiment."""
    old = _identity(stored["config"], stored["dataset"]["fingerprint"])
    new = record.identity
    different = [key for key in sorted({*old, *new}) if old.get(key) != new.get(key)]
    harmless = migrate.harmless_differences(different, new)

    def describe(key: str) -> str:
        if key.startswith("the "):  # Its values are hashes, which would tell the user nothing.
            return key
        return f"{key} ({old.get(key)!r} there, {new.get(key)!r} here)"

    return {key: describe(key) for key in different if key not in harmless}


def _explain(differences: Mapping[str, str]) -> str:
    listing = "; ".join(differences.values()) + "."
    return " ".join([listing, *migrate.advice_on_resuming(differences)])


def changed_code(stored: Mapping[str, Any], given: Behaviour) -> list[str]:
    """Returns the parts of a stored run's code that compute something else now."""
    same_device = stored.get("devices", {}).get("kind") == jax.local_devices()[0].device_kind
    return changed_parts(stored.get("behaviour", {}), given, same_device)


def default_workdir(record: Record) -> tuple[epath.Path, str]:
    """Returns the folder in which the same command and code find the same run, and a note.

    The folder is `runs/NAME-HASH`. After an edit of the code it is `runs/NAME-HASH-2`, and so on.
    """
    first, note = _folder_by_settings(record)
    folder = first
    number = 1
    while (folder / CONFIG_FILE).exists():
        changed = changed_code(read_record(folder), record.behaviour)
        if not changed:
            return folder, ""
        note = (
            f"This starts anew: other code computed {folder}. It differs in {', '.join(changed)}."
        )
        number += 1
        folder = first.parent / f"{first.name}-{number}"
    return folder, note


def _folder_by_settings(record: Record) -> tuple[epath.Path, str]:
    """Returns the folder for a run's settings, whatever its code computes, and a note.

    If the folder is new, the note names a run that differs only in how its data is read.
    """
    name = record.config.name
    folder = storage.as_path(f"runs/{name}-{record.hash}")
    if folder.exists():
        return folder, ""
    data_path = flatten(record.config).get("data.path")
    note = ""
    for path in sorted(folder.parent.glob(f"*/{CONFIG_FILE}")):
        with contextlib.suppress(InputError):
            stored = read_record(path.parent)
            if stored["config"]["name"] != name or migrate.retired_options(stored):
                continue
            differences = _differences(stored, record)
            if not differences and path.parent.name.rpartition("-")[0] == name:
                return path.parent, ""  # Its hash differs only through keys that change nothing.
            same_path = stored["config"].get("data.path") == data_path
            if differences and same_path and migrate.may_be_due_to_release(differences):
                note = f"This starts anew: {path.parent} differs in {_explain(differences)}"
    return folder, note


def read_record(folder: epath.Path) -> dict[str, Any]:
    """Reads a run's `config.json` in today's form, in which `config` has dotted keys."""
    path = folder / CONFIG_FILE
    if not path.exists():
        raise InputError(f"{folder} is not a run folder, as it has no {CONFIG_FILE}.")
    record = storage.read_json(path)
    if not isinstance(record, dict) or not {"format_version", "config", "dataset"} <= set(record):
        raise InputError(f"{path} was not written by ed_jax; choose another folder.")
    if record["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{folder} has format {record['format_version']}, and this release reads "
            f"{FORMAT_VERSION}; upgrade ed_jax."
        )
    if damaged := _damaged_entry(record):
        raise InputError(
            f"{path} is damaged, as it has no sound {damaged}; restore it from a copy."
        )
    return migrate.upgrade_record(record)


def _damaged_entry(record: dict[str, Any]) -> str:
    """Names the first entry of a record that is missing or of the wrong type, if there is one."""
    config, dataset = record["config"], record["dataset"]
    if not isinstance(config, dict) or not isinstance(config.get("train"), dict):
        return "config"
    kinds: dict[str, type] = {"fingerprint": dict}
    if schema_of(config) is Settings:
        kinds |= {"input_shape": list, "input_dtype": str, "num_classes": int, "class_names": list}
    for name, kind in kinds.items():
        if not isinstance(dataset, dict) or not isinstance(dataset.get(name), kind):
            return f"dataset.{name}"
    return ""


def read_supervised(folder: epath.Path) -> tuple[Config, dict[str, Any]]:
    """Reads a supervised run's config and its whole record, and refuses any other kind of run."""
    record = read_record(folder)
    if schema_of(record["config"]) is not Settings:
        raise InputError(
            f"{folder} holds a policy. Its ED is in {RESULTS_FILE}, and ed_jax.rl.load_policy "
            "opens it."
        )
    return completed(record["config"]), record


@contextlib.contextmanager
def claim(folder: epath.Path, record: Record) -> Iterator[Callable[[], None]]:
    """Takes a folder for an experiment, on all hosts, or refuses it untouched.

    Yields a function that raises if another run has since taken the folder over.
    """
    with contextlib.ExitStack() as stack:

        def take() -> Callable[[], None]:
            if not hosts.is_leader():
                return lambda: None
            check_reusable(folder, record)
            check = stack.enter_context(lock.exclusive(folder))
            check_reusable(folder, record)  # Another run may have finished meanwhile.
            if (folder / RESULTS_FILE).exists():
                finished_steps = read_record(folder)["config"]["train.steps"]
                if finished_steps < record.config.train.steps:
                    set_results_aside(folder)
            _write(folder, record)
            return check

        if len(set(hosts.gather_text(record.hash))) > 1:
            raise InputError("The hosts differ in their config or data; give all the same.")
        check = hosts.on_all_hosts(take)
        patience = 0 if storage.is_remote(folder) else _NFS_SECONDS
        if jax.process_count() > 1 and not hosts.is_shared(folder, patience):
            raise InputError(
                f"For some host, {folder} is not the folder that process 0 sees. Use a gs:// "
                "--workdir, or one on a file system that all hosts share."
            )
        yield check


def set_results_aside(folder: epath.Path) -> None:
    """Renames the `results.json` of a run that goes on, as that file marks it as finished."""
    path = folder / RESULTS_FILE
    if path.exists():
        path.replace(folder / f"results_at_step_{storage.read_json(path)['step']}.json")


def check_reusable(folder: epath.Path, record: Record) -> None:
    """Refuses a folder that holds anything but this experiment, or a shorter run of it."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"--workdir {folder} is a file; name a folder.")
    if not (folder / CONFIG_FILE).exists():
        _refuse_other_files(folder)
        return
    stored = read_record(folder)
    if schema_of(stored["config"]) is not type(record.config):
        raise InputError(f"{folder} holds another kind of run; choose another --workdir.")
    advice = "Choose another --workdir."
    if "init_from" in stored["config"]:
        advice = "Choose another --workdir; --config.init_from starts a new run from its weights."
    if retired := migrate.retired_options(stored):
        raise InputError(
            f"{folder} cannot resume, as it trained with {retired}, which is gone. {advice}"
        )
    different = _differences(stored, record)
    if record.config.train.steps > stored["config"]["train.steps"]:
        del different["train.steps"]
    if different:
        raise InputError(
            f"{folder} holds a different experiment. It differs in {_explain(different)} {advice}"
        )
    if changed := changed_code(stored, record.behaviour):
        raise InputError(
            f"{folder} holds a different experiment, which other code computed. It differs in "
            f"{', '.join(changed)}. {advice}"
        )


def _refuse_other_files(folder: epath.Path) -> None:
    logs = (".log", ".out", ".err")  # A scheduler may already have put the job's output here.
    others = [path for path in storage.visible_children(folder) if path.suffix not in logs]
    if others:
        raise InputError(
            f"{folder} holds other files ({others[0].name}) and no run; choose a new --workdir."
        )


@functools.cache
def _versions() -> dict[str, str]:
    """The versions of Python, and of the libraries that shape a result."""
    versions = {"ed_jax": ed_jax.__version__, "python": platform.python_version()}
    return versions | {name: importlib.metadata.version(name) for name in _PACKAGES}


def _write(folder: epath.Path, record: Record) -> None:
    devices = {"platform": record.devices[0].platform, "kind": record.devices[0].device_kind}
    is_new = not (folder / CONFIG_FILE).exists()
    content = {
        "format_version": FORMAT_VERSION,
        "calibrated": is_new or read_record(folder)["calibrated"],
        "config": dataclasses.asdict(record.config),
        "versions": _versions(),
        "devices": devices | {"count": len(record.devices), "processes": jax.process_count()},
        "behaviour": {"version": VERSION, "parts": record.behaviour},
        "dataset": {"fingerprint": record.fingerprint, **record.dataset},
    }
    storage.write_json(folder / CONFIG_FILE, content)
    if record.save_files:
        record.save_files(folder)
