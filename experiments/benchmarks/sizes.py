"""The sizes at which steps are timed. It imports no library, so that `--help` answers at once."""

from typing import NamedTuple


class BatchSize(NamedTuple):
    """The number of examples on each device."""

    cpu: int
    accelerator: int


BATCH_SIZES = {
    "digits_vit": BatchSize(cpu=64, accelerator=64),
    "cifar10_vit_small": BatchSize(cpu=128, accelerator=128),
    "cifar10_vit_tiny": BatchSize(cpu=32, accelerator=128),
    "imagenet_vits": BatchSize(cpu=8, accelerator=64),
}
# An image's shape and the number of classes, for data sets whose configs leave them to the data.
BUILT_IN_DATA = {"digits": ((8, 8, 1), 10)}
