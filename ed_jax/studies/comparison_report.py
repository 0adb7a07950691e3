"""A comparison as a sentence and as Markdown tables. Both come from its `comparison.json`."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ed_jax import plots
from ed_jax.analysis import tables
from ed_jax.calibration import SCALED_SCORES
from ed_jax.studies.comparison_content import BestRival, Comparison, Estimate, Row
from ed_jax.studies.formatting import NumberFormat, count_of, decimals_for, is_percent, title, unit

# The table shows these beside the main score, if the task reports them.
_FURTHER_SCORES = ("loss", "calibration_error", "confidence", *SCALED_SCORES, "mae", "r2")
_OPENINGS = {"helps": "ED helps", "hurts": "ED hurts", "unclear": "ED's effect is unclear"}
_VERBS = {"better": "beats", "worse": "loses to", "level": "cannot be told from"}


def _number_format(score: str, value: float, width: float, signed: bool) -> NumberFormat:
    """Chooses a score's decimals by the `width` of its interval, or by its value if that is 0."""
    if not is_percent(score):
        decimals = decimals_for(width or value, digits=3, at_least=0)
    elif width:
        decimals = decimals_for(unit(score) * width, digits=1, at_least=1)
    else:
        decimals = 1
    return NumberFormat(decimals, signed, grouped=True)


def _number(value: float | None, score: str, *, width: float = 0, signed: bool = False) -> str:
    """Writes a value of a score. An undefined one gives an empty text."""
    if value is None:
        return ""
    return _number_format(score, value, width, signed).number(unit(score) * value)


def _estimate(estimate: Estimate | None, score: str, *, signed: bool = False) -> str:
    """Writes `mean [low, high]`, or as much of it as is defined."""
    if estimate is None or estimate["mean"] is None:
        return ""
    mean = estimate["mean"]
    if not estimate["interval"]:
        return _number(mean, score, signed=signed)
    low, high = estimate["interval"]
    scale = unit(score)
    number_format = _number_format(score, mean, high - low, signed)
    return number_format.interval(scale * mean, scale * low, scale * high)


def _difference(estimate: Estimate | None, score: str) -> str:
    return _estimate(estimate, score, signed=True)


def _points(score: str) -> str:
    """A difference between two percentages is in points."""
    return " points" if is_percent(score) else ""


def _row_of(comparison: Comparison, method: str) -> Row:
    return next(row for row in comparison["rows"] if row["method"] == method)


def sentence(comparison: Comparison) -> str:
    """States the verdict with its size and cost, what it leaves open, and the best rival."""
    score = comparison["score"]
    opening = _OPENINGS[comparison["verdict"]]
    if comparison["reason"]:
        opening += f", as {comparison['reason']}"
    change = _difference(comparison["difference"], score)
    if not change:
        return f"{opening}."
    effect = f"it changes the test {plots.score_words(score)} by {change}{_points(score)}"
    if comparison["lower_is_better"]:
        effect += ", where lower is better"
    ed = comparison["rows"][1]
    sentences = [f"{opening}: {effect}, and a step takes {ed['step_time']:.1f}× the time."]
    interval = comparison["difference"]["interval"]
    if interval and interval[0] <= 0 <= interval[1]:
        sentences.append(_bounds_sentence(comparison, *interval))
        sentences.append(_narrowing_sentence(comparison, width=interval[1] - interval[0]))
    if rival := comparison["best_rival"]:
        sentences.append(_rival_sentence(comparison, rival))
    return " ".join(sentences)


def _bounds_sentence(comparison: Comparison, low: float, high: float) -> str:
    """Says how large a gain or a loss an interval that includes 0 leaves possible."""
    score = comparison["score"]
    fall = _number(abs(low), score, width=high - low)
    rise = _number(abs(high), score, width=high - low)
    gain, loss = (fall, rise) if comparison["lower_is_better"] else (rise, fall)
    return f"Any gain is under {gain}{_points(score)}, and any loss under {loss}."


def _narrowing_sentence(comparison: Comparison, width: float) -> str:
    if comparison["limited_by"] == "folds":
        return "The folds disagree, so more folds or more seeds could narrow that."
    if comparison["limited_by"] == "data":
        return "It would take more data, not more seeds, to narrow that much."
    least_margin = _number(comparison["least_margin"], comparison["score"], width=width)
    # The examples' share is an estimate, which few seeds can put at 0.
    if not least_margin.strip("0."):
        return "More seeds could narrow that."
    return f"More seeds could narrow that, at best to ±{least_margin}."


def _rival_sentence(comparison: Comparison, rival: BestRival) -> str:
    score = comparison["score"]
    name = _row_of(comparison, rival["method"])["title"]
    return (
        f"ED {_VERBS[rival['ed_is']]} the best rival, {name}: the difference is "
        f"{_difference(rival, score)}{_points(score)}."
    )


def training_line(overrides: dict[str, Any] | None, command: str) -> str | None:
    """Writes the line that trains with ED's chosen keys: `command` with them, or else Python."""
    if overrides is None:
        return None
    if not command:
        return f"training.train_and_evaluate(training.override(config, {overrides}), ...)"
    words = []
    for word in shlex.split(command):
        key, _, _ = word.removeprefix("--config.").partition("=")
        if key not in overrides:
            words.append(word)
    words += [f"--config.{key}={value}" for key, value in overrides.items()]
    return shlex.join(words)


def markdown(comparison: Comparison) -> str:
    """Writes `comparison.md`: the table, its notes, the sentence, and the line that trains."""
    blocks = [_methods_table(comparison), "".join(f"- {note}\n" for note in _notes(comparison))]
    if comparison["extra_tests"]:
        blocks.append(_extra_tests_table(comparison))
    blocks.append(f"{tables.escape(comparison['sentence'])}\n")
    if comparison["train"]:
        blocks.append(f"To train with ED's chosen λ:\n\n    {comparison['train']}\n")
    return "\n".join(blocks)


def _methods_table(comparison: Comparison) -> str:
    score = comparison["score"]
    further = _further_scores(score, reported=list(comparison["rows"][0]["scores"]))
    headings = {name: title(name) for name in further}
    if "loss" in further and "calibration_error" in further:
        headings["loss"] = "Log loss"  # Only a classifier has a calibration error.
    if "scaled_loss" in further:
        headings["scaled_loss"] = "Scaled log loss"
    header = [
        "Method",
        "Chosen",
        "Rate",
        f"{title(f'test_{score}')} [95%]",
        "Difference [95%]",
        "Verdict",
        *headings.values(),
        "Step FLOPs",
        "Step time",
    ]
    rows = [_method_cells(row, score, further) for row in comparison["rows"]]
    return tables.markdown([header, *rows])


def _further_scores(score: str, reported: Sequence[str]) -> list[str]:
    """Chooses the scores that the table shows beside the main one."""
    candidates = list(_FURTHER_SCORES)
    if score == "mean_average_precision":
        candidates.insert(0, "f1")
    further = [name for name in candidates if name in reported and name != score]
    if "r2" in reported:  # A regression leaves out the first, which is usually its loss.
        return further[1:]
    return further


def _method_cells(row: Row, score: str, further: Sequence[str]) -> list[str]:
    name = row["title"]
    if not row["folders"]:
        name += " (every trial diverged)"
    elif row["diverged"]:
        name += f" ({row['diverged']} of {len(row['folders'])} runs diverged)"
    # The baseline's strength is its learning rate, which has a column of its own.
    has_strength = row["strength"] and row["method"] != "baseline"
    return [
        name,
        f"{row['key']}={row['strength']:g}" if has_strength else "",
        f"{row['learning_rate']:g}" if row["learning_rate"] else "",
        _estimate(row, score),
        _difference(row["difference"], score),
        row["verdict"] or "",
        *(_number(row["scores"][other], other) for other in further),
        _ratio(row["step_flops"]),
        _ratio(row["step_time"]),
    ]


def _ratio(value: float | None) -> str:
    return f"{value:.1f}×" if value else ""


def _notes(comparison: Comparison) -> list[str]:
    """Lists the notes under the table. Methods with the same doubt share a note."""
    titles_by_doubt: dict[str, list[str]] = {}
    for row in comparison["rows"]:
        for doubt in _doubts(row, comparison["folds"]):
            titles_by_doubt.setdefault(doubt, []).append(tables.escape(row["title"]))
    notes = [_procedure_note(comparison), *comparison["notes"]]
    notes += [f"For {', '.join(titles)}: {doubt}." for doubt, titles in titles_by_doubt.items()]
    if comparison["constant"] is not None:
        constant = _number(comparison["constant"], comparison["score"])
        notes.append(f"A prediction that ignores the input scores {constant}.")
    return notes


def _doubts(row: Row, folds: int) -> list[str]:
    doubts = []
    if row["reason"] and row["method"] != "ed":  # ED's is in the sentence.
        doubts.append(row["reason"])
    if row["at_edge"]:
        if len(row["trials"]) == folds:
            doubts.append("only one setting was tried, so nothing was tuned")
        else:
            keys = " and ".join(row["edges"])
            doubts.append(f"the best {keys} lay at the edge of what was tried")
    if row["doubt"]:
        doubts += row["doubt"].split("; ")
    return doubts


def _procedure_note(comparison: Comparison) -> str:
    """Says how many trials, seeds and examples the table rests on."""
    folds = comparison["folds"]
    examples = comparison["examples"]
    ed = comparison["rows"][1]
    trials = count_of(len(ed["trials"]) // folds, "trial")
    tuning = f"method had {trials} on {examples['validation']:,} validation examples."
    if folds > 1:
        tuning = (
            f"On each of {folds} folds, each {tuning} "
            "The table shows the most central of its choices."
        )
    else:
        tuning = f"Each {tuning}"
    seed_counts = sorted({len(row["values"]) for row in comparison["rows"] if row["values"]})
    seeds = " or ".join(map(str, seed_counts)) or "0"
    return (
        f"{tuning} Intervals cover {seeds} fresh seeds and {examples['test']:,} test examples, "
        "and differences are paired."
    )


def _extra_tests_table(comparison: Comparison) -> str:
    """Tabulates each method on each of `data.extra_tests`."""
    score = comparison["score"]
    table = [["Extra test set", "Method", f"{title(score)} [95%]", "Difference [95%]", "Verdict"]]
    for name in comparison["extra_tests"]:
        for row in comparison["rows"]:
            entry = row["extra_tests"][name]
            verdict = f"unclear, as {entry['reason']}" if entry["reason"] else entry["verdict"]
            difference = _difference(entry["difference"], score)
            table.append([name, row["title"], _estimate(entry, score), difference, verdict or ""])
    return tables.markdown(table)


def overview(comparisons: Mapping[str, Any]) -> str:
    """Tabulates what `compare` returned for several data sets, by their names. Each has a rival."""
    header = [
        "Data (test rows)",
        "Score",
        "Baseline",
        "ED",
        "Best rival",
        "ED less that",
        "Verdict",
    ]
    rows = [_overview_cells(name, comparison) for name, comparison in comparisons.items()]
    return tables.markdown([header, *rows])


def _overview_cells(name: str, comparison: Comparison) -> list[str]:
    score = comparison["score"]
    lead = comparison["best_rival"]
    assert lead is not None
    rival = _row_of(comparison, lead["method"])
    return [
        f"{name.replace('_', ' ')} ({comparison['examples']['test']:,})",
        title(score),
        _number(_row_of(comparison, "baseline")["mean"], score),
        _difference(comparison["difference"], score),
        f"{rival['title']} {_difference(rival['difference'], score)}",
        _difference(lead, score),
        comparison["verdict"],
    ]
