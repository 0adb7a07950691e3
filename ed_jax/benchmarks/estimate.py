"""The memory that `estimate_ed` needs."""

import functools

import jax

from ed_jax import EDConfig, estimate_ed, models
from ed_jax.benchmarks.process import Figures


def estimate_memory(num_paths: int) -> Figures:
    """Measures a small ViT on 32×32 images, at the paper's 200 nodes and degree 40."""
    model = models.ViT(10, patch_size=8, width=64, depth=3, num_heads=4, mlp_ratio=2.0)
    key = jax.random.key(0)
    data = jax.random.normal(key, (256, 32, 32, 3))
    params = jax.jit(model.init)(key, data[:1])
    config = EDConfig.for_measuring(num_paths=num_paths)
    estimate = jax.jit(functools.partial(estimate_ed, model.apply, config=config))
    compiled = estimate.lower(params, data, key).compile()
    jax.block_until_ready(compiled(params, data, key))
    memory = compiled.memory_analysis()
    assert memory is not None
    buffers = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return {"paths": num_paths, "buffers_mib": (buffers + memory.output_size_in_bytes) / 2**20}
