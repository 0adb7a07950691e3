"""The released functions that handed a study's run to one of two trainers."""

from collections.abc import Callable
from typing import Any

from etils import epath

from ed_jax._compat import experiment as _supervised
from ed_jax._compat import ppo as _ppo

Experiment = _supervised.Experiment | _ppo.Experiment
step_flops = _supervised.step_flops


def build(config: Any, load: Callable[..., Any]) -> Experiment:
    """The experiment of either kind."""
    if _ppo.is_ppo(config):
        return _ppo.build_experiment(config)
    return _supervised.build_experiment(config, load=load)


def run(experiment: Experiment, folder: epath.Path, progress: bool) -> dict[str, Any]:
    """Trains or resumes it."""
    return _supervised.run_experiment(experiment, folder, progress=progress)
