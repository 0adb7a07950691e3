"""Every correct model gets the reference's value from every function, and is left as it was."""

import contextlib
import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest
import reference
import scipy.special
from flax import nnx
from zoo import ZOO

import ed_jax
from ed_jax import EDConfig
from ed_jax.core.measuring.groups import draw_nodes, draw_pairs

KEY = jax.random.key(0)
ACTIVATIONS = {"softmax": reference.softmax, "sigmoid": scipy.special.expit, "raw": np.asarray}
QUICK = ("nnx_remat", "untaken", "bfloat16_scan", "infinity")
every_model = pytest.mark.parametrize("name", ZOO)


@pytest.fixture(autouse=True)
def as_users_run():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


def reference_eds(case, apply, alphas, pairs, config, dtype=np.float32):
    """Each path's ED in NumPy, from one plain call of the model on all points."""
    alphas, (first, second) = np.asarray(alphas, float), np.asarray(pairs).T
    x, shares = case.data.astype(float), alphas[..., None, None]
    points = shares * x[first, None] + (1 - shares) * x[second, None]
    context = [] if case.context is None else [np.repeat(case.context[first], alphas.shape[1], 0)]
    logits = apply(case.params, points.reshape(-1, *x.shape[1:]).astype(dtype), *context)
    outputs = ACTIVATIONS[config.output](np.asarray(logits, float))
    outputs = outputs.reshape(*alphas.shape, -1, outputs.shape[-1] if outputs.ndim > 1 else 1)
    return [
        np.mean([reference.path_ed(nodes, y, degree=config.degree) for y in path.swapaxes(0, 1)])
        for nodes, path in zip(alphas, outputs, strict=True)
    ]


@contextlib.contextmanager
def unchanged(model, but_for_one_call=None):
    """The model keeps its structure and its arrays, or changes as by one call of the user's own."""
    expected = jax.tree.map(lambda x: x, model)
    if but_for_one_call:
        but_for_one_call(expected)
    yield
    assert jax.tree.structure(model) == jax.tree.structure(expected)
    for leaf, expected_leaf in zip(*map(jax.tree.leaves, (model, expected)), strict=True):
        assert np.all(leaf == expected_leaf)


def jit_for(model):
    return nnx.jit if isinstance(model, nnx.Module) else eqx.filter_jit


def test_the_zoo_is_large():
    assert len(ZOO) >= 30


@pytest.mark.thorough_except(*QUICK)
@every_model
def test_the_penalty(name):
    case = ZOO[name](KEY)
    config = EDConfig(output=case.output)
    drawn = ed_jax.sample_paths(np.arange(len(case.data)), KEY, config=config)
    pairs = np.stack([drawn.x1, drawn.x2], axis=1)
    expected = np.mean(
        reference_eds(case, case.apply, drawn.alphas, pairs, config, case.data.dtype)
    )
    # A compiled program may skip some of a narrow model's roundings.
    tolerance = 1e-3 if case.exact is None else 0.05

    def penalty(params):
        f = lambda *x: case.apply(params, *x)  # noqa: E731
        return ed_jax.ed_penalty(f, case.data, KEY, context=case.context, config=config)

    def one_call(params):
        case.apply(params, case.data, *([] if case.context is None else [case.context]))

    for run in (penalty, jit_for(case.params)(penalty)):
        with unchanged(case.params, one_call):
            assert run(case.params) == pytest.approx(expected, rel=tolerance)


@pytest.mark.thorough_except(*QUICK)
@every_model
def test_measuring(name):
    case = ZOO[name](KEY)
    config = EDConfig(num_paths=4, num_nodes=12, degree=4, output=case.output)
    alphas = draw_nodes(KEY, np.arange(4), config)
    pairs = draw_pairs(KEY, np.arange(4), len(case.data))
    expected = reference_eds(case, case.exact or case.apply, alphas, pairs, config)
    options = {"context": case.context, "config": config}
    on_one_device = options | {"devices": jax.devices()[:1], "progress": False}

    def estimate(params):
        return ed_jax.estimate_ed(case.apply, params, case.data, KEY, **options)

    def closing_over_the_model(_, *x):
        return case.apply(case.params, *x)

    with unchanged(case.params):
        page = ed_jax.report(case.apply, case.params, case.data, KEY, **on_one_device)
        estimates = [
            estimate(case.params),
            jit_for(case.params)(estimate)(case.params),
            ed_jax.measure_ed(closing_over_the_model, None, case.data, KEY, **on_one_device),
            page.readings[0].estimate,
        ]
    for result in estimates:
        np.testing.assert_allclose(result.per_path, expected, rtol=2e-3)
    assert page.readings[0].ranking.mean > 0 and page.readings[0].linear.mean > 0


@pytest.mark.parametrize("name", ["infinity", "a_large_number"])
def test_a_masked_class_does_not_change_the_ranking_form(name):
    case, config = ZOO[f"jax_class_masked_by_{name}"](KEY), EDConfig.for_ranking(num_paths=4)
    without = dataclasses.replace(case, apply=lambda p, x: case.apply(p, x)[:, ::2])
    masked, expected = (
        ed_jax.estimate_ed(x.apply, x.params, x.data, KEY, config=config) for x in (case, without)
    )
    np.testing.assert_allclose(masked.per_path, expected.per_path, rtol=1e-3)
