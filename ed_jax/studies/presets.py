"""The variants of the paper's studies, for any base run. The values to choose among are ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from ed_jax.config import HALF_BATCH_ED, Config
from ed_jax.studies.design import Times, Variant, combinations, describe, study_config
from ed_jax.studies.rivals import RIVALS

# Every variant starts from here, whatever the base run has switched on.
# It switches off the methods that studies compare. The rest of a recipe, such as its weight decay
# and label smoothing, stays.
NO_REGULARIZER = {"ed.weight": 0.0, "sam.rho": 0.0, "mixup.alpha": 0.0, "jacobian.weight": 0.0}
BASELINE = Variant("baseline", NO_REGULARIZER)


def tuned(
    name: str, key: str, values: Sequence[Any], fixed: Mapping[str, Any] | None = None
) -> Variant:
    """Makes the variant of one method alone, with the strength `key` chosen among `values`."""
    return Variant(name, {**NO_REGULARIZER, **(fixed or {})}, {key: values})


def tuned_rival(name: str, strengths: Sequence[float]) -> Variant:
    """Makes the variant of one of the `RIVALS`, with its strength chosen among `strengths`."""
    rival = RIVALS[name]
    return tuned(rival.title, rival.key, strengths, rival.fixed)


TUNED_RATE = tuned("baseline", "optimizer.learning_rate", (Times(1), Times(0.5), Times(2)))
TUNED_DECAY = tuned("baseline", "optimizer.weight_decay", (Times(1), Times(2), Times(4)))


def comparison(
    *names: str, ed_weights: Sequence[float] = (1.0, 3.0, 10.0), baseline: Variant = TUNED_RATE
) -> list[Variant]:
    """Lists the variants of ED and its rivals, or the named ones, with three trials each.

    The baseline has no strength, and spends its trials on the learning rate unless another
    `baseline` is given.
    """
    variants = [
        baseline,
        tuned_rival("sam", (0.05, 0.15, 0.5)),
        tuned_rival("asam", (0.5, 1.5, 5.0)),
        tuned_rival("jacobian", (0.01, 0.1, 1.0)),
        tuned_rival("mixup", (0.3, 1.0, 3.0)),
        tuned_rival("label_smoothing", (0.1, 0.3, 0.6)),
        tuned("ED without anchors", "ed.weight", (0.3, 1.0, 3.0), {"ed.anchored": False}),
        tuned("ED", "ed.weight", ed_weights),
        tuned("ED with mixup", "ed.weight", (0.3, 1.0, 3.0), {"mixup.alpha": 1.0}),
    ]
    return [variant for variant in variants if not names or variant.name in names]


def confirmation(base: str, overrides: dict[str, Any], baseline: Variant) -> Config:
    """Tests whether λ = 3 carries over to `base`, against a tuned baseline and tuned mixup."""
    ed = NO_REGULARIZER | {"ed.weight": 3.0}
    variants = comparison("baseline", "mixup", baseline=baseline)
    return study_config(
        base,
        variants=[*variants, Variant("ED", ed), Variant("ED, half batch", {**ed, **HALF_BATCH_ED})],
        overrides={"eval.every": 0, "checkpoint.every": 0, "measure.num_paths": 0} | overrides,
        metrics=("test_accuracy", "test_loss", "test_calibration_error"),
    )


def ablations() -> list[Variant]:
    """Changes one thing of the penalty at a time. Each change rescales ED, so each tunes its λ."""

    def ed(name: str, weights: Sequence[float] = (1.0, 3.0, 10.0), **keys: Any) -> Variant:
        return tuned(
            name, "ed.weight", weights, {f"ed.{key}": value for key, value in keys.items()}
        )

    variants = [
        BASELINE,
        ed("ED (r=4, K=3, PCA to 3)"),
        ed("no anchors", (0.3, 1.0, 3.0), anchored=False),
        ed("noise at the ends, no anchors", (0.3, 1.0, 3.0), anchored=False, ends="noise"),
        ed("Legendre", basis="legendre"),
        ed("PCA to 2", pca_dim=2),
        ed("no PCA", (3.0, 10.0, 30.0), pca_dim=0),
        ed("r=3, K=2", num_nodes=3, degree=2),
        ed("r=8, K=3", num_nodes=8),
        ed("Chebyshev nodes, r=4, K=3", nodes="chebyshev"),
        ed("uniform nodes, r=4, K=3", nodes="uniform"),
    ]
    samplers = {"random cosine": "random_cosine", "Chebyshev": "chebyshev", "uniform": "uniform"}
    for degree in (7, 15):
        for sampler_title, nodes in samplers.items():
            name = f"{sampler_title} nodes, r={degree + 1}, K={degree}"
            variants.append(
                ed(name, (0.1, 1.0, 10.0), nodes=nodes, num_nodes=degree + 1, degree=degree)
            )
    return variants


def weights() -> list[Variant]:
    """Lists the baseline, and ED with each λ from 0.1 to 30."""
    with_ed = [
        Variant(f"λ={weight:g}", NO_REGULARIZER | {"ed.weight": weight})
        for weight in (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
    ]
    return [BASELINE, *with_ed]


def shortcut(base: str, overrides: dict[str, Any]) -> Config:
    """Trains the baseline and ED with a digit above each image, and tests with either shuffled."""
    return study_config(
        base,
        variants=comparison("baseline", "ED"),
        overrides={"data.shortcut": True, "data.image_size": 0, "eval.every": 0} | overrides,
        metrics=("test_accuracy", "test_random_digit_accuracy", "test_random_image_accuracy"),
    )


def text(overrides: dict[str, Any]) -> Config:
    """Compares the baseline, mixup and ED on `glue_bert`, tuned by the task's validation score."""
    return study_config(
        "glue_bert",
        variants=comparison("baseline", "mixup", "ED", ed_weights=(0.3, 1.0, 3.0)),
        overrides={"eval.every": 0, "checkpoint.every": 0} | overrides,
        metrics=("test_accuracy", "test_f1", "test_matthews"),
    )


def procgen(base: str) -> Config:
    """Compares PPO with and without ED on the paper's four games, with three trials each."""
    variants = []
    for game in ("Dodgeball", "FruitBot", "Jumper", "StarPilot"):
        plain = f"{game}, PPO"
        fixed = {"env.name": game.lower(), "ed.weight": 0.0}
        variants += [
            Variant(plain, fixed, TUNED_RATE.choose, baseline=plain),
            Variant(f"{plain} with ED", fixed, {"ed.weight": (0.01, 0.03, 0.1)}, baseline=plain),
        ]
    return study_config(base, variants=variants, metrics=("test_return",))


def optimizer_grid(
    rates: Sequence[float], decays: Sequence[float], batch_sizes: Sequence[int]
) -> dict[str, Sequence[Any]]:
    """Makes a grid of the optimiser's settings for `correlation`."""
    return {
        "train.batch_size": batch_sizes,
        "optimizer.learning_rate": rates,
        "optimizer.weight_decay": decays,
    }


def correlation(
    base: str | Config,
    grid: Mapping[str, Sequence[Any]],
    pools: Mapping[str, dict[str, Any]],
    overrides: dict[str, Any] | None = None,
) -> Config:
    """Trains a model for each point of the grid in each pool, and measures every predictor.

    A pool's overrides apply to all its models. Regularisers that it does not set are off.
    """
    variants = [
        Variant(f"{pool}: {describe(point)}", NO_REGULARIZER | fixed | point, pool=pool)
        for pool, fixed in pools.items()
        for point in combinations(grid)
    ]
    shared = {"eval.every": 0, "checkpoint.keep": 1, "measure.predictors": "final"}
    return study_config(base, variants=variants, overrides=shared | (overrides or {}), seeds=(0,))
