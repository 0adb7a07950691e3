"""Times a whole training step with ED beside the same step in eager PyTorch, if it is installed."""

import importlib.util
import sys
from collections.abc import Iterator

from ed_jax import training

from . import steps, timing


def compare(length: timing.RaceLength) -> Iterator[timing.TimingRow]:
    """Yields rows for ViT-Tiny and for ResNet-18, both on images of 32 pixels."""
    if not importlib.util.find_spec("torch"):
        print("It is left out; pip install torch adds it.", file=sys.stderr)
        return
    from . import pytorch_step

    vit = training.override(steps.sized("cifar10_vit_tiny"), steps.METHODS["ED"])
    for_cifar = {"model.stem": "cifar", "data.image_size": 32}
    resnet = training.override(vit, steps.RESNET_18 | for_cifar)
    cases = ("ViT-Tiny", vit, pytorch_step.ViTTiny), ("ResNet-18", resnet, pytorch_step.resnet18)
    for name, config, build_model in cases:
        batch_size = config.train.batch_size
        contenders = {
            "ed_jax": steps.bare_step(config),
            "PyTorch": timing.Contender(pytorch_step.ed_step(build_model(), batch_size)),
        }
        times = timing.race(contenders, length)
        yield from timing.rows(f"{name} with ED, batch {batch_size}", contenders, times)
