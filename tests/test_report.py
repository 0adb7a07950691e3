"""The ranking form, and the page that explains a measurement."""

import base64
import html.parser
import json
import re
import subprocess
import sys
import xml.etree.ElementTree as ET

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import tiny_config

import ed_jax
from ed_jax import EDConfig, InputError, measures, training
from experiments import cli

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, W1, W2 = (RNG.normal(size=shape).astype("f") for shape in ((60, 16), (16, 12), (12, 4)))
RANKING, SMALL = EDConfig.for_ranking(num_paths=24), EDConfig(num_paths=24, num_nodes=16, degree=6)


def net(scale, x):
    return scale * (jnp.tanh(x @ W1) @ W2)


def ranked(f, config=RANKING, **options):
    return ed_jax.estimate_ed(f, 1.0, X, KEY, config=config, **options)


def test_the_ranking_form_is_the_ed_of_centred_logits_over_the_mean_margin():
    found = ranked(net, EDConfig.for_ranking(num_paths=24, nodes="uniform"))
    alphas, eds, margins = np.linspace(0, 1, 32)[:, None], [], []
    for first, second in found.pairs:
        logits = np.tanh((alphas * X[first] + (1 - alphas) * X[second]) @ W1) @ W2
        centred = logits - logits.mean(axis=1, keepdims=True)
        c = np.polynomial.chebyshev.chebfit(2 * alphas[:, 0] - 1, centred, 12)
        eds.append(np.arange(13) @ np.abs(c).mean(axis=1))
        margins.append(np.diff(np.sort(logits[[0, -1]]))[:, -1].mean())
    np.testing.assert_allclose(found.per_path, eds / np.mean(margins), rtol=1e-3)
    draws = RNG.integers(24, size=(4000, 24))
    resampled = np.array(eds)[draws].mean(axis=1) / np.array(margins)[draws].mean(axis=1)
    assert float(found.stderr) == pytest.approx(resampled.std(), rel=0.15)
    assert (found - found._replace(mean=found.mean * 2, per_path=found.per_path * 2)).stderr == (
        pytest.approx(float(found.stderr), rel=1e-4)
    )


@pytest.mark.thorough_except("small")
@pytest.mark.parametrize(
    "changed",
    [
        pytest.param(lambda s, x: net(1e-3, x) + 0.5, id="small"),
        pytest.param(lambda s, x: net(1e4, x) - 3e4, id="large"),
        pytest.param(lambda s, x: net(s, x) + jnp.sin(9 * x[:, :1]), id="shifted by the input"),
        pytest.param(lambda s, x: jax.nn.log_softmax(net(7, x)), id="log-probabilities"),
    ],
)
def test_scaling_and_shifting_the_logits_changes_nothing(changed):
    np.testing.assert_allclose(ranked(changed).per_path, ranked(net).per_path, rtol=2e-3)


@pytest.mark.thorough
def test_one_logit_is_two_and_regression_has_a_unit_of_its_own():
    two = ranked(lambda s, x: net(s, x)[:, :2])
    for output in ("softmax", "sigmoid"):
        config = EDConfig.for_ranking(num_paths=24, output=output)
        one = ranked(lambda s, x: net(5, x)[:, 1] - net(5, x)[:, 0], config)
        np.testing.assert_allclose(one.per_path, two.per_path, rtol=1e-3)
    raw = EDConfig.for_ranking(num_paths=24, output="raw")
    bent = ranked(lambda s, x: net(s, x)[:, 0], raw)
    assert float(ranked(lambda s, x: net(40, x)[:, 0] + 900, raw)) == pytest.approx(
        float(bent), 1e-3
    )
    assert float(ranked(lambda s, x: x @ W1 + 3, raw)) == pytest.approx(1, abs=0.01) != float(bent)
    assert float(ranked(lambda s, x: 0 * x, raw)) == 0


@pytest.mark.thorough
def test_what_the_ranking_form_refuses():
    for probabilities in (jax.nn.softmax, lambda z: jax.nn.sigmoid(z[:, 0])):
        with pytest.raises(InputError, match="already probabilities"):
            ranked(lambda s, x, last=probabilities: last(net(s, x)))
    with pytest.raises(InputError, match="no margin"):
        ranked(lambda s, x: jnp.tile(net(s, x), 2))
    with pytest.raises(InputError, match="for measuring"):
        ed_jax.ed_penalty(lambda x: net(1, x), X, KEY, config=RANKING)
    with pytest.raises(InputError, match="choose one"):
        EDConfig.for_ranking(normalize=True)


def test_few_models_and_perfect_orders_get_no_interval():
    for count in (3, 9, 20):
        value, low, high = measures.kendall(range(count), range(count))
        assert value == pytest.approx(1) and np.isnan([low, high]).all()
    assert np.isnan(measures.pearson([1, 2, 3, 4], [1, 3, 2, 4]).low)


class Page(html.parser.HTMLParser):
    """The tags, the text, and each figure's own text."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.figures = set(), "", []
        self.feed(source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, value in attributes:
            assert not name.startswith("on") and name != "href"
            if name == "src":
                svg = base64.b64decode(value.removeprefix("data:image/svg+xml;base64,"))
                self.figures.append(ET.fromstring(svg))

    def handle_data(self, data):
        self.text += data

    def drawn(self, tag):
        return [x for figure in self.figures for x in figure.iter() if x.tag.endswith(f"}}{tag}")]


def report(f, data=X, **options):
    found = ed_jax.report(f, 1.0, data, KEY, **{"config": SMALL, "progress": False} | options)
    return found, Page(found.html)


def test_the_page_has_the_numbers_and_keeps_names_as_text(tmp_path):
    def layered(scale, x):
        return {"<i>in</i>": x @ W1, "logits": net(scale, x), "hidden": jnp.tanh(x @ W1)}

    names = ["<script>x</script>", r"$\bad$ & 猫", "_a\x07", '"><b>']
    frame, labels = pd.DataFrame(X).add_prefix("<u>{{ 7 * 7 }}"), np.arange(60) % 4
    history = [{"step": 1, "ed": 2.0}, {"step": 2}, {"step": 3, "ed": 1.0}]
    options = {"labels": labels, "class_names": names, "history": history, "title": "<h5>"}
    found, page = report(layered, frame, **options)
    (reading,), expected = found.readings, ranked(net, SMALL)
    np.testing.assert_allclose(reading.estimate.per_path, expected.per_path, rtol=1e-3)
    np.testing.assert_allclose(reading.by_class.mean, expected.by_class(labels).mean, rtol=1e-3)
    assert float(reading.layers["<i>in</i>"]) == pytest.approx(1, abs=0.03)
    worst = reading.paths[0]
    assert worst.rows[::-1] == tuple(expected.pairs[expected.per_path.argmax()])
    ends = jax.nn.softmax(net(1, X[list(worst.rows)]))
    np.testing.assert_allclose(worst.outputs[[0, -1]], ends, atol=1e-5)

    assert not page.tags & {"script", "i", "u", "h5", "link"} and not page.drawn("script")
    for text in (f"{expected.mean:.3g}", "not converged", "By layer", "Over training", "<h5>"):
        assert text in page.text
    assert names[0] in page.text and names[1] in page.text and "<u>{{ 7 * 7 }}" in page.text
    assert {*names[:2], "<i>in</i>"} <= {x.text for x in page.drawn("text")}
    assert "<html" not in found._repr_html_() and found._repr_html_().strip() in found.html

    found.save(tmp_path / "report.html")
    found.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8") == found.html
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        found.save(tmp_path / "mine.html")


@pytest.mark.thorough
def test_the_page_names_its_output_and_never_chooses_it_by_order():
    def layered(scale, x):
        hidden = jnp.tanh(x @ W1)
        return {"a_hidden": hidden, "class_scores": hidden @ W2, "z_input": x}

    expected = ranked(net, SMALL).per_path
    for model in (layered, jax.jit(layered)):
        result, page = report(model)
        np.testing.assert_allclose(result.readings[0].estimate.per_path, expected, rtol=1e-3)
        assert "output class_scores" in page.text
    with pytest.raises(InputError, match="output_name="):
        report(layered, on_host=True)
    with pytest.raises(InputError, match="'scores', but the model returns"):
        report(layered, output_name="scores")
    assert "output a_hidden" in report(layered, on_host=True, output_name="a_hidden")[1].text


@pytest.mark.thorough
def test_a_linear_model_on_the_host_is_its_own_scale_and_its_images_are_shown():
    def linear(_, x):
        assert isinstance(x, np.ndarray)
        return x @ W1[:, :3]

    found, page = report(linear, on_host=True, image_shape=(4, 4))
    (reading,) = found.readings
    np.testing.assert_allclose(reading.linear.per_path, reading.estimate.per_path, rtol=1e-3)
    assert "1.00 times" in page.text and "predicted classes" in page.text
    # Above each of three paths, seven square blends are drawn as one strip.
    shapes = [float(x.get("width")) / float(x.get("height")) for x in page.drawn("image")]
    assert sum(shape == pytest.approx(7.4, abs=0.5) for shape in shapes) == 3


@pytest.mark.thorough
def test_a_thousand_classes_of_large_pictures_make_a_small_page():
    images, weights = RNG.random((40, 3, 224, 224), "f"), RNG.normal(size=(224, 1000)).astype("f")
    names = [f"a rather long name for the class numbered {i}" for i in range(1000)]
    options = {"class_names": names, "labels": np.arange(40) * 25, "chunk_size": 32}
    found, page = report(lambda s, x: x[:, 0, 0] @ weights, images, **options)
    assert len(found.html) < 5e6 and page.drawn("image") and "By pair of" not in page.text
    assert len(re.findall("a rather long", page.text)) == 2 * (10 + 3)


@pytest.mark.thorough
@pytest.mark.parametrize("output", ["raw", "sigmoid"])
def test_single_outputs(output):
    config = EDConfig(num_paths=8, num_nodes=8, output=output)
    found, page = report(
        lambda s, x: (x @ (W1[:, :1] / 99) + np.full((1, 1), 0.5))[:, 0], config=config
    )
    assert "1.00 times" in page.text and found.readings[0].by_class is None
    with pytest.raises(InputError, match="For regression"):
        report(net, labels=X[:, 0])


@pytest.mark.thorough
def test_positions_context_and_embeddings():
    tokens, mask = (
        RNG.integers(16, size=(20, 5)),
        np.arange(5)[None] < 2 + np.arange(20)[:, None] % 3,
    )
    options = {"embed": lambda s, ids: jnp.asarray(X)[ids], "where": mask, "context": mask}
    found, _ = report(lambda s, h, mask: (h @ W1) * mask[..., None], tokens, **options)
    (reading,) = found.readings
    assert float(reading.linear) == pytest.approx(float(reading.estimate), rel=1e-3)
    assert reading.paths[0].outputs.shape == (96, 12) and not reading.paths[0].columns


@pytest.mark.thorough
def test_the_command_ranks_only_runs_that_have_fitted_alike(tmp_path, capsys, one_device):
    keys = {"ed.weight": 0, "model.width": 64, "train.steps": 300, "eval.every": 150}
    keys |= {"checkpoint.every": 0, "log.every": 150, "optimizer.weight_decay": 0}
    runs = {
        "<a>": {},
        "b": {"seed": 1},
        "c": {"seed": 2},
        "slow": {"optimizer.learning_rate": 1e-5},
    }
    for name, own in runs.items():
        training.train_and_evaluate(tiny_config(keys | own), tmp_path / name, progress=False)

    def measure(*names):
        folders = (str(tmp_path / name) for name in names)
        cli.dispatch(["measure", f"--out={tmp_path / 'out'}", "--workdir", *folders])
        return capsys.readouterr().out, Page((tmp_path / "out/report.html").read_text("utf-8"))

    printed, page = measure("<a>", "b", "c")
    records = json.loads((tmp_path / "out/measurements.json").read_text())
    order = [r["model"] for r in sorted(records, key=lambda record: record["ed_ranking"])]
    assert sorted(order, key=page.text.index) == order and "have fitted alike" in printed
    assert "a" not in page.tags and "Over training" in page.text and "[1.00, 1.00]" not in printed
    printed, page = measure("b", "slow")
    assert "have not fitted alike" in printed and "cannot be ranked" in page.text


@pytest.mark.slow
def test_the_report_is_imported_when_it_is_used():
    code = "import sys, ed_jax; assert 'jinja2' not in sys.modules; ed_jax.report"
    code += "; assert 'flax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
