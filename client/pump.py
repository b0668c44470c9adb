"""Drives a session for blocking callers.

Two busy threads trade the GIL at every numpy or ZeroMQ call, at the cost of a wake-up each time. So callers drive the
session themselves, while they wait and now and then as they submit, and a background thread only watches. It takes
over as soon as the callers turn to other things, or when one waits without being able to drive.
"""

import contextlib
import math
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

from farm.client.arena import IDLE_SECONDS
from farm.client.call import Awaited, Call
from farm.client.session import Session
from farm.client.threads import Condition, Lock, start_daemon
from farm.errors import Unavailable
from farm.escort import escort_of
from farm.spin import Spinner

CLOSED = "the client is closed"
_WATCH_SECONDS = 0.005
_FEW = 16  # with more outstanding, a reply's wake-up hardly shows, and polling only takes cycles from others


class Pump:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.pid = os.getpid()
        self.awaited: set[Awaited] = set()  # by callers that sleep, and count on someone else to drive
        self._observed = False  # see `expect_observers`
        self._callbacks: deque[Callable[[], None]] = deque()
        self._calling_back = False
        self._turn = threading.RLock()  # re-entrant: a future's callback may use the client
        self._driver: int | None = None
        self._attended_at = -math.inf  # when a caller last drove, or was last handed what it slept for
        self._submitted_at = -math.inf
        self._thread: threading.Thread | None = None
        self._watching = False  # the thread will look again soon without being woken
        self._work: queue.SimpleQueue[None] = queue.SimpleQueue()  # wake-ups; unlike an Event, safe in a finalizer
        self._room = Condition()
        self._starting = Lock()
        self._blocked = 0  # submitters waiting for room
        self._spinner, self._escort = Spinner(), escort_of(self.pid)
        self._closed = self._released = False

    def add(self, call: Call) -> None:
        """The caller of one that is not patient must go on to `wait_for` it."""
        try:
            self._add(call)
        except BaseException:
            self._hand_over()
            raise

    def expect_observers(self) -> None:
        """Futures are followed by callbacks, or by `concurrent.futures.wait`, so from now on the thread drives.

        Such waiting does not drive, and a callback must not run inside `submit`, whose caller may hold a lock, nor on
        the main thread, where Ctrl-C would cut it short.
        """
        if not self._observed and self.pid == os.getpid():
            self._observed = True
            self._wake()

    def call_back(self, callbacks: Callable[[], None]) -> None:
        """The driver runs them in turn. One that waits also drives, and must not run the next inside itself."""
        self._callbacks.append(callbacks) if self._driver == threading.get_ident() else callbacks()

    def abandon(self, request_id: int) -> None:
        if self.pid == os.getpid() and not self._closed:
            self.session.add(request_id)
            self._wake()

    def wait_for(self, pending: Awaited, timeout: float | None) -> float | None:
        """Drive until the future is done, unless another thread drives. Returns what is left of the timeout."""
        until = math.inf if timeout is None else monotonic() + timeout
        try:
            if self.pid != os.getpid():
                pending.settle(None, Unavailable("this request belongs to the process that forked this one"), None)
            elif not self._attend(pending.done, until):
                self.awaited.add(pending)
                if pending.done():
                    self.awaited.discard(pending)
                elif self._driver is None:  # it has left meanwhile
                    self._wake()
        except BaseException:
            self._hand_over()
            raise
        return None if timeout is None else max(0.0, until - monotonic())

    def close(self) -> None:
        """Safe from any thread and from a finalizer, since it waits for nothing: the last driver releases."""
        if self.pid == os.getpid():
            self._closed = True
            self.session.ring()
            self._work.put(None)
            if self._driver is None and self._turn.acquire(blocking=False):
                try:
                    self._release()
                finally:
                    self._turn.release()

    def join(self) -> None:
        thread = self._thread
        if thread and threading.get_ident() not in (self._driver, thread.ident) and self.pid == os.getpid():
            thread.join(5)

    def _add(self, call: Call) -> None:
        session, future = self.session, call.future
        assert future is not None
        try:
            if call.patient and not session.has_room(call.stream) and not self._wait_for_room(call):
                session.codec.release(call)
                return future.settle(None, call.found_no_room(), None)
            if self._closed:
                raise Unavailable(CLOSED)
        except BaseException:
            session.codec.release(call)
            raise
        session.add(call)
        if self._closed:  # `close` takes no lock, and may have missed the call
            future.settle(None, Unavailable(CLOSED), None)
        elif call.patient:
            now = monotonic()
            unattended, pause, self._submitted_at = now - self._attended_at, now - self._submitted_at, now
            # A caller who submits faster than the farm answers never has to wait, yet is as good a driver as any.
            streaming = pause < _WATCH_SECONDS and session.outstanding > _FEW
            if self._observed or (unattended > _WATCH_SECONDS and not streaming):
                self._wake()
            elif session.outstanding <= 2 or session.worth_sending(unattended):
                self._attended_at = now  # if the thread drives, this tells it to stop
                self._attend(None)
            elif not self._watching:
                self._wake()

    def _attend(self, done: Callable[[], bool] | None, until: float = math.inf) -> bool:
        """Drive on the caller's thread, for one step if there is nothing to wait for. False if another drives."""
        if (self._observed and self._driver != threading.get_ident()) or not self._turn.acquire(blocking=False):
            return False
        try:
            if (outstanding := self.session.outstanding) <= _FEW:
                self._spinner.start(monotonic(), outstanding == 1)
            self._drive(done, until)
        finally:
            self._attended_at = monotonic()
            if not self.awaited:
                self._escort.review(self._attended_at)
            self._turn.release()
            if self._closed:
                self.close()
            elif self.session.busy:
                if not self._watching or not self._left_to_callers():
                    self._wake()
            elif self._thread is None and self.session.arena.slabs:
                self._wake()  # to give them back some day
        return True

    def _hand_over(self) -> None:
        """A signal handler's exception lands anywhere, so the caller may still hold the turn, or owe a wake-up."""
        if self._driver != threading.get_ident():  # or this is a callback, whose driver goes on
            with contextlib.suppress(RuntimeError):
                self._turn.release()
        self.session.ring()
        self._wake()

    def _left_to_callers(self) -> bool:
        needed = self.awaited or self._blocked or self._observed or self._closed
        return not needed and monotonic() - self._attended_at < _WATCH_SECONDS

    def _wait_for_room(self, call: Call) -> bool:
        """For no longer than the call's timeout."""

        def has_room() -> bool:
            return self.session.has_room(call.stream) or self._closed

        if not self._attend(has_room, call.deadline):
            with self._room:
                self._blocked += 1
                try:
                    self._wake()
                    self._room.wait_for(has_room, call.deadline - call.created)
                finally:
                    self._blocked -= 1
            self._attended_at = monotonic()
        if found := monotonic() < call.deadline or has_room():  # another thread may have taken it since
            call.restart()
        return found

    def _wake(self) -> None:
        if self._work.empty():
            self._work.put(None)
        if self._thread is None:
            with self._starting:
                if self._thread is None and not self._closed:
                    self._work = queue.SimpleQueue()  # of the thread's own kind, if gevent has patched both since
                    self._thread = start_daemon(self._run, "farm-client")

    def _run(self) -> None:
        session = self.session

        def unneeded() -> bool:
            return self._left_to_callers() if session.busy else session.due_in() > 0

        while not self._released:
            # Cleared before we look, so that a caller who changes what we saw knows to wake us.
            while not self._work.empty():
                self._work.get()
            self._watching = False
            if (self._closed or not unneeded()) and self._turn.acquire(blocking=False):
                try:
                    self._drive(unneeded)
                except Exception as error:  # such as running out of memory
                    session.fail(error)
                    self._deliver()
                finally:
                    self._turn.release()
                continue
            waited_for = self._driver is not None and session.outstanding <= 1  # its caller wakes us if need be
            self._watching = session.busy and not waited_for and self._left_to_callers()
            if self._watching or self._driver is not None or unneeded():
                with contextlib.suppress(queue.Empty):
                    idle = IDLE_SECONDS if session.arena.slabs else None
                    self._work.get(timeout=_WATCH_SECONDS if self._watching else idle)

    def _drive(self, done: Callable[[], bool] | None, until: float = math.inf) -> None:
        session = self.session
        outer, self._driver = self._driver, threading.get_ident()
        try:
            # A caller who polls `result(0)` gets a step too.
            if not self._closed and (done is None or (monotonic() >= until and not done())):
                session.step(0)
                self._deliver()
            while done is not None and not self._closed and not done() and (now := monotonic()) < until:
                at_once = session.unsent or (not self.awaited and self._spinner.goes_on())
                session.step(0 if at_once else until - now)
                self._deliver()
        finally:
            self._driver = outer
            if self._closed:
                self._release()

    def _deliver(self) -> None:
        sleepers = bool(self.awaited)
        self.session.deliver()
        if sleepers and not self.awaited:
            self._attended_at = monotonic()
        if self._blocked:
            with self._room:
                self._room.notify_all()
        while self._callbacks and not self._calling_back:
            try:
                self._calling_back = True
                with contextlib.suppress(SystemExit):  # it must not end the thread that other futures count on
                    self._callbacks.popleft()()
            finally:
                self._calling_back = False

    def _release(self) -> None:
        if not self._released:
            self._released = True
            self.session.close(CLOSED)
            self._deliver()
            self._work.put(None)
