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
CONFIG_FILE, RESULTS_FILE = "config.json", "results.json"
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
    """Data and weights count by their content, so they can move, but not change."""
    schema = schema_of(settings)
    keys, values = declared(schema), {**settings, **schema.without_effect(settings)}
    if values.get("model.pretrained"):
        values |= {key: keys[key].default for key in ARCHITECTURE_KEYS}
    defining = {k: v for k, v in values.items() if not (k in keys and keys[k].operational)}
    return defining | {
        name if name.startswith("the ") else f"the {name} data": digest
        for name, digest in fingerprint.items()
    }


def short_hash(values: Mapping[str, Any]) -> str:
    """Names some dotted keys. Those at their first default are left out, as are new ones then."""
    defaults = migrate.first_defaults(schema_of(values))
    changed = {
        key: [float(x) for x in value] if isinstance(value, tuple) else value
        for key, value in {**values, **migrate.hashed_too(values)}.items()
        if key not in defaults or value != defaults[key]
    }
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:10]


def _differences(stored: Mapping[str, Any], record: Record) -> dict[str, str]:
    """A description of each way in which a stored run is another experiment."""
    old, new = _identity(stored["config"], stored["dataset"]["fingerprint"]), record.identity
    different = [key for key in sorted({*old, *new}) if old.get(key) != new.get(key)]
    same_splits = not {f"the {name} data" for name in ("train", "validation", "test")} & {
        *different
    }
    idle = {  # These keys act only through something that is the same here.
        "data.split": same_splits,
        "data.stratify": same_splits,
        "data.distinct_names": "the prompt data" not in different,
        "augment.crop_sampler": not new.get("augment.inception_crop"),
    }
    different = [key for key in different if not idle.get(key)]
    return {
        key: key
        if key.startswith("the ")
        else f"{key} ({old.get(key)!r} there, {new.get(key)!r} here)"
        for key in different
    }


def _explain(different: Mapping[str, str]) -> str:
    text = "; ".join(different.values()) + "."
    if "data.resize" in different:
        text += " A run whose images were cropped goes on with --config.data.resize=crop."
    if changed := [key for key in different if key in migrate.FIRST_DEFAULTS]:
        text += f" To go on with it, set {' and '.join(changed)} as there."
    elif "the train data" in different:
        text += " Either the data has changed, or it is now read otherwise: see docs/data.md."
    return text


def changed_code(stored: Mapping[str, Any], given: Behaviour) -> list[str]:
    """The parts of a stored run's code that compute something else now."""
    same_device = stored.get("devices", {}).get("kind") == jax.local_devices()[0].device_kind
    return changed_parts(stored.get("behaviour", {}), given, same_device)


def default_workdir(record: Record) -> tuple[epath.Path, str]:
    """The folder under `runs/` in which the same command and code find the same run, and a note.

    After an edit of the code that is `NAME-HASH-2`, and so on.
    """
    first, note = _folder_by_settings(record)
    folder, number = first, 1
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
    """If the folder is new, the note names a run that differs only in how its data is read."""
    name, settings, note = record.config.name, flatten(record.config), ""
    folder = storage.as_path(f"runs/{name}-{record.hash}")
    for path in () if folder.exists() else sorted(folder.parent.glob(f"*/{CONFIG_FILE}")):
        with contextlib.suppress(InputError):
            stored = read_record(path.parent)
            if stored["config"]["name"] != name or stored["retired"]:
                continue
            different = _differences(stored, record)
            if not different and path.parent.name.rpartition("-")[0] == name:
                return path.parent, ""  # Its name is from another default that changes nothing.
            reading = ("data.resize", *migrate.FIRST_DEFAULTS)
            near = all(key in reading or key.endswith(" data") for key in different)
            if (
                different
                and near
                and stored["config"].get("data.path") == settings.get("data.path")
            ):
                note = f"This starts anew: {path.parent} differs in {_explain(different)}"
    return folder, note


def read_record(folder: epath.Path) -> dict[str, Any]:
    """A run's `config.json` in today's form, in which `config` has dotted keys."""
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
    if lacking := _lacking(record):
        raise InputError(
            f"{path} is damaged, as it has no sound {lacking}; restore it from a copy."
        )
    return migrate.upgrade_record(record)


def _lacking(record: dict[str, Any]) -> str:
    config, dataset = record["config"], record["dataset"]
    if not isinstance(config, dict) or not isinstance(config.get("train"), dict):
        return "config"
    kinds: dict[str, type] = {"fingerprint": dict}
    if schema_of(config) is Settings:
        kinds |= {"input_shape": list, "input_dtype": str, "num_classes": int, "class_names": list}
    own = dataset if isinstance(dataset, dict) else {}
    return next(
        (f"dataset.{k}" for k, kind in kinds.items() if not isinstance(own.get(k), kind)), ""
    )


def read_supervised(folder: epath.Path) -> tuple[Config, dict[str, Any]]:
    """A supervised run's config and record."""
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
            finished = (folder / RESULTS_FILE).exists()
            if (
                finished
                and read_record(folder)["config"]["train.steps"] < record.config.train.steps
            ):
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
    """Before a run goes on: `results.json` would mark it as finished."""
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
        logs = (".log", ".out", ".err")  # A scheduler may already have put the job's output here.
        if others := [p for p in storage.visible_children(folder) if p.suffix not in logs]:
            raise InputError(
                f"{folder} holds other files ({others[0].name}) and no run; choose a new --workdir."
            )
        return
    stored = read_record(folder)
    if schema_of(stored["config"]) is not type(record.config):
        raise InputError(f"{folder} holds another kind of run; choose another --workdir.")
    inherit = "; --config.init_from starts a new run from its weights"
    advice = f"Choose another --workdir{inherit if 'init_from' in stored['config'] else ''}."
    if retired := ", ".join(f"{key}={value}" for key, value in stored["retired"].items()):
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


@functools.cache
def _versions() -> dict[str, str]:
    """The versions of Python, and of the libraries that shape a result."""
    versions = {"ed_jax": ed_jax.__version__, "python": platform.python_version()}
    return versions | {name: importlib.metadata.version(name) for name in _PACKAGES}


def _write(folder: epath.Path, record: Record) -> None:
    devices = {"platform": record.devices[0].platform, "kind": record.devices[0].device_kind}
    content = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(record.config),
        "versions": _versions(),
        "devices": devices | {"count": len(record.devices), "processes": jax.process_count()},
        "behaviour": {"version": VERSION, "parts": record.behaviour},
        "dataset": {"fingerprint": record.fingerprint, **record.dataset},
    }
    storage.write_json(folder / CONFIG_FILE, content)
    if record.save_files:
        record.save_files(folder)
