"""Imports point one way, and the source keeps its conventions."""

import ast

import pytest
from helpers import ROOT

# A package imports those of the rows above its own, and those before it in its row.
LAYERS = [
    "core",
    "storage plots",
    "config regularizers measures data models pretrained",
    "runs tasks",
    "training rl",
    "analysis",
    "studies",
    "benchmarks",
]
ORDER = " ".join(LAYERS).split()
SOURCE = sorted(
    p for top in ("ed_jax", "experiments", "configs") for p in (ROOT / top).rglob("*.py")
)


def imports(file):
    """Every dotted name that a file imports, at any depth."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_one_way(package):
    folder = ROOT / "ed_jax" / package
    files = list(folder.rglob("*.py")) if folder.is_dir() else [folder.with_suffix(".py")]
    names = {name for file in files for name in imports(file)}
    used = {name.split(".")[1] for name in names if name.startswith("ed_jax.")}
    assert used & set(ORDER) <= set(ORDER[: ORDER.index(package) + 1])
    assert not any(name.startswith(("experiments", "configs")) for name in names)


def test_every_package_has_a_layer():
    found = {path.stem for path in (ROOT / "ed_jax").iterdir() if not path.name.startswith("__")}
    assert found - {"py"} == set(ORDER)


def test_one_file_knows_config_dict():
    files = [f for f in SOURCE if "ConfigDict" in f.read_text()]
    assert files == [ROOT / "ed_jax/config/_overrides.py"]


def test_every_public_definition_has_a_docstring():
    def bare(parent):
        for node in parent.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                yield from [node.name] * (not ast.get_docstring(node))
                yield from bare(node) if isinstance(node, ast.ClassDef) else ()

    public = [f for f in SOURCE if f.is_relative_to(ROOT / "ed_jax")]
    public = [f for f in public if "/_" not in f.relative_to(ROOT).as_posix().replace("/__", "")]
    assert not {f.stem: names for f in public if (names := list(bare(ast.parse(f.read_text()))))}
