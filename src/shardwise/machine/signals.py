"""Turns Ctrl-C, SIGTERM and a lost terminal into a request to stop when that is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class StopAtOnce(KeyboardInterrupt):
    """The user pressed Ctrl-C a second time, and does not want to wait for a checkpoint."""


@contextmanager
def stop_requests(*others: signal.Signals) -> Iterator[threading.Event]:
    """The signals `others` ask too. A second Ctrl-C stops at once. Under nohup, SIGHUP stays ignored."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def request(number: int, _frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise StopAtOnce
        requested.set()

    hang_up = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
    before = {each: signal.signal(each, request) for each in (signal.SIGINT, signal.SIGTERM, *hang_up, *others)}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
