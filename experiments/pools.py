"""Which predictor orders fitted models by their generalisation gap? Nine pools of 48 models.

    python -m experiments.pools --cifar10=DIR --fashion=DIR

--fashion holds Fashion-MNIST's four .gz files, as Debian's dataset-fashion-mnist does. The same
command resumes, and --config.KEY=VALUE changes every run. docs/results.md has the outcome.
"""

import gzip
import pathlib
from typing import Any

import numpy as np

from . import command

TARGET_LOSS = 0.1
MLP = {"model.name": "mlp", "model.depth": 2, "train.steps": 2000}
CNN = {"model.name": "cnn", "model.depth": 3, "train.steps": 1500}
VIT = {"model.name": "vit", "model.depth": 2, "model.num_heads": 2, "model.mlp_ratio": 2.0}
VIT |= {"model.positions": "learned", "optimizer.clip_norm": 1.0}
RESNET = {"model.name": "resnet", "model.stages": (1, 1), "model.stem": "imagenet"}
NOISY = {"data.label_noise": 0.2}
EQUAL = {"optimizer.schedule": "constant", "eval.every": 20, "train.steps": 3000}
# The data, its size, the two widths, the middle rate, and further keys.
Pool = tuple[str, int, tuple[int, int], float, dict[str, Any]]
# The ranking form was chosen on these,
CHOOSING: dict[str, Pool] = {
    "MNIST-1D, MLP": ("mnist1d", 600, (96, 192), 4e-3, MLP),
    "MNIST-1D, noisy, CNN": ("mnist1d", 400, (24, 48), 1e-2, CNN | NOISY),
    "Fashion, MLP": ("fashion", 600, (48, 128), 2e-3, MLP | {"train.steps": 1500}),
    "Fashion, ViT": ("fashion", 200, (32, 48), 4e-3, VIT | {"model.patch_size": 7}),
}
# and committed before these were measured.
CONFIRMING: dict[str, Pool] = {
    "MNIST-1D, CNN": ("mnist1d", 600, (24, 48), 6e-3, CNN),
    "Fashion, noisy, CNN": ("fashion", 300, (12, 24), 6e-3, CNN | NOISY | {"train.steps": 1000}),
    "CIFAR-10, ViT": ("cifar10", 200, (32, 48), 4e-3, VIT | {"model.patch_size": 8}),
    "CIFAR-10, ResNet": ("cifar10", 300, (12, 20), 1e-2, RESNET | {"train.steps": 600}),
}
EQUAL_LOSS = "CIFAR-10, ViT, equal loss"
POOLS = CHOOSING | CONFIRMING
POOLS[EQUAL_LOSS] = (*POOLS["CIFAR-10, ViT"][:3], 1.5e-3, POOLS["CIFAR-10, ViT"][4] | EQUAL)
SHARED = {"train.steps": 800, "train.batch_size": 32, "optimizer.warmup_steps": 30}
SHARED |= {"data.validation_fraction": 0, "eval.batch_size": 500, "data.test_examples": 10_000}
SHARED |= {"measure.num_paths": 300, "measure.num_nodes": 32, "measure.degree": 12}
SHARED |= {"measure.examples": 128, "measure.batch_size": 64}


def study_of(name: str, paths: dict[str, str], overrides: dict[str, Any]) -> Any:
    """Two widths, three rates, two decays, with and without dropout, with and without mixup."""
    from ed_jax import training
    from ed_jax.studies import presets

    data, examples, widths, rate, keys = POOLS[name]
    grid: dict[str, Any] = {"model.width": widths, "optimizer.weight_decay": (0.0, 0.3)}
    grid["optimizer.learning_rate"] = rate / 2.5, rate, rate * 2.5
    grid["model.dropout"] = 0.0, 0.1
    # Under mixup, few would reach the target loss.
    grid |= {"train.batch_size": (16, 64)} if name == EQUAL_LOSS else {"mixup.alpha": (0.0, 0.4)}
    source = {"data.path": paths[data]} if data in paths else {"data.name": data}
    keys = SHARED | source | {"data.train_examples": examples} | keys | overrides
    study = presets.correlation(training.default_config(), grid, {name: {}}, keys)
    study.name = "pool"
    return study


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("pools", __doc__)
    parser.add_argument("--cifar10", required=True, help="as for data.path")
    parser.add_argument(
        "--fashion", default="/usr/share/datasets/fashion-mnist", help="%(default)s"
    )
    parser.add_argument("--only", nargs="+", type=int, help="the pools with these numbers, from 0")
    parser.add_argument("--workdir", default="runs/pools", help="default: %(default)s")
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process(study=True)

    from ed_jax import studies

    folder = pathlib.Path(flags.workdir)
    paths = {"cifar10": flags.cifar10, "fashion": _as_arrays(flags.fashion, folder)}
    for number, name in enumerate(POOLS):
        if flags.only is None or number in flags.only:
            stop = [lambda step, row: row["train_loss"] <= TARGET_LOSS] * (name == EQUAL_LOSS)
            studies.run_study(
                study_of(name, paths, overrides), folder / str(number), callbacks=stop
            )


def _as_arrays(fashion: str, folder: pathlib.Path) -> str:
    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress(pathlib.Path(fashion, f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    if not (path := folder / "fashion.npz").exists():
        arrays: dict[str, Any] = {}
        for split, name in (("train", "train"), ("test", "t10k")):
            arrays[f"x_{split}"] = read(f"{name}-images-idx3", 16).reshape(-1, 28, 28)
            arrays[f"y_{split}"] = read(f"{name}-labels-idx1", 8)
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)
    return str(path)


if __name__ == "__main__":
    command.run(main)
