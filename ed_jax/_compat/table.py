"""Where each released module's names are now.

A module alone is the same module under a new path. In a list, the first entry that has a name
supplies it; `old=module:new` is a name that changed. Paths are relative to `ed_jax`.
"""


def _moved(old: str, new: str, names: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in names.split()}


MOVED: dict[str, str | list[str]] = {
    "core.fused": "core._cpu.fused",
    "core.jacobi": "core._jacobi",
    "core.stand_in": ["stand_in=core._cpu.batched:with_batched_gradient"],
    **_moved("data", "data.readers", "arrays class_names digits folders glue modular npz"),
    **_moved("data", "data.readers", "tables texts tfds tfrecords"),
    **_moved(
        "data", "data.transforms", "augment batches images loading randaugment shortcut workers"
    ),
    "models.convolution": ["for_loops=models.convolution:for_scan"],
    **_moved("training", "runs", "checkpoints identity lock metrics recorder signals"),
    "training.checks": ["config._checks", "timetable=training._ed_variants:timetable"],
    "training.config": "config._overrides",
    "training.cost": ["count_flops=runs.trainer:count_flops", "_compat.experiment"],
    "training.defaults": ["config._overrides", "config._settings", "_compat.ppo"],
    "training.evaluation": ["_compat.evaluation", "tasks.classification", "training._predictors"],
    "training.experiment": ["_compat.experiment", "tasks._problem"],
    "training.fine_tuning": "tasks.fine_tuning",
    "training.hosts": ["runs.hosts", "together=runs.hosts:on_all_hosts"],
    "training.image_task": ["tasks.classification", "_compat.tasks"],
    "training.loop": ["_compat.experiment", "_compat.step", "runs.recorder"],
    "training.measurement": "analysis.measurement",
    "training.microbatches": ["deal=training.microbatches:split_microbatches"],
    "training.objective": [
        "_compat.step",
        "runs.averages",
        "Strengths=training.penalty:Hyperparameters",
    ],
    "training.predictors": [
        "_compat.evaluation",
        "training._predictors",
        "Rivals=training._predictors:PredictorSettings",
    ],
    "training.run_folder": ["runs.run_folder", "Recorded=_compat.experiment:Recorded"],
    "training.step": ["_compat.step", "runs.checkpoints"],
    "training.subjects": [
        "Subject=analysis.selection:ModelToMeasure",
        "find_subjects=analysis.selection:find_models",
    ],
    "training.task": ["Task=_compat.tasks:Task", "tasks.task"],
    "training.tasks": ["tasks.building", "_compat.tasks", "config._settings"],
    "training.timetable": ["training._ed_variants"],
    "training.token_task": ["tasks.classification"],
    "training.window": ["runs.averages", "Window=runs.averages:MetricAverager"],
    "rl.cost": ["_compat.ppo"],
    "rl.experiment": ["_compat.ppo", "rl._building", "rl._trainer"],
    "rl.loop": ["_compat.ppo"],
    "studies.presets": [
        "economies=studies.presets:cheaper_forms",
        "ECONOMIES=studies.presets:CHEAPER_FORMS",
    ],
    "studies.trainers": ["_compat.studies"],
}
