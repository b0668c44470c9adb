"""The connection to one farm."""

import contextlib
import math
import os
import selectors
import socket
import struct
import time
import weakref
from collections.abc import Sequence
from typing import Any

import msgpack
import zmq

from farm import address, shm, wire
from farm.client.arena import Slab
from farm.client.call import Call, Staged
from farm.client.streams import PARTS, UNNAMED, Stream, Tallies

_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_ENDED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | _HANDSHAKE_FAILED
_RECENT_SECONDS = 1.0
_MOST_WINDOWS = 1.5  # for all of a model's streams; its queue holds two
_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    """Each attempt to connect is a new socket with a new identity, so nothing from an old one can arrive on it."""

    def __init__(self, endpoint: str, keys: tuple[bytes, bytes, bytes] | None, selector: selectors.BaseSelector):
        self.endpoint = endpoint
        self.socket: zmq.Socket[bytes] | None = None
        self.state = "down"  # then "connecting", "connected", and the farm's own: "loading", "ready", "stopping"
        self.trouble = ""  # why it is not ready, for error messages
        self.retry_at = self.opened_at = 0.0
        self.failures = 0
        self.calls: dict[int, Call] = {}
        self.shares = Tallies()
        self.window: Sequence[int] = (0, 0)  # for a model that has sent no reply to tell its own
        self.load = 0  # the farm's queue at its last reply
        self.crowd = 1  # the clients that share the window
        self.full: set[Stream] = set()  # streams that wait for an answer, or a moment, before they send more
        self.workerless: set[str] = set()  # models that have no worker there; we keep asking while there are any
        self.answered_at = -math.inf
        self.requests: list[Any] = []  # to go out in the next message
        self.frames: list[Any] = []
        self._pack = msgpack.Packer().pack  # making a packer costs more than packing a message
        self._keys = keys
        self._selector = selector
        self._path = address.ipc_path(endpoint)
        self._line: socket.socket | None = None
        self._shared: set[int] = set()
        self._refused: set[int] = set()  # slabs that the farm had no descriptor for
        _links.add(self)

    def open(self) -> None:
        self._identity = b"c" + os.urandom(15)
        dealer = wire.open_socket(zmq.DEALER)
        dealer.routing_id = self._identity
        dealer.rcvhwm = 0
        # We reconnect, not ZeroMQ. Told -1, it would discard the replies still unread when the farm hangs up.
        dealer.reconnect_ivl = 1 << 30
        dealer.connect_timeout = 1000
        dealer.tcp_maxrt = 10_000
        dealer.ipv6 = "[" in self.endpoint
        if self._keys and not self._path:
            dealer.curve_publickey, dealer.curve_secretkey, dealer.curve_serverkey = self._keys
        try:
            self._monitor = dealer.get_monitor_socket(
                zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | _ENDED, f"inproc://{self._identity.hex()}"
            )
        except zmq.ZMQError:
            dealer.close()
            raise
        self.socket = dealer
        self._selector.register(dealer.FD, selectors.EVENT_READ)
        self._selector.register(self._monitor.FD, selectors.EVENT_READ, self)
        self.state, self._shook_hands, self.opened_at = "connecting", False, time.monotonic()
        if shm.AVAILABLE:
            self._open_line()
        dealer.connect(self.endpoint)
        self.greet()

    def greet(self, recall: Sequence[str] = ()) -> None:
        """Ask for the farm's state, and for the calls that wait there for a worker for these models."""
        self.retry_at = float("inf")
        self.send(wire.encode((wire.HELLO, recall)))

    def watch(self) -> bool:
        """Read the socket's events; false once the connection has ended."""
        while wire.readable(self._monitor):
            (event,) = struct.unpack_from("=H", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_CONNECTED:
                self.state = "connected" if self.state == "connecting" else self.state
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._shook_hands = True
            else:
                self.trouble = self._refusal()
                return False
        return True

    def close(self) -> None:
        if self.socket is not None:
            with contextlib.suppress(KeyError):  # Ctrl-C may have cut `open` short
                self._selector.unregister(self.socket.FD)
                self._selector.unregister(self._monitor.FD)
            self.socket.disable_monitor()
            self._monitor.close(0)
            self.socket.close()
        self.close_line()
        self.socket, self.state, self.load, self.crowd, self.full = None, "down", 0, 1, set()
        self.calls, self.shares, self.requests, self.frames = {}, Tallies(), [], []
        self.workerless = set()

    def close_line(self) -> None:
        if self._line is not None:
            self._line.close()
        self._line = None
        self._shared.clear()
        self._refused.clear()

    def send(self, header: bytes, frames: wire.Frames = ()) -> None:
        assert self.socket is not None
        try:
            wire.send(self.socket, header, frames)
        except zmq.Again:
            return  # the connection has ended, which `watch` is about to tell

    def hold(self, call: Call) -> None:
        call.share = share = self.shares[call.stream]
        share.calls += 1
        share.bytes += call.size
        share.model.calls += 1
        share.model.bytes += call.size
        call.link = self
        self.calls[call.id] = call

    def let_go(self, call: Call) -> None:
        del self.calls[call.id]
        share = call.share
        share.calls -= 1
        share.bytes -= call.size
        share.model.calls -= 1
        share.model.bytes -= call.size
        call.link = None

    def has_room(self, call: Call) -> bool:
        """Whether the call fits in this client's share of the farm's window, which holds at least one."""
        if call.stream in self.full:
            return False
        share, crowd = self.shares[call.stream], self.crowd
        model = share.model
        calls, size = model.window or self.window
        if not share.calls or (model.calls * crowd < calls and (model.bytes + call.size) * crowd <= size):
            return True
        return all(
            tally.calls * crowd < calls * windows and (tally.bytes + call.size) * crowd <= size * windows
            for tally, windows in ((share, 1 / PARTS), (model, _MOST_WINDOWS))
        )

    def lacks_worker(self, model: str) -> bool:
        return model in self.workerless or (model == UNNAMED and bool(self.workerless))

    def back_off(self, call: Call, now: float, pipelining: bool) -> bool:
        """The model's queue is full. Returns whether to wait: a new call does while the farm works for this client."""
        stream = call.stream
        if call.moved or (pipelining and (len(self.calls) > 1 or now < self.answered_at + _RECENT_SECONDS)):
            self.full.add(stream)
            return True
        self.full.discard(stream)
        self.shares[stream].model.window = (0, 0)  # one at a time, so that the rest hear promptly too
        return False

    def flush(self) -> None:
        requests, frames, self.requests, self.frames = self.requests, self.frames, [], []
        self.send(wire.MAGIC + self._pack((wire.INFER, requests)), frames)

    def place(self, datum: Any) -> wire.Datum:
        """How one tensor travels on this link."""
        if type(datum) is Staged:
            (slab, offset), size, _ = datum
            if self.share(slab):
                return slab.number, offset
            datum = memoryview(slab.memory)[offset : offset + size]
        elif type(datum) is bytes:
            return datum
        self.frames.append(datum)
        return None

    @property
    def is_opening(self) -> bool:
        """Whether its farm has yet to answer, and has given no sign that it will not."""
        return (self.state == "connected" and not self.trouble) or (self.state == "connecting" and not self.failures)

    @property
    def local(self) -> bool:
        return self._path is not None and shm.AVAILABLE

    def share(self, slab: Slab) -> bool:
        """Make sure that the farm holds the slab; false if it cannot."""
        if slab.number not in self._shared:
            if slab.number in self._refused or (line := self._line or self._open_line()) is None:
                return False
            try:
                shm.send(line, (shm.ADD, slab.number), slab.fd)
            except OSError:
                return False
            self._shared.add(slab.number)
        return True

    def stop_sharing(self, number: int) -> None:
        """The farm could not take the slab, so what lies in it goes as frames."""
        self.unshare(number)
        self._refused.add(number)

    def unshare(self, number: int) -> None:
        self._refused.discard(number)
        if self._line is not None and number in self._shared:
            self._shared.remove(number)
            with contextlib.suppress(OSError):
                shm.send(self._line, (shm.DROP, number))

    def _open_line(self) -> socket.socket | None:
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._line = shm.connect(self._path + address.SHM_SUFFIX, self._identity, blocking=False)
        return self._line

    def _refusal(self) -> str:
        if self._path:
            try:
                os.stat(self._path)
                allowed = os.access(self._path, os.W_OK)
            except OSError as error:
                allowed = not isinstance(error, PermissionError)
            return "" if allowed else "this user may not use its socket. Its owner can admit a Unix group with --group"
        if self.state != "connected" or self._shook_hands:
            return ""
        if self._keys:
            return "it refused the handshake: the keys do not match the farm's, or it runs without keys"
        return "it refused the handshake: if the farm uses keys, pass keys=FOLDER or set FARM_KEYS"


def _leave_to_parent() -> None:
    """In a forked child: close what would keep a farm from noticing the parent's death."""
    for link in _links:
        link.close_line()


os.register_at_fork(after_in_child=_leave_to_parent)
