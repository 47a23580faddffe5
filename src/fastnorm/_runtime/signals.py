"""Holding back Python's signal handlers, for code that an exception at a random place would leave broken."""

import contextlib
import ctypes
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_SIGACTION_WORDS = 64  # more than any system's `struct sigaction`, which is only copied


def _native_restorer(number: int) -> Callable[[], object]:
    """A function that puts back the system's present handler of a signal, with its flags."""
    if sys.platform == "win32":
        handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number)
        return functools.partial(ctypes.pythonapi.PyOS_setsig, number, ctypes.c_void_p(handler))
    sigaction, action = ctypes.CDLL(None).sigaction, (ctypes.c_size_t * _SIGACTION_WORDS)()
    sigaction(number, None, action)
    return functools.partial(sigaction, number, action, None)


def _set_python_handler(number: int, handler: Callable[..., object]) -> None:
    """`signal.signal` alone would also remove a native handler, such as that of `faulthandler` or of a host."""
    restore_native = _native_restorer(number)
    try:
        signal.signal(number, handler)
    finally:
        restore_native()


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Run the handlers of Ctrl-C and of any other signal at the end of the block, not within it."""
    is_main = threading.current_thread() is threading.main_thread()  # handlers run on no other thread
    numbers = map(int, signal.valid_signals()) if is_main else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    with contextlib.ExitStack() as pending, contextlib.ExitStack() as restore:

        def postpone(number: int, frame: FrameType | None) -> None:
            pending.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            restore.callback(_set_python_handler, number, handler)
            _set_python_handler(number, postpone)
        yield
