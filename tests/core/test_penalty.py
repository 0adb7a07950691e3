"""`ed_penalty`: its value, its cost, its errors, and how it composes."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from flax import nnx

import ed_jax
from ed_jax import EDConfig, InputError, ed_penalty

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 5)).astype(np.float32)
LABELS = np.arange(12) % 3
W = RNG.normal(size=(5, 3)).astype(np.float32)


def key(seed=0):
    return jax.random.key(seed)


def model(x, w=W):
    return 3 * jnp.tanh(x @ w)


def rows_through(operation, f, *arguments):
    """The batch of each such operation in the traced program."""
    return [
        int(n)
        for n in re.findall(rf"\[(\d+)\S* = {operation} ", str(jax.make_jaxpr(f)(*arguments)))
    ]


@pytest.mark.parametrize("anchored", [False, True])
def test_value_matches_numpy_on_the_same_paths(anchored):
    targets = LABELS if anchored else None
    config = EDConfig(num_nodes=6, degree=4)
    paths = jax.device_get(ed_jax.sample_paths(X, key(), targets=targets, config=config))
    expected = []
    for alphas, x1, x2 in zip(paths.alphas, paths.x1, paths.x2, strict=True):
        outputs = reference.softmax(
            3 * np.tanh((np.outer(alphas, x1) + np.outer(1 - alphas, x2)) @ W)
        )
        if anchored:
            for row, end in ((0, x2), (-1, x1)):
                outputs[row] = np.eye(3)[LABELS[(end == X).all(1)][0]]
        expected.append(reference.path_ed(alphas, outputs, degree=4))
    actual = jax.jit(lambda: ed_penalty(model, X, key(), targets=targets, config=config))()
    assert actual == pytest.approx(np.mean(expected), rel=1e-4)


@pytest.mark.parametrize(
    ("config", "targets", "points"),
    [
        (EDConfig(), LABELS, 6 * 2),
        (EDConfig(), None, 6 * 4),
        (EDConfig(num_paths=20, num_nodes=15, degree=7), LABELS, 20 * 13),
    ],
)
def test_the_model_sees_only_the_nodes_it_must(config, targets, points):
    def penalty():
        return ed_penalty(lambda x: model(jnp.arcsinh(x)), X, key(), targets=targets, config=config)

    assert rows_through("asinh", penalty) == [points]


def test_labels_and_their_rows_anchor_alike():
    penalty = jax.jit(lambda targets: ed_penalty(model, X, key(), targets=targets))
    assert penalty(LABELS.astype(np.uint8)) == pytest.approx(
        float(penalty(np.eye(3)[LABELS])), rel=1e-6
    )
    assert np.isnan(penalty(LABELS + 3))


@pytest.mark.parametrize("pairing", ["random", "adjacent"])
def test_pairs_are_distinct_and_reuse_no_example_early(pairing):
    for size, count in [(2, 1), (2, 5), (7, 3), (7, 8), (12, 2), (12, 4), (12, 6), (12, 15)]:
        pairs = jax.jit(ed_jax.pair_examples, static_argnames=("num_paths", "pairing"))
        first, second = jax.device_get(pairs(np.arange(size), key(), count, pairing=pairing))
        assert len(first) == len(second) == count and (first != second).all()
        if count <= size // 2:
            assert len({*first, *second}) == 2 * count


def test_random_pairing_crosses_classes_in_a_sorted_batch():
    first, second = ed_jax.pair_examples(np.repeat(np.arange(4), 100), key(), 200)
    assert np.mean(first != second) == pytest.approx(0.75, abs=0.1)


def test_composes_with_vmap_scan_and_pytrees():
    keys = jax.random.split(key(), 3)
    one = jax.jit(lambda k: ed_penalty(model, X, k))
    expected = [float(one(k)) for k in keys]
    np.testing.assert_allclose(jax.jit(jax.vmap(one))(keys), expected, rtol=1e-4)
    np.testing.assert_allclose(
        jax.lax.scan(lambda c, k: (c, one(k)), 0, keys)[1], expected, rtol=1e-4
    )

    def joined(parts):
        return model(jnp.concatenate([parts["a"], parts["b"]], axis=1))

    split = jax.jit(
        lambda config: ed_penalty(joined, {"a": X[:, :2], "b": X[:, 2:]}, keys[0], config=config)
    )
    assert split(EDConfig()) == pytest.approx(expected[0], rel=1e-4)


def linen_model():
    module = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(3)])
    return module.apply, module.init(key(), X)


def nnx_model():
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(5, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 3, rngs=rngs))
    graph, state = nnx.split(module)
    return lambda state, x: nnx.merge(graph, state)(x), state


@pytest.mark.thorough_except("nnx")
@pytest.mark.parametrize("build", [linen_model, nnx_model, lambda: (lambda w, x: model(x, w), W)])
def test_descending_the_penalty_lowers_measured_ed(build):
    apply_fn, params = build()
    optimizer = optax.adam(3e-2)

    def step(carry, k):
        params, state = carry
        grads = jax.grad(lambda p: ed_penalty(lambda x: apply_fn(p, x), X, k))(params)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), None

    (trained, _), _ = jax.lax.scan(
        step, (params, optimizer.init(params)), jax.random.split(key(), 60)
    )
    config = EDConfig(num_paths=32, num_nodes=16, degree=7)
    before, after = (
        ed_jax.estimate_ed(apply_fn, p, X, key(), config=config) for p in (params, trained)
    )
    assert after.mean < 0.7 * before.mean


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(f=lambda x: x[:, :1]), 'output="raw"'),
        (dict(f=lambda x: x[:, 0]), 'output="sigmoid"'),
        (dict(f=lambda x: x.sum()), r"\[n, C\]"),
        (dict(f=lambda x: (x, x)), "only the logits"),
        (dict(inputs=np.ones((4, 5), np.uint8)), "pixels to floats"),
        (dict(inputs=np.ones((4, 5), np.int32)), "embeddings"),
        (dict(inputs=X[:1]), "at least 2"),
        (dict(inputs=(X, X[:3])), "one row for each example"),
        (dict(targets=LABELS, config=EDConfig(output="raw")), "cannot anchor"),
        (dict(targets=LABELS, config=EDConfig(num_nodes=2, degree=1)), "at least 3"),
        (dict(targets=LABELS + 1), "Label 3 is out of range"),
        (dict(targets=LABELS[:5]), "integer labels"),
        (dict(targets=LABELS.astype(float)), "integer labels"),
        (dict(targets=LABELS[:, None]), r"shape \[n, 3\].* they are int64\[n, 1\]"),
        (dict(targets=2 * np.eye(3)[LABELS] - 1, config=EDConfig(output="sigmoid")), "from -1"),
        (dict(where=LABELS), "boolean array"),
        (dict(where=LABELS[:5] > 0), r"boolean array \[12, ...\]"),
        (dict(where=X > 0), r"outputs\[..., None\]"),
        (dict(context={"mask": X[:5]}), "context needs 12 rows"),
        (dict(inputs=(X, LABELS)), "as `context`"),
        (dict(config=EDConfig(num_paths=10**8, num_nodes=10**4)), "lower num_paths or num_nodes"),
        (dict(pairing="sorted"), "random, adjacent"),
    ],
)
def test_bad_input_names_the_fix(arguments, message):
    with pytest.raises(InputError, match=message):
        ed_penalty(**(dict(f=model, inputs=X, key=key()) | arguments))


@pytest.mark.parametrize(
    "settings",
    [
        dict(num_nodes=3), dict(degree=0), dict(num_paths=0), dict(num_paths=2.5), dict(pca_dim=-1),
        dict(damping=-1.0), dict(damping=float("nan")), dict(basis="fourier"), dict(nodes="grid"),
        dict(output="logits"), dict(normalize="no"), dict(kernel="fast"),
        dict(num_paths=10**9), dict(num_nodes=10**6), dict(num_nodes=10**5, degree=10**4),
    ],
)  # fmt: skip
def test_impossible_settings_are_refused_by_name(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        EDConfig(**settings)


def test_too_few_nodes_are_refused_by_path_ed():
    with pytest.raises(InputError, match="at least 5 nodes"):
        ed_jax.path_ed(np.linspace(0, 1, 4), np.eye(4), degree=4)


@pytest.mark.thorough_except("sigmoid")
@pytest.mark.parametrize(("output", "shape"), [("softmax", (3, 4)), ("sigmoid", ())])
def test_own_outputs_as_anchors_give_ed_without_anchors_from_half_the_points(output, shape):
    rng, key, config = np.random.default_rng(0), jax.random.key(0), ed_jax.EDConfig(output=output)
    x, w = rng.normal(size=(8, 5)).astype("f4"), rng.normal(size=(5, *shape)).astype("f4")
    ends = ed_jax.sample_paths(x, key, targets=np.arange(8), config=config)

    def model(w):
        return lambda x: 2 * jnp.arcsinh(jnp.tensordot(x, w, 1))

    def own(w):
        return ed_jax.ed_penalty(model(w), x, key, outputs=model(w)(x), config=config)

    def evaluated(w):
        return ed_jax.paths_ed(model(w), ends._replace(y1=None, y2=None), config=config).mean()

    found, expected = (jax.jit(jax.value_and_grad(f))(w) for f in (own, evaluated))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)
    assert [rows_through("asinh", f, w) for f in (own, evaluated)] == [[8, 8], [16]]


def test_outputs_that_cannot_anchor_are_refused():
    x, key = np.eye(4, dtype="f4"), jax.random.key(0)
    for wrong, message in [
        ({"outputs": x, "targets": x}, "only one"),
        ({"outputs": np.arange(4)}, "Labels go in targets"),
        ({"outputs": x[:3]}, "for the 4 examples"),
    ]:
        with pytest.raises(ed_jax.InputError, match=message):
            ed_jax.ed_penalty(jnp.sin, x, key, **wrong)
