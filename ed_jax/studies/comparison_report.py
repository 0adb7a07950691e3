"""A comparison as a table, a sentence and a plot. All come from its `comparison.json`."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ed_jax import plots
from ed_jax.analysis import tables
from ed_jax.studies import statistics
from ed_jax.studies.budget import Budget
from ed_jax.studies.methods import Method
from ed_jax.studies.statistics import title, unit

Found = Mapping[str, Any]
_CONTEXT = ("loss", "calibration_error", "confidence", "mae", "r2")


def plan(methods: Mapping[str, Method], budget: Budget, steps: int) -> str:
    """What a comparison says before it starts."""
    (trials, seeds), folds = budget.plan(), budget.folds
    more = budget.seeds[1] > seeds and budget.allows(budget.until(trials + seeds + 1))
    return (
        f"It takes {len(methods) * folds * (trials + seeds)} runs of {steps:,} steps. "
        f"{f'On each of {folds} folds, each' if folds > 1 else 'Each'} of "
        f"{', '.join(method.title for method in methods.values())} has {_count(trials, 'trial')}, "
        f"and then {seeds} fresh seeds.{' The verdict may add runs.' * more}"
    )


def progress_line(method: Method, run: statistics.Result) -> str:
    """What it says after a run."""
    outcome, score = "diverged", run.main_score
    if math.isfinite(value := statistics.validation_score([run])):
        outcome = f"validation {plots.score_words(score)} {plots.format_score(score, value)}"
    tuned = "".join(f", {k}={x:g}" for k, x in run.choice.items() if k not in method.fixed)
    return f"{method.title}{tuned}, seed {run.seed}: {outcome}."


def round_line(name: str, seconds: float) -> str:
    """What it says after a round."""
    left = f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"
    return f"{name} is done." + f" About {left} left." * (seconds > 0)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _number(value: float | None, score: str, sign: str = "", like: float | None = None) -> str:
    """In percent, or with the decimals that show three digits of `like`."""
    if value is None or math.isnan(value):
        return ""
    magnitude = math.floor(math.log10(unit(score) * abs(like or value) or 1))
    decimals = (max(-magnitude, 1) if like else 1) if unit(score) > 1 else max(2 - magnitude, 0)
    return f"{unit(score) * value:{sign},.{min(decimals, 12)}f}"


def _estimate(found: Found | None, score: str, sign: str = "") -> str:
    if not found or not found["interval"]:
        return _number(found["mean"] if found else None, score, sign)
    width = found["interval"][1] - found["interval"][0]
    mean, low, high = (_number(x, score, sign, width) for x in (found["mean"], *found["interval"]))
    return f"{mean} [{low}, {high}]"


def sentence(found: Found) -> str:
    """The verdict, with its size and cost; what it leaves open; and the best rival."""
    score, ed, rival = found["score"], found["rows"][1], found["best_rival"]
    start = {"helps": "ED helps", "hurts": "ED hurts", "unclear": "ED's effect is unclear"}
    text = start[found["verdict"]] + (f", as {found['reason']}" if found["reason"] else "")
    if not (gain := _estimate(found["difference"], score, "+")):
        return f"{text}."
    points = " points" * (unit(score) > 1)
    text += f": it changes the test {plots.score_words(score)} by {gain}{points}"
    text += ", where lower is better" * found["lower_is_better"]
    text += f", and a step takes {ed['step_time']:.1f}× the time."
    if (ends := found["difference"]["interval"]) and ends[0] <= 0 <= ends[1]:
        width = ends[1] - ends[0]
        loss, gain = (
            _number(abs(x), score, "", width) for x in ends[:: 1 - 2 * found["lower_is_better"]]
        )
        text += f" Any gain is under {gain}{points}, and any loss under {loss}."
        least = _number(found["least_margin"], score, "", width)
        if found["limited_by"] == "seeds":
            # The examples' share is an estimate, which few seeds can put at 0.
            text += " More seeds would narrow that"
            text += f", at best to ±{least}." if least.strip("0.") else "."
        else:
            text += " It would take more data, not more seeds, to narrow that much."
    if rival:
        verb = {"better": "beats", "worse": "loses to", "level": "cannot be told from"}
        name = next(row["title"] for row in found["rows"] if row["method"] == rival["method"])
        text += (
            f" ED {verb[rival['ed_is']]} the best rival, {name}: the difference is "
            f"{_estimate(rival, score, '+')}{points}."
        )
    return text


def training_line(found: Found, command: str) -> str | None:
    """What trains with ED's chosen settings, on the command line or else in Python."""
    if (chosen := found["rows"][1]["overrides"]) is None:
        return None
    if not command:
        return f"training.train_and_evaluate(training.override(config, {chosen}), ...)"
    given = [
        word
        for word in shlex.split(command)
        if word.removeprefix("--config.").partition("=")[0] not in chosen
    ]
    return shlex.join([*given, *(f"--config.{key}={value}" for key, value in chosen.items())])


def markdown(found: Found) -> str:
    """The table, its notes, the sentence, and the line that trains."""
    score, rows = found["score"], found["rows"]
    measured = "r2" in rows[0]["scores"]
    context = [
        s
        for s in ("f1",) * (score == "mean_average_precision") + _CONTEXT
        if s in rows[0]["scores"] and s != score
    ]
    context = context[1:] if measured else context
    log_loss = "calibration_error" in context
    header = ["Method", "Chosen", "Rate", f"{title(f'test_{score}')} [95%]", "Difference [95%]"]
    header += ["Verdict", *("Log loss" if s == "loss" and log_loss else title(s) for s in context)]
    table, notes = [[*header, "Step FLOPs", "Step time"]], list(found["notes"])
    doubts: dict[str, list[str]] = {}
    for row in rows:
        runs, rate = len(row["folders"]), row["learning_rate"]
        lost = f" ({row['diverged']} of {runs} runs diverged)" if row["diverged"] else ""
        chosen = (
            f"{row['key']}={row['strength']:g}" if row["strength"] and row is not rows[0] else ""
        )
        table.append(
            [row["title"] + (lost if runs else " (every trial diverged)"), chosen]
            + [f"{rate:g}" if rate else "", _estimate(row, score)]
            + [_estimate(row["difference"], score, "+"), row["verdict"] or ""]
            + [_number(row["scores"][s], s) for s in context]
            + [f"{row[cost]:.1f}×" if row[cost] else "" for cost in ("step_flops", "step_time")]
        )
        edge = f"the best {' and '.join(row['edges'])} lay at the edge of what was tried"
        if len(row["trials"]) == found["folds"]:
            edge = "only one setting was tried, so nothing was tuned"
        reason = "" if row is rows[1] else row["reason"]  # ED's is in the sentence.
        for doubt in filter(None, (reason, edge * row["at_edge"], *row["doubt"].split("; "))):
            doubts.setdefault(doubt, []).append(tables.escape(row["title"]))
    notes += [f"For {', '.join(names)}: {doubt}." for doubt, names in doubts.items()]
    if found["constant"] is not None:
        notes.append(
            f"A prediction that ignores the input scores {_number(found['constant'], score)}."
        )
    folds, sizes = found["folds"], found["examples"]
    seeds = sorted({len(row["values"]) for row in rows} - {0})
    method = (
        f"{f'On each of {folds} folds, each' if folds > 1 else 'Each'} method had "
        f"{_count(len(rows[1]['trials']) // folds, 'trial')} on {sizes['validation']:,} validation "
        f"examples.{' The table shows the most central of its choices.' * (folds > 1)} Intervals "
        f"cover {' or '.join(map(str, seeds)) or 0} fresh seeds and {sizes['test']:,} test "
        "examples, and differences are paired."
    )
    text = f"{tables.markdown(table)}\n" + "".join(f"- {note}\n" for note in (method, *notes))
    train = f"\nTo train with ED's chosen λ:\n\n    {found['train']}\n" if found["train"] else ""
    return f"{text}{_extra_tests_table(found)}\n{tables.escape(found['sentence'])}\n{train}"


def _extra_tests_table(comparison: Found) -> str:
    """Each method on each of `data.extra_tests`, if there are any."""
    if not comparison["extra_tests"]:
        return ""
    score = comparison["score"]
    table = [["Extra test set", "Method", f"{title(score)} [95%]", "Difference [95%]", "Verdict"]]
    for name in comparison["extra_tests"]:
        for row in comparison["rows"]:
            entry = row["extra_tests"][name]
            outcome = f"unclear, as {entry['reason']}" if entry["reason"] else entry["verdict"]
            cells = [_estimate(entry, score), _estimate(entry["difference"], score, "+")]
            table.append([name, row["title"], *cells, outcome or ""])
    return f"\n{tables.markdown(table)}"


def figure(found: Found) -> Figure:
    """Each trial's validation score against its strength, darker at a higher rate."""
    rows, scale = [row for row in found["rows"] if row["trials"]], unit(found["score"])
    result, axes = plots.new_axes(len(rows), 3.2, 3.0, columns=4)
    rates = [trial["learning_rate"] or 1 for row in rows for trial in row["trials"]]
    colours: Any = {"cmap": "viridis_r", "norm": LogNorm(min(rates) / 1.1, max(rates) * 1.1)}
    for ax, row in zip(axes, rows, strict=True):
        ax.set(xscale="log", xlabel=row["key"], title=plots.literal(row["title"]))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_locator(NullLocator())
        ax.sharey(axes[0])
        done = [trial for trial in row["trials"] if trial["score"] is not None]
        chosen = [
            t for t in done if row["choices"] and row["choices"][t["fold"]].items() <= t.items()
        ]
        for trials, marker, size in ((done, "o", 20), (chosen, "*", 150)):
            x, y, rate = ([t[k] for t in trials] for k in ("strength", "score", "learning_rate"))
            shades = [own or 1 for own in rate]
            dots = ax.scatter(x, np.multiply(scale, y), size, shades, marker=marker, **colours)
        lost = [trial["strength"] for trial in row["trials"] if trial["score"] is None]
        ax.plot(lost, [0.04] * len(lost), "x", color="C3", transform=ax.get_xaxis_transform())
    if len(set(rates)) > 1:
        result.colorbar(dots, ax=axes, label="learning rate", format="{x:g}", aspect=40)
    axes[0].set_ylabel(title(f"validation_{found['score']}"))
    return result


def overview(comparisons: Mapping[str, Found]) -> str:
    """Several comparisons, with a row for each."""
    changes = ["ED", "Best rival", "ED less that"]
    table = [["Data (test rows)", "Score", "Baseline", *changes, "Verdict"]]
    for name, found in comparisons.items():
        rows, score = {row["method"]: row for row in found["rows"]}, found["score"]
        rival = rows[found["best_rival"]["method"]]
        gaps = found["difference"], rival["difference"], found["best_rival"]
        ed, best, lead = (_estimate(gap, score, "+") for gap in gaps)
        data = f"{name.replace('_', ' ')} ({found['examples']['test']:,})"
        cells = [_number(rows["baseline"]["mean"], score), ed, f"{rival['title']} {best}", lead]
        table.append([data, title(score), *cells, found["verdict"]])
    return tables.markdown(table)
