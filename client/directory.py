"""Finds the farms behind a client's addresses. A host name stands for every address that it resolves to."""

import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from farm import address
from farm.client.threads import start_daemon
from farm.errors import FarmError, Unavailable

REFRESH_SECONDS = 2.0


class Directory:
    def __init__(self, addresses: Sequence[str], on_change: Callable[[], None]) -> None:
        self._found: dict[str, list[str]] = {entry: [] if _is_name(entry) else [entry] for entry in addresses}
        self._names = [entry for entry, endpoints in self._found.items() if not endpoints]
        self._on_change = on_change
        self._lookup: threading.Thread | None = None
        self.refresh_at = 0.0 if self._names else float("inf")
        self.endpoints = self._list()
        self.trouble = ""

    def refresh(self, now: float) -> None:
        """Look the names up again, on a thread: a slow name server must not hold up requests."""
        self.refresh_at = now + (REFRESH_SECONDS if self.endpoints else REFRESH_SECONDS / 8)
        if self._lookup is None or not self._lookup.is_alive():
            self._lookup = start_daemon(self._look_up, "farm-dns")

    def _look_up(self) -> None:
        for name in self._names:
            host, port = address.split_tcp(name)
            try:
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                self.trouble = f"{host} does not resolve: {error}"  # the last answer stays in use
                continue
            self.trouble = ""
            ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]  # a dual-stack host is one farm
            self._found[name] = [address.join_tcp(str(entry[4][0]), port) for entry in ipv4 or found]
        if (endpoints := self._list()) != self.endpoints:
            self.endpoints = endpoints
            self._on_change()

    def _list(self) -> frozenset[str]:
        return frozenset(endpoint for endpoints in self._found.values() for endpoint in endpoints)


def settings(addresses: str | Sequence[str] | None, key_folder: Any) -> tuple[list[str], str | None]:
    """A client's addresses and key folder, from its arguments or the environment."""
    given = addresses or os.environ.get("FARM_ADDRESS") or ""
    entries = given.split(",") if isinstance(given, str) else list(given)
    try:
        resolved = [address.resolve(entry) for entry in entries if entry.strip()] or [address.resolve()]
    except FarmError as error:
        raise Unavailable(error.message) from None
    return resolved, os.fspath(key_folder) if key_folder else os.environ.get("FARM_KEYS")


def _is_name(entry: str) -> bool:
    if not entry.startswith("tcp://"):
        return False
    try:
        ipaddress.ip_address(address.split_tcp(entry)[0])
    except ValueError:
        return True
    return False
