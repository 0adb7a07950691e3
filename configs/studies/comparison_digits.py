"""The forms of ED against their rivals on `digits_vit`: 112 runs, about an hour of one CPU core."""

from ed_jax.config import HALF_BATCH_ED, Config
from ed_jax.studies import Times, study_config
from ed_jax.studies.presets import tuned


def get_config() -> Config:
    own, half = {"ed.anchors": "outputs"}, dict(HALF_BATCH_ED)
    small, middle, large = (0.1, 0.3, 1.0, 3.0), (0.3, 1.0, 3.0, 10.0), (3.0, 10.0, 30.0, 100.0)
    variants = [
        tuned("baseline", "optimizer.learning_rate", [Times(x) for x in (1, 0.25, 0.5, 2)]),
        tuned("ED", "ed.weight", large),
        tuned("ED, own anchors", "ed.weight", middle, own),
        tuned("ED, half batch", "ed.weight", large, half),
        tuned("ED, own anchors, half batch", "ed.weight", middle, own | half),
        tuned("ED without anchors", "ed.weight", small, {"ed.anchored": False}),
        tuned("ED with mixup", "ed.weight", small, {"mixup.alpha": 1.0}),
        tuned("mixup", "mixup.alpha", middle),
        tuned("RegMixup", "mixup.alpha", (1.0, 3.0, 10.0, 30.0), {"mixup.kind": "regmixup"}),
        tuned("CutMix", "mixup.alpha", small, {"mixup.kind": "cutmix"}),
        tuned("Jacobian", "jacobian.weight", (0.003, 0.01, 0.03, 0.1)),
        tuned("SAM", "sam.rho", (0.015, 0.05, 0.15, 0.5), {"sam.adaptive": False}),
        tuned("ASAM", "sam.rho", (0.15, 0.5, 1.5, 5.0), {"sam.adaptive": True}),
        tuned("label smoothing", "train.label_smoothing", (0.03, 0.1, 0.3, 0.6)),
    ]
    return study_config(
        "digits_vit",
        variants=variants,
        overrides={"eval.every": 0},
        seeds=range(5),
        metrics=("test_accuracy", "test_loss", "test_calibration_error"),
    )
