"""`make test-device`: whether all is well on the device that JAX finds. It needs no data.

On a CPU the models are cut down, so that CI can keep it working.
"""

import functools
import pathlib
import sys
import tempfile
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import reference

import ed_jax
from ed_jax import models
from ed_jax.models.attention import choose_attention

# Run as a script, this file has only its own folder on the path, and not `experiments/`.
sys.path.append(str(pathlib.Path(__file__).resolve().parents[1]))

DEVICE = jax.devices()[0]
ON_CPU = DEVICE.platform == "cpu"
SHALLOW = {"model.depth": 1, "model.width": 48, "model.num_heads": 2}
# For each family, what a CPU changes in its config.
FAMILIES = {
    "imagenet_vits": SHALLOW | {"data.image_size": 32},
    "cifar10_resnet18": {"model.width": 4},
    "clip_imagenet": {"data.image_size": 32},
    "glue_bert": {},
    "grokking": SHALLOW,
    "tabular": {},
}
SHORT = {"train.steps": 4, "log.every": 1, "eval.every": 2, "checkpoint.every": 2}
SHORT |= {"measure.num_paths": 2, "measure.num_nodes": 8, "measure.degree": 3}
SHORT |= {"log.tensorboard": False}


class SkipError(Exception):
    pass


def vit_s():
    """Times a ViT-S step with and without ED. It runs first, so the peak of memory is its own."""
    from ed_jax import training
    from experiments.benchmarks import steps, timing

    config = training.override(steps.sized("imagenet_vits"), SHALLOW if ON_CPU else {})
    contenders = {"ED": steps.bare_step(training.override(config, {"ed.weight": 1.0}))}
    _, metrics = jax.block_until_ready(contenders["ED"].run())
    assert np.isfinite(metrics["loss"]), "the loss is not finite"
    assert metrics["ed_penalty"] >= 0
    peak = (DEVICE.memory_stats() or {}).get("peak_bytes_in_use")
    contenders["plain"] = steps.bare_step(config)
    times = timing.race(contenders, timing.RaceLength())
    plain_ms = 1e3 * np.median(times["plain"])
    ed_ms = 1e3 * np.median(times["ED"])
    model_note = ", one narrow block" if ON_CPU else ""
    peak_text = f"{peak / 2**30:.2f} GiB" if peak else "unknown"
    return (
        f"batch {config.train.batch_size}{model_note}: "
        f"{plain_ms:.1f} ms, with ED {ed_ms:.1f} ({1 - plain_ms / ed_ms:.0%} of it); "
        f"peak {peak_text}, planned {contenders['ED'].buffers_mib / 2**10:.2f} GiB"
    )


def against_float64(nodes, degree, dtype):
    """Compares `path_ed` and its gradient with the plain reference in float64."""
    rng = np.random.default_rng(nodes)
    alphas = np.float32([reference.cosine_nodes(rng, nodes) for _ in range(4)])
    waves = np.sin(rng.uniform(1, 6, (4, 1, 10)) * alphas[..., None] + rng.normal(size=(4, 1, 10)))
    noise = rng.normal(0, 0.3, waves.shape)  # No coefficient lies at the kink of its size.
    outputs = jnp.asarray(reference.softmax(3 * waves + noise), dtype)
    ours = jax.value_and_grad(lambda a, y: ed_jax.path_ed(a, y, degree=degree), 1)
    values, gradients = jax.jit(jax.vmap(ours))(alphas, outputs)
    errors = []
    for a, y, value, gradient in zip(alphas, np.float64(outputs), values, gradients, strict=True):
        exact = functools.partial(reference.path_ed, a, degree=degree)
        slope = reference.gradient(exact, y, step=1e-8)
        missed = np.linalg.norm(np.float64(gradient) - slope) / np.linalg.norm(slope)
        errors.append((abs(float(value) / exact(y) - 1), missed))
    value, gradient = np.max(errors, axis=0)
    text = f"value off by {value:.0e}, gradient by {gradient:.0e}"
    assert value < 1e-4, text
    assert gradient < (1e-2 if dtype == "bfloat16" else 1e-3), text  # It is rounded as its input.
    return text


def fused_attention(name):
    """Compares a model's outputs and gradients under cuDNN's attention and under XLA's."""
    rng = np.random.default_rng(0)
    sizes = {"width": 128, "depth": 2, "num_heads": 2, "dtype": jnp.bfloat16}
    ids = rng.integers(9, size=(4, 16))
    kept = np.arange(16) < np.array([[16], [3], [8], [11]])
    images = rng.normal(size=(4, 28, 28, 3))
    model, x = {
        "ViT": (models.ViT(3, patch_size=2, pool="token", **sizes), images),
        "BERT": (models.Bert(3, 9, 16, mlp_dim=64, **sizes), np.stack([ids, 0 * ids, kept], 1)),
        "transformer": (models.Transformer(3, 9, **sizes), ids),
    }[name]
    if choose_attention("auto", model, DEVICE) != "cudnn":
        raise SkipError("cuDNN's kernel needs an A100 or later")
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda s: rng.normal(size=s.shape).astype("f4") / 8, shapes)

    def passes(attention):
        outputs, pull_back = jax.vjp(
            lambda v: model.clone(attention=attention).apply(v, x), variables
        )
        return outputs, pull_back(jnp.ones_like(outputs))

    fused, plain = (jax.jit(passes, static_argnums=0)(kind) for kind in ("cudnn", "xla"))
    errors = [
        float(optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(b))
        for a, b in zip(fused, plain, strict=True)
    ]
    text = "outputs off by {:.0e}, gradients by {:.0e}".format(*errors)
    assert all(error < 0.06 for error in errors), text
    return text


def stopped_and_resumed(train, config, folder):
    from ed_jax.runs.log import read_metrics

    first = train(config, folder, progress=False, callbacks=[lambda step, row: True])
    last = train(config, folder, progress=False)
    rows = read_metrics(folder)
    assert (first["step"], last["step"]) == (2, 4)
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert all(np.isfinite(row["loss"]) for row in rows), "the loss is not finite"
    assert np.isfinite(last["ed"]), "the measured ED is not finite"
    assert rows[-1]["ed_penalty"] > 0, "the penalty is 0"
    return f"4 steps, resumed at 2; measured ED {last['ed']:.3g}"


def family(name, folder):
    """Trains a shipped config on synthetic data for a few steps, with ED and SAM."""
    from ed_jax import training

    keys = {"data.name": "synthetic", "data.num_classes": 10, "data.extra_tests": ""}
    keys |= {"train.batch_size": 8 * jax.device_count(), "ed.weight": 1.0}
    keys |= {"optimizer.warmup_steps": 0, "eval.batch_size": keys["train.batch_size"]}
    keys |= {"sam.rho": 0.05, "measure.predictors": "off", "data.workers": 0 if ON_CPU else 2}
    if name in ("clip_imagenet", "glue_bert"):  # Small random weights, in the published layout.
        import checkpoints
        import tokenizers  # noqa: F401

        kind = "clip_tiny" if "clip" in name else "bert_tiny"
        (folder / "names.txt").write_text("\n".join("abcdefghij"))
        keys |= {"model.pretrained": checkpoints.write(folder / kind, kind), "data.max_length": 16}
        keys |= {"data.class_names": folder / "names.txt", "eval.interpolation_steps": 0}
    if ON_CPU:
        keys |= FAMILIES[name]
    config = training.override(training.load_config(name), SHORT | keys)
    return stopped_and_resumed(training.train_and_evaluate, config, folder / name)


def ppo(folder):
    import envpool  # noqa: F401

    from ed_jax import rl, training

    config = training.override(training.load_config("cartpole_ppo"), SHORT | {"eval.episodes": 4})
    return stopped_and_resumed(rl.train_and_evaluate, config, folder / "ppo")


def outcome(check):
    try:
        return "ok", check()
    except SkipError as reason:
        return "skipped", str(reason)
    except ModuleNotFoundError as error:
        if not error.name.startswith(("ed_jax", "experiments")):
            return "skipped", f"{error.name} is not installed"
        raise


def all_checks(folder):
    checks = {"ViT-S step": vit_s}
    for nodes, degree in (4, 3), (15, 7), (200, 40):
        for dtype in "float32", "bfloat16":
            checks[f"ED, r={nodes}, {dtype}"] = functools.partial(
                against_float64, nodes, degree, dtype
            )
    for name in "ViT", "BERT", "transformer":
        checks[f"Fused attention, {name}"] = functools.partial(fused_attention, name)
    checks |= {f"{name}, ED and SAM": functools.partial(family, name, folder) for name in FAMILIES}
    checks["cartpole_ppo, ED"] = functools.partial(ppo, folder)
    return checks


def main(folder):
    """Runs the checks, prints their table, and returns whether any failed."""
    rows = []
    for name, check in all_checks(folder).items():
        print(f"{name} ...", file=sys.stderr, flush=True)
        start = time.monotonic()
        try:
            verdict, text = outcome(check)
        except Exception as error:
            traceback.print_exc()
            verdict = "FAILED"
            text = " ".join(f"{type(error).__name__}: {error}".split())[:150]
        rows.append((name, verdict, f"{time.monotonic() - start:.0f}", text))
    devices = f"{jax.device_count()} × {DEVICE.device_kind}"
    print(f"\ned_jax {ed_jax.__version__}, jax {jax.__version__}, {devices}\n")
    for row in ("Check", "Result", "s", "Figures"), ("-" * 30, "-" * 7, "---", "---"), *rows:
        print("| {:30} | {:7} | {:>3} | {} |".format(*row))
    return any(verdict == "FAILED" for _, verdict, *_ in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(pathlib.Path(scratch)))
