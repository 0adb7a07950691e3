"""From a config to a PPO run. Its steps are rollouts."""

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


def prepare(config: Any, *, mesh: Mesh | None = None, tested: bool = True) -> "PPORun":
    """Checks a config and finds its game. Unless `tested`, the run plays no test level."""
    if schema_of(config) is not PPOSettings:
        raise InputError("That config trains a classifier; use training.train_and_evaluate.")
    if jax.process_count() > 1:
        raise InputError("PPO runs on one host's devices; start one process, with --single_host.")
    mesh = mesh or sharding.data_mesh()
    config = checked(resolve(config), mesh.size)
    game = envs.find_game(config.env.name, config.env.mode, config.env.num_levels)
    return PPORun(config, game, mesh, tested)


def checked(config: PPOSettings, num_devices: int) -> PPOSettings:
    """Refuses impossible settings, and resolves `ppo.minibatches` from `train.batch_size`."""
    check_values(values := flatten(config))
    outputs = [name for name in ("ed", "measure") if getattr(config, name).output == "auto"]
    config = override(config, {f"{name}.output": "softmax" for name in outputs})
    size = config.env.num_envs * config.ppo.rollout_length
    key = "train.batch_size" if config.train.batch_size else "ppo.minibatches"
    if size % values[key]:
        raise InputError(
            f"{key}={values[key]} must divide env.num_envs × ppo.rollout_length = {size}."
        )
    if config.train.batch_size:
        count = size // config.train.batch_size
        config = override(config, {"ppo.minibatches": count, "train.batch_size": None})
    parts = num_devices * config.train.microbatches
    unit = parts * (2 if config.ed.weight else 1)
    if size // config.ppo.minibatches % unit:
        raise InputError(
            f"A minibatch has {size // config.ppo.minibatches} steps, which must be a multiple of "
            f"{unit} (devices × train.microbatches, and × 2 with ED); change env.num_envs."
        )
    if config.ed.weight and (config.ed.num_paths or 0) % parts:
        raise InputError(f"ed.num_paths must be a multiple of devices × microbatches = {parts}.")
    return config


class PPORun:
    """A `runs.loop.Run` that trains a policy on a game."""

    def __init__(
        self, config: PPOSettings, game: envs.Game, mesh: Mesh, tested: bool = True
    ) -> None:
        self.config, self.mesh, self.tested, self.steps = config, mesh, tested, config.train.steps
        self.game, self.size = game, config.env.num_envs * config.ppo.rollout_length
        self.example = np.zeros((1, *game.observation_shape), game.observation_dtype)
        if self.size * self.example.nbytes > MAX_ROLLOUT_BYTES:
            raise InputError("A rollout may hold 8 GiB; lower env.num_envs or ppo.rollout_length.")
        model = policy.build_model(config.model, game.num_actions)
        shapes = jax.tree.leaves(jax.eval_shape(model.init, jax.random.key(0), self.example))
        check_needs({"model.width or model.channels": 3 * 4 * sum(x.size for x in shapes)})
        updates = self.steps * config.ppo.epochs * config.ppo.minibatches
        self.plan = update.UpdatePlan(
            model=policy.build_model(config.model, game.num_actions, in_loop=True),
            optimizer=OptimizerPlan(updates, **fields_of(OptimizerPlan, config.optimizer)),
            mesh=mesh,
            microbatches=config.train.microbatches,
            ed=method_config(config, "ed") if config.ed.weight else None,
            ramp_steps=round(config.ed.ramp_fraction * self.steps),
            **fields_of(update.UpdatePlan, config.ppo),
        )
        rate, decay = config.optimizer.learning_rate, config.optimizer.weight_decay
        numbers = Hyperparameters(rate, decay, ed_weight=config.ed.weight)
        self.numbers = jax.tree.map(np.float32, numbers)
        # Tracing finds a model that does not fit the game.
        self._params = jax.eval_shape(self.first_state).variables["params"]
        self.measure = method_config(config, "measure") if config.measure.num_paths else None
        devices = mesh.devices.ravel().tolist()
        fingerprint = {"game": game.task} | ({"the frames": "as channels"} if game.stacked else {})
        self.record = Record(
            config, devices, fingerprint, dataclasses.asdict(game), self._behaviour
        )
        returns = [f"{split}_return" for split in ("train", "validation", "test")]
        self.report = Presentation(
            introduction=f"Game: {game.task}; each step is a rollout of {self.size:,}.",
            main_score="return",
            metrics=["ed", *returns] if self.measure else returns,
            entries=method_entries(config) | {"episodes": config.eval.episodes},
            shown=("episode_return", "validation_return", "ed_penalty"),
            row=self._row,
            figure=plots.returns_figure,
            summary=_summary,
            step_flops=self._step_flops,
        )

    def first_state(self, resuming: bool = False, say: Say = silent) -> TrainState:
        """Fresh weights."""
        return update.init_state(self.plan, jax.random.key(self.config.seed), self.example)

    def train(self, state: TrainState, start: int) -> Steps:
        """Plays a rollout and updates on it, for each remaining step."""
        config, count = self.config, self.config.env.num_envs
        act_key, key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), 1))
        numbers, sums = sharding.replicate((self.numbers, np.zeros(count, np.float32)), self.mesh)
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

    def evaluate(self, state: TrainState, briefly: bool = False) -> Scores:
        """The returns on training and validation levels, and the measured ED."""
        if briefly:
            return {}
        scores = self._returns(self._chooser(state), "train", "validation")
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
        """The test return, those of random play, and the speed."""
        tests, random = ["test"] * self.tested, play.random_policy(self.game, MEASURE_SEED)
        results = {
            "env_steps": int(state.step) * self.size,
            **self._returns(self._chooser(state), *tests),
        }
        chance = self._returns(lambda *seen: random(*signals.polled(seen)), "train", *tests)
        results |= {f"random_{name}": value for name, value in chance.items()}
        if speeds := [row["steps_per_second"] for row in rows]:
            results["steps_per_second"] = statistics.median(speeds)
        return results

    def _behaviour(self) -> Behaviour:
        params = _local_params(self.first_state())
        return run_behaviour(self.plan, params, self.example, self.numbers)

    def _row(self, row: Row, speed: float) -> Row:
        total, count = row.pop("return_sum"), row.pop("episode_count")
        row |= {"env_steps": row["step"] * self.size, "steps_per_second": speed * self.size}
        return row | ({"episode_return": total / count} if count else {})

    def _step_flops(self) -> float:
        """Those of the gradient on one minibatch, without the cost of playing."""
        mesh = sharding.counting_mesh()
        plan = dataclasses.replace(self.plan, microbatches=1, mesh=mesh)
        size = self.size // self.plan.minibatches
        observations = jax.ShapeDtypeStruct((size, *self.example.shape[1:]), self.example.dtype)
        actions, numbers = (
            jax.ShapeDtypeStruct((size,), kind) for kind in (jnp.int32, jnp.float32)
        )
        batch = update.Transitions._make([observations, actions, *[numbers] * 5])
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._params)
        gradient = jax.jit(update.minibatch_gradient, static_argnums=0)
        return sharding.count_flops(gradient.lower(plan, params, batch, 1.0, jax.random.key(0)))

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


def _summary(results: Scores) -> str:
    returns = ", ".join(
        f"{name.replace('_', ' ')} {results[f'{name}_return']:.2f} ± "
        f"{results[f'{name}_return_stderr']:.2f}"
        for name in ("train", "validation", "test", "random_test")
    )
    steps = f"{results['env_steps']:,} environment steps"
    return f"Return after {steps}: {returns}.{describe_ed(results)}"
