"""Shared memory: sealed memfds, passed over a Unix socket.

A memfd has no name, so nothing outlives its last holder and a container's small /dev/shm does not matter. The socket
proves whose a segment is, and its closing tells the broker that the owner is gone.
"""

import ctypes
import fcntl
import mmap
import os
import socket
import sys
from typing import Any

import msgpack

AVAILABLE = sys.platform == "linux"
# Linux's own numbers and libc's own function, since conda's Pythons are built without them.
_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
# A peer sends its ZeroMQ identity first. Then clients send ADD and DROP, and workers FETCH.
ADD, DROP, FETCH = "add", "drop", "fetch"


def create(size: int) -> int:
    """A descriptor of `size` bytes that nobody can shrink, so mapping it can never end in SIGBUS."""
    fd: int = _libc.memfd_create(b"farm", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError:
        os.close(fd)
        raise
    return fd


def map_whole(fd: int) -> mmap.mmap:
    """With its pages in place, which is several times faster than faulting them in one by one."""
    return mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def sealed_size(fd: int) -> int | None:
    """The size of a segment made by `create`; None for any other descriptor."""
    try:
        return os.fstat(fd).st_size if fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK else None
    except OSError:
        return None


def connect(path: str, identity: bytes, blocking: bool) -> socket.socket:
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        line.setblocking(blocking)
        line.connect(path)
        send(line, identity)
    except OSError:
        line.close()
        raise
    return line


def send(line: socket.socket, message: Any, fd: int | None = None) -> None:
    if fd is None:
        line.send(msgpack.packb(message))
    else:
        socket.send_fds(line, [msgpack.packb(message)], [fd])


def receive(line: socket.socket) -> tuple[Any, int | None]:
    """One message and its descriptor. Raises ConnectionError once the peer is gone or sends nonsense."""
    data, fds, _, _ = socket.recv_fds(line, 512, 1)
    for extra in fds[1:]:
        os.close(extra)
    try:
        return msgpack.unpackb(data), fds[0] if fds else None
    except (ValueError, TypeError):
        if fds:
            os.close(fds[0])
        raise ConnectionResetError from None
