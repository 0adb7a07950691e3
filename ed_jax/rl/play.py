"""Playing on the host: rollouts for training, and whole episodes for evaluation."""

from collections.abc import Callable

import jax
import numpy as np

from ed_jax.rl.envs import Game, Pool
from ed_jax.rl.update import Rollout

# Maps observations and a time to actions, their log-probabilities, and values.
Act = Callable[[np.ndarray, int], tuple[jax.Array, jax.Array, jax.Array]]
# Maps observations and a time to actions alone.
Choose = Callable[[np.ndarray, int], np.ndarray]
_EVALUATION_ENVS = 32


class Collector:
    """Environments whose episodes go on from one rollout to the next."""

    def __init__(self, game: Game, pool: Pool) -> None:
        self._pool = pool
        self._dtype = game.observation_dtype
        self._observations = pool.reset()[0].astype(self._dtype)
        self._ended = np.zeros(len(self._observations), bool)
        self._returns = np.zeros(len(self._observations))

    def collect(self, act: Act, length: int) -> tuple[Rollout, list[float]]:
        """Plays `length` steps. Returns the rollout, and the returns of the episodes that ended."""
        steps = []
        finished_returns = []
        for time in range(length):
            actions, log_probabilities, values = map(np.asarray, act(self._observations, time))
            next_observations, rewards, terminated, truncated, _ = self._pool.step(actions)
            steps.append(
                Rollout(
                    observations=self._observations,
                    actions=actions,
                    log_probabilities=log_probabilities,
                    values=values,
                    rewards=rewards,
                    terminated=terminated,
                    truncated=truncated,
                    valid=~self._ended,
                )
            )
            self._observations = np.asarray(next_observations, self._dtype)
            self._ended = terminated | truncated
            self._returns += rewards
            finished_returns += self._returns[self._ended].tolist()
            self._returns[self._ended] = 0

        rollout = Rollout(*map(np.stack, zip(*steps, strict=True)))
        _, _, last_values = act(self._observations, length)
        all_values = np.concatenate([rollout.values, np.asarray(last_values)[None]])
        return rollout._replace(values=all_values), finished_returns


def episode_returns(game: Game, split: str, choose: Choose, count: int, seed: int) -> np.ndarray:
    """Plays `count` episodes, and gives their returns in sorted order.

    Every episode that starts is played to its end: keeping the first to finish would favour
    short ones.
    """
    num_envs = min(count, _EVALUATION_ENVS)
    pool = game.open(split, num_envs, seed)
    observations = pool.reset()[0].astype(game.observation_dtype)
    playing = np.arange(num_envs, dtype=np.int32)  # The ids of the environments still in use.
    running_returns = np.zeros(num_envs)
    finished_returns: list[float] = []
    time = 0
    while len(playing):
        actions = choose(observations, time)[playing]
        next_observations, rewards, terminated, truncated, info = pool.step(actions, playing)
        playing = info["env_id"]  # Envpool may answer in another order.
        observations[playing] = next_observations
        running_returns[playing] += rewards

        num_unstarted = count - len(finished_returns) - len(playing)
        ended = playing[terminated | truncated]
        finished_returns += running_returns[ended].tolist()
        running_returns[ended] = 0
        # An environment whose episode has ended starts another only if one is still needed.
        retired = np.sort(ended)[num_unstarted:]
        playing = np.setdiff1d(playing, retired)
        time += 1
    pool.close()
    return np.sort(finished_returns)


def random_policy(game: Game, seed: int) -> Choose:
    """Returns a policy that chooses its actions uniformly at random."""
    rng = np.random.default_rng(seed)
    return lambda observations, time: rng.integers(game.num_actions, size=len(observations))


def sample_observations(game: Game, seed: int) -> np.ndarray:
    """Returns 1,024 observations of random play on the training levels, eight steps apart."""
    pool = game.open("train", _EVALUATION_ENVS, seed)
    choose = random_policy(game, seed)
    observations = pool.reset()[0]
    kept = []
    for time in range(256):
        observations = pool.step(choose(observations, time))[0]
        if time % 8 == 0:
            kept.append(observations.astype(game.observation_dtype))
    pool.close()
    return np.concatenate(kept)
