"""Intervals, the search and the verdict, on simulated scores whose truth is known."""

import math

import numpy as np
import pytest
import scipy.stats

from ed_jax import InputError
from ed_jax.studies import statistics
from ed_jax.studies.search import Budget, Search, search_together
from ed_jax.studies.verdict import Arm, judge


def runs(hits, split="test", loss=0.0):
    """From which examples each seed got right."""
    groups = np.arange(hits.shape[1]) % 50
    sums = np.stack([np.bincount(groups, row) for row in hits])
    left_out = (hits.sum(1, keepdims=True) - sums) / (len(groups) - np.bincount(groups))
    return [
        statistics.Result(
            {},
            seed,
            "",
            {"validation_accuracy": 0.5, f"{split}_accuracy": row.mean()}
            | {f"{split}_examples": len(row), "validation_loss": loss},
            jackknife={f"{split}_accuracy": own.tolist()},
        )
        for seed, (row, own) in enumerate(zip(hits, left_out, strict=True))
    ]


def simulate(rng, gain=0.0, taste=0.0, luck=0.1, examples=200, seeds=5):
    """Two methods, each with its own `taste` for examples, and each seed with its own `luck`."""
    ease = rng.normal(1, 1, examples)

    def arm(shift):
        margin = (
            ease + shift + taste * rng.normal(size=examples) + luck * rng.normal(size=(seeds, 1))
        )
        return Arm([], runs(margin + 0.5 * rng.normal(size=margin.shape) > 0))

    return {"baseline": arm(0), "ed": arm(gain)}


def verdicts(trials=400, **options):
    rng = np.random.default_rng(0)
    found = [judge(simulate(rng, **options), "accuracy", False)["verdict"] for _ in range(trials)]
    return {name: found.count(name) / trials for name in ("helps", "hurts", "unclear")}


@pytest.mark.parametrize(
    "options",
    [{}, {"luck": 0.5}, {"luck": 0, "taste": 1}, {"seeds": 2, "taste": 0.3}, {"examples": 30}],
    ids=str,
)
def test_equal_methods_get_a_verdict_in_at_most_1_of_20_trials(options):
    found = verdicts(**options)
    assert found["helps"] <= 0.05 and found["hurts"] <= 0.05


def test_seeds_alone_would_mistake_the_test_sets_luck_for_a_gain():
    rng = np.random.default_rng(0)
    arms = (simulate(rng, luck=0, taste=1) for _ in range(100))
    gaps = [statistics.difference(a["ed"].runs, a["baseline"].runs, "test_accuracy") for a in arms]
    assert np.mean([abs(gap.mean) > gap._replace(left_out=None).margin for gap in gaps]) > 0.2


def test_a_real_difference_is_found_in_its_direction():
    assert verdicts(50, gain=0.6)["helps"] > 0.9 and verdicts(50, gain=-0.6)["hurts"] > 0.9
    arms = simulate(np.random.default_rng(0), gain=1)
    assert judge(arms, "accuracy", lower_is_better=True)["verdict"] == "hurts"


def test_with_equal_seeds_the_interval_is_the_t_interval_over_examples():
    values = np.random.default_rng(0).normal(size=50)
    sample = statistics.sample(runs(np.tile(values, (3, 1))), "test_accuracy")._replace(
        resolution=0
    )
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert sample.margin == pytest.approx((high - low) / 2) == sample.sampling_margin


def test_perfect_scores_give_no_interval_of_zero_width():
    perfect = runs(np.ones((5, 100)))
    assert 0.02 < statistics.difference(perfect, perfect, "test_accuracy").margin < 0.04


def test_a_gain_that_rests_on_divergence_or_on_giving_up_is_unclear():
    arms = simulate(np.random.default_rng(0), gain=1)
    assert judge(arms, "accuracy", False, runs(np.zeros((1, 200)))[0])["verdict"] == "helps"
    assert (
        "ignores the input" in judge(arms, "accuracy", False, runs(np.ones((1, 200)))[0])["reason"]
    )
    first, *rest = arms["ed"].runs
    for own in ([first._replace(results=None), *rest], []):
        found = judge(arms | {"ed": Arm([], own)}, "accuracy", False)
        assert found["verdict"] == "unclear" and "diverged" in found["reason"]


@pytest.mark.parametrize(("gain", "verdict"), [(1, "helps"), (-1, "hurts")])
def test_a_change_that_the_halved_batch_explains_is_unclear(gain, verdict):
    arms = simulate(np.random.default_rng(0), gain=gain)
    assert judge(arms, "accuracy", False, control=arms["baseline"].runs)["verdict"] == verdict
    found = judge(arms, "accuracy", False, control=arms["ed"].runs)
    assert found["verdict"] == "unclear" and "halving the batch" in found["reason"]


def test_ties_go_to_the_lower_loss_and_doubt_is_told():
    def setting(right, count, loss=0.0):
        return runs(np.arange(count)[None] < right * count, "validation", loss)

    tied = [setting(0.9, 20, 0.5), setting(0.9, 20, 0.2), setting(0.85, 20, 0.1)]
    assert max(tied, key=statistics.merit) is tied[1]
    assert "20 validation examples are too few" in statistics.doubt(tied)
    assert "2 settings tie, and the validation loss decided" in statistics.doubt(tied)
    assert not statistics.doubt([setting(right, 2000) for right in (0.9, 0.85, 0.8)])


@pytest.mark.parametrize("best", [0.02, 0.3, 1, 4, 90])
def test_the_search_goes_outwards_until_the_best_is_inside_and_all_get_as_many_trials(best):
    searches = {"far": Search(1, 1e-4, 1e4), "near": Search(1, 1e-4, 1e4)}

    def trial(name, value):
        return (
            -math.inf if value > 200 else -abs(math.log(value / (best if name == "far" else 1))),
        )

    search_together(searches, trial, lambda: 9)
    far, near = searches.values()
    assert far.outwards is None and 1 / 2 < far.value(far.best) / best < 2
    assert len(far.merits) == len(near.merits) < 9


def test_the_search_retreats_from_divergence_and_keeps_its_bounds():
    search = Search(1, 1e-3, 2)
    search_together({"": search}, lambda _, x: (x if x < 0.05 else -math.inf,), lambda: 9)
    assert search.value(search.best) == 0.032
    rising = Search(0.1, 1e-3, 0.6)
    search_together({"": rising}, lambda _, x: (x,), lambda: 9)
    assert rising.best == max(rising.merits) and max(map(rising.value, rising.merits)) <= 0.6


def test_budgets():
    costs = {"baseline": 1, "ed": 2}
    assert Budget(costs, 6, 5, 15, None).plan() == (3, 4)
    with pytest.raises(InputError, match=r"runs.* 6"):
        Budget(costs, 6, 5, 5, None)
    timed = Budget(costs, 6, 5, None, 3)
    assert timed.plan() == (6, 5)
    timed.spend("baseline", 10)  # A round takes 30 s, so 6 fit.
    assert timed.plan() == (3, 3) and timed.seconds_until(dict.fromkeys(costs, 6)) == 170
    assert timed.spares("ed", 8) and not timed.spares("ed", 9)
    assert not Budget(costs, 6, 5, 15, None).spares("ed", 16)
    timed.spend("ed", 170)
    with pytest.raises(InputError, match="more minutes"):
        timed.check()
