"""Descriptions of GPUs, for which XLA can compile a program without having them."""

import importlib.util
import math
from typing import Any, NamedTuple

from jax.experimental import topologies

from ed_jax.core.errors import InputError


class GPU(NamedTuple):
    """What XLA needs to know of a GPU. Sizes are in bytes, and the defaults are an A100's."""

    name: str
    memory: int
    bandwidth: float  # In bytes a second.
    generation: int = 8  # The major number of its compute capability.
    cores: int = 108
    fpus: int = 64  # For each core.
    gigahertz: float = 1.41
    shared_memory: int = 167_936  # For each core.
    l2_cache: int = 40 * 2**20


GPUS = {
    "h100": GPU(
        "NVIDIA H100 80GB",
        memory=85_049_802_752,
        bandwidth=3.352e12,
        generation=9,
        cores=132,
        fpus=128,
        gigahertz=1.98,
        shared_memory=233_472,
        l2_cache=50 * 2**20,
    ),
    "a100": GPU("NVIDIA A100 80GB", memory=79 * 2**30, bandwidth=2.039e12),
    "a100-40": GPU("NVIDIA A100 40GB", memory=39 * 2**30, bandwidth=1.555e12),
}
# Autotuning and Triton's kernels need the device itself.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}


def absent_devices(gpu: GPU, count: int) -> list[Any]:
    """Returns devices for a mesh, in machines of up to eight. Nothing can run on them."""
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
