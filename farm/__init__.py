"""A multiprocess inference farm over ZeroMQ."""

# Nothing more is imported, not even `typing`: the `farm` command cannot handle Ctrl-C until this file has run.
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from farm.client.aio import AsyncFarmClient
    from farm.client.blocking import FarmClient
    from farm.client.call import Pending, Timing
    from farm.errors import BadInput, DeadlineExceeded, FarmError, ModelError, Overloaded, Unavailable, WorkerLost
    from farm.supervisor.embedded import Farm

__all__ = [
    "AsyncFarmClient",
    "BadInput",
    "DeadlineExceeded",
    "Farm",
    "FarmClient",
    "FarmError",
    "ModelError",
    "Overloaded",
    "Pending",
    "Timing",
    "Unavailable",
    "WorkerLost",
]

# Python started in a clone finds this folder before the installed one, and there its sub-packages lie beside it.
if not os.path.isdir(os.path.join(__path__[0], "client")):
    __path__.append(os.path.dirname(__path__[0]))

# Loaded on first use, so that each process imports only its own part.
_HOMES = {
    **dict.fromkeys(__all__, "farm.errors"),
    "AsyncFarmClient": "farm.client.aio",
    "FarmClient": "farm.client.blocking",
    "Pending": "farm.client.call",
    "Timing": "farm.client.call",
    "Farm": "farm.supervisor.embedded",
}


def __getattr__(name: str) -> "Any":
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'farm' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
