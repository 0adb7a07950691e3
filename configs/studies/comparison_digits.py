"""The forms of ED against their rivals on `digits_vit`: 112 runs, about an hour of one CPU core."""

from ed_jax.config import HALF_BATCH_ED, Config
from ed_jax.studies import Times, study_config
from ed_jax.studies.presets import tuned, tuned_rival


def get_config() -> Config:
    own_anchors = {"ed.anchors": "outputs"}
    half_batch = dict(HALF_BATCH_ED)
    small = (0.1, 0.3, 1.0, 3.0)
    middle = (0.3, 1.0, 3.0, 10.0)
    large = (3.0, 10.0, 30.0, 100.0)
    variants = [
        tuned("baseline", "optimizer.learning_rate", [Times(x) for x in (1, 0.25, 0.5, 2)]),
        tuned("ED", "ed.weight", large),
        tuned("ED, own anchors", "ed.weight", middle, own_anchors),
        tuned("ED, half batch", "ed.weight", large, half_batch),
        tuned("ED, own anchors, half batch", "ed.weight", middle, own_anchors | half_batch),
        tuned("ED without anchors", "ed.weight", small, {"ed.anchored": False}),
        tuned("ED with mixup", "ed.weight", small, {"mixup.alpha": 1.0}),
        tuned_rival("mixup", middle),
        # This tunes α at a fixed weight, whereas the rival `regmixup` tunes the weight.
        tuned("RegMixup", "mixup.alpha", (1.0, 3.0, 10.0, 30.0), {"mixup.kind": "regmixup"}),
        tuned_rival("cutmix", small),
        tuned_rival("jacobian", (0.003, 0.01, 0.03, 0.1)),
        tuned_rival("sam", (0.015, 0.05, 0.15, 0.5)),
        tuned_rival("asam", (0.15, 0.5, 1.5, 5.0)),
        tuned_rival("label_smoothing", (0.03, 0.1, 0.3, 0.6)),
    ]
    return study_config(
        "digits_vit",
        variants=variants,
        overrides={"eval.every": 0},
        seeds=range(5),
        metrics=("test_accuracy", "test_loss", "test_calibration_error"),
    )
