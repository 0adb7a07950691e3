"""The hosts of a job: joining them, keeping them in agreement, and what Slurm gives each."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

import jax
import joblib
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from ed_jax import storage
from ed_jax.core.errors import InputError

Result = TypeVar("Result")
_MESSAGE_BYTES = 2048


def join_hosts(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    detect: bool = True,
) -> None:
    """Starts `jax.distributed` from the arguments, or where Slurm or Cloud TPU is detected.

    Call it before anything touches a device. On a single machine it does nothing.
    """
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if all(given):
        assert num_processes is not None and process_id is not None
        if not 0 <= process_id < num_processes:
            raise InputError(f"--process_id must lie in 0..{num_processes - 1}, not {process_id}.")
        port = str(coordinator).rpartition(":")[2]
        if not port.isdigit():
            raise InputError(f"--coordinator must be HOST:PORT, not {coordinator}.")
        jax.distributed.initialize(
            coordinator, num_processes, process_id, cluster_detection_method="deactivate"
        )
    elif any(given):
        raise InputError("Give all of --coordinator, --num_processes and --process_id, or none.")
    elif detect and in_cluster():
        jax.distributed.initialize(local_device_ids=local_device_ids())
    else:
        return
    _share_or_drop_the_compile_cache()


def _share_or_drop_the_compile_cache() -> None:
    """Turns JAX's compilation cache off, unless all hosts see it in one shared folder.

    JAX writes the cache from process 0 only. If that process alone found a program there, the
    others would wait for ever for its part of the autotuning, which XLA divides among them.
    """
    if jax.process_count() == 1:
        return
    folder = jax.config.values["jax_compilation_cache_dir"]
    enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    is_on_disk = folder and enabled and not storage.is_remote(folder)
    all_name_this_folder = set(gather_text(folder if is_on_disk else "")) == {folder}
    if all_name_this_folder:
        with contextlib.suppress(InputError):
            shared = is_shared(storage.as_path(folder), patience=0)
            jax.config.update("jax_enable_compilation_cache", shared)
    compilation_cache.reset_cache()


def is_shared(folder: epath.Path, patience: float) -> bool:
    """Returns whether all hosts see a file that the leader writes, within `patience` seconds."""
    token = gather_text(uuid.uuid4().hex)[0]
    path = folder / f".probe-{token}"
    on_all_hosts(lambda: storage.write_whole(path, token) if is_leader() else None)
    try:
        for _ in range(round(patience) + 1):
            seen = on_all_hosts(path.exists)
            if all(gather_text("seen" if seen else "")):
                return True
            time.sleep(min(patience, 1))
        return False
    finally:
        if is_leader():
            path.unlink(missing_ok=True)


def in_cluster() -> bool:
    """Returns whether this process is one of several tasks of `srun`, or is on Cloud TPU."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return True
    # `import jax` sets this where it finds TPU chips and their library, with no network use.
    on_tpu = os.environ.get("TPU_ML_PLATFORM") is not None
    platforms = os.environ.get("JAX_PLATFORMS") or "tpu"
    lists_several_workers = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    is_lone_machine = "TPU_SKIP_MDS_QUERY" in os.environ and not lists_several_workers
    return on_tpu and "tpu" in platforms and not is_lone_machine


def is_leader() -> bool:
    """Returns whether this is the process that writes files and prints."""
    return jax.process_index() == 0


def gather_text(text: str) -> list[str]:
    """Returns every host's text, on every host. Between hosts, a text is cut at 2,048 bytes."""
    if jax.process_count() == 1:
        return [text]
    padded = text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [bytes(row).rstrip(b"\0").decode(errors="ignore") for row in np.asarray(rows)]


def on_all_hosts(action: Callable[[], Result]) -> Result:
    """Runs `action` on every host. If one refuses, all do, and none is left waiting."""
    if jax.process_count() == 1:
        return action()
    refusal = ""
    try:
        result = action()
    except (InputError, OSError) as error:
        refusal = f"Process {jax.process_index()}: {error}"
    for message in gather_text(refusal):
        if message:
            raise InputError(message)
    return result


def _env_number(name: str) -> int:
    """Reads the number that ends an environment variable, or 0 if there is none.

    A count of GPUs may follow their type, as in `h100:2`.
    """
    match = re.search(r"(\d+)$", os.environ.get(name, ""))
    return int(match[1]) if match else 0


def tasks_on_this_node() -> int:
    """Returns the number of Slurm tasks on this node, which is 1 outside `srun`."""
    # Slurm lists the counts as in `4(x2),3`: two nodes with four tasks, and one with three.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    if counts:
        return counts[min(_env_number("SLURM_NODEID"), len(counts) - 1)]
    nodes = _env_number("SLURM_STEP_NUM_NODES") or _env_number("SLURM_NNODES") or 1
    return max(_env_number("SLURM_STEP_NUM_TASKS") // nodes, 1)


def local_device_ids() -> list[int] | None:
    """Returns the ids of this task's GPUs, or None to leave the choice to JAX.

    JAX takes the one numbered `SLURM_LOCALID`, which is right only for a task that sees all of its
    node's GPUs and should have one.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    tasks = tasks_on_this_node()
    on_node = _env_number("SLURM_GPUS_ON_NODE")
    per_task = _env_number("SLURM_GPUS_PER_TASK")
    visible = len(listed.split(",")) if listed else per_task or on_node
    if not visible:
        return None
    sees_only_its_share = visible == per_task or visible < on_node or (visible == 1 and not on_node)
    if sees_only_its_share or tasks == 1:
        return list(range(visible))
    if visible % tasks:
        raise InputError(
            f"{tasks} tasks cannot share this node's {visible} GPU(s) evenly. Start one task for "
            f"each node: srun --ntasks-per-node=1 --gpus-per-node={visible} ..."
        )
    share = visible // tasks
    first = _env_number("SLURM_LOCALID") * share
    return list(range(first, first + share))


def usable_cores() -> int:
    """Counts this process's cores, by its affinity, its container's quota and the other tasks."""
    allowed = int(joblib.cpu_count())
    on_node = _env_number("SLURM_CPUS_ON_NODE") or os.cpu_count() or allowed
    per_task = _env_number("SLURM_CPUS_PER_TASK") or on_node // tasks_on_this_node()
    return max(min(allowed, per_task), 1)


def check_cores() -> None:
    """Refuses a task that has far fewer cores than its job asked for.

    Some releases of Slurm do not pass sbatch's `--cpus-per-task` on to `srun`.
    """
    asked = _env_number("SLURM_CPUS_PER_TASK")
    cores = joblib.cpu_count()
    if cores <= 2 and asked > 2 * cores:
        raise InputError(
            f"The job asked for {asked} cores a task, but this one has {cores}, too few to read "
            f"data. Start it with: srun --cpus-per-task={asked} ... Or set data.workers."
        )
