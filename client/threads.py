"""Locks and threads that Ctrl-C cannot leave stuck, which would stall every other request of the client.

The standard Condition runs Python on its way in and out, where a signal handler may raise. Python 3.14 also runs
handlers between a built-in `__enter__` and its block.
"""

import _thread
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any


class Lock(_thread.RLock):  # type: ignore[misc]
    """Not for nesting."""

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise


class Condition(Lock, threading.Condition):  # type: ignore[misc]
    """Its own lock."""

    def __init__(self) -> None:
        self._waiters: deque[Any] = deque()


def start_daemon(target: Callable[[], None], name: str) -> threading.Thread:
    """By way of a bare thread, where no handler runs: `Thread.start` takes a lock that every later thread needs."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def start() -> None:
        try:
            thread.start()
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    _thread.start_new_thread(start, ())
    if error := outcome.get():
        raise error
    return thread
