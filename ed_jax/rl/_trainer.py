"""PPO as a `Trainer`. Its steps are rollouts."""

import dataclasses
import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ed_jax import plots
from ed_jax.config._checks import method_config
from ed_jax.config._overrides import fields_of, resolve, schema_of
from ed_jax.config._ppo import PPOSettings
from ed_jax.core.errors import InputError
from ed_jax.core.measure import measure_ed
from ed_jax.core.numerics import PyTree
from ed_jax.rl import envs, play, policy, update
from ed_jax.rl._building import build_model, checked
from ed_jax.runs import signals
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.metrics import Row
from ed_jax.runs.recorder import Recorder, Scores, Steps
from ed_jax.runs.trainer import Trainer, _counting_device, _describe_ed, count_flops
from ed_jax.training import sharding
from ed_jax.training._predictors import MEASURE_SEED, ed_figures
from ed_jax.training._sizes import check_needs
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.penalty import Hyperparameters

MAX_ROLLOUT_BYTES = 2**33


class PPOTrainer(Trainer):
    """Trains a policy on a game."""

    schema, main_score = PPOSettings, "return"
    shown = ("episode_return", "validation_return", "ed_penalty")

    @classmethod
    def build(cls, config: Any, parts: Any = None, mesh: Mesh | None = None) -> "PPOTrainer":
        """Checks a config and finds its game."""
        if schema_of(config) is not cls.schema:
            raise InputError("That config trains a classifier; use training.train_and_evaluate.")
        if parts:
            raise InputError(
                "PPO takes no model, data, optimizer, penalties or task; leave them out."
            )
        if jax.process_count() > 1:
            raise InputError(
                "PPO runs on one host's devices; start one process, with --single_host."
            )
        mesh = mesh or sharding.data_mesh()
        config = checked(resolve(config), mesh.size)
        return cls(
            config, envs.find_game(config.env.name, config.env.mode, config.env.num_levels), mesh
        )

    def __init__(self, config: PPOSettings, game: envs.Game, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.game, self.size = game, config.env.num_envs * config.ppo.rollout_length
        self.example = np.zeros((1, *game.observation_shape), game.observation_dtype)
        if self.size * self.example.nbytes > MAX_ROLLOUT_BYTES:
            raise InputError("A rollout may hold 8 GiB; lower env.num_envs or ppo.rollout_length.")
        model = build_model(config.model, game.num_actions)
        shapes = jax.tree.leaves(jax.eval_shape(model.init, jax.random.key(0), self.example))
        check_needs({"model.width or model.channels": 3 * 4 * sum(x.size for x in shapes)})
        updates = self.steps * config.ppo.epochs * config.ppo.minibatches
        self.plan = update.UpdatePlan(
            model=build_model(config.model, game.num_actions, in_loop=True),
            optimizer=OptimizerPlan(updates, **fields_of(OptimizerPlan, config.optimizer)),
            mesh=mesh,
            microbatches=config.train.microbatches,
            ed=method_config(config, "ed") if config.ed.weight else None,
            ramp_steps=round(config.ed.ramp_fraction * self.steps),
            **fields_of(update.UpdatePlan, config.ppo),
        )
        rate, decay = config.optimizer.learning_rate, config.optimizer.weight_decay
        numbers = Hyperparameters(rate, decay, ed_weight=config.ed.weight)
        self.hyperparameters = jax.tree.map(np.float32, numbers)
        # Tracing finds a model that does not fit the game.
        self._params = jax.eval_shape(self.first_state).variables["params"]
        self.fingerprint, self.reporting["episodes"] = {"game": game.task}, config.eval.episodes
        self.metrics += [f"{split}_return" for split in ("train", "validation", "test")]
        self.introduction = f"Game: {game.task}; each step is a rollout of {self.size:,}."

    def first_state(self, resuming: bool = False) -> TrainState:
        return update.init_state(self.plan, jax.random.key(self.config.seed), self.example)

    def train(self, state: TrainState, start: int) -> Steps:
        config, count = self.config, self.config.env.num_envs
        act_key, key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), 1))
        numbers, sums = sharding.replicate(
            (self.hyperparameters, np.zeros(count, np.float32)), self.mesh
        )
        pool = self.game.open("train", count, config.seed, start + 1)
        try:
            collector = play.Collector(self.game, pool)
            for step in range(start, self.steps):
                act = self._acting(state, jax.random.fold_in(act_key, step))
                rollout, finished = collector.collect(act, config.ppo.rollout_length)
                rollout = sharding.replicate(rollout, self.mesh)
                state, sums, metrics = update.update(self.plan, state, rollout, sums, numbers, key)
                signals.poll_until_ready(metrics["loss"])
                yield state, metrics | {"return_sum": sum(finished), "episode_count": len(finished)}
        finally:
            pool.close()

    def scores(self, state: TrainState) -> Scores:
        scores = self._returns(self._chooser(state), "train", "validation")
        if self.measure is None:
            return scores
        estimate = measure_ed(
            policy.Actor(self.plan.model.clone(dtype=jnp.dtype("float32"))),
            _local_params(state),
            play.sample_observations(self.game, MEASURE_SEED),
            jax.random.key(MEASURE_SEED),
            config=self.measure,
            embed=_embed,
            chunk_size=self.config.measure.chunk_size,
            transform=signals.polled,
            progress=False,
        )
        return scores | ed_figures(estimate)

    def final_scores(self, run: Recorder) -> Scores:
        results = {
            "env_steps": run.step * self.size,
            **self._returns(self._chooser(run.state), "test"),
        }
        random = play.random_policy(self.game, MEASURE_SEED)
        chance = self._returns(lambda *seen: random(*signals.polled(seen)), "train", "test")
        results |= {f"random_{name}": value for name, value in chance.items()}
        if speeds := [row["steps_per_second"] for row in (run.log.rows if run.log else ())]:
            results["steps_per_second"] = statistics.median(speeds)
        return results

    def describe_step(self, row: Row, speed: float) -> Row:
        total, count = row.pop("return_sum"), row.pop("episode_count")
        row |= {"env_steps": row["step"] * self.size, "steps_per_second": speed * self.size}
        return row | ({"episode_return": total / count} if count else {})

    def describe_data(self) -> dict[str, Any]:
        return dataclasses.asdict(self.game)

    figure = staticmethod(plots.returns_figure)

    def summary(self, results: Scores) -> str:
        returns = ", ".join(
            f"{name.replace('_', ' ')} {results[f'{name}_return']:.2f} ± "
            f"{results[f'{name}_return_stderr']:.2f}"
            for name in ("train", "validation", "test", "random_test")
        )
        steps = f"{results['env_steps']:,} environment steps"
        return f"Return after {steps}: {returns}.{_describe_ed(results)}"

    def step_flops(self) -> float:
        """Those of the gradient on one minibatch, without the cost of playing."""
        mesh = sharding.data_mesh([_counting_device()])
        plan = dataclasses.replace(self.plan, microbatches=1, mesh=mesh)
        size = self.size // self.plan.minibatches
        observations = jax.ShapeDtypeStruct((size, *self.example.shape[1:]), self.example.dtype)
        actions, numbers = (
            jax.ShapeDtypeStruct((size,), kind) for kind in (jnp.int32, jnp.float32)
        )
        batch = update.Transitions._make([observations, actions, *[numbers] * 5])
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._params)
        gradient = jax.jit(update.minibatch_gradient, static_argnums=0)
        return count_flops(gradient.lower(plan, params, batch, 1.0, jax.random.key(0)))

    def _acting(self, state: TrainState, key: jax.Array) -> play.Act:
        model, params = self.plan.model, _local_params(state)
        return lambda seen, time: policy.act(model, params, signals.polled(seen), key, time)

    def _chooser(self, state: TrainState) -> play.Choose:
        act = self._acting(state, jax.random.key(MEASURE_SEED))
        return lambda seen, time: np.asarray(act(seen, time)[0])

    def _returns(self, choose: play.Choose, *splits: str) -> dict[str, float]:
        scores: Scores = {}
        for split in splits:
            found = play.episode_returns(
                self.game, split, choose, self.config.eval.episodes, MEASURE_SEED
            )
            stderr = float(found.std(ddof=1)) / math.sqrt(len(found))
            scores |= {f"{split}_return": float(found.mean()), f"{split}_return_stderr": stderr}
        return scores


def _local_params(state: TrainState) -> PyTree:
    return jax.tree.map(lambda x: x.addressable_data(0), state.variables["params"])


def _embed(params: PyTree, observations: jax.Array) -> jax.Array:
    return policy.preprocess(observations)
