"""Where a farm is found: its ZeroMQ address, and the local sockets beside it."""

import os
import stat
from urllib.parse import quote

from farm.errors import FarmError, SetupError

# Beside the local ZeroMQ socket: shared memory is passed over the first, the owner's commands over the second.
SHM_SUFFIX, CONTROL_SUFFIX = ".shm", ".ctl"


def user_folder() -> str:
    # Not XDG_RUNTIME_DIR or TMPDIR: a shell, a service and a cron job must all find the same farm.
    return f"/tmp/farm-{os.geteuid()}"


def check_user_folder() -> None:
    """Make the user's folder, and refuse one that someone else could have put a socket in."""
    folder = user_folder()
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
    except OSError as error:
        raise SetupError(f"cannot make {folder}: {error.strerror}. The farm needs a writable /tmp") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise SetupError(f"{folder} is not a folder that only you can write to. Remove it, or have root do so")


def resolve(address: str | None = None) -> str:
    """The given address, else FARM_ADDRESS, else the user's default, in its full form."""
    address = address or os.environ.get("FARM_ADDRESS")
    if not address:
        check_user_folder()
        return f"ipc://{user_folder()}/default"
    address = address.strip()
    if path := ipc_path(address):
        return f"ipc://{os.path.abspath(path)}"
    if not address.startswith("ipc://@"):
        split_tcp(address)
    return address


def ipc_path(address: str) -> str | None:
    """The socket file of an ipc address. Abstract sockets have no file, hence no permissions, and count as remote."""
    return address[6:] if address.startswith("ipc://") and not address.startswith("ipc://@") else None


def split_tcp(address: str) -> tuple[str, int]:
    host, _, port = address[6:].rpartition(":")
    if not address.startswith("tcp://") or not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise FarmError(f"{address!r} is not an address. Write tcp://HOST:PORT or ipc:///PATH")
    return host.strip("[]"), int(port)


def join_tcp(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def local_path(address: str) -> str:
    """The local socket, which every farm binds whatever its address."""
    return ipc_path(address) or f"{user_folder()}/{quote(address.replace('://', '-'), safe=':')}"
