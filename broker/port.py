"""A ROUTER socket that clients connect to. Sending never blocks, and never drops a reply in silence."""

import logging
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

import zmq

from farm import keys, wire

log = logging.getLogger("farm.broker")
_UNREAD_MESSAGES = 4096  # what ZeroMQ queues for one client: more than a client's window can cause
_UNREAD_BYTES = 2 << 30  # likewise; smaller messages than `wire.LARGE_BYTES` are bounded by their number
_MARK_BYTES = 32 << 20
_MAX_METERS = 1024
_MAX_GREETED = 16384  # the latest clients, since ZeroMQ does not tell us who has left
_BACKLOG_BYTES = 64 << 20
_RESET = wire.encode((wire.RESET, "the client did not read its replies, so the farm let go of its requests"))


@dataclass
class _Backlog:
    messages: deque[tuple[bytes, wire.Frames]] = field(default_factory=deque)
    size: int = 0
    overflowed: bool = False


@dataclass
class _Meter:
    """The bytes that ZeroMQ holds for one client. Tracking a message is costly, so only one now and then is marked."""

    unmarked: int = 0
    marks: deque[tuple[zmq.MessageTracker, int]] = field(default_factory=deque)

    def unsent(self) -> int:
        while self.marks and self.marks[0][0].done:
            self.marks.popleft()
        return sum(size for _, size in self.marks)


class Port:
    def __init__(self, address: str, fd: int, local: bool, key_folder: str | None = None) -> None:
        self.local = local
        self.gone: list[bytes] = []  # clients whose requests should be dropped; for the loop to empty
        self.backlogs: dict[bytes, _Backlog] = {}
        self._meters: dict[bytes, _Meter] = {}
        self._greeted: OrderedDict[bytes, None] = OrderedDict()
        self.socket = wire.open_socket(zmq.ROUTER)
        self.socket.sndhwm = _UNREAD_MESSAGES
        self.socket.maxmsgsize = wire.MAX_REQUEST_BYTES
        self.socket.ipv6 = "[" in address
        self._authenticator = _require_keys(self.socket, key_folder) if key_folder else None
        # The supervisor holds the listening socket, so clients that connect while the broker restarts just wait.
        self.socket.set(zmq.USE_FD, fd)
        self.socket.bind(address)

    def send(self, client: bytes, header: bytes, frames: wire.Frames = ()) -> None:
        if client not in self.backlogs and self._try(client, header, frames):
            return
        backlog = self.backlogs.setdefault(client, _Backlog())
        if not backlog.overflowed:
            backlog.messages.append((header, frames))
            backlog.size += 256 + len(header) + sum(map(len, frames))
            if backlog.size > _BACKLOG_BYTES:
                log.warning("a client does not read its replies; it is told to reconnect")
                backlog.messages, backlog.overflowed = deque([(_RESET, ())]), True
                self.gone.append(client)

    def retry(self) -> None:
        for client, backlog in list(self.backlogs.items()):
            while backlog.messages and self._try(client, *backlog.messages[0]):
                header, frames = backlog.messages.popleft()
                backlog.size -= 256 + len(header) + sum(map(len, frames))
            if not backlog.messages:
                del self.backlogs[client]

    def greet(self, client: bytes, welcome: bytes) -> None:
        self._greeted[client] = None
        if len(self._greeted) > _MAX_GREETED:
            self._greeted.popitem(last=False)
        self.send(client, welcome)

    def announce(self, welcome: bytes) -> None:
        for client in self._greeted:
            self.send(client, welcome)

    def close(self) -> None:
        self.socket.close(linger=-1)  # the supervisor bounds the wait
        if self._authenticator is not None:
            self._authenticator.stop()

    def _try(self, client: bytes, header: bytes, frames: wire.Frames) -> bool:
        size = len(header) + sum(map(len, frames)) if frames else len(header)
        meter = self._meter(client) if size >= wire.LARGE_BYTES else None
        marked = None
        if meter is not None and meter.unmarked + size >= _MARK_BYTES:
            if meter.unsent() >= _UNREAD_BYTES:
                return False
            marked = zmq.Frame(header, track=True, copy=False)
        try:
            wire.send(self.socket, marked or header, frames, client)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self.gone.append(client)
        if meter is not None:
            meter.unmarked += size
            if marked is not None and marked.tracker is not None:
                meter.marks.append((marked.tracker, meter.unmarked))
                meter.unmarked = 0
        return True

    def _meter(self, client: bytes) -> _Meter:
        if client not in self._meters:
            if len(self._meters) >= _MAX_METERS:  # ZeroMQ does not tell us who has left
                self._meters = {other: meter for other, meter in self._meters.items() if meter.unsent()}
            self._meters[client] = _Meter()
        return self._meters[client]


class _Admitted:
    def __init__(self, public_keys: set[bytes]) -> None:
        self._public_keys = public_keys

    def callback(self, domain: str, key: bytes) -> bool:
        if key not in self._public_keys:
            log.warning("refused a client whose key is not in the key folder")
        return key in self._public_keys


def _require_keys(socket: "zmq.Socket[bytes]", folder: str) -> Any:
    from zmq.auth.thread import ThreadAuthenticator

    socket.curve_publickey, socket.curve_secretkey, admitted = keys.server_keys(folder)
    socket.curve_server = True
    # Without an authenticator, CURVE would admit anyone who knows the server's public key.
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.configure_curve_callback("*", _Admitted(admitted))
    authenticator.start()
    return authenticator
