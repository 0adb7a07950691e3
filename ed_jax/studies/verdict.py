"""From the runs of a comparison to its rows and its verdict."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ed_jax.studies import statistics
from ed_jax.studies.statistics import Result, Sample

_SHARES = ("accuracy", "f1", "average_precision")


class Arm(NamedTuple):
    """One method's trials, with one seed, and the runs of its choice with fresh ones."""

    trials: Sequence[Result]
    runs: Sequence[Result]

    @property
    def diverged(self) -> int:
        return sum(run.results is None for run in self.runs)


def judge(
    arms: Mapping[str, Arm],
    score: str,
    lower_is_better: bool,
    constant: Result | None = None,
    control: Sequence[Result] = (),
) -> dict[str, Any]:
    """The verdict on the arm `ed`, and how it stands to the rival that did best on validation.

    `constant` has the scores of a prediction that ignores the input. `control` has runs of
    half-batch ED with no weight, which show what halving the batch does by itself.
    """
    ed, baseline, metric = arms["ed"], arms["baseline"], f"test_{score}"

    def against(other: Sequence[Result]) -> tuple[dict[str, Any], int]:
        gap = statistics.difference(ed.runs, other, metric)
        better = int(np.sign(gap.mean)) * (-1 if lower_is_better else 1) if len(gap.values) else 0
        return describe(gap), better if abs(gap.mean) > gap.margin else 0

    (gain, sign), reason = against(baseline.runs), ""
    if not statistics.finished(ed.runs, metric) or not statistics.finished(baseline.runs, metric):
        reason = (
            f"every run {'without' if statistics.finished(ed.runs, metric) else 'with'} it diverged"
        )
    elif sign and (ed if sign > 0 else baseline).diverged:
        reason = (
            f"some runs {'with' if sign > 0 else 'without'} it diverged, and only the rest count"
        )
    elif sign and control and against(control)[1] != sign:
        reason = "the change cannot be told from that of halving the batch alone"
    elif sign > 0 and constant:
        # On labels that are noise, any regulariser gains by giving up.
        _, learnt = against([constant._replace(seed=run.seed) for run in ed.runs])
        reason = "" if learnt > 0 else "it does no better than a prediction that ignores the input"
    found = {"verdict": "unclear" if reason else ("unclear", "helps", "hurts")[sign]}
    found |= {"reason": reason, "difference": gain, "best_rival": None}  # type: ignore[dict-item]
    rivals = {
        name: statistics.merit([run for run in arm.runs if run.results])
        for name, arm in arms.items()
        if name not in ("baseline", "ed", "full_ed") and statistics.finished(arm.runs, metric)
    }
    if not rivals:
        return found
    best = max(rivals, key=rivals.__getitem__)
    gap, sign = against(arms[best].runs)
    return found | {
        "best_rival": {"method": best, "ed_is": ("level", "better", "worse")[sign], **gap}
    }


def describe(sample: Sample, least: float = -math.inf, most: float = math.inf) -> dict[str, Any]:
    """The `mean` and its `interval`, which is None if the sample gives none."""
    ends = max(sample.mean - sample.margin, least), min(sample.mean + sample.margin, most)
    return {"mean": sample.mean, "interval": list(ends) if math.isfinite(sample.margin) else None}


def row(arm: Arm, baseline: Arm, scores: Sequence[str]) -> dict[str, Any]:
    """An arm's test scores, of which the first is the main one."""
    metric = f"test_{scores[0]}"
    sample = statistics.sample(arm.runs, metric)
    gap = (
        None
        if arm is baseline
        else describe(statistics.difference(arm.runs, baseline.runs, metric))
    )
    return describe(sample, *((0.0, 1.0) if metric.endswith(_SHARES) else ())) | {
        "std": float(sample.values.std(ddof=1)) if len(sample.values) > 1 else None,
        "values": [(run.results or {}).get(metric) for run in arm.runs],
        "difference": gap,
        "scores": {name: statistics.sample(arm.runs, f"test_{name}").mean for name in scores},
        "diverged": arm.diverged,
        "folders": [run.folder for run in arm.runs],
    }
