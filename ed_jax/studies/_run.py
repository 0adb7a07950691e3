"""A whole study in one call."""

from collections.abc import Sequence
from typing import Any

from ed_jax import storage
from ed_jax.config import Config
from ed_jax.runs.recorder import Callback
from ed_jax.studies import report
from ed_jax.studies.design import build_study
from ed_jax.studies.engine import Sweep


def run_study(
    config: Config,
    workdir: storage.PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    optimizer: Any = None,
    penalties: Any = None,
    callbacks: Sequence[Callback] = (),
    task: Any = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Runs, or resumes, the study from `study_config`, and writes its report.

    The other arguments are those of `training.train_and_evaluate`, and hold for every run.

    Returns:
      The Markdown `table`, its `rows` and the `runs` as in the CSV files, and the `workdir`.
    """
    study, say = build_study(config), print if progress else lambda line: None
    own = {
        "model": model,
        "data": data,
        "optimizer": optimizer,
        "penalties": penalties,
        "task": task,
    }
    sweep = Sweep(study, workdir, say=say, progress=False, callbacks=callbacks, **own)
    sweep.run()
    outcomes = sweep.outcomes()
    assert outcomes is not None
    table = report.write_report(study, outcomes, sweep.workdir)
    say(table)
    rows = {"rows": report._variant_rows(study, outcomes), "runs": report._run_rows(outcomes)}
    return {"table": table, **rows, "workdir": str(sweep.workdir)}
