"""The docs' examples run, and their links lead somewhere."""

import csv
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


def run(page):
    """Runs a page's examples one after another, and returns the names that they define."""
    names = {}
    exec("\n".join(examples(page)), names)
    return names


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.thorough
def test_the_readme_prints_what_it_says(tmp_path, capsys, one_device):
    run("README.md")
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "README.md").read_text()
    assert (tmp_path / "report.html").exists()


@pytest.mark.thorough
def test_the_guide_to_the_penalty():
    names = run("docs/penalty.md")
    arguments = [names[k] for k in ("params", "x", "y", "key")]
    for grads in (names["grads"], jax.jit(jax.grad(names["half_batch_loss"]))(*arguments)):
        assert all(leaf.any() for leaf in jax.tree.leaves(grads))


@pytest.mark.thorough
def test_the_guide_to_measuring(tmp_path):
    names = run("docs/measure.md")
    assert (tmp_path / "report.html").exists() and names["page"].readings[0].paths
    assert names["sure"].stderr <= 0.02 * names["sure"].mean
    assert float(names["by_layer"]["logits"]) == pytest.approx(float(names["result"]), rel=1e-3)


@pytest.mark.thorough
def test_the_example_of_a_run(one_device):
    names = run("docs/runs.md")
    assert names["results"]["test_accuracy"] > 0.8
    assert (names["logits"].argmax(1) == names["probabilities"].argmax(1)).all()


@pytest.mark.thorough
def test_each_variant_of_the_method_changes_the_number():
    start, *variants = examples("docs/variants.md")
    names = {}
    exec(start, names)
    standard_ed = names["ed"].mean
    for variant in variants:
        variant_names = dict(names)
        exec(variant, variant_names)
        ed = variant_names["ed"].mean
        assert ed > 0 and abs(ed / standard_ed - 1) > 0.02
    assert len(variants) >= 4


def test_the_example_configs(tmp_path):
    def load(page):
        (tmp_path / "mine.py").write_text(examples(page)[0])
        return training.load_config(tmp_path / "mine.py")

    assert load("docs/runs.md").augment.flip
    study = build_study(load("docs/studies.md"))
    assert [len(study.candidates(variant)) for variant in study.variants] == [3, 3]


@pytest.mark.slow
def test_the_example_of_compare():
    names = run("docs/compare.md")
    assert [row["method"] for row in names["mine"]["rows"]][-2:] == ["squared", "degree 7"]
    assert names["result"]["rows"][0]["mean"] > 0.9 and names["result"]["runs"] == 12


@pytest.mark.parametrize("name", ["keys", "api"])
def test_a_generated_page_is_up_to_date(name):
    write_page = runpy.run_path(str(ROOT / f"docs/{name}.py"))["page"]
    assert (ROOT / f"docs/{name}.md").read_text() == write_page(), f"run: make {name}"


@pytest.mark.thorough
def test_the_examples_of_your_own_parts(one_device):
    names = run("docs/your_own.md")
    assert names["results"]["test_accuracy"] > 0.9
    assert names["regression"]["test_mae"] < 0.5


def test_every_config_that_the_docs_name_is_shipped():
    text = "\n".join(page.read_text() for page in PAGES)
    named = {*re.findall(r"(?:--config=|`sweep |`train )([a-z]\w+)(?![\w/])", text)}
    assert named and named <= {file.stem for file in (ROOT / "configs").rglob("*.py")}


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [anchor_of(title) for title in titles]


def test_the_cifar10_table_has_the_scores_of_the_committed_runs():
    with (ROOT / "docs/results/cifar10_laptop_runs.csv").open() as file:
        runs = [run for run in csv.DictReader(file) if run["reported"] == "True"]
    section = (ROOT / "docs/results.md").read_text().partition("## All of CIFAR-10")[2]
    for method in ("baseline", "mixup", "ED"):
        scores = [100 * float(run["test_accuracy"]) for run in runs if run["variant"] == method]
        row = next(line for line in section.splitlines() if line.startswith(f"| {method} |"))
        shown = [float(cell) for cell in row.split("|")[3].split(",")]
        assert shown == pytest.approx(scores, abs=0.051)
