"""The terms that are added to the task's loss: their interface, ED, and the Jacobian's norm."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ed_jax.config.keys import Settings
from ed_jax.config.parts import Rule, count_paths, method_config, pairing_rule
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree
from ed_jax.core.outputs import activate
from ed_jax.core.pairs import pair_examples, take_pairs
from ed_jax.core.paths import Paths
from ed_jax.core.penalty import paths_ed, ramp_schedule, sample_paths
from ed_jax.regularizers import jacobian_penalty
from ed_jax.tasks.task import Task, Variables

# Stored runs depend on the number of these streams, and on their order.
_STREAMS = ("augmentation", "paths", "noise", "jacobian")


def stream(key: jax.Array, name: str) -> jax.Array:
    """Returns the key of one of a step's named random streams."""
    return jax.random.split(key, len(_STREAMS))[_STREAMS.index(name)]


class Hyperparameters(NamedTuple):
    """The numbers of a run. They are traced, so runs that differ in them share one program."""

    learning_rate: ArrayLike
    weight_decay: ArrayLike = 0.0
    label_smoothing: ArrayLike = 0.0
    ed_weight: ArrayLike = 0.0
    sam_rho: ArrayLike = 0.0
    mixup_alpha: ArrayLike = 0.0
    jacobian_weight: ArrayLike = 0.0
    mixup_weight: ArrayLike = 1.0
    input_noise: ArrayLike = 0.0
    penalty_weight: ArrayLike = 1.0


class Context(NamedTuple):
    """The argument of your own penalty: the model, a microbatch and a random key.

    Attributes:
      inputs: the examples as `f` takes them: augmented and embedded, but not mixed.
      targets: the examples' targets, without label smoothing.
      key: a PRNG key for this penalty, step and microbatch alone.
      step: the number of the training step, counted from 0.
      variables: the model's `params`, with the BatchNorm statistics of this batch.
      mixed: the inputs of the task's own forward pass, which differ from `inputs` under mixup.
      outputs: the outputs of the task's own forward pass, which has dropout.
      draws: the microbatch's rows of what `Penalty.draw` returned.
    """

    inputs: PyTree
    targets: jax.Array
    key: jax.Array
    step: jax.Array
    task: Task
    variables: Variables
    mixed: PyTree = None
    outputs: Any = None
    draws: PyTree = None

    @property
    def params(self) -> PyTree:
        """The weights that are differentiated, as a nested dict."""
        return self.variables["params"]

    @property
    def f(self) -> Callable[[PyTree], jax.Array]:
        """The model, which applies no dropout and changes no state."""
        return functools.partial(self.task.predict, self.variables)


class Penalty(abc.ABC):
    """A term of the loss, which computes a scalar from a `Context`.

    A plain function will do as a penalty, unless it needs `draw`, `weight` or these attributes.

    Attributes:
      per_example: whether `draw` gives a row for each example, which must stay with that example.
      first_order: whether it takes no derivative of `f`, and so can use fused attention.
      reads_outputs: whether the penalty uses `Context.outputs`. If it does so without saying it, an
        accelerator computes them a second time.
    """

    per_example = False
    first_order = False
    reads_outputs = False

    @abc.abstractmethod
    def __call__(self, context: Context) -> jax.Array:
        """Returns the penalty before it is weighted, which is also the value that is logged."""

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> PyTree:
        """Makes random choices for a step's whole batch. Their rows are split into microbatches."""
        return None

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        """Returns the factor by which the penalty is multiplied in the loss at this step."""
        return 1.0


def ramp_steps(config: Settings, fraction: float) -> int:
    """Returns the number of steps in a fraction of the run. `train.steps` must be set."""
    return round(fraction * (config.train.steps or 0))


def build_penalties(config: Settings, user_penalties: Mapping[str, Penalty]) -> dict[str, Penalty]:
    """Returns the penalties that the config switches on and a user's, by their names in the log."""
    penalties: dict[str, Penalty] = {}
    if config.ed.weight:
        penalties["ed_penalty"] = _build_ed(config)
    if config.jacobian.weight:
        penalties["jacobian_penalty"] = Jacobian()
    penalties.update(user_penalties)

    name = config.penalty.name
    if name:
        if name not in user_penalties:
            raise InputError(f"penalty.name is {name!r}; pass it, as penalties={{{name!r}: fn}}.")
        ramp = ramp_steps(config, config.penalty.ramp_fraction)
        penalties[name] = Weighted(user_penalties[name], ramp)
    return penalties


def _build_ed(config: Settings) -> "ED":
    ed = config.ed
    method = method_config(config, "ed")
    has_own_anchors = ed.anchors == "outputs"
    # Otherwise `num_paths` may stay None, which means half the batch.
    if ed.path_fraction != 0.5 or has_own_anchors:
        method = dataclasses.replace(method, num_paths=count_paths(config))
    penalty_class = OwnAnchors if has_own_anchors else ED
    return penalty_class(
        config=method,
        ramp_steps=ramp_steps(config, ed.ramp_fraction),
        anchored=ed.anchored,
        noise_ends=ed.ends == "noise",
        rule=pairing_rule(config, "ed"),
    )


@dataclasses.dataclass(frozen=True)
class ED(Penalty):
    """The mean ED on paths between examples of the batch.

    Attributes:
      ramp_steps: the number of steps over which the weight rises to its full value.
      anchored: whether the outputs at a path's ends are replaced by the examples' targets.
      noise_ends: whether the paths join Gaussian noise in place of the examples.
      rule: chooses the pairs of examples. Without one, neighbours in the batch are paired.
    """

    config: EDConfig
    ramp_steps: int = 0
    anchored: bool = True
    noise_ends: bool = False
    rule: Rule | None = None
    first_order = True

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> tuple[Paths, Any]:
        """Returns the paths, and under a rule a mask of those for which it has found a pair."""
        noise_key = stream(key, "noise")
        if self.noise_ends:
            inputs = optax.tree.random_like(noise_key, inputs)
        num_paths = self.config.num_paths or len(targets) // 2
        pair_key = jax.random.fold_in(noise_key, 1)  # A new stream would change stored runs' keys.
        pairs, has_pair = self._pairs(inputs, targets, pair_key, num_paths)
        paths = sample_paths(
            inputs,
            stream(key, "paths"),
            targets=targets if self.anchored else None,
            pairs=pairs,
            config=self.config,
            pairing="adjacent",
        )
        return paths, has_pair

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        """Returns the weight λ at this step of its ramp."""
        return ramp_schedule(hyperparameters.ed_weight, self.ramp_steps)(step)

    def __call__(self, context: Context) -> jax.Array:
        paths, has_pair = context.draws
        x1 = context.task.embed(context.variables, paths.x1)
        x2 = context.task.embed(context.variables, paths.x2)
        return self._mean_ed(context, paths._replace(x1=x1, x2=x2), has_pair)

    def _pairs(self, inputs: PyTree, targets: jax.Array, key: jax.Array, count: int) -> Any:
        """Returns the rule's pairs of rows and a mask of the real ones, or two Nones without one.

        A rule gives -1 where it finds no pair, as across classes in a batch of a single class. The
        mask makes such a path add nothing.
        """
        if self.rule is None:
            return None, None
        pairs = self.rule(inputs, targets, key, count)
        return jnp.where(pairs == -1, 0, pairs), (pairs != -1).all(axis=1)

    def _mean_ed(self, context: Context, paths: Paths, has_pair: jax.Array | None) -> jax.Array:
        """Moves the paths' ends to the layer in which the task draws paths, and averages the ED."""
        x1 = context.task.below_paths(context.variables, paths.x1)
        x2 = context.task.below_paths(context.variables, paths.x2)
        f = functools.partial(context.task.above_paths, context.variables)
        return paths_ed(f, paths._replace(x1=x1, x2=x2), where=has_pair, config=self.config).mean()


class OwnAnchors(ED):
    """ED for `ed.anchors=outputs`.

    The paths join the points of the task's own forward pass, and are anchored at its outputs.
    """

    reads_outputs = True

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> Any:
        """Returns only the paths' nodes, since their ends come from the task's forward pass."""
        rows = jnp.arange(2)
        return sample_paths(rows, stream(key, "paths"), targets=rows, config=self.config).alphas

    def __call__(self, context: Context) -> jax.Array:
        alphas = context.draws
        num_paths = len(alphas)
        examples = (context.mixed, activate(context.outputs, self.config.output))
        pairs, has_pair = self._pairs(context.mixed, context.targets, context.key, num_paths)
        if pairs is None:
            (x1, y1), (x2, y2) = pair_examples(examples, context.key, num_paths, pairing="adjacent")
        else:
            (x1, y1), (x2, y2) = take_pairs(examples, pairs)
        return self._mean_ed(context, Paths(alphas, x1, x2, y1, y2), has_pair)


@dataclasses.dataclass(frozen=True)
class Jacobian(Penalty):
    """The squared norm of the input Jacobian."""

    per_example = True

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> jax.Array:
        """Returns a PRNG key for each example."""
        return jax.random.split(stream(key, "jacobian"), len(targets))

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        """Returns the config's `jacobian.weight`, which has no ramp."""
        return hyperparameters.jacobian_weight

    def __call__(self, context: Context) -> jax.Array:
        return jacobian_penalty(context.f, context.inputs, context.draws)


@dataclasses.dataclass(frozen=True, eq=False)
class Function(Penalty):
    """A penalty that a user gave as a plain function, `fn(context)`."""

    fn: Callable[[Context], ArrayLike]

    def __call__(self, context: Context) -> jax.Array:
        return jnp.asarray(self.fn(context))


@dataclasses.dataclass(frozen=True)
class Weighted(Penalty):
    """A user's penalty, multiplied by the config's `penalty.weight` on its ramp."""

    penalty: Penalty
    ramp_steps: int

    def __post_init__(self) -> None:
        for name in ("per_example", "first_order", "reads_outputs"):
            object.__setattr__(self, name, getattr(self.penalty, name))

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> PyTree:
        return self.penalty.draw(inputs, targets, key)

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        ramp = ramp_schedule(hyperparameters.penalty_weight, self.ramp_steps)
        return jnp.multiply(ramp(step), self.penalty.weight(hyperparameters, step))

    def __call__(self, context: Context) -> jax.Array:
        return self.penalty(context)
