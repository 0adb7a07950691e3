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
_DAMAGE = (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError)
_DAMAGE_CODES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION")
_ONE_SAVE = threading.Lock()  # Orbax numbers a process's saves with one counter.


class TrainState(NamedTuple):
    """All that a step changes."""

    step: jax.Array
    variables: dict[str, Any]
    opt_state: PyTree


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Only `signals.poll` may ask: with two counts, the hosts would lose a signal."""
        return False


class _Checksums(dict[str, int]):
    """Checksums that are computed when they are written as JSON, which is in the background."""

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

    def latest_step(self) -> int | None:
        """That of the last checkpoint, or None if there is none."""
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState, progress: dict[str, Any]) -> None:
        """Returns once the arrays are copied, and writes them in the background."""
        parts = {"variables": state.variables, "optimizer": _numbered(state), "progress": progress}
        sums = _Checksums(parts) if hosts.is_leader() else {}  # Only the leader writes JSON.
        items = ocp.args.Composite(
            variables=ocp.args.StandardSave(state.variables),
            optimizer=ocp.args.StandardSave(parts["optimizer"]),
            progress=ocp.args.JsonSave(progress | {"checksums": sums}),
        )
        with self._saving(), _ONE_SAVE:
            self._manager.save(step, args=items, force=True)
            if threading.current_thread() is not threading.main_thread():
                self._manager.wait_until_finished()

    def restore(self, step: int, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """The state and progress at a step, with the structure and sharding of `like`."""
        items = ocp.args.Composite(
            variables=ocp.args.StandardRestore(like.variables),
            optimizer=ocp.args.StandardRestore(_numbered(like)),
            progress=ocp.args.JsonRestore(),
        )
        with _opening(self._folder / str(step)):
            restored = self._manager.restore(step, args=items)
        sums = restored["progress"].pop("checksums", None)
        for name in ("progress", "variables", "optimizer"):
            _verify(self._folder / str(step), name, restored[name], sums)
        arrays = restored["optimizer"]
        leaves = [arrays[name] for name in sorted(arrays) if name.isdigit()]
        opt_state = jax.tree.unflatten(jax.tree.structure(like.opt_state), leaves)
        count = jax.make_array_from_process_local_data(like.step.sharding, np.array(step, np.int32))
        return TrainState(count, restored["variables"], opt_state), restored["progress"]

    def wait(self) -> None:
        """Returns once every checkpoint is written."""
        with self._saving():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits likewise, and ends the writing threads."""
        with self._saving():
            self._manager.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # Tensorstore reports a full disk as ValueError.
            raise OSError(
                f"Cannot write a checkpoint in {self._folder} ({_reason(error)}). Earlier ones are "
                "intact: make room, and run the same command again."
            ) from error


def saved_steps(workdir: epath.Path) -> list[int]:
    """The steps of the complete checkpoints, in order."""
    folder = workdir / FOLDER
    children = (
        [child for child in folder.iterdir() if child.name.isdigit()] if folder.exists() else []
    )
    return sorted(int(child.name) for child in children if ocp.utils.is_checkpoint_finalized(child))


def choose_step(workdir: epath.Path, step: int | None = None) -> int:
    """`step` if it was kept, or the last one for None."""
    steps = saved_steps(workdir)
    if not steps:
        raise InputError(f"{workdir} has no checkpoint yet; let its run reach checkpoint.every.")
    if step is not None and step not in steps:
        raise InputError(f"{workdir} has no checkpoint at step {step}; it has {steps}.")
    return steps[-1] if step is None else step


def placed(shapes: PyTree, sharding: jax.sharding.Sharding | None = None) -> PyTree:
    """Shapes with a sharding to restore to; by default the first local device."""
    sharding = sharding or jax.device_put(0, jax.local_devices()[0]).sharding
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def read_variables(workdir: epath.Path, step: int, like: PyTree) -> PyTree:
    """The variables alone. `like` gives their shapes and their sharding."""
    path = workdir / FOLDER / str(step)
    with _opening(path), ocp.StandardCheckpointer() as checkpointer:
        variables = checkpointer.restore(path / "variables", like)
        sums = json.loads((path / "progress/metadata").read_bytes()).get("checksums")
    _verify(path, "variables", variables, sums)
    return variables


def _checksum(name: str, part: Any) -> int:
    if name == "progress":
        return zlib.crc32(json.dumps(part, sort_keys=True).encode())
    total = 0
    for x in jax.tree.leaves(part):
        total = zlib.crc32(np.ascontiguousarray(x).ravel().view(np.uint8).data, total)
    return total


def _verify(path: epath.Path, name: str, part: Any, sums: dict[str, int] | None) -> None:
    """A checkpoint without checksums passes."""
    whole = all(
        getattr(x, "is_fully_replicated", True) or x.is_fully_addressable
        for x in jax.tree.leaves(part)
    )
    if sums is not None and whole and sums.get(name) != _checksum(name, part):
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
) -> tuple[Checkpoints, int, TrainState, dict[str, Any]]:
    """The last sound checkpoint, or step 0. Damaged ones after it are moved to `damaged/`."""
    checkpoints, damaged = Checkpoints(workdir, keep), dict[int, _DamagedError]()
    with contextlib.ExitStack() as stack:
        stack.callback(checkpoints.close)
        for step in sorted(checkpoints._manager.all_steps(), reverse=True):
            try:
                state, progress = checkpoints.restore(step, like)
                break
            except _DamagedError as error:
                damaged[step] = error
        else:
            if damaged:
                raise damaged[max(damaged)]
            step, state, progress = 0, like, {}
        if not damaged:
            stack.pop_all()
            return checkpoints, step, state, progress

    def set_aside() -> None:
        for number in damaged if hosts.is_leader() else ():
            target = workdir / "damaged" / f"{number}_{time.time_ns()}"
            target.parent.mkdir(exist_ok=True)
            (workdir / FOLDER / str(number)).rename(target)
            print(
                f"Checkpoint {number} is damaged, and now in {target}.", file=sys.stderr, flush=True
            )

    hosts.on_all_hosts(set_aside)
    return Checkpoints(workdir, keep), step, state, progress


def _numbered(state: TrainState) -> dict[str, jax.Array]:
    """Names arrays by position, since optax is free to rearrange the tuples around them."""
    arrays = {f"{i:06d}": leaf for i, leaf in enumerate(jax.tree.leaves(state.opt_state))}
    return arrays or {"step": state.step}  # Plain SGD has none, and orbax saves no empty tree.


@contextlib.contextmanager
def _opening(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises bare `Exception`s for unreadable arrays.
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        text = " ".join(map(str, causes))
        if "RESOURCE_EXHAUSTED" in text or any(isinstance(c, MemoryError) for c in causes):
            raise MemoryError(f"{path} does not fit in memory.") from error
        if any(isinstance(c, _DAMAGE) for c in causes) or any(c in text for c in _DAMAGE_CODES):
            raise _damaged(path, _reason(error)) from error
        raise InputError(
            f"Cannot read {path} ({_reason(causes[-1])}). Nothing was changed: remove that cause, "
            "and run the same command again."
        ) from error


def _reason(error: BaseException) -> str:
    return " ".join(str(error).split(" [", 1)[0].split())[:300]
