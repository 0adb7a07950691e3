"""The train command, whose second host gets SIGTERM at the moment that `SIGNAL_DURING` names."""

import os
import signal
import time

import jax

from ed_jax.runs.checkpoints import Checkpoints
from ed_jax.training import scores, step
from experiments import command, train

owner, name = {
    "save": (Checkpoints, "save"),
    "evaluation": (scores.Scorer, "during_training"),
    "compilation": (step, "train_step"),
}[os.environ["SIGNAL_DURING"]]
original = getattr(owner, name)


# By the second checkpoint, the polls have outrun the steps.
rounds = iter([name == "train_step", True])


def send():
    if not next(rounds):
        return
    setattr(owner, name, original)
    if jax.process_index() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1)  # The hosts hear of it before they go on.


def signalled(*arguments, **options):
    brief = arguments[-1] is True  # The evaluation that comes before a checkpoint.
    if name != "save" and not brief:
        send()
    result = original(*arguments, **options)
    if name == "save":
        send()
    return result


setattr(owner, name, signalled)
command.run(train.main)
