"""The calls that a session has taken on. Each waits or is on a link, until it has ended exactly once.

A call ends twice over: its caller gets an outcome, and later or at once the farm lets go of its memory. A call that
timed out therefore stays here, without a future, until the farm's reply or the link's end.
"""

import math
from collections import deque
from typing import Any

from farm import wire
from farm.client.arena import Arena
from farm.client.call import Answerable, Call
from farm.client.codec import Codec
from farm.client.farms import Farms
from farm.client.link import Link
from farm.client.rooms import Rooms
from farm.client.streams import Tallies
from farm.errors import DeadlineExceeded, FarmError, Unavailable

_GRACE_SECONDS = 1.0  # how long a new call waits for a farm to appear
_MAX_SENDS = 8

Outcome = tuple[Answerable, Any, BaseException | None, tuple[Any, ...] | None]


class Ledger:
    def __init__(self, arena: Arena, codec: Codec, rooms: Rooms, farms: Farms) -> None:
        self.calls: dict[int, Call] = {}
        self.bytes, self.totals = 0, Tallies()  # of `calls`
        self.waiting: dict[int, Call] = {}  # not on any link
        self.retry = False  # something changed that may let waiting calls go
        self.sweep_at = math.inf
        self.outcomes: deque[Outcome] = deque()  # for `deliver`
        self._arena, self._codec, self._rooms, self._farms = arena, codec, rooms, farms

    def take_on(self, call: Call) -> None:
        call.total = total = self.totals[call.stream]
        total.calls += 1
        total.bytes += call.size
        self.bytes += call.size
        self.calls[call.id] = call
        if call.deadline < self.sweep_at:
            self.sweep_at = call.deadline

    def wait(self, call: Call, now: float) -> None:
        self.waiting[call.id] = call
        self.sweep_at = min(self.sweep_at, now + _GRACE_SECONDS / 4)

    def take_back(self, call: Call, now: float) -> None:
        """The farm holds no part of the call."""
        if call.future is None:
            return self.end(call, None)
        self._unlink(call)
        self.wait(call, now)

    def leave(self, link: Link) -> list[Call]:
        """The link's calls. They, and those held back for it, may wait for the farm to return."""
        calls = list(link.calls.values())
        for call in calls:
            call.reached = True
        self.keep_held_back(link)
        return calls

    def keep_held_back(self, link: Link) -> None:
        """Calls that waited for room on the link may wait for its farm to return."""
        if link.state == "ready":
            for call in self.waiting.values():
                call.reached = True

    def lose(self, link: Link, now: float) -> None:
        """Close the link. A worker may still be using its calls' memory, so that is never handed out again."""
        calls = self.leave(link)
        for call in calls:
            for slot in [staged.slot for staged in call.staged or ()] + ([call.out] if call.out else []):
                self._arena.retire(slot[0])
            self._unlink(call)
            call.sends += 1
            call.note_moved()
        link.close()
        self._farms.set_state(link, "down", now)
        for call in calls:
            if call.future is None or call.sends >= _MAX_SENDS:
                self.end(call, Unavailable(f"the connection to {link.endpoint} broke {call.sends} times"))
            else:
                self.wait(call, now)
        self.retry = bool(self.waiting)

    def start_afresh(self, now: float) -> None:
        """Trust only `calls`, after an interruption that may have left the rest half changed."""
        for link in self._farms.links:
            self.lose(link, now)
        self.waiting = {key: call for key, call in self.calls.items() if call.future is not None}
        self.calls = dict(self.waiting)
        self.bytes, self.totals = 0, Tallies()
        for call in self.waiting.values():
            call.link = None
            self.take_on(call)
        self.retry = True
        self.sweep_at = self._farms.due_at = now

    def sweep(self, now: float) -> None:
        """Give up on the calls whose time has run out."""
        farms, due_at = self._farms, math.inf
        reachable = farms.reachable
        for call in [call for call in self.calls.values() if call.future is not None]:
            allowed = call.deadline - call.created
            if call.link is None and not reachable:
                if now >= call.deadline or (not call.reached and now >= call.created + _GRACE_SECONDS):
                    self.give_up(call, Unavailable(farms.explain()))
            elif now >= call.deadline:
                late, why = f"no answer to request {call.id} within {allowed:.3g} s", farms.explain_delay(call)
                self.give_up(call, DeadlineExceeded(f"{late}: {why}" if why else late))
            if call.future is not None:
                due_at = min(due_at, call.deadline if call.link else min(call.deadline, now + _GRACE_SECONDS / 4))
        self.sweep_at = max(due_at, now + 0.005)

    def give_up(self, call: Call, error: FarmError | None) -> None:
        if call.link is None:
            return self.end(call, error)
        if call.future is not None:
            if error is not None:
                self.outcomes.append((call.future, None, error, None))
            call.future = None
            if call.link.requests:
                call.link.flush()  # or the cancellation would overtake its request
            call.link.send(wire.encode((wire.CANCEL, call.id, error is not None)))

    def end(self, call: Call, error: FarmError | None, value: Any = None, facts: Any = None) -> None:
        if call.future is not None:
            self.outcomes.append((call.future, value, error, facts))
            call.future = None
        if call.link is None:
            self.waiting.pop(call.id, None)
        else:
            self._unlink(call)
        if call.staged:
            self._codec.release(call)
        self.bytes -= call.size
        call.total.calls -= 1
        call.total.bytes -= call.size
        del self.calls[call.id]

    def end_all(self, reason: str) -> None:
        for call in list(self.calls.values()):
            self.end(call, Unavailable(reason))
        self.bytes = 0

    def deliver(self) -> None:
        """Settle the futures of ended calls."""
        outcomes = self.outcomes
        while outcomes:
            future, value, error, facts = outcome = outcomes[0]
            try:
                del outcomes[0]
                future.settle(value, error, facts)
            except BaseException:  # such as Ctrl-C; settling a future twice does no harm
                outcomes.appendleft(outcome)
                raise

    def _unlink(self, call: Call) -> None:
        assert call.link is not None
        call.link.let_go(call)
        if call.out is not None:
            slot, call.out = call.out, None
            self._rooms.give_back(call.guess, slot)
