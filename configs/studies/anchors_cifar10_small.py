"""The forms of ED against mixup on `cifar10_vit_small`: 25 runs, sized for a CPU."""

from ed_jax.config import HALF_BATCH_ED, Config
from ed_jax.studies import Times, study_config
from ed_jax.studies.presets import tuned, tuned_rival


def get_config() -> Config:
    own_anchors = {"ed.anchors": "outputs"}
    half_batch = dict(HALF_BATCH_ED)
    variants = [
        tuned("baseline", "optimizer.weight_decay", (Times(2), Times(4), Times(8))),
        tuned(
            "ED, own anchors, half batch", "ed.weight", (0.5, 1.5, 4.5), own_anchors | half_batch
        ),
        tuned_rival("mixup", (0.3, 1.0, 3.0)),
        tuned("ED", "ed.weight", (1.0, 3.0, 10.0)),
        tuned("ED, half batch", "ed.weight", (1.0, 3.0, 10.0), half_batch),
    ]
    return study_config(
        "cifar10_vit_small",
        variants=variants,
        overrides={"eval.every": 0},
        metrics=("test_accuracy", "test_loss", "test_calibration_error"),
    )
