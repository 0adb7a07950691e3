"""The tiny runs, and the tiny comparison, that stand for what users have stored.

Run as a script in a release, it records them for `test_stored_runs.py`. It needs the `rl` extra:

    git worktree add ../release COMMIT
    PYTHONPATH=../release:tests python tests/release/released.py tests/release/COMMIT
"""

import contextlib
import json
import pathlib
import shutil
import sys
import tempfile

import checkpoints
import jax
import numpy as np

from ed_jax import rl, storage, studies, training

STORED_STEP, RESUMED_STEP = 2, 4
_SHORT = {
    "train.steps": STORED_STEP, "optimizer.learning_rate": 0.01, "measure.num_paths": 0,
    "log.every": 1, "log.tensorboard": False, "checkpoint.keep": 1, "ed.weight": 1.0,
}  # fmt: skip
_SUPERVISED = _SHORT | {"train.batch_size": 8, "optimizer.warmup_steps": 0}
RUNS = {
    "batch_norm": ("digits_vit", _SUPERVISED | {
        "model.name": "resnet", "model.width": 4, "model.stages": (1,), "sam.rho": 0.05,
        "mixup.alpha": 1.0, "jacobian.weight": 0.01, "augment.pad": 1,
    }),
    "text": ("glue_bert", _SUPERVISED | {
        "model.pretrained": "bert", "data.path": "reviews.csv", "data.max_length": 8,
    }),
    "table": ("tabular", _SUPERVISED | {
        "data.path": "prices.csv", "task": "regression", "model.width": 8,
    }),
    "policy": ("cartpole_ppo", _SHORT | {
        "model.width": 8, "env.num_envs": 4, "ppo.rollout_length": 16, "ppo.minibatches": 2,
        "ppo.epochs": 1, "ed.num_paths": 4, "eval.episodes": 2,
    }),
}  # fmt: skip


def write_inputs():
    """The runs' tables and a random BERT, in the working directory."""
    rows = [
        f"{i * 37 % 59 / 4},{['red', 'blue'][i % 3 > 0]},{i * 37 % 59 + 0.5}" for i in range(60)
    ]
    pathlib.Path("prices.csv").write_text("\n".join(["size,colour,target", *rows]))
    words = ["bad", "good"]
    rows = [f"{'a ' * (i % 4)}{words[i % 3 > 0]},{words[i % 3 > 0]}" for i in range(60)]
    pathlib.Path("reviews.csv").write_text("\n".join(["text,label", *rows]))
    bert = checkpoints.references()["bert_tiny"]
    shapes = {
        name: [8 if size == 512 else size for size in shape]
        for name, shape in bert["shapes"].items()
        if ".layer.1." not in name
    }
    config = bert["config"] | {"max_position_embeddings": 8, "num_hidden_layers": 1}
    checkpoints.write_model(pathlib.Path("bert"), {"shapes": shapes, "config": config})


def train(name, workdir, steps=STORED_STEP, **keys):
    base, overrides = RUNS[name]
    config = training.override(
        training.load_config(base), overrides | keys | {"train.steps": steps}
    )
    trainer = rl if name == "policy" else training
    return trainer.train_and_evaluate(config, workdir, progress=False)


def outputs(name, workdir):
    """The logits of a run's last checkpoint on fixed inputs."""
    rng = np.random.RandomState(0)
    if name == "policy":
        run = rl.load_policy(workdir)
        variables, inputs = run.params, rng.normal(size=(3, 4)).astype(np.float32)
    else:
        run = training.load_run(workdir)
        pixels = rng.randint(256, size=(3, 8, 8, 1), dtype=np.uint8)
        own = {"text": ["a good", "bad a"], "table": {"size": [1, 9.5], "colour": ["red", "blue"]}}
        variables, inputs = run.variables, own.get(name, pixels)
    return np.asarray(jax.jit(run.apply)(variables, run.preprocess(inputs))).tolist()


def compare(workdir):
    """ED against one rival on the table, with two trials and two seeds each."""
    base, overrides = RUNS["table"]
    config = training.override(training.load_config(base), overrides)
    budget = {"folds": 1, "trials": 2, "seeds": 2}
    return studies.compare(
        config=config, workdir=workdir, rivals=["weight_decay"], progress=False, **budget
    )


def archive(folder, name, scratch):
    for marker in pathlib.Path(folder).rglob("commit_success.txt"):  # Orbax notes its path.
        marker.write_text(marker.read_text().replace(f"{scratch}/", ""))
    for picture in pathlib.Path(folder).rglob("*.png"):
        picture.unlink()
    shutil.make_archive(str(name), "zip", folder)


def record_comparison(out):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_inputs()
        compare("compared")
        report = pathlib.Path("compared/comparison.json")  # It notes its folder's path.
        storage.write_own(
            storage.as_path("compared"),
            {report.name: report.read_text().replace(f"{scratch}/", "")},
        )
        archive("compared", out / "comparison", scratch)


def record_runs(out):
    expected = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_inputs()
        for name in RUNS:
            train(name, None)
            (made,) = pathlib.Path("runs").iterdir()
            stored = shutil.copytree(made, f"stored/{name}")
            train(name, made, RESUMED_STEP)
            expected[name] = {
                "folder": made.name,
                "stored": outputs(name, stored),
                "resumed": outputs(name, made),
            }
            shutil.rmtree(made)
        archive("stored", out / "runs", scratch)
    (out / "runs.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    record_runs(folder)
    record_comparison(folder)
