"""Turns a config into a PPO run, each of whose steps plays a rollout and updates on it."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from ed_jax import plots, storage
from ed_jax.config.checks import check_values
from ed_jax.config.load import Config, fields_of, flatten, override, resolve, schema_of
from ed_jax.config.parts import method_config, method_entries
from ed_jax.config.ppo import PPOSettings
from ed_jax.core.errors import InputError
from ed_jax.core.measuring.from_source import measure_ed
from ed_jax.core.numerics import PyTree
from ed_jax.rl import envs, play, policy, update
from ed_jax.rl.behaviour import run_behaviour
from ed_jax.runs import signals
from ed_jax.runs.behaviour import Behaviour
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.folder import Record
from ed_jax.runs.log import Row
from ed_jax.runs.loop import Callback, Presentation, Say, Scores, Steps, launch, silent
from ed_jax.training import sharding
from ed_jax.training.measurer import MEASURE_SEED, ed_figures
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.penalties import Hyperparameters
from ed_jax.training.scores import describe_ed
from ed_jax.training.sizes import check_needs

MAX_ROLLOUT_BYTES = 2**33


def train_and_evaluate(
    config: Config,
    workdir: storage.PathLike | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> dict[str, Any]:
    """Trains, or resumes, a PPO run. It works as `training.train_and_evaluate` does."""
    return launch(prepare(config), workdir, progress, callbacks)


def prepare(config: Any, *, mesh: Mesh | None = None, scores_test_set: bool = True) -> "PPORun":
    """Checks a config and finds its game. A trial plays no test level."""
    if schema_of(config) is not PPOSettings:
        raise InputError("That config trains a classifier; use training.train_and_evaluate.")
    if jax.process_count() > 1:
        raise InputError("PPO runs on one host's devices; start one process, with --single_host.")
    mesh = mesh or sharding.data_mesh()
    config = checked(resolve(config), mesh.size)
    game = envs.find_game(config.env.name, config.env.mode, config.env.num_levels)
    return PPORun(config, game, mesh, scores_test_set)


def checked(config: PPOSettings, num_devices: int) -> PPOSettings:
    """Refuses impossible settings, and resolves `ppo.minibatches` from `train.batch_size`."""
    values = flatten(config)
    check_values(values)
    auto_outputs = [key for key in ("ed.output", "measure.output") if values[key] == "auto"]
    config = override(config, dict.fromkeys(auto_outputs, "softmax"))

    rollout_size = config.env.num_envs * config.ppo.rollout_length
    key = "train.batch_size" if config.train.batch_size else "ppo.minibatches"
    if rollout_size % values[key]:
        raise InputError(
            f"{key}={values[key]} must divide env.num_envs × ppo.rollout_length = {rollout_size}."
        )
    if config.train.batch_size:
        minibatches = rollout_size // config.train.batch_size
        config = override(config, {"ppo.minibatches": minibatches, "train.batch_size": None})

    minibatch_size = rollout_size // config.ppo.minibatches
    num_shards = num_devices * config.train.microbatches
    multiple = 2 * num_shards if config.ed.weight else num_shards
    if minibatch_size % multiple:
        raise InputError(
            f"A minibatch has {minibatch_size} steps, which must be a multiple of {multiple} "
            "(devices × train.microbatches, and × 2 with ED); change env.num_envs."
        )
    if config.ed.weight and (config.ed.num_paths or 0) % num_shards:
        raise InputError(
            f"ed.num_paths must be a multiple of devices × microbatches = {num_shards}."
        )
    return config


def _build_plan(config: PPOSettings, game: envs.Game, mesh: Mesh) -> update.UpdatePlan:
    num_updates = config.train.steps * config.ppo.epochs * config.ppo.minibatches
    return update.UpdatePlan(
        model=policy.build_model(config.model, game.num_actions, in_loop=True),
        optimizer=OptimizerPlan(num_updates, **fields_of(OptimizerPlan, config.optimizer)),
        mesh=mesh,
        microbatches=config.train.microbatches,
        ed=method_config(config, "ed") if config.ed.weight else None,
        ramp_steps=round(config.ed.ramp_fraction * config.train.steps),
        **fields_of(update.UpdatePlan, config.ppo),
    )


class PPORun:
    """A `runs.loop.Run` that trains a policy on a game.

    Attributes:
      rollout_size: the number of environment steps in a rollout.
      example: a batch of one observation, all zeros.
      numbers: the hyperparameters that the update takes as traced values.
      measure: how ED is measured at an evaluation, or None if it is not.
    """

    def __init__(
        self, config: PPOSettings, game: envs.Game, mesh: Mesh, scores_test_set: bool = True
    ) -> None:
        self.config = config
        self.game = game
        self.mesh = mesh
        self.scores_test_set = scores_test_set
        self.rollout_size = config.env.num_envs * config.ppo.rollout_length
        self.example = np.zeros((1, *game.observation_shape), game.observation_dtype)
        self._check_memory()

        self.plan = _build_plan(config, game, mesh)
        numbers = Hyperparameters(
            learning_rate=config.optimizer.learning_rate,
            weight_decay=config.optimizer.weight_decay,
            ed_weight=config.ed.weight,
        )
        self.numbers = jax.tree.map(np.float32, numbers)
        # Tracing also finds a model that does not fit the game.
        self._param_shapes = jax.eval_shape(self.first_state).variables["params"]
        self.measure = method_config(config, "measure") if config.measure.num_paths else None
        self.record = self._build_record()
        self.report = self._build_presentation()

    def first_state(self, resuming: bool = False, say: Say = silent) -> TrainState:
        """Returns the state with freshly initialised weights."""
        return update.init_state(self.plan, jax.random.key(self.config.seed), self.example)

    def train(self, state: TrainState, start: int) -> Steps:
        """Plays a rollout and updates on it, for each remaining step."""
        config = self.config
        act_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), 1))
        numbers = sharding.replicate(self.numbers, self.mesh)
        reward_sums = sharding.replicate(np.zeros(config.env.num_envs, np.float32), self.mesh)
        pool = self.game.open("train", config.env.num_envs, config.seed, start + 1)
        with contextlib.closing(pool):
            collector = play.Collector(self.game, pool)
            for step in range(start, config.train.steps):
                act = self._act_fn(state, jax.random.fold_in(act_key, step))
                rollout, returns = collector.collect(act, config.ppo.rollout_length)
                rollout = sharding.replicate(rollout, self.mesh)
                state, reward_sums, metrics = update.update(
                    self.plan, state, rollout, reward_sums, numbers, update_key
                )
                signals.poll_until_ready(metrics["loss"])
                yield state, metrics | {"return_sum": sum(returns), "episode_count": len(returns)}

    def evaluate(self, state: TrainState, briefly: bool = False) -> Scores:
        """Measures the returns on training and validation levels, and the actor's ED."""
        if briefly:
            return {}
        scores = self._mean_returns(self._choose_fn(state), ["train", "validation"])
        if self.measure is None:
            return scores
        estimate = measure_ed(
            policy.Actor(self.plan.model.clone(dtype=jnp.dtype("float32"))),
            _local_params(state),
            play.sample_observations(self.game, MEASURE_SEED),
            jax.random.key(MEASURE_SEED),
            config=self.measure,
            embed=lambda params, observations: policy.preprocess(observations),
            chunk_size=self.config.measure.chunk_size,
            transform=signals.polled,
            progress=False,
        )
        return scores | ed_figures({"ed": estimate})

    def conclude(self, state: TrainState, rows: list[Row], folder: epath.Path) -> Scores:
        """Measures the test return and the returns of random play, and adds the run's speed."""
        test_splits = ["test"] if self.scores_test_set else []
        random_policy = play.random_policy(self.game, MEASURE_SEED)

        def choose_randomly(observations: np.ndarray, time: int) -> np.ndarray:
            signals.poll()
            return random_policy(observations, time)

        results: Scores = {"env_steps": int(state.step) * self.rollout_size}
        results |= self._mean_returns(self._choose_fn(state), test_splits)
        random_returns = self._mean_returns(choose_randomly, ["train", *test_splits])
        results |= {f"random_{name}": value for name, value in random_returns.items()}
        if rows:
            results["steps_per_second"] = statistics.median(row["steps_per_second"] for row in rows)
        return results

    def _check_memory(self) -> None:
        if self.rollout_size * self.example.nbytes > MAX_ROLLOUT_BYTES:
            raise InputError("A rollout may hold 8 GiB; lower env.num_envs or ppo.rollout_length.")
        model = policy.build_model(self.config.model, self.game.num_actions)
        shapes = jax.eval_shape(model.init, jax.random.key(0), self.example)
        weight_bytes = 4 * sum(x.size for x in jax.tree.leaves(shapes))
        # The gradient and its momentum are as large as the weights.
        check_needs({"model.width or model.channels": 3 * weight_bytes})

    def _build_record(self) -> Record:
        fingerprint = {"game": self.game.task}
        if self.game.stacked:
            fingerprint["the frames"] = "as channels"
        devices = self.mesh.devices.ravel().tolist()
        dataset = dataclasses.asdict(self.game)
        return Record(self.config, devices, fingerprint, dataset, self._behaviour)

    def _build_presentation(self) -> Presentation:
        returns = ["train_return", "validation_return", "test_return"]
        rollout = f"a rollout of {self.rollout_size:,}"
        return Presentation(
            introduction=f"Game: {self.game.task}; each step is {rollout}.",
            main_score="return",
            metrics=["ed", *returns] if self.measure else returns,
            entries=method_entries(self.config) | {"episodes": self.config.eval.episodes},
            shown=("episode_return", "validation_return", "ed_penalty"),
            row=self._complete_row,
            figure=plots.returns_figure,
            summary=_summary,
            step_flops=self._step_flops,
        )

    def _behaviour(self) -> Behaviour:
        params = _local_params(self.first_state())
        return run_behaviour(self.plan, params, self.example, self.numbers)

    def _complete_row(self, row: Row, rollouts_per_second: float) -> Row:
        return_sum = row.pop("return_sum")
        episode_count = row.pop("episode_count")
        row["env_steps"] = row["step"] * self.rollout_size
        row["steps_per_second"] = rollouts_per_second * self.rollout_size
        if episode_count:
            row["episode_return"] = return_sum / episode_count
        return row

    def _step_flops(self) -> float:
        """Counts the operations of the gradient on one minibatch, without the cost of playing."""
        plan = dataclasses.replace(self.plan, microbatches=1, mesh=sharding.counting_mesh())
        size = self.rollout_size // plan.minibatches
        floats = jax.ShapeDtypeStruct((size,), jnp.float32)
        observations = jax.ShapeDtypeStruct((size, *self.example.shape[1:]), self.example.dtype)
        actions = jax.ShapeDtypeStruct((size,), jnp.int32)
        batch = update.Transitions._make([observations, actions, *[floats] * 5])
        # The shapes lose their sharding, which is that of the run's own mesh.
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._param_shapes)
        gradient = jax.jit(update.minibatch_gradient, static_argnums=0)
        return sharding.count_flops(gradient.lower(plan, params, batch, 1.0, jax.random.key(0)))

    def _act_fn(self, state: TrainState, key: jax.Array) -> play.Act:
        params = _local_params(state)

        def act(observations: np.ndarray, time: int) -> tuple[jax.Array, jax.Array, jax.Array]:
            signals.poll()
            return policy.act(self.plan.model, params, observations, key, time)

        return act

    def _choose_fn(self, state: TrainState) -> play.Choose:
        act = self._act_fn(state, jax.random.key(MEASURE_SEED))
        return lambda observations, time: np.asarray(act(observations, time)[0])

    def _mean_returns(self, choose: play.Choose, splits: Sequence[str]) -> dict[str, float]:
        episodes = self.config.eval.episodes
        scores = {}
        for split in splits:
            returns = play.episode_returns(self.game, split, choose, episodes, MEASURE_SEED)
            scores[f"{split}_return"] = float(returns.mean())
            scores[f"{split}_return_stderr"] = float(returns.std(ddof=1)) / math.sqrt(len(returns))
        return scores


def _local_params(state: TrainState) -> PyTree:
    """Returns the copy of the parameters on this host's first device."""
    return jax.tree.map(lambda x: x.addressable_data(0), state.variables["params"])


def _summary(results: Scores) -> str:
    returns = []
    for split in ("train", "validation", "test", "random_test"):
        mean = results[f"{split}_return"]
        stderr = results[f"{split}_return_stderr"]
        returns.append(f"{split.replace('_', ' ')} {mean:.2f} ± {stderr:.2f}")
    steps = f"{results['env_steps']:,} environment steps"
    return f"Return after {steps}: {', '.join(returns)}.{describe_ed(results)}"
