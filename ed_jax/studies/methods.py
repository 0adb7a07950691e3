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
from ed_jax.studies.search import Axis, Search
from ed_jax.tasks.task import Task
from ed_jax.training.own import Parts
from ed_jax.training.train import SupervisedRun

RATE, STEPS = "optimizer.learning_rate", "train.steps"


class Method(NamedTuple):
    """A way to train, whose strength is one config key.

    Attributes:
      span: the rest of its `Axis`, unless that follows the problem.
      cost: a step's time beside the baseline's, until it is measured.
      fixed: the other keys that it sets.
      logged: the name of the penalty that the strength weighs, if it starts by that one's size.
      parts: those of a user's own method.
    """

    title: str
    key: str
    span: tuple[Any, ...] = ()
    cost: float = 1.0
    fixed: Mapping[str, Any] = {}
    logged: str = ""
    parts: Parts | None = None


def _mixing(kind: str) -> dict[str, Any]:
    return {"mixup.kind": kind, "mixup.weight": 1.0}


_ED = Method("ED", "ed.weight", cost=2, logged="ed_penalty")
_REGMIXUP = {"mixup.kind": "regmixup", "mixup.alpha": 1.0, "mixup.ramp_fraction": 0.3}
METHODS = {
    "baseline": Method("baseline", RATE),
    "ed": _ED,
    "full_ed": _ED._replace(title="full ED"),
    "weight_decay": Method("weight decay", "optimizer.weight_decay"),
    "mixup": Method("mixup", "mixup.alpha", (1.0, 0.01, 100.0, 10), 1, _mixing("mixup")),
    "label_smoothing": Method("label smoothing", "train.label_smoothing", (0.3, 1e-3, 0.9)),
    "regmixup": Method("RegMixup", "mixup.weight", (3.0, 3e-3, 3e3, 10), 2, _REGMIXUP),
    "input_noise": Method("input noise", "train.input_noise", (0.2, 2e-3, 5.0)),
    "cutmix": Method("CutMix", "mixup.alpha", (1.0, 0.01, 100.0, 10), 1, _mixing("cutmix")),
    "sam": Method("SAM", "sam.rho", (0.1, 1e-3, 10.0), 2, {"sam.adaptive": False}),
    "asam": Method("ASAM", "sam.rho", (1.0, 0.01, 100.0), 2, {"sam.adaptive": True}),
    "jacobian": Method("Jacobian", "jacobian.weight", (0.1, 1e-5, 100.0, 10), 3),
    "early_stopping": Method("early stopping", STEPS, cost=0.5),
}
RIVALS = tuple(METHODS)[2:]
DEFAULT_RIVALS = RIVALS[1:6]
FORMS = ("half_batch", "full")
# A config that sets one of these has chosen the penalty's size itself.
_SIZE_KEYS = (*HALF_BATCH_ED, "ed.num_paths", "ed.num_nodes")


def own_methods(methods: Any, base: SupervisedRun) -> dict[str, Method]:
    """From `compare`'s `methods=`: penalties, or the keys of a variant of ED."""
    given = methods.values() if isinstance(methods, Mapping) else [None]
    if not all(callable(own) or isinstance(own, Mapping) for own in given):
        raise InputError("methods= takes {name: fn}, where fn(context) returns a scalar.")
    found = {}
    for name, own in methods.items():
        if name in (*METHODS, *dict(base.parts.penalties)):
            raise InputError(f"The comparison has a {name!r} already; rename your method.")
        if isinstance(own, Mapping):
            if tuned := {"ed.weight", RATE} & set(own):
                raise InputError(f"compare tunes {min(tuned)}; leave it out of {name!r}.")
            found[name] = _ED._replace(title=name, fixed=dict(own))
        elif base.config.penalty.name:
            raise InputError("compare sets penalty.name for each of methods=; leave it empty.")
        else:
            parts = base.parts.with_penalty(name, own)
            found[name] = Method(name, "penalty.weight", (), 2, {"penalty.name": name}, name, parts)
    return found


def choose_methods(
    base: SupervisedRun, rivals: Sequence[str] | None, form: str
) -> tuple[dict[str, Method], str, list[str]]:
    """The methods that apply to a baseline, the form that ED takes, and notes on both."""
    for name in rivals or ():
        check_choice("A rival", name, RIVALS)
    check_choice("form", form, FORMS)
    methods, notes = {"baseline": METHODS["baseline"], "ed": _ED}, []
    if form == "half_batch":
        reason = _why_not_half_batch(base)
        notes.append(reason or "ED is in its half-batch form. The paper's is --form=full.")
        form = "full" if reason else form
    if form == "half_batch":
        methods["ed"] = _ED._replace(cost=1.0, fixed=HALF_BATCH_ED)
    for name in dict.fromkeys(DEFAULT_RIVALS if rivals is None else rivals):
        if name == "full_ed" and form == "full":
            notes.append("The rival full_ed is left out: ED itself is in the full form.")
        elif reason := _why_not(METHODS[name], base):
            notes.append(f"The rival {name} is left out: {reason}.")
        else:
            methods[name] = METHODS[name]
    return methods, form, notes


def _why_not_half_batch(base: SupervisedRun) -> str:
    defaults = flatten(Settings())
    if key := next((key for key in _SIZE_KEYS if flatten(base.config)[key] != defaults[key]), ""):
        return f"ED is as the config has it, since that sets {key}."
    try:
        check_divisible(
            override(base.config, {"ed.weight": 1.0, **HALF_BATCH_ED}), base.plan.mesh.size
        )
    except InputError:
        return "ED is in its full form, as train.batch_size does not halve evenly."
    return ""


def _why_not(method: Method, base: SupervisedRun) -> str:
    # Early stopping shortens the rate's schedule too.
    if base.parts.replaces(RATE if method.key == STEPS else method.key):
        return "your own optimizer has its own settings"
    if method.key == "train.label_smoothing":
        plain = type(base.task).training_targets is Task.training_targets
        return "the task has no classes" * plain
    if method.key.startswith("mixup"):
        rows = jax.eval_shape(
            base.task.training_targets, base.problem.batch_shapes(2)["labels"], 0.0
        )
        return "" if rows.ndim == 2 else "the task's targets are no rows to blend"
    return ""


def first_search(
    method: Method,
    run: SupervisedRun,
    baseline: epath.Path | None = None,
    rate: float | None = None,
) -> Search:
    """Where the search for a method starts.

    Args:
      method: the method.
      run: a run that has it.
      baseline: the folder of a finished run without it.
      rate: the baseline's best learning rate; by default the config's.
    """
    config, given = run.config, run.config.optimizer.learning_rate
    rate = rate or given
    rates = [] if run.parts.replaces(RATE) else [Axis(RATE, rate, given / 1000, given * 1000)]
    if method.key == RATE:
        return Search(rates)
    if method.key == STEPS:  # A shorter run, whose schedule is as much shorter.
        steps = config.train.steps or 1
        least = min(config.optimizer.warmup_steps + 1, steps)
        strength = Axis(STEPS, max(steps // 2, least), least, steps, step=2, whole=True)
    elif method.logged:
        start = _balance(run, method.logged, baseline)
        strength = Axis(method.key, start, start / 1000, start * 1000, step=10)
    elif method.span:
        strength = Axis(method.key, *method.span)
    else:
        strength = _weight_decay_axis(method.key, config, rate)
    return Search([strength, *rates])


def _weight_decay_axis(key: str, config: Settings, rate: float) -> Axis:
    """Over a run, decay alone shrinks a weight by about exp(−decay × rate × steps).

    Whatever the rate, Adam cannot hold a weight above 1 / decay. So the start is at most 1.
    """
    if config.optimizer.name == "sgd":
        rate /= 1 - config.optimizer.b1
    exponent = 0.1 if config.model.pretrained or config.init_from else 10
    start = _rounded(min(min(exponent / (config.train.steps or 1), 0.03) / rate, 1))
    return Axis(key, start, start / 1000, float(f"{1 / rate:.2g}"))


def _balance(run: SupervisedRun, penalty: str, baseline: epath.Path | None) -> float:
    """The weight at which the trained baseline's penalty is thrice the untrained model's loss."""

    def first_step(state: checkpoints.TrainState, name: str) -> float:
        with contextlib.closing(run.train(state, 0)) as steps:
            return abs(float(np.ravel(next(steps)[1][name])[0]))

    loss, state = first_step(run.first_state(), "task_loss"), run.first_state(bool(baseline))
    if baseline:
        step = checkpoints.choose_step(baseline)
        state = state._replace(
            variables=checkpoints.read_variables(baseline, step, state.variables)
        )
    size = first_step(state, penalty)
    return _rounded(3 * loss / size) if 0 < loss < math.inf and 0 < size < math.inf else 1.0


def _rounded(value: float) -> float:
    """To 1 or 3 times a power of ten, so that another machine's rounding starts alike."""
    decade, half = divmod(round(2 * math.log10(value)), 2)
    return float(f"{1 + 2 * half}e{decade}")
