"""``python -m fastnorm``."""

from importlib.metadata import entry_points

import numpy as np
import pytest
from calls import OPERATIONS
from processes import run_python

import fastnorm
from fastnorm import reference
from fastnorm.__main__ import main
from fastnorm._cli import main as command
from fastnorm._cli.main import DEMOS


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Timing is most of the command's work. The test that runs it in a new process still does that."""
    monkeypatch.setattr(command, "best_time", lambda call: 1.0)
    monkeypatch.setattr(command, "_PAUSE", 0)


def exit_status(arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def test_runs_the_selected_operations():
    first_words = [line.split()[0] for line in run_python("-m", "fastnorm", "sum", "layer_norm").splitlines() if line]
    assert [word for word in first_words if word in DEMOS] == ["sum", "layer_norm"]


def test_the_script_is_the_same_command():
    (script,) = entry_points(group="console_scripts", name="fastnorm")
    assert script.load() is main


def test_runs_everything_by_default(monkeypatch):
    checked = []
    monkeypatch.setattr(command, "_check", lambda name: checked.append(name) or True)
    monkeypatch.setattr(command, "side_by_side", lambda calls: None)
    assert main([]) == 0
    assert checked == list(DEMOS)


@pytest.mark.parametrize("op", DEMOS)
def test_each_row_is_right_and_has_both_times(capsys, op):
    assert main([op]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith(f"{op} "))
    assert row.count(" ms") == 2
    assert row.endswith("x")


def test_only_helpers_have_no_case():
    helpers = {"broadcast_to", "pack_filter", "pack_mask", "pack_quantized", "pack_weight", "unpack_mask"}
    assert set(OPERATIONS) - set(DEMOS) == helpers


@pytest.mark.parametrize("op", sorted(set(DEMOS) - {"dropout"}))
def test_the_numpy_rival_does_the_same_work_in_float32(op):
    demo = DEMOS[op]
    arguments, options = demo.split(demo.arrays())
    results, expected = demo.numpy(*arguments), getattr(reference, op)(*arguments, **options)
    for y, wanted in zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]:
        assert (y.dtype, y.shape) == (np.float32, wanted.shape)
        assert np.abs(y - wanted).max() < 1e-4 * np.abs(wanted).max()


@pytest.mark.parametrize(
    "spoil", [lambda y: y * 1.001, lambda y: y * np.nan, lambda y: y[:1]], ids=["off", "nan", "cut"]
)
def test_a_wrong_result_fails_the_command(monkeypatch, capsys, spoil):
    silu = fastnorm.silu
    monkeypatch.setattr(fastnorm, "silu", lambda x: spoil(silu(x)))
    assert main(["silu"]) == 1
    printed = capsys.readouterr()
    assert "WRONG" in printed.out
    assert "silu" in printed.err


def test_a_dropout_that_keeps_the_wrong_share_fails_the_command(monkeypatch):
    monkeypatch.setattr(fastnorm, "dropout", lambda x, p, rng: (x / (1 - p), np.full(x.size // 8, 255, np.uint8)))
    assert main(["dropout"]) == 1


def test_version(capsys):
    assert exit_status(["--version"]) == 0
    assert capsys.readouterr().out == f"fastnorm {fastnorm.__version__}\n"


@pytest.mark.parametrize(("arguments", "word"), [([], "conv_transpose3d"), ([], "warmup"), (["warmup"], "--dtypes")])
def test_help(capsys, arguments, word):
    assert exit_status([*arguments, "--help"]) == 0
    assert word in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["layernorm"], ["warmup", "layernorm"], ["warmup", "--dtypes", "int8"]])
def test_a_bad_name_is_a_usage_error(capsys, arguments):
    assert exit_status(arguments) == 2
    assert arguments[-1] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        ([], (None, ["float32"])),
        (["silu", "sum", "--dtypes", "float16", "bfloat16"], (["silu", "sum"], ["float16", "bfloat16"])),
    ],
)
def test_warmup_passes_its_arguments_on(monkeypatch, arguments, call):
    calls = []
    monkeypatch.setattr(fastnorm, "warmup", lambda *args: calls.append(args))
    assert main(["warmup", *arguments]) == 0
    assert calls == [call]


def test_warmup_fills_the_cache(tmp_path):
    output = run_python("-m", "fastnorm", "warmup", "silu", env={"NUMBA_CACHE_DIR": tmp_path})
    assert str(tmp_path) in output
    assert list(tmp_path.rglob("*.kernel"))
