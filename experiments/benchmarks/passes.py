"""The passes that `kernel="auto"` saves when measuring, and how far it moves the measured ED."""

import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax import EDConfig, EDEstimate, InputError, estimate_ed, storage, training
from ed_jax.data.readers import folders
from ed_jax.data.sources import fixed_order
from ed_jax.training.train import prepare

_MAX_PHOTOS = 100
_SENTENCES = (
    "The train to the coast leaves at noon.",
    "How long does bread take to rise?",
    "Nobody had watered the plants for weeks.",
    "The committee approved the budget without debate.",
    "What is the boiling point of ethanol?",
    "She tuned the violin before the rehearsal.",
    "Heavy snow closed the mountain pass again.",
    "Why do cats sleep for most of the day?",
)


class Case(NamedTuple):
    """A model, with data in the space where its paths are drawn."""

    name: str
    apply: Callable[..., Any]
    variables: Any
    data: Any
    num_paths: int = 400
    output: str = "softmax"


def compare(download: bool, photos: str | None = None) -> Iterator[dict[str, Any]]:
    """Measures each model with both kernels, on the same paths.

    `download` adds pretrained models, and `photos` is a folder of images for them.
    """
    cases = [*_trained_here(), *(_pretrained() if download else ())]
    if photos:
        cases += _on_photos(photos)
    for case in cases:
        auto, auto_seconds = _measure(case, "auto")
        plain, plain_seconds = _measure(case, "plain")
        yield {
            "model": case.name,
            "paths": case.num_paths,
            "fewer_passes": float(plain.passes.sum() / auto.passes.sum()),
            "change_of_mean": float(auto.mean / plain.mean - 1),
            "error_of_one_path": float((auto.per_path - plain.per_path).std() / plain.mean),
            "share_of_time": auto_seconds / plain_seconds,
        }


def _measure(case: Case, kernel: str) -> tuple[EDEstimate, float]:
    """Returns the estimate, and its processor seconds with those of compiling."""
    config = EDConfig.for_measuring(num_paths=case.num_paths, output=case.output, kernel=kernel)
    start = time.process_time()
    estimate = estimate_ed(case.apply, case.variables, case.data, jax.random.key(1), config=config)
    return jax.block_until_ready(estimate), time.process_time() - start


def _trained_here() -> Iterator[Case]:
    yield _train("MLP", "mnist1d_mlp", {})
    yield _train("CNN", "mnist1d_cnn", {})
    mixed = _train("CNN with mixup", "mnist1d_cnn", {"mixup.alpha": 1.0})
    yield mixed

    def with_steps(variables: Any, x: jax.Array) -> jax.Array:
        return jnp.round(10 * mixed.apply(variables, x)) / 10

    def with_ripples(variables: Any, x: jax.Array) -> jax.Array:
        return mixed.apply(variables, x) + 0.05 * jnp.sin(200 * x[:, :10])

    yield mixed._replace(name="Its logits in steps of 0.1", apply=with_steps)
    yield mixed._replace(name="Its logits with ripples of 0.05", apply=with_ripples)


def _train(name: str, base: str, keys: dict[str, Any]) -> Case:
    quiet = {"ed.weight": 0, "measure.num_paths": 0, "eval.every": 0, "log.tensorboard": False}
    config = training.override(training.load_config(base), quiet | keys | {"seed": 1})
    with tempfile.TemporaryDirectory() as folder:
        training.train_and_evaluate(config, folder, progress=False)
        run = training.load_run(folder)
    examples = prepare(config).problem.dataset.splits["train"]
    inputs = np.stack([examples[i][0] for i in range(len(examples))])
    return Case(name, run.apply, run.variables, run.preprocess(inputs))


def _pretrained() -> Iterator[Case]:
    from sklearn.datasets import load_sample_images

    corners = [(top, left) for top in (0, 150, 299) for left in (0, 170, 340, 512)]
    crops = [
        photo[top : top + 128, left : left + 128]
        for photo in load_sample_images().images
        for top, left in corners
    ]
    resnet = training.load_pretrained("timm/resnet18.a1_in1k")
    photos = resnet.task.prepare(jnp.asarray(np.stack(crops)))
    yield Case("ResNet-18, crops of 128 pixels", resnet.apply, resnet.variables, photos, 24)

    short = training.override(training.default_config(), {"data.max_length": 12})
    bert = training.load_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2", config=short)
    texts = bert.preprocess(list(_SENTENCES))
    yield Case("MiniLM, a BERT of 6 layers", bert.apply, bert.variables, texts, 24, "sigmoid")


def _on_photos(folder: str) -> Iterator[Case]:
    root = storage.as_path(folder)
    files = [root / name for name in sorted(folders.walk(root, [])) if folders.is_image(name)]
    if len(files) < 2:
        raise InputError(f"--photos={folder} has under two images; name a folder with more.")
    chosen = fixed_order(len(files))[:_MAX_PHOTOS]
    for name, model, size, num_paths in (
        ("ResNet-18", "timm/resnet18.a1_in1k", 128, 400),
        ("ViT-B/16", "google/vit-base-patch16-224", 112, 12),
    ):
        config = training.override(training.default_config(), {"data.image_size": size})
        run = training.load_pretrained(model, config=config)
        photos = run.preprocess([str(files[i]) for i in chosen])
        yield Case(f"{name}, photos of {size} pixels", run.apply, run.variables, photos, num_paths)
