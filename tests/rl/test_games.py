"""PPO on the real games. These need the `rl` extra and Qt."""

import dataclasses
import json
import os
import signal

import numpy as np
import pytest
from helpers import assert_same, finish, flags, logged_steps, snapshot, start, wait_for

from ed_jax import rl, training
from ed_jax.core.measuring.examples import Examples
from ed_jax.rl import envs, play, policy, update
from ed_jax.runs.log import read_metrics

pytestmark = pytest.mark.slow

SHORT = {
    "train.steps": 2, "env.num_envs": 4, "ppo.rollout_length": 16, "ppo.minibatches": 2,
    "ed.num_paths": 4, "ed.ramp_fraction": 0.0, "eval.episodes": 2, "log.every": 1,
    "measure.num_paths": 2, "measure.num_nodes": 8, "measure.degree": 3,
}  # fmt: skip
PICTURES = SHORT | {"model.channels": (4,), "model.width": 16, "model.patch_size": 8}


def configured(name, overrides):
    return training.override(training.load_config(name), overrides)


@pytest.mark.parametrize("weight", [0.0, 0.03])
@pytest.mark.optimized
def test_ppo_solves_cartpole(weight, tmp_path):
    config = configured("cartpole_ppo", {"ed.weight": weight})
    results = rl.train_and_evaluate(config, tmp_path, progress=False)
    assert results["test_return"] >= 475


@pytest.mark.parametrize("game", ["dodgeball", "FruitBot", "jumper", "starpilot"])
def test_each_game_trains_with_ed(game, tmp_path):
    config = configured("procgen_ppo", PICTURES | {"env.name": game, "checkpoint.every": 1})
    results = rl.train_and_evaluate(config, tmp_path, progress=False)
    assert results["ed"] > 0 and np.isfinite(results["test_return"])
    assert all(row["ed_penalty"] > 0 for row in read_metrics(tmp_path) if row["step"])
    first, second = (rl.load_policy(tmp_path, step).params["policy_head"] for step in (1, 2))
    assert np.abs(first["kernel"] - second["kernel"]).max() > 1e-5
    assert (tmp_path / "curves.png").exists()


def test_the_levels_played_in_evaluation_are_not_those_of_training():
    game = envs.find_game("starpilot", num_levels=5)
    played = {}
    for split in ("train", "validation", "test"):
        pool = game.open(split, 16, 0)
        played[split] = {int(seed) for _ in range(5) for seed in pool.reset()[1]["level_seed"]}
    assert played["train"] == set(range(5))
    assert min(map(len, (played["validation"], played["test"]))) > 50
    assert len(set.union(*played.values())) == sum(map(len, played.values()))


def test_the_step_after_an_episode_is_a_masked_reset():
    game = envs.find_game("CartPole-v1")

    def push_left(observations, time):
        return np.zeros(2, np.int32), np.zeros(2), np.zeros(2)

    rollout, finished = play.Collector(game, game.open("train", 2, 0)).collect(push_left, 40)
    assert len(finished) == rollout.terminated.sum() > 4
    np.testing.assert_array_equal(rollout.valid[1:], ~rollout.terminated[:-1])
    # CartPole pays 1 for every real step, and ends when the pole has tilted by 12°.
    np.testing.assert_array_equal(rollout.rewards, rollout.valid)
    np.testing.assert_array_equal(
        np.abs(rollout.observations[..., 2]) > np.radians(12), ~rollout.valid
    )


def test_a_killed_run_keeps_its_weights_statistics_and_step(tmp_path):
    overrides = SHORT | {"train.steps": 100, "checkpoint.every": 10, "checkpoint.keep": 0}
    arguments = ["--config=cartpole_ppo", f"--workdir={tmp_path}", *flags(overrides)]
    process = start(arguments)
    wait_for(lambda: (tmp_path / "checkpoints/10").exists(), process)
    process.kill()
    finish(process, -signal.SIGKILL)
    before = rl.load_policy(tmp_path)
    assert before.step < 100
    finish(start(arguments))
    assert_same(before.params, rl.load_policy(tmp_path, before.step).params)
    assert [step for step in logged_steps(tmp_path) if step] == list(range(1, 101))
    later = rl.load_policy(tmp_path, before.step + 10)
    assert 500 < later.reward_statistics.number - before.reward_statistics.number <= 640
    # The rate follows the step, and the weights go on from where they were.
    rows = {row["step"]: row for row in read_metrics(tmp_path)}
    assert rows[before.step + 1]["learning_rate"] < rows[before.step]["learning_rate"]
    assert rows[before.step + 1]["param_norm"] == pytest.approx(
        rows[before.step]["param_norm"], 0.01
    )
    files = snapshot(tmp_path / "checkpoints")
    finish(start(arguments))
    assert snapshot(tmp_path / "checkpoints") == files


def test_a_study_of_ppo_gives_a_table_and_curves(tmp_path):
    overrides = SHORT | {"env.name": "CartPole-v1", "model.name": "mlp", "seeds": "0,1"}
    arguments = ["--config=starpilot_small", f"--workdir={tmp_path}", *flags(overrides)]
    assert "PPO with ED" in finish(start(arguments, module="experiments.sweep"))
    results = [json.loads(file.read_text()) for file in tmp_path.glob("runs/*/results.json")]
    assert len(results) == 4 and (tmp_path / "starpilot_small_curves.png").exists()


def test_an_unknown_game_gets_a_suggestion(tmp_path):
    arguments = ["--config=procgen_ppo", "--config.env.name=starpilto", f"--workdir={tmp_path}/run"]
    output = finish(start(arguments), 2)
    assert "Did you mean starpilot?" in output and "dodgeball" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("owner", "name", "call", "message"),
    [
        (policy, "act", 3, "before the first step"),
        (update, "update", 2, "Saved step 1"),
        (play, "episode_returns", 1, "Saved step 2"),
        (Examples, "read", 1, "Saved step 2"),
        (play, "random_policy", 2, "Saved step 2"),
    ],
)
def test_a_stop_takes_effect_in_every_phase(owner, name, call, message, tmp_path, monkeypatch):
    keys = {"train.steps": 2, "env.num_envs": 4, "ed.weight": 0, "eval.episodes": 2}
    config = training.override(training.load_config("cartpole_ppo"), keys)
    calls = []
    original = getattr(owner, name)

    def signalling(*args):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*args)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, signalling)
        with pytest.raises(training.Interrupted, match=message):
            rl.train_and_evaluate(config, tmp_path, progress=False)
    assert len(calls) == call and not (tmp_path / "results.json").exists()
    assert rl.train_and_evaluate(config, tmp_path, progress=False)["step"] == 2
    assert logged_steps(tmp_path) == [2]


def test_ataris_stacked_frames_are_channels():
    game = envs.find_game("Pong-v5")
    pool = game.open("train", 2, 0)
    raw = dataclasses.replace(game, stacked=False).open("train", 2, 0)
    assert game.observation_shape == (84, 84, 4)
    np.testing.assert_array_equal(pool.reset()[0][..., 3], raw.reset()[0][:, 3])
    actions = np.ones(2, int)
    np.testing.assert_array_equal(pool.step(actions)[0][..., 0], raw.step(actions)[0][:, 0])
