"""The core of both clients: takes calls from any thread, sends them, and waits for what happens next.

A session has no thread of its own. Any thread may `add`; one driver at a time calls `step`, then `deliver`.
"""

import contextlib
import math
import selectors
import socket
import time
from collections import deque
from collections.abc import Sequence

from farm import address, keys, shm, wire
from farm.client.arena import IDLE_SECONDS, Arena
from farm.client.call import Call
from farm.client.codec import Codec
from farm.client.farms import Farms
from farm.client.ledger import Ledger
from farm.client.reader import Reader
from farm.client.rooms import Rooms
from farm.client.streams import PARTS, Stream, Tally
from farm.client.window import REQUESTS, Window

_PER_MESSAGE = 64
_GATHER_SECONDS, _LONGEST_GATHER_SECONDS = 15e-6, 0.002
_STEP_SECONDS = 0.0003  # about what a message costs on its way, however much it holds


class Session:
    def __init__(self, addresses: Sequence[str], key_folder: str | None) -> None:
        local = any(address.ipc_path(entry) for entry in addresses)
        remote = not all(address.ipc_path(entry) for entry in addresses)
        curve = keys.client_keys(key_folder) if key_folder and remote else None
        self.arena = Arena()
        self.codec = Codec(self.arena, shm.AVAILABLE and local)
        self.selector = selectors.DefaultSelector()
        # Callers race on this one, as a lock would queue them up. It is zeroed with the inbox, so no slip lasts.
        self._inbox_bytes = 0
        self._window = Window()
        self._inbox: deque[Call | int] = deque()  # new calls, and the IDs of abandoned ones
        self._trim_at = math.inf
        self._rooms = Rooms(self.arena)
        self._asleep = False
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)
        self.selector.register(self._bell, selectors.EVENT_READ, self._bell)
        self._farms = Farms(addresses, curve, self.selector, self.ring)
        self._ledger = Ledger(self.arena, self.codec, self._rooms, self._farms)
        self._reader = Reader(self._ledger, self._rooms, self._farms)
        self.deliver = self._ledger.deliver

    @property
    def busy(self) -> bool:
        return bool(self._ledger.calls or self._inbox or self._ledger.outcomes)

    @property
    def unsent(self) -> bool:
        return bool(self._inbox)

    @property
    def outstanding(self) -> int:
        return len(self._ledger.calls) + len(self._inbox)

    def has_room(self, stream: Stream | None = None) -> bool:
        """Whether a caller that pipelines may go on. However full the window, each stream may hold a part of one."""
        ledger = self._ledger
        unsent, unsent_bytes, most_bytes = len(self._inbox), self._inbox_bytes, self._window.bytes
        if len(ledger.calls) + unsent < REQUESTS and ledger.bytes + unsent_bytes < most_bytes:
            return True
        if stream is None:
            return False
        total = ledger.totals.get(stream) or Tally()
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
        ledger = self._ledger
        if self._inbox or ledger.retry or ledger.outcomes:
            return 0.0
        due_at = self._trim_at
        if ledger.calls:
            due_at = min(due_at, ledger.sweep_at, self._farms.due_at, self._window.widen_at)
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
        ledger = self._ledger
        for key, _ in events:
            if key.data is self._bell:
                with contextlib.suppress(BlockingIOError):
                    self._bell.recv(4096)
            elif key.data is not None and key.data.socket is not None and not key.data.watch():
                self._reader.read(key.data, now)
                ledger.lose(key.data, now)
        if self._inbox or ledger.retry:
            self._send(now)
        if ledger.bytes >= self._window.bytes or now >= self._window.widen_at:
            self._window.review(now, ledger.bytes, max((link.crowd for link in self._farms.links), default=1))
        if now >= self._farms.due_at and ledger.calls:
            self._farms.maintain(now)
            ledger.retry = bool(ledger.waiting)
        if now >= ledger.sweep_at:
            self._sweep(now)
        if now >= self._trim_at or self.arena.dropped:
            self._trim(now)
        for link in self._farms.links:  # last, since a send can swallow the descriptor's signal
            self._reader.read(link, now)

    def _reconnect(self) -> None:
        """Start afresh after `step` was interrupted, perhaps halfway through a message."""
        if self._inbox and type(first := self._inbox[0]) is Call and first.id in self._ledger.calls:
            self._inbox.popleft()
        self._ledger.start_afresh(time.monotonic())

    def fail(self, error: Exception) -> None:
        """End every call, after `step` has raised where no caller would hear of it."""
        self._end_all(f"the client cannot go on with its requests after {type(error).__name__}: {error}")

    def close(self, reason: str) -> None:
        for link in self._farms.links:
            self._ledger.lose(link, time.monotonic())
        self._end_all(reason)
        self.selector.close()
        self._bell.close()
        self._ringer.close()
        self.arena.clear()

    def _end_all(self, reason: str) -> None:
        while self._inbox:
            if type(call := self._inbox.popleft()) is Call:
                self._ledger.take_on(call)
        self._inbox_bytes = 0
        self._ledger.end_all(reason)

    def _send(self, now: float) -> None:
        ledger = self._ledger
        if ledger.retry:
            ledger.retry = False
            blocked = set()
            for call in list(ledger.waiting.values()):
                if call.stream not in blocked or not call.patient:
                    if self._place(call, now):
                        del ledger.waiting[call.id]
                    elif call.patient:
                        blocked.add(call.stream)
        inbox, self._inbox_bytes = self._inbox, 0
        for _ in range(len(inbox)):
            entry = inbox[0]
            if isinstance(entry, int):
                if entry in ledger.calls:
                    ledger.give_up(ledger.calls[entry], None)
            else:
                ledger.take_on(entry)
                if not self._place(entry, now):
                    ledger.wait(entry, now)
            inbox.popleft()  # only now, so that `busy` never flickers
        for link in self._farms.links:
            if link.requests:
                link.flush()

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
        movable = len(self._farms.links) > 1 and self._farms.has_other(link, call.stream[0])
        link.requests.append((call.id, call.form, data, seconds, out, call.priority, call.caller, resent, movable))
        if link.frames or len(link.requests) >= _PER_MESSAGE:
            link.flush()
        return True

    def _sweep(self, now: float) -> None:
        for link in self._farms.links:
            self._reader.read(link, now)  # an answer that came in time counts, however late we look
            if link.full:
                link.full, self._ledger.retry = set(), True
        self._ledger.sweep(now)

    def _trim(self, now: float) -> None:
        if now >= self._trim_at:
            self._window.narrow(max(self.arena.trim(), self._ledger.bytes))
            self._trim_at = now + IDLE_SECONDS if self.arena.slabs else math.inf
        while self.arena.dropped:
            number = self.arena.dropped.popleft()
            for link in self._farms.links:
                link.unshare(number)
