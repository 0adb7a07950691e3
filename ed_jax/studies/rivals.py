"""The catalogue of methods that ED is compared with, in `compare` and in the shipped studies.

It says what each rival is. `methods.py` adds where `compare` searches for a rival's strength, and
`presets.py` lists the strengths that a study chooses among.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Rival(NamedTuple):
    """A regulariser whose strength is one config key.

    Attributes:
      title: its name in tables and plots.
      key: the config key that holds its strength.
      fixed: the other config keys that it sets, whatever its strength.
    """

    title: str
    key: str
    fixed: Mapping[str, Any] = {}


RIVALS = {
    "weight_decay": Rival("weight decay", "optimizer.weight_decay"),
    "mixup": Rival("mixup", "mixup.alpha", {"mixup.kind": "mixup", "mixup.weight": 1.0}),
    "label_smoothing": Rival("label smoothing", "train.label_smoothing"),
    "regmixup": Rival(
        "RegMixup",
        "mixup.weight",
        {"mixup.kind": "regmixup", "mixup.alpha": 1.0, "mixup.ramp_fraction": 0.3},
    ),
    "input_noise": Rival("input noise", "train.input_noise"),
    "cutmix": Rival("CutMix", "mixup.alpha", {"mixup.kind": "cutmix", "mixup.weight": 1.0}),
    "sam": Rival("SAM", "sam.rho", {"sam.adaptive": False}),
    "asam": Rival("ASAM", "sam.rho", {"sam.adaptive": True}),
    "jacobian": Rival("Jacobian", "jacobian.weight"),
    "early_stopping": Rival("early stopping", "train.steps"),
}
