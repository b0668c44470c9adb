"""The blocking client."""

import os
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy.typing as npt

from farm.client import readiness
from farm.client.call import Pending, Reply
from farm.client.codec import check_timeout
from farm.client.directory import settings
from farm.client.pump import Pump
from farm.client.session import Session
from farm.client.threads import Lock
from farm.errors import FarmError
from farm.tensors import Array

_MAP_WINDOW = 512
_MAP_BYTES = 32 << 20  # enough to keep a GPU fed; any more would only be shared memory to fault in and pin
_SLOW_SOURCE_SECONDS = 0.001
_clients: "weakref.WeakSet[FarmClient]" = weakref.WeakSet()


class FarmClient:
    """A connection to one or several farms. Safe to share between threads and to carry across a fork.

    `address` is a ZeroMQ address or several; it defaults to FARM_ADDRESS, then to the user's local farm.
    `keys` is a folder written by `farm keygen`; it defaults to FARM_KEYS.
    """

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
        self._pump: Pump | None = None
        self._lock = Lock()
        self._start()
        _clients.add(self)

    def infer(
        self,
        inputs: Any,
        model: str | None = None,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        named: bool = False,
    ) -> Any:
        """Run one request. `inputs` is an array, or a dict of them by name.

        Returns an array for one output and a dict by name for several, or always a dict if `named`.
        """
        pump = self._pump or self._start()
        codec, reply = pump.session.codec, Reply(pump)
        call = codec.new_call(reply, timeout, self.timeout)
        codec.fill(call, inputs, model, outputs, priority, named)
        pump.add(call)
        return reply.result()

    def submit(
        self,
        inputs: Any,
        model: str | None = None,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        named: bool = False,
    ) -> Pending:
        """Start a request and return its future. Blocks while too many are outstanding."""
        pump = self._pump or self._start()
        codec, pending = pump.session.codec, Pending(pump, self)
        call = codec.new_call(pending, timeout, self.timeout)
        codec.fill(call, inputs, model, outputs, priority, named)
        call.patient = True
        pump.add(call)
        return pending

    def map(
        self,
        items: Iterable[Any],
        model: str | None = None,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        named: bool = False,
    ) -> Iterator[Any]:
        """The result for each item, in order. Reads only as far ahead as the farm answers well within the timeout."""
        patience = check_timeout(self.timeout if timeout is None else timeout) / 8
        ahead: deque[Pending] = deque()
        window, source, slow, item = 4, iter(items), False, None
        failure: Exception | None = None
        try:
            while True:
                try:
                    # A live source, such as a camera, must not keep a finished result waiting for more input.
                    while failure is None and len(ahead) < window and not (slow and ahead and ahead[0].done()):
                        asked = time.monotonic()
                        item = next(source)
                        slow = time.monotonic() - asked > _SLOW_SOURCE_SECONDS
                        ahead.append(
                            self.submit(item, model, outputs=outputs, timeout=timeout, priority=priority, named=named)
                        )
                except Exception as error:
                    failure = error  # it takes its turn, after the results before it
                if not ahead:
                    break
                value = ahead[0].result()
                facts = ahead.popleft()._facts
                assert facts is not None
                limit = min(_MAP_WINDOW, _MAP_BYTES // (1 + _size(item) + _size(value)) + 4)
                window = min(window + 1, limit) if facts[1] < patience else max(window - 1, 1)
                yield value
            if failure is not None and not isinstance(failure, StopIteration):
                raise failure
        finally:
            failure = None  # a raised error's traceback holds this frame, so the frame must not hold the error
            while ahead:
                ahead.popleft().cancel()

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        """An array in shared memory. A request borrows it without a copy; it is read-only until the farm is done."""
        return (self._pump or self._start()).session.codec.empty(shape, dtype)

    def status(self, timeout: float | None = None) -> dict[str, Any]:
        """The farm's state, models, workers and statistics, as `farm status --json` prints them."""
        return self._status(timeout, roams=False)

    def wait_ready(self, timeout: float = 600.0) -> None:
        """Wait until a farm is there and every model has a warm worker."""
        wait = readiness.Wait(timeout)
        while True:
            try:
                report: dict[str, Any] | FarmError = self._status(wait.attempt_seconds(), roams=True)
            except FarmError as error:
                report = error
            if wait.is_over(report):
                return
            time.sleep(readiness.POLL_SECONDS)

    def close(self) -> None:
        """End outstanding requests with `Unavailable`. A client that is no longer referenced closes by itself."""
        if pump := self._pump:
            self._finalizer()
            pump.join()

    def __enter__(self) -> "FarmClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._addresses, self.timeout, self._keys)

    def _status(self, timeout: float | None, roams: bool) -> dict[str, Any]:
        pump = self._pump or self._start()
        reply = Reply(pump)
        call = pump.session.codec.new_call(reply, timeout, self.timeout)
        call.roams = roams
        pump.add(call)
        return reply.result()  # type: ignore[no-any-return]

    def _start(self) -> Pump:
        with self._lock:
            if self._pump is None:
                self._pump = Pump(Session(self._addresses, self._keys))
                self._finalizer = weakref.finalize(self, self._pump.close)
            return self._pump


def _reopen(addresses: list[str], timeout: float, keys: str | None) -> FarmClient:
    return FarmClient(addresses, timeout, keys=keys)


def _size(value: Any) -> int:
    return sum(map(_size, value.values())) if type(value) is dict else getattr(value, "nbytes", 0)


def _after_fork() -> None:
    for client in _clients:
        client._pump, client._lock = None, Lock()


os.register_at_fork(after_in_child=_after_fork)
