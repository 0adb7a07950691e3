"""Imports point one way, and the source keeps its conventions."""

import ast
import graphlib
import importlib
import importlib.util
import re
import subprocess
import sys

import pytest
from helpers import ROOT

import ed_jax

# A package imports only those before it.
ORDER = [
    *("core", "regularizers", "measures", "calibration", "plots", "storage", "reporting", "config"),
    *("data", "models", "pretrained", "runs", "tasks", "training", "rl", "analysis", "studies"),
]
SOURCE = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for top in ("ed_jax", "experiments", "configs")
    for file in sorted((ROOT / top).rglob("*.py"))
}
TREES = {module: ast.parse(file.read_text()) for module, file in SOURCE.items()}


def package_of(module):
    is_package = SOURCE[module].name == "__init__.py"
    return module if is_package else module.rpartition(".")[0]


def imports(module):
    """Yields every dotted name that a module imports, at any depth, also only for type checking."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            as_written = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(as_written, package_of(module))
            yield from (f"{origin}.{alias.name}" for alias in node.names)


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
        imported = [
            name for name in imports(module) if name.startswith(("ed_jax.", "experiments."))
        ]
        module_aliases = {name.rpartition(".")[2] for name in imported if name in SOURCE}
        attributes = [
            f".{node.attr}"
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in module_aliases
        ]
        used = [f".{module}", *imported, *attributes]
        assert not [name for name in used if re.search(r"\._[^_]", name)], module


def test_the_commands_import_one_another_relatively():
    """A wheel installs them as `ed_jax.experiments`, and a checkout has them as `experiments`."""
    absolute = re.compile(r"^\s*(from|import) (ed_jax\.)?experiments\b", re.MULTILINE)
    assert not [module for module, file in SOURCE.items() if absolute.search(file.read_text())]


def test_the_wheel_lists_every_package_from_outside_the_library():
    setup = (ROOT / "setup.py").read_text()
    for package in {package_of(module) for module in SOURCE}:
        assert package.startswith("ed_jax") or f'"ed_jax.{package}"' in setup


def test_one_file_knows_config_dict():
    modules = [module for module, file in SOURCE.items() if "ConfigDict" in file.read_text()]
    assert modules == ["ed_jax.config.load"]


def test_the_packages_lazy_names_are_those_that_it_exports_and_declares():
    declared = [name for name in imports("ed_jax") if name.startswith("ed_jax.")]
    assert sorted(name.rpartition(".")[2] for name in declared) == sorted(ed_jax.__all__)
    for dotted_name in declared:
        module, _, name = dotted_name.rpartition(".")
        assert getattr(ed_jax, name) is getattr(importlib.import_module(module), name)
    assert set(ed_jax.__all__) <= set(dir(ed_jax))
    assert not hasattr(ed_jax, "no_such_name")


def test_the_method_loads_no_other_library_and_starts_no_backend():
    """A name may first be used under `jax.jit`, so importing it must not make an array."""
    code = """
import sys
import ed_jax
from jax._src import xla_bridge

for name in set(ed_jax.__all__) - {"Report", "report"}:
    getattr(ed_jax, name)
assert not xla_bridge.backends_are_initialized()
others = {"flax", "optax", "orbax", "matplotlib", "tqdm", "sklearn", "grain", "PIL"}
assert not others & set(sys.modules), others & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def public_definitions(parent):
    """Lists the functions and classes directly in a module's or a class's syntax tree."""
    return [
        node
        for node in parent.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_")
    ]


def exported_definitions():
    """Returns the module and name of each function or class in an `__all__` or in docs/api.md."""
    documented = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    with_all = [module for module, file in SOURCE.items() if "__all__ =" in file.read_text()]
    exported = set()
    for module_name in {*documented, *with_all}:
        module = importlib.import_module(module_name)
        defined_here = [node.name for node in public_definitions(TREES[module_name])]
        for name in getattr(module, "__all__", defined_here):
            value = getattr(module, name)
            if callable(value):
                exported.add((getattr(value, "__module__", ""), getattr(value, "__name__", name)))
    return exported


def test_exported_names_and_their_methods_have_docstrings():
    exported = exported_definitions()
    assert {("ed_jax.core.config", "EDConfig"), ("ed_jax.plots", "plot_path")} <= exported
    undocumented = []
    for module, tree in TREES.items():
        for definition in public_definitions(tree):
            if (module, definition.name) not in exported:
                continue
            is_class = isinstance(definition, ast.ClassDef)
            methods = public_definitions(definition) if is_class else []
            for node in (definition, *methods):
                if not ast.get_docstring(node):
                    undocumented.append(f"{module}:{node.lineno} {node.name}")
    assert not undocumented
