"""Claiming a run's folder, and its `config.json`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
from etils import epath

from ed_jax import storage
from ed_jax.config._overrides import Config, completed, flatten, schema_of
from ed_jax.config._settings import RECIPE_UPDATES, Settings
from ed_jax.core.errors import InputError
from ed_jax.runs import _programs, hosts, identity, lock

if TYPE_CHECKING:
    from ed_jax.runs.trainer import Trainer

FORMAT_VERSION = 1
CONFIG_FILE, RESULTS_FILE = "config.json", "results.json"
_NFS_SECONDS = 65  # For up to a minute, NFS may tell a host that a new file does not exist.


def experiment_hash(experiment: "Trainer") -> str:
    """Names an experiment by its identity."""
    return identity.short_hash(_identity(experiment) | getattr(experiment, "as_given", {}))


def default_workdir(experiment: "Trainer") -> epath.Path:
    """The folder under `runs/` in which the same command finds the same run."""
    return storage.as_path(f"runs/{experiment.settings['name']}-{experiment_hash(experiment)}")


def read_record(folder: epath.Path) -> dict[str, Any]:
    """A run's `config.json`."""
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
    return record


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


def _near_miss(experiment: "Trainer") -> str:
    """Says why a default folder is new, if an earlier run differs only in how its data is read."""
    for path in sorted(storage.as_path("runs").glob(f"*/{CONFIG_FILE}")):
        with contextlib.suppress(InputError):
            record = read_record(path.parent)
            stored = flatten(record["config"])
            if all(
                stored.get(key) == experiment.settings.get(key) for key in ("name", "data.path")
            ):
                defining = identity.identity(stored, record["dataset"]["fingerprint"])
                different = identity.differences(defining, _identity(experiment))
                if different and all(
                    key == "data.resize" or key.endswith(" data") for key in different
                ):
                    return f"This starts anew: {path.parent} differs in {_explain(different)}"
    return ""


def _explain(different: dict[str, str]) -> str:
    text = "; ".join(different.values()) + "."
    if "data.resize" in different:
        text += " A run whose images were cropped goes on with --config.data.resize=crop."
    if "the train data" in different:
        text += " Either the data has changed, or it is now read otherwise: see docs/data.md."
    return text


def classifier_config(folder: epath.Path) -> Config:
    """A supervised run's config, with keys that it lacks at their defaults."""
    stored = read_record(folder)["config"]
    if schema_of(stored) is not Settings:
        raise InputError(
            f"{folder} holds a policy. Its ED is in {RESULTS_FILE}, and ed_jax.rl.load_policy "
            "opens it."
        )
    return completed(stored)


@contextlib.contextmanager
def claim(folder: epath.Path, experiment: "Trainer") -> Iterator[Callable[[], None]]:
    """Takes a folder for an experiment, on all hosts, or refuses it untouched.

    Yields a function that raises if another run has since taken the folder over.
    """
    with contextlib.ExitStack() as stack:

        def take() -> Callable[[], None]:
            if not hosts.is_leader():
                return lambda: None
            _check_reusable(folder, experiment)
            check = stack.enter_context(lock.exclusive(folder))
            _check_reusable(folder, experiment)  # Another run may have finished meanwhile.
            finished = (folder / RESULTS_FILE).exists()
            if finished and read_record(folder)["config"]["train"]["steps"] < experiment.steps:
                _set_results_aside(folder)
            storage.write_json(folder / CONFIG_FILE, _record(experiment, folder))
            experiment.save_extras(folder)
            return check

        if len(set(hosts.gather_text(experiment_hash(experiment)))) > 1:
            raise InputError("The hosts differ in their config or data; give all the same.")
        check = hosts.on_all_hosts(take)
        _check_shared(folder)
        yield check


def _set_results_aside(folder: epath.Path) -> None:
    """Before a run goes on: `results.json` would mark it as finished."""
    path = folder / RESULTS_FILE
    if path.exists():
        path.replace(folder / f"results_at_step_{storage.read_json(path)['step']}.json")


def _identity(experiment: "Trainer") -> dict[str, Any]:
    return identity.identity(experiment.settings, experiment.fingerprint)


def _check_reusable(folder: epath.Path, experiment: "Trainer") -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"--workdir {folder} is a file; name a folder.")
    if not (folder / CONFIG_FILE).exists():
        # A scheduler may already have put the job's output here.
        others = [
            p for p in storage.visible_children(folder) if p.suffix not in (".log", ".out", ".err")
        ]
        if others:
            raise InputError(
                f"{folder} holds other files ({others[0].name}) and no run; choose a new --workdir."
            )
        return
    record = read_record(folder)
    if schema_of(record["config"]) is not schema_of(experiment.settings):
        raise InputError(f"{folder} holds another kind of run; choose another --workdir.")
    stored = identity.identity(flatten(record["config"]), record["dataset"]["fingerprint"])
    different = identity.differences(stored, _identity(experiment))
    programs = getattr(experiment, "programs", {})
    different |= {name: name for name in _programs.changed(record.get("programs", {}), programs)}
    if experiment.steps > stored["train.steps"]:
        del different["train.steps"]
    if different:
        inherit = "; --config.init_from starts a new run from its weights"
        raise InputError(
            f"{folder} holds a different experiment. It differs in {_explain(different)} "
            f"Choose another --workdir{inherit if 'init_from' in stored else ''}."
        )


def _check_shared(folder: epath.Path) -> None:
    patience = 0 if storage.is_remote(folder) else _NFS_SECONDS
    if jax.process_count() > 1 and not hosts._is_shared(folder, patience):
        raise InputError(
            f"For some host, {folder} is not the folder that process 0 sees. Use a gs:// "
            "--workdir, or one on a file system that all hosts share."
        )


def _record(experiment: "Trainer", folder: epath.Path) -> dict[str, Any]:
    devices, config = experiment.mesh.devices.ravel(), completed(experiment.settings).to_dict()
    if (folder / CONFIG_FILE).exists():  # Keys that a run predates stay out: see `_earlier.py`.
        stored = flatten(read_record(folder)["config"])
        for key in {key for update in RECIPE_UPDATES for key in update} - stored.keys():
            section, name = key.split(".")
            config.get(section, {}).pop(name, None)
    return {
        "format_version": FORMAT_VERSION,
        "config": config,
        "versions": _programs.versions(),
        "devices": {
            "platform": devices[0].platform,
            "kind": devices[0].device_kind,
            "count": len(devices),
            "processes": jax.process_count(),
        },
        "programs": getattr(experiment, "programs", {}),
        "dataset": {"fingerprint": experiment.fingerprint, **experiment.describe_data()},
    }
