"""Each way in which ED could be wrong without a word gives the right value, or is refused."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.special
from compiling import compiling_nothing
from flax import nnx

import ed_jax
from ed_jax import EDConfig, InputError, ed_penalty, estimate_ed
from ed_jax.core import bases, degree
from ed_jax.core.kernels import jacobi

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(16, 5)).astype("f4"), RNG.normal(size=(5, 3)).astype("f4")
LABELS, KEY = np.arange(16) % 3, jax.random.key(0)
MEASURING = EDConfig(num_paths=8, num_nodes=12, degree=5)
SIGMOID, RAW = (dataclasses.replace(MEASURING, output=name) for name in ("sigmoid", "raw"))
measure_ed = functools.partial(ed_jax.measure_ed, progress=False)
on_host = functools.partial(measure_ed, on_host=True)
every_measurer = pytest.mark.parametrize(
    "measurer", [estimate_ed, measure_ed, on_host], ids=["estimate", "measure", "on host"]
)


def network(w, x):
    return 3 * jnp.tanh(x @ w)


def assert_refused(message, f, *arguments):
    """It raises outside `jit`. Inside, it raises too, or its value and its gradient are NaN."""
    with pytest.raises(InputError, match=message):
        f(W, *arguments)
    try:
        value, gradient = jax.jit(jax.value_and_grad(f))(W, *arguments)
    except InputError:
        return
    assert np.isnan(value) and np.isnan(gradient).any()


@pytest.mark.optimized
@pytest.mark.thorough_except("200-10]", "4-1000]")
@pytest.mark.parametrize("width", [2, 3, 10, 40, 1000])
@pytest.mark.parametrize("nodes", [4, 15, 200])
def test_every_route_is_finite_at_every_scale_of_logits(nodes, width):
    rng, count = np.random.default_rng([nodes, width]), min(400, 10**6 // (nodes * width))
    alphas = np.stack([reference.cosine_nodes(rng, nodes) for _ in range(count)]).astype("f4")
    logits = np.stack([alphas, 1 - alphas], -1) @ rng.normal(size=(count, 2, width)).astype("f4")
    settings = degree.FitSettings(1e-6, 3)

    def routes(logits, alphas):
        design = bases.path_design(alphas, min(nodes - 1, 40), "chebyshev", "linear")
        outputs = jax.nn.softmax(logits)
        found = [degree.path_ed_from_design(design, outputs, settings)]
        if nodes <= 16:
            found.append(
                degree.path_ed_from_design(design, outputs, settings._replace(kernel="auto"))
            )
            found.append(
                degree.fit_and_ed(design, outputs, settings, jacobi.eigh_in_fixed_steps)[1]
            )
        return sum(found)

    run = jax.jit(jax.vmap(jax.value_and_grad(routes)))
    for scale in (1e-3, 0.1, 1, 10, 20, 30, 50, 100, 1e3, 1e4):
        values, gradients = run(np.float32(scale) * logits, alphas)
        assert np.isfinite(values).all() and np.isfinite(gradients).all(), scale


@pytest.mark.thorough
@pytest.mark.optimized
def test_a_confident_model_measures_as_in_float64():
    x, config = jax.random.normal(KEY, (500, 10)), EDConfig.for_measuring(nodes="chebyshev")
    alphas = np.asarray(ed_jax.sample_nodes(KEY, 200, nodes="chebyshev"), float)
    for scale in (20.0, 30.0, 1e4):
        found = estimate_ed(lambda scale, x: scale * x, scale, x, KEY, config=config)
        paths = np.stack([alphas, 1 - alphas], 1) @ np.asarray(x)[np.asarray(found.pairs)]
        eds = [reference.path_ed(alphas, reference.softmax(scale * y), degree=40) for y in paths]
        assert found.mean == pytest.approx(np.mean(eds), rel=1e-3)


def ensemble(w, x):
    """Probabilities, which the last operation does not show."""
    return (jax.nn.softmax(network(w, x)) + jax.nn.softmax(x @ w)) / 2


@pytest.mark.thorough_except("sigmoid")
@pytest.mark.parametrize(
    ("model", "output"),
    [
        (lambda w, x: jax.nn.softmax(network(w, x)).astype(jnp.bfloat16), "softmax"),
        (ensemble, "softmax"),
        (lambda w, x: ensemble(w, x).astype(jnp.bfloat16).astype(jnp.float32), "softmax"),
        (lambda w, x: jax.nn.sigmoid(network(w, x))[:, 0], "sigmoid"),
    ],
)
def test_probabilities_are_not_activated_again(model, output):
    config = dataclasses.replace(MEASURING, output=output)
    message = "already probabilities"
    assert_refused(message, lambda w: ed_penalty(lambda x: model(w, x), X, KEY, config=config))
    assert_refused(message, lambda w: estimate_ed(model, w, X, KEY, config=config).mean)
    for measurer in (measure_ed, on_host):
        with pytest.raises(InputError, match=message):
            measurer(model, W, X, KEY, config=config)
    assert np.isfinite(estimate_ed(model, W, X, KEY, config=RAW).mean)


@pytest.mark.thorough
def test_logits_that_look_like_probabilities_are_let_through():
    def flat_head(x):  # A zero kernel, and a bias of 1 / C.
        return jnp.tanh(x) @ jnp.zeros((5, 10)) + jnp.full((1, 10), 0.1)

    assert ed_penalty(flat_head, X, KEY, targets=LABELS) > 0
    small = estimate_ed(lambda w, x: x @ w + 0.5, W / 100, X, KEY, config=SIGMOID)
    assert small.mean > 0
    assert ed_penalty(lambda x: jax.nn.log_softmax(network(W, x)), X, KEY) == pytest.approx(
        float(ed_penalty(lambda x: network(W, x), X, KEY)), rel=1e-4
    )


ONE_PATH = np.array([[0, 1]])  # The faults below lie in a row that it does not join.
ROWS = np.eye(3, dtype="f4")[LABELS]


def changed(array, value):
    return np.concatenate([array[:-1], np.asarray([value], array.dtype)])


@pytest.mark.thorough_except("Label 3", "sums to 2", "pairs run from 0")
@pytest.mark.parametrize(
    ("message", "arguments", "output"),
    [
        ("Label 3", {"targets": changed(LABELS, 3)}, "softmax"),
        ("Label -100", {"targets": changed(LABELS, -100)}, "softmax"),
        ("sums to 2", {"targets": changed(ROWS, [1, 1, 0])}, "softmax"),
        ("sums to 3", {"targets": changed(ROWS, [2, -1, 0])}, "softmax"),
        ("from -1", {"targets": changed(ROWS, [-1, 1, 0])}, "sigmoid"),
        ("already probabilities", {"outputs": ROWS}, "softmax"),
        ("pairs run from 0 to 16", {"pairs": np.array([[0, 16]])}, "softmax"),
        ("pairs run from -1", {"pairs": np.array([[-1, 1]])}, "softmax"),
    ],
)
def test_what_the_penalty_refuses_is_never_finite_under_jit(message, arguments, output):
    def penalty(w, arguments):
        options = {"pairs": ONE_PATH, "config": EDConfig(output=output)} | arguments
        return ed_penalty(lambda x: network(w, x), X, KEY, **options)

    assert_refused(message, penalty, arguments)


def test_padding_may_hold_any_target():
    options = {"targets": changed(ROWS, [7, 7, 7]), "where": np.arange(16) < 15}
    assert jax.jit(lambda more: ed_penalty(lambda x: network(W, x), X, KEY, **more))(options) > 0


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("pairs run from", {"pairs": np.array([[0, 16]])}),
        ("nothing was measured", {"where": np.zeros(16, bool)}),
        ("model gave NaN", {"data": X * np.nan}),
    ],
)
def test_what_an_estimate_refuses_is_never_finite_under_jit(message, arguments):
    def estimate(arguments):
        return estimate_ed(network, W, key=KEY, config=MEASURING, **({"data": X} | arguments))

    with pytest.raises(InputError, match=message):
        estimate(arguments)
    found = jax.jit(estimate)(arguments)
    assert np.isnan(found.mean) and np.isnan(found.per_path).all()


def test_finite_outputs_are_not_blamed():
    config = dataclasses.replace(MEASURING, weights=lambda k: 1 / k)
    with pytest.raises(InputError, match="outputs are finite"):
        measure_ed(network, W, X, KEY, config=config)


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.grad], ids=["eager", "jit", "grad"]
)
@pytest.mark.parametrize(
    ("f", "num_paths"),
    [
        (lambda w, x: network(w, x * (X > 0)), None),
        (lambda w, x: network(w, x * (X > 0)[: len(x)]), 2),
        (lambda w, x: jax.vmap(lambda row, mask: network(w, row * mask))(x, X > 0), None),
    ],
)
def test_a_closure_over_rows_is_refused(f, num_paths, transform):
    config = EDConfig(num_paths=num_paths)
    with pytest.raises(InputError, match="context="):
        transform(lambda w: ed_penalty(lambda x: f(w, x), X, KEY, targets=LABELS, config=config))(W)


def test_a_model_that_needs_real_values_or_fails_anyway_is_not_taken_for_such_a_closure():
    expected = ed_penalty(lambda x: network(W, x), X, KEY)
    assert ed_penalty(lambda x: network(W, np.asarray(x)), X, KEY) == pytest.approx(expected)
    with pytest.raises(TypeError, match="dot_general"):
        ed_penalty(lambda x: network(W[:2], x), X, KEY)


class Layered(nn.Module):
    @nn.compact
    def __call__(self, x, mode=""):
        x = nn.BatchNorm(use_running_average=mode != "statistics")(nn.Dense(32)(x))
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=mode != "dropout")(nn.relu(x)))


VARIABLES = functools.cache(lambda: Layered().init(KEY, X))


def in_mode(mode, variables, x):
    return Layered().apply(variables, x, mode, rngs={"dropout": KEY}, mutable="batch_stats")[0]


@every_measurer
@pytest.mark.parametrize("mode", ["dropout", "statistics"])
def test_training_mode_is_caught_by_behaviour(measurer, mode):
    assert measurer(functools.partial(in_mode, ""), VARIABLES(), X, KEY, config=MEASURING).mean > 0
    model = functools.partial(in_mode, mode)
    with pytest.raises(InputError, match="inference mode"):
        measurer(model, VARIABLES(), X, KEY, config=MEASURING)
    with pytest.raises(InputError, match="inference mode"):  # The same, before the paths.
        measurer(lambda _, h: h, VARIABLES(), X, KEY, config=MEASURING, embed=model)


@pytest.mark.thorough
def test_training_mode_under_jit_in_one_output_and_beside_masked_classes():
    def model(variables, x):
        noisy = jnp.concatenate([in_mode("dropout", variables, x), 0 * x[:, :1] - 1e9], axis=1)
        return {"sound": x, "noisy": noisy}

    found = jax.jit(lambda: estimate_ed(model, VARIABLES(), X, KEY, config=MEASURING))()
    assert np.isnan(found["noisy"].mean)


def test_fresh_noise_on_the_host_is_caught_one_point_at_a_time():
    def noisy(w, x):
        return x @ w + 0.05 * RNG.normal(size=(len(x), 3))

    with pytest.raises(InputError, match="inference mode"):
        on_host(noisy, W, X, KEY, config=MEASURING, chunk_size=1)


def test_a_host_model_may_fix_the_size_of_its_batch():
    def fixed(w, x):
        return x.reshape(36, 5) @ w

    result = on_host(fixed, W, X, KEY, config=MEASURING, chunk_size=36)
    expected = on_host(lambda w, x: x @ w, W, X, KEY, config=MEASURING)
    np.testing.assert_allclose(result.per_path, expected.per_path, rtol=1e-4)


def test_the_penalty_refuses_dropout_and_takes_batch_statistics_and_shared_noise():
    module = nnx.Sequential(nnx.Linear(5, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(0)))
    for f in (functools.partial(in_mode, "dropout", VARIABLES()), module, lambda x: module(x)):
        with pytest.raises(InputError, match="dropout"):
            ed_penalty(f, X, KEY)
    for f in (
        functools.partial(in_mode, "statistics", VARIABLES()),
        lambda x: x @ jax.random.normal(KEY, (5, 3)),
    ):
        assert jax.eval_shape(lambda f=f: ed_penalty(f, X, KEY)).shape == ()


@pytest.mark.parametrize("measurer", [estimate_ed, measure_ed], ids=["estimate", "measure"])
def test_whatever_a_function_closes_over_is_read_anew(measurer):
    module, array, state = nnx.Linear(5, 3, rngs=nnx.Rngs(0)), W.copy(), {"scale": 1.0, "power": 1}
    config = dataclasses.replace(MEASURING, weights=lambda k: k ** state["power"])

    def model(_, x):
        return state["scale"] * jax.nn.relu(module(x) + x @ array)

    def check():
        found = measurer(model, None, X, KEY, config=config)
        expected = on_host(model, None, X, KEY, config=config)  # It is never traced.
        np.testing.assert_allclose(found.per_path, expected.per_path, rtol=1e-3)
        return float(found)

    seen = [check()]
    module.kernel[...] *= 20
    array *= -30
    with compiling_nothing():
        measurer(lambda _, x: model(_, x), None, X, KEY, config=config)
    seen.append(check())
    for change in ({"scale": 0.01}, {"power": 2}):
        state |= change
        seen.append(check())
    assert np.abs(np.diff(np.log(seen))).min() > 0.05


def test_models_that_differ_only_within_a_jitted_function_are_told_apart():
    def measure(w):
        inner = jax.jit(lambda x: network(w, x))
        return float(estimate_ed(lambda _, x: inner(x), None, X, KEY, config=MEASURING))

    assert measure(W / 10) < measure(W) and measure(jnp.asarray(W / 10)) < measure(jnp.asarray(W))


@every_measurer
@pytest.mark.parametrize("where", ["data", "embedding"])
def test_points_keep_at_least_float32(measurer, where):
    rounded = jnp.asarray(X + 5, jnp.bfloat16)

    def measure(data, **options):
        f = lambda w, x: (x.astype("f4") - 5) @ w  # noqa: E731
        return measurer(f, W, data, KEY, config=RAW, **options).per_path

    exact = rounded.astype("f4")
    embed = {"embed": lambda _, x: x.astype(jnp.bfloat16)}
    found = measure(rounded) if where == "data" else measure(exact, **embed)
    np.testing.assert_allclose(found, measure(exact), rtol=1e-5)


def test_points_and_outputs_keep_float64():
    def model(offset, x):
        return scipy.special.expit((x - offset) @ W) + offset

    expected = on_host(model, 0.0, X.astype(float), KEY, config=RAW)
    found = on_host(model, 1.7e9, X.astype(float) + 1.7e9, KEY, config=RAW)
    np.testing.assert_allclose(found.per_path, expected.per_path, rtol=1e-3)
    with jax.enable_x64():
        near, far = (
            estimate_ed(lambda c, x: network(W, x - c), c, X.astype(float) + c, KEY, config=RAW)
            for c in (0.0, 1.7e9)
        )
        np.testing.assert_allclose(far.per_path, near.per_path, rtol=1e-3)


def test_paths_remember_their_config():
    config, f = EDConfig(num_nodes=20, degree=9, output="raw"), functools.partial(network, W)
    paths = ed_jax.sample_paths(X, KEY, config=config)
    halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), paths)
    found = jax.jit(jax.vmap(lambda paths: ed_jax.paths_ed(f, paths)))(halves)
    assert found.mean() == pytest.approx(float(ed_penalty(f, X, KEY, config=config)), rel=1e-4)
    for others, options in ((paths, {"config": EDConfig()}), (ed_jax.Paths(*paths[:3]), {})):
        with pytest.raises(InputError, match="drawn for"):
            ed_jax.paths_ed(f, others, **options)


def test_targets_need_anchored_nodes():
    free = ed_jax.sample_paths(X, KEY)._replace(y1=LABELS[:8], y2=LABELS[8:])
    assert_refused(
        "anchored=True",
        lambda w, paths: ed_jax.paths_ed(lambda x: network(w, x), paths).sum(),
        free,
    )
    with pytest.raises(InputError, match="both y1 and y2"):
        ed_jax.paths_ed(jnp.sin, free._replace(y2=None))
