"""The methods that `compare` can try, and where the search for each one's strength starts."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from ed_jax.config.checks import check_divisible
from ed_jax.config.keys import HALF_BATCH_ED, Settings
from ed_jax.config.load import flatten, override
from ed_jax.core.errors import InputError
from ed_jax.runs import checkpoints
from ed_jax.studies.search import Search
from ed_jax.training.train import SupervisedRun


class Method(NamedTuple):
    """A way to train, whose strength is one config key.

    Attributes:
      bounds: the first value to try, the least and the greatest; unless they follow the problem.
      cost: a step's time beside the baseline's, until it is measured.
    """

    title: str
    key: str
    bounds: tuple[float, float, float] = (1.0, 0.0, math.inf)
    cost: float = 1.0
    fixed: Mapping[str, Any] = {}


METHODS = {
    "baseline": Method("baseline", "optimizer.learning_rate"),
    "ed": Method("ED", "ed.weight", cost=2),
    "full_ed": Method("full ED", "ed.weight", cost=2),
    "weight_decay": Method("weight decay", "optimizer.weight_decay"),
    "mixup": Method("mixup", "mixup.alpha", (1.0, 0.01, 100.0), 1, {"mixup.kind": "mixup"}),
    "regmixup": Method("RegMixup", "mixup.alpha", (10.0, 0.01, 1e3), 2, {"mixup.kind": "regmixup"}),
    "cutmix": Method("CutMix", "mixup.alpha", (1.0, 0.01, 100.0), 1, {"mixup.kind": "cutmix"}),
    "sam": Method("SAM", "sam.rho", (0.1, 1e-3, 10.0), 2, {"sam.adaptive": False}),
    "asam": Method("ASAM", "sam.rho", (1.0, 0.01, 100.0), 2, {"sam.adaptive": True}),
    "jacobian": Method("Jacobian", "jacobian.weight", (0.1, 1e-5, 100.0), 3),
    "label_smoothing": Method("label smoothing", "train.label_smoothing", (0.1, 1e-3, 0.6)),
}
RIVALS = tuple(METHODS)[2:]
FORMS = ("half_batch", "full")
# A config that sets one of these has chosen the penalty's size itself.
_SIZE_KEYS = (*HALF_BATCH_ED, "ed.num_paths", "ed.num_nodes")


def choose_methods(
    base: SupervisedRun, rivals: Sequence[str], form: str
) -> tuple[dict[str, Method], str, list[str]]:
    """The methods that apply to a baseline, the form that ED takes, and notes on both."""
    methods, notes = {}, []
    if form == "half_batch":
        reason = _why_not_half_batch(base)
        notes.append(reason or "ED is in its half-batch form. The paper's is --form=full.")
        form = "full" if reason else form
    for name in dict.fromkeys(["baseline", "ed", *rivals]):
        if name == "full_ed" and form == "full":
            notes.append("The rival full_ed is left out: ED itself is in the full form.")
            continue
        if reason := _why_not(METHODS[name], base):
            notes.append(f"The search for {METHODS[name].key} is left out: {reason}.")
        if name == "baseline" or not reason:
            methods[name] = METHODS[name]
    if form == "half_batch":
        methods["ed"] = METHODS["ed"]._replace(cost=1.0, fixed=HALF_BATCH_ED)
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
    if base.parts.replaces(method.key):
        return "your own optimizer has its own settings"
    if method.key == "mixup.alpha":
        rows = jax.eval_shape(
            base.task.training_targets, base.problem.batch_shapes(2)["labels"], 0.0
        )
        return "" if rows.ndim == 2 else "the task's targets are no rows to blend"
    return ""


def first_search(name: str, config: Settings) -> Search:
    """For any method but ED. `config` is the baseline's."""
    rate = config.optimizer.learning_rate
    if name == "baseline":
        return Search(rate, rate / 1000, rate * 1000)
    if name != "weight_decay":
        return Search(*METHODS[name].bounds)
    # Over a run, decay alone shrinks a weight by about exp(−decay × rate × steps).
    rate /= 1 - config.optimizer.b1 if config.optimizer.name == "sgd" else 1
    folds = 0.1 if config.model.pretrained or config.init_from else 10
    start = _rounded(min(folds / (config.train.steps or 1), 0.03) / rate)
    return Search(start, start / 1000, 1 / rate)


def ed_search(run: SupervisedRun, baseline: epath.Path | None) -> Search:
    """λ starts where the trained baseline's ED weighs as much as the untrained model's loss.

    `run` has the penalty, and `baseline` is the folder of a finished run.
    """

    def first_step(state: checkpoints.TrainState) -> Any:
        with contextlib.closing(run.train(state, 0)) as steps:
            return jax.device_get(next(steps)[1])

    untrained = trained = first_step(run.first_state())
    if baseline:
        state, step = run.first_state(resuming=True), checkpoints.choose_step(baseline)
        variables = checkpoints.read_variables(baseline, step, state.variables)
        trained = first_step(state._replace(variables=variables))
    loss, ed = abs(float(untrained["task_loss"])), float(trained["ed_penalty"])
    start = _rounded(loss / ed) if 0 < loss < math.inf and 0 < ed < math.inf else 1.0
    return Search(start, start / 400, start * 4000)


def _rounded(value: float) -> float:
    """To 1 or 3 times a power of ten, so that another machine's rounding starts alike."""
    decade, half = divmod(round(2 * math.log10(value)), 2)
    return float(f"{1 + 2 * half}e{decade}")
