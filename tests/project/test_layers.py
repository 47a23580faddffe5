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


@pytest.fixture(scope="module")
def uses():
    """Every file, paired with each name that it uses."""
    return [(file, name) for file in FILES for name in names_used(file)]


def test_every_top_level_module_has_a_place():
    assert {layer_of(file) for file in FILES} <= set(MAY_USE)


def test_imports_point_down(uses):
    ours = [(file, name) for file, name in uses if name[0] == "fastnorm"]
    assert ours
    assert [(file, name) for file, name in ours if [*name, "__init__"][1] not in MAY_USE[layer_of(file)]] == []


def test_the_command_reaches_operations_by_their_public_names(uses):
    for file, name in uses:
        if layer_of(file) == "_cli" and name[:2] == ["fastnorm", "_ops"]:
            assert {*EXAMPLES, "families"} & set(name[2:-1]), (file, name)


def is_kernel_file(file):
    """Within a family, all but the public functions, the planners and the examples."""
    return layer_of(file) == "_ops" and len(file.parts) >= 3 and not NOT_KERNELS.fullmatch(file.stem)


def test_kernels_know_nothing_of_planning(uses):
    for file, name in uses:
        if is_kernel_file(file):
            assert name[:2] != ["fastnorm", "_plan"], (file, name)
            assert name[:2] != ["fastnorm", "_ops"] or not any(map(NOT_KERNELS.fullmatch, name[3:-1])), (file, name)


def test_libraries_stay_in_their_layers(uses):
    for file, name in uses:
        assert name[0] not in CONFINED or layer_of(file) in CONFINED[name[0]], (file, name)


def test_importing_the_package_imports_no_extra_and_no_example():
    modules = set(run_python("-c", "import sys, fastnorm; print(*sys.modules)").split())
    assert not modules & {"torch", "onnx", "dask"}
    assert not [name for name in modules if name.startswith("fastnorm.") and name.rpartition(".")[2] in EXAMPLES]
