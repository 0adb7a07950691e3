"""The memory and the time that `estimate_ed` needs."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax import EDConfig, estimate_ed, measures, models
from ed_jax.benchmarks import steps, timing
from ed_jax.benchmarks.timing import Figures
from ed_jax.config.load import resolve
from ed_jax.core.numerics import PyTree
from ed_jax.tasks.build import build_task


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


def compare(budget: timing.Budget) -> Iterator[timing.Row]:
    """ViT-Tiny: forward passes on as many points, the estimate, and sharpness on one batch."""
    settings = resolve(steps.sized("cifar10_vit_tiny"))
    model = build_task(settings, 10).model
    paths, size = (2, 8) if jax.default_backend() == "cpu" else (400, 128)
    config = EDConfig.for_measuring(num_paths=paths)
    key = jax.random.key(0)
    points = jax.random.normal(key, (paths, config.num_nodes, 32, 32, 3))
    params = jax.jit(model.init)(key, points[0, :1])

    def forward(params: PyTree, points: jax.Array) -> Any:
        with jax.default_matmul_precision("highest"):  # As the estimate computes.
            return jax.lax.map(functools.partial(model.apply, params), points)

    def sharpness(params: PyTree, batch: jax.Array) -> jax.Array:
        def loss(params: PyTree) -> jax.Array:
            return -jax.nn.log_softmax(jnp.asarray(model.apply(params, batch)))[:, 0].mean()

        return measures.sharpness(loss, params, key, 1e-4)

    estimate = functools.partial(estimate_ed, model.apply, config=config)
    contenders = {
        "forward passes": timing.jitted(forward, params, points),
        "estimate_ed": timing.jitted(estimate, params, points[0], key),
        f"sharpness, {size} examples": timing.jitted(sharpness, params, points[0, :size]),
    }
    case = f"ViT-Tiny, {paths} paths"
    yield from timing.rows(case, contenders, timing.race(contenders, budget))
