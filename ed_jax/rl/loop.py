"""PPO's training loop, and its evaluation."""

import functools
import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from ed_jax import plots, storage
from ed_jax.core.measure import measure_ed
from ed_jax.core.paths import PyTree
from ed_jax.rl import play, policy
from ed_jax.rl.experiment import Experiment, build_experiment
from ed_jax.rl.update import init_state, update
from ed_jax.training import predictors, recorder, run_folder, sharding
from ed_jax.training.metrics import Row
from ed_jax.training.step import TrainState

_SHOWN = ("episode_return", "validation_return", "ed_penalty")


def train_and_evaluate(
    config: ConfigDict, workdir: storage.PathLike | None = None, *, progress: bool = True
) -> dict[str, Any]:
    """Trains, or resumes, a PPO run. It works as `training.train_and_evaluate` does."""
    experiment = build_experiment(config)
    folder = storage.as_path(workdir) if workdir else run_folder.default_workdir(experiment)
    if progress:
        size = experiment.num_envs * experiment.rollout_length
        print(f"Run folder: {folder}", flush=True)
        print(f"Game: {experiment.game.task}; each step is a rollout of {size:,}.", flush=True)
    return run_experiment(experiment, folder, progress=progress)


def run_experiment(
    experiment: Experiment, folder: epath.Path, *, progress: bool = True
) -> dict[str, Any]:
    """`train_and_evaluate`, for an experiment that is already built."""
    size = experiment.num_envs * experiment.rollout_length

    def describe(row: Row, speed: float) -> Row:
        total, count = row.pop("return_sum"), row.pop("episode_count")
        row |= {"env_steps": row["step"] * size, "steps_per_second": speed * size}
        return row | ({"episode_return": total / count} if count else {})

    state = init_state(experiment.plan, jax.random.key(experiment.seed), experiment.example)
    with recorder.recording(folder, experiment, state, progress) as run:
        steps = _train(experiment, run.state, run.start)
        scores = run.follow(steps, functools.partial(_scores, experiment), describe, _SHOWN)
        assert run.log is not None
        results = {
            "step": experiment.steps,
            "env_steps": experiment.steps * size,
            **scores,
            **_returns(experiment, "test", _chooser(experiment, run.state)),
            **_random_returns(experiment),
            **experiment.reporting,
            "parameters": sum(x.size for x in jax.tree.leaves(run.state.variables["params"])),
        }
        if speeds := [row["steps_per_second"] for row in run.log.rows]:
            results["steps_per_second"] = statistics.median(speeds)
        run.finish(results, plots.returns_figure)
        return results


def _train(experiment: Experiment, state: TrainState, start: int) -> recorder.Steps:
    plan, game = experiment.plan, experiment.game
    act_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(experiment.seed), 1))
    strengths, reward_sums = sharding.replicate(
        (experiment.strengths, np.zeros(experiment.num_envs, np.float32)), plan.mesh
    )
    pool = game.open("train", experiment.num_envs, experiment.seed, start + 1)
    try:
        collector = play.Collector(game, pool)
        for step in range(start, experiment.steps):
            act = _acting(experiment, state, jax.random.fold_in(act_key, step))
            rollout, finished = collector.collect(act, experiment.rollout_length)
            state, reward_sums, metrics = update(
                plan, state, sharding.replicate(rollout, plan.mesh), reward_sums, strengths,
                update_key,
            )  # fmt: skip
            yield state, metrics | {"return_sum": sum(finished), "episode_count": len(finished)}
    finally:
        pool.close()


def _local_params(state: TrainState) -> PyTree:
    return jax.tree.map(lambda x: x.addressable_data(0), state.variables["params"])


def _acting(experiment: Experiment, state: TrainState, key: jax.Array) -> play.Act:
    params = _local_params(state)
    return lambda seen, time: policy.act(experiment.plan.model, params, seen, key, time)


def _chooser(experiment: Experiment, state: TrainState) -> play.Choose:
    act = _acting(experiment, state, jax.random.key(predictors.MEASURE_SEED))
    return lambda seen, time: np.asarray(act(seen, time)[0])


def _returns(experiment: Experiment, split: str, choose: play.Choose) -> dict[str, float]:
    found = play.episode_returns(
        experiment.game, split, choose, experiment.episodes, predictors.MEASURE_SEED
    )
    stderr = found.std(ddof=1) / math.sqrt(len(found))
    return {f"{split}_return": float(found.mean()), f"{split}_return_stderr": float(stderr)}


def _random_returns(experiment: Experiment) -> dict[str, float]:
    choose = play.random_policy(experiment.game, predictors.MEASURE_SEED)
    found = _returns(experiment, "train", choose) | _returns(experiment, "test", choose)
    return {f"random_{name}": value for name, value in found.items()}


def _scores(experiment: Experiment, state: TrainState) -> dict[str, float]:
    choose = _chooser(experiment, state)
    scores = _returns(experiment, "train", choose) | _returns(experiment, "validation", choose)
    if experiment.measure is None:
        return scores
    estimate = measure_ed(
        policy.Actor(experiment.plan.model.clone(dtype=jnp.dtype("float32"))),
        _local_params(state),
        play.sample_observations(experiment.game, predictors.MEASURE_SEED),
        jax.random.key(predictors.MEASURE_SEED),
        config=experiment.measure,
        embed=_embed,
        chunk_size=experiment.measure_chunk_size,
        progress=False,
    )
    return scores | predictors.ed_figures(estimate)


def _embed(params: PyTree, observations: jax.Array) -> jax.Array:
    return policy.preprocess(observations)
