"""A farm's place on the host: its lock, its listening sockets and its private folder."""

import contextlib
import errno
import fcntl
import grp
import hashlib
import ipaddress
import os
import shutil
import socket
import stat
import subprocess
import time
from pathlib import Path
from typing import Any

from farm import address, keys
from farm.config import FarmConfig
from farm.errors import SetupError

_LOCK_WAIT_SECONDS = 0.5  # for the janitor of a farm that was just killed
_MAX_PATH_BYTES = 107


class Site:
    def __init__(self, config: FarmConfig) -> None:
        self._config = config
        self.address = address.resolve(config.address)
        self._path = address.local_path(self.address)
        self.local_address = f"ipc://{self._path}"
        self.folder = Path(address.user_folder(), "run-" + hashlib.sha256(os.fsencode(self._path)).hexdigest()[:12])
        self._brokers_listeners: list[socket.socket] = []
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Site":
        try:
            self._open()
        except BaseException as error:
            self._stack.close()
            if isinstance(error, OSError):
                raise listen_error(self.address, error) from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def fds(self) -> list[int]:
        """For the broker."""
        return [listener.fileno() for listener in self._brokers_listeners]

    def leave_to_broker(self) -> None:
        """No other broker will follow. Once this one stops listening, newcomers are refused, not kept waiting."""
        for listener in self._brokers_listeners:
            listener.close()

    def _open(self) -> None:
        path, config = self._path, self._config
        if len(os.fsencode(path + address.SHM_SUFFIX)) > _MAX_PATH_BYTES:
            raise SetupError(
                f"{path} is too long for a Unix socket. Choose a path of at most {_MAX_PATH_BYTES - 4} bytes"
            )
        address.check_user_folder()
        group = self._group()
        sockets = [path, path + address.SHM_SUFFIX, path + address.CONTROL_SUFFIX]
        for file in sockets:
            if os.path.lexists(file) and not stat.S_ISSOCK(os.lstat(file).st_mode):
                raise SetupError(f"{file} exists and is not a socket. Choose another --address")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._start_janitor(self._lock(path + ".lock"), [str(self.folder), *sockets, path + ".lock"])
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(0o700)
        self._stack.callback(os.close, held := os.open(self.folder, os.O_RDONLY))
        fcntl.flock(held, fcntl.LOCK_SH)  # systemd's cleaner of old files passes over a locked folder
        self.control = self._listen(sockets[2], socket.SOCK_STREAM, None)
        self.workers_address, self.worker_lines = f"ipc://{self.folder}/workers", f"{self.folder}/lines"
        client_lines = self._for_broker(self._listen(sockets[1], socket.SOCK_SEQPACKET, group))
        local = self._for_broker(self._listen(path, socket.SOCK_STREAM, group))
        ports = [{"address": self.local_address, "fd": local, "local": True}]
        if self.address != self.local_address:
            fd = self._for_broker(self._listen_remote())
            ports.append({"address": self._bound_address, "fd": fd, "local": False, "key_folder": config.keys})
        workers = self._for_broker(self._listen(self.workers_address[6:], socket.SOCK_STREAM, None))
        self.broker_setup: dict[str, Any] = {
            "ports": ports,
            "workers": {"address": self.workers_address, "fd": workers},
            "client_lines": client_lines,
            "worker_lines": self._for_broker(self._listen(self.worker_lines, socket.SOCK_SEQPACKET, None)),
        }

    def _group(self) -> int | None:
        if self._config.group is None:
            return None
        try:
            gid = grp.getgrnam(self._config.group).gr_gid
        except KeyError:
            raise SetupError(f"there is no Unix group {self._config.group!r}. Check the `group` setting") from None
        if os.geteuid() and gid not in (os.getegid(), *os.getgroups()):
            raise SetupError(
                f"only a member of the group {self._config.group!r} can admit it. Add this user to it, and log in again"
            )
        if os.path.dirname(self._path) == address.user_folder():
            os.chmod(address.user_folder(), 0o711)  # members may pass through; each file has its own mode
        return gid

    def _lock(self, file: str) -> int:
        """ZeroMQ would let a second farm take over the socket's path."""
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            lock = os.open(file, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(lock), os.stat(file)):  # or its last holder has just removed it
                    return lock
            os.close(lock)
            if time.monotonic() > deadline:
                raise SetupError(
                    f"a farm already runs at {self.address}. Stop it with `farm down`, or choose another --address"
                )
            time.sleep(0.02)

    def _start_janitor(self, lock: int, files: list[str]) -> None:
        """A shell that holds the lock and removes our files once its input closes, even if we are killed."""
        try:
            janitor = subprocess.Popen(
                ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r _; exec rm -rf -- "$@"', "farm-janitor", *files],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                pass_fds=[lock],
                start_new_session=True,
            )
        finally:
            self._stack.callback(os.close, lock)
        self._stack.callback(janitor.communicate)

    def _listen(self, path: str, kind: int, group: int | None) -> socket.socket:
        listener = self._stack.enter_context(socket.socket(socket.AF_UNIX, kind))
        Path(path).unlink(missing_ok=True)
        listener.bind(path)
        os.chmod(path, 0o600 if group is None else 0o660)  # before listen(), so nobody slips in
        if group is not None:
            os.chown(path, -1, group)
        listener.listen(socket.SOMAXCONN)
        return listener

    def _listen_remote(self) -> socket.socket:
        config = self._config
        if config.keys:
            keys.server_keys(config.keys)
        if self.address.startswith("ipc://@"):
            self._bound_address = self.address
            listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind("\0" + self.address[7:])
            listener.listen(socket.SOMAXCONN)
            return listener
        family, place = find_host(*address.split_tcp(self.address))
        if not is_loopback(place[0]) and not config.keys and not config.insecure:
            raise SetupError(
                f"{self.address} can be reached from other hosts, so it needs keys: run `farm keygen KEYS` and pass "
                "--keys KEYS. On a network that you trust, pass --insecure"
            )
        self._bound_address = address.join_tcp(*place[:2])
        return self._stack.enter_context(socket.create_server(place, family=family, backlog=socket.SOMAXCONN))

    def _for_broker(self, listener: socket.socket) -> int:
        listener.setblocking(False)
        self._brokers_listeners.append(listener)
        return listener.fileno()


def find_host(host: str, port: int) -> tuple[int, Any]:
    """The address family and socket address to listen on. IPv4 if the host has both, as clients choose."""
    try:
        found = socket.getaddrinfo("0.0.0.0" if host == "*" else host, port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError(errno.EINVAL, f"{host!r} is not a host name") from None
    family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, place


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def listen_error(where: str, error: OSError) -> SetupError:
    cure = "Stop what uses it, or choose another" if error.errno == errno.EADDRINUSE else "Choose another address"
    return SetupError(f"cannot listen on {where}: {error.strerror}. {cure}")
