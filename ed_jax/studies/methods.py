"""The methods that `compare` can try, and where the search for each one's strength starts."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from ed_jax.config.checks import check_divisible
from ed_jax.config.keys import HALF_BATCH_ED, Settings
from ed_jax.config.load import flatten, override
from ed_jax.core.errors import InputError, check_choice
from ed_jax.runs import checkpoints
from ed_jax.studies.rivals import RIVALS
from ed_jax.studies.search import Axis, Search
from ed_jax.tasks.task import Task
from ed_jax.training.own import Parts
from ed_jax.training.run import SupervisedRun

RATE = "optimizer.learning_rate"
STEPS = "train.steps"


class Span(NamedTuple):
    """A strength's first value, its bounds, and the factor of one step of the search."""

    start: float
    low: float
    high: float
    step: float = 3.0


class Method(NamedTuple):
    """A way to train, whose strength is one config key.

    Attributes:
      title: its name in tables and plots.
      key: the config key that holds its strength.
      fixed: the other config keys that it sets.
      span: where its strength is searched for. It is None if that depends on the problem.
      cost: a step's time relative to the baseline's, as assumed until it is measured.
      penalty: the logged name of the penalty that the strength weighs, if the search starts from
        that penalty's size.
      parts: the model, data and penalties to train with, if the method is a user's penalty.
    """

    title: str
    key: str
    fixed: Mapping[str, Any] = {}
    span: Span | None = None
    cost: float = 1.0
    penalty: str = ""
    parts: Parts | None = None


def _rival(name: str, span: Span | None = None, cost: float = 1.0) -> Method:
    rival = RIVALS[name]
    return Method(rival.title, rival.key, rival.fixed, span, cost)


_ED = Method("ED", "ed.weight", cost=2, penalty="ed_penalty")
METHODS = {
    "baseline": Method("baseline", RATE),
    "ed": _ED,
    "full_ed": _ED._replace(title="full ED"),
    "weight_decay": _rival("weight_decay"),
    "mixup": _rival("mixup", Span(1.0, low=0.01, high=100.0, step=10)),
    "label_smoothing": _rival("label_smoothing", Span(0.3, low=1e-3, high=0.9)),
    "regmixup": _rival("regmixup", Span(3.0, low=3e-3, high=3e3, step=10), cost=2),
    "input_noise": _rival("input_noise", Span(0.2, low=2e-3, high=5.0)),
    "cutmix": _rival("cutmix", Span(1.0, low=0.01, high=100.0, step=10)),
    "sam": _rival("sam", Span(0.1, low=1e-3, high=10.0), cost=2),
    "asam": _rival("asam", Span(1.0, low=0.01, high=100.0), cost=2),
    "jacobian": _rival("jacobian", Span(0.1, low=1e-5, high=100.0, step=10), cost=3),
    "early_stopping": _rival("early_stopping", cost=0.5),
}
DEFAULT_RIVALS = ("weight_decay", "mixup", "label_smoothing", "regmixup", "input_noise")
FORMS = ("half_batch", "full")
# A config that sets one of these has chosen the penalty's size itself.
_SIZE_KEYS = (*HALF_BATCH_ED, "ed.num_paths", "ed.num_nodes")


def user_methods(methods: Any, base: SupervisedRun) -> dict[str, Method]:
    """Checks `compare`'s `methods=`. Each is a penalty, or the config keys of a variant of ED."""
    well_formed = isinstance(methods, Mapping) and all(
        callable(definition) or isinstance(definition, Mapping) for definition in methods.values()
    )
    if not well_formed:
        raise InputError("methods= takes {name: fn}, where fn(context) returns a scalar.")
    return {name: _user_method(name, definition, base) for name, definition in methods.items()}


def _user_method(name: str, definition: Any, base: SupervisedRun) -> Method:
    if name in METHODS or name in dict(base.parts.penalties):
        raise InputError(f"The comparison has a {name!r} already; rename your method.")
    if isinstance(definition, Mapping):
        if tuned := {"ed.weight", RATE} & set(definition):
            raise InputError(f"compare tunes {min(tuned)}; leave it out of {name!r}.")
        return _ED._replace(title=name, fixed=dict(definition))
    if base.config.penalty.name:
        raise InputError("compare sets penalty.name for each of methods=; leave it empty.")
    return Method(
        title=name,
        key="penalty.weight",
        fixed={"penalty.name": name},
        cost=2,
        penalty=name,
        parts=base.parts.with_penalty(name, definition),
    )


def choose_methods(
    base: SupervisedRun, rivals: Sequence[str] | None, form: str
) -> tuple[dict[str, Method], str, list[str]]:
    """Returns the methods that apply to a baseline, the form that ED takes, and notes on both."""
    for name in rivals or ():
        check_choice("A rival", name, ("full_ed", *RIVALS))
    check_choice("form", form, FORMS)
    methods = {"baseline": METHODS["baseline"], "ed": _ED}
    notes = []
    if form == "half_batch":
        if reason := _why_not_half_batch(base):
            form = "full"
            notes.append(reason)
        else:
            methods["ed"] = _ED._replace(cost=1.0, fixed=HALF_BATCH_ED)
            notes.append("ED is in its half-batch form. The paper's is --form=full.")
    for name in dict.fromkeys(DEFAULT_RIVALS if rivals is None else rivals):
        if name == "full_ed" and form == "full":
            notes.append("The rival full_ed is left out: ED itself is in the full form.")
        elif reason := _why_left_out(METHODS[name], base):
            notes.append(f"The rival {name} is left out: {reason}.")
        else:
            methods[name] = METHODS[name]
    return methods, form, notes


def _why_not_half_batch(base: SupervisedRun) -> str:
    """Says why ED cannot take its half-batch form. The text is empty if it can."""
    settings = flatten(base.config)
    defaults = flatten(Settings())
    for key in _SIZE_KEYS:
        if settings[key] != defaults[key]:
            return f"ED is as the config has it, since that sets {key}."
    try:
        half_batch = override(base.config, {"ed.weight": 1.0, **HALF_BATCH_ED})
        check_divisible(half_batch, base.plan.mesh.size)
    except InputError:
        return "ED is in its full form, as train.batch_size does not halve evenly."
    return ""


def _why_left_out(method: Method, base: SupervisedRun) -> str:
    """Says why a rival does not apply to this baseline. The text is empty if it does."""
    # Early stopping shortens the rate's schedule too.
    needed_key = RATE if method.key == STEPS else method.key
    if base.parts.replaces(needed_key):
        return "your own optimizer has its own settings"
    if method.key == "train.label_smoothing":
        smooths_labels = type(base.task).training_targets is not Task.training_targets
        return "" if smooths_labels else "the task has no classes"
    if method.key.startswith("mixup"):
        labels = base.problem.batch_shapes(2)["labels"]
        targets = jax.eval_shape(base.task.training_targets, labels, 0.0)
        return "" if targets.ndim == 2 else "the task's targets are no rows to blend"
    return ""


def first_search(
    method: Method,
    run: SupervisedRun,
    baseline: epath.Path | None = None,
    rate: float | None = None,
) -> Search:
    """Sets up the search for a method's strength and learning rate, with nothing tried yet.

    Args:
      method: the method to tune.
      run: a run that has the method's penalty, if it has one.
      baseline: the folder of a finished run without the method.
      rate: the baseline's best learning rate; by default the config's.
    """
    config_rate = run.config.optimizer.learning_rate
    rate = rate or config_rate
    axes = []
    if method.key != RATE:
        axes.append(_strength_axis(method, run, baseline, rate))
    if not run.parts.replaces(RATE):
        axes.append(Axis(RATE, rate, config_rate / 1000, config_rate * 1000))
    return Search(axes)


def _strength_axis(
    method: Method, run: SupervisedRun, baseline: epath.Path | None, rate: float
) -> Axis:
    if method.key == STEPS:
        return _early_stopping_axis(run.config)
    if method.penalty:
        start = _balanced_weight(run, method.penalty, baseline)
        return Axis(method.key, start, start / 1000, start * 1000, step=10)
    if method.span:
        return Axis(method.key, *method.span)
    return _weight_decay_axis(method.key, run.config, rate)


def _early_stopping_axis(config: Settings) -> Axis:
    """Early stopping is a shorter run, whose schedule is as much shorter."""
    steps = config.train.steps or 1
    fewest = min(config.optimizer.warmup_steps + 1, steps)
    return Axis(STEPS, max(steps // 2, fewest), fewest, steps, step=2, whole=True)


def _weight_decay_axis(key: str, config: Settings, rate: float) -> Axis:
    """Starts the decay by how much it would shrink a weight over the whole run.

    Decay alone shrinks a weight by about exp(−decay × rate × steps). Whatever the rate, Adam cannot
    hold a weight above 1 / decay. So the start is at most 1.
    """
    if config.optimizer.name == "sgd":
        rate /= 1 - config.optimizer.b1
    is_fine_tuned = config.model.pretrained or config.init_from
    exponent = 0.1 if is_fine_tuned else 10
    shrinkage_per_step = min(exponent / (config.train.steps or 1), 0.03)
    start = _round_to_half_decade(min(shrinkage_per_step / rate, 1))
    return Axis(key, start, start / 1000, float(f"{1 / rate:.2g}"))


def _balanced_weight(run: SupervisedRun, penalty: str, baseline: epath.Path | None) -> float:
    """Finds the weight at which the trained baseline's penalty is 3× the untrained model's loss."""
    loss = _size_in_first_step(run, run.first_state(), "task_loss")
    state = run.first_state(bool(baseline))
    if baseline:
        step = checkpoints.choose_step(baseline)
        variables = checkpoints.read_variables(baseline, step, state.variables)
        state = state._replace(variables=variables)
    penalty_size = _size_in_first_step(run, state, penalty)
    if 0 < loss < math.inf and 0 < penalty_size < math.inf:
        return _round_to_half_decade(3 * loss / penalty_size)
    return 1.0


def _size_in_first_step(run: SupervisedRun, state: checkpoints.TrainState, name: str) -> float:
    """Takes one step from `state`, and returns the absolute value that it logs under `name`."""
    with contextlib.closing(run.train(state, 0)) as steps:
        logged = next(steps)[1]
        return abs(float(np.ravel(logged[name])[0]))


def _round_to_half_decade(value: float) -> float:
    """Rounds to 1 or 3 times a power of ten, so that every machine starts the search alike."""
    decade, half = divmod(round(2 * math.log10(value)), 2)
    digit = 3 if half else 1
    return float(f"{digit}e{decade}")
