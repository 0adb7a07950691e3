"""Finished runs: reading them, choosing among them, and their scores as samples."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from ed_jax import plots, storage
from ed_jax.runs import run_folder
from ed_jax.runs.trainer import Trainer
from ed_jax.studies._intervals import Sample
from ed_jax.training._evaluation import JACKKNIFE_FILE

DIVERGED_FILE = "diverged.json"


class Run(NamedTuple):
    """A finished run. `results` is None if it diverged.

    `jackknife` has each held-out score without each group of examples, if the run stored that.
    """

    choice: dict[str, Any]
    seed: int
    folder: str
    results: dict[str, Any] | None
    main_score: str = "accuracy"
    jackknife: Mapping[str, Sequence[float]] | None = None


def read_run(trainer: Trainer, file: epath.Path, choice: dict[str, Any], seed: int) -> Run | None:
    """The run whose results belong in `file`, or None if it is unfinished."""
    folder = file.parent
    if trainer.programs and (folder / run_folder.CONFIG_FILE).exists():
        run_folder._check_reusable(folder, trainer)  # Its name says nothing of the code.
    run = Run(choice, seed, f"{folder.parent.name}/{folder.name}", None, trainer.main_score)
    if (folder / DIVERGED_FILE).exists():
        return run
    if not file.exists():
        return None
    results, wanted = storage.read_json(file), json.loads(storage.to_json(trainer.reporting))
    if any(results.get(name) != value for name, value in wanted.items()):
        return None
    path = folder / JACKKNIFE_FILE
    return run._replace(
        results=results, jackknife=storage.read_json(path) if path.exists() else None
    )


def validation_score(runs: Sequence[Run]) -> float:
    """The mean validation score. A setting that diverged on any seed loses to all others."""
    scores = [(run.results or {}).get(f"validation_{run.main_score}") for run in runs]
    return -math.inf if None in scores else statistics.fmean(scores)  # type: ignore[arg-type]


def merit(runs: Sequence[Run]) -> tuple[float, float]:
    """Orders settings, the best last: by the validation score, and on a tie by its loss."""
    if not math.isfinite(score := validation_score(runs)):
        return -math.inf, -math.inf
    results = [run.results or {} for run in runs]
    losses = (own.get("validation_loss", 0) for own in results)
    loss = statistics.fmean(math.inf if x is None else x for x in losses)
    return float(f"{-score if results[0].get('lower_is_better') else score:.12g}"), -loss


def finished(runs: Sequence[Run], metric: str) -> dict[int, Run]:
    """By seed, those that report a metric."""
    return {run.seed: run for run in runs if (run.results or {}).get(metric) is not None}


def sample(runs: Sequence[Run], metric: str) -> Sample:
    """A metric of the runs that finished."""
    results: Any = [(run.results, run.jackknife or {}) for run in finished(runs, metric).values()]
    rows = [jackknife.get(metric) for _, jackknife in results]
    known = rows and all(row and None not in row and len(row) == len(rows[0]) for row in rows)
    split = metric.removesuffix(next(filter(metric.endswith, plots._PERCENT), "?"))
    count = results and results[0][0].get(f"{split.removesuffix('mean_')}examples")
    values = np.array([own[metric] for own, _ in results], float)
    return Sample(values, np.array(rows) if known else None, 1 / count if count else 0.0)


def difference(runs: Sequence[Run], others: Sequence[Run], metric: str) -> Sample:
    """A metric of `runs` less that of `others`, paired by seed and by example."""
    first, second = finished(runs, metric), finished(others, metric)
    seeds = [seed for seed in first if seed in second]
    mine, theirs = (sample([own[seed] for seed in seeds], metric) for own in (first, second))
    return mine.minus(theirs)


def doubt(settings: Sequence[Sequence[Run]]) -> str:
    """What makes the choice among some settings uncertain, if anything. Each has its trials."""
    *others, best = sorted(settings, key=merit)
    others = [runs for runs in others if math.isfinite(merit(runs)[0])]
    if not others:
        return ""
    metric, results = f"validation_{best[0].main_score}", best[0].results or {}
    gaps = [difference(best, runs, metric) for runs in others]
    close = sum(abs(gap.mean) <= gap.sampling_margin for gap in gaps)
    parts = []
    if 2 * close > len(others):
        parts.append(
            f"{results['validation_examples']:,} validation examples are too few to choose, as "
            f"{close} of the {len(others)} other settings are within their noise"
        )
    if tied := sum(merit(runs)[0] == merit(best)[0] for runs in others):
        how = "the validation loss" if "validation_loss" in results else "their order"
        parts.append(f"{tied + 1} settings tie, and {how} decided")
    return "; ".join(parts)
