"""Outputs of any shape, masks, context, modules of other libraries, and models on the host."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.special
from compiling import compiling_nothing
from flax import nnx
from sklearn.linear_model import LogisticRegression

import ed_jax
from ed_jax import EDConfig, InputError, ed_penalty, estimate_ed
from ed_jax.core.kernels import positions
from ed_jax.core.measuring.groups import draw_nodes, draw_pairs

RNG = np.random.default_rng(0)
X = RNG.normal(size=(10, 5, 4)).astype(np.float32)  # Ten sequences of five positions.
W = RNG.normal(size=(4, 3)).astype(np.float32)
LABELS = RNG.integers(3, size=(10, 5))
MASK = np.arange(5) < RNG.integers(1, 6, size=(10, 1))
MEASURING = EDConfig.for_measuring(num_paths=9, num_nodes=10, degree=4)
ACTIVATIONS = {"softmax": reference.softmax, "sigmoid": scipy.special.expit, "raw": np.asarray}

measure_ed = functools.partial(ed_jax.measure_ed, progress=False)
on_host = functools.partial(measure_ed, on_host=True)
every_measurer = pytest.mark.parametrize(
    "measurer", [estimate_ed, measure_ed, on_host], ids=["estimate", "measure", "on host"]
)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def key(seed=0):
    return jax.random.key(seed)


def tagger(w, x, mask=None):
    """Logits `[n, 5, 3]`, each of which also sees the unmasked positions. NumPy stays NumPy."""
    xp = x.__array_namespace__()
    seen = x if mask is None else xp.where(mask[..., None], x, 0)
    return 2 * xp.tanh(x + seen.sum(axis=1, keepdims=True)) @ w


MODELS = {
    "[n]": lambda w, x: tagger(w, x)[:, 0, 0],
    "[n, 1]": lambda w, x: tagger(w, x)[:, 0, :1],
    "[n, C]": lambda w, x: tagger(w, x)[:, 0],
    "[n, T, C]": tagger,
    "[n, H, W, C]": lambda w, x: tagger(w, x)[:, :4].reshape(-1, 2, 2, 3),
}


def reference_eds(model, alphas, first, second, config, rows=None, context=None):
    """The ED `[P, positions]` of paths between numbered examples, one by one."""
    found = []
    for nodes, i, j in zip(np.asarray(alphas, float), first, second, strict=True):
        points = np.stack([alpha * X[i] + (1 - alpha) * X[j] for alpha in nodes])
        extra = () if context is None else (np.stack([context[i]] * len(nodes)),)
        values = ACTIVATIONS[config.output](model(W, points, *extra))
        if rows is not None:
            values[0], values[-1] = (rows[k].reshape(values.shape[1:]) for k in (j, i))
        values = values.reshape(len(nodes), -1, values.shape[-1] if values.ndim > 1 else 1)
        found.append(
            [reference.path_ed(nodes, y, degree=config.degree) for y in values.swapaxes(0, 1)]
        )
    return np.array(found)


def penalty_paths(anchored):
    paths = ed_jax.sample_paths(np.arange(10), key(), targets=LABELS if anchored else None)
    return jax.device_get(paths[:3])


def measured_paths():
    alphas = np.asarray(draw_nodes(key(), np.arange(9), MEASURING))
    pairs = np.asarray(draw_pairs(key(), np.arange(9), 10))
    return alphas, *pairs.T


@pytest.mark.parametrize(
    ("shape", "output", "targets", "rows"),
    [
        ("[n]", "raw", None, None),
        ("[n]", "raw", X[:, 0, 0], X[:, 0, 0]),
        ("[n]", "sigmoid", LABELS[:, 0] % 2, LABELS[:, 0] % 2),
        ("[n, 1]", "sigmoid", LABELS[:, 0] % 2, LABELS[:, 0] % 2),
        ("[n, C]", "sigmoid", LABELS[:, :3] > 0, LABELS[:, :3] > 0),
        ("[n, C]", "sigmoid", LABELS[:, 0], np.eye(3)[LABELS[:, 0]]),
        ("[n, T, C]", "softmax", None, None),
        ("[n, T, C]", "softmax", LABELS, np.eye(3)[LABELS]),
        ("[n, T, C]", "raw", X[..., :3], X[..., :3]),
        ("[n, H, W, C]", "softmax", LABELS[:, :4].reshape(-1, 2, 2), np.eye(3)[LABELS[:, :4]]),
    ],
)
def test_the_penalty_is_the_mean_over_paths_and_positions(shape, output, targets, rows):
    model, config = MODELS[shape], EDConfig(output=output)
    found = jax.jit(
        lambda w: ed_penalty(lambda x: model(w, x), X, key(), targets=targets, config=config)
    )(W)
    expected = reference_eds(model, *penalty_paths(rows is not None), config, rows)
    assert found == pytest.approx(expected.mean(), rel=1e-4)


def masked_penalty(w, targets, where=MASK):
    def f(x, context):
        return tagger(w, x, context["mask"]) + jnp.where(context["mask"], 0, jnp.nan)[..., None]

    return ed_penalty(f, X, key(), targets=targets, where=where, context={"mask": MASK})


def test_padding_reaches_neither_the_value_nor_the_gradient():
    alphas, first, second = penalty_paths(anchored=True)
    rows = np.eye(3)[LABELS]
    expected = reference_eds(tagger, alphas, first, second, EDConfig(), rows, MASK)
    run = jax.jit(jax.value_and_grad(masked_penalty))
    value, gradient = run(W, LABELS)
    assert value == pytest.approx(expected[MASK[first] & MASK[second]].mean(), rel=1e-4)
    assert np.abs(gradient).max() > 1e-3
    for targets in (np.where(MASK, LABELS, -100), np.where(MASK[..., None], rows, np.nan)):
        other_value, other_gradient = run(W, targets)
        assert other_value == pytest.approx(float(value), rel=1e-5)
        np.testing.assert_allclose(other_gradient, gradient, atol=1e-4)
        jax.eval_shape(functools.partial(masked_penalty, targets=targets), W)  # Known, and let by.
    value, gradient = run(W, LABELS, np.zeros_like(MASK))
    assert value == 0 and not gradient.any()


def test_a_mask_of_examples_holds_for_all_their_positions():
    keep = np.arange(10) != 3
    penalty = jax.jit(lambda where: ed_penalty(lambda x: tagger(W, x), X, key(), where=where))
    assert penalty(keep) == pytest.approx(float(penalty(np.tile(keep[:, None], 5))), rel=1e-6)
    assert penalty(keep) != pytest.approx(float(penalty(keep | True)), rel=1e-3)


@pytest.mark.thorough
def test_positions_in_blocks_give_the_same_results_and_derivatives(monkeypatch):
    def results():
        soft = reference.softmax(X[..., :3])
        return jax.tree.leaves([
            jax.jit(jax.value_and_grad(masked_penalty))(W, LABELS),
            jax.jit(jax.grad(masked_penalty, (0, 1)))(W, soft),
            estimate_ed(lambda w, x: tagger(w, x), W, X, key(), config=MEASURING).per_path,
        ])  # fmt: skip

    expected = results()
    monkeypatch.setattr(positions, "_BLOCK_SIZE", 32)
    jax.clear_caches()
    for found, whole in zip(results(), expected, strict=True):
        assert np.abs(whole).max() > 1e-3
        np.testing.assert_allclose(found, whole, atol=1e-3 * np.abs(whole).max())


@pytest.mark.thorough_except("H, W")
@every_measurer
@pytest.mark.parametrize(("shape", "output"), [("[n]", "sigmoid"), ("[n, H, W, C]", "softmax")])
def test_measuring_outputs_of_any_shape(measurer, shape, output):
    config = dataclasses.replace(MEASURING, output=output)
    found = measurer(MODELS[shape], W, X, key(), config=config, chunk_size=4)
    expected = reference_eds(MODELS[shape], *measured_paths(), config).mean(axis=1)
    np.testing.assert_allclose(found.per_path, expected, rtol=1e-3)
    assert found.stderr == pytest.approx(expected.std(ddof=1) / 3, rel=1e-3)


@every_measurer
def test_measuring_with_padding_counts_every_kept_position_alike(measurer):
    alphas, first, second = measured_paths()
    where = MASK & (np.arange(10) != first[0])[:, None]
    kept = where[first] & where[second]
    eds = np.ma.array(
        reference_eds(tagger, alphas, first, second, MEASURING, None, MASK), mask=~kept
    )
    found = measurer(tagger, W, X, key(), where=where, context=MASK, config=MEASURING)
    np.testing.assert_allclose(found.per_path, eds.mean(axis=1).filled(np.nan), rtol=1e-3)
    assert found.mean == pytest.approx(eds.mean(), rel=1e-3)
    assert np.arange(5) @ found.spectrum == pytest.approx(eds.mean(), rel=1e-3)
    with pytest.raises(InputError, match="nothing was measured"):
        measurer(tagger, W, X, key(), where=where & False, context=MASK, config=MEASURING)


@pytest.mark.thorough
def test_the_standard_error_of_a_masked_estimate_is_its_spread_over_keys():
    config = dataclasses.replace(MEASURING, num_paths=40)
    estimate = functools.partial(estimate_ed, tagger, W, X, where=MASK, config=config)
    results = jax.jit(jax.vmap(estimate))(jax.random.split(key(), 200))
    assert results.stderr.mean() == pytest.approx(float(results.mean.std(ddof=1)), rel=0.15)


def equinox_model(seed):
    layers = [eqx.nn.Linear(4, 3, key=key(seed)), eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(0.5)]
    return eqx.nn.inference_mode(eqx.nn.Sequential(layers))


def nnx_model(seed):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.tanh, nnx.Dropout(0.5, rngs=rngs))
    model.eval()
    return model


@pytest.mark.parametrize("measurer", [estimate_ed, measure_ed])
@pytest.mark.parametrize("build", [equinox_model, nnx_model])
def test_modules_are_params_and_compile_once(measurer, build):
    def apply_fn(model, x):
        return jax.vmap(model)(x) if build is equinox_model else model(x)

    models = [build(0), build(1)]
    measurer(apply_fn, models[0], X[:, 0], key(), config=MEASURING)
    with compiling_nothing():
        found = measurer(apply_fn, models[1], X[:, 0], key(), config=MEASURING)
    closed = estimate_ed(
        lambda _, x: apply_fn(models[1], x), None, X[:, 0], key(), config=MEASURING
    )
    np.testing.assert_allclose(found.per_path, closed.per_path, rtol=1e-3)


def test_models_that_cannot_be_traced_name_the_fix():
    model = nnx_model(0)
    model.train()
    with pytest.raises(InputError, match=r"model\.eval\(\)"):
        estimate_ed(lambda model, x: model(x), model, X[:, 0], key(), config=MEASURING)
    with pytest.raises(InputError, match=r"LogisticRegression.*on_host=True"):
        measure_ed(LogisticRegression.decision_function, LogisticRegression(), X[:, 0], key())
    with pytest.raises(InputError, match="leave out devices and memory_limit"):
        on_host(tagger, W, X, key(), memory_limit=1e9)


def test_a_scikit_learn_model_is_measured_as_its_twin_in_jax_is():
    x, sizes = X.reshape(50, 4), []
    fitted = LogisticRegression().fit(x, x[:, :3].argmax(axis=1))

    def decide(model, batch):
        assert type(batch) is np.ndarray and batch.flags.writeable
        sizes.append(len(batch))
        return model.decision_function(batch)

    options = {"config": MEASURING, "target_relative_stderr": 0.1, "chunk_size": 25}
    found = on_host(decide, fitted, x, key(), **options)
    weights = fitted.coef_.T, fitted.intercept_[None]
    expected = measure_ed(lambda p, x: x @ p[0] + p[1], weights, x, key(), **options)
    assert max(sizes) <= 25 and len(found.per_path) > 9
    np.testing.assert_allclose(found.per_path, expected.per_path, rtol=1e-3, atol=1e-5)


def test_on_the_host_token_ids_and_context_keep_their_types():
    table, seen = X.reshape(50, 4), set()

    def embed(w, ids):
        seen.add((type(ids), ids.dtype.name))
        return table[ids]

    def predict(w, x, mask):
        seen.add((type(mask), mask.dtype.name))
        return tagger(w, x, mask > 0)

    ids, mask = np.arange(50).reshape(10, 5), MASK.astype(np.int64)
    found = on_host(predict, W, ids, key(), embed=embed, context=mask, config=MEASURING)
    expected = estimate_ed(tagger, W, X, key(), context=MASK, config=MEASURING)
    assert seen == {(np.ndarray, "int64")}
    np.testing.assert_allclose(found.per_path, expected.per_path, rtol=1e-3)


def test_outputs_too_large_to_hold_are_refused_before_the_model_runs():
    def huge(w, x):
        return jnp.broadcast_to(x[:, :1, :1], (len(x), 10**6, 10**6))

    with pytest.raises(InputError, match=r"GiB.*fewer positions"):
        estimate_ed(huge, W, X, key())
