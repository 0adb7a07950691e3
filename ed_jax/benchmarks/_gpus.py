"""GPUs that are not there, described well enough for XLA to compile for them."""

import importlib.util
import math
from typing import Any, NamedTuple

from jax.experimental import topologies

from ed_jax.core.errors import InputError

# JAX takes this share of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
USABLE = 0.75


class GPU(NamedTuple):
    """Sizes are in bytes, and `shared_memory` is a core's."""

    name: str
    memory: int
    bandwidth: float
    generation: int = 8
    cores: int = 108
    fpus: int = 64
    gigahertz: float = 1.41
    shared_memory: int = 167_936
    l2_cache: int = 40 * 2**20


GPUS = {
    "h100": GPU(
        "NVIDIA H100 80GB", 85_049_802_752, 3.352e12, 9, 132, 128, 1.98, 233_472, 50 * 2**20
    ),
    "a100": GPU("NVIDIA A100 80GB", 79 * 2**30, 2.039e12),
    "a100-40": GPU("NVIDIA A100 40GB", 39 * 2**30, 1.555e12),
}
# Autotuning and Triton's kernels need the device itself.
COMPILER_OPTIONS: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def absent_devices(gpu: GPU, count: int) -> list[Any]:
    """Devices for a mesh, in machines of up to eight. Nothing can run on them."""
    if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
        raise InputError(
            'Planning needs XLA\'s GPU compiler, on Linux. Run: pip install "ed-jax[plan]"'
        )
    description = f"""
        platform_name: "CUDA" device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {gpu.generation} }}
          core_count: {gpu.cores} fpus_per_core: {gpu.fpus} clock_rate_ghz: {gpu.gigahertz}
          device_memory_size: {gpu.memory} memory_bandwidth: {gpu.bandwidth:.0f}
          l2_cache_size: {gpu.l2_cache} shared_memory_per_core: {gpu.shared_memory}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {gpu.shared_memory - 1024}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""
    machines = math.ceil(count / 8)
    layout = f"1x{machines}x{min(count, 8)}"
    topology = topologies.get_topology_desc(
        "gpus", "cuda", target_config=description, topology=layout
    )
    return topology.devices[:count]
