"""Games from envpool, and Procgen's three disjoint sets of levels.

The step after an episode's last one only resets it: its action is ignored, and its reward is 0.
"""

import dataclasses
import difflib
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
Pool = Any


@dataclasses.dataclass(frozen=True)
class Game:
    """An envpool task with discrete actions.

    Attributes:
      num_levels: how many training levels, or None for a game without levels.
      observation_shape: as the policy sees it. An image has its channels last.
      stacked: whether envpool gives images channels first, as it does Atari's stacked frames.
    """

    task: str
    num_levels: int | None
    observation_shape: tuple[int, ...]
    observation_dtype: str
    num_actions: int
    stacked: bool = False

    def levels(self, split: str) -> range:
        """The level seeds of `train`, `validation` or `test`."""
        count = self.num_levels if split == "train" else None
        return range(_FIRST_LEVEL[split], _FIRST_LEVEL[split] + (count or MAX_LEVELS))

    def open(self, split: str, num_envs: int, *seeds: int) -> Pool:
        """New environments with Gymnasium's interface. `seeds` fix their randomness."""
        options: dict[str, Any] = {}
        if self.num_levels is not None:
            levels = self.levels(split)
            options = dict(start_level=levels.start, num_levels=len(levels), channel_first=False)
        # Envpool seeds environment i with seed + i, so nearby seeds would share episodes.
        seed = int(np.random.default_rng([_FIRST_LEVEL[split], *seeds]).integers(2**30))
        pool = _envpool().make(self.task, "gymnasium", num_envs=num_envs, seed=seed, **options)
        return _ChannelsLast(pool) if self.stacked else pool


class _ChannelsLast:
    """Environments whose images have their channels moved from the first axis to the last."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.close = pool, pool.close

    def reset(self) -> tuple[Any, ...]:
        observations, *rest = self._pool.reset()
        return np.moveaxis(observations, 1, -1), *rest

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        observations, *rest = self._pool.step(*arguments)
        return np.moveaxis(observations, 1, -1), *rest


def find_game(name: str, mode: str = "easy", num_levels: int = 200) -> Game:
    """A Procgen game such as `starpilot`, or an envpool task such as `CartPole-v1`, in any case."""
    envpool = _envpool()
    task = _task(name, mode, envpool.list_all_envs())
    procgen = bool(_PROCGEN_ID.fullmatch(task))
    try:
        spec = envpool.make_spec(task, **({"channel_first": False} if procgen else {}))
    except ImportError as error:
        if "Qt" not in str(error):
            raise InputError(f"Envpool cannot load {task}: {error}") from error
        raise InputError(
            "Procgen needs the Qt 5 libraries. Install them: sudo apt install libqt5gui5 "
            "(Debian, Ubuntu), or sudo dnf install qt5-qtbase-gui (Fedora)."
        ) from error
    observations, actions = spec.observation_space, spec.action_space
    if not hasattr(actions, "n") or not observations.shape:
        raise InputError(
            f"{task} lacks discrete actions or an array as its observation, which this PPO needs; "
            "choose a Procgen game, or one such as CartPole-v1."
        )
    dtype = "uint8" if observations.dtype == np.uint8 else "float32"
    shape = observations.shape
    stacked = len(shape) == 3 and shape[0] < min(shape[1:])
    if stacked:
        shape = (*shape[1:], shape[0])
    return Game(task, num_levels if procgen else None, shape, dtype, int(actions.n), stacked)


def _task(name: str, mode: str, tasks: list[str]) -> str:
    modes: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_PROCGEN_ID.fullmatch, tasks)):
        modes.setdefault(match[1].lower(), {})[match[2].lower()] = match[0]
    wanted = name.strip().lower()
    if wanted in modes:
        if mode.lower() not in modes[wanted]:
            raise InputError(f"env.mode is {mode!r}; {name} has: {', '.join(modes[wanted])}.")
        return modes[wanted][mode.lower()]
    others = {task.lower(): task for task in tasks}
    if wanted in others:
        return others[wanted]
    close = difflib.get_close_matches(wanted, [*modes, *others], n=1)
    hint = f" Did you mean {others.get(close[0], close[0])}?" if close else ""
    raise InputError(
        f"Unknown game {name!r}.{hint} Set env.name to one of {', '.join(sorted(modes))}, or to "
        "an envpool task such as CartPole-v1."
    )


def _envpool() -> ModuleType:
    try:
        import envpool
    except ImportError as error:
        raise InputError(f'PPO needs envpool ({error}). Run: pip install "ed-jax[rl]"') from error
    warnings.filterwarnings("ignore", ".*Box .* precision lowered")  # Of envpool's own spaces.
    return envpool
