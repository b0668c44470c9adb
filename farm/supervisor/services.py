"""The processes that speak HTTP and gRPC: the gateway's, and the one behind `--metrics`."""

import importlib.util
import os
import re
import socket
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from farm.channel import Message
from farm.config import FarmConfig
from farm.errors import SetupError
from farm.spin import usable_cores
from farm.supervisor.plan import Role
from farm.supervisor.site import find_host, is_loopback, listen_error

_EXTRA = ("aiohttp", "grpc", "tritonclient", "uvloop")
_CORES_PER_GATEWAY = 4
_MOST_GATEWAYS = 8


class Port(NamedTuple):
    """A port that is this farm's until it stops."""

    holder: socket.socket
    where: str  # HOST:PORT
    loopback: bool

    def listen(self, stack: ExitStack) -> int:
        """One process's own listener. Connections wait in it while that process starts or restarts."""
        return stack.enter_context(_listener(self.holder)).fileno()


def service_roles(config: FarmConfig, stack: ExitStack) -> dict[Hashable, Role]:
    roles = _gateway_roles(config, stack) if config.http is not None or config.grpc is not None else {}
    if config.metrics is not None:
        port = _reserve("metrics", config.metrics, stack)
        fd = port.listen(stack)
        setup = {"fd": fd, "local_only": port.loopback and not config.insecure}
        serves = [f"Metrics at http://{port.where}/metrics"]
        roles["metrics"] = Role("metrics", "farm.gateway.monitor", setup, fds=[fd], serves=serves)
    return roles


def _gateway_roles(config: FarmConfig, stack: ExitStack) -> dict[Hashable, Role]:
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise SetupError("--http and --grpc need the gateway extra. In the project's folder: pip install '.[gateway]'")
    token, tls = _token(config), _tls(config)
    given = {"http": config.http, "grpc": config.grpc}
    ports = {flag: _reserve(flag, value, stack) for flag, value in given.items() if value is not None}
    for flag, port in ports.items():
        if not (port.loopback or token or config.insecure):
            raise SetupError(
                f"--{flag} {port.where} can be reached from other hosts, so it needs a token: set FARM_TOKEN, or "
                "pass --token-file FILE. On a network that you trust, pass --insecure"
            )
    setup: Message = {
        "token": token,
        "tls": tls,
        "local_only": not (token or config.insecure),
        "max_bytes": config.max_body_mb << 20,
        "drain_seconds": config.drain_seconds,
        "grpc": ports["grpc"].where if "grpc" in ports else None,  # gRPC takes no descriptor, so it binds its own
    }
    prefixes = {"http": f"HTTP at http{'s' if tls else ''}://", "grpc": f"gRPC{' over TLS' if tls else ''} at "}
    serves = [f"{prefixes[flag]}{port.where}{' (needs the token)' if token else ''}" for flag, port in ports.items()]
    roles: dict[Hashable, Role] = {}
    for index in range(config.gateway_procs or min(_MOST_GATEWAYS, max(1, usable_cores() // _CORES_PER_GATEWAY))):
        fds = [ports["http"].listen(stack)] if "http" in ports else []
        own = {**setup, "http": next(iter(fds), None)}
        roles["gateway", index] = Role("gateway", "farm.gateway.main", own, fds=fds, serves=serves)
    return roles


def _reserve(flag: str, value: int | str, stack: ExitStack) -> Port:
    host, _, number = str(value).rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", number) or int(number) > 65535:
        raise SetupError(f"--{flag} {value}: give a port from 0 to 65535, or HOST:PORT, such as 0.0.0.0:8000")
    try:
        family, place = find_host(host.strip("[]") or "127.0.0.1", int(number))
        holder = stack.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(place)
        # From here our own listeners may share the port, and another farm's bind above fails.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        _listener(holder).close()  # Linux goes by the old options until somebody listens
    except OSError as error:
        raise listen_error(f"{value} for --{flag}", error) from None
    ip, port, *_ = holder.getsockname()
    return Port(holder, f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}", is_loopback(ip))


def _listener(holder: socket.socket) -> socket.socket:
    return socket.create_server(holder.getsockname(), family=holder.family, backlog=socket.SOMAXCONN, reuse_port=True)


def _token(config: FarmConfig) -> str | None:
    if config.token_file is not None:
        try:
            origin, token = config.token_file, Path(config.token_file).read_text("utf-8-sig", "replace")
        except OSError as error:
            raise SetupError(f"cannot read {config.token_file}: {error.strerror}. Check --token-file") from None
    elif token := os.environ.get("FARM_TOKEN", ""):
        origin = "FARM_TOKEN"
    else:
        return None
    if not re.fullmatch(r"[!-~]{1,4096}", token.strip()):
        raise SetupError(f"{origin} must hold one token of visible ASCII characters. Try `openssl rand -hex 32`")
    return token.strip()


def _tls(config: FarmConfig) -> tuple[str, str] | None:
    cert, key = config.tls_cert, config.tls_key
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise SetupError("TLS needs both --tls-cert and --tls-key")
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise SetupError(
            f"cannot use {cert} and {key}: {error.strerror}. Give a PEM certificate and its unencrypted key"
        ) from None
    return cert, key
