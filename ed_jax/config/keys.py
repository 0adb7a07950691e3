"""The settings of a supervised run, in which every config key is declared once.

The sections on data are in `data_keys.py`, and those on ED and its rivals in `method_keys.py`.

A stored run holds every key, and its folder is named by its differences from the first defaults.
So a new key's default is the behaviour from before it existed, and a key that goes, or whose
default changes, gets an entry in `runs/migrate.py`.
"""

import dataclasses
import functools
import typing
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ed_jax.config.data_keys import Augment, Data
from ed_jax.config.method_keys import ED, SAM, Jacobian, Measure, Mixup, OwnPenalty
from ed_jax.config.schema import Key, Section, key

# Our fast preset, for `override`: a step puts 1.25 batches through the model, and not 2.
# docs/results.md says what it keeps of the gain.
FAST_ED: Mapping[str, float] = MappingProxyType({"ed.task_stride": 2, "ed.path_fraction": 3 / 8})
# With still fewer paths, a step puts one batch through the model, as a plain step does.
HALF_BATCH_ED: Mapping[str, float] = MappingProxyType({**FAST_ED, "ed.path_fraction": 1 / 4})
TOKEN_MODELS = ("bert", "transformer")
MODELS = ("mlp", "cnn", "vit", "resnet", "clip", *TOKEN_MODELS)
CUSTOM = "custom"  # The name of a model or of data that is passed in Python.
# The `model.*` keys that pretrained weights decide.
ARCHITECTURE_KEYS = (
    "model.width",
    "model.depth",
    "model.patch_size",
    "model.num_heads",
    "model.mlp_ratio",
    "model.pool",
    "model.positions",
    "model.stages",
    "model.stem",
)
INT32 = 2**31 - 1
TASKS = ("classification", "regression", "multilabel")
DTYPES = ("float32", "bfloat16")
SCHEDULES = ("cosine", "constant")


class Model(Section):
    """The network."""

    name: str = key(
        "vit", f"The architecture: `{'`, `'.join(MODELS)}`, or your own `package.module:factory`."
    )
    pretrained: str = key(
        "",
        "The Hugging Face name or the folder of the weights to start from. When a run resumes, "
        "the location may differ, but the weights must be the same.",
        operational=True,
    )
    prompts: str = key(
        "",
        "A file of templates for CLIP's prompts. When a run resumes, the location may differ, but"
        " the templates must be the same.",
        operational=True,
    )
    freeze: str = key(
        "",
        "The parameters that are not trained. `backbone` is all but the head. Otherwise it lists "
        "prefixes of parameters' paths, separated by commas, such as `patch_embedding,block_0`. A"
        " `*` stands for any text.",
    )
    lora_rank: int = key(
        0,
        "Above 0, a transformer's backbone is frozen, and its attention and MLP matrices get "
        "trained updates of this rank (LoRA).",
        most=2**12,
    )
    linear_probe: bool = key(
        False,
        "Whether a classifier's head starts as a logistic regression on the starting model's "
        "features, and not at random.",
    )
    width: int = key(
        384,
        "The number of hidden units, the width of a token, or the first layer's channels.",
        least=1,
        most=2**24,
    )
    depth: int = key(
        12, "The number of hidden layers, or of a transformer's blocks.", least=1, most=10_000
    )
    patch_size: int = key(16, "The side of a ViT's patches, in pixels.", least=1)
    num_heads: int = key(6, "The number of attention heads in a ViT or a transformer.", least=1)
    mlp_ratio: float = key(
        4.0,
        "The MLP in a ViT's or a transformer's block is this many times as wide as a token.",
        positive=True,
    )
    pool: str = key(
        "mean", "A ViT's head reads the `mean` of the tokens, a class `token`, or `both`."
    )
    positions: str = key("sincos", "A ViT's position embeddings are `sincos` or `learned`.")
    pre_logits: bool = key(False, "Whether a ViT has a dense layer and tanh before its head.")
    equation: bool = key(
        False,
        "This is for the grokking task. If true, the transformer reads the four tokens `a / b =`,"
        " and its embeddings are multiplied by √width. If false, it reads the two tokens `a b`.",
    )
    stages: tuple[int, ...] = key(
        (2, 2, 2, 2), "The number of blocks in each stage of a ResNet.", least=1
    )
    stem: str = key("cifar", "A ResNet's first layers are those for `cifar` or for `imagenet`.")
    batch_norm_momentum: float = key(
        0.9, "The share of BatchNorm's running statistics that a step keeps.", below=1
    )
    dropout: float = key(
        0.0,
        "The dropout rate. It applies to the task's loss, and never to the points of a path.",
        below=1,
    )
    dtype: str = key(
        "float32",
        "The type in which the model computes. Weights, logits and ED stay float32.",
        choices=DTYPES,
    )
    attention: str = key(
        "auto",
        "The implementation of attention. `auto` takes cuDNN's where it can.",
        choices=("auto", "xla", "cudnn"),
        operational=True,
    )
    remat: bool = key(
        False,
        "Whether blocks are recomputed in the backward pass, to save memory.",
        operational=True,
    )


class Train(Section):
    """The run's length and its batches."""

    steps: int | None = key(
        None,
        "The run's length in steps. A config must set this or `train.epochs`.",
        least=1,
        most=INT32,
    )
    # This is operational because it enters the run's identity through `steps`.
    epochs: float | None = key(
        None,
        "The run's length in epochs, from which `train.steps` is computed. When you resume, you "
        "may raise it to extend the run.",
        positive=True,
        operational=True,
    )
    batch_size: int = key(
        128, "The number of examples in a step, over all devices and hosts.", least=1
    )
    microbatches: int = key(
        1, "The gradient is accumulated over this many parts of a batch.", least=1
    )
    label_smoothing: float = key(
        0.0, "The amount of label smoothing. It is applied before mixup.", below=1
    )
    input_noise: float = key(
        0.0,
        "The size of the Gaussian noise that is added to the inputs, as a multiple of each "
        "feature's or pixel's standard deviation over the batch.",
    )


class Optimizer(Section):
    """The update."""

    name: str = key(
        "adamw",
        "The optimiser. SGD has Nesterov momentum. Muon updates the hidden matrices, and leaves "
        "the other parameters to Adam. Its updates are scaled so that AdamW's learning rates suit"
        " it.",
        choices=("adamw", "sgd", "muon"),
    )
    learning_rate: float = key(1e-3, "The learning rate at its peak.", positive=True)
    weight_decay: float = key(
        0.0, "The weight decay. As in optax, it is multiplied by the learning rate."
    )
    decay: str = key("kernels", "Which parameters decay.", choices=("kernels", "all"))
    schedule: str = key(
        "cosine", "How the learning rate goes on after the warm-up.", choices=SCHEDULES
    )
    warmup_steps: int = key(0, "The number of steps over which the learning rate rises linearly.")
    clip_norm: float = key(0.0, "The gradient's global norm is clipped to this. 0 is off.")
    b1: float = key(0.9, "Adam's first beta, or SGD's momentum.", below=1)
    b2: float = key(0.999, "Adam's second beta.", below=1)
    layer_decay: float = key(
        1.0,
        "Each block's learning rate is this times that of the block above it, and the head has the "
        "full rate. 1 is off.",
        positive=True,
        most=1,
    )
    ema: float = key(
        0.0,
        "The decay of a moving average of the weights, which is then scored, measured, loaded and "
        "exported. 0 is off.",
        below=1,
    )


class Eval(Section):
    """Scoring during the run."""

    operational = True
    score: str = key(
        "", "The main score, by which studies choose settings. By default the task decides."
    )
    every: int = key(
        1000,
        "The number of steps between evaluations, which measure ED too. With 0 there is one, at "
        "the end.",
    )
    batch_size: int | None = key(
        None, "The size of an evaluation's batches. By default it is `train.batch_size`.", least=1
    )
    train_examples: int = key(
        10_000, "The number of training examples that are scored. With 0 all of them are."
    )
    interpolation_steps: int = key(
        0,
        "With n above 0, the run ends by scoring n + 1 evenly spaced blends of its starting and "
        "its final weights.",
    )


class Log(Section):
    """The log."""

    operational = True
    every: int = key(100, "The number of steps between rows of the log.", least=1)
    tensorboard: bool = key(True, "Whether TensorBoard events are written too.")


class Checkpoint(Section):
    """Saving."""

    operational = True
    every: int = key(
        1000, "The number of steps between checkpoints. With 0 there is one, at the end."
    )
    keep: int = key(2, "The number of checkpoints that are kept. With 0 all of them are.")


class Common(Section):
    """The keys that every kind of run has."""

    name: str = key(
        "run",
        "The run folder's name begins with this. Loading `configs/digits_vit.py` sets it to "
        "`digits_vit`.",
        operational=True,
    )
    seed: int = key(
        0,
        "The seed of everything that is random in training, such as the initial weights.",
        most=INT32,
    )


class Settings(Common):
    """A supervised run."""

    task: str = key("classification", "The kind of task that is learnt.", choices=TASKS)
    init_from: str = key("", "The folder of a run whose last weights this run starts from.")
    data: Data = Data()
    augment: Augment = Augment()
    model: Model = Model()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    ed: ED = ED()
    sam: SAM = SAM()
    mixup: Mixup = Mixup()
    jacobian: Jacobian = Jacobian()
    penalty: OwnPenalty = OwnPenalty()
    measure: Measure = Measure()
    eval: Eval = Eval()
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()

    @staticmethod
    def without_effect(values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns standard values for the dotted keys that, given the others, change nothing.

        Runs that differ only in such keys then have one identity.
        """
        standard: dict[str, Any] = {}
        if values["data.resize"] == "crop":
            standard["data.resize"] = "auto"
        if not values["mixup.alpha"]:
            standard["mixup.kind"] = "mixup"
        if values["model.name"] not in MODELS:  # A fingerprint stands for a user's model.
            standard["model.name"] = CUSTOM
            return standard
        if values["ed.anchors"] == "outputs":
            standard["ed.anchored"] = True
        if not _microbatches_matter(values):
            standard["train.microbatches"] = 1
        return standard


def _microbatches_matter(values: Mapping[str, Any]) -> bool:
    """Whether a built-in model's update depends on the number of microbatches."""
    has_batch_norm = values["model.name"] == "resnet"
    if has_batch_norm or values["model.dropout"] or values["train.input_noise"]:
        return True
    # With outputs as anchors, any paths but the default ones pair examples within a microbatch.
    default_paths = (
        values["ed.num_paths"] is None
        and values["ed.path_fraction"] == 0.5
        and values["ed.task_stride"] == 1
        and values["ed.pairs"] == "random"
    )
    return values["ed.anchors"] == "outputs" and not default_paths


@functools.cache
def declared(section: Any, prefix: str = "") -> dict[str, Key]:
    """Returns every key of a class of settings, by its dotted name."""
    keys: dict[str, Key] = {}
    for field in dataclasses.fields(section):
        if isinstance(field.default, Section):
            keys |= declared(typing.cast(Any, field.type), f"{prefix}{field.name}.")
            continue
        declaration = field.metadata["key"]
        if declaration.default is None:
            kind = typing.get_args(field.type)[0]  # The `int` of `int | None`.
            kind = typing.get_origin(kind) or kind  # The `tuple` of `tuple[float, ...]`.
        else:
            kind = type(declaration.default)
        operational = declaration.operational or section.operational
        keys[prefix + field.name] = dataclasses.replace(
            declaration, kind=kind, operational=operational
        )
    return keys
