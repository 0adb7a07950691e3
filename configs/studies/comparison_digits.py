"""The forms of ED against their rivals on `digits_vit`: 140 runs, sized for a CPU."""

from ed_jax.config import HALF_BATCH_ED, Config
from ed_jax.studies import Times, study_config
from ed_jax.studies.presets import tuned


def get_config() -> Config:
    own, half = {"ed.anchors": "outputs"}, dict(HALF_BATCH_ED)
    small, large = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0), (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
    tiny, radii = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3), (0.015, 0.05, 0.15, 0.5, 1.5, 5.0)
    rates = [Times(x) for x in (1, 0.125, 0.25, 0.5, 2, 4)]
    variants = [
        tuned("baseline", "optimizer.learning_rate", rates),
        tuned("ED", "ed.weight", large),
        tuned("ED, own anchors", "ed.weight", small, own),
        tuned("ED, half batch", "ed.weight", large, half),
        tuned("ED, own anchors, half batch", "ed.weight", small, own | half),
        tuned("ED without anchors", "ed.weight", small, {"ed.anchored": False}),
        tuned("ED with mixup", "ed.weight", small, {"mixup.alpha": 1.0}),
        tuned("mixup", "mixup.alpha", small),
        tuned("RegMixup", "mixup.alpha", large, {"mixup.kind": "regmixup"}),
        tuned("CutMix", "mixup.alpha", (0.01, 0.03, *small[:4]), {"mixup.kind": "cutmix"}),
        tuned("Jacobian", "jacobian.weight", tiny),
        tuned("SAM", "sam.rho", radii, {"sam.adaptive": False}),
        tuned("ASAM", "sam.rho", radii, {"sam.adaptive": True}),
        tuned("label smoothing", "train.label_smoothing", (0.03, 0.1, 0.3, 0.6, 0.75, 0.9)),
    ]
    return study_config(
        "digits_vit",
        variants=variants,
        overrides={"eval.every": 0},
        seeds=range(5),
        metrics=("test_accuracy", "test_loss", "test_calibration_error"),
    )
