"""Every loop of docs/recipes.md runs, learns, and ends with a lower ED than without the penalty."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from helpers import ROOT

import ed_jax

INTRODUCTION, *SECTIONS = re.split(r"(?m)^## ", (ROOT / "docs/recipes.md").read_text())
RECIPES = {section.partition("\n")[0]: section for section in SECTIONS}
PYTORCH = RECIPES.pop("Measuring a PyTorch model")
TEXT = RECIPES.pop("Measuring a Hugging Face text model")
MEASURING = ed_jax.EDConfig.for_measuring()


@pytest.fixture(autouse=True)
def few_paths(monkeypatch):
    def briefly(measure, *arguments, config=MEASURING, **options):
        return measure(*arguments, config=dataclasses.replace(config, num_paths=32), **options)

    for name in ("estimate_ed", "measure_ed"):
        monkeypatch.setattr(ed_jax, name, functools.partial(briefly, getattr(ed_jax, name)))


def run(section, **changes):
    start, recipe = re.findall(r"```python\n(.*?)```", INTRODUCTION + section, re.DOTALL)
    names = {}
    exec(start, names)
    names.update(changes)
    exec(recipe, names)
    return names


@pytest.mark.thorough_except("Regression")
@pytest.mark.parametrize("title", RECIPES)
def test_the_penalty_lowers_the_measured_ed(title, monkeypatch):
    penalised = run(RECIPES[title])["result"]
    monkeypatch.setattr(ed_jax, "ed_penalty", lambda *arguments, **options: 0.0)
    plain = run(RECIPES[title])["result"]
    assert 0 < penalised.mean < 0.9 * plain.mean


@pytest.mark.thorough
def test_the_paths_leave_the_state_of_an_nnx_model_alone():
    keys = jax.random.split(jax.random.key(0), 1)
    names = run(RECIPES["NNX with BatchNorm and dropout"], keys=keys)
    fresh = names["nnx"].Linear(64, 64, rngs=names["nnx"].Rngs(0))
    expected = 0.1 * fresh(names["x"]).mean(axis=0)  # One update, from the task's batch.
    np.testing.assert_allclose(names["model"].layers[1].mean[...], expected, atol=1e-5)


@pytest.mark.slow
def test_a_pytorch_model_measures_as_its_twin_in_jax_does():
    pytest.importorskip("torch")
    names = run(PYTORCH)
    w1, b1, w2, b2 = (p.detach().numpy() for p in names["model"].parameters())

    def twin(_, x):
        return jax.nn.relu(x @ w1.T + b1[None]) @ w2.T + b2[None]

    expected = ed_jax.estimate_ed(twin, None, names["x"], names["keys"][0])
    np.testing.assert_allclose(names["result"].per_path, expected.per_path, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.download
def test_a_hugging_face_text_model_is_measured_on_the_host():
    pytest.importorskip("transformers")
    result = run(TEXT)["result"]
    assert result.mean > 1 + 3 * result.stderr  # A linear model has 1.
