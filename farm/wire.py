"""The wire format; docs/architecture.md describes each message.

A message is one header frame, then any large tensors as further frames. The header is `MAGIC` and a msgpack array
whose first element is the message's kind. Nothing is ever unpickled.

A *form* describes tensors, as `[[name, dtype, shape], ...]`, and travels as nested msgpack bytes: the same few recur,
so each process parses and checks one once and then finds it by its bytes. Beside a form goes its *data*, a list with
one entry per tensor: the bytes themselves, `[segment, offset]` in the client's shared memory, or nil for a frame.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import msgpack
import zmq

from farm.errors import BadInput

VERSION = 1
MAGIC = b"farm" + bytes([VERSION])

# Client to broker, and back.
HELLO, INFER, CANCEL, STATUS = "hello", "infer", "cancel", "status"
WELCOME, DONE, FAILED, REPORT, REFUSED, RESET = "welcome", "done", "failed", "report", "refused", "reset"
NOT_HELD = "not held: "  # and a segment's number, as the message of a Resend
UNSERVED = "unserved"  # another such message: the model has no worker
NO_WORKER = "waiting for a worker for "  # and the models' names, as the note of a WELCOME
STOPPED = "stopped"  # the state in a broker's last WELCOME
# Broker to worker, which answers with DONE.
RUN, FORGET, STOP = "run", "forget", "stop"

MAX_REQUEST_BYTES = 2 << 30
MAX_TENSORS = 1024
MAX_DIMENSIONS = 32
MAX_FORM_BYTES = 1 << 16
MAX_CALLER_CHARS = 256
MAX_PRIORITY = 9
# From this size on, a tensor goes through shared memory or in a frame of its own rather than in the header.
LARGE_BYTES = 32 << 10

THREAD_PREFIX = 47  # tells our ZeroMQ threads from the application's

Datum: TypeAlias = Any  # bytes | [segment, offset] | None
Frames: TypeAlias = Sequence[Any]  # zmq frames, or anything else with the buffer protocol

# pyzmq's constants are enums, which cost microseconds each time they are combined.
_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_send, _get = zmq.backend.Socket.send, zmq.backend.Socket.get


def encode(message: Any) -> bytes:
    return MAGIC + msgpack.packb(message)  # type: ignore[no-any-return]


def body(header: memoryview) -> memoryview:
    """The msgpack part of a header, once its version is known to be ours."""
    if header[:5] != MAGIC:
        if header[:4] == MAGIC[:4] and len(header) > 4:
            raise BadInput(
                f"the peer speaks farm protocol {header[4]} and this side speaks {VERSION}: "
                "install the same release of inference-farm on both"
            )
        raise BadInput("not a farm message")
    return header[5:]


def decode(header: memoryview) -> Any:
    return msgpack.unpackb(body(header), strict_map_key=False)


def send(socket: "zmq.Socket[bytes]", header: Any, frames: Frames = (), to: bytes | None = None) -> None:
    """Queue one message without blocking. The frames are not copied, so they must not change afterwards."""
    if to is not None:
        _send(socket, to, _MORE)
    if frames:
        _send(socket, header, _MORE)
        for frame in frames[:-1]:
            _send(socket, frame, _MORE, False)
        _send(socket, frames[-1], _NOW, False)
    else:
        _send(socket, header, _NOW)


def readable(socket: "zmq.Socket[bytes]") -> bool:
    """Whether a message waits. Call it until false before sleeping on the socket's edge-triggered descriptor."""
    return bool(_get(socket, _EVENTS) & _POLLIN)  # type: ignore[operator]


def receive(socket: "zmq.Socket[bytes]") -> tuple[memoryview, list[zmq.Frame]]:
    """The header and frames of the waiting message. On a ROUTER, read the sender's identity first."""
    last = header = socket.recv(_NOW, False)
    frames = []
    while last.more:
        last = socket.recv(_NOW, False)
        frames.append(last)
    return header.buffer, frames


@functools.cache
def context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """One per process, and not pyzmq's shared instance, which the application may end or wait for."""
    ours = zmq.Context()
    ours.set(zmq.MAX_SOCKETS, 1 << 15)  # each client takes three, and the default is 1,023
    ours.set(zmq.THREAD_NAME_PREFIX, THREAD_PREFIX)
    return ours


def open_socket(kind: int) -> "zmq.Socket[bytes]":
    """A socket that never drops a message and never holds up exit. Its owner bounds what it queues."""
    socket: zmq.Socket[bytes] = context(os.getpid()).socket(kind)
    socket.linger = 0
    socket.sndhwm = 0
    if kind == zmq.ROUTER:
        socket.router_mandatory = True
    # Notice a vanished host. ZeroMQ's own heartbeats would queue behind a large tensor and give false alarms.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 2
    socket.tcp_keepalive_intvl = 1
    socket.tcp_keepalive_cnt = 5
    return socket
