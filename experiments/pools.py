"""Which predictor orders fitted models by their generalisation gap? Nine pools of 48 models.

    python -m experiments.pools --cifar10=DIR --fashion=DIR

--fashion holds Fashion-MNIST's four .gz files, as Debian's dataset-fashion-mnist does. The same
command resumes, and --config.KEY=VALUE changes every run. docs/results.md has the outcome.
"""

import functools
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
SHARED: dict[str, Any] = {"train.steps": 800, "train.batch_size": 32, "optimizer.warmup_steps": 30}
SHARED |= {"data.validation_fraction": 0, "eval.batch_size": 500, "data.test_examples": 10_000}
SHARED |= {"measure.num_paths": 400, "measure.num_nodes": 32, "measure.degree": 12}
SHARED |= {"measure.examples": 128, "measure.batch_size": 64}
SHARED |= {"measure.sharpness_radii": (1e-4, 1e-3), "measure.adaptive_radii": (2e-3, 8e-3)}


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

    from ed_jax import storage, studies
    from ed_jax.analysis import correlation, tables

    folder = pathlib.Path(flags.workdir)
    paths = {"cifar10": flags.cifar10, "fashion": _as_arrays(flags.fashion, folder)}
    pools, rows = dict[str, list[correlation.Model]](), []
    for number, name in enumerate(POOLS):
        if flags.only is not None and number not in flags.only:
            continue
        stop = [lambda step, row: row["train_loss"] <= TARGET_LOSS] * (name == EQUAL_LOSS)
        study, own = study_of(name, paths, overrides), folder / str(number)
        runs = studies.run_study(study, own, callbacks=stop)["runs"]
        for variant, run in zip(study.variants, runs, strict=True):
            if not run["diverged"]:
                results = storage.read_json(storage.as_path(own / run["folder"] / "results.json"))
                model = correlation.Model(name, tuple(variant.overrides.values()), results)
                pools.setdefault(name, []).append(model)
                figures = {
                    k: x for k, x in results.items() if isinstance(x, float) and "stderr" not in k
                }
                rows.append({"pool": name, **variant.overrides, **figures})
    text = tables.markdown(_summary(pools))
    storage.write_own(
        storage.as_path(folder), {"pools.md": text, "pools_runs.csv": tables.to_csv(rows)}
    )
    print(text)


def _summary(pools: dict[str, Any]) -> list[list[str]]:
    """Kendall's τ with the gap among each pool's fitted models, and its means."""
    from ed_jax import measures
    from ed_jax.analysis.correlation import PREDICTORS

    fitted = {
        name: [m for m in models if m.fits] if name != EQUAL_LOSS
        else [m for m in models if m.results["train_loss"] <= TARGET_LOSS]
        for name, models in pools.items()
    }  # fmt: skip
    means = ["Choosing", "Confirming", "Confirming, granulated", "Forward passes"]
    table = [
        ["Predictor", *pools, *means],
        ["Fitted", *map(str, map(len, fitted.values())), *[""] * 4],
    ]

    def tau(models: Any, key: str, granulated: bool = False) -> float:
        sign = (
            -1 if key in ("logit_margin", "mixup_accuracy") else 1
        )  # More of these should be better.
        columns = [sign * m.results[key] for m in models], [m.gap for m in models]
        if granulated:
            return measures.granulated_kendall(*columns, [m.settings for m in models]).value
        return measures.kendall(*columns).value

    for name, title in PREDICTORS.items():
        radii = SHARED[
            "measure.adaptive_radii" if "adaptive" in name else "measure.sharpness_radii"
        ]
        keys = [f"{name}{radius:g}" for radius in np.ravel(radii)] if name.endswith("_") else [name]
        # Sharpness gets its best radius in each pool, which favours it.
        best = {pool: max(keys, key=functools.partial(tau, own)) for pool, own in fitted.items()}
        taus = {pool: tau(own, best[pool]) for pool, own in fitted.items()}
        within = {pool: tau(own, best[pool], granulated=True) for pool, own in fitted.items()}
        groups = (taus, CHOOSING), (taus, CONFIRMING), (within, CONFIRMING)
        each = ([found[pool] for pool in kind if pool in found] for found, kind in groups)
        cells = [f"{x:.2f}" for x in taus.values()] + [
            f"{np.mean(x):.2f}" if x else "" for x in each
        ]
        table.append([title, *cells, f"{_passes(name):,}"])
    return table


def _passes(name: str) -> int:
    """A predictor's cost, where a backward pass counts as two, or in the input as one."""
    examples, paths, nodes = (
        SHARED[f"measure.{k}"] for k in ("examples", "num_paths", "num_nodes")
    )
    costs = {"ed_": paths * nodes, "sharpness": examples * 62, "jacobian": examples * 11, "l2": 0}
    return next((cost for word, cost in costs.items() if word in name), examples)


def _as_arrays(fashion: str, folder: pathlib.Path) -> str:
    from ed_jax import storage

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress(pathlib.Path(fashion, f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    arrays: dict[str, Any] = {}
    for split, name in (("train", "train"), ("test", "t10k")):
        arrays[f"x_{split}"] = read(f"{name}-images-idx3", 16).reshape(-1, 28, 28)
        arrays[f"y_{split}"] = read(f"{name}-labels-idx1", 8)
    # It is written anew, as those files may have changed.
    with storage.replacing_own(path := storage.as_path(folder / "fashion.npz")) as file:
        np.savez(file, **arrays)
    return str(path)


if __name__ == "__main__":
    command.run(main)
