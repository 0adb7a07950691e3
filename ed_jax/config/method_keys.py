"""The config keys of ED, as a penalty and as a measure, and of the rival regularisers."""

from ed_jax.config.schema import Section, key

_PAIRS_HELP = (
    "How the two ends of a path are chosen: `random`, `within_class`, `across_classes`, "
    "`nearest`, or your own rule."
)


class Method(Section):
    """The fields of `EDConfig` that the penalty and the measure share. `EDConfig` checks them."""

    damping: float = key(1e-6, "The damping ε of the polynomial's least-squares fit.")
    pca_dim: int = key(
        3, "The number of principal axes of each path's outputs that are fitted. 0 is no PCA."
    )
    path: str = key(
        "line",
        "The shape of a path: `line`, or [your own](variants.md#in-the-trainer) "
        "`package.module:function`.",
    )
    nodes: str = key(
        "random_cosine",
        "Where the nodes lie on a path: `random_cosine`, `chebyshev`, `uniform`, or your own.",
    )
    basis: str = key(
        "chebyshev", "The basis of the polynomials: `chebyshev`, `legendre`, or your own."
    )
    weights: str = key("linear", "How the degrees are weighted: `linear`, or your own function.")
    output: str = key(
        "auto",
        "The function that is applied to the model's outputs before the fit: `softmax`, `sigmoid`"
        " or `raw`. With `auto` the task decides.",
    )
    normalize: bool = key(False, "Whether ED is divided by the sum of the coefficients' sizes.")


class EDPenalty(Method):
    """The keys of the ED penalty that supervised training and PPO share."""

    weight: float = key(0.0, "The weight λ of the ED penalty. 0 is off.")
    ramp_fraction: float = key(0.3, "The share of the run over which λ rises.", most=1)
    num_paths: int | None = key(
        None, "The number of paths in one update, over all devices and microbatches."
    )
    num_nodes: int = key(4, "The number r of nodes on each of the penalty's paths.")
    degree: int = key(3, "The degree K of the polynomial that the penalty fits.")
    kernel: str = key(
        "auto",
        "`auto` computes the penalty with a faster kernel, and `plain` with the reference code. "
        "They agree up to rounding.",
        operational=True,
    )


class ED(EDPenalty):
    """The ED penalty of a supervised run."""

    pairs: str = key("random", _PAIRS_HELP)
    anchored: bool = key(
        True,
        "Whether paths are anchored, so that the model does not run at their ends. `ed.anchors` "
        "says what is used there.",
    )
    anchors: str = key(
        "targets",
        "What is put at a path's ends: the targets, or the outputs that the task's loss has "
        "already computed.",
        choices=("targets", "outputs"),
    )
    path_fraction: float = key(
        0.5,
        "The number of paths for each example of the batch, unless `ed.num_paths` is set.",
        positive=True,
        most=16,
    )
    task_stride: int = key(
        1,
        "With a value of n, the task's loss uses only every nth example of a batch, while ED uses"
        " them all. It has no effect if ED is off.",
        least=1,
    )
    ends: str = key(
        "data",
        "What lies at a path's two ends: examples, or, as an ablation, random Gaussian inputs.",
        choices=("data", "noise"),
    )


class SAM(Section):
    """Sharpness-aware minimisation."""

    rho: float = key(0.0, "The radius of sharpness-aware minimisation (SAM). 0 is off.")
    adaptive: bool = key(False, "Whether SAM scales its step by the weights' sizes, as ASAM does.")


class Mixup(Section):
    """Mixup and its relatives."""

    alpha: float = key(0.0, "Each step mixes examples by one draw from Beta(α, α). 0 is off.")
    kind: str = key(
        "mixup",
        "How examples are mixed. `cutmix` pastes a box, and `regmixup` adds the mixed batch's "
        "loss to the clean one's.",
        choices=("mixup", "cutmix", "regmixup"),
    )
    weight: float = key(1.0, "The weight of the mixed batch's loss in RegMixup.")
    ramp_fraction: float = key(0.0, "The share of the run over which `mixup.weight` rises.", most=1)


class Jacobian(Section):
    """The penalty on the input Jacobian."""

    weight: float = key(0.0, "The weight of the input Jacobian's squared norm. 0 is off.")


class OwnPenalty(Section):
    """A weight for one of the `penalties=` that are passed in Python, which a study can tune."""

    name: str = key("", "The name of the entry in your `penalties=` that `penalty.weight` scales.")
    weight: float = key(1.0, "The weight of the penalty that `penalty.name` names.")
    ramp_fraction: float = key(
        0.3, "The share of the run over which `penalty.weight` rises.", most=1
    )


class MeasureED(Method):
    """The keys of the measured ED that supervised training and PPO share."""

    operational = True
    num_paths: int = key(400, "The number of paths for the ED that a run reports. 0 is off.")
    num_nodes: int = key(200, "The number r of nodes on each measured path.")
    degree: int = key(40, "The degree K of the polynomial that is fitted to a measured path.")
    chunk_size: int = key(256, "The most points that a device sees at once.", least=1)
    kernel: str = key(
        "auto",
        "`auto` runs the model at a quarter of a smooth path's nodes, and `plain` at all of them.",
    )


class Measure(MeasureED):
    """The measured ED of a supervised run, and the rival predictors of generalisation."""

    pairs: str = key(
        "random",
        f"{_PAIRS_HELP} Except with `random`, the ends are chosen from a sample of the training "
        "set, whose size is `measure.examples`.",
    )
    predictors: str = key(
        "off",
        "When sharpness and the other predictors of generalisation are measured.",
        choices=("off", "final", "always"),
    )
    sharpness_radii: tuple[float, ...] = key(
        (1e-5, 1e-4, 1e-3), "The radii at which sharpness is measured.", least=1e-12
    )
    adaptive_radii: tuple[float, ...] = key(
        (5e-4, 2e-3, 8e-3), "The radii at which adaptive sharpness is measured.", least=1e-12
    )
    examples: int = key(
        1024,
        "The number of training examples that sharpness and the other predictors use.",
        least=1,
    )
    batch_size: int = key(128, "The size of the batches over which sharpness is averaged.", least=1)
    normalize_logits: bool = key(
        False, "Whether logits are divided by their standard deviation before sharpness is taken."
    )
