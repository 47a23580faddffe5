"""``python -m fastnorm bench model.onnx``."""

import argparse
import functools
import importlib
import math
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import fastnorm
from fastnorm._cli.measures import best_time, relative_error
from fastnorm._cli.models import open_model

_SECONDS, _ROUNDS = 0.4, 3  # for each contender
_PROFILES = 5  # of which the fastest is shown: a call may have had to plan, or to wait for a core
_PAUSE = 0.1  # seconds, in which the other's threads stop spinning


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=(\d+(?:x\d+)*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form input_ids=8x64")
    return match[1], tuple(map(int, match[2].split("x")))


def _onnx_runtime(path: str, feed: dict[str, Any]) -> tuple[str, Any]:
    """Its name and its call on as many threads as ours; or why there is none, and None."""
    try:
        runtime = importlib.import_module("onnxruntime")
    except ImportError:
        return "ONNX Runtime is not installed, so there is nothing to compare with.", None
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = fastnorm.get_num_threads(), 4
    try:
        call = functools.partial(runtime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, feed)
        call()
    except Exception as error:  # its classes share no other base
        return f"ONNX Runtime cannot run this model: {error}", None
    return f"ONNX Runtime {runtime.__version__}", call


def _difference(ours: Any, theirs: Any, theirs_again: Any) -> str:
    if not isinstance(ours, np.ndarray) or ours.dtype.kind in "OSU":
        return "not compared: it is no array of numbers"
    if relative_error(theirs_again, theirs) > 1e-3:
        return "not compared: it is random"
    if ours.shape != theirs.shape:
        return f"its shape is {ours.shape}, and theirs {theirs.shape}"
    return f"{relative_error(ours, theirs):.1e}"


def _print_rows(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows), default=0)
    print(f"\n{title}", *(f"  {name:<{width}}  {text}" for name, text in rows.items()), sep="\n", flush=True)


def _profiled(session: Any, feed: dict[str, Any]) -> tuple[float, fastnorm.Profile]:
    start = time.perf_counter()
    with fastnorm.profile() as profile:
        session.run(None, feed)
    return time.perf_counter() - start, profile


def _compare(path: str, session: Any, feed: dict[str, Any]) -> None:
    ours, (peer, theirs) = functools.partial(session.run, None, feed), _onnx_runtime(path, feed)
    calls = {"fastnorm": ours, peer: theirs} if theirs else {"fastnorm": ours}
    times = dict.fromkeys(calls, math.inf)
    for name in [*calls] * _ROUNDS:
        time.sleep(_PAUSE)
        times[name] = min(times[name], best_time(calls[name], _SECONDS))
    rows = {name: f"{seconds * 1e3:9.3f} ms" for name, seconds in times.items()}
    if theirs:
        rows[peer] += f"  {times[peer] / times['fastnorm']:.2f}x fastnorm's time"
    threads = fastnorm.get_num_threads()
    _print_rows(f"The fastest call, on {threads} thread{'s' * (threads != 1)}:", rows)
    if not theirs:
        print(f"\n{peer}")
        return
    results = zip(session.get_outputs(), ours(), theirs(), theirs(), strict=True)
    rows = {output.name: _difference(*each) for output, *each in results}
    _print_rows("The largest difference from ONNX Runtime, as a share of the output's largest value:", rows)


def bench(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fastnorm bench",
        description="Report on an ONNX model, profile it, and time it beside ONNX Runtime if that is installed.",
        epilog="Integer inputs are ones, and floats are drawn from 0.5 to 1. Set FASTNORM_NUM_THREADS for the threads.",
    )
    parser.add_argument("model", help="an .onnx file")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="input_ids=8x64",
        help="an input's shape, which the other inputs follow; may be repeated (default: a guess, for a batch of 1)",
    )
    parser.add_argument("--trace", metavar="trace.json", help="also save the profile in Chrome's trace format")
    options = parser.parse_args(argv)
    session, shapes = open_model(parser, options.model), dict(options.shape)
    names = [each.name for each in session.get_inputs()]
    if unknown := [name for name in shapes if name not in names]:
        parser.error(f"the model has no input {unknown[0]!r}; choose from {', '.join(names)}")
    try:
        feed, rng = session._usual_feed(shapes), np.random.default_rng(0)
    except (MemoryError, ValueError) as error:
        parser.error(str(error))
    for array in feed.values():
        if array.dtype.kind == "f":
            array[...] = rng.uniform(0.5, 1, array.shape)

    shown = {name: f"{'x'.join(map(str, x.shape)) or 'scalar'} {x.dtype}" for name, x in feed.items()}
    _print_rows(f"{options.model}, with the inputs:", shown)
    _, profile = min((_profiled(session, feed) for _ in range(_PROFILES)), key=lambda pair: pair[0])
    print(f"\n{session.report()}\n\n{profile}", flush=True)
    if options.trace:
        try:
            profile.save(options.trace)
        except OSError as error:
            parser.error(str(error))
    _compare(options.model, session, feed)
    return 0
