"""Claiming a run's folder, and its `config.json`."""

import contextlib
import importlib.metadata
import platform
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath

import ed_jax
from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.training import fine_tuning, hosts, identity, lock
from ed_jax.training.config import default_config, flatten, override
from ed_jax.training.experiment import Experiment

FORMAT_VERSION = 1
CONFIG_FILE, RESULTS_FILE = "config.json", "results.json"
_PROBE_FILE = ".probe"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def experiment_hash(experiment: Experiment) -> str:
    return identity.short_hash(_identity(experiment))


def default_workdir(experiment: Experiment) -> epath.Path:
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


@contextlib.contextmanager
def claim(folder: epath.Path, experiment: Experiment) -> Iterator[Callable[[], None]]:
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
            if experiment.start:
                experiment.start.pretrained.save_description(folder / fine_tuning.FOLDER)
            return check

        if len(set(hosts.gather_text(experiment_hash(experiment)))) > 1:
            raise InputError("The hosts differ in their config or data; give all the same.")
        check = hosts.together(take)
        _check_shared(folder)
        yield check


def _identity(experiment: Experiment) -> dict[str, Any]:
    return identity.identity(experiment.settings, experiment.fingerprint)


def _check_reusable(folder: epath.Path, experiment: Experiment) -> None:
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
    stored = identity.identity(flatten(record["config"]), record["dataset"]["fingerprint"])
    different = identity.differences(stored, _identity(experiment))
    if experiment.steps > stored["train.steps"]:
        del different["train.steps"]
    if keys := "; ".join(different.values()):
        raise InputError(
            f"{folder} holds a different experiment. It differs in {keys}. "
            "Choose another --workdir; --config.init_from starts a new run from its weights."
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


def _record(experiment: Experiment) -> dict[str, Any]:
    dataset = experiment.dataset
    devices = experiment.plan.mesh.devices.ravel()
    return {
        "format_version": FORMAT_VERSION,
        "config": override(default_config(), experiment.settings).to_dict(),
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
        "dataset": {
            "examples": {name: len(source) for name, source in dataset.splits.items()},
            "fingerprint": experiment.fingerprint,
            "input_shape": experiment.example.shape[1:],
            "input_dtype": str(experiment.example.dtype),
            "num_classes": dataset.num_classes,
            "class_names": dataset.class_names,
        },
    }
