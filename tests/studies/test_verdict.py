"""Intervals, the search and the verdict, on simulated scores whose truth is known."""

import math

import numpy as np
import pytest
import scipy.spatial
import scipy.stats

from ed_jax import InputError
from ed_jax.studies import comparison_report, statistics
from ed_jax.studies.budget import Budget
from ed_jax.studies.search import Axis, Search
from ed_jax.studies.verdict import Arm, judge, limited_by, needs_seeds


def runs(hits, split="test", loss=0.0):
    """Makes one run for each row of `hits`, which says which examples that seed got right."""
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
            jackknife={f"{split}_accuracy": jackknife.tolist()},
        )
        for seed, (row, jackknife) in enumerate(zip(hits, left_out, strict=True))
    ]


def simulate(rng, gain=0.0, taste=0.0, luck=0.1, examples=200, seeds=5):
    """Simulates two methods, each with its own `taste` for examples, and each seed's `luck`."""
    ease = rng.normal(1, 1, examples)

    def arm(shift):
        margin = (
            ease + shift + taste * rng.normal(size=examples) + luck * rng.normal(size=(seeds, 1))
        )
        return Arm(runs(margin + 0.5 * rng.normal(size=margin.shape) > 0))

    return {"baseline": arm(0), "ed": arm(gain)}


def verdicts(trials=400, **options):
    rng = np.random.default_rng(0)
    given = [judge(simulate(rng, **options), "accuracy", False)["verdict"] for _ in range(trials)]
    return {name: given.count(name) / trials for name in ("helps", "hurts", "unclear")}


@pytest.mark.parametrize(
    "options",
    [{}, {"luck": 0.5}, {"luck": 0, "taste": 1}, {"seeds": 2, "taste": 0.3}, {"examples": 30}],
    ids=str,
)
def test_equal_methods_get_a_verdict_in_at_most_1_of_20_trials(options):
    shares = verdicts(**options)
    assert shares["helps"] <= 0.05 and shares["hurts"] <= 0.05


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


@pytest.mark.parametrize(
    ("metric", "examples"),
    [
        ("test_accuracy", 100),
        ("test_balanced_accuracy", 100),
        ("test_mean_average_precision", 100),
        ("test_blurred_f1", 20),
        ("test_unbalanced_accuracy", 40),
        ("test_extra_mean_accuracy", math.inf),  # A mean over sets has no size of its own.
        ("test_loss", math.inf),
    ],
)
def test_one_example_moves_a_bounded_score_by_the_size_of_its_own_split(metric, examples):
    sizes = {"test_examples": 100, "test_blurred_examples": 20, "test_unbalanced_examples": 40}
    run = statistics.Result({}, 0, "", {metric: 0.5, **sizes})
    assert statistics.sample([run], metric).resolution == 1 / examples
    assert statistics.sample([run._replace(class_imbalance=2)], metric).resolution == 2 / examples


def test_a_gain_that_rests_on_divergence_or_on_giving_up_is_unclear():
    arms = simulate(np.random.default_rng(0), gain=1)
    assert judge(arms, "accuracy", False, runs(np.zeros((1, 200))))["verdict"] == "helps"
    assert "ignores the input" in judge(arms, "accuracy", False, runs(np.ones((1, 200))))["reason"]
    first, *rest = arms["ed"].runs
    for ed_runs in ([first._replace(results=None), *rest], []):
        judgement = judge(arms | {"ed": Arm(ed_runs)}, "accuracy", False)
        assert judgement["verdict"] == "unclear" and "diverged" in judgement["reason"]


@pytest.mark.parametrize(("gain", "verdict"), [(1, "helps"), (-1, "hurts")])
@pytest.mark.parametrize(("halved", "cause"), [(False, "learning rate"), (True, "the batch")])
def test_a_change_that_the_control_explains_is_unclear(gain, verdict, halved, cause):
    arms = simulate(np.random.default_rng(0), gain=gain)
    assert judge(arms, "accuracy", False, control=arms["baseline"].runs)["verdict"] == verdict
    judgement = judge(arms, "accuracy", False, control=arms["ed"].runs, halved=halved)
    assert judgement["verdict"] == "unclear" and f"{cause} alone" in judgement["reason"]


def test_a_method_helps_if_its_rate_diverges_without_it():
    arms = simulate(np.random.default_rng(0), gain=1)
    control = [run._replace(results=None) for run in arms["ed"].runs]
    assert judge(arms, "accuracy", False, control=control)["verdict"] == "helps"
    control[1:] = arms["ed"].runs[1:]  # One lost run does not excuse it from matching the rest.
    assert "rate alone" in judge(arms, "accuracy", False, control=control)["reason"]


def test_ties_go_to_the_lower_loss_and_doubt_is_told():
    def setting(right, count, loss=0.0):
        return runs(np.arange(count)[None] < right * count, "validation", loss)

    tied = [setting(0.9, 20, 0.5), setting(0.9, 20, 0.2), setting(0.85, 20, 0.1)]
    assert max(tied, key=statistics.merit) is tied[1]
    assert "20 validation examples are too few" in statistics.doubt(tied)
    assert "2 settings tie, and the validation loss decided" in statistics.doubt(tied)
    assert not statistics.doubt([setting(right, 2000) for right in (0.9, 0.85, 0.8)])


def searched(merit, *axes, trials=6, baseline=()):
    search = Search(list(axes), baseline=dict(baseline))
    for _ in range(trials):
        point = search.propose()
        assert point not in search.merits
        search.merits[point] = (merit(*point),)
    return search


WEIGHT, RATE = Axis("weight", 1, 1e-3, 1e3, 10), Axis("rate", 0.01, 1e-5, 10)


@pytest.mark.parametrize("weight", [0.02, 0.3, 1, 4, 90])
@pytest.mark.parametrize("rate", [0.001, 0.01, 0.03])
def test_the_search_probes_both_ways_and_finds_strength_and_rate_together(weight, rate):
    def merit(w, r):  # What counts is their product, as with a penalty.
        return -(math.log(w * r / (weight * rate)) ** 2) / 4 - math.log(r / rate) ** 2

    search = searched(merit, WEIGHT, RATE, trials=14)
    assert list(search.merits)[:3] == [(1, 0.01), (10, 0.01), (0.1, 0.01)]
    assert any(r != 0.01 for _, r in list(search.merits)[:6])
    assert 1 / 4 < search.best[0] / weight < 4 and 1 / 2 < search.best[1] / rate < 2


def test_one_lucky_run_among_poor_ones_is_not_chosen():
    search = Search([RATE])
    scores = {0.001: 0.76, 0.0013: 0.82, 0.0017: 0.76, 0.01: 0.80, 0.013: 0.81, 0.017: 0.79}
    search.merits = {(rate,): (score,) for rate, score in scores.items()}
    assert search.best[0] >= 0.01


def test_under_noise_the_choice_beats_that_of_the_best_run():
    rng = np.random.default_rng(0)
    shortfalls = []

    def truth(weight):
        return -(math.log10(weight / 3) ** 2)

    for _ in range(30):
        search = searched(lambda w: truth(w) + 0.5 * rng.normal(), WEIGHT, trials=10)
        luckiest = max(search.merits, key=search.merits.get)
        shortfalls.append([-truth(*search.best), -truth(*luckiest)])
    smoothed, lucky = np.mean(shortfalls, axis=0)
    assert smoothed < lucky


@pytest.mark.parametrize("sign", [1, -1])
def test_a_method_tries_the_rates_that_the_baseline_likes(sign):
    baseline = {0.01 * 3.0**step: (-1.0 if step * sign < 0 else 0.0,) for step in range(-2, 3)}
    search = searched(lambda w, r: 0.0, WEIGHT, RATE, trials=6, baseline=baseline)
    assert all(sign * math.log(rate / 0.01) > 0 for _, rate in list(search.merits)[3:])


def test_the_search_retreats_from_divergence_and_keeps_its_bounds():
    assert not searched(lambda w, r: 0 if r < 0.002 else -math.inf, WEIGHT, RATE, trials=3).failed
    rising = searched(lambda x: x, Axis("smoothing", 0.3, 1e-3, 0.9), trials=20)
    assert not searched(lambda w, r: -abs(math.log(w * r * 100)) - abs(w - 1), WEIGHT, RATE).edges
    assert rising.best == (0.9,) == max(rising.merits) and not rising.edges
    assert searched(lambda w, r: w, WEIGHT, RATE, trials=3).edges == ["weight", "rate"]


def test_budgets():
    costs = {"baseline": 1, "ed": 2}
    assert Budget(costs, 6, 5, 15, None).plan() == (3, 4)
    assert Budget(costs, 6, None, 48, None, folds=4).plan() == (4, 2)
    with pytest.raises(InputError, match=r"runs.* 6"):
        Budget(costs, 6, 5, 5, None)
    timed = Budget(costs, 6, 5, None, 3)
    assert timed.plan() == (6, 5)
    timed.spend("baseline", 10)  # A round takes 30 s, so 6 fit.
    assert timed.plan() == (3, 3) and timed.seconds_for(timed.until(6)) == 170
    assert timed.allows({"ed": 8}) and not timed.allows({"ed": 9})
    assert not Budget(costs, 6, 5, 15, None).allows({"ed": 16})
    timed.spend("ed", 170)
    assert timed.overdrawn
    with pytest.raises(InputError, match="more minutes"):
        timed.refuse()


def test_seeds_are_added_by_the_width_and_never_by_the_sign():
    def gap(**options):
        arms = simulate(np.random.default_rng(0), examples=2000, **options)
        return statistics.difference(arms["ed"].runs, arms["baseline"].runs, "test_accuracy")

    lucky, tasteful = gap(luck=0.5), gap(luck=0, taste=2)
    assert needs_seeds(lucky) and not needs_seeds(tasteful)
    for shift in (-1, -lucky.mean, 1):
        assert needs_seeds(lucky._replace(values=lucky.values + shift))


def cross_validated(rng, columns, noise, size=240, folds=4):
    """A comparison as `compare` makes it, of nearest neighbours on two sets of columns.

    The folds share their training rows, each chooses k on its own validation rows, and a seed
    leaves out some training rows. Columns 0 to 3 count alike, and the others not at all.
    """
    x = rng.normal(size=(size, 8))
    y = x[:, :4].sum(1) + noise * rng.normal(size=size) > 0
    distances = {k: scipy.spatial.distance_matrix(x[:, c], x[:, c]) for k, c in columns.items()}

    def hits(name, fold, split, k):
        rest = np.flatnonzero(np.arange(size) % folds != fold)
        rows = rest[:36] if split == "validation" else np.arange(fold, size, folds)
        train = rng.permutation(rest[36:])[:130]
        nearest = distances[name][np.ix_(rows, train)].argsort(1)[:, :k]
        return (y[train][nearest].mean(1) > 0.5) == y[rows]

    chosen = {
        (name, fold): max((1, 3, 15), key=lambda k: hits(name, fold, "validation", k).mean())
        for fold in range(folds)
        for name in columns
    }
    arms = {name: Arm([]) for name in columns}
    least, most = Budget({}, trials=1, seeds=None, runs=None, minutes=None, folds=4).seeds
    for seed in range(most):
        gap = statistics.difference(arms["ed"].runs, arms["baseline"].runs, "test_accuracy")
        if seed >= least and not needs_seeds(gap):
            break
        for (name, fold), k in chosen.items():
            (run,) = runs(hits(name, fold, "test", k)[None])
            arms[name].runs.append(run._replace(seed=seed + 1000 * fold, fold=fold))
    return judge(arms, "accuracy", False)["verdict"], len(arms["ed"].runs) // folds


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("first", "second", "noise"),
    [
        ([0, 1, 2], [0, 1, 3], 0.5),  # Each knows something that the other does not.
        ([0, 1, 2, 3, 4], [0, 1, 2, 3, 5], 1),  # They differ only in how they err.
        ([0, 1, 2, 3], [0, 1, 2, 3], 1),  # Only the seeds and the choices differ.
        ([4, 5], [6, 7], 1),  # Nothing can be learnt.
    ],
)
def test_under_cross_validation_equal_methods_get_a_verdict_in_at_most_6_of_100(
    first, second, noise
):
    rng = np.random.default_rng(0)
    columns = {"baseline": first, "ed": second}
    given, seeds = zip(*(cross_validated(rng, columns, noise) for _ in range(200)), strict=True)
    print(f"{200 - given.count('unclear')} of 200, with {np.mean(seeds):.1f} seeds")
    assert given.count("unclear") >= 188 and (max(seeds) > 2 or first != second)


def test_folds_that_differ_by_chance_are_not_blamed_on_the_data():
    # Seeds are all the noise that there is. With two to a fold, it often passes for the folds' own.
    rng = np.random.default_rng(0)
    gaps = [
        statistics.Sample(rng.normal(0, 0.03, 4), resolution=1e-4, folds=(0, 0, 1, 1))
        for _ in range(50)
    ]
    assert set(map(limited_by, gaps)) == {"seeds", "folds"}
    for gap in gaps:
        assert gap.least_margin == pytest.approx(1.96 * 2**0.5 * 1e-4, rel=1e-3)


def test_under_cross_validation_a_real_gain_is_found():
    rng = np.random.default_rng(0)
    columns = {"baseline": [0, 4, 5], "ed": [0, 1, 2, 3]}
    assert [cross_validated(rng, columns, 0.5)[0] for _ in range(10)].count("helps") >= 9


@pytest.mark.parametrize(
    ("least", "end"), [(0.0, "that."), (0.0003, "that."), (0.012, "that, at best to ±1.2.")]
)
def test_more_seeds_are_never_said_to_leave_no_doubt(least, end):
    comparison = {
        "verdict": "unclear",
        "reason": "",
        "difference": {"mean": 0.013, "interval": [-0.033, 0.059]},
        "limited_by": "seeds",
        "least_margin": least,
        "best_rival": None,
        "score": "accuracy",
        "lower_is_better": False,
        "rows": [{}, {"step_time": 2.0}],
    }
    assert comparison_report.sentence(comparison).endswith(f"More seeds could narrow {end}")
