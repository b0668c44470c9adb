"""The owner's commands: `down`, `reload` and `scale`. They have a Unix socket of their own."""

import contextlib
import os
import selectors
import socket
import struct
from collections.abc import Callable, Iterator

from farm import address
from farm.channel import Channel, Message
from farm.errors import SetupError, Unavailable


class ControlServer:
    def __init__(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ)
        self._listener = listener
        self._selector = selector
        self._channels: list[Channel] = []

    def poll(self) -> Iterator[tuple[Message, Channel]]:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if _peer(connection)[1] not in (0, os.geteuid()):
                    connection.close()
                    continue
                connection.setblocking(True)
                self._channels.append(Channel(connection))
                self._selector.register(self._channels[-1], selectors.EVENT_READ)
        for channel in list(self._channels):
            yield from ((message, channel) for message in channel.drain() if isinstance(message, dict))
            if channel.closed:
                self._channels.remove(channel)
                self._selector.unregister(channel)
                channel.socket.close()


def command(farm: str | None, message: Message, on_note: Callable[[str], None] = lambda note: None) -> Message:
    """Have the farm's supervisor carry out a command. Returns the roster after it, or nothing after `down`."""
    with _connect(address.resolve(farm)) as connection:
        _refuse_if_suspended(_peer(connection)[0])
        channel = Channel(connection)
        channel.send(message)
        while (answer := channel.receive()) is not None:
            if "failed" in answer:
                raise SetupError(f"{answer['failed']}\nThe farm serves as before.")
            if "ready" in answer:
                return answer["ready"]  # type: ignore[no-any-return]
            on_note(answer["note"])
    if message["command"] != "down":
        raise Unavailable("the farm stopped before it had carried out the command")
    return {}


def _peer(connection: socket.socket) -> tuple[int, int, int]:
    """The process, user and group at the other end."""
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def _refuse_if_suspended(pid: int) -> None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        if b"\nState:\tT" in status.read():
            raise Unavailable(f"the farm's supervisor is suspended. Resume it with `fg`, or `kill -CONT {pid}`")


def _connect(farm: str) -> socket.socket:
    for candidate in _spellings(farm):
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(address.local_path(candidate) + address.CONTROL_SUFFIX)
        except OSError as error:
            connection.close()
            if isinstance(error, PermissionError):
                raise Unavailable(f"the farm at {farm} takes commands only from the user who started it") from None
        else:
            return connection
    raise Unavailable(f"no farm of yours runs at {farm} on this host. Commands work only there, and only for its owner")


def _spellings(farm: str) -> list[str]:
    """A farm that listens on every interface is also the one at a loopback address."""
    if not farm.startswith("tcp://"):
        return [farm]
    host, port = address.split_tcp(farm)
    hosts = ("127.0.0.1", "localhost", "::1", "0.0.0.0", "*", "::")
    return [farm, *(address.join_tcp(other, port) for other in hosts if host in hosts)]
