"""Claiming a run's folder, and its `config.json`."""

import contextlib
import importlib.metadata
import platform
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

import ed_jax
from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.training import hosts, identity, lock
from ed_jax.training.config import default_config, flatten, override
from ed_jax.training.defaults import defaults_for, is_ppo

FORMAT_VERSION = 1
CONFIG_FILE, RESULTS_FILE = "config.json", "results.json"
_PROBE_FILE = ".probe"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


class Recorded(Protocol):
    """What a run folder needs to know of an experiment, supervised or not."""

    @property
    def settings(self) -> dict[str, Any]: ...
    @property
    def fingerprint(self) -> dict[str, str]: ...
    @property
    def mesh(self) -> Mesh: ...
    @property
    def steps(self) -> int: ...
    @property
    def eval_every(self) -> int: ...
    @property
    def log_every(self) -> int: ...
    @property
    def tensorboard(self) -> bool: ...
    @property
    def checkpoint_every(self) -> int: ...
    @property
    def checkpoint_keep(self) -> int: ...

    def describe_data(self) -> dict[str, Any]:
        """What it takes to rebuild the model without the data."""

    def save_extras(self, folder: epath.Path) -> None:
        """Writes any further files that it takes."""


def experiment_hash(experiment: Recorded) -> str:
    return identity.short_hash(_identity(experiment))


def default_workdir(experiment: Recorded) -> epath.Path:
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
    return record


def classifier_config(folder: epath.Path) -> ConfigDict:
    """A supervised run's config, with keys that it lacks at their defaults."""
    stored = read_record(folder)["config"]
    if is_ppo(stored):
        raise InputError(
            f"{folder} holds a policy. Its ED is in {RESULTS_FILE}, and ed_jax.rl.load_policy "
            "opens it."
        )
    return override(default_config(), flatten(stored))


@contextlib.contextmanager
def claim(folder: epath.Path, experiment: Recorded) -> Iterator[Callable[[], None]]:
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
            storage.write_json(folder / CONFIG_FILE, _record(experiment))
            experiment.save_extras(folder)
            return check

        if len(set(hosts.gather_text(experiment_hash(experiment)))) > 1:
            raise InputError("The hosts differ in their config or data; give all the same.")
        check = hosts.together(take)
        _check_shared(folder)
        yield check


def _identity(experiment: Recorded) -> dict[str, Any]:
    return identity.identity(experiment.settings, experiment.fingerprint)


def _check_reusable(folder: epath.Path, experiment: Recorded) -> None:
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
    if is_ppo(record["config"]) != is_ppo(experiment.settings):
        raise InputError(f"{folder} holds another kind of run; choose another --workdir.")
    stored = identity.identity(flatten(record["config"]), record["dataset"]["fingerprint"])
    different = identity.differences(stored, _identity(experiment))
    if experiment.steps > stored["train.steps"]:
        del different["train.steps"]
    if keys := "; ".join(different.values()):
        inherit = "; --config.init_from starts a new run from its weights"
        raise InputError(
            f"{folder} holds a different experiment. It differs in {keys}. "
            f"Choose another --workdir{inherit if 'init_from' in stored else ''}."
        )


def _check_shared(folder: epath.Path) -> None:
    """Has every host read back what the first one has just written."""
    if jax.process_count() == 1:
        return
    path, token = folder / _PROBE_FILE, hosts.gather_text(uuid.uuid4().hex)[0]

    def read_back() -> None:
        if not path.exists() or path.read_text() != token:
            raise InputError(
                f"{folder} is not the folder that process 0 sees. Use a gs:// --workdir, or one "
                "on a file system that all hosts share."
            )

    hosts.together(lambda: storage.write_whole(path, token) if hosts.is_leader() else None)
    try:
        hosts.together(read_back)
    finally:
        if hosts.is_leader():
            path.unlink(missing_ok=True)


def _record(experiment: Recorded) -> dict[str, Any]:
    devices = experiment.mesh.devices.ravel()
    return {
        "format_version": FORMAT_VERSION,
        "config": override(defaults_for(experiment.settings), experiment.settings).to_dict(),
        "versions": {
            "ed_jax": ed_jax.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _PACKAGES},
        },
        "devices": {
            "platform": devices[0].platform,
            "kind": devices[0].device_kind,
            "count": len(devices),
            "processes": jax.process_count(),
        },
        "dataset": {"fingerprint": experiment.fingerprint, **experiment.describe_data()},
    }
