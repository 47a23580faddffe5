"""Compiling side by side: what it must survive, and what it tells the user."""

import ctypes
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import sys
import threading

import pytest
from processes import TIMEOUT, needs_linux, run_alone

from fastnorm._runtime import cache, jit, progress
from fastnorm._runtime.object_code import object_code

_numbers = itertools.count(1)


def request(body="ret i64 {}"):
    """A new number, and the address of a function that returns it."""
    number = next(_numbers)
    return number, again(number, body)


def again(number, body="ret i64 {}"):
    return jit.request("number", str(number), lambda symbol: [f"define i64 @{symbol}() {{ {body.format(number)} }}"])


def check(number, address):
    assert ctypes.CFUNCTYPE(ctypes.c_ssize_t)(int(address))() == number


def check_several():
    for each in [request() for _ in range(5)]:
        check(*each)


@pytest.fixture(autouse=True)
def three_threads_and_no_cache(monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: None)
    monkeypatch.setattr(jit, "compiler_threads", lambda: 3)


def test_requests_compile_at_once_and_leave_no_thread(monkeypatch):
    before, all_three = set(threading.enumerate()), threading.Barrier(3, timeout=TIMEOUT)
    monkeypatch.setattr(jit, "object_code", lambda *arguments: (all_three.wait(), object_code(*arguments))[1])
    for each in [request() for _ in range(3)]:
        check(*each)
    assert set(threading.enumerate()) <= before
    assert gc.isenabled()


def test_calls_side_by_side_do_not_wait_for_each_other(monkeypatch):
    both, finished = threading.Barrier(2, timeout=TIMEOUT), []
    monkeypatch.setattr(jit, "object_code", lambda *arguments: (both.wait(), object_code(*arguments))[1])

    def call(number):
        check(number, again(number))
        finished.append(number)

    numbers = next(_numbers), next(_numbers)
    jit.side_by_side(functools.partial(call, number) for number in numbers)
    assert sorted(finished) == sorted(numbers)


def test_the_caller_does_all_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    check_several()


def test_a_failure_reaches_its_own_caller_and_is_not_kept():
    (number, broken), sound = request("nonsense"), request()
    with pytest.raises(RuntimeError, match="nonsense"):
        int(broken)
    with pytest.raises(RuntimeError, match="nonsense"):
        jit.side_by_side([lambda: int(again(number, "nonsense"))])
    check(*sound)
    check(number, again(number))


def fork_a_daemon_with_requests_outstanding():
    outstanding = [request() for _ in range(20)]

    def finish():
        for each in outstanding:
            check(*each)
        check_several()

    child = multiprocessing.get_context("fork").Process(target=finish, daemon=True)
    child.start()
    finish()
    child.join()
    assert child.exitcode == 0
    request()  # which the exit must not trip over


@needs_linux
def test_a_daemonic_child_finishes_what_its_parent_asked_for():
    run_alone(fork_a_daemon_with_requests_outstanding, env={"NUMBA_CACHE_DIR": os.devnull, "FASTNORM_NUM_THREADS": 2})


@pytest.mark.parametrize(("is_terminal", "is_long"), [(True, True), (False, True), (True, False), (False, False)])
def test_a_long_wait_shows_on_a_terminal_and_is_logged_elsewhere(monkeypatch, capsys, caplog, is_terminal, is_long):
    monkeypatch.setattr(progress, "_PATIENCE", 0 if is_long else TIMEOUT)
    monkeypatch.setattr(jit, "_progress", progress.Progress())
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with caplog.at_level(logging.INFO, "fastnorm"):
        check_several()
    shown = capsys.readouterr().err
    assert ("5 so far" in shown and shown.endswith(" \r")) if is_long and is_terminal else not shown
    assert ("compiling kernels" in caplog.text) == (is_long and not is_terminal)
