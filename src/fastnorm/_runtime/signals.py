"""Holding back Python's signal handlers, for code that an exception at a random place would leave broken."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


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
            restore.callback(signal.signal, number, handler)
            signal.signal(number, postpone)
        yield
