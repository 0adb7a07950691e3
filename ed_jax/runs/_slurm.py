"""What a task of `srun` may use, by Slurm's environment variables."""

import os
import re

import joblib

from ed_jax.core.errors import InputError


def _number(name: str) -> int:
    """0 if it is unset. A count of GPUs may follow their type, as in `h100:2`."""
    found = re.search(r"(\d+)$", os.environ.get(name, ""))
    return int(found[1]) if found else 0


def tasks_on_this_node() -> int:
    """From a list such as `4(x2),3`. Outside `srun` it is 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    if counts:
        return counts[min(_number("SLURM_NODEID"), len(counts) - 1)]
    nodes = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or 1
    return max(_number("SLURM_STEP_NUM_TASKS") // nodes, 1)


def local_device_ids() -> list[int] | None:
    """This task's GPUs, or None to leave the choice to JAX.

    JAX takes the one numbered `SLURM_LOCALID`, which is right only for a task that sees all of its
    node's GPUs and should have one.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    tasks, on_node = tasks_on_this_node(), _number("SLURM_GPUS_ON_NODE")
    per_task = _number("SLURM_GPUS_PER_TASK")
    visible = len(listed.split(",")) if listed else per_task or on_node
    if not visible:
        return None
    own = visible == per_task or visible < on_node or (visible == 1 and not on_node)
    if own or tasks == 1:
        return list(range(visible))
    if visible % tasks:
        raise InputError(
            f"{tasks} tasks cannot share this node's {visible} GPU(s) evenly. Start one task for "
            f"each node: srun --ntasks-per-node=1 --gpus-per-node={visible} ..."
        )
    share = visible // tasks
    return [_number("SLURM_LOCALID") * share + i for i in range(share)]


def usable_cores() -> int:
    """This process's cores, by its affinity, its container's quota and the tasks beside it."""
    cores, tasks = int(joblib.cpu_count()), tasks_on_this_node()
    on_node = _number("SLURM_CPUS_ON_NODE") or os.cpu_count() or cores
    return max(min(cores, _number("SLURM_CPUS_PER_TASK") or on_node // tasks), 1)


def check_cores() -> None:
    """Some releases of Slurm do not pass sbatch's `--cpus-per-task` on to `srun`."""
    asked, cores = _number("SLURM_CPUS_PER_TASK"), joblib.cpu_count()
    if cores <= 2 and asked > 2 * cores:
        raise InputError(
            f"The job asked for {asked} cores a task, but this one has {cores}, too few to read "
            f"data. Start it with: srun --cpus-per-task={asked} ... Or set data.workers."
        )
