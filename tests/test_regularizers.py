"""The rival regularisers against independent references."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from helpers import assert_same

from ed_jax import InputError
from ed_jax.regularizers import cutmix, jacobian_penalty, mixup, sam_gradient, sam_perturbation

RNG = np.random.default_rng(0)
X = RNG.normal(size=(7, 4)).astype(np.float32)
PARAMS = {"kernel": RNG.normal(size=(4, 3)).astype(np.float32), "bias": np.ones((1, 3), np.float32)}


def model(params, x):
    return jnp.tanh(x @ params["kernel"] + params["bias"])


def loss(params):
    return jnp.mean(model(params, X) ** 2)


def test_sam_matches_optax_in_opaque_mode():
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.3))
    theirs = optax.contrib.sam(optax.sgd(1.0), ascent, sync_period=2, opaque_mode=True)
    updates, _ = theirs.update(
        jax.grad(loss)(PARAMS), theirs.init(PARAMS), PARAMS, grad_fn=lambda p, _: jax.grad(loss)(p)
    )
    value, grads = sam_gradient(jax.value_and_grad(loss), 0.3)(PARAMS)
    assert value == loss(PARAMS)
    assert_same(jax.tree.map(jnp.negative, grads), updates, atol=1e-6)


def test_asam_matches_a_hand_calculation():
    params = {"kernel": jnp.array([0.99, -1.99]), "bias": jnp.array([50.0])}
    grads = {"kernel": jnp.array([2.0, 1.0]), "bias": jnp.array([-1.0])}
    # S = (1, 2, 1), so Sg = (2, 2, −1), of norm 3, and S²g = (2, 4, −1).
    expected = {"kernel": np.array([0.4, 0.8]), "bias": np.array([-0.2])}
    assert_same(sam_perturbation(params, grads, 0.6, adaptive=True), expected, atol=1e-6)


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_with_no_gradient_or_no_radius(adaptive):
    zeros = optax.tree.zeros_like(PARAMS)
    assert_same(sam_perturbation(PARAMS, zeros, 0.1, adaptive=adaptive), zeros)
    plain = jax.value_and_grad(loss)
    for rho in (0, jnp.zeros(())):
        assert_same(sam_gradient(plain, rho, adaptive=adaptive)(PARAMS), plain(PARAMS))


def test_jacobian_estimate_and_its_gradient_average_to_the_exact_ones():
    def exact(params):
        jacobians = jax.vmap(jax.jacobian(lambda x: model(params, x[None])))(X)
        return 0.5 * jnp.sum(jacobians**2) / len(X)

    def estimate(params):
        keys = jax.random.split(jax.random.key(0), 4000)
        return jax.vmap(lambda k: jacobian_penalty(lambda x: model(params, x), X, k))(keys).mean()

    expected = jax.jit(jax.value_and_grad(exact))(PARAMS)
    assert_same(jax.jit(jax.value_and_grad(estimate))(PARAMS), expected, atol=0.02 * expected[0])


@pytest.mark.parametrize("pairing", ["random", "adjacent"])
def test_mixup_blends_inputs_and_targets_alike(pairing):
    mix = jax.jit(lambda alpha: mixup(X, jnp.eye(7), jax.random.key(0), alpha, pairing=pairing))
    mixed, weights = jax.device_get(mix(1.0))
    np.testing.assert_allclose(mixed, weights @ X, atol=1e-6)
    np.testing.assert_allclose([weights.sum(0), weights.sum(1)], 1, atol=1e-6)
    assert len(set(np.diag(weights)) - {1}) == 1
    assert_same(mix(0.0), (X, np.eye(7)))


def test_mixup_draws_from_beta():
    def share(key):
        return mixup(X[:2], jnp.eye(2), key, 0.4, pairing="adjacent")[1][0, 0]

    shares = jax.jit(jax.vmap(share))(jax.random.split(jax.random.key(0), 2000))
    assert scipy.stats.kstest(np.asarray(shares), scipy.stats.beta(0.4, 0.4).cdf).pvalue > 0.01
    with pytest.raises(InputError, match="one_hot"):
        mixup(X, np.arange(7), jax.random.key(0), 1.0)


@pytest.mark.thorough_except("adjacent")
@pytest.mark.parametrize("pairing", ["random", "adjacent"])
def test_cutmix_pastes_one_box_and_blends_targets_by_its_pixels(pairing):
    images = np.broadcast_to(np.arange(5.0)[:, None, None, None], (5, 9, 14, 2))
    mix = jax.vmap(lambda key, a: cutmix(images, jnp.eye(5), key, a, pairing=pairing), (0, None))
    keys = jax.random.split(jax.random.key(0), 50)
    for mixed, targets in zip(*jax.device_get(jax.jit(mix)(keys, 1.0)), strict=True):
        shares = [np.bincount(x.astype(int).ravel(), minlength=5) / x.size for x in mixed]
        np.testing.assert_allclose(targets, shares, atol=1e-6)
        box = (mixed != images).any(axis=(0, 3))
        assert (box == np.outer(box.any(1), box.any(0))).all()
        assert all((np.diff(np.flatnonzero(box.any(axis))) == 1).all() for axis in (0, 1))
    assert_same([x[0] for x in mix(keys[:1], 0.0)], [images, np.eye(5)])
    with pytest.raises(InputError, match="needs images"):
        cutmix(X, jnp.eye(7), keys[0], 1.0)


def test_cutmix_boxes_have_the_published_areas():
    rng, sides = np.random.default_rng(0), np.array([40, 24])
    half = (np.sqrt(1 - rng.beta(2, 2, (2000, 1))) * sides).astype(int) // 2
    centre = rng.integers(sides, size=(2000, 2))
    lengths = np.clip(centre + half, 0, sides) - np.clip(centre - half, 0, sides)

    def pasted(key):
        return cutmix(jnp.zeros((2, *sides, 1)), jnp.eye(2), key, 2.0, pairing="adjacent")[1][0, 1]

    ours = jax.jit(jax.vmap(pasted))(jax.random.split(jax.random.key(0), 2000))
    pixels = np.round(np.asarray(ours) * sides.prod())
    assert scipy.stats.ks_2samp(pixels, lengths.prod(1)).pvalue > 0.01


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("mean", [0.0, 1.0])
def test_sam_keeps_its_whole_ascent_in_narrow_parameters(dtype, mean):
    rng = np.random.default_rng(0)
    weights = jnp.asarray(mean + 0.04 * rng.normal(size=10**6), dtype)
    slope = jnp.asarray(rng.normal(size=10**6), dtype)
    # The "gradient" of the second pass is the point at which it was taken.
    passes = iter([lambda w: slope, lambda w: w])
    _, moved = jax.jit(sam_gradient(lambda w: (0, next(passes)(w)), 0.05))(weights)
    step, direction = (
        np.asarray(moved, float) - np.asarray(weights, float),
        np.asarray(slope, float),
    )
    assert moved.dtype == dtype
    assert step @ direction / np.linalg.norm(direction) == pytest.approx(0.05, rel=0.05)
