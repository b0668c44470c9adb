"""Holds clients' shared memory, hands it to workers, and notices when either kind of peer is gone.

The broker never maps a segment: it keeps the descriptor and knows the size.
"""

import contextlib
import itertools
import logging
import os
import resource
import selectors
import socket
from collections.abc import Callable

from farm import shm

log = logging.getLogger("farm.broker")
_MAX_SEGMENTS = 4096


class Owner:
    """The far end of one Unix socket: a client or a worker."""

    def __init__(self, registry: "Segments", line: socket.socket, number: int, is_worker: bool) -> None:
        self.registry = registry
        self.line = line
        self.number = number
        self.is_worker = is_worker
        self.identity: bytes | None = None
        self.segments: dict[int, tuple[int, int]] = {}  # descriptor and size
        self.turned_away = False  # some segment of its was not taken, for want of descriptors
        self.readers: dict[int, set[bytes]] = {}  # the workers that have mapped each

    def size_of(self, segment: int) -> int | None:
        if segment not in self.segments:
            self.registry.read(self)  # it was sent before the request that names it, but on another socket
        return self.segments[segment][1] if segment in self.segments else None


class Segments:
    def __init__(
        self,
        for_clients: socket.socket,
        for_workers: socket.socket,
        forget: Callable[[bytes, int, int], None],
    ) -> None:
        self.clients: dict[bytes, Owner] = {}
        self.workers: dict[bytes, Owner] = {}
        self.gone: list[Owner] = []  # for the loop to act on, and empty
        self._by_number: dict[int, Owner] = {}
        self._numbers = itertools.count(1)
        self._forget = forget
        self._most_fds = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2  # the rest is for connections
        self._selector = selectors.EpollSelector()
        for listener in (for_clients, for_workers):
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, (listener, listener is for_workers))

    def fileno(self) -> int:
        return self._selector.fileno()

    def poll(self) -> None:
        for key, _ in self._selector.select(0):
            if isinstance(key.data, Owner):
                self.read(key.data)
            else:
                self._accept(*key.data)

    def read(self, owner: Owner) -> None:
        while owner.number in self._by_number:
            try:
                self._handle(owner, *shm.receive(owner.line))
            except BlockingIOError:
                return
            except OSError:
                self._close(owner)

    def _accept(self, listener: socket.socket, is_worker: bool) -> None:
        while True:
            try:
                line, _ = listener.accept()
            except OSError as error:
                if not isinstance(error, BlockingIOError):
                    log.warning("cannot accept a connection: %s", error)
                return
            line.setblocking(False)
            owner = Owner(self, line, next(self._numbers), is_worker)
            self._by_number[owner.number] = owner
            self._selector.register(line, selectors.EVENT_READ, owner)
            self.read(owner)

    def _handle(self, owner: Owner, message: object, fd: int | None) -> None:
        peers = self.workers if owner.is_worker else self.clients
        try:
            match message:
                case bytes(identity) if owner.identity is None and identity not in peers:
                    owner.identity, peers[identity] = identity, owner
                case [shm.ADD, int(segment)] if segment not in owner.segments:
                    if fd is None or fd >= self._most_fds or len(owner.segments) >= _MAX_SEGMENTS:
                        owner.turned_away = True
                    elif size := shm.sealed_size(fd):
                        owner.segments[segment], fd = (fd, size), None
                case [shm.DROP, int(segment)]:
                    self._drop(owner, segment)
                case [shm.FETCH, int(number), int(segment)] if owner.is_worker and owner.identity:
                    client = self._by_number.get(number)
                    if client is not None and segment in client.segments:
                        client.readers.setdefault(segment, set()).add(owner.identity)
                        shm.send(owner.line, True, client.segments[segment][0])
                    else:
                        shm.send(owner.line, False)
                case _:
                    raise ConnectionResetError
        finally:
            if fd is not None:
                os.close(fd)

    def _drop(self, owner: Owner, segment: int) -> None:
        with contextlib.suppress(KeyError):
            os.close(owner.segments.pop(segment)[0])
        for worker in owner.readers.pop(segment, ()):
            self._forget(worker, owner.number, segment)

    def _close(self, owner: Owner) -> None:
        del self._by_number[owner.number]
        self._selector.unregister(owner.line)
        owner.line.close()
        for segment in list(owner.segments):
            self._drop(owner, segment)
        if owner.identity is not None:
            del (self.workers if owner.is_worker else self.clients)[owner.identity]
            self.gone.append(owner)
