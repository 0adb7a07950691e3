"""Degenerate paths, precision, conditioning, and the LAPACK deadlock."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import ed_jax

pytestmark = pytest.mark.optimized


def degenerate_paths(alphas, width):
    first, second = np.eye(width)[:2]
    t = alphas[:, None]
    return np.stack([
        np.zeros((len(t), width)),
        np.full((len(t), width), 0.1),  # A zero-initialised head.
        np.tile(np.linspace(0.1, 0.7, width), (len(t), 1)),
        t * first + (1 - t) * second,
        reference.softmax(200 * (t * first + (1 - t) * second)),
        reference.softmax((60 + 30 * t) * first),
        np.where(t < 0.5, first, second),
    ])  # fmt: skip


@pytest.mark.parametrize(("nodes", "width"), [(4, 10), (15, 4)])
@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"pca_dim": 0, "normalize": True}])
def test_degenerate_paths_are_finite_at_any_scale(nodes, width, options):
    alphas = reference.cosine_nodes(np.random.default_rng(0), nodes)
    ed = functools.partial(ed_jax.path_ed, alphas, degree=3, **options)
    run = jax.jit(jax.vmap(jax.value_and_grad(ed)))
    for scale in (1e-44, 1e-37, 1e-30, 1e-20, 1e-6, 1, 1e6, 1e20, 1e35):
        values, gradients = run(scale * degenerate_paths(alphas, width))
        assert np.isfinite(values).all() and np.isfinite(gradients).all(), scale
        assert values[0] == 0 and not gradients[0].any()
        if options.get("pca_dim") != 0:
            assert not values[:3].any()
        if not options:
            assert np.abs(gradients).max() < 1e3


@pytest.mark.parametrize(("nodes", "width"), [(4, 10), (12, 4)])
def test_gradient_is_bounded_at_and_near_ties(nodes, width):
    rng = np.random.default_rng(0)
    alphas = (1 - np.cos((np.arange(nodes) + 0.5) * np.pi / nodes)) / 2
    left = np.linalg.qr(np.c_[np.ones(nodes), rng.normal(size=(nodes, 3))])[0][:, 1:]
    right = np.linalg.qr(rng.normal(size=(width, 3)))[0]
    gaps = [0, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2]
    outputs = np.stack([left * [1 + gap, 1, 1 - gap] @ right.T for gap in gaps])
    gradients = jax.jit(jax.vmap(jax.grad(lambda y: ed_jax.path_ed(alphas, y, degree=3))))(outputs)
    assert np.abs(gradients).max() < 1e3


def test_equal_ends_give_no_degree():
    x = jnp.tile(jax.random.normal(jax.random.key(0), (1, 5)), (6, 1))
    config = ed_jax.EDConfig(normalize=True, output="raw")

    def penalty(w):
        return ed_jax.ed_penalty(lambda x: w * x, x, jax.random.key(1), config=config)

    assert jax.jit(jax.value_and_grad(penalty))(2.0) == (0, 0)


@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"pca_dim": 0, "normalize": True}])
def test_nan_outputs_are_not_hidden(options):
    outputs = jnp.eye(4).at[1, 1].set(jnp.nan)
    ed = jax.jit(functools.partial(ed_jax.path_ed, degree=3, **options))
    assert np.isnan(ed(jnp.linspace(0, 1, 4), outputs))


def lowered(nodes, width, platform, dtype=jnp.float32):
    def mean_ed(alphas, outputs):
        return jax.vmap(functools.partial(ed_jax.path_ed, degree=3))(alphas, outputs).mean()

    shapes = jax.ShapeDtypeStruct((8, nodes), dtype), jax.ShapeDtypeStruct((8, nodes, width), dtype)
    traced = jax.jit(jax.value_and_grad(mean_ed, argnums=1)).trace(*shapes)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("nodes", "width"), [(17, 1000), (200, 10)])
def test_only_the_small_side_is_decomposed_and_never_in_a_batch(nodes, width):
    calls = re.findall(
        r"custom_call @lapack_(\w+?)_ffi.*: \(tensor<(\w+)>", lowered(nodes, width, "cpu")
    )
    side = min(nodes, width)
    assert calls == [("ssyevd", f"{side}x{side}xf32")]


def test_few_nodes_need_no_lapack():
    assert "lapack" not in lowered(15, 1000, "cpu")


@pytest.mark.parametrize(("nodes", "width", "platform"), [(4, 10, "tpu"), (15, 4, "cuda")])
def test_every_product_asks_for_the_highest_precision(nodes, width, platform):
    text = lowered(nodes, width, platform, jnp.bfloat16)
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 8
    assert all("[HIGHEST, HIGHEST]" in line and "bf16" not in line for line in products)


def test_bfloat16_is_upcast_and_float64_kept():
    rng = np.random.default_rng(0)
    alphas, outputs = reference.cosine_nodes(rng, 8), rng.normal(size=(8, 5))
    ed = jax.jit(functools.partial(ed_jax.path_ed, degree=4))
    rounded = jnp.asarray(outputs, jnp.bfloat16)
    assert ed(alphas, rounded).dtype == jnp.float32
    assert ed(alphas, rounded) == pytest.approx(reference.path_ed(alphas, rounded, degree=4), 1e-5)
    with jax.enable_x64():
        assert ed(alphas, outputs) == pytest.approx(
            reference.path_ed(alphas, outputs, degree=4), 1e-11
        )


@pytest.mark.parametrize(
    ("alphas", "degree", "tolerance"),
    [
        (np.array([0, 0.495, 0.505, 1]), 3, 1e-4),  # cond(TᵀT) is about 1e4,
        (np.linspace(0, 1, 64), 40, 1e-2),  # and here 1e8.
        (np.array([0, 0.5, 0.5, 1]), 3, 1e-1),  # Only the damping makes this one solvable.
    ],
)
def test_ill_conditioned_fits_stay_close(alphas, degree, tolerance):
    alphas = alphas.astype(np.float32)
    outputs = np.random.default_rng(0).normal(size=(len(alphas), 5))
    ed = jax.jit(jax.value_and_grad(lambda y: ed_jax.path_ed(alphas, y, degree=degree)))
    value, gradient = ed(outputs)
    assert np.isfinite(gradient).all()
    assert value == pytest.approx(reference.path_ed(alphas, outputs, degree=degree), rel=tolerance)


DEADLOCK = """
import os
if hasattr(os, "sched_setaffinity"):  # The pool has a thread for each core, and two suffice.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, jax.numpy as jnp, ed_jax

for paths, nodes, degree, width in [(64, 200, 40, 10), (400, 64, 40, 30)]:
    keys = jax.random.split(jax.random.key(0), paths)
    alphas = jax.vmap(lambda key: ed_jax.sample_nodes(key, nodes))(keys)
    ed = jax.vmap(lambda a, y: ed_jax.path_ed(a, y, degree=degree))
    loss = lambda y: ed(alphas, y[0]).mean() + ed(alphas, y[1]).mean()
    two_heads = jax.jit(jax.value_and_grad(loss))
    outputs = jax.random.normal(keys[0], (2, paths, nodes, width))
    for _ in range(3):
        value, gradient = two_heads(outputs)
        assert jnp.isfinite(value) and jnp.isfinite(gradient).all()
"""


@pytest.mark.thorough
def test_large_batches_of_paths_do_not_deadlock():
    subprocess.run([sys.executable, "-c", DEADLOCK], check=True, timeout=240)
