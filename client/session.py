"""The core of both clients: follows each call until it has ended exactly once.

A session has no thread of its own. Any thread may `add`; one driver at a time calls `step`.

A call ends twice over: its caller gets an outcome, and later or at once the farm lets go of its memory. A call that
timed out therefore stays here, without a future, until the farm's reply or the link's end.
"""

import contextlib
import math
import selectors
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from farm import address, caller, errors, keys, shm, wire
from farm.client.arena import IDLE_SECONDS, Arena
from farm.client.call import Answerable, Call
from farm.client.codec import Codec
from farm.client.farms import Farms
from farm.client.link import Link
from farm.client.results import read_result
from farm.client.rooms import Rooms
from farm.client.streams import PARTS, Stream, Tallies, Tally
from farm.client.window import REQUESTS, Window
from farm.errors import BadInput, DeadlineExceeded, FarmError, ModelError, Unavailable

_GRACE_SECONDS = 1.0  # how long a new call waits for a farm to appear
_PASS_OVER_SECONDS = 1.0  # how long other farms come first once one has had no worker
_MAX_SENDS = 8
_PER_MESSAGE = 64
_GATHER_SECONDS, _LONGEST_GATHER_SECONDS = 15e-6, 0.002
_STEP_SECONDS = 0.0003  # about what a message costs on its way, however much it holds

Outcome = tuple[Answerable, Any, BaseException | None, tuple[Any, ...] | None]


class Session:
    def __init__(self, addresses: Sequence[str], key_folder: str | None) -> None:
        local = any(address.ipc_path(entry) for entry in addresses)
        remote = not all(address.ipc_path(entry) for entry in addresses)
        curve = keys.client_keys(key_folder) if key_folder and remote else None
        self.arena = Arena()
        self.codec = Codec(self.arena, shm.AVAILABLE and local)
        self._outcomes: deque[Outcome] = deque()
        self._calls: dict[int, Call] = {}
        self.selector = selectors.DefaultSelector()
        self._bytes, self._totals = 0, Tallies()  # of `_calls`
        # Callers race on this one, as a lock would queue them up. It is zeroed with the inbox, so no slip lasts.
        self._inbox_bytes = 0
        self._window = Window()
        self._inbox: deque[Call | int] = deque()  # new calls, and the IDs of abandoned ones
        self._waiting: dict[int, Call] = {}  # not on any link
        self._retry = False  # something changed that may let waiting calls go
        self._sweep_at = self._trim_at = math.inf
        self._rooms = Rooms(self.arena)
        self._asleep = False
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)
        self.selector.register(self._bell, selectors.EVENT_READ, self._bell)
        self._farms = Farms(addresses, curve, self.selector, self.ring)

    @property
    def busy(self) -> bool:
        return bool(self._calls or self._inbox or self._outcomes)

    @property
    def unsent(self) -> bool:
        return bool(self._inbox)

    @property
    def outstanding(self) -> int:
        return len(self._calls) + len(self._inbox)

    def has_room(self, stream: Stream | None = None) -> bool:
        """Whether a caller that pipelines may go on. However full the window, each stream may hold a part of one."""
        unsent, unsent_bytes, most_bytes = len(self._inbox), self._inbox_bytes, self._window.bytes
        if len(self._calls) + unsent < REQUESTS and self._bytes + unsent_bytes < most_bytes:
            return True
        if stream is None:
            return False
        total = self._totals.get(stream) or Tally()
        return (total.calls + unsent) * PARTS < REQUESTS and (total.bytes + unsent_bytes) * PARTS < most_bytes

    def worth_sending(self, gathering_seconds: float) -> bool:
        """Whether a caller that is still submitting should stop to send. The more it has in flight, the less haste."""
        return gathering_seconds > min(_GATHER_SECONDS * self.outstanding, _LONGEST_GATHER_SECONDS) + _STEP_SECONDS

    def add(self, call: Call | int) -> None:
        """Hand over a call, or the ID of one whose caller no longer waits."""
        if type(call) is Call:
            if guess := self._rooms.guesses.get(call.form):
                call.size += guess.size
            self._inbox_bytes += call.size
        self._inbox.append(call)
        if self._asleep:
            self._asleep = False
            self.ring()

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._ringer.send(b"!")

    def due_in(self) -> float:
        """Seconds until `step` has work even if no descriptor stirs."""
        if self._inbox or self._retry or self._outcomes:
            return 0.0
        due_at = self._trim_at
        if self._calls:
            due_at = min(due_at, self._sweep_at, self._farms.due_at, self._window.widen_at)
        return max(0.0, due_at - time.monotonic())

    def step(self, wait_seconds: float) -> None:
        self._asleep = wait_seconds > 0
        events = self.selector.select(min(self.due_in(), wait_seconds, 3600) if wait_seconds > 0 else 0)
        self._asleep = False
        try:
            self._act(events, time.monotonic())
        except BaseException:
            self._reconnect()
            raise

    def _act(self, events: list[tuple[selectors.SelectorKey, int]], now: float) -> None:
        for key, _ in events:
            if key.data is self._bell:
                with contextlib.suppress(BlockingIOError):
                    self._bell.recv(4096)
            elif key.data is not None and key.data.socket is not None and not key.data.watch():
                self._read(key.data, now)
                self._lose(key.data, now)
        if self._inbox or self._retry:
            self._send(now)
        if self._bytes >= self._window.bytes or now >= self._window.widen_at:
            self._window.review(now, self._bytes, max((link.crowd for link in self._farms.links), default=1))
        if now >= self._farms.due_at and self._calls:
            self._farms.maintain(now)
            self._retry = bool(self._waiting)
        if now >= self._sweep_at:
            self._sweep(now)
        if now >= self._trim_at or self.arena.dropped:
            self._trim(now)
        for link in self._farms.links:  # last, since a send can swallow the descriptor's signal
            self._read(link, now)

    def deliver(self) -> None:
        """Settle the futures of ended calls."""
        outcomes = self._outcomes
        while outcomes:
            future, value, error, facts = outcome = outcomes[0]
            try:
                del outcomes[0]
                future.settle(value, error, facts)
            except BaseException:  # such as Ctrl-C; settling a future twice does no harm
                outcomes.appendleft(outcome)
                raise

    def _reconnect(self) -> None:
        """Start afresh after `step` was interrupted, perhaps halfway through a message."""
        now = time.monotonic()
        if self._inbox and type(first := self._inbox[0]) is Call and first.id in self._calls:
            self._inbox.popleft()
        for link in self._farms.links:
            self._lose(link, now)
        self._waiting = {key: call for key, call in self._calls.items() if call.future is not None}
        self._calls = dict(self._waiting)
        self._bytes, self._totals = 0, Tallies()
        for call in self._waiting.values():
            call.link = None
            self._take_on(call)
        self._retry = True
        self._sweep_at = self._farms.due_at = now

    def fail(self, error: Exception) -> None:
        """End every call, after `step` has raised where no caller would hear of it."""
        self._end_all(f"the client cannot go on with its requests after {type(error).__name__}: {error}")

    def close(self, reason: str) -> None:
        for link in self._farms.links:
            self._lose(link, time.monotonic())
        self._end_all(reason)
        self.selector.close()
        self._bell.close()
        self._ringer.close()
        self.arena.clear()

    def _end_all(self, reason: str) -> None:
        while self._inbox:
            if type(call := self._inbox.popleft()) is Call:
                self._take_on(call)
        for call in list(self._calls.values()):
            self._end(call, Unavailable(reason))
        self._bytes = self._inbox_bytes = 0

    def _send(self, now: float) -> None:
        if self._retry:
            self._retry = False
            blocked = set()
            for call in list(self._waiting.values()):
                if call.stream not in blocked or not call.patient:
                    if self._place(call, now):
                        del self._waiting[call.id]
                    elif call.patient:
                        blocked.add(call.stream)
        inbox, self._inbox_bytes = self._inbox, 0
        for _ in range(len(inbox)):
            entry = inbox[0]
            if isinstance(entry, int):
                if entry in self._calls:
                    self._give_up(self._calls[entry], None)
            else:
                self._take_on(entry)
                if entry.deadline < self._sweep_at:
                    self._sweep_at = entry.deadline
                if not self._place(entry, now):
                    self._wait(entry, now)
            inbox.popleft()  # only now, so that `busy` never flickers
        for link in self._farms.links:
            if link.requests:
                link.flush()

    def _take_on(self, call: Call) -> None:
        call.total = total = self._totals[call.stream]
        total.calls += 1
        total.bytes += call.size
        self._bytes += call.size
        self._calls[call.id] = call

    def _place(self, call: Call, now: float) -> bool:
        link = self._farms.choose(call)
        if link is None:
            return False
        link.hold(call)
        if call.form is None:
            link.send(wire.encode((wire.STATUS, call.id)))
            return True
        data, out = call.data, None
        if call.staged is not None:
            data = [link.place(datum) for datum in data]
        if (guess := self._rooms.guesses.get(call.form)) and link.local and (slot := self._rooms.take(guess)):
            call.guess = guess
            slab, offset = call.out = slot
            out = (slab.number, offset, slab.slot_bytes) if link.share(slab) else None
        if (call.staged or out) and self._trim_at == math.inf:
            self._trim_at = now + IDLE_SECONDS
        seconds, resent = call.deadline - now, call.sends > 0
        movable = len(self._farms.links) > 1 and self._farms.has_other(link, call)
        link.requests.append((call.id, call.form, data, seconds, out, call.priority, call.caller, resent, movable))
        if link.frames or len(link.requests) >= _PER_MESSAGE:
            link.flush()
        return True

    def _wait(self, call: Call, now: float) -> None:
        self._waiting[call.id] = call
        self._sweep_at = min(self._sweep_at, now + _GRACE_SECONDS / 4)

    def _read(self, link: Link, now: float) -> None:
        while link.socket is not None and wire.readable(link.socket):
            header, frames = wire.receive(link.socket)
            try:
                kind, *fields = wire.decode(header)
            except BadInput as error:
                kind, fields = wire.REFUSED, [str(error)]
            if kind == wire.DONE:
                self._on_done(link, frames, *fields)
            elif kind == wire.FAILED:
                self._on_failed(link, now, *fields)
            elif kind == wire.REPORT:
                self._end(link.calls[fields[0]], None, fields[1])
                if not fields[1]["ready"]:
                    link.unserved[None] = now + _PASS_OVER_SECONDS
            elif kind == wire.WELCOME:
                state, link.trouble, *link.window = fields
                if state == wire.STOPPED:  # it has answered all that it read
                    for call in self._leave(link):
                        self._take_back(call, now)
                    state = "down"
                # A draining farm still serves its own Python models. Another's it turns away, which settles it.
                self._farms.set_state(link, "ready" if state == "stopping" and caller.via else state, now)
            else:
                link.trouble = fields[0]
                self._lose(link, now)
            self._retry = bool(self._waiting)

    def _on_done(self, link: Link, frames: wire.Frames, load: list[int], stages: list[Any], replies: list[Any]) -> None:
        link.load = max(0, load[0] + len(replies) - len(link.calls))  # our own calls are counted where we choose
        unread, now = iter(frames), time.monotonic()
        link.crowd, link.answered_at = load[1] or 1, now
        link.calls[replies[0][0]].share.model.window = load[2:]
        link.full.clear()
        for request_id, queued, parts in replies:
            call = link.calls[request_id]
            try:
                value, large = read_result(parts, unread, call.out, call.named)
            except ValueError as error:
                self._end(call, ModelError(str(error)))
                continue
            if large or call.form in self._rooms.guesses:
                self._rooms.learn(call.form, large)
            self._end(call, None, value, (queued, now - call.created, stages))

    def _on_failed(self, link: Link, now: float, request_id: int, fields: list[str], at_door: bool) -> None:
        call, error = link.calls[request_id], errors.from_wire(fields)
        full = at_door and call.patient and call.future is not None and isinstance(error, errors.Overloaded)
        slowed = full and link.back_off(call.stream, now, pipelining=len(self._calls) > 1)
        if call.future is None or not (slowed or isinstance(error, errors.Resend)):
            return self._end(call, error)
        if error.message in ("loading", "stopping"):
            self._farms.set_state(link, error.message, now)
        elif error.message == wire.UNSERVED:
            link.unserved[call.form] = now + _PASS_OVER_SECONDS
        elif error.message.startswith(wire.NOT_HELD):
            link.stop_sharing(int(error.message.removeprefix(wire.NOT_HELD)))
        self._take_back(call, now)

    def _take_back(self, call: Call, now: float) -> None:
        """The farm holds no part of the call."""
        if call.future is None:
            return self._end(call, None)
        self._unlink(call)
        self._wait(call, now)

    def _leave(self, link: Link) -> list[Call]:
        """The link's calls. They, and those held back for it, may wait for the farm to return."""
        calls = list(link.calls.values())
        for call in [*calls, *self._waiting.values()] if link.state == "ready" else calls:
            call.reached = True
        return calls

    def _lose(self, link: Link, now: float) -> None:
        calls = self._leave(link)
        for call in calls:
            for slot in [staged.slot for staged in call.staged or ()] + ([call.out] if call.out else []):
                self.arena.retire(slot[0])
            self._unlink(call)
            call.sends += 1
        link.close()
        self._farms.set_state(link, "down", now)
        for call in calls:
            if call.future is None or call.sends >= _MAX_SENDS:
                self._end(call, Unavailable(f"the connection to {link.endpoint} broke {call.sends} times"))
            else:
                self._wait(call, now)
        self._retry = bool(self._waiting)

    def _sweep(self, now: float) -> None:
        due_at = math.inf
        for link in self._farms.links:
            self._read(link, now)  # an answer that came in time counts, however late we look
            if link.full:
                link.full, self._retry = set(), True
        reachable = self._farms.reachable
        for call in [call for call in self._calls.values() if call.future is not None]:
            allowed = call.deadline - call.created
            if call.link is None and not reachable:
                if now >= call.deadline or (not call.reached and now >= call.created + _GRACE_SECONDS):
                    self._give_up(call, Unavailable(self._farms.explain()))
            elif now >= call.deadline:
                why = "" if call.link or self._farms.ready else f": {self._farms.explain()}"
                self._give_up(call, DeadlineExceeded(f"no answer to request {call.id} within {allowed:.3g} s{why}"))
            if call.future is not None:
                due_at = min(due_at, call.deadline if call.link else min(call.deadline, now + _GRACE_SECONDS / 4))
        self._sweep_at = max(due_at, now + 0.005)

    def _give_up(self, call: Call, error: FarmError | None) -> None:
        if call.link is None:
            return self._end(call, error)
        if call.future is not None:
            if error is not None:
                self._outcomes.append((call.future, None, error, None))
            call.future = None
            if call.link.requests:
                call.link.flush()  # or the cancellation would overtake its request
            call.link.send(wire.encode((wire.CANCEL, call.id, error is not None)))

    def _end(self, call: Call, error: FarmError | None, value: Any = None, facts: Any = None) -> None:
        if call.future is not None:
            self._outcomes.append((call.future, value, error, facts))
            call.future = None
        if call.link is None:
            self._waiting.pop(call.id, None)
        else:
            self._unlink(call)
        if call.staged:
            self.codec.release(call)
        self._bytes -= call.size
        call.total.calls -= 1
        call.total.bytes -= call.size
        del self._calls[call.id]

    def _unlink(self, call: Call) -> None:
        assert call.link is not None
        call.link.let_go(call)
        if call.out is not None:
            slot, call.out = call.out, None
            self._rooms.give_back(call.guess, slot)

    def _trim(self, now: float) -> None:
        if now >= self._trim_at:
            self._window.narrow(max(self.arena.trim(), self._bytes))
            self._trim_at = now + IDLE_SECONDS if self.arena.slabs else math.inf
        while self.arena.dropped:
            number = self.arena.dropped.popleft()
            for link in self._farms.links:
                link.unshare(number)
