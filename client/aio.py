"""The asyncio client. The event loop drives the session, so there is no thread."""

import asyncio
import functools
import math
import os
import weakref
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy.typing as npt

from farm import wire
from farm.client import readiness
from farm.client.call import Call, Tagged
from farm.client.directory import settings
from farm.client.pump import CLOSED
from farm.client.session import Session
from farm.client.streams import Stream, stream_of
from farm.errors import FarmError, Unavailable
from farm.tensors import Array


class AsyncPending(Tagged, asyncio.Future[Any]):
    """An `asyncio.Future` for one request. Cancelling it keeps the request from running, if it has not."""

    __slots__ = ("_client", "_driver", "_facts", "id")
    _driver: "_LoopDriver"
    _client: object  # an unreferenced client closes, which must wait for its requests

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self._driver.add(self.id)
        return super().cancel(msg)

    def settle(self, value: Any, error: BaseException | None, facts: tuple[Any, ...] | None) -> None:
        if not self.done() and not self.get_loop().is_closed():
            self._facts = facts
            self.set_result(value) if error is None else self.set_exception(error)
        self._client = None


class _Turnstile(deque[asyncio.Future[None]]):
    moved_at = -math.inf  # when it last let someone through


class _LoopDriver:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.pid = os.getpid()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.closed = False
        self._fd: int = session.selector.fileno()
        self._turnstiles: dict[Stream, _Turnstile] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._scheduled, self._scheduled_at = False, 0.0

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.loop is not None and self.loop.is_running():
            raise FarmError("an AsyncFarmClient serves one event loop at a time; make one for each loop")
        if self.loop is not None and self.session.busy and not self.loop.is_closed():
            self.loop.call_soon(self._resume, self.loop)
        self._detach()
        self.loop = loop
        loop.add_reader(self._fd, self._step)

    def add(self, call: Call | int) -> None:
        """Calls added in one turn of the loop leave in one message, unless that turn is a long one."""
        if not self.closed:
            self.session.add(call)
            if not self._scheduled:
                self._step_soon()
            elif self.session.worth_sending(monotonic() - self._scheduled_at):
                self._step()

    async def wait_for_room(self, call: Call, stream: Stream) -> None:
        """However long the line is, but not while it stands still for the call's whole timeout."""
        loop, moved_at = asyncio.get_running_loop(), -math.inf
        while not self.session.has_room(stream) and not self.closed:
            if (left := max(moved_at - call.created, 0) + call.deadline - monotonic()) <= 0:
                raise call.found_no_room()
            turnstile = self._turnstiles.setdefault(stream, _Turnstile())
            turnstile.append(turn := loop.create_future())
            self._step_soon()
            timer = loop.call_later(left, _wake, turn)
            try:
                await turn
            finally:
                timer.cancel()
            moved_at = turnstile.moved_at
        if self.closed:
            raise Unavailable(CLOSED)
        call.restart()

    def close(self) -> None:
        if not self.closed and self.pid == os.getpid():
            self.closed = True
            self._detach()
            self.session.close(CLOSED)
            self._deliver()

    def close_soon(self) -> None:
        """For the finalizer, which may run on any thread."""
        if self.loop is not None and self.loop.is_running():
            self.loop.call_soon_threadsafe(self.close)
        else:
            self.close()

    def _resume(self, loop: asyncio.AbstractEventLoop) -> None:
        """A loop that left requests behind runs again."""
        if self.loop is not None and not self.loop.is_running() and not self.closed:
            self.attach(loop)
        if self.loop is loop:
            self._step()

    def _detach(self) -> None:
        if self.loop is not None and not self.loop.is_closed():
            self.loop.remove_reader(self._fd)
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at, self._scheduled = math.inf, False

    def _step_soon(self) -> None:
        assert self.loop is not None
        if not self._scheduled and not self.loop.is_closed():
            self._scheduled, self._scheduled_at = True, monotonic()
            self.loop.call_soon(self._step)

    def _step(self) -> None:
        assert self.loop is not None
        if self.closed:
            return
        self._scheduled = False
        try:
            self.session.step(0)
        except Exception as error:  # such as running out of memory
            self.session.fail(error)
        self._deliver()
        delay = self.session.due_in()
        if not delay:
            self._step_soon()
        elif (due_at := self.loop.time() + delay) < self._timer_at - 0.001:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self.loop.call_at(due_at, self._on_timer), due_at

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        self._step()

    def _deliver(self) -> None:
        self.session.deliver()
        if self._turnstiles:
            for stream, turnstile in self._turnstiles.items():
                self._let_through(stream, turnstile)
            self._turnstiles = {stream: turnstile for stream, turnstile in self._turnstiles.items() if turnstile}

    def _let_through(self, stream: Stream, turnstile: _Turnstile) -> None:
        """A few at a time: those woken take their room only in the loop's next turn."""
        for _ in range(len(turnstile) if self.closed else 64):
            if not turnstile or not (turnstile[0].done() or self.closed or self.session.has_room(stream)):
                break
            if not (turn := turnstile.popleft()).done():
                turnstile.moved_at = monotonic()
                turn.set_result(None)
            self._step_soon()  # also after a cancelled turn, or those behind it would wait for ever


def _wake(turn: asyncio.Future[None]) -> None:
    if not turn.done():
        turn.set_result(None)


class AsyncFarmClient:
    """`FarmClient` for asyncio, with the same arguments. Cancelling a task cancels its request."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        timeout: float = 30.0,
        *,
        keys: str | os.PathLike[str] | None = None,
    ) -> None:
        self._addresses, self._keys = settings(address, keys)
        self.address = ",".join(self._addresses)
        self.timeout = timeout
        self._start()

    async def infer(
        self,
        inputs: Any,
        model: str | None = None,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        named: bool = False,
    ) -> Any:
        """Run one request, like `FarmClient.infer`. Waits its turn while too many are outstanding."""
        driver = self._attached()
        pending, call = self._new_call(driver, timeout)
        if not driver.session.has_room():
            await driver.wait_for_room(call, stream_of(model, priority))
        driver.session.codec.fill(call, inputs, model, outputs, priority, named)
        call.patient = True
        driver.add(call)
        try:
            return await pending
        finally:
            del pending  # a raised error's traceback holds this frame, so the frame must not hold the error

    def submit(
        self,
        inputs: Any,
        model: str | None = None,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        named: bool = False,
        on_behalf_of: str = "",
    ) -> AsyncPending:
        """Start a request at once and return its future, which fails with `Overloaded` past the farm's bound.

        A server that relays for others names each in `on_behalf_of`, and the farm shares fairly among them.
        """
        driver = self._attached()
        pending, call = self._new_call(driver, timeout)
        driver.session.codec.fill(call, inputs, model, outputs, priority, named)
        if on_behalf_of:
            call.caller = ascii(on_behalf_of)[: wire.MAX_CALLER_CHARS]
        driver.add(call)
        return pending

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        """An array in shared memory, like `FarmClient.empty`."""
        return self._own_driver().session.codec.empty(shape, dtype)

    async def status(self, timeout: float | None = None) -> dict[str, Any]:
        return await self._status(timeout, roams=False)

    async def wait_ready(self, timeout: float = 600.0) -> None:
        wait = readiness.Wait(timeout)
        while True:
            try:
                report: dict[str, Any] | FarmError = await self._status(wait.attempt_seconds(), roams=True)
            except FarmError as error:
                report = error
            if wait.is_over(report):
                return
            await asyncio.sleep(readiness.POLL_SECONDS)

    async def close(self) -> None:
        """End outstanding requests with `Unavailable`."""
        self._driver.close()

    async def __aenter__(self) -> "AsyncFarmClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(AsyncFarmClient, keys=self._keys), (self._addresses, self.timeout)

    async def _status(self, timeout: float | None, roams: bool) -> dict[str, Any]:
        pending, call = self._new_call(self._attached(), timeout)
        call.roams = roams
        self._driver.add(call)
        return await pending  # type: ignore[no-any-return]

    def _new_call(self, driver: _LoopDriver, timeout: float | None) -> tuple[AsyncPending, Call]:
        if driver.closed:
            raise Unavailable(CLOSED)
        pending = AsyncPending(loop=driver.loop)
        pending._driver, pending._client, pending._facts = driver, self, None
        return pending, driver.session.codec.new_call(pending, timeout, self.timeout)

    def _attached(self) -> _LoopDriver:
        driver, loop = self._own_driver(), asyncio.get_running_loop()
        if driver.loop is not loop and not driver.closed:
            driver.attach(loop)
        return driver

    def _own_driver(self) -> _LoopDriver:
        if self._driver.pid != os.getpid():
            self._start()
        return self._driver

    def _start(self) -> None:
        self._driver = _LoopDriver(Session(self._addresses, self._keys))
        weakref.finalize(self, self._driver.close_soon)
