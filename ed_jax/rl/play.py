"""Playing on the host: rollouts for training, and whole episodes for evaluation."""

from collections.abc import Callable

import jax
import numpy as np

from ed_jax.rl.envs import Game, Pool
from ed_jax.rl.update import Rollout

# Maps observations and a time to actions, their log-probabilities, and values.
Act = Callable[[np.ndarray, int], tuple[jax.Array, jax.Array, jax.Array]]
Choose = Callable[[np.ndarray, int], np.ndarray]
_EVALUATION_ENVS = 32


class Collector:
    """Environments whose episodes go on from one rollout to the next."""

    def __init__(self, game: Game, pool: Pool) -> None:
        self._pool, self._dtype = pool, game.observation_dtype
        self._observations = pool.reset()[0].astype(self._dtype)
        self._ended = np.zeros(len(self._observations), bool)
        self._returns = np.zeros(len(self._observations))

    def collect(self, act: Act, length: int) -> tuple[Rollout, list[float]]:
        """A rollout, and the returns of the episodes that ended in it."""
        steps, finished = [], []
        for time in range(length):
            seen = self._observations
            actions, log_probabilities, values = map(np.asarray, act(seen, time))
            observations, rewards, terminated, truncated, _ = self._pool.step(actions)
            outcome = rewards, terminated, truncated, ~self._ended
            steps.append(Rollout(seen, actions, log_probabilities, values, *outcome))
            self._observations = np.asarray(observations, self._dtype)
            self._ended = terminated | truncated
            self._returns += rewards
            finished += self._returns[self._ended].tolist()
            self._returns[self._ended] = 0
        rollout = Rollout(*map(np.stack, zip(*steps, strict=True)))
        last = np.asarray(act(self._observations, length)[2])
        return rollout._replace(values=np.concatenate([rollout.values, last[None]])), finished


def episode_returns(game: Game, split: str, choose: Choose, count: int, seed: int) -> np.ndarray:
    """The returns of `count` episodes.

    Every episode that starts is played to its end: keeping the first to finish would favour
    short ones.
    """
    size = min(count, _EVALUATION_ENVS)
    pool = game.open(split, size, seed)
    observations = pool.reset()[0].astype(game.observation_dtype)
    playing, totals = np.arange(size, dtype=np.int32), np.zeros(size)
    finished: list[float] = []
    time = 0
    while len(playing):
        actions = choose(observations, time)[playing]
        seen, rewards, terminated, truncated, info = pool.step(actions, playing)
        playing, ended = info["env_id"], terminated | truncated
        observations[playing] = seen
        totals[playing] += rewards
        unstarted = count - len(finished) - len(playing)
        finished += totals[playing[ended]].tolist()
        totals[playing[ended]] = 0
        playing = np.setdiff1d(playing, np.sort(playing[ended])[unstarted:])
        time += 1
    pool.close()
    return np.sort(finished)


def random_policy(game: Game, seed: int) -> Choose:
    """Chooses actions uniformly."""
    rng = np.random.default_rng(seed)
    return lambda observations, time: rng.integers(game.num_actions, size=len(observations))


def sample_observations(game: Game, seed: int) -> np.ndarray:
    """1,024 observations of random play on the training levels, eight steps apart."""
    pool, choose = game.open("train", _EVALUATION_ENVS, seed), random_policy(game, seed)
    observations, kept = pool.reset()[0], []
    for time in range(256):
        observations = pool.step(choose(observations, time))[0]
        if time % 8 == 0:
            kept.append(observations.astype(game.observation_dtype))
    pool.close()
    return np.concatenate(kept)
