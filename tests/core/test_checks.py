"""Misuse is found however a model is wrapped, and rounding is told from it."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx

import ed_jax
from ed_jax import EDConfig, InputError, ed_penalty, estimate_ed

KEY, X = jax.random.key(0), zoo.X
PARAMS = zoo.weights(KEY, (6, 8), (8, 3))
MEASURING = EDConfig.for_measuring(num_paths=8)
measure_ed = functools.partial(ed_jax.measure_ed, progress=False)


def through_custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x: jax.vjp(f, x), lambda backward, g: backward(g))
    return wrapped


def one_at_a_time(f):
    return lambda x: jax.lax.map(lambda row: f(row[None])[0], x)


every_wrapper = pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, through_custom_vjp, one_at_a_time]
)


@every_wrapper
def test_a_final_sigmoid_is_refused_when_tracing(wrap):
    f = wrap(lambda x: jax.nn.sigmoid(zoo.mlp(PARAMS, x)))
    with pytest.raises(InputError, match="already probabilities"):
        jax.eval_shape(lambda x: ed_penalty(f, x, KEY, config=EDConfig(output="sigmoid")), X)


@every_wrapper
def test_dropout_is_refused_when_tracing(wrap):
    f = wrap(lambda x: zoo.mlp(PARAMS, zoo.dropout(KEY, x)))
    with pytest.raises(InputError, match="dropout"):
        jax.eval_shape(lambda x: ed_penalty(f, x, KEY), X)


def test_dropout_behind_a_switch_is_refused_only_when_it_is_on():
    def penalty(params, train):
        def f(x):
            return zoo.mlp(params, jax.lax.cond(train, lambda: zoo.dropout(KEY, x), lambda: x))

        return ed_penalty(f, X, KEY)

    with pytest.raises(InputError, match="dropout"):
        penalty(PARAMS, True)
    run = jax.jit(jax.value_and_grad(penalty))
    assert np.isnan(run(PARAMS, True)[0])
    expected = jax.jit(jax.grad(lambda p: ed_penalty(lambda x: zoo.mlp(p, x), X, KEY)))(PARAMS)
    np.testing.assert_allclose(run(PARAMS, False)[1][0], expected[0], atol=1e-5)


GLOBALS = types.SimpleNamespace(model=None)


class Wrapper:
    def __call__(self, x):
        return GLOBALS.model(x)


@pytest.mark.parametrize("f", [Wrapper(), functools.partial(Wrapper.__call__, None)])
def test_an_nnx_module_is_checked_and_unharmed_however_it_is_reached(f, monkeypatch):
    model = zoo.NnxRemat(nnx.Rngs(0))
    monkeypatch.setattr(GLOBALS, "model", model)
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        ed_penalty(f, X, KEY)
    model.eval()
    before = model(X)
    assert ed_penalty(f, X, KEY) > 0
    np.testing.assert_array_equal(model(X), before)


def test_own_anchors_have_the_context_of_their_path():
    times, config = np.linspace(0, 1, len(X), dtype="f4"), EDConfig(output="raw")

    def penalty(scale, anchored):
        f = lambda x, t: scale * x[:, 0] + 5 * t[:, None]  # noqa: E731
        outputs = f(X, times) if anchored else None
        return ed_penalty(f, X, KEY, context=times, outputs=outputs, config=config)

    run = jax.jit(jax.value_and_grad(penalty), static_argnums=1)
    # The model is linear along every path, so the nodes do not matter.
    np.testing.assert_allclose(run(0.1, True), run(0.1, False), rtol=5e-3)


def narrow(params, x):
    """In bfloat16, with sums whose order depends on the row, as on a GPU."""
    late = (jnp.arange(len(x)) >= len(x) // 2)[:, None]
    x = x.mean(axis=1) + 3
    for kernel in params:
        x, w = jnp.tanh(x).astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
        x = jnp.where(late, x[:, :3] @ w[:3] + x[:, 3:] @ w[3:], x @ w)
    return x


def wide(params, x):
    return jnp.tanh(jnp.tanh(x.mean(axis=1) + 3) @ params[0]) @ params[1]


@pytest.mark.parametrize("measurer", [estimate_ed, measure_ed])
def test_a_model_in_bfloat16_measures_as_in_float32(measurer):
    result = measurer(narrow, PARAMS, X, KEY, config=MEASURING)
    expected = estimate_ed(wide, PARAMS, X, KEY, config=MEASURING)
    np.testing.assert_allclose(result.per_path, expected.per_path, rtol=0.01)


@pytest.mark.thorough
def test_rounding_that_cannot_be_undone_is_refused_if_it_matters():
    def opaque(params, x):
        logits = wide(params, x).astype(jnp.bfloat16)
        return jax.lax.bitcast_convert_type(logits.view(jnp.uint16), jnp.bfloat16)

    def on_host(params, x):
        return np.asarray(narrow(params, x), np.float32)

    with pytest.raises(InputError, match="rounds to bfloat16"):
        estimate_ed(opaque, PARAMS, X, KEY, config=MEASURING)
    with pytest.raises(InputError, match="rounds to bfloat16"):
        measure_ed(on_host, PARAMS, X, KEY, config=MEASURING, on_host=True)

    def steep(params, x):  # Its ED is far above its rounding.
        return np.asarray(jnp.sin(9 * zoo.mlp(params, x)).astype(jnp.bfloat16))

    assert measure_ed(steep, PARAMS, X, KEY, config=MEASURING, on_host=True).mean > 1


def test_votes_are_not_taken_for_rounding():
    def votes(params, x):
        return np.round(np.asarray(zoo.mlp(params, x))) + 20

    assert measure_ed(votes, PARAMS, X, KEY, config=MEASURING, on_host=True).mean > 0
