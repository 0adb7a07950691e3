"""The lines that a comparison prints while it runs."""

import math
from collections.abc import Mapping

from ed_jax import plots
from ed_jax.studies.budget import Budget
from ed_jax.studies.formatting import count_of
from ed_jax.studies.methods import Method
from ed_jax.studies.statistics import Result, validation_score


def plan_line(methods: Mapping[str, Method], budget: Budget, steps: int) -> str:
    """Says how many runs a comparison will take, before it starts."""
    plan = budget.plan()
    runs = len(methods) * budget.folds * plan.rounds
    each = f"On each of {budget.folds} folds, each" if budget.folds > 1 else "Each"
    titles = ", ".join(method.title for method in methods.values())
    line = (
        f"It takes {runs} runs of {steps:,} steps. {each} of {titles} has "
        f"{count_of(plan.trials, 'trial')}, and then {plan.seeds} fresh seeds."
    )
    if budget.seeds.most > plan.seeds and budget.allows(budget.until(plan.rounds + 1)):
        line += " The verdict may add runs."
    return line


def run_line(method: Method, run: Result) -> str:
    """Gives a finished run's settings and its validation score."""
    name = run.main_score
    score = validation_score([run])
    if math.isfinite(score):
        outcome = f"validation {plots.score_words(name)} {plots.format_score(name, score)}"
    else:
        outcome = "diverged"
    tuned = [f"{key}={value:g}" for key, value in run.choice.items() if key not in method.fixed]
    description = ", ".join([method.title, *tuned, f"seed {run.seed}"])
    return f"{description}: {outcome}."


def round_line(name: str, seconds_left: float) -> str:
    """Says that a round is done, and how long the rest will take."""
    if seconds_left >= 90:
        return f"{name} is done. About {seconds_left / 60:.0f} min left."
    if seconds_left > 0:
        return f"{name} is done. About {seconds_left:.0f} s left."
    return f"{name} is done."
