"""Does ED help under distribution shift? Fine-tunes on two domains of PACS, and tests on the rest.

    python -m experiments.shift --pacs=DIR [--only dinov2_real resnet_real resnet_drawn]

DIR holds DOMAIN/CLASS/*.jpg. The same command resumes. docs/results.md has the outcome.

Every model starts from one linear probe. Plain fine-tuning tries three learning rates. Mixup and ED
take its choice, and try three strengths. All choices are made with seed 0, by the log loss after
temperature scaling on the training domains' validation set, as the accuracy there is near its
ceiling. Each choice is then tested with several seeds, as it is and blended half and half with the
probe (WiSE-FT).
"""

import dataclasses
import hashlib
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ed_jax.core.errors import InputError, check_choice, check_integer

from . import command

REAL = ("photo", "art_painting")
DRAWN = ("cartoon", "sketch")
IMAGE_SIZE = 112
HELD_OUT = 500  # The training domains give so many images for validation, and so many for testing.
PER_UNSEEN_DOMAIN = 750  # Each other domain gives so many test images.
RATE = "optimizer.learning_rate"
STRENGTHS = {"mixup": ("mixup.alpha", (0.1, 0.3, 1.0)), "ED": ("ed.weight", (0.1, 1.0, 10.0))}
PROBE = "linear probe"
PLAIN = "fine-tuning"
BLENDED = ", blended"
_JACKKNIFE_GROUPS = 50

Keys = dict[str, Any]  # Overrides of the config `finetune`.
Line = dict[str, Any]  # A line of a CSV file.


class Scenario(NamedTuple):
    """A model, the domains that it trains on and that it never sees, and its search."""

    keys: Keys
    seen: tuple[str, ...]
    unseen: tuple[str, ...]
    rates: tuple[float, ...]
    seeds: int


class Examples(NamedTuple):
    """Images as uint8, and the numbers of their classes."""

    images: np.ndarray
    labels: np.ndarray

    def take(self, rows: Any) -> "Examples":
        """Selects some examples."""
        return Examples(self.images[rows], self.labels[rows])


_SHARED = {
    "data.test_fraction": 0.0,
    "ed.weight": 0.0,
    "measure.num_paths": 0,
    "eval.train_examples": 64,
    "log.tensorboard": False,
}
_DINOV2 = {"train.steps": 120, "train.batch_size": 16, "optimizer.warmup_steps": 12}
_RESNET = {
    "model.pretrained": "timm/resnet18.a1_in1k",
    "model.freeze": "*norm",  # With the batch's statistics, the probe's head would no longer fit.
    "data.image_size": 64,
    "train.steps": 120,
    "train.batch_size": 32,
    "optimizer.warmup_steps": 12,
    "optimizer.layer_decay": 1.0,
}
SCENARIOS = {
    "dinov2_real": Scenario(_DINOV2, REAL, DRAWN, rates=(1e-5, 3e-5, 1e-4), seeds=3),
    "resnet_real": Scenario(_RESNET, REAL, DRAWN, rates=(1e-4, 3e-4, 1e-3), seeds=5),
    "resnet_drawn": Scenario(_RESNET, DRAWN, REAL, rates=(1e-4, 3e-4, 1e-3), seeds=5),
}


def read_domains(pacs: pathlib.Path, domains: Sequence[str]) -> Examples:
    """Reads all images of some domains, in a fixed random order."""
    from ed_jax.data.sources import fixed_order

    files = [file for domain in domains for file in sorted(pacs.glob(f"{domain}/*/*.*"))]
    classes = sorted({file.parent.name for file in files})
    size = (IMAGE_SIZE, IMAGE_SIZE)
    images = np.array([Image.open(file).convert("RGB").resize(size) for file in files])
    labels = np.array([classes.index(file.parent.name) for file in files])
    return Examples(images, labels).take(fixed_order(len(files)))


class Experiment:
    """The data and the runs of one scenario. A finished run is read back from its folder."""

    def __init__(self, scenario: Scenario, pacs: pathlib.Path, folder: pathlib.Path) -> None:
        self.scenario = scenario
        self.folder = folder
        seen = read_domains(pacs, scenario.seen)
        self.data = {
            "train": tuple(seen.take(slice(2 * HELD_OUT, None))),
            "validation": tuple(seen.take(slice(HELD_OUT, 2 * HELD_OUT))),
        }
        self.tests = {"seen": seen.take(slice(HELD_OUT))} | {
            domain: read_domains(pacs, [domain]).take(slice(PER_UNSEEN_DOMAIN))
            for domain in scenario.unseen
        }
        # Stored scores carry this in their name, so that other test images are scored anew.
        arrays = (array.tobytes() for examples in self.tests.values() for array in examples)
        self.tests_hash = hashlib.sha256(b"".join(arrays)).hexdigest()[:10]
        self.probe = folder / "probe"
        # The one step has a learning rate of 0, as it is the first of the warm-up.
        keys = {"model.freeze": "backbone", "train.steps": 1, "optimizer.warmup_steps": 1}
        self._train(self.probe, keys)

    def fine_tune(self, choice: Keys, seed: int) -> tuple[pathlib.Path, dict[str, Any]]:
        """Trains all layers from the probe, and returns the run's folder and validation scores."""
        folder = self.folder / f"{describe(choice)} seed={seed}".replace(" ", ",")
        start = {"model.linear_probe": False, "init_from": str(self.probe), "seed": seed}
        return folder, self._train(folder, start | choice)

    def best(self, choices: Sequence[Keys]) -> Keys:
        """Picks the choice with the lowest scaled log loss on the validation set."""
        losses = [self.fine_tune(choice, 0)[1]["validation_scaled_loss"] for choice in choices]
        return choices[losses.index(min(losses))]

    def correct(self, folder: pathlib.Path, share: float = 1.0) -> dict[str, np.ndarray]:
        """Says which images of each test set a run gets right.

        The model has a `share` of the run's weights, and the rest from the probe.
        """
        import optax

        from ed_jax import storage, training

        path = folder / f"correct_{share}_{self.tests_hash}.json"
        if not path.exists():
            run = training.load_run(folder)
            start = training.load_run(self.probe).variables
            blend = optax.incremental_update(run.variables, start, share)
            run = dataclasses.replace(run, variables=blend)
            correct = {
                name: (run.predict(list(images)).argmax(axis=1) == labels).tolist()
                for name, (images, labels) in self.tests.items()
            }
            storage.write_json(storage.as_path(path), correct)
        stored = storage.read_json(storage.as_path(path))
        by_set = {name: np.array(values) for name, values in stored.items()}
        return by_set | {"unseen": np.concatenate([by_set[name] for name in self.scenario.unseen])}

    def _train(self, folder: pathlib.Path, keys: Keys) -> dict[str, Any]:
        from ed_jax import training

        config = training.override(
            training.load_config("finetune"), _SHARED | self.scenario.keys | keys
        )
        results = training.train_and_evaluate(config, folder, data=self.data, progress=False)
        accuracy, loss = results["validation_accuracy"], results["validation_scaled_loss"]
        print(f"{folder}: validation accuracy {accuracy:.1%}, scaled loss {loss:.3f}", flush=True)
        return results


def describe(choice: Keys) -> str:
    """Writes settings as `key=value key=value`."""
    return " ".join(f"{key}={value:g}" for key, value in choice.items())


def accuracy(runs: Sequence[Mapping[str, np.ndarray]], test: str) -> Any:
    """Collects the runs' accuracies on a test set, each with its jackknife, as a `Sample`."""
    from ed_jax.studies.statistics import Sample

    correct = np.array([run[test] for run in runs])
    count = correct.shape[1]
    groups = np.arange(count) % _JACKKNIFE_GROUPS
    left_out = [correct[:, groups != group].mean(axis=1) for group in np.unique(groups)]
    return Sample(correct.mean(axis=1), list(np.transpose(left_out)), resolution=1 / count)


def run_scenario(experiment: Experiment) -> list[Line]:
    """Tunes and tests every method, and returns a line for each, without and with blending."""
    scenario = experiment.scenario
    choices = {PLAIN: experiment.best([{RATE: rate} for rate in scenario.rates])}
    for method, (key, strengths) in STRENGTHS.items():
        choices[method] = experiment.best([choices[PLAIN] | {key: value} for value in strengths])

    # The probe has no seed, so it is repeated to be paired with each.
    runs = {PROBE: [experiment.correct(experiment.probe)] * scenario.seeds}
    for seed in range(scenario.seeds):
        for method, choice in choices.items():
            folder, _ = experiment.fine_tune(choice, seed)
            runs.setdefault(method, []).append(experiment.correct(folder))
            runs.setdefault(method + BLENDED, []).append(experiment.correct(folder, share=0.5))

    lines = []
    for method in [PROBE, *choices, *(method + BLENDED for method in choices)]:
        reference = PLAIN + BLENDED if method.endswith(BLENDED) else PLAIN
        choice = choices.get(method.removesuffix(BLENDED), {})
        line = {"method": method, "choice": describe(choice)}
        lines.append(line | _scores(runs[method], runs[reference], scenario.unseen))
    return lines


def _scores(
    runs: Sequence[Mapping[str, np.ndarray]],
    references: Sequence[Mapping[str, np.ndarray]],
    domains: Sequence[str],
) -> Line:
    """Gives accuracies and gains over the references in percent. `_95` is half an interval."""
    shares = {domain: accuracy(runs, domain).mean for domain in domains}
    seeds = {}
    for test in ("seen", "unseen"):
        sample = accuracy(runs, test)
        gain = sample.minus(accuracy(references, test))
        shares |= {test: sample.mean, f"{test}_95": sample.margin}
        shares |= {f"{test}_gain": gain.mean, f"{test}_gain_95": gain.margin}
        seeds[f"{test}_seeds"] = " ".join(f"{100 * value:.2f}" for value in sample.values)
    return {name: round(100 * share, 2) for name, share in shares.items()} | seeds


def table(lines: Sequence[Line]) -> list[list[str]]:
    """Builds a scenario's table. A gain is over plain fine-tuning, blended if the method is."""
    rows = [["Method", "Seen domains", "Gain", "Unseen domains", "Gain"]]
    for line in lines:
        cells = [line["method"]]
        for test in ("seen", "unseen"):
            cells.append(f"{float(line[test]):.1f} ± {float(line[f'{test}_95']):.1f}")
            gain = f"{float(line[f'{test}_gain']):+.1f} ± {float(line[f'{test}_gain_95']):.1f}"
            cells.append("" if line["method"].startswith(PLAIN) else gain)
        rows.append(cells)
    return rows


def main(argv: command.Argv = None) -> None:
    """Runs the command."""
    parser = command.Parser("shift", __doc__)
    parser.add_argument("--pacs", required=True, help="the folder of the four domains")
    parser.add_argument("--only", nargs="+", default=list(SCENARIOS), help=" ".join(SCENARIOS))
    parser.add_argument("--seeds", type=int, help="default: 3 for DINOv2, and 5 for the ResNet")
    parser.add_argument("--workdir", default="runs/shift", help="default: %(default)s")
    flags = parser.parse_args(argv)
    pacs = pathlib.Path(flags.pacs)
    for name in flags.only:
        check_choice("--only", name, tuple(SCENARIOS))
    if flags.seeds is not None:
        check_integer("--seeds", flags.seeds, 2)
    _check_domains(pacs)
    command.set_up_process()

    from ed_jax import storage
    from ed_jax.analysis import tables

    root = pathlib.Path(flags.workdir)
    for name in flags.only:
        scenario = SCENARIOS[name]._replace(seeds=flags.seeds or SCENARIOS[name].seeds)
        lines = run_scenario(Experiment(scenario, pacs, root / name))
        storage.write_own(storage.as_path(root), {f"{name}.csv": tables.to_csv(lines)})
        print(f"\n{name}\n{tables.markdown(table(lines))}\n", flush=True)


def _check_domains(pacs: pathlib.Path) -> None:
    """Checks that all domains have the same classes, which then have the same numbers in each."""
    classes = [
        {file.parent.name for file in pacs.glob(f"{domain}/*/*.*")} for domain in (*REAL, *DRAWN)
    ]
    if not classes[0] or any(names != classes[0] for names in classes):
        raise InputError(
            f"--pacs={pacs} needs the folders {', '.join(REAL + DRAWN)}, each with the same class "
            "folders of images."
        )


if __name__ == "__main__":
    command.run(main)
