"""However a user shards, the penalty and the measure are those of one device."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ed_jax
from ed_jax import EDConfig, ed_penalty, estimate_ed, measure_ed
from ed_jax.core.kernels import positions
from ed_jax.core.measuring.programs import Program

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 8)).astype(np.float32)
LABELS = np.arange(16) % 5
PARAMS = tuple(RNG.normal(size=shape).astype(np.float32) / 2 for shape in [(8, 64), (64, 5)])
MEASURING = EDConfig.for_measuring(num_paths=7, num_nodes=12, degree=5)
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]


def key():
    return jax.random.key(0)


def make_mesh(axis_type=AxisType.Explicit, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def network(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def assert_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())


def value_and_grad(params, x, targets, **options):
    def penalty(params):
        return ed_penalty(lambda x: network(params, x), x, key(), targets=targets, **options)

    return jax.value_and_grad(penalty)(params)


@pytest.mark.thorough_except("adjacent")
@pytest.mark.parametrize(
    ("pairing", "targets", "num_paths", "ambient", "jit"),
    [
        ("random", LABELS, None, True, True),
        ("adjacent", LABELS, None, True, True),
        ("random", None, 3, False, True),
        ("adjacent", LABELS, 3, True, True),  # Six points do not divide among four devices.
        ("random", LABELS, None, True, False),
    ],
)
def test_explicit_axes(pairing, targets, num_paths, ambient, jit):
    run = functools.partial(value_and_grad, pairing=pairing, config=EDConfig(num_paths=num_paths))
    expected = jax.jit(run)(PARAMS, X, targets)
    mesh = make_mesh(data=4)
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        batch = put(mesh, (X, targets), "data")
        assert_close((jax.jit(run) if jit else run)(put(mesh, PARAMS), *batch), expected)


@pytest.mark.thorough
def test_the_model_gets_points_that_are_sharded_like_its_batch():
    mesh, seen = make_mesh(data=2, model=2), []
    x, where = X.reshape(16, 2, 4), RNG.random((16, 2)) < 0.8

    def penalty(w, x, where, out_sharding=None):
        def f(x, scale):
            seen.append((jax.typeof(x).sharding.spec, jax.typeof(scale).sharding.spec))
            return jnp.sin(jnp.dot(x, w, out_sharding=out_sharding)) * (1 + scale[..., None])

        return ed_penalty(f, x, key(), where=where, context=where)

    w = PARAMS[0][:4, :6]
    expected = jax.jit(jax.value_and_grad(penalty))(w, x, where)
    with jax.set_mesh(mesh):
        sharded = functools.partial(penalty, out_sharding=P("data", None, "model"))
        found = jax.jit(jax.value_and_grad(sharded))(
            put(mesh, w, "model"), put(mesh, x, "data", None, "model"), put(mesh, where, "data")
        )
    assert_close(found, expected)
    assert seen[-1] == (P("data", None, "model"), P("data", None))


@pytest.mark.thorough_except("auto")
@pytest.mark.parametrize("kernel", ["auto", "plain"])
def test_paths_mapped_over_an_explicit_axis(kernel):
    def mean_ed(outputs, alphas):
        ed = functools.partial(ed_jax.path_ed, degree=2, kernel=kernel)
        return jax.vmap(ed)(alphas, outputs).mean()

    paths = X.reshape(4, 4, 8), np.tile(np.linspace(0, 1, 4, dtype=np.float32), (4, 1))
    run, mesh = jax.jit(jax.value_and_grad(mean_ed)), make_mesh(data=4)
    expected = run(*paths)
    with jax.set_mesh(mesh):
        assert_close(run(*put(mesh, paths, "data")), expected)


def test_the_halves_of_the_penalty_work_on_explicit_axes():
    def eds(x, labels):
        paths = ed_jax.sample_paths(x, key(), targets=labels)
        return ed_jax.paths_ed(lambda x: network(PARAMS, x), paths)

    mesh, expected = make_mesh(data=4), jax.jit(eds)(X, LABELS)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(eds)(*put(mesh, (X, LABELS), "data")), expected)


@pytest.mark.thorough_except("config0")
@pytest.mark.parametrize(
    ("config", "targets", "own_keys"),
    [
        (EDConfig(), LABELS, False),
        (EDConfig(), None, True),
        (EDConfig(num_nodes=8, normalize=True), LABELS, True),
        (EDConfig(kernel="plain"), LABELS, False),
        (EDConfig(kernel="plain", num_nodes=8), None, True),
    ],
)
def test_inside_shard_map(config, targets, own_keys):
    def on_shard(params, x, targets, index):
        own = jax.random.fold_in(key(), index) if own_keys else key()
        return ed_penalty(lambda x: network(params, x), x, own, targets=targets, config=config)

    def one_device(params):
        shards = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), (X, targets))
        return jax.vmap(functools.partial(on_shard, params))(*shards, jnp.arange(4)).mean()

    def mean(params, x, targets):
        return jax.lax.pmean(on_shard(params, x, targets, jax.lax.axis_index("data")), "data")

    mesh = make_mesh(data=4)
    wrap = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P()
    )
    expected = jax.jit(jax.value_and_grad(one_device))(PARAMS)
    with jax.set_mesh(mesh):
        arguments = put(mesh, PARAMS), *put(mesh, (X, targets), "data")
        assert_close(jax.jit(jax.value_and_grad(wrap(mean)))(*arguments), expected)
        assert_close(jax.jit(wrap(jax.value_and_grad(mean)))(*arguments), expected)


@pytest.mark.thorough
def test_many_positions_inside_shard_map(monkeypatch):
    def penalty(w, x):
        return ed_penalty(lambda x: jnp.sin(x.reshape(-1, 4, 2) @ w), x, key())

    mesh, w = make_mesh(data=4), PARAMS[1][:2]
    expected = jax.jit(
        jax.grad(lambda w: jax.vmap(penalty, (None, 0))(w, X.reshape(4, 4, 8)).sum())
    )(w)
    monkeypatch.setattr(positions, "_BLOCK_SIZE", 32)
    found = jax.shard_map(jax.grad(penalty), mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    assert_close(jax.jit(found)(put(mesh, w), put(mesh, X, "data")), expected)


@pytest.mark.thorough
def test_an_estimate_inside_shard_map():
    def estimate(x):
        return estimate_ed(network, PARAMS, x, key(), config=MEASURING).per_path

    mesh = make_mesh(data=4)
    found = jax.shard_map(estimate, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    expected = np.concatenate([estimate(shard) for shard in np.split(X, 4)])
    assert_close(jax.jit(found)(put(mesh, X, "data")), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize(
    "measurer",
    [
        estimate_ed,
        functools.partial(measure_ed, progress=False),
        functools.partial(measure_ed, progress=False, devices=jax.devices()[1:3]),
        functools.partial(measure_ed, progress=False, on_host=True),
    ],
    ids=["estimate", "measure", "other devices", "on host"],
)
def test_measuring_under_a_mesh(measurer, axis_type):
    options = {"config": MEASURING, "where": LABELS > 0}
    expected = estimate_ed(network, PARAMS, X, key(), **options)
    mesh = make_mesh(axis_type, data=4)
    with jax.set_mesh(mesh):
        found = measurer(network, put(mesh, PARAMS), put(mesh, X, "data"), key(), **options)
    np.testing.assert_allclose(found.per_path, expected.per_path, rtol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("ambient", [False, True])
def test_sharded_parameters_are_not_gathered(axis_type, ambient, monkeypatch):
    mesh, explicit = make_mesh(axis_type, data=2, model=2), axis_type == AxisType.Explicit
    params = put(mesh, PARAMS[0], None, "model"), put(mesh, PARAMS[1], "model")

    def parallel(params, x):
        out = NamedSharding(mesh, P(jax.typeof(x).sharding.spec[0])) if explicit else None
        return jnp.dot(jnp.tanh(x @ params[0]), params[1], out_sharding=out)

    programs, evaluate = [], Program.__call__

    def recording(program, *arguments):
        if jax.tree.structure(arguments[0]).num_leaves == len(params):
            programs.append(program.lower(*arguments).compile().as_text())
        return evaluate(program, *arguments)

    expected = estimate_ed(network, PARAMS, X, key(), config=MEASURING).per_path
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        with monkeypatch.context() as patch:
            patch.setattr(Program, "__call__", recording)
            found = measure_ed(parallel, params, X, key(), config=MEASURING, progress=False)
        assert len(programs) > 1
        estimate = jax.jit(functools.partial(estimate_ed, parallel, config=MEASURING))
        programs.append(estimate.lower(params, X, key()).compile().as_text())
        assert_close((found.per_path, estimate(params, X, key()).per_path), (expected, expected))
    for program in programs:  # Each device holds half of each weight, and never the whole.
        assert "f32[8,32]" in program and "f32[8,64]" not in program and "f32[64,5]" not in program
