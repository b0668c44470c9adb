"""One request as the client keeps it, and the future that its caller holds."""

import math
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from farm import caller
from farm.client.arena import Slot
from farm.client.rooms import Guess
from farm.client.streams import Stream, Tally
from farm.client.threads import Condition
from farm.errors import DeadlineExceeded

if TYPE_CHECKING:
    from farm.client.link import Link


class Timing(NamedTuple):
    """Where a request's time went, in seconds. A request that was split reports the sums over its parts."""

    queue: float
    copy_in: float
    compute: float
    copy_out: float
    total: float  # as the client saw it, from submit to reply
    batch_size: int  # rows that ran together, this request's included
    worker: str
    model: str
    version: str


class Staged(NamedTuple):
    """A large tensor in shared memory."""

    slot: Slot
    size: int
    lent: Any  # the caller's own array from `empty`, or None for our copy


class Call:
    """Made by any thread; once handed to the session, touched only by whoever drives it."""

    __slots__ = (
        *("id", "future", "created", "deadline", "form", "data", "staged", "size", "priority", "stream", "caller"),
        *("named", "patient", "total", "link", "share", "out", "guess", "sends", "reached", "moved", "roams"),
    )
    total: Tally  # its stream's, once the session has taken it from the inbox
    share: Tally  # its stream's on its link
    roams: bool  # for a status call: it passes over a farm that lacks a worker
    guess: Guess  # what `out` was sized by

    def __init__(self, id: int, future: "Answerable", timeout: float) -> None:
        self.id = id
        self.future: Answerable | None = future  # None once the caller has its outcome
        self.created = now = time.monotonic()
        self.deadline = now + timeout
        self.form: bytes | None = None  # None asks for the farm's status
        self.data: Sequence[Any] = ()  # per tensor: bytes, a memoryview for a frame, or Staged
        self.staged: list[Staged] | None = None  # None if every tensor travels in the header
        self.size = self.priority = self.sends = 0
        self.stream: Stream = ("", 0)
        self.caller = ""
        self.named = False
        self.patient = False  # waits in the client while the farm's window is full
        self.link: Link | None = None
        self.out: Slot | None = None  # where the worker may write large outputs
        self.reached = False  # a farm was serving during its life, and may just be restarting
        self.moved = False  # a farm had taken it, so a full queue elsewhere must not end it

    def restart(self) -> None:
        """Waiting for room in the client's window does not use up a timeout, though it cannot put off a pipeline's."""
        waited = time.monotonic() - self.created
        self.created += waited
        self.deadline = min(self.deadline + waited, caller.deadline or math.inf)

    def note_moved(self) -> None:
        """It has left a farm that had taken it, and waits for another farm, and for room there."""
        self.moved = self.patient = self.reached = True

    def found_no_room(self) -> DeadlineExceeded:
        return DeadlineExceeded(
            f"request {self.id} was not sent: this client has as much outstanding as it may, "
            f"and the farm made no room within {self.deadline - self.created:.3g} s"
        )


class Answerable(Protocol):
    """A blocking or an asyncio future."""

    id: int

    def settle(self, value: Any, error: BaseException | None, facts: tuple[Any, ...] | None) -> None: ...


class Tagged:
    """What both kinds of future tell about their request."""

    id: int
    """The correlation ID, which also appears in the farm's logs."""
    _facts: tuple[Any, ...] | None

    @property
    def timing(self) -> Timing | None:
        """Where the time went; None until the request has succeeded."""
        if self._facts is None:
            return None
        queue, total, (copy_in, compute, copy_out, *rest) = self._facts
        return Timing(queue, copy_in, compute, copy_out, total, *rest)


class Awaited(Answerable, Protocol):
    def done(self) -> bool: ...


class Driver(Protocol):
    awaited: set[Awaited]

    def expect_observers(self) -> None: ...

    def call_back(self, callbacks: Callable[[], None]) -> None: ...

    def wait_for(self, pending: Awaited, timeout: float | None) -> float | None: ...

    def abandon(self, request_id: int) -> None: ...


class Reply:
    """For a caller who waits at once, and so needs none of what makes a `Future` costly."""

    __slots__ = ("_driver", "_outcomes", "id")
    id: int

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def done(self) -> bool:
        return not self._outcomes.empty()

    def result(self) -> Any:
        try:
            self._driver.wait_for(self, None)
            value, error = self._outcomes.get()
        except BaseException:  # Ctrl-C, or whatever else a signal handler raises
            self._driver.awaited.discard(self)
            self._driver.abandon(self.id)
            raise
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # its traceback holds this frame; the cycle would keep the caller's inputs until a collection

    def settle(self, value: Any, error: BaseException | None, facts: tuple[Any, ...] | None) -> None:
        self._outcomes.put((value, error))
        self._driver.awaited.discard(self)


class _Waiters(list[Any]):
    """Where `concurrent.futures.wait` and `as_completed` sign up. Should that change, they would only be slower."""

    __slots__ = ("driver",)
    driver: Driver

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        self.driver.expect_observers()


class Pending(Tagged, Future[Any]):
    """A `concurrent.futures.Future` for one request. Cancelling it keeps the request from running, if it has not."""

    __slots__ = (
        *("id", "_facts", "_driver", "_client"),
        *("_state", "_result", "_exception", "_done_callbacks", "_condition", "_waiters"),
    )

    def __init__(self, driver: Driver, client: object) -> None:
        # In place of Future's own, most of whose time goes into a condition that we would throw away.
        self._state, self._result, self._exception, self._facts = "PENDING", None, None, None
        self._done_callbacks: list[Any] = []
        self._condition = Condition()
        self._waiters = waiters = _Waiters()
        self._driver = waiters.driver = driver
        self._client = client  # an unreferenced client closes, which must wait for its requests

    def result(self, timeout: float | None = None) -> Any:
        if self._facts and self._state == "FINISHED" and self._exception is None:
            return self._result
        try:
            return super().result(timeout if self._facts else self._driver.wait_for(self, timeout))
        finally:
            del self  # as in `Reply.result`

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(timeout if self._facts else self._driver.wait_for(self, timeout))

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        self._driver.expect_observers()
        super().add_done_callback(fn)

    def cancel(self) -> bool:
        if self.cancelled():
            return True
        if not super().cancel():
            return False
        self.set_running_or_notify_cancel()  # wakes concurrent.futures.wait
        self._driver.awaited.discard(self)
        self._driver.abandon(self.id)
        return True

    def settle(self, value: Any, error: BaseException | None, facts: tuple[Any, ...] | None) -> None:
        self._facts = facts
        try:
            self.set_result(value) if error is None else self.set_exception(error)
        except InvalidStateError:
            if self.cancelled():
                self._facts = None
        except BaseException:  # Ctrl-C, perhaps before the threads that wait for this future were woken
            with self._condition:
                self._condition.notify_all()
            raise
        self._driver.awaited.discard(self)
        self._client = None

    def _invoke_callbacks(self) -> None:
        if self._done_callbacks:
            self._driver.call_back(super()._invoke_callbacks)  # type: ignore[misc]
