"""Describes the code at hand, and the tiny runs that stand for what users have stored.

Run as a script in a release, it records both for `test_promises.py`. It needs the `rl` extra:

    git worktree add ../release COMMIT
    PYTHONPATH=../release:tests python tests/release/released.py tests/release/COMMIT
"""

import contextlib
import importlib
import inspect
import io
import json
import pathlib
import re
import shutil
import sys
import tempfile

import checkpoints
import jax
import numpy as np

import ed_jax
from ed_jax import rl, training

COMMANDS = ("train", "measure", "sweep", "demo", "prepare", "benchmark")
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
    "policy": ("cartpole_ppo", _SHORT | {
        "model.width": 8, "env.num_envs": 4, "ppo.rollout_length": 16, "ppo.minibatches": 2,
        "ppo.epochs": 1, "ed.num_paths": 4, "eval.episodes": 2,
    }),
}  # fmt: skip


def write_text_inputs():
    """The text run's table and its random BERT, in the working directory."""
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


def train(name, workdir, steps=STORED_STEP):
    base, overrides = RUNS[name]
    config = training.override(training.load_config(base), overrides | {"train.steps": steps})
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
        variables, inputs = run.variables, ["a good", "bad a"] if name == "text" else pixels
    return np.asarray(jax.jit(run.apply)(variables, run.preprocess(inputs))).tolist()


def signature(value):
    """Parameters as they are written, without types: `a`, `b=1`, `*`, `**rest`."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    words = []
    for p in found:
        if p.name in ("parent", "name") and hasattr(value, "setup"):  # Flax appends these two.
            continue
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        plain = isinstance(p.default, str | int | float | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        words.append(stars + p.name + default)
    return words


def public_names():
    root, names = pathlib.Path(ed_jax.__file__).parents[1], {}
    for file in sorted((root / "ed_jax").rglob("*.py")):
        path = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if "._" in path:
            continue
        module = importlib.import_module(path)
        listed = {*re.findall(r"(?m)^[A-Z][A-Z_0-9]*\b", file.read_text("utf-8"))}
        listed.update(getattr(module, "__all__", ()))
        for name, value in vars(module).items():
            own = callable(value) and getattr(value, "__module__", None) == path
            if name.startswith("_") or not (own or name in listed):
                continue
            names[f"{path}:{name}"] = signature(value)
            for member, item in vars(value).items() if own and inspect.isclass(value) else ():
                method = inspect.isfunction(item) or isinstance(item, property | classmethod)
                if method and not member.startswith("_"):
                    names[f"{path}:{name}.{member}"] = signature(getattr(value, member))
    return names


def leaves(tree, prefix=""):
    """A nested dict's values under dotted keys, as JSON holds them."""
    flat = {}
    for key, value in tree.items():
        nested = isinstance(value, dict)
        flat |= leaves(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return json.loads(json.dumps(flat))


def defaults():
    return {t.__name__: leaves(t.default_config().to_dict()) for t in (training, rl)}


def shipped_configs():
    folder = pathlib.Path(ed_jax.__file__).parents[1] / "configs"
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("[a-z]*.py"))


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        importlib.import_module(f"experiments.{command}").main(["--help"])
    return sorted(set(re.findall(r"--\w+", out.getvalue())))


def write_lines(path, sections):
    """JSON with one entry on each line."""
    parts = (
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for title, entries in sections.items()
    )
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def record(out):
    out.mkdir(parents=True, exist_ok=True)
    expected = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_text_inputs()
        for name in RUNS:
            train(name, None)
            (made,) = pathlib.Path("runs").iterdir()
            (made / "curves.png").unlink(missing_ok=True)
            stored = shutil.copytree(made, f"stored/{name}")
            train(name, made, RESUMED_STEP)
            expected[name] = {
                "folder": made.name,
                "stored": outputs(name, stored),
                "resumed": outputs(name, made),
            }
            shutil.rmtree(made)
        for marker in pathlib.Path("stored").rglob("commit_success.txt"):  # Orbax notes its path.
            marker.write_text(marker.read_text().replace(f"{scratch}/", ""))
        shutil.make_archive(str(out / "runs"), "zip", "stored")
    write_lines(
        out / "interface.json",
        {
            "names": public_names(),
            "defaults": defaults(),
            "configs": {"files": shipped_configs()},
            "flags": {command: flags(command) for command in COMMANDS},
            "runs": expected,
        },
    )


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]).absolute())
