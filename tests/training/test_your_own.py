"""Users' own models, data, optimisers and penalties, in the trainer."""

import equinox as eqx
import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, log_without_timings, snapshot, tiny_config

from ed_jax import InputError, studies, training
from ed_jax.runs.log import read_metrics
from ed_jax.training import sharding
from ed_jax.training.own import Parts
from ed_jax.training.step import train_step
from ed_jax.training.train import prepare

RNG = np.random.default_rng(0)
Y = np.arange(240) % 3
X = (RNG.normal(size=(240, 6)) + 2 * np.eye(3, 6)[Y] + 1).astype(np.float32)
QUICK = {"ed.weight": 0, "measure.num_paths": 0}


class Linen(nn.Module):
    classes: int = 3
    activation: object = nn.relu
    rate: float = 0.2

    @nn.compact
    def __call__(self, x, train):
        x = self.activation(nn.Dense(8)(nn.BatchNorm(not train, momentum=0.75)(x)))
        return nn.Dense(self.classes)(nn.Dropout(self.rate, deterministic=not train)(x))


class NNX(nnx.Module):
    def __init__(self, classes, key):
        rngs = nnx.Rngs(key)
        self.norm = nnx.BatchNorm(6, momentum=0.75, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, classes, rngs=rngs)])

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.relu(self.layers[0](self.norm(x)))))


class Equinox(eqx.Module):
    norm: eqx.nn.BatchNorm
    layers: list
    dropout: eqx.nn.Dropout

    def __init__(self, classes, key):
        first, second = jax.random.split(key)
        self.norm = eqx.nn.BatchNorm(6, "batch", momentum=0.75, mode="batch")
        self.layers = [eqx.nn.Linear(6, 8, key=first), eqx.nn.Linear(8, classes, key=second)]
        self.dropout = eqx.nn.Dropout(0.2)

    def __call__(self, x, state, *, key=None):
        x, state = jax.vmap(self.norm, (0, None), (0, None), axis_name="batch")(x, state)
        x = self.dropout(jax.nn.relu(jax.vmap(self.layers[0])(x)), key=key)
        return jax.vmap(self.layers[1])(x), state


class Tokens(nn.Module):
    def setup(self):
        self.table, self.head = nn.Embed(9, 4), nn.Dense(3)

    def embed(self, ids):
        return self.table(ids)

    def classify(self, vectors):
        return self.head(vectors.mean(axis=1))

    def __call__(self, ids):
        return self.classify(self.embed(ids))


MODELS = {"Linen": Linen(), "NNX": NNX, "Equinox": Equinox}


def train(workdir, overrides=QUICK, **arguments):
    arguments = {"model": Linen(), "data": (X, Y)} | arguments
    return training.train_and_evaluate(tiny_config(overrides), workdir, progress=False, **arguments)


def build(overrides=QUICK, devices=4, **arguments):
    parts = Parts(**{"model": Linen(), "data": (X, Y)} | arguments)
    mesh = sharding.data_mesh(jax.devices()[:devices])
    return prepare(tiny_config(overrides), parts, mesh=mesh)


def native_outputs(name, run, x):
    if name == "Linen":
        return run.model.apply(run.variables, x, False)
    return run.model(x) if name == "NNX" else run.model[0](x, run.model[1])[0]


@pytest.mark.thorough_except("NNX")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_learns_resumes_bit_for_bit_and_opens(name, tmp_path):
    model = MODELS[name]
    keys = {"train.steps": 30, "eval.every": 10, "ed.weight": 0.1}
    keys |= {"optimizer.learning_rate": 0.05, "checkpoint.every": 0}
    data = {"train": (X[:160], Y[:160]), "test": (X[160:], Y[160:])}
    whole = train(tmp_path / "whole", keys, model=model, data=data)
    assert whole["test_accuracy"] > 0.7 and whole["ed"] > 0 and whole["test_examples"] == 80

    stop = [lambda step, metrics: True]
    assert train(tmp_path / "parts", keys, model=model, data=data, callbacks=stop)["step"] == 10
    assert train(tmp_path / "parts", keys, model=model, data=data) == whole
    assert log_without_timings(tmp_path / "parts") == log_without_timings(tmp_path / "whole")
    run, other = (training.load_run(tmp_path / part, model=model) for part in ("whole", "parts"))
    assert_same(run.variables, other.variables)

    outputs = native_outputs(name, run, jnp.asarray(X[160:]))
    assert_same(outputs, run.apply(run.variables, run.preprocess(X[160:])), atol=1e-5)
    assert np.mean(np.argmax(np.array(outputs), 1) == Y[160:]) == whole["test_accuracy"]


def one_step(trainer, step=0):
    state = trainer.first_state()
    batch = {"inputs": X[:48], "labels": Y[:48].astype(np.int32)}
    batch = jax.device_put(batch, sharding.by_row(trainer.plan.mesh))
    state = state._replace(step=state.step + step)
    state, metrics = train_step(trainer.plan, state, batch, trainer.numbers, jax.random.key(0))
    return jax.device_get((state.variables, metrics))


@pytest.mark.thorough_except("Equinox")
@pytest.mark.parametrize("name", MODELS)
def test_rivals_and_devices_leave_batch_norm_as_the_layer_would(name):
    keys = {"sam.rho": 0.05, "jacobian.weight": 0.1, "ed.weight": 0, "optimizer.name": "sgd"}
    trainer = build(keys, model=MODELS[name])
    variables, metrics = one_step(trainer)
    assert_same((variables, metrics), one_step(build(keys, 1, model=MODELS[name])), atol=1e-5)
    means = [x for x in jax.tree.leaves(variables["batch_stats"]) if x.shape == (6,)]
    assert any(np.allclose(x, 0.25 * X[:48].mean(axis=0), atol=1e-5) for x in means)
    assert metrics["jacobian_penalty"] > 0
    # The same batch and weights at another step differ only in their dropout.
    assert one_step(trainer, step=1)[1]["task_loss"] != metrics["task_loss"]


@pytest.mark.thorough_except("Linen")
@pytest.mark.parametrize("name", MODELS)
def test_microbatches_mixup_and_weight_decay(name):
    keys = QUICK | {"train.microbatches": 2, "mixup.alpha": 1, "optimizer.name": "sgd"}
    plain, decayed = (
        one_step(build(keys | {"optimizer.weight_decay": decay}, model=MODELS[name]))[0]["params"]
        for decay in (0, 1)
    )
    for a, b in zip(*map(jax.tree.leaves, (plain, decayed)), strict=True):
        assert np.array_equal(a, b) == (a.ndim < 2)


def test_a_penalty_sees_the_batch_with_its_own_statistics_and_no_dropout(tmp_path):
    def cross_entropy(context):
        logits = context.f(context.inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, context.targets).mean()

    penalties = {
        "again": cross_entropy,
        "clock": lambda context: 1.0 * context.step,
        "noise": lambda context: jax.random.uniform(context.key),
        "shrink": lambda context: optax.tree.norm(context.params),
    }
    train(tmp_path, QUICK | {"log.every": 1}, model=Linen(rate=0.0), penalties=penalties)
    rows = read_metrics(tmp_path)
    for step, row in enumerate(rows):
        assert row["again"] == pytest.approx(row["task_loss"], rel=1e-4) and row["clock"] == step
        assert row["loss"] == pytest.approx(row["task_loss"] + sum(map(row.get, penalties)))
    assert len({row["noise"] for row in rows}) == 12 and rows[-1]["shrink"] < rows[0]["shrink"]


def test_an_optimizer_without_state_takes_the_place_of_the_keys(tmp_path):
    first = jax.device_get(build().first_state().variables["params"])
    for steps in (2, 3):
        train(tmp_path, QUICK | {"train.steps": steps}, optimizer=optax.set_to_zero())
    assert_same(training.load_run(tmp_path, model=Linen()).params, first)
    assert "learning_rate" not in read_metrics(tmp_path)[-1]


@pytest.mark.thorough
def test_sources_and_named_classes_give_the_run_that_arrays_give(tmp_path):
    names = np.array(["ant", "bee", "cat"], object)[Y]
    pairs = [(x.astype(float), int(y)) for x, y in zip(X, Y, strict=True)]
    forms = [
        (X, Y),
        (jnp.asarray(X), Y[:, None] * 1.0),
        (X.tolist(), names),
        grain.MapDataset.source(pairs),
    ]
    results = [train(tmp_path / str(i), data=data) for i, data in enumerate(forms)]
    assert all(result == results[0] for result in results)
    assert training.load_run(tmp_path / "2", model=Linen()).class_names == ("ant", "bee", "cat")


def test_float_images_go_in_as_they_are_and_pixels_are_normalised():
    pixels = RNG.integers(256, size=(240, 4, 4, 1), dtype=np.uint8)
    model = nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(3)])
    keys = QUICK | {"data.mean": 0.5, "data.std": 0.25}
    for images, expected in ((pixels, (pixels / 255 - 0.5) / 0.25), (pixels * 1.0, pixels)):
        run = build(keys, model=model, data=(images, Y))
        np.testing.assert_allclose(run.task.prepare(jnp.asarray(images)), expected, atol=1e-5)
        assert ("in place of (0.25,)" in run.report.introduction) == (images is not pixels)


def test_given_splits_keep_their_roles_and_channels_first_is_not_misread():
    splits = build(
        data={"train": (X[:200], Y[:200]), "val": (X[200:], Y[200:])}
    ).problem.dataset.splits
    np.testing.assert_array_equal(splits["validation"].inputs, X[200:])
    assert len(splits["train"]) + len(splits["test"]) == 200
    with pytest.raises(InputError, match="channels last"):
        build(QUICK | {"model.name": "resnet"}, model=None, data=(np.ones((240, 3, 8, 8)), Y))


@pytest.mark.slow
def test_a_pytorch_data_set_is_read_by_workers(tmp_path):
    torch = pytest.importorskip("torch")
    source = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    assert train(tmp_path / "a", QUICK | {"data.workers": 1}, data=source) == train(tmp_path / "b")


@pytest.mark.thorough
def test_token_ids_are_joined_after_the_models_embedding(tmp_path):
    ids = 3 * Y[:, None] + RNG.integers(3, size=(240, 5))
    keys = {"train.steps": 30, "optimizer.learning_rate": 0.1, "measure.predictors": "final"}
    results = train(
        tmp_path, keys | {"eval.every": 0, "measure.examples": 32}, model=Tokens(), data=(ids, Y)
    )
    assert results["test_accuracy"] > 0.9 and results["ed"] > 0 and results["l2_norm"] > 0


def decay(weight):
    return {"decay": lambda context: weight * optax.tree.norm(context.params)}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    train(folder, optimizer=optax.adam(0.01), penalties=decay(0.1))
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(model=NNX), "the model"),
        (dict(model=Linen(activation=nn.tanh)), "the model"),
        (dict(model=Linen(rate=0.5)), "the training loss"),
        (dict(model=None), "model.name"),
        (dict(data=(X, np.roll(Y, 1))), "the data"),
        (dict(data=(X + (np.arange(240) == 7)[:, None], Y)), r"the \w+ data"),
        (dict(optimizer=optax.adam(0.02)), "the optimizer"),
        (dict(optimizer=None), "the optimizer"),
        (dict(penalties=decay(0.2)), "the penalty decay"),
        (dict(penalties=None), "the penalty decay"),
    ],
)
def test_another_experiment_is_refused_untouched(finished, change, message):
    before = snapshot(finished)
    with pytest.raises(InputError, match=f"different experiment.*{message}"):
        train(finished, **{"optimizer": optax.adam(0.01), "penalties": decay(0.1)} | change)
    assert snapshot(finished) == before


def test_a_run_opens_only_with_its_own_model(finished):
    assert training.load_run(finished, model=Linen(rate=0.0)).step == 12
    for model in (None, NNX, Linen(activation=nn.tanh)):
        with pytest.raises(InputError, match="model"):
            training.load_run(finished, model=model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(model=Linen(classes=5)), r"returns \[2, 5\], but the data needs 3"),
        (dict(model=lambda n, key: NNX(n - 1, key)), r"returns \[2, 2\]"),
        (dict(model=lambda n, key: eqx.nn.MLP(6, n, 4, 1, key=key)), "whole batch"),
        (dict(model=lambda n, key: jnp.tanh), "Linen, NNX or Equinox"),
        (dict(model=lambda: Linen()), r"factory\(num_outputs, key\)"),
        (dict(model="no.such:thing"), "No module named"),
        (dict(penalties={"each": lambda c: c.f(c.inputs)[:, 0]}), "penalty each.*a scalar"),
        (dict(penalties={"none": lambda c: None}), "penalty none"),
        (dict(penalties={"loss": lambda c: 0.0}), "rename"),
        (dict(penalties={"l2_norm": lambda c: 0.0}), "rename"),  # A predictor has that name.
        (dict(penalties=[len]), r"\{name: fn\}"),
        (dict(optimizer=optax.adam), "optax transformation"),
        (dict(callbacks=print), "list of functions"),
        (dict(task=len), "subclass"),
        (dict(data=(X, Y[:-1])), "same length"),
        (dict(data=X), "such pairs"),
        (dict(data={"train": (X, Y), "tset": (X, Y)}), "tset"),
        (dict(data={"train": (X, Y), "test": (X[:, :5], Y)}), "differ in kind"),
        (dict(data=(X, np.eye(3)[Y])), "argmax"),
        (dict(data=(X, np.arange(len(X)) % 3 / 2)), "is no class"),
        (dict(data=(X, Y - 1)), "label -1"),
        (dict(data=(X, np.where(Y, Y, np.nan))), "missing"),
        (dict(data=(X, Y * 0)), "needs two"),
        (dict(data=(np.where(X > 4, np.nan, X), Y)), "NaN"),
        (dict(data=[(X[0], 0), (X[1], 1), (X[2, :3], 2)] * 2), "example 2"),
        (dict(data=(np.ma.masked_greater(X, 4), Y)), "masked"),
        (dict(data=(X, np.ma.masked_equal(Y, 2))), "masked"),
        (dict(data=((X, Y), (X, Y))), "name the splits"),
        (dict(data=[X, X, Y, Y]), "name the splits"),
        (dict(data=(X.astype(int), Y)), "cannot be interpolated"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_written(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        train(tmp_path / "run", {}, **arguments)
    assert "\n" not in str(error.value) and not (tmp_path / "run").exists()


@pytest.mark.thorough
def test_a_study_takes_the_same_arguments(tmp_path):
    variants = [studies.Variant("plain"), studies.Variant("mixup", {"mixup.alpha": 1.0})]
    config = studies.study_config(tiny_config(QUICK), variants=variants, seeds=[0, 1])
    arguments = {"model": NNX, "data": (X, Y), "progress": False}
    study = studies.run_study(config, tmp_path / "study", **arguments)
    alone = train(tmp_path / "alone", QUICK | {"seed": 1}, model=NNX)
    assert study["runs"][1]["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-5)
    assert alone["test_loss"] != pytest.approx(study["runs"][0]["test_loss"], rel=1e-4)
    assert study["table"] == (tmp_path / "study/study.md").read_text()

    decays = studies.study_config(tiny_config(QUICK), grid={"optimizer.weight_decay": [0.0, 1.0]})
    with pytest.raises(InputError, match="no effect beside your own optimizer"):
        studies.run_study(decays, tmp_path / "other", optimizer=optax.adam(0.1), **arguments)


def test_a_study_does_not_recall_the_runs_of_other_code(tmp_path):
    config = studies.study_config(tiny_config(QUICK), variants=[studies.Variant("a")], seeds=[0])
    studies.run_study(config, tmp_path, model=Linen(), data=(X, Y))
    with pytest.raises(InputError, match="differs in the model"):
        studies.run_study(config, tmp_path, model=Linen(activation=nn.tanh), data=(X, Y))


@pytest.mark.thorough
def test_a_study_that_varies_the_measurement_trains_once_and_reports_each(tmp_path):
    grid = {"measure.output": ["softmax", "raw"], "eval.train_examples": [48, 96]}
    config = studies.study_config(
        tiny_config({"ed.weight": 0}), grid=grid, seeds=[0], metrics=["ed"]
    )
    runs = studies.run_study(config, tmp_path, progress=False)["runs"]
    assert len({(run["ed"], run["train_loss"]) for run in runs}) == 4
    assert len({run["folder"] for run in runs}) == 1
