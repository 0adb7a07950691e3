"""Averages step metrics between log lines, without waiting for the device at each step."""

import dataclasses
import math

import jax

Metrics = dict[str, jax.Array]
# Schedules are logged at their last value, and all else as a mean.
_LAST_VALUE = ("ed_weight", "learning_rate", "param_norm")


class DivergedError(FloatingPointError):
    """Training met a NaN or an infinity."""


@dataclasses.dataclass
class MetricAverager:
    """The metrics since the last log line. `sums` and `count` go into checkpoints."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    count: int = 0
    pending: list[tuple[int, Metrics]] = dataclasses.field(default_factory=list)

    def add(self, step: int, metrics: Metrics) -> None:
        """Notes a step. Two may be queued on the devices, so a stop never waits for more."""
        self.pending.append((step, metrics))
        jax.block_until_ready([metrics.get("loss") for _, metrics in self.pending[-3:-2]])

    def settle(self) -> None:
        """Waits for the steps so far, and raises `DivergedError` if one was not finite."""
        for step, metrics in jax.device_get(self.pending):
            for name in sorted(metrics, key=lambda name: name != "loss"):
                value = float(metrics[name])
                if not math.isfinite(value):
                    raise DivergedError(f"Training diverged at step {step}: {name} is {value}.")
                self.sums[name] = value + (0 if name in _LAST_VALUE else self.sums.get(name, 0))
            self.count += 1
        self.pending.clear()

    def take(self) -> dict[str, float]:
        """The values to log. Starts a new window."""
        self.settle()
        sums, count = sorted(self.sums.items()), self.count
        self.sums, self.count = {}, 0
        return {name: total if name in _LAST_VALUE else total / count for name, total in sums}
