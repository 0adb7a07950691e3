"""The content of `comparison.json`, which `compare` also returns.

Shares such as accuracy are fractions. A `Number` that is undefined is NaN while it is computed, and
None once it has been through JSON.
"""

from typing import Any, TypedDict

Number = float | None


class Estimate(TypedDict):
    """A mean with its 95% interval, which is None if the runs give none."""

    mean: Number
    interval: list[float] | None


class BestRival(Estimate):
    """ED's score less that of the best rival. `ed_is` is `better`, `worse` or `level`."""

    method: str
    ed_is: str


class Judgement(TypedDict):
    """How a method stands to the baseline, and to the best rival.

    Attributes:
      verdict: `helps`, `hurts` or `unclear`.
      reason: why the verdict is unclear, unless that is only because the interval includes 0.
      difference: the method's test score less the baseline's.
      limited_by: `seeds`, `folds` or `data`, whichever makes most of that interval's width.
      least_margin: half the width that the interval would keep with any number of seeds.
      best_rival: None if there is no rival.
    """

    verdict: str
    reason: str
    difference: Estimate
    limited_by: str
    least_margin: Number
    best_rival: BestRival | None


class AgainstBaseline(TypedDict):
    """The part of a `Judgement` that a table shows. For the baseline itself, all is None."""

    difference: Estimate | None
    verdict: str | None
    reason: str | None


class ExtraTestEntry(Estimate, AgainstBaseline):
    """A method's score and verdict on one of `data.extra_tests`, or on their mean."""


class Setting(TypedDict):
    """The values of a method's tuned keys. One that is not tuned is None."""

    strength: float | None
    learning_rate: float | None


class Trial(Setting):
    """A setting that was tried, with its validation score, which is undefined if it diverged."""

    fold: int
    score: Number


class Tuning(Setting):
    """What a method tried and chose. Its own `Setting` is the most central of the folds' choices.

    Attributes:
      method: its name, as in `rivals=` or `methods=`.
      title: its name in tables and plots.
      key: the config key that holds its strength.
      overrides: the config keys that train with it. None if a fold's trials all diverged.
      choices: the setting that each fold chose.
      at_edge: whether there are any `edges`.
      edges: the keys whose best value, on most folds, was the lowest or the highest tried.
      doubt: what makes the choice uncertain, if there is one fold.
      trials: every setting that was tried, on every fold.
    """

    method: str
    title: str
    key: str
    overrides: dict[str, Any] | None
    choices: list[Setting]
    at_edge: bool
    edges: list[str]
    doubt: str
    trials: list[Trial]


class MethodScores(Estimate):
    """The test scores of a method's choice. Its own `Estimate` is that of the main score.

    Attributes:
      std: the standard deviation of `values`.
      values: each seed's main score, averaged over the folds.
      scores: the mean of every score that the task reports.
      diverged: the number of runs that diverged.
      folders: each run's folder, relative to the comparison's.
    """

    std: float | None
    values: list[Number]
    scores: dict[str, Number]
    diverged: int
    folders: list[str]


class Row(Tuning, MethodScores, AgainstBaseline):
    """All that is known of one method. A step's FLOPs and time are relative to the baseline's."""

    extra_tests: dict[str, ExtraTestEntry]
    step_flops: Number
    step_time: Number


class Comparison(Judgement):
    """The whole file. Its own `Judgement` and its `extra_tests` are ED's.

    Attributes:
      ed_weight: the λ that ED chose.
      form: ED's form, `full` or `half_batch`.
      score: the name of the score that decides.
      constant: the test score of the best prediction that ignores the input, if the task has one.
      examples: the size of each split. The test's is summed over folds, and the others averaged.
      seeds: the fresh seeds of the first fold.
      runs: the number of runs, with trials and controls.
      rows: the baseline's, then ED's, and then those of the other methods.
      sentence: the verdict in words.
      train: the line that trains with ED's chosen settings.
    """

    extra_tests: dict[str, ExtraTestEntry]
    ed_weight: float | None
    form: str
    score: str
    lower_is_better: bool
    constant: Number
    folds: int
    examples: dict[str, int]
    seeds: list[int]
    runs: int
    notes: list[str]
    rows: list[Row]
    workdir: str
    sentence: str
    train: str | None
