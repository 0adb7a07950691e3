"""The steps of a run on which the penalty is computed."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Timetable:
    """Every `every`-th step from `start` on, and before `stop`. Steps count from 0.

    >>> timetable = Timetable(start=2, stop=9, every=3)
    >>> [step for step in range(12) if timetable.includes(jnp.asarray(step))], len(timetable)
    ([2, 5, 8], 3)
    """

    start: int
    stop: int
    every: int = 1

    def includes(self, step: jax.Array) -> jax.Array:
        within = jnp.logical_and(step >= self.start, step < self.stop)
        return within & ((step - self.start) % self.every == 0)

    def __len__(self) -> int:
        return len(range(self.start, self.stop, self.every))
