"""A user's own model in bfloat16 trains to its end, and its ED is right or absent."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import tiny_config

from ed_jax import training

X = np.random.default_rng(0).normal(size=(120, 6)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
UNTRAINED = {"ed.weight": 0, "train.steps": 2, "optimizer.learning_rate": 1e-9}
MEASURE = {"measure.num_nodes": 200, "measure.degree": 40}


def train(folder, *layers):
    model, config = nn.Sequential(layers), tiny_config(UNTRAINED | MEASURE)
    return training.train_and_evaluate(config, folder, model=model, data=(X, Y), progress=False)


@pytest.mark.thorough
def test_its_ed_is_that_of_float32(tmp_path):
    narrow, wide = (
        train(tmp_path / dtype, nn.Dense(8, dtype=dtype), nn.gelu, nn.Dense(2, dtype=dtype))
        for dtype in ("bfloat16", "float32")
    )
    assert narrow["ed"] == pytest.approx(wide["ed"], rel=1e-3)


@pytest.mark.thorough
def test_rounding_that_cannot_be_undone_does_not_end_the_run(tmp_path):
    def opaque(x):
        bits = (x + 9).astype(jnp.bfloat16).view(jnp.uint16)
        return x + jax.lax.stop_gradient(bits.view(jnp.bfloat16) - x)

    with pytest.warns(UserWarning, match="ED was not measured"):
        results = train(tmp_path, nn.Dense(2), opaque)
    assert results["step"] == 2 and not np.isfinite(results["ed"] or np.nan)
