"""Every way of calling the released version still works, but for the breaks that the changelog lists."""

import inspect
import json
import pkgutil
import re
from inspect import Parameter

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from released_samples import DTYPES, RELEASED, flags, help_text

import fastnorm
from fastnorm.__main__ import main

INTERFACE = json.loads((RELEASED / "interface.json").read_text())

# The names that gave way to others, each with its step in CHANGELOG.md.
RENAMED = {"sum": {"x": "a"}, "mean": {"x": "a"}, "broadcast_to": {"x": "array"}}

# Defaults that NumPy's marker for "not given" now stands for. They mean what they did.
MARKED_DEFAULTS = {"fastnorm.sum": {"keepdims": False}, "fastnorm.mean": {"keepdims": False}}

# What each released `**keywords` accepted.
PASSED_ON = {
    "fastnorm.matmul": ["axes", "casting", "dtype", "order", "signature", "subok"],
    "fastnorm.mean": ["dtype", "where"],
    "fastnorm.sum": ["dtype", "initial", "where"],
    "fastnorm.torch.DeepNorm": ["bias", "device", "dtype", "elementwise_affine"],
}


def resolve(name):
    if extra := re.match(r"fastnorm\.(torch|onnx)\b", name):
        pytest.importorskip(extra[1])
    return pkgutil.resolve_name(name)


def parse(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None"))


def ways_to_call(signature):
    """Yield the names passed by position and by keyword: each split, without and with the optional keywords."""
    named = [p for p in signature.parameters.values() if p.kind != Parameter.VAR_KEYWORD]
    for count in range(sum(p.kind != Parameter.KEYWORD_ONLY for p in named) + 1):
        required = [p for p in named[count:] if p.default is Parameter.empty]
        if all(p.kind != Parameter.POSITIONAL_ONLY for p in required):
            for keywords in required, [p for p in named[count:] if p.kind != Parameter.POSITIONAL_ONLY]:
                yield [p.name for p in named[:count]], [p.name for p in keywords]


def breaks(released, current, passed_on=()):
    """Yield what goes wrong when the calls that `released` allowed are made to `current`."""
    for positional, keywords in ways_to_call(released):
        call = f"({', '.join([*positional, *(f'{name}=' for name in keywords)])})"
        try:
            # Each argument's value is its released name, which shows where it lands.
            bound = current.bind(*positional, **{name: name for name in keywords})
            current.bind(*positional, **dict.fromkeys([*keywords, *passed_on]))
        except TypeError as error:
            yield f"{call}: {error}"
            continue
        bound.apply_defaults()
        landed = {value: name for name, value in bound.arguments.items() if value in [*positional, *keywords]}
        for name, parameter in released.parameters.items():
            if name in positional or name in keywords:
                allowed = {name}
                if parameter.kind == Parameter.POSITIONAL_ONLY:
                    allowed |= set(current.parameters) - set(released.parameters)
                if landed.get(name) not in allowed:
                    yield f"{call}: {name} goes to {landed.get(name, 'no named parameter')}"
            elif parameter.kind != Parameter.VAR_KEYWORD and repr(bound.arguments.get(name)) != repr(parameter.default):
                yield f"{call}: {name} no longer defaults to {parameter.default!r}"


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_released_calls_bind_as_they_did(name):
    released, current = parse(INTERFACE["signatures"][name]), inspect.signature(resolve(name))
    meant = MARKED_DEFAULTS.get(name, {})
    current = current.replace(
        parameters=[
            p.replace(default=meant[p.name]) if p.name in meant and repr(p.default) == "<no value>" else p
            for p in current.parameters.values()
        ]
    )
    renamed = RENAMED.get(name.rpartition(".")[2], {})
    released = released.replace(
        parameters=[p.replace(name=renamed.get(p.name, p.name)) for p in released.parameters.values()]
    )
    assert not list(breaks(released, current, PASSED_ON.get(name, ())))


@pytest.mark.parametrize(
    ("released", "current"),
    [
        ("(x, axis=-1)", "(x, axis=-1, *, out=None)"),
        ("(x, axis=-1)", "(x, axis=-1, dtype=None)"),
        ("(x, *, out=None)", "(x, dtype=None, out=None)"),
        ("(x, p)", "(x, p=0.5)"),
        ("(a, b, /)", "(x1, x2)"),
        ("(x, axis=None, *, keepdims=False, **more)", "(x, axis=None, dtype=None, keepdims=False)"),
    ],
)
def test_growth_passes(released, current):
    passed_on = ["dtype"] if "**" in released else []
    assert not list(breaks(parse(released), parse(current), passed_on))


@pytest.mark.parametrize(
    ("released", "current"),
    [
        ("(x, *, out=None)", "(x)"),
        ("(x, *, out=None)", "(x, **more)"),
        ("(x, *, eps=1e-5)", "(x, *, eps=1e-6)"),
        ("(x, p=0.5)", "(x, p)"),
        ("(x)", "(x, *, p)"),
        ("(x, weight=None, bias=None)", "(x, bias=None, weight=None)"),
        ("(x, weight=None)", "(x, gate=None, weight=None)"),
        ("(x, weight=None)", "(x, gate=None, *, weight=None)"),
        ("(x, axis=-1)", "(x, *, axis=-1)"),
        ("(a, b, /)", "(b, a, /)"),
        ("(x)", "(x, /)"),
        ("(x)", "(a)"),
        ("(x, **more)", "(x)"),
    ],
)
def test_a_break_is_found(released, current):
    passed_on = ["dtype"] if "**" in released else []
    assert list(breaks(parse(released), parse(current), passed_on))


@pytest.mark.parametrize("name", ["sum", "mean"])
def test_reductions_take_the_released_keywords_together(name):
    x, out = np.float32([[1, 2, 3], [5, 8, 14]]), np.empty((2, 1), np.float32)
    ours, numpys = getattr(fastnorm, name), getattr(np, name)
    assert ours(x) == numpys(x)
    assert ours(x, axis=1, keepdims=True, out=out) is out
    assert_array_equal(out, numpys(x, 1, keepdims=True))
    assert_array_equal(ours(x, dtype=np.float64, where=x > 2), numpys(x, dtype=np.float64, where=x > 2), strict=True)


@pytest.mark.parametrize("module", INTERFACE["exports"])
def test_exports(module):
    assert set(resolve(module).__all__) >= set(INTERFACE["exports"][module])


def test_packed_weight_members():
    assert set(dir(fastnorm.PackedWeight)) >= set(INTERFACE["PackedWeight members"])


def test_onnx_operators():
    assert {operator.__name__ for operator in resolve("fastnorm.onnx.OPERATORS")} >= set(INTERFACE["ONNX operators"])


def test_the_command_offers_its_operations_and_flags():
    assert set(re.findall(r"\w+", help_text())) >= set(INTERFACE["command"]["operations"])
    assert set(flags()) >= set(INTERFACE["command"]["flags"])


def test_the_warmup_command_offers_its_operations_and_flags():
    fastnorm.warmup(INTERFACE["warmup command"]["operations"], dtypes=[])  # checks the names, and compiles nothing
    assert set(flags("warmup")) >= set(INTERFACE["warmup command"]["flags"])


# `--help` ends the command once the types before it have been accepted.
@pytest.mark.parametrize("arguments", [["--version"], ["warmup", "--dtypes", *map(str, DTYPES), "--help"]], ids=str)
def test_flags_are_accepted(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0


@pytest.mark.parametrize("command", ["silu", "warmup silu", "warmup silu --dtypes float32"])
def test_command_lines_run(command):
    assert main(command.split()) == 0
