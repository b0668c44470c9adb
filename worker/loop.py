"""The worker's loop: launches batches as lanes allow, and answers them as they finish."""

import gc
import operator
import os
import select
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import msgspec
import zmq
from msgspec import Struct

from farm import caller, errors, shm, wire
from farm.errors import DeadlineExceeded, FarmError, ModelError
from farm.escort import escort_of
from farm.spin import Spinner
from farm.worker.batch import Gathered, Item
from farm.worker.mappings import Mappings, Pin
from farm.worker.recipes import Recipes
from farm.worker.runner import Flight, Runner

# While the GPU works we poll it, as CUDA's own wait does. Once nothing has happened for a while, naps cost little.
_POLL_GPU_SECONDS, _NAP_SECONDS = 0.01, 0.0002


class _Run(Struct, array_like=True, tag=wire.RUN):
    batch: int
    model: str
    items: list[Item]


class _Forget(Struct, array_like=True, tag=wire.FORGET):
    owner: int
    segment: int


class _Stop(Struct, array_like=True, tag=wire.STOP):
    pass


_decoder = msgspec.msgpack.Decoder(_Run | _Forget | _Stop)
_encoder = msgspec.msgpack.Encoder()
_deadline = operator.attrgetter("deadline")


class _Batch(Struct):
    """It runs as one piece, unless its items cannot merge or a failure has it halved."""

    id: int
    runner: Runner
    items: list[Item]
    results: list[Any]
    pieces: int = 0
    rows: int = 0
    copy_in: float = 0.0
    compute: float = 0.0
    copy_out: float = 0.0
    errors: dict[int, list[str]] = msgspec.field(default_factory=dict)
    frames: dict[int, list[Any]] = msgspec.field(default_factory=dict)


_Piece = tuple[_Batch, list[Item]]


class WorkerLoop:
    def __init__(self, runners: Mapping[str, Runner], lanes: int, pin: Pin | None, setup: Mapping[str, Any]) -> None:
        self._runners = runners
        self._recipes = {runner: Recipes(runner.info) for runner in runners.values()}
        self._lanes = lanes
        identity = setup["name"].encode()
        self._line = shm.connect(setup["lines"], identity, blocking=True)
        self._mappings = Mappings(self._line, pin)
        self._broker = wire.open_socket(zmq.DEALER)
        self._broker.routing_id = identity
        self._broker.connect(setup["broker"])
        self._alone = True  # the last batch held one request
        self._batches: dict[int, _Batch] = {}
        self._pieces: deque[_Piece] = deque()
        self._flights: list[tuple[Flight, _Piece, Gathered, int]] = []

    def run(self, device: str) -> None:
        """Serve until the broker says stop, or is gone."""
        self._send((wire.HELLO, device, self._lanes, [runner.info for runner in self._runners.values()]))
        sleeper = select.epoll()
        sleeper.register(self._broker.FD, select.EPOLLIN)
        sleeper.register(line := self._line.fileno(), select.EPOLLIN)
        spinner, escort, active_at, clock = Spinner(), escort_of(os.getpid()), 0.0, time.monotonic
        gc.freeze()
        while True:
            if self._flights and self._land():
                spinner.start(active_at := clock(), self._alone)
                escort.review(active_at)
            elif self._pieces and len(self._flights) < self._lanes:
                self._launch(self._pieces.popleft())
                spinner.start(active_at := clock(), self._alone)
            elif wire.readable(self._broker):
                if not self._receive():
                    return
            elif self._flights:
                os.sched_yield() if clock() - active_at < _POLL_GPU_SECONDS else time.sleep(_NAP_SECONDS)
            elif not spinner.goes_on() and line in dict(sleeper.poll()):
                return

    def _receive(self) -> bool:
        header, frames = wire.receive(self._broker)
        message = _decoder.decode(wire.body(header))
        if type(message) is _Forget:
            self._mappings.forgotten.append((message.owner, message.segment))
            self._release_mappings()
        elif type(message) is _Run:
            items, runner = message.items, self._runners[message.model]
            unread, self._alone = iter(frames), len(items) == 1
            for index, item in enumerate(items):
                item.index = index
                if frames:
                    item.data = [next(unread).buffer if datum is None else datum for datum in item.data]
            batch = self._batches[message.batch] = _Batch(message.batch, runner, items, [None] * len(items))
            pieces = [(batch, items)] if self._alone or runner.info.batching else [(batch, [item]) for item in items]
            batch.pieces = len(pieces)
            self._pieces.extend(pieces)
        return type(message) is not _Stop

    def _launch(self, piece: _Piece) -> None:
        batch, items = piece
        runner, start, ran = batch.runner, time.monotonic(), False
        try:
            caller.deadline = max(map(_deadline, items))
            if caller.deadline <= start:
                raise DeadlineExceeded("the request expired before it could run")
            gathered = Gathered(self._recipes[runner], items, self._mappings)
            pad = runner.round_rows(gathered.columns, gathered.rows) - gathered.rows if runner.info.batching else 0
            batch.copy_in += time.monotonic() - start
            ran = True
            self._flights.append((runner.launch(gathered.columns, gathered.wanted, pad), piece, gathered, pad))
        except Exception as error:
            self._fail(piece, error, ran)
        caller.deadline = None

    def _land(self) -> bool:
        for index, (flight, piece, gathered, pad) in enumerate(self._flights):
            if flight.ready():
                del self._flights[index]
                batch = piece[0]
                try:
                    outputs, (copy_in, compute, copy_out) = flight.collect()
                    start = time.monotonic()
                    gathered.scatter(outputs, pad, batch.results, batch.frames)
                except Exception as error:
                    self._fail(piece, error, True)
                else:
                    batch.copy_in += copy_in
                    batch.compute += compute
                    batch.copy_out += copy_out + time.monotonic() - start
                    batch.rows = max(batch.rows, gathered.rows)
                    self._piece_done(batch)
                return True
        return False

    def _fail(self, piece: _Piece, error: Exception, ran: bool) -> None:
        """Run the halves again until the guilty request is alone."""
        if isinstance(error, MemoryError):
            raise error
        batch, items = piece
        info = batch.runner.info
        for item in items:
            batch.frames.pop(item.index, None)
        if len(items) > 1 and (info.retries or not ran or info.backend != "python"):  # only code has side effects
            half = len(items) // 2
            batch.pieces += 1
            self._pieces.extendleft([(batch, items[half:]), (batch, items[:half])])
            return
        if not isinstance(error, FarmError):
            error = ModelError(f"model {info.name!r} failed: {error}")
        for item in items:
            batch.errors[item.index], batch.results[item.index] = errors.to_wire(error), None
        self._piece_done(batch)

    def _piece_done(self, batch: _Batch) -> None:
        batch.pieces -= 1
        if not batch.pieces:
            del self._batches[batch.id]
            counts, frames = {}, []
            for index, own in batch.frames.items():
                counts[index] = len(own)
                frames += own
            stages = (batch.copy_in, batch.compute, batch.copy_out, batch.rows or 1)
            self._send((wire.DONE, batch.id, stages, batch.results, batch.errors, counts), frames)
            if self._mappings.forgotten:
                self._release_mappings()

    def _release_mappings(self) -> None:
        self._mappings.release({item.owner for batch in self._batches.values() for item in batch.items})

    def _send(self, message: Any, frames: wire.Frames = ()) -> None:
        wire.send(self._broker, wire.MAGIC + _encoder.encode(message), frames)
