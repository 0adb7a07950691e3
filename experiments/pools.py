"""Which predictor orders fitted models by their generalisation gap? Nine pools of 48 models.

    python -m experiments.pools --cifar10=DIR --fashion=DIR

--fashion holds Fashion-MNIST's four .gz files, as Debian's dataset-fashion-mnist does. The same
command resumes, and --config.KEY=VALUE changes every run. docs/results.md has the outcome.
"""

import functools
import gzip
import pathlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import command

if TYPE_CHECKING:
    from ed_jax.analysis.correlation import Model


class Pool(NamedTuple):
    """A data set and an architecture, from which `study_of` makes 48 models."""

    data: str
    train_examples: int
    widths: tuple[int, int]
    middle_rate: float
    overrides: dict[str, Any]


MLP = {"model.name": "mlp", "model.depth": 2, "train.steps": 2000}
CNN = {"model.name": "cnn", "model.depth": 3, "train.steps": 1500}
VIT = {
    "model.name": "vit",
    "model.depth": 2,
    "model.num_heads": 2,
    "model.mlp_ratio": 2.0,
    "model.positions": "learned",
    "optimizer.clip_norm": 1.0,
}
RESNET = {"model.name": "resnet", "model.stages": (1, 1), "model.stem": "imagenet"}
NOISY = {"data.label_noise": 0.2}

# The ranking form of ED was chosen on these pools.
CHOOSING = {
    "MNIST-1D, MLP": Pool("mnist1d", 600, (96, 192), 4e-3, MLP),
    "MNIST-1D, noisy, CNN": Pool("mnist1d", 400, (24, 48), 1e-2, CNN | NOISY),
    "Fashion, MLP": Pool("fashion", 600, (48, 128), 2e-3, MLP | {"train.steps": 1500}),
    "Fashion, ViT": Pool("fashion", 200, (32, 48), 4e-3, VIT | {"model.patch_size": 7}),
}
# The ranking form was fixed before these pools were measured.
CONFIRMING = {
    "MNIST-1D, CNN": Pool("mnist1d", 600, (24, 48), 6e-3, CNN),
    "Fashion, noisy, CNN": Pool(
        "fashion", 300, (12, 24), 6e-3, CNN | NOISY | {"train.steps": 1000}
    ),
    "CIFAR-10, ViT": Pool("cifar10", 200, (32, 48), 4e-3, VIT | {"model.patch_size": 8}),
    "CIFAR-10, ResNet": Pool("cifar10", 300, (12, 20), 1e-2, RESNET | {"train.steps": 600}),
}
# In this last pool, each model stops when its training loss reaches the target.
EQUAL_LOSS = "CIFAR-10, ViT, equal loss"
TARGET_LOSS = 0.1
_UNTIL_THE_TARGET = {"optimizer.schedule": "constant", "eval.every": 20, "train.steps": 3000}
_CIFAR_VIT = CONFIRMING["CIFAR-10, ViT"]
POOLS = {
    **CHOOSING,
    **CONFIRMING,
    EQUAL_LOSS: _CIFAR_VIT._replace(
        middle_rate=1.5e-3, overrides=_CIFAR_VIT.overrides | _UNTIL_THE_TARGET
    ),
}

SHARED_OVERRIDES: dict[str, Any] = {
    "train.steps": 800,
    "train.batch_size": 32,
    "optimizer.warmup_steps": 30,
    "data.validation_fraction": 0,
    "eval.batch_size": 500,
    "data.test_examples": 10_000,
    "measure.num_paths": 400,
    "measure.num_nodes": 32,
    "measure.degree": 12,
    "measure.examples": 128,
    "measure.batch_size": 64,
    "measure.sharpness_radii": (1e-4, 1e-3),
    "measure.adaptive_radii": (2e-3, 8e-3),
}
# More of these predictors should mean a smaller gap, so their signs are turned.
_HIGHER_IS_BETTER = ("logit_margin", "mixup_accuracy")


def study_of(name: str, data_paths: dict[str, str], overrides: dict[str, Any]) -> Any:
    """Builds the study of one pool: a grid over five hyperparameters."""
    from ed_jax import training
    from ed_jax.studies import presets

    pool = POOLS[name]
    rate = pool.middle_rate
    grid: dict[str, Any] = {
        "model.width": pool.widths,
        "optimizer.weight_decay": (0.0, 0.3),
        "optimizer.learning_rate": (rate / 2.5, rate, rate * 2.5),
        "model.dropout": (0.0, 0.1),
    }
    if name == EQUAL_LOSS:  # Under mixup, few models would reach the target loss.
        grid["train.batch_size"] = (16, 64)
    else:
        grid["mixup.alpha"] = (0.0, 0.4)

    keys = dict(SHARED_OVERRIDES)
    if pool.data in data_paths:
        keys["data.path"] = data_paths[pool.data]
    else:
        keys["data.name"] = pool.data
    keys["data.train_examples"] = pool.train_examples
    keys |= pool.overrides | overrides
    study = presets.correlation(training.default_config(), grid, {name: {}}, keys)
    study.name = "pool"
    return study


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("pools", __doc__)
    parser.add_argument("--cifar10", required=True, help="CIFAR-10's location, as for data.path")
    parser.add_argument(
        "--fashion", default="/usr/share/datasets/fashion-mnist", help="default: %(default)s"
    )
    parser.add_argument("--only", nargs="+", type=int, help="the pools with these numbers, from 0")
    parser.add_argument("--workdir", default="runs/pools", help="default: %(default)s")
    flags, overrides = parser.parse_with_overrides(argv)
    command.set_up_process(study=True)

    from ed_jax import storage
    from ed_jax.analysis import correlation, tables

    folder = pathlib.Path(flags.workdir)
    data_paths = {"cifar10": flags.cifar10, "fashion": _convert_fashion(flags.fashion, folder)}
    pools: dict[str, list[Model]] = {}
    csv_rows = []
    for number, name in enumerate(POOLS):
        if flags.only is not None and number not in flags.only:
            continue
        study = study_of(name, data_paths, overrides)
        for settings, results in _train_pool(name, study, folder / str(number)):
            model = correlation.Model(name, tuple(settings.values()), results)
            pools.setdefault(name, []).append(model)
            csv_rows.append({"pool": name, **settings, **_figures(results)})

    text = tables.markdown(_summary(pools))
    files = {"pools.md": text, "pools_runs.csv": tables.to_csv(csv_rows)}
    storage.write_own(storage.as_path(folder), files)
    print(text)


def _train_pool(
    name: str, study: Any, folder: pathlib.Path
) -> list[tuple[Mapping[str, Any], dict[str, Any]]]:
    """Runs a pool's study, and returns the settings and results of each run that finished."""
    from ed_jax import storage, studies

    callbacks = [_has_reached_the_target] if name == EQUAL_LOSS else []
    runs = studies.run_study(study, folder, callbacks=callbacks)["runs"]
    finished = []
    for variant, run in zip(study.variants, runs, strict=True):
        if not run["diverged"]:
            results = storage.read_json(storage.as_path(folder / run["folder"] / "results.json"))
            finished.append((variant.overrides, results))
    return finished


def _has_reached_the_target(step: int, metrics: Mapping[str, Any]) -> bool:
    return metrics["train_loss"] <= TARGET_LOSS


def _figures(results: dict[str, Any]) -> dict[str, float]:
    """Picks a run's scores and predictors, without their standard errors."""
    return {
        key: value
        for key, value in results.items()
        if isinstance(value, float) and "stderr" not in key
    }


def _summary(pools: dict[str, list["Model"]]) -> list[list[str]]:
    """Tabulates each predictor's Kendall's τ with the gap, among each pool's fitted models."""
    from ed_jax.analysis.correlation import PREDICTORS

    fitted = {name: _fitted_models(name, models) for name, models in pools.items()}
    last_columns = ["Choosing", "Confirming", "Confirming, granulated", "Forward passes"]
    counts = [str(len(models)) for models in fitted.values()]
    table = [["Predictor", *pools, *last_columns], ["Fitted", *counts, "", "", "", ""]]
    for predictor, title in PREDICTORS.items():
        taus = {}
        granulated_taus = {}
        for name, models in fitted.items():
            # Sharpness gets its best radius in each pool, which favours it.
            key = max(_result_keys(predictor), key=functools.partial(_tau, models))
            taus[name] = _tau(models, key)
            granulated_taus[name] = _tau(models, key, granulated=True)
        row = [
            title,
            *(f"{tau:.2f}" for tau in taus.values()),
            _format_mean(taus, CHOOSING),
            _format_mean(taus, CONFIRMING),
            _format_mean(granulated_taus, CONFIRMING),
            f"{_forward_passes(predictor):,}",
        ]
        table.append(row)
    return table


def _fitted_models(pool_name: str, models: list["Model"]) -> list["Model"]:
    if pool_name == EQUAL_LOSS:
        return [model for model in models if model.results["train_loss"] <= TARGET_LOSS]
    return [model for model in models if model.fits]


def _result_keys(predictor: str) -> list[str]:
    """Lists a predictor's keys in `results.json`. A name ending in `_` has one for each radius."""
    if not predictor.endswith("_"):
        return [predictor]
    radii_key = "measure.adaptive_radii" if "adaptive" in predictor else "measure.sharpness_radii"
    return [f"{predictor}{radius:g}" for radius in SHARED_OVERRIDES[radii_key]]


def _tau(models: list["Model"], key: str, granulated: bool = False) -> float:
    from ed_jax import measures

    sign = -1 if key in _HIGHER_IS_BETTER else 1
    values = [sign * model.results[key] for model in models]
    gaps = [model.gap for model in models]
    if granulated:
        return measures.granulated_kendall(values, gaps, [model.settings for model in models]).value
    return measures.kendall(values, gaps).value


def _format_mean(taus: dict[str, float], group: dict[str, Pool]) -> str:
    """Formats the mean τ over those of a group's pools that were run."""
    in_group = [taus[name] for name in group if name in taus]
    return f"{np.mean(in_group):.2f}" if in_group else ""


def _forward_passes(predictor: str) -> int:
    """Counts a predictor's cost. A backward pass counts as two, or as one if only to the input."""
    examples = SHARED_OVERRIDES["measure.examples"]
    if "ed_" in predictor:
        return SHARED_OVERRIDES["measure.num_paths"] * SHARED_OVERRIDES["measure.num_nodes"]
    if "sharpness" in predictor:
        return examples * 62  # Twenty steps of ascent, and the loss before and after them.
    if "jacobian" in predictor:
        return examples * 11  # One forward pass, and a backward one for each of ten classes.
    if "l2" in predictor:
        return 0
    return examples


def _convert_fashion(fashion: str, folder: pathlib.Path) -> str:
    """Writes Fashion-MNIST's four files as one `.npz` file in `folder`, and returns its path."""
    from ed_jax import storage

    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress(pathlib.Path(fashion, f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    arrays: dict[str, Any] = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        arrays[f"x_{split}"] = read(f"{prefix}-images-idx3", 16).reshape(-1, 28, 28)
        arrays[f"y_{split}"] = read(f"{prefix}-labels-idx1", 8)
    # It is written anew, as those files may have changed.
    path = storage.as_path(folder / "fashion.npz")
    with storage.replacing_own(path) as file:
        np.savez(file, **arrays)
    return str(path)


if __name__ == "__main__":
    command.run(main)
