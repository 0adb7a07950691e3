"""Programs written against b1e4d10's inner functions do what today's entry points do."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import assert_same, assert_same_run, tiny_config

import ed_jax
from ed_jax import rl, storage, training
from ed_jax.training import cost, evaluation, experiment, loop, objective, run_folder, step


class OwnTask:
    """As the released protocol had it: no base class, and no loss."""

    num_classes = 10

    def init(self, key, inputs):
        return {"params": {"kernel": 0.1 * jax.random.normal(key, (64, 10))}, "batch_stats": {}}

    def prepare(self, inputs, key=None):
        return inputs.reshape(len(inputs), -1) * 1.0

    def embed(self, variables, inputs):
        return inputs

    def predict(self, variables, points):
        return points @ variables["params"]["kernel"]

    def predict_training(self, variables, points, key):
        return self.predict(variables, points), {}

    def in_float32(self):
        return self


@pytest.mark.thorough
def test_an_experiment_runs_as_its_config_does(tmp_path):
    config = tiny_config({"ed.every": 2, "jacobian.weight": 0.1})
    built = experiment.build_experiment(config)
    results = loop.run_experiment(built, storage.as_path(tmp_path / "old"), progress=False)
    training.train_and_evaluate(config, tmp_path / "new", progress=False)
    assert_same_run(tmp_path / "old", tmp_path / "new")
    variables = jax.device_put(
        training.load_run(tmp_path / "old").variables, training.sharding.replicated(built.mesh)
    )
    assert evaluation.evaluate_tests(built, variables)["test_loss"] == results["test_loss"]
    assert evaluation.measure(built, variables)["ed"] == results["ed"]
    assert run_folder.default_workdir(built).name.startswith("digits_vit-")
    assert cost.step_flops(built) > 0


def test_replaced_fields_and_a_task_of_the_released_protocol_take_effect(tmp_path):
    built = experiment.build_experiment(tiny_config())
    plan = dataclasses.replace(built.plan, objective=objective.Objective(OwnTask()))
    built = dataclasses.replace(built, plan=plan, log_every=12, eval_every=0)
    results = loop.run_experiment(built, storage.as_path(tmp_path), progress=False)
    (row,) = training.metrics.read_metrics(tmp_path)
    assert results["parameters"] == 640 and "ed_penalty" not in row and results["ed"] > 0


def test_the_released_loss_is_the_task_loss_and_the_weighted_penalty():
    task, key = OwnTask(), jax.random.key(0)
    terms = objective.Objective(task, ed=ed_jax.EDConfig(kernel="plain"))
    x, y = np.random.default_rng(0).normal(size=(8, 64)), np.arange(8)
    variables, (examples, paths) = task.init(key, x), objective.draw(terms, x, y, key)
    strengths = objective.Strengths(0.1, ed_weight=2.0)
    total, (metrics, _) = objective.loss(terms, variables, examples, paths, strengths, key, key)
    expected = ed_jax.paths_ed(lambda x: task.predict(variables, x), paths, config=terms.ed).mean()
    assert_same(total, metrics["task_loss"] + 2 * expected, atol=1e-4)
    assert step.TrainState._fields == ("step", "variables", "opt_state")


def test_moved_modules_are_the_same_objects_and_unknown_names_still_fail():
    from ed_jax.data import loading
    from ed_jax.data.transforms import loading as moved

    assert loading is moved and training.defaults.is_ppo(rl.default_config())
    with pytest.raises(ImportError):
        from ed_jax.training import nothing  # noqa: F401


def test_evaluating_needs_only_the_methods_that_it_calls():
    class Echo:
        prepare = staticmethod(lambda inputs: inputs)
        embed = predict = staticmethod(lambda variables, inputs: inputs)

    batch = {"inputs": np.eye(3), "labels": np.array([0, 1, 1]), "mask": np.ones(3, bool)}
    assert evaluation.evaluate(Echo(), {}, [batch])["accuracy"] == 2 / 3
