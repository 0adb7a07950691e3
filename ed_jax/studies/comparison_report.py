"""A comparison as a table, a sentence and a plot. All come from its `comparison.json`."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from ed_jax import plots
from ed_jax.analysis import tables
from ed_jax.studies import statistics
from ed_jax.studies.methods import METHODS
from ed_jax.studies.statistics import title, unit

Found = Mapping[str, Any]
_CONTEXT = ("loss", "calibration_error", "confidence", "mae", "r2")


def progress_line(name: str, run: statistics.Result, seconds_left: float) -> str:
    """What a comparison says after each run."""
    method, score = METHODS[name], run.main_score
    outcome = "diverged"
    if math.isfinite(value := statistics.validation_score([run])):
        outcome = f"validation {plots.score_words(score)} {plots.format_score(score, value)}"
    strength = f", {method.key}={run.choice[method.key]:g}" if run.choice else ""
    left = f"{seconds_left / 60:.0f} min" if seconds_left >= 90 else f"{seconds_left:.0f} s"
    return f"{method.title}{strength}, seed {run.seed}: {outcome}. Up to about {left} left."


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
    """The verdict, with its size, the best rival and the cost."""
    score, ed, rival = found["score"], found["rows"][1], found["best_rival"]
    start = {"helps": "ED helps", "hurts": "ED hurts", "unclear": "ED's effect is unclear"}
    text = start[found["verdict"]] + (f", as {found['reason']}" if found["reason"] else "")
    if not (gain := _estimate(found["difference"], score, "+")):
        return f"{text}."
    text += f": it changes the test {plots.score_words(score)} by {gain}"
    text += " points" if unit(score) > 1 else ", where lower is better" * found["lower_is_better"]
    if rival:
        verb = {"better": "beats", "worse": "loses to", "level": "cannot be told from"}
        text += (
            f"; it {verb[rival['ed_is']]} the best rival, {METHODS[rival['method']].title} "
            f"({_estimate(rival, score, '+')})"
        )
    return f"{text}; and a step takes {ed['step_time']:.1f}× the time."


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
    header = ["Method", "Chosen", f"{title(f'test_{score}')} [95%]", "Difference [95%]"]
    header += ["Log loss" if s == "loss" and log_loss else title(s) for s in context]
    table, notes = [[*header, "Step FLOPs", "Step time"]], list(found["notes"])
    for row in rows:
        name, runs = METHODS[row["method"]].title, len(row["values"])
        lost = f" ({row['diverged']} of {runs} seeds diverged)" if row["diverged"] else ""
        chosen = f"{row['key']}={row['strength']:g}" if row["strength"] else ""
        table.append(
            [name + (lost if runs else " (every trial diverged)"), chosen]
            + [_estimate(row, score), _estimate(row["difference"], score, "+")]
            + [_number(row["scores"][s], s) for s in context]
            + [f"{row[cost]:.1f}×" if row[cost] else "" for cost in ("step_flops", "step_time")]
        )
    doubts: dict[str, list[str]] = {}
    for row in rows:
        strengths = [trial["strength"] for trial in row["trials"]]
        name = METHODS[row["method"]].title
        side = "lowest" if row["strength"] == min(strengths, default=0) else "highest"
        edge = f"the best value is the {side} tried, so a better one may lie beyond"
        edge = "only one value was tried, so nothing was tuned" if len(strengths) == 1 else edge
        for doubt in filter(None, (edge * row["at_edge"], *row["doubt"].split("; "))):
            doubts.setdefault(doubt, []).append(name)
    notes += [f"For {', '.join(names)}: {doubt}." for doubt, names in doubts.items()]
    if found["constant"] is not None:
        notes.append(
            f"A prediction that ignores the input scores {_number(found['constant'], score)}."
        )
    trials = len(rows[1]["trials"])
    method = (
        f"Each method had {trials} trial{'s' * (trials != 1)} on "
        f"{found['examples']['validation']:,} validation examples. "
        f"Intervals cover {len(found['seeds'])} fresh seeds and "
        f"{found['examples']['test']:,} test examples, and differences are paired."
    )
    text = f"{tables.markdown(table)}\n" + "".join(f"- {note}\n" for note in (method, *notes))
    train = f"\nTo train with ED's chosen λ:\n\n    {found['train']}\n" if found["train"] else ""
    return f"{text}\n{found['sentence']}\n{train}"


def figure(found: Found) -> Figure:
    """Each trial's validation score against its strength, with the baseline's best dashed."""
    rows, scale = [row for row in found["rows"] if row["trials"]], unit(found["score"])
    result, axes = plots.new_axes(len(rows), 3.2, 3.0, columns=4)
    baseline = found["rows"][0]
    level = [t["score"] for t in baseline["trials"] if t["strength"] == baseline["strength"]]
    for ax, row in zip(axes, rows, strict=True):
        ax.set(xscale="log", xlabel=row["key"], title=METHODS[row["method"]].title)
        ax.sharey(axes[0])
        ticks = [trial["strength"] for trial in row["trials"]]
        ax.set_xticks(ticks, [f"{x:g}" for x in ticks], rotation=45)
        ax.set_xticks([], minor=True)
        points = {
            t["strength"]: scale * t["score"] for t in row["trials"] if t["score"] is not None
        }
        ax.plot(list(points), list(points.values()), "o-", color="C0")
        for strength in (t["strength"] for t in row["trials"] if t["score"] is None):
            ax.plot(strength, 0.04, "x", color="C3", transform=ax.get_xaxis_transform())
        if row["strength"]:
            ax.plot(row["strength"], points[row["strength"]], "*", color="C1", ms=15)
        for value in level:
            ax.axhline(scale * value, color="0.6", ls="--", lw=1)
    axes[0].set_ylabel(title(f"validation_{found['score']}"))
    return result


def overview(comparisons: Mapping[str, Found]) -> str:
    """Several comparisons that have `full_ed` and `mixup`, with a row for each."""
    changes = ["ED", "Full ED", "Mixup", "Best rival"]
    table = [["Data (train / test)", "Score", "Baseline", *changes, "ED's FLOPs", "Verdict"]]
    for name, found in comparisons.items():
        rows, score = {row["method"]: row for row in found["rows"]}, found["score"]
        sizes, rival = found["examples"], found["best_rival"]["method"]
        data = f"{name.replace('_', ' ')} ({sizes['train']:,} / {sizes['test']:,})"
        *changes, best = (
            _estimate(rows[method]["difference"], score, "+")
            for method in ("ed", "full_ed", "mixup", rival)
        )
        flops = " / ".join(f"{rows[form]['step_flops']:.2f}×" for form in ("ed", "full_ed"))
        cells = [_estimate(rows["baseline"], score), *changes, f"{METHODS[rival].title} {best}"]
        table.append([data, title(score), *cells, flops, found["verdict"]])
    return tables.markdown(table)
