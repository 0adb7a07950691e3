"""Hands a study's run to the supervised trainer or to PPO."""

from collections.abc import Callable
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from ed_jax.data.datasets import Dataset, DataSpec
from ed_jax.rl import cost as rl_cost
from ed_jax.rl import experiment as rl
from ed_jax.rl import loop as rl_loop
from ed_jax.training import cost, loop
from ed_jax.training import experiment as supervised
from ed_jax.training.defaults import is_ppo

Experiment = supervised.Experiment | rl.Experiment


def build(config: ConfigDict, load: Callable[[DataSpec], Dataset]) -> Experiment:
    if is_ppo(config):
        return rl.build_experiment(config)
    return supervised.build_experiment(config, load=load)


def run(experiment: Experiment, folder: epath.Path, progress: bool) -> dict[str, Any]:
    if isinstance(experiment, rl.Experiment):
        return rl_loop.run_experiment(experiment, folder, progress=progress)
    return loop.run_experiment(experiment, folder, progress=progress)


def step_flops(experiment: Experiment) -> float:
    if isinstance(experiment, rl.Experiment):
        return rl_cost.step_flops(experiment)
    return cost.step_flops(experiment)
