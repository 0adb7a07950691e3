"""Asynchronous orbax checkpoints, which restore on any number of devices.

`checkpoints/STEP/` holds `variables` (parameters and BatchNorm statistics), `optimizer`
(the optax state's arrays, in order) and `progress` (JSON: metrics not yet logged, and a
checksum of each of the three).
"""

import contextlib
import json
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree
from ed_jax.runs import hosts

FOLDER = "checkpoints"
# How Python and tensorstore report a file that is missing, cut short or garbled.
_DAMAGE_ERRORS = (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError)
_DAMAGE_CODES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION")
_SAVE_LOCK = threading.Lock()  # Orbax numbers a process's saves with one counter.


class TrainState(NamedTuple):
    """Everything that a training step changes."""

    step: jax.Array
    variables: dict[str, Any]
    opt_state: PyTree


class Restored(NamedTuple):
    """The content of a checkpoint. `progress` is the JSON that was saved beside the state."""

    step: int
    state: TrainState
    progress: dict[str, Any]


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Keeps orbax from asking JAX about preemption, which only `signals.poll` may do.

        If both asked, each with a count of its own, the hosts would lose a signal.
        """
        return False


class _Checksums(dict[str, int]):
    """A dict of checksums that puts off computing them, so that training need not wait.

    It holds zeros at first. Orbax's background thread writes it as JSON, and so calls `items`.
    """

    def __init__(self, parts: dict[str, Any]) -> None:
        super().__init__(dict.fromkeys(parts, 0))
        self._parts = jax.device_get(parts)  # The next step reuses the devices' buffers.

    def items(self) -> Any:
        return [(name, _checksum(name, part)) for name, part in self._parts.items()]


class Checkpoints:
    """A run's checkpoints. An old one is deleted only once a newer one is complete."""

    def __init__(self, workdir: epath.Path, keep: int) -> None:
        self._folder = workdir / FOLDER
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep or None,
            cleanup_tmp_directories=True,
            save_decision_policy=ocp.checkpoint_managers.FixedIntervalPolicy(1),
        )
        with _opening(self._folder):
            self._manager = _Manager(self._folder, options=options)

    def all_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in order."""
        return sorted(self._manager.all_steps())

    def latest_step(self) -> int | None:
        """Returns the step of the last checkpoint, or None if there is none."""
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState, progress: dict[str, Any]) -> None:
        """Returns once the arrays are copied, and writes them in the background."""
        optimizer = _optimizer_arrays(state)
        parts = {"variables": state.variables, "optimizer": optimizer, "progress": progress}
        checksums = _Checksums(parts) if hosts.is_leader() else {}  # Only the leader writes JSON.
        items = ocp.args.Composite(
            variables=ocp.args.StandardSave(state.variables),
            optimizer=ocp.args.StandardSave(optimizer),
            progress=ocp.args.JsonSave(progress | {"checksums": checksums}),
        )
        with self._explaining_write_errors(), _SAVE_LOCK:
            self._manager.save(step, args=items, force=True)
            if threading.current_thread() is not threading.main_thread():
                self._manager.wait_until_finished()

    def restore(self, step: int, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """Reads the state and the progress at a step, with the structure and sharding of `like`."""
        items = ocp.args.Composite(
            variables=ocp.args.StandardRestore(like.variables),
            optimizer=ocp.args.StandardRestore(_optimizer_arrays(like)),
            progress=ocp.args.JsonRestore(),
        )
        path = self._folder / str(step)
        with _opening(path):
            restored = self._manager.restore(step, args=items)
        checksums = restored["progress"].pop("checksums", None)
        for name in ("progress", "variables", "optimizer"):
            _verify(path, name, restored[name], checksums)

        arrays = restored["optimizer"]
        leaves = [arrays[name] for name in sorted(arrays) if name.isdigit()]
        opt_state = jax.tree.unflatten(jax.tree.structure(like.opt_state), leaves)
        step_array = jax.make_array_from_process_local_data(
            like.step.sharding, np.array(step, np.int32)
        )
        return TrainState(step_array, restored["variables"], opt_state), restored["progress"]

    def wait(self) -> None:
        """Returns once every checkpoint is written."""
        with self._explaining_write_errors():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits until every checkpoint is written, and ends the writing threads."""
        with self._explaining_write_errors():
            self._manager.close()

    @contextlib.contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # Tensorstore reports a full disk as ValueError.
            raise OSError(
                f"Cannot write a checkpoint in {self._folder} ({_reason(error)}). Earlier ones are "
                "intact: make room, and run the same command again."
            ) from error


def saved_steps(workdir: epath.Path) -> list[int]:
    """Returns the steps of a run's complete checkpoints, in order."""
    folder = workdir / FOLDER
    if not folder.exists():
        return []
    numbered = [child for child in folder.iterdir() if child.name.isdigit()]
    return sorted(int(child.name) for child in numbered if ocp.utils.is_checkpoint_finalized(child))


def choose_step(workdir: epath.Path, step: int | None = None) -> int:
    """Returns `step` after checking that it has a checkpoint, or the last such step for None."""
    steps = saved_steps(workdir)
    if not steps:
        raise InputError(f"{workdir} has no checkpoint yet; let its run reach checkpoint.every.")
    if step is not None and step not in steps:
        raise InputError(f"{workdir} has no checkpoint at step {step}; it has {steps}.")
    return steps[-1] if step is None else step


def placed(shapes: PyTree, sharding: jax.sharding.Sharding | None = None) -> PyTree:
    """Gives shapes the sharding to restore to, which is by default the first local device."""
    sharding = sharding or jax.device_put(0, jax.local_devices()[0]).sharding
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def read_variables(workdir: epath.Path, step: int, like: PyTree) -> PyTree:
    """Reads only the variables of a checkpoint. `like` gives their shapes and their sharding."""
    path = workdir / FOLDER / str(step)
    with _opening(path), ocp.StandardCheckpointer() as checkpointer:
        variables = checkpointer.restore(path / "variables", like)
        checksums = json.loads((path / "progress/metadata").read_bytes()).get("checksums")
    _verify(path, "variables", variables, checksums)
    return variables


def _checksum(name: str, part: Any) -> int:
    if name == "progress":
        return zlib.crc32(json.dumps(part, sort_keys=True).encode())
    total = 0
    for x in jax.tree.leaves(part):
        total = zlib.crc32(np.ascontiguousarray(x).ravel().view(np.uint8).data, total)
    return total


def _verify(path: epath.Path, name: str, part: Any, checksums: dict[str, int] | None) -> None:
    """Checks a part against its checksum, if the checkpoint has one and this host has all of it."""
    is_on_this_host = all(
        getattr(x, "is_fully_replicated", True) or x.is_fully_addressable
        for x in jax.tree.leaves(part)
    )
    if checksums is not None and is_on_this_host and checksums.get(name) != _checksum(name, part):
        raise _damaged(path, f"the checksum of its {name} is wrong")


class _DamagedError(InputError):
    """A checkpoint's files are not as they were written."""


def _damaged(path: epath.Path, reason: str) -> _DamagedError:
    return _DamagedError(
        f"Cannot read {path}, which is damaged ({reason}). Restore it from a copy, or move it away "
        "to go on from the checkpoint before, or from the start."
    )


def restore_latest(
    workdir: epath.Path, keep: int, like: TrainState
) -> tuple[Checkpoints, Restored]:
    """Opens a run's checkpoints, and restores the last sound one, or else gives `like` at step 0.

    Damaged checkpoints after the sound one are moved to `damaged/`. If all are damaged, it raises.
    """
    checkpoints = Checkpoints(workdir, keep)
    with contextlib.ExitStack() as stack:
        stack.callback(checkpoints.close)
        restored, damaged_steps = _restore_last_sound(checkpoints, like)
        if not damaged_steps:
            stack.pop_all()  # The caller closes them.
            return checkpoints, restored
    hosts.on_all_hosts(lambda: _set_aside(workdir, damaged_steps))
    return Checkpoints(workdir, keep), restored  # Opened anew, they list no damaged step.


def _restore_last_sound(checkpoints: Checkpoints, like: TrainState) -> tuple[Restored, list[int]]:
    """Returns the last sound checkpoint, and the steps of the damaged ones after it."""
    errors: dict[int, _DamagedError] = {}
    for step in reversed(checkpoints.all_steps()):
        try:
            state, progress = checkpoints.restore(step, like)
        except _DamagedError as error:
            errors[step] = error
        else:
            return Restored(step, state, progress), list(errors)
    if errors:
        raise errors[max(errors)]
    return Restored(0, like, {}), []


def _set_aside(workdir: epath.Path, damaged_steps: list[int]) -> None:
    if not hosts.is_leader():
        return
    for step in damaged_steps:
        target = workdir / "damaged" / f"{step}_{time.time_ns()}"
        target.parent.mkdir(exist_ok=True)
        (workdir / FOLDER / str(step)).rename(target)
        print(f"Checkpoint {step} is damaged, and now in {target}.", file=sys.stderr, flush=True)


def _optimizer_arrays(state: TrainState) -> dict[str, jax.Array]:
    """Names the optimiser's arrays by position, as optax may rearrange the tuples around them."""
    arrays = {f"{i:06d}": leaf for i, leaf in enumerate(jax.tree.leaves(state.opt_state))}
    return arrays or {"step": state.step}  # Plain SGD has none, and orbax saves no empty tree.


@contextlib.contextmanager
def _opening(path: epath.Path) -> Iterator[None]:
    """Sorts the errors of reading into a lack of memory, damaged files, and any other cause."""
    try:
        yield
    except Exception as error:  # Orbax raises bare `Exception`s for unreadable arrays.
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        text = " ".join(map(str, causes))
        if "RESOURCE_EXHAUSTED" in text or any(isinstance(x, MemoryError) for x in causes):
            raise MemoryError(f"{path} does not fit in memory.") from error
        python_reports_damage = any(isinstance(x, _DAMAGE_ERRORS) for x in causes)
        tensorstore_reports_damage = any(code in text for code in _DAMAGE_CODES)
        if python_reports_damage or tensorstore_reports_damage:
            raise _damaged(path, _reason(error)) from error
        raise InputError(
            f"Cannot read {path} ({_reason(causes[-1])}). Nothing was changed: remove that cause, "
            "and run the same command again."
        ) from error


def _reason(error: BaseException) -> str:
    """Shortens an error's message to one line, without the details that follow in brackets."""
    message = str(error).partition(" [")[0]
    return " ".join(message.split())[:300]
