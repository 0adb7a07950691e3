"""The sizes at which steps are timed. Free of imports, so that `--help` can list them quickly."""

# Each config's batch on a CPU, and on each accelerator.
BATCHES = {
    "digits_vit": (64, 64),
    "cifar10_vit_small": (128, 128),
    "cifar10_vit_tiny": (32, 128),
    "imagenet_vits": (8, 64),
}
# An image's shape and the number of classes, for data sets whose configs leave them to the data.
BUILT_IN_DATA = {"digits": ((8, 8, 1), 10)}
