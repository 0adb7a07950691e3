"""Every config key of the supervised trainer, declared once.

A stored run holds every key, and its folder is named by its differences from the first defaults.
So a new key's default is the behaviour from before it existed, and a key that goes, or whose
default changes, gets an entry in `runs/migrate.py`.
"""

import dataclasses
import functools
import math
import typing
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ed_jax.core.errors import InputError, check_choice, check_integer, check_number


@dataclasses.dataclass(frozen=True)
class Key:
    """A key. Numbers, and the numbers in a tuple, are finite and lie within the bounds given.

    An `operational` key says how to run an experiment, and is no part of its identity.
    """

    default: Any
    help: str
    least: float = 0
    most: float = math.inf
    below: float = math.inf
    positive: bool = False
    choices: tuple[str, ...] = ()
    operational: bool = False
    kind: Any = None

    def check(self, name: str, value: Any) -> None:
        """Refuses a value that is wrong whatever the other keys are."""
        if self.choices:
            check_choice(name, value, self.choices)
        elif isinstance(value, tuple) and self.least > 0:
            whole = isinstance(self.default[0], int)
            for item in value or (0,) * whole:
                check: Any = check_integer if whole else check_number
                check(f"Each of {name}", item, self.least)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            if isinstance(value, int):
                check_integer(name, value, int(self.least))
            check_number(name, value, below=self.below)
            if value > self.most:
                raise InputError(f"{name} can be at most {self.most}, not {value}.")
            if self.positive and not value:
                raise InputError(f"{name} must be above 0.")


def key(default: Any, help: str, **rules: Any) -> Any:
    """Declares a field of a section as a `Key`."""
    return dataclasses.field(default=default, metadata={"key": Key(default, help, **rules)})


@typing.dataclass_transform(frozen_default=True)
class Section:
    """A frozen dataclass of keys and further sections."""

    operational: typing.ClassVar[bool] = False  # For all of its keys.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


@functools.cache
def declared(section: Any, prefix: str = "") -> dict[str, Key]:
    """Every key of a class of settings, by its dotted name."""
    keys: dict[str, Key] = {}
    for field in dataclasses.fields(section):
        if isinstance(field.default, Section):
            keys |= declared(typing.cast(Any, field.type), f"{prefix}{field.name}.")
        else:
            own = field.metadata["key"]
            kind = typing.get_args(field.type)[0] if own.default is None else type(own.default)
            operational = own.operational or section.operational
            keys[prefix + field.name] = dataclasses.replace(own, kind=kind, operational=operational)
    return keys


# Our fast preset, for `override`: a step puts 1.25 batches through the model, and not 2.
# docs/results.md says what it keeps of the gain.
FAST_ED: Mapping[str, float] = MappingProxyType({"ed.task_stride": 2, "ed.path_fraction": 3 / 8})
# The same with fewer paths: one batch, as in a plain step.
HALF_BATCH_ED: Mapping[str, float] = MappingProxyType({**FAST_ED, "ed.path_fraction": 1 / 4})
TOKEN_MODELS = ("bert", "transformer")
MODELS = ("mlp", "cnn", "vit", "resnet", "clip", *TOKEN_MODELS)
CUSTOM = "custom"  # The name of a model or of data that is passed in Python.
# The `model.*` keys that pretrained weights decide.
ARCHITECTURE = ("width", "depth", "patch_size", "num_heads", "mlp_ratio", "pool", "positions")
ARCHITECTURE_KEYS = tuple(f"model.{name}" for name in (*ARCHITECTURE, "stages", "stem"))
INT32 = 2**31 - 1
TASKS, DECIMALS = ("classification", "regression", "multilabel"), ("auto", "point", "comma")
FOLDERS = ("auto", "classes", "splits")
RESIZES, FILTERS = ("auto", "crop", "squash"), ("bilinear", "bicubic", "nearest", "lanczos")
SAMPLERS, ATTENTIONS = ("uniform", "tensorflow", "torchvision"), ("auto", "xla", "cudnn")
_PAIRS = "Or `within_class`, `across_classes`, `nearest`, or your own."
DTYPES, SCHEDULES = ("float32", "bfloat16"), ("cosine", "constant")


class Data(Section):
    """What is read, and how it is split."""

    name: str = key("", "`digits`, `mnist1d`, `modular_division`, `synthetic`, or a TFDS name.")
    path: str = key("", "Arrays, class folders, tables or a TFDS directory.", operational=True)
    train_split: str = key("train", "A split's name, or a slice such as `train[:80%]`.")
    validation_split: str = key("", "Likewise. By default the data's own, or part of `train`.")
    test_split: str = key("test", "Likewise.")
    validation_fraction: float = key(0.1, "Held out if the data has no such split.", below=1)
    test_fraction: float = key(0.2, "Likewise.", below=1)
    split: str = key("auto", "How those are held out.", choices=("auto", "random", "group", "time"))
    group_column: str = key("", "A table's column whose equal values stay in one split.")
    time_column: str = key("", "Its column of dates or numbers, by which the last are held out.")
    folds: int = key(0, "Test on one of so many folds, in place of `test_fraction`.", most=100)
    fold: int = key(0, "Which one, from 0.")
    stratify: bool = key(True, "Hold out each class, or range of values, in proportion.")
    train_examples: int = key(0, "Train on a fixed random subset of this size; 0 is all.")
    test_examples: int = key(0, "Likewise. For either, `mnist1d` generates up to 200,000.")
    label_noise: float = key(
        0.0, "The share of labels that are redrawn, but for the test's.", most=1
    )
    num_classes: int = key(0, "The head's width; 0 follows the data.")
    folders: str = key("auto", "What a tree's top folders are.", choices=FOLDERS, operational=True)
    layout: str = key("auto", "`NHWC` or `NCHW`, for arrays whose shape leaves it open.")
    pixel_range: tuple[float, ...] = key((), "Black and white, if neither 0..1 nor 0..255.")
    shortcut: bool = key(False, "Stack a digit that gives the label away on each image.")
    image_size: int = key(0, "The side of the square input; 0 keeps an array's size.", most=13_000)
    central_fraction: float = key(1.0, "The central crop's share.", positive=True, most=1)
    mean: tuple[float, ...] = key((0.5,), "Of pixels in [0, 1]: one value, or one a channel.")
    std: tuple[float, ...] = key((0.5,), "Likewise.")
    interpolation: str = key("bilinear", "For resizing.", choices=FILTERS)
    resize: str = key(
        "auto", "`auto` is as pretrained weights ask, or else `crop`.", choices=RESIZES
    )
    text_columns: str = key("", "A table's columns of text. A comma parts a pair.")
    label_column: str = key("", "Its column of labels. Commas part several targets.")
    feature_columns: str = key("", "Its only columns of features, which are never taken for ids.")
    ignore_columns: str = key("", "Columns to leave out.")
    categorical_columns: str = key("", "Columns to one-hot, whatever they hold.")
    decimal: str = key("auto", "Its decimal mark.", choices=DECIMALS, operational=True)
    standardize: bool = key(False, "Standardise arrays of features, as a table's always are.")
    max_length: int = key(128, "Tokens for each example.")
    class_names: str = key("", "Words for the classes in CLIP's prompts.", operational=True)
    distinct_names: bool = key(True, "Tell apart classes whose names in CLIP's prompts are equal.")
    extra_tests: str = key("", "Further test sets.", operational=True)
    extra_path: str = key("", "The folder that holds them.", operational=True)
    workers: int | None = key(
        None, "Reading processes. None is 0 on a CPU, else cores − 2, up to 64.", operational=True
    )


class Augment(Section):
    """What changes a training image."""

    pad: int = key(0, "Pad by this many pixels and crop at random, on the device.")
    flip: bool = key(False, "Flip left and right, on the device.")
    inception_crop: bool = key(False, "A random resized crop.")
    min_area: float = key(0.05, "The least share of the area that it keeps.", most=1)
    crop_sampler: str = key("torchvision", "Whose way of drawing that crop.", choices=SAMPLERS)
    randaugment_ops: int = key(0, "RandAugment's operations for each image.")
    randaugment_magnitude: float = key(10.0, "Their strength.", most=30)


class Model(Section):
    """The network."""

    name: str = key("vit", f"`{'`, `'.join(MODELS)}`, or your own `package.module:factory`.")
    pretrained: str = key("", "Weights to start from. Their content counts.", operational=True)
    prompts: str = key("", "CLIP's templates. Their content counts.", operational=True)
    width: int = key(
        384, "Hidden units, token width, or (the first) channels.", least=1, most=2**24
    )
    depth: int = key(12, "Hidden layers, or a ViT's blocks.", least=1, most=10_000)
    patch_size: int = key(16, "Of a ViT.", least=1)
    num_heads: int = key(6, "Of a ViT.", least=1)
    mlp_ratio: float = key(4.0, "Of a ViT.", positive=True)
    pool: str = key("mean", "Of a ViT: `mean` or `token`.")
    positions: str = key("sincos", "Of a ViT: `sincos` or `learned`.")
    pre_logits: bool = key(False, "Of a ViT: a dense layer and tanh before the head.")
    equation: bool = key(False, "The transformer reads `a ∘ b =`, with embeddings times √width.")
    stages: tuple[int, ...] = key((2, 2, 2, 2), "A ResNet's blocks in each stage.", least=1)
    stem: str = key("cifar", "Of a ResNet: `cifar` or `imagenet`.")
    batch_norm_momentum: float = key(0.9, "The share of the statistics that a step keeps.", below=1)
    dropout: float = key(0.0, "Applied to the task's loss, never to path points.", below=1)
    dtype: str = key("float32", "To compute in. Weights, logits, ED stay float32.", choices=DTYPES)
    attention: str = key(
        "auto", "`auto` is cuDNN's where it can be.", choices=ATTENTIONS, operational=True
    )
    remat: bool = key(False, "Recompute blocks in the backward pass.", operational=True)


class Train(Section):
    """The run's length and its batches."""

    steps: int | None = key(None, "The run's length.", least=1, most=INT32)
    # It counts through `steps`.
    epochs: float | None = key(None, "Overriding it clears steps.", positive=True, operational=True)
    batch_size: int = key(128, "Over all devices and hosts.", least=1)
    microbatches: int = key(1, "Accumulate the gradient over this many parts.", least=1)
    label_smoothing: float = key(0.0, "Applied once, before mixup.", below=1)
    input_noise: float = key(0.0, "Gaussian, in units of each input's deviation in the batch.")


class Optimizer(Section):
    """The update."""

    name: str = key("adamw", "SGD has Nesterov momentum.", choices=("adamw", "sgd"))
    learning_rate: float = key(1e-3, "The peak.", positive=True)
    weight_decay: float = key(0.0, "As in optax, it is multiplied by the rate.")
    decay: str = key("kernels", "Which parameters decay.", choices=("kernels", "all"))
    schedule: str = key("cosine", "After the warm-up.", choices=SCHEDULES)
    warmup_steps: int = key(0, "Over which the rate rises linearly.")
    clip_norm: float = key(0.0, "Clip the gradient's global norm; 0 is off.")
    b1: float = key(0.9, "Adam's first beta, or SGD's momentum.", below=1)
    b2: float = key(0.999, "Adam's second beta.", below=1)


class Method(Section):
    """The fields of `EDConfig`, which checks them, that the penalty and the measure share."""

    damping: float = key(1e-6, "ε.")
    pca_dim: int = key(3, "Principal axes for each path; 0 is no PCA.")
    path: str = key("line", "Or [your own](variants.md#in-the-trainer) `package.module:function`.")
    nodes: str = key("random_cosine", "Or `chebyshev`, `uniform`, or your own.")
    basis: str = key("chebyshev", "Or `legendre`, or your own.")
    weights: str = key("linear", "Of the degrees. Or your own.")
    output: str = key("auto", "The task's own. Or `softmax`, `sigmoid`, `raw`.")
    normalize: bool = key(False, "Divide by the sum of the coefficients' sizes.")


class EDPenalty(Method):
    """What the penalty has in PPO too."""

    weight: float = key(0.0, "λ.")
    ramp_fraction: float = key(0.3, "The share of the run over which λ rises.", most=1)
    num_paths: int | None = key(None, "For one update, over all devices and microbatches.")
    num_nodes: int = key(4, "r.")
    degree: int = key(3, "K.")
    kernel: str = key("auto", "`plain` leaves out the tuned routes.", operational=True)


class ED(EDPenalty):
    """The penalty."""

    pairs: str = key("random", _PAIRS)
    anchored: bool = key(True, "Put the targets at each path's ends.")
    anchors: str = key(
        "targets", "`outputs` puts the task's own there instead.", choices=("targets", "outputs")
    )
    path_fraction: float = key(0.5, "Paths an example, unless `num_paths`.", positive=True, most=16)
    task_stride: int = key(1, "Beside ED, the other terms see every k-th example.", least=1)
    ends: str = key("data", "What paths join: examples, or Gaussian.", choices=("data", "noise"))


class SAM(Section):
    """Sharpness-aware minimisation."""

    rho: float = key(0.0, "The radius.")
    adaptive: bool = key(False, "ASAM.")


class Mixup(Section):
    """Mixup and its relatives."""

    alpha: float = key(0.0, "One Beta(α, α) draw a step.")
    kind: str = key(
        "mixup",
        "`cutmix` pastes a box. `regmixup` adds the mixed batch's loss to the clean one's.",
        choices=("mixup", "cutmix", "regmixup"),
    )
    weight: float = key(1.0, "Of RegMixup's mixed batch.")
    ramp_fraction: float = key(0.0, "The share of the run over which that rises.", most=1)


class Jacobian(Section):
    """The penalty on the input Jacobian."""

    weight: float = key(0.0, "Of the input Jacobian's squared norm.")


class OwnPenalty(Section):
    """A weight for one of the `penalties=` that are passed in Python, which a study can tune."""

    name: str = key("", "Which one.")
    weight: float = key(1.0, "Its factor.")
    ramp_fraction: float = key(0.3, "The share of the run over which that rises.", most=1)


class MeasureED(Method):
    """What the measured ED has in PPO too."""

    operational = True
    num_paths: int = key(400, "For the ED that a run reports; 0 is off.")
    num_nodes: int = key(200, "r.")
    degree: int = key(40, "K.")
    chunk_size: int = key(256, "The points that a device sees at once.", least=1)


class Measure(MeasureED):
    """The measured ED, and its rivals."""

    pairs: str = key("random", f"{_PAIRS} A rule draws among `measure.examples`.")
    predictors: str = key("off", "When rivals are measured.", choices=("off", "final", "always"))
    sharpness_radii: tuple[float, ...] = key((1e-5, 1e-4, 1e-3), "Of sharpness.", least=1e-12)
    adaptive_radii: tuple[float, ...] = key((5e-4, 2e-3, 8e-3), "Of adaptive.", least=1e-12)
    examples: int = key(1024, "The training examples that the rivals use.", least=1)
    batch_size: int = key(128, "The batches over which sharpness is averaged.", least=1)
    normalize_logits: bool = key(False, "Take sharpness of logits over their deviation.")


class Eval(Section):
    """Scoring during the run."""

    operational = True
    score: str = key("", "The main one, by which studies choose. By default the task's.")
    every: int = key(1000, "Steps between scores, with the measured ED; 0 is at the end only.")
    batch_size: int | None = key(None, "By default the training batch's size.", least=1)
    train_examples: int = key(10_000, "How many training examples are scored; 0 is all.")
    interpolation_steps: int = key(0, "Score this many blends of pretrained and last weights.")


class Log(Section):
    """The log."""

    operational = True
    every: int = key(100, "Steps between rows of the log.", least=1)
    tensorboard: bool = key(True, "Write TensorBoard events too.")


class Checkpoint(Section):
    """Saving."""

    operational = True
    every: int = key(1000, "Steps between checkpoints; 0 is at the end only.")
    keep: int = key(2, "How many are kept; 0 is all.")


class Common(Section):
    """What every kind of run has."""

    name: str = key("run", "Begins the run folder's name. The file's, if loaded.", operational=True)
    seed: int = key(0, "Sets weights, order, augmentation and paths, but no split.", most=INT32)


class Settings(Common):
    """A supervised run."""

    task: str = key("classification", "What is learnt.", choices=TASKS)
    init_from: str = key("", "A run folder whose last weights start this run.")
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
        """Standard values for the dotted keys that, given the others, change nothing."""
        same: dict[str, Any] = {"data.resize": "auto"} if values["data.resize"] == "crop" else {}
        same |= {} if values["mixup.alpha"] else {"mixup.kind": "mixup"}
        if values["model.name"] not in MODELS:  # A fingerprint stands for it.
            return same | {"model.name": CUSTOM}
        # Without BatchNorm or dropout, microbatches give the same update.
        plain = values["model.name"] != "resnet" and not values["model.dropout"]
        plain &= not values["train.input_noise"]
        if values["ed.anchors"] == "outputs":  # Further paths pair examples within a microbatch.
            plain &= values["ed.num_paths"] is None and values["ed.path_fraction"] == 0.5
            plain &= values["ed.task_stride"] == 1 and values["ed.pairs"] == "random"
            same |= {"ed.anchored": True}
        return same | ({"train.microbatches": 1} if plain else {})
