"""Delaying or ignoring Ctrl-C at moments when stopping would throw work away."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def _may_handle(number: int) -> bool:
    in_main = threading.current_thread() is threading.main_thread()
    return in_main and signal.getsignal(number) not in (None, signal.SIG_IGN)


@contextmanager
def deferred_interrupts(enabled: bool) -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, and deliver the first at the end of the block."""
    caught: list[int] = []
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if enabled and _may_handle(n)]
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


@contextmanager
def first_interrupt_ignored() -> Iterator[None]:
    """Ignore one Ctrl-C, which may be meant for a search that has just ended by itself."""
    if not _may_handle(signal.SIGINT):
        yield
        return
    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
