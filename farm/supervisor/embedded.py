"""A private farm inside a script, notebook or test."""

import os
import signal
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from farm import address
from farm.client.blocking import FarmClient
from farm.config import check_name, load_config
from farm.errors import SetupError
from farm.supervisor import control
from farm.supervisor.process import Child, describe_exit

Model = str | os.PathLike[str]


class Farm:
    """`models` are what `farm up` takes, or a dict of them by name. `settings` are those of farm.toml.

    The farm runs in processes of its own, which end with this one at the latest.
    """

    def __init__(
        self,
        *models: Model | Sequence[Model] | Mapping[str, Model],
        config: Model | None = None,
        **settings: Any,
    ) -> None:
        self._models = [argument for entry in models for argument in _arguments(entry)]
        self._config = None if config is None else os.fspath(config)
        private = f"ipc://{address.user_folder()}/private-{os.urandom(6).hex()}"
        self.address = address.resolve(settings.get("address") or private)
        self._settings = msgspec.to_builtins({**settings, "address": self.address}, enc_hook=_plain)
        self._stop: Any = None
        self._starting = threading.Lock()
        self.pid: int | None = None
        """The supervisor's."""

    def start(self) -> "Farm":
        """Return once every model is warm, or raise the reason why one cannot be served."""
        with self._starting:
            if self._stop is not None and self._stop.alive:
                child, owner = self._stop.peek()[2]
                if owner != os.getpid() or not child.exited():
                    return self
                self._stop()
            self._spawn()
        return self

    def client(self, timeout: float = 30.0) -> FarmClient:
        """A client of this farm, which it starts if need be."""
        with self._starting:
            if self._stop is None:
                self._spawn()
        client = FarmClient(self._local_address, timeout)
        client._farm = self  # type: ignore[attr-defined]  # an unreferenced farm stops
        return client

    def reload(self) -> None:
        """Apply changed config and model files, like `farm reload`."""
        control.command(self.address, {"command": "reload"})

    def scale(self, procs: int) -> None:
        """Change the number of workers, like `farm scale`."""
        control.command(self.address, msgspec.to_builtins({"command": "scale", "procs": procs}, enc_hook=_plain))

    def close(self) -> None:
        """Answer what the farm has accepted, then stop it."""
        if self._stop is not None:
            self._stop()

    def __enter__(self) -> "Farm":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self) -> None:
        config = load_config(self._models, self._config, self._settings)
        self._local_address = f"ipc://{address.local_path(self.address)}"
        setup = {"arguments": (self._models, self._config, self._settings)}
        child = Child(
            "farm.supervisor.hosted",
            {**setup, "log_level": config.log_level, "log_json": config.log_json},
            threads=None,
        )
        self.pid, self._stop = child.pid, weakref.finalize(self, _stop, child, os.getpid())
        try:
            while (message := child.channel.receive()) is not None and "ready" not in message:
                if "failed" in message:
                    raise SetupError(message["failed"])
            if message is None:
                raise SetupError(f"the farm's supervisor {describe_exit(child.last_status())}")
        except BaseException:
            self._stop()
            raise


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else os.fspath(value)


def _arguments(entry: Any) -> list[str]:
    if callable(entry):
        raise SetupError(f'got {entry!r}, but workers load a Python model from its file. Pass "FILE.py:NAME"')
    if isinstance(entry, Mapping):
        return [f"{check_name(str(name))}={os.fspath(path)}" for name, path in entry.items()]
    return [os.fspath(path) for path in ([entry] if isinstance(entry, str | os.PathLike) else entry)]


def _stop(child: Child, owner: int) -> None:
    if owner == os.getpid():
        try:
            child.signal(signal.SIGTERM)
            while child.channel.socket.fileno() >= 0 and child.channel.receive() is not None:
                pass
        finally:
            child.reap()
