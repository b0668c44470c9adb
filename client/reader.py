"""Reads a broker's messages, and acts on what they say of the calls and of the farm."""

import time
from typing import Any

from farm import caller, errors, wire
from farm.client.farms import Farms
from farm.client.ledger import Ledger
from farm.client.link import Link
from farm.client.results import read_result
from farm.client.rooms import Rooms
from farm.errors import BadInput, ModelError


class Reader:
    def __init__(self, ledger: Ledger, rooms: Rooms, farms: Farms) -> None:
        self._ledger, self._rooms, self._farms = ledger, rooms, farms

    def read(self, link: Link, now: float) -> None:
        """All that waits on the link."""
        ledger = self._ledger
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
                self._on_report(link, *fields)
            elif kind == wire.WELCOME:
                self._on_welcome(link, now, *fields)
            else:
                link.trouble = fields[0]
                ledger.lose(link, now)
            ledger.retry = bool(ledger.waiting)

    def _on_done(self, link: Link, frames: wire.Frames, load: list[int], stages: list[Any], replies: list[Any]) -> None:
        link.load = max(0, load[0] + len(replies) - len(link.calls))  # our own calls are counted where we choose
        ledger, unread, now = self._ledger, iter(frames), time.monotonic()
        link.crowd, link.answered_at = load[1] or 1, now
        link.calls[replies[0][0]].share.model.window = load[2:]
        link.full.clear()
        for request_id, queued, parts in replies:
            call = link.calls[request_id]
            try:
                value, large = read_result(parts, unread, call.out, call.named)
            except ValueError as error:
                ledger.end(call, ModelError(str(error)))
                continue
            if large or call.form in self._rooms.guesses:
                self._rooms.learn(call.form, large)
            ledger.end(call, None, value, (queued, now - call.created, stages))

    def _on_failed(self, link: Link, now: float, request_id: int, fields: list[str], at_door: bool) -> None:
        call, error = link.calls[request_id], errors.from_wire(fields)
        full = at_door and call.patient and call.future is not None and isinstance(error, errors.Overloaded)
        slowed = full and link.back_off(call, now, pipelining=len(self._ledger.calls) > 1)
        if call.future is None or not (slowed or isinstance(error, errors.Resend)):
            return self._ledger.end(call, error)
        if error.message in ("loading", "stopping"):
            self._farms.set_state(link, error.message, now)
        elif error.message == wire.UNSERVED:
            link.workerless.add(call.stream[0])
            if not at_door:
                call.note_moved()
            self._farms.set_state(link, link.state, now)
        elif error.message.startswith(wire.NOT_HELD):
            link.stop_sharing(int(error.message.removeprefix(wire.NOT_HELD)))
        self._ledger.take_back(call, now)

    def _on_report(self, link: Link, request_id: int, status: dict[str, Any]) -> None:
        self._ledger.end(link.calls[request_id], None, status)
        if not status["ready"]:
            self._farms.greet(link)  # its answer lets `wait_ready` turn to another farm

    def _on_welcome(self, link: Link, now: float, state: str, note: str, *window: int) -> None:
        link.trouble, link.window = note, window
        link.workerless = set(note[len(wire.NO_WORKER) :].split(", ") if note.startswith(wire.NO_WORKER) else ())
        if state == "stopping":
            self._ledger.keep_held_back(link)
        elif state == wire.STOPPED:  # it has answered all that it read
            for call in self._ledger.leave(link):
                self._ledger.take_back(call, now)
            state = "down"
        # A draining farm still serves its own Python models. Another's it turns away, which settles it.
        self._farms.set_state(link, "ready" if state == "stopping" and caller.via else state, now)
