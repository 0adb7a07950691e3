"""Imports point one way, and the source keeps its conventions."""

import ast
import graphlib
import importlib
import inspect
import re

import pytest
from helpers import ROOT

# A package imports only those before it.
ORDER = [
    *("core", "regularizers", "measures", "plots", "storage", "reporting", "config", "data"),
    *("models", "pretrained", "runs", "tasks", "training", "rl", "analysis", "studies"),
    "benchmarks",
]
SOURCE = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for top in ("ed_jax", "experiments", "configs")
    for file in sorted((ROOT / top).rglob("*.py"))
}
TREES = {module: ast.parse(file.read_text()) for module, file in SOURCE.items()}


def imports(module):
    """Every dotted name that a module imports, at any depth, also only for type checking."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_one_way(package):
    modules = [module for module in SOURCE if module.split(".")[:2] == ["ed_jax", package]]
    names = {name for module in modules for name in imports(module)}
    used = {name.split(".")[1] for name in names if name.startswith("ed_jax.")}
    assert modules and used & set(ORDER) <= set(ORDER[: ORDER.index(package) + 1])
    assert not any(name.startswith(("experiments", "configs")) for name in names)


def test_every_package_has_a_layer():
    assert {name.split(".")[1] for name in SOURCE if name.startswith("ed_jax.")} == set(ORDER)


def test_no_files_import_one_another_in_a_circle():
    def source_of(name):
        return name if name in SOURCE else name.rpartition(".")[0]

    graph = {module: set(map(source_of, imports(module))) & set(SOURCE) for module in SOURCE}
    graphlib.TopologicalSorter(graph).prepare()  # It raises, and names the circle.
    assert "ed_jax.core.fit" in graph["ed_jax.core.degree"]


def test_nothing_private_is_used_by_another_file():
    for module, tree in TREES.items():
        own = [name for name in imports(module) if name.startswith("ed_jax.")]
        aliases = {name.rpartition(".")[2] for name in own if name in SOURCE}
        attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        used = [f".{x.attr}" for x in attributes if getattr(x.value, "id", "") in aliases]
        assert not [x for x in (f".{module}", *own, *used) if re.search(r"\._[^_]", x)], module


def test_one_file_knows_config_dict():
    assert [m for m, file in SOURCE.items() if "ConfigDict" in file.read_text()] == [
        "ed_jax.config.load"
    ]


def test_every_public_definition_has_a_docstring():
    """Those of each file, and the methods of the classes that a package hands on."""
    library = {module: tree for module, tree in TREES.items() if module.startswith("ed_jax")}
    packages = [importlib.import_module(m) for m in library if SOURCE[m].name == "__init__.py"]
    exported = [getattr(p, name) for p in packages for name in getattr(p, "__all__", ())]
    classes = {x.__name__ for x in exported if inspect.isclass(x)}

    def bare(parent):
        for node in parent.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                yield from [node.name] * (not ast.get_docstring(node))
                yield from bare(node) if node.name in classes else ()

    assert not {module: names for module, tree in library.items() if (names := list(bare(tree)))}
