"""The trainer's entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ed_jax import storage
from ed_jax.config import Config
from ed_jax.runs import hosts
from ed_jax.runs.recorder import Callback
from ed_jax.tasks import Task
from ed_jax.training._trainer import SupervisedTrainer
from ed_jax.training._user import UserParts
from ed_jax.training.penalty import Context


def train_and_evaluate(
    config: Config,
    workdir: storage.PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    optimizer: Any = None,
    penalties: Mapping[str, Callable[[Context], Any]] | None = None,
    callbacks: Sequence[Callback] = (),
    task: str | type[Task] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Trains, or resumes, the experiment that a config describes. See docs/your_own.md.

    Args:
      config: from `load_config` or `default_config`.
      workdir: the run folder, local or `gs://`; by default one under `runs/`.
      model: in place of the `model.*` keys: a Linen module, or `factory(num_outputs, key)` that
        returns a Linen, NNX or Equinox model. Models take a batch.
      data: in place of `data.name` and `data.path`: `(x, y)`, or a source with `len` and
        `[i] -> (x, y)`, or a dict of either under `train`, `validation` and `test`.
      optimizer: an optax transformation, in place of the `optimizer.*` keys.
      penalties: `{name: fn}`. `fn(context)` returns a scalar, which is added to the loss and
        logged under that name.
      callbacks: `fn(step, metrics)`, called at each evaluation. Returning True ends the run.
      task: in place of the key `task`: one of its values, or a subclass of `ed_jax.tasks.Task`.
      progress: whether to print the folder and the data's sizes, and show a progress bar.

    Returns:
      The content of `results.json`.

    Raises:
      InputError: for a bad setting, bad data, or a folder that is not this run's.
      DivergedError: for a loss that is not finite.
      Interrupted: after saving, on SIGTERM or Ctrl-C.
    """
    parts = UserParts(model, data, optimizer, penalties, task)
    trainer = hosts.on_all_hosts(lambda: SupervisedTrainer.build(config, parts))
    return trainer.start(workdir, progress, callbacks)
