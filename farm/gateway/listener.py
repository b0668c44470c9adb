"""aiohttp's server, with a stop that cuts no request or reply short."""

import asyncio
import contextlib
import fcntl
import socket
import ssl
import termios
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web

_POLL_SECONDS = 0.01
_TLS_CLOSE_SECONDS = 600.0  # for a caller to read the end of its last reply


class Listener(web.Server):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._sockets: dict[object, Any] = {}  # by connection

    async def listen(self, fd: int, tls: ssl.SSLContext | None) -> None:
        self._socket = socket.socket(fileno=fd)
        options: dict[str, Any] = {"ssl": tls, "ssl_shutdown_timeout": _TLS_CLOSE_SECONDS} if tls else {}
        self._accepting = await asyncio.get_running_loop().create_server(
            self, sock=self._socket.dup(), backlog=socket.SOMAXCONN, **options
        )

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._sockets[handler] = transport.get_extra_info("socket")

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._sockets.pop(handler, None)

    async def drain(self, seconds: float, answering: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds

        async def wait_while(condition: Callable[[], bool]) -> None:
            await asyncio.sleep(_POLL_SECONDS)
            while condition() and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)

        self._accepting.close()
        self._socket.shutdown(socket.SHUT_RD)  # the supervisor holds it too, and callers would queue in vain
        # aiohttp's own shutdown stops reading at once, which would strand a body that is half sent.
        await wait_while(answering)
        self.pre_shutdown()
        await self.shutdown(max(_POLL_SECONDS, deadline - time.monotonic()))
        # And it returns with the ends of replies still in our buffers. Those are empty once the kernel's stay so.
        await wait_while(lambda: any(map(_is_sending, self._sockets.values())))


def _is_sending(connection: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return any(fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4)))
    return False
