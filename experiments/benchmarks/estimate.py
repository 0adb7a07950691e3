"""The memory and the time that `estimate_ed` needs."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax import EDConfig, estimate_ed, measures, models
from ed_jax.config.load import resolve
from ed_jax.core.numerics import PyTree
from ed_jax.tasks.build import build_task

from . import steps, timing


def estimate_memory(num_paths: int) -> timing.Figures:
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
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    return {"paths": num_paths, "buffers_mib": size / 2**20}


def compare(length: timing.RaceLength) -> Iterator[timing.TimingRow]:
    """Times `estimate_ed` on a ViT-Tiny against its forward passes alone, and against sharpness."""
    settings = resolve(steps.sized("cifar10_vit_tiny"))
    model = build_task(settings, 10).model
    on_cpu = jax.default_backend() == "cpu"
    num_paths = 3 if on_cpu else 400
    batch_size = 8 if on_cpu else 128
    config = EDConfig.for_measuring(num_paths=num_paths)
    key = jax.random.key(0)
    points = jax.random.normal(key, (num_paths, config.num_nodes, 32, 32, 3))
    params = jax.jit(model.init)(key, points[0, :1])
    head = params["params"]["head"]  # It starts at zero, which would make every path constant.
    head["kernel"] = jax.nn.initializers.lecun_normal()(key, head["kernel"].shape)

    def forward(params: PyTree, points: jax.Array) -> Any:
        with jax.default_matmul_precision("highest"):  # As the estimate computes.
            return jax.lax.map(functools.partial(model.apply, params), points)

    def sharpness(params: PyTree, batch: jax.Array) -> jax.Array:
        def loss(params: PyTree) -> jax.Array:
            return -jax.nn.log_softmax(jnp.asarray(model.apply(params, batch)))[:, 0].mean()

        return measures.sharpness(loss, params, key, 1e-4)

    estimate = functools.partial(estimate_ed, model.apply, config=config)
    plain = functools.partial(estimate, config=dataclasses.replace(config, kernel="plain"))
    contenders = {
        "forward passes": timing.jitted(forward, params, points),
        'estimate_ed, kernel="plain"': timing.jitted(plain, params, points[0], key),
        "estimate_ed": timing.jitted(estimate, params, points[0], key),
        f"sharpness, {batch_size} examples": timing.jitted(
            sharpness, params, points[0, :batch_size]
        ),
    }
    case = f"ViT-Tiny, {num_paths} paths"
    yield from timing.rows(case, contenders, timing.race(contenders, length))
