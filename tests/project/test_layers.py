"""Imports point down only."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest
from processes import run_python

import fastnorm

ROOT = Path(fastnorm.__file__).parent
FILES = sorted(path.relative_to(ROOT) for path in ROOT.rglob("*.py"))

STACK = ["_graph", "_ops", "_plan", "_simd", "_runtime"]
PUBLIC = {*fastnorm.__all__, "__init__", "__version__", "reference"}
MAY_USE = {
    "__main__": {"_cli"},
    "_cli": PUBLIC | {"_cli", "onnx", "_ops", "_runtime"},
    "torch": PUBLIC | {"torch", "_graph", "_plan", "_simd", "_runtime"},
    "onnx": {"onnx", "_graph", "_plan", "_simd", "_runtime"},
    "__init__": {*STACK, "reference"},
    **{layer: set(STACK[depth:]) for depth, layer in enumerate(STACK)},
    "reference": {"reference"},
}
EXAMPLES = {"example", "examples"}
NOT_KERNELS = re.compile(r"(\w+_)?api|examples?|geometry|packed_\w+|(\w+_)?plan")
CONFINED = {"llvmlite": {"_simd", "_runtime"}, "torch": {"torch"}, "onnx": {"onnx"}}


def layer_of(file):
    return file.parts[0].removesuffix(".py")


def names_used(file):
    """Yield what a file imports, and what it reaches as ``fastnorm.name``, as lists of dotted parts."""
    package = ".".join(["fastnorm", *file.parts[:-1]])
    for node in ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "fastnorm":
            yield ["fastnorm", node.attr]


@pytest.mark.parametrize("file", FILES, ids=str)
def test_imports_point_down(file):
    assert layer_of(file) in MAY_USE, "a new top-level module needs a place in MAY_USE"
    used = {[*name, "__init__"][1] for name in names_used(file) if name[0] == "fastnorm"}
    assert used <= MAY_USE[layer_of(file)]


@pytest.mark.parametrize("file", [file for file in FILES if layer_of(file) == "_cli"], ids=str)
def test_the_command_reaches_operations_by_their_public_names(file):
    for name in names_used(file):
        assert name[:2] != ["fastnorm", "_ops"] or {*EXAMPLES, "families"} & set(name[2:-1]), name


def is_kernel_file(file):
    """Within a family, all but the public functions, the planners and the examples."""
    return layer_of(file) == "_ops" and len(file.parts) >= 3 and not NOT_KERNELS.fullmatch(file.stem)


@pytest.mark.parametrize("file", [file for file in FILES if is_kernel_file(file)], ids=str)
def test_kernels_know_nothing_of_planning(file):
    for name in names_used(file):
        assert name[:2] != ["fastnorm", "_plan"]
        assert name[:2] != ["fastnorm", "_ops"] or not any(map(NOT_KERNELS.fullmatch, name[3:-1])), name


@pytest.mark.parametrize("library", CONFINED)
def test_libraries_stay_in_their_layers(library):
    users = {layer_of(file) for file in FILES if any(name[0] == library for name in names_used(file))}
    assert users <= CONFINED[library]


def test_importing_the_package_imports_no_extra_and_no_example():
    modules = set(run_python("-c", "import sys, fastnorm; print(*sys.modules)").split())
    assert not modules & {"torch", "onnx", "dask"}
    assert not [name for name in modules if name.startswith("fastnorm.") and name.rpartition(".")[2] in EXAMPLES]
