"""Games from envpool, and Procgen's three disjoint sets of levels.

The step after an episode's last one only resets it: its action is ignored, and its reward is 0.
"""

import dataclasses
import difflib
import functools
import re
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from ed_jax.core.errors import InputError

# Level seeds are 31-bit. Each split has its own quarter of them.
MAX_LEVELS = 2**29
_FIRST_LEVEL = {"train": 0, "validation": MAX_LEVELS, "test": 2 * MAX_LEVELS}
_PROCGEN_ID = re.compile(r"([A-Z][a-z]+)(Easy|Hard|Extreme|Memory|Exploration)-v0")
Pool = Any  # A batch of envpool's environments, with Gymnasium's interface.


@dataclasses.dataclass(frozen=True)
class Game:
    """An envpool task with discrete actions.

    Attributes:
      num_levels: the number of training levels, or None for a game without levels.
      observation_shape: the shape that the policy sees. An image has its channels last.
      stacked: whether envpool gives images channels first, as it does Atari's stacked frames.
    """

    task: str
    num_levels: int | None
    observation_shape: tuple[int, ...]
    observation_dtype: str
    num_actions: int
    stacked: bool = False

    def levels(self, split: str) -> range:
        """Returns the level seeds of `train`, `validation` or `test`."""
        first = _FIRST_LEVEL[split]
        if split == "train" and self.num_levels:
            return range(first, first + self.num_levels)
        return range(first, first + MAX_LEVELS)

    def open(self, split: str, num_envs: int, *seeds: int) -> Pool:
        """Opens new environments with Gymnasium's interface. `seeds` fix their randomness."""
        # Envpool seeds environment i with seed + i, so nearby seeds would share episodes.
        seed = int(np.random.default_rng([_FIRST_LEVEL[split], *seeds]).integers(2**30))
        make = functools.partial(
            _import_envpool().make, self.task, "gymnasium", num_envs=num_envs, seed=seed
        )
        if self.num_levels is None:
            pool = make()
        else:
            levels = self.levels(split)
            pool = make(start_level=levels.start, num_levels=len(levels), channel_first=False)
        return _ChannelsLast(pool) if self.stacked else pool


class _ChannelsLast:
    """Environments whose images have their channels moved from the first axis to the last."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def close(self) -> None:
        self._pool.close()

    def reset(self) -> tuple[Any, ...]:
        observations, *rest = self._pool.reset()
        return np.moveaxis(observations, 1, -1), *rest

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        observations, *rest = self._pool.step(*arguments)
        return np.moveaxis(observations, 1, -1), *rest


def find_game(name: str, mode: str = "easy", num_levels: int = 200) -> Game:
    """Finds a Procgen game such as `starpilot`, or an envpool task such as `CartPole-v1`.

    Upper and lower case make no difference. `mode` and `num_levels` apply only to Procgen.
    """
    envpool = _import_envpool()
    task = _find_task(name, mode, envpool.list_all_envs())
    is_procgen = bool(_PROCGEN_ID.fullmatch(task))
    spec = _load_spec(envpool, task, is_procgen)
    observations = spec.observation_space
    actions = spec.action_space
    if not hasattr(actions, "n") or not observations.shape:
        raise InputError(
            f"{task} lacks discrete actions or an array as its observation, which this PPO needs; "
            "choose a Procgen game, or one such as CartPole-v1."
        )
    shape = observations.shape
    channels_first = len(shape) == 3 and shape[0] < min(shape[1:])
    return Game(
        task=task,
        num_levels=num_levels if is_procgen else None,
        observation_shape=(*shape[1:], shape[0]) if channels_first else shape,
        observation_dtype="uint8" if observations.dtype == np.uint8 else "float32",
        num_actions=int(actions.n),
        stacked=channels_first,
    )


def _load_spec(envpool: ModuleType, task: str, is_procgen: bool) -> Any:
    try:
        if is_procgen:
            return envpool.make_spec(task, channel_first=False)
        return envpool.make_spec(task)
    except ImportError as error:
        if "Qt" not in str(error):
            raise InputError(f"Envpool cannot load {task}: {error}") from error
        raise InputError(
            "Procgen needs the Qt 5 libraries. Install them: sudo apt install libqt5gui5 "
            "(Debian, Ubuntu), or sudo dnf install qt5-qtbase-gui (Fedora)."
        ) from error


def _find_task(name: str, mode: str, tasks: list[str]) -> str:
    """Returns envpool's id for a game's name, and for its mode if it is one of Procgen's."""
    procgen_tasks: dict[str, dict[str, str]] = {}  # By game, and then by mode.
    for task in tasks:
        match = _PROCGEN_ID.fullmatch(task)
        if match:
            game, game_mode = match.groups()
            procgen_tasks.setdefault(game.lower(), {})[game_mode.lower()] = task

    wanted = name.strip().lower()
    if wanted in procgen_tasks:
        by_mode = procgen_tasks[wanted]
        if mode.lower() not in by_mode:
            raise InputError(f"env.mode is {mode!r}; {name} has: {', '.join(by_mode)}.")
        return by_mode[mode.lower()]
    by_lower_case = {task.lower(): task for task in tasks}
    if wanted in by_lower_case:
        return by_lower_case[wanted]

    close = difflib.get_close_matches(wanted, [*procgen_tasks, *by_lower_case], n=1)
    hint = f" Did you mean {by_lower_case.get(close[0], close[0])}?" if close else ""
    raise InputError(
        f"Unknown game {name!r}.{hint} Set env.name to one of {', '.join(sorted(procgen_tasks))}, "
        "or to an envpool task such as CartPole-v1."
    )


def _import_envpool() -> ModuleType:
    try:
        import envpool
    except ImportError as error:
        raise InputError(f'PPO needs envpool ({error}). Run: pip install "ed-jax[rl]"') from error
    # Envpool's own spaces cause this warning, which a user can do nothing about.
    warnings.filterwarnings("ignore", ".*Box .* precision lowered")
    return envpool
