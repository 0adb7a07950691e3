"""The docs' examples run, and their links lead somewhere."""

import re
import runpy

import jax
import pytest
from helpers import ROOT

from ed_jax import training
from ed_jax.studies.design import build_study

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_examples_of_the_api_and_the_readme(tmp_path, monkeypatch, one_device):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples("docs/api.md"):
        exec(example, names)
    assert names["results"]["test_accuracy"] > 0.8
    assert names["result"].stderr <= 0.05 * names["result"].mean

    for page in ("README.md", "docs/performance.md"):
        exec("\n".join(examples(page)), names)
        gradient = jax.jit(jax.grad(names.pop("loss_fn")))
        grads = gradient(*(names[k] for k in ("params", "x", "y", "key")))
        assert all(leaf.any() for leaf in jax.tree.leaves(grads))


@pytest.mark.thorough
def test_each_variant_of_the_method_is_short_and_changes_the_number():
    start, *variants = examples("docs/variants.md")
    exec(start, names := {})
    for variant in variants:
        exec(variant, own := dict(names))
        assert len([line for line in variant.splitlines() if line]) <= 5
        assert own["ed"].mean > 0 and abs(own["ed"].mean / names["ed"].mean - 1) > 0.02
    assert len(variants) >= 4


def test_the_example_configs(tmp_path):
    def load(page):
        (tmp_path / "mine.py").write_text(examples(page)[0])
        return training.load_config(tmp_path / "mine.py")

    assert load("docs/configs.md").augment.flip
    study = build_study(load("docs/studies.md"))
    assert [len(study.candidates(variant)) for variant in study.variants] == [3, 3]


@pytest.mark.slow
def test_the_example_of_compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples("docs/compare.md")), names := {})
    assert [row["method"] for row in names["mine"]["rows"]][-2:] == ["squared", "r = 15"]
    assert names["found"]["rows"][0]["mean"] > 0.9 and names["found"]["runs"] == 12


@pytest.mark.thorough
def test_the_example_of_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples("docs/reading.md")[0], names := {})
    assert (tmp_path / "report.html").exists() and names["page"].readings[0].paths


def test_the_page_of_keys_is_up_to_date():
    assert (ROOT / "docs/keys.md").read_text() == runpy.run_path(str(ROOT / "docs/keys.py"))[
        "page"
    ](), "run: make keys"


@pytest.mark.thorough
def test_the_examples_of_your_own_parts(tmp_path, monkeypatch, one_device):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples("docs/your_own.md"):
        exec(example, names)
    assert names["results"]["test_accuracy"] > 0.9 and len(names["study"]["rows"]) == 2
    assert names["streamed"]["test_accuracy"] > 0.9
    assert names["regression"]["test_mae"] < 0.5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
