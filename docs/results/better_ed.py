"""Forms of ED that were tried against the best tuned rival, and are not in the product.

    python docs/results/better_ed.py cnn_1000 cnn_noisy
    python docs/results/better_ed.py cnn_4000 mlp digits --forms "smoothed anchors and labels"
    python docs/results/better_ed.py cifar10n --forms "margin form" --cifar10=DIR --worst=labels.npz

Run it in a checkout, after `experiments.when_to_use`, whose runs and budgets it shares.
"""

import argparse
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ed_jax.experiments import command, when_to_use

import ed_jax
from ed_jax import storage
from ed_jax.analysis import tables
from ed_jax.models.cnn import windows


def _penalty(context: Any, targets: Any = None, **parts: Any) -> jax.Array:
    targets = context.targets if targets is None else targets
    config = ed_jax.EDConfig(**parts)
    return ed_jax.ed_penalty(context.f, context.inputs, context.key, targets=targets, config=config)


def smoothed(context: Any) -> jax.Array:
    """Anchors that are smoothed by 0.6."""
    return _penalty(context, context.task.training_targets(context.targets, 0.6))


def slerp(x1: jax.Array, x2: jax.Array, alphas: jax.Array) -> jax.Array:
    """A path on the sphere."""
    turn = jnp.arccos(optax.cosine_similarity(x1.ravel(), x2.ravel()).clip(-1, 1)) / jnp.pi
    shares = [t * jnp.sinc(t * turn) / jnp.sinc(turn) for t in (alphas, 1 - alphas)]
    return jnp.tensordot(shares[0], x1, 0) + jnp.tensordot(shares[1], x2, 0)


def hidden(context: Any) -> jax.Array:
    """Paths after the CNN's first layer."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ context.params[name]["kernel"] + context.params[name]["bias"]

    def above(h: jax.Array) -> jax.Array:
        for i in (1, 2):
            h = jax.nn.relu(dense(f"convolution_{i}", windows(h, 3)))
        return dense("head", h.reshape(len(h), -1))

    below = jax.nn.relu(dense("convolution_0", windows(context.inputs[..., None], 5)))
    return ed_jax.ed_penalty(above, below, context.key, targets=context.targets)


def over_margin(context: Any) -> jax.Array:
    """The ranking form: ED of the centred logits, over their mean margin."""

    def centred(logits: jax.Array) -> jax.Array:
        return logits - logits.mean(axis=1, keepdims=True)

    options: Any = {"config": ed_jax.EDConfig(output="raw", pca_dim=0)}
    options["outputs"] = centred(context.outputs)
    ed = ed_jax.ed_penalty(lambda x: centred(context.f(x)), context.inputs, context.key, **options)
    top = jax.lax.top_k(context.outputs, 2)[0]
    return ed / jnp.maximum((top[:, 0] - top[:, 1]).mean(), 1e-6)  # A ViT's head starts at 0.


FORMS = {
    "smoothed anchors": smoothed,
    "across classes": {"ed.pairs": "across_classes"},
    "k²": lambda context: _penalty(context, weights=lambda k: k**2),
    "slerp": lambda context: _penalty(context, path=slerp),
    "hidden layer": hidden,
    "margin form": over_margin,
}
BOTH = "smoothed anchors and labels"


def main(argv: command.Argv) -> None:
    """Writes a CSV file for each problem."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=when_to_use.PROBLEMS)
    parser.add_argument("--forms", nargs="+", default=[*FORMS, BOTH])
    parser.add_argument("--cifar10")
    parser.add_argument("--worst")
    parser.add_argument("--workdir", default="runs/when_to_use", type=pathlib.Path)
    flags = parser.parse_args(argv)
    command.set_up_process(study=True)
    for name in flags.problems:
        folder = flags.workdir / name
        data = when_to_use.data_keys(name, flags.cifar10, flags.worst, flags.workdir)
        rows, rival = when_to_use.contest(name, folder, data)
        options: Any = {"rivals": [], "trials": len(rows["ed"]["trials"])}
        forms = {form: FORMS[form] for form in flags.forms if form != BOTH}
        found = when_to_use.tuned(name, folder, data, methods=forms, **options)
        if BOTH in flags.forms:
            keys = data | {"train.label_smoothing": 0.6}
            found[BOTH] = when_to_use.tuned(
                name, folder, keys, methods={BOTH: smoothed}, **options
            )[BOTH]
        lines = [when_to_use.summary(found[x], rows["baseline"], rows[rival]) for x in flags.forms]
        storage.write_own(
            storage.as_path(flags.workdir), {f"{name}_forms.csv": tables.to_csv(lines)}
        )


if __name__ == "__main__":
    command.run(main)
