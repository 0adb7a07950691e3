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

_STREAMS = ("augmentation", "paths", "noise", "jacobian")


def stream(key: jax.Array, name: str) -> jax.Array:
    """One of a step's random streams. Stored runs depend on their number and their order."""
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
    """What a penalty sees of one microbatch.

    Attributes:
      inputs: its examples as `f` takes them: augmented and embedded, but not mixed.
      targets: theirs, unsmoothed.
      key: a PRNG key for this penalty, step and microbatch alone.
      step: counts from 0.
      variables: `params`, with the BatchNorm statistics of this batch.
      mixed: the inputs of the task's own pass, which differ from `inputs` under mixup.
      outputs: those of that pass, which has dropout.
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
    """A scalar from a `Context`. A plain function will do, unless it needs the other methods.

    Attributes:
      per_example: whether `draw` gives a row for each example, to stay with it.
      first_order: whether it takes no derivative of `f`, so that fused attention can serve.
      reads_outputs: whether it uses `Context.outputs`. Without this, an accelerator computes them
        a second time for a penalty that does.
    """

    per_example = first_order = reads_outputs = False

    @abc.abstractmethod
    def __call__(self, context: Context) -> jax.Array:
        """The value that is logged, before its weight."""

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> PyTree:
        """Random choices over a step's whole batch, whose rows are split over the microbatches."""
        return None

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        """Its factor in the loss."""
        return 1.0


def ramp_steps(config: Settings, fraction: float) -> int:
    """A share of the run. `train.steps` must be set."""
    return round(fraction * (config.train.steps or 0))


def build_penalties(config: Settings, own: Mapping[str, Penalty]) -> dict[str, Penalty]:
    """Those that the settings switch on, and a user's `own`, by their names in the log."""
    ed, found = config.ed, dict[str, Penalty]()
    if ed.weight:
        method = method_config(config, "ed")
        if ed.path_fraction != 0.5 or ed.anchors == "outputs":  # Else None is half the batch.
            method = dataclasses.replace(method, num_paths=count_paths(config))
        ramp = ramp_steps(config, ed.ramp_fraction)
        kind = OwnAnchors if ed.anchors == "outputs" else ED
        rule = pairing_rule(config, "ed")
        found["ed_penalty"] = kind(method, ramp, ed.anchored, ed.ends == "noise", rule)
    if config.jacobian.weight:
        found["jacobian_penalty"] = Jacobian()
    found |= own
    if name := config.penalty.name:
        if name not in own:
            raise InputError(f"penalty.name is {name!r}; pass it, as penalties={{{name!r}: fn}}.")
        found[name] = Weighted(own[name], ramp_steps(config, config.penalty.ramp_fraction))
    return found


@dataclasses.dataclass(frozen=True)
class ED(Penalty):
    """The mean ED on paths between neighbours in the batch, or between the pairs of a `rule`."""

    config: EDConfig
    ramp_steps: int = 0
    anchored: bool = True
    noise_ends: bool = False
    rule: Rule | None = None
    first_order = True

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> tuple[Paths, Any]:
        """The paths, and under a rule which of them it has found a pair for."""
        if self.noise_ends:
            inputs = optax.tree.random_like(stream(key, "noise"), inputs)
        count = self.config.num_paths or len(targets) // 2
        pairs, found = self._pairs(
            inputs, targets, jax.random.fold_in(stream(key, "noise"), 1), count
        )
        options: Any = {"pairs": pairs, "config": self.config, "pairing": "adjacent"}
        anchors = targets if self.anchored else None
        return sample_paths(inputs, stream(key, "paths"), targets=anchors, **options), found

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        """λ, on its ramp."""
        return ramp_schedule(hyperparameters.ed_weight, self.ramp_steps)(step)

    def __call__(self, context: Context) -> jax.Array:
        paths, found = context.draws
        x1, x2 = (context.task.embed(context.variables, x) for x in (paths.x1, paths.x2))
        return self._mean(context, paths._replace(x1=x1, x2=x2), found)

    def _pairs(self, inputs: PyTree, targets: jax.Array, key: jax.Array, count: int) -> Any:
        """A batch in which the rule finds no pair, as one of a single class, adds nothing."""
        if self.rule is None:
            return None, None
        pairs = self.rule(inputs, targets, key, count)
        return jnp.where(pairs == -1, 0, pairs), (pairs != -1).all(axis=1)

    def _mean(self, context: Context, paths: Paths, found: Any) -> jax.Array:
        task, variables = context.task, context.variables
        x1, x2 = (task.below_paths(variables, x) for x in (paths.x1, paths.x2))
        f = functools.partial(task.above_paths, variables)
        return paths_ed(f, paths._replace(x1=x1, x2=x2), where=found, config=self.config).mean()


class OwnAnchors(ED):
    """`ed.anchors=outputs`: paths join the points of the task's pass, and end at its outputs."""

    reads_outputs = True

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> Any:
        """The nodes alone."""
        rows = jnp.arange(2)
        return sample_paths(rows, stream(key, "paths"), targets=rows, config=self.config).alphas

    def __call__(self, context: Context) -> jax.Array:
        alphas, rows = context.draws, (context.mixed, activate(context.outputs, self.config.output))
        pairs, found = self._pairs(context.mixed, context.targets, context.key, len(alphas))
        if pairs is None:
            (x1, y1), (x2, y2) = pair_examples(rows, context.key, len(alphas), pairing="adjacent")
        else:
            (x1, y1), (x2, y2) = take_pairs(rows, pairs)
        return self._mean(context, Paths(alphas, x1, x2, y1, y2), found)


@dataclasses.dataclass(frozen=True)
class Jacobian(Penalty):
    """The squared norm of the input Jacobian."""

    per_example = True

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> jax.Array:
        """A key for each example."""
        return jax.random.split(stream(key, "jacobian"), len(targets))

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        """`jacobian.weight`."""
        return hyperparameters.jacobian_weight

    def __call__(self, context: Context) -> jax.Array:
        return jacobian_penalty(context.f, context.inputs, context.draws)


@dataclasses.dataclass(frozen=True, eq=False)
class Function(Penalty):
    """A user's `fn(context)`."""

    fn: Callable[[Context], ArrayLike]

    def __call__(self, context: Context) -> jax.Array:
        return jnp.asarray(self.fn(context))


@dataclasses.dataclass(frozen=True)
class Weighted(Penalty):
    """A user's penalty, times `penalty.weight` on its ramp."""

    own: Penalty
    ramp_steps: int

    def __post_init__(self) -> None:
        for name in ("per_example", "first_order", "reads_outputs"):
            object.__setattr__(self, name, getattr(self.own, name))

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> PyTree:
        return self.own.draw(inputs, targets, key)

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        ramp = ramp_schedule(hyperparameters.penalty_weight, self.ramp_steps)
        return jnp.multiply(ramp(step), self.own.weight(hyperparameters, step))

    def __call__(self, context: Context) -> jax.Array:
        return self.own(context)
