"""From the runs of a comparison to its rows and its verdict."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ed_jax.studies import statistics
from ed_jax.studies.statistics import Result, Sample

_SHARES = ("accuracy", "f1", "average_precision")
_CLEARLY = 1.5  # Margins, or about three standard errors.
ALONE = ("the learning rate", "halving the batch")  # What a control keeps of a method.


class Arm(NamedTuple):
    """The runs of one method's choices, seed after seed. A form of ED is no `rival`."""

    runs: Sequence[Result]
    rival: bool = False

    @property
    def diverged(self) -> int:
        return sum(run.results is None for run in self.runs)


def needs_seeds(gap: Sample) -> bool:
    """Whether the seeds make most of an interval's width. It never looks at the sign."""
    return gap.margin**2 > 2 * gap.least_margin**2


def best_rival(arms: Mapping[str, Arm]) -> str:
    """By the validation score on the seeds that all of them have. Empty if there is none."""
    rivals = {name: arm.runs for name, arm in arms.items() if arm.rival}
    rivals = {name: runs for name, runs in rivals.items() if any(run.results for run in runs)}
    count = min(map(len, rivals.values()), default=0)
    first = {name: [run for run in runs[:count] if run.results] for name, runs in rivals.items()}
    return max(filter(first.get, first), key=lambda name: statistics.merit(first[name]), default="")


def judge(
    arms: Mapping[str, Arm],
    score: str,
    lower_is_better: bool,
    constants: Sequence[Result] = (),
    control: Sequence[Result] | None = (),
    name: str = "ed",
    halved: bool = False,
) -> dict[str, Any]:
    """The verdict on an arm, and how it stands to the `best_rival`.

    `constants` has each fold's scores of a prediction that ignores the input. `control` has runs
    without the method, but with its learning rate and, if it has `halved` that, its batch.
    It is None if the budget left no runs for it, and then there is no verdict.
    """
    own, baseline, metric = arms[name], arms["baseline"], f"test_{score}"

    def against(other: Sequence[Result], margins: float = 1) -> tuple[Sample, int]:
        gap = statistics.difference(own.runs, other, metric)
        better = int(np.sign(gap.mean)) * (-1 if lower_is_better else 1) if len(gap.values) else 0
        return gap, better if abs(gap.mean) > margins * gap.margin else 0

    (gain, sign), reason = against(baseline.runs), ""
    # Making its rate usable at all is the method's doing.
    steadies = sign > 0 and not statistics.finished(control or (), metric)
    if not (some := statistics.finished(own.runs, metric)) or baseline.diverged == len(
        baseline.runs
    ):
        reason = f"every run {'without' if some else 'with'} it diverged"
    elif sign and (own if sign > 0 else baseline).diverged:
        reason = (
            f"some runs {'with' if sign > 0 else 'without'} it diverged, and only the rest count"
        )
    elif sign and control is None:
        reason = f"the budget left no runs to tell the change from that of {ALONE[halved]} alone"
    elif sign and control and not steadies and against(control)[1] != sign:
        reason = f"the change cannot be told from that of {ALONE[halved]} alone"
    elif sign > 0 and constants:
        # On labels that are noise, any regulariser gains by giving up.
        blind = [constants[run.fold]._replace(seed=run.seed) for run in own.runs]
        if against(blind, _CLEARLY)[1] <= 0:
            reason = "it is not clearly better than a prediction that ignores the input"
    found: dict[str, Any] = {
        "verdict": "unclear" if reason else ("unclear", "helps", "hurts")[sign],
        "reason": reason,
        "difference": describe(gain),
        "limited_by": "seeds" if needs_seeds(gain) else "data",
        "least_margin": gain.least_margin,
        "best_rival": None,
    }
    if best := best_rival(arms):
        gap, sign = against(arms[best].runs)
        stands = ("level", "better", "worse")[sign]
        found["best_rival"] = {"method": best, "ed_is": stands, **describe(gap)}
    return found


def describe(sample: Sample, least: float = -math.inf, most: float = math.inf) -> dict[str, Any]:
    """The `mean` and its `interval`, which is None if the sample gives none."""
    ends = max(sample.mean - sample.margin, least), min(sample.mean + sample.margin, most)
    return {"mean": sample.mean, "interval": list(ends) if math.isfinite(sample.margin) else None}


def row(arm: Arm, scores: Sequence[str], folds: int) -> dict[str, Any]:
    """An arm's test scores, of which the first is the main one."""
    metric = f"test_{scores[0]}"
    sample = statistics.sample(arm.runs, metric)
    values = np.array([(run.results or {}).get(metric) for run in arm.runs], float)
    values = values.reshape(-1, folds).mean(axis=1)
    return describe(sample, *((0.0, 1.0) if metric.endswith(_SHARES) else ())) | {
        "std": float(np.nanstd(values, ddof=1)) if np.isfinite(values).sum() > 1 else None,
        "values": values.tolist(),
        "scores": {name: statistics.sample(arm.runs, f"test_{name}").mean for name in scores},
        "diverged": arm.diverged,
        "folders": [run.folder for run in arm.runs],
    }
