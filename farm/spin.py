"""Polls for a moment before sleeping.

Waking an idle core costs tens of microseconds, and a request wakes a dozen threads. Polling keeps cores awake.
"""

import os
from time import monotonic

from farm.errors import SetupError

# Beside a long computation a sleeper is woken at once, while a poller waits for its turn. So we sleep for a while.
_CROWDED_SECONDS, _REST_SECONDS = 0.001, 0.05
MANY_CORES = 8


def usable_cores() -> int:
    """The cores this process may use, a container's CPU quota included."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))


class Spinner:
    """`start` it after some work; poll without sleeping for as long as `goes_on`."""

    def __init__(self, is_broker: bool = False) -> None:
        cores = usable_cores()
        # Pollers that share a core only take turns. The broker comes first, as each request passes it twice.
        has_core = cores >= (2 if is_broker else 4)
        self._roomy = cores >= MANY_CORES
        given = os.environ.get("FARM_SPIN_MS")
        try:
            self._seconds = float(given or (2 if self._roomy else 0.3 if has_core else 0)) / 1000
        except ValueError:
            raise SetupError(f"FARM_SPIN_MS is {given!r}; give a number of milliseconds, or unset it") from None
        self._until = self._crowded_until = 0.0

    def start(self, now: float, alone: bool) -> None:
        """`alone` says that a single request is under way. On few cores, any more need them all for real work."""
        self._until = now + self._seconds if now > self._crowded_until and (alone or self._roomy) else 0.0

    def goes_on(self) -> bool:
        before = monotonic()
        if before >= self._until:
            return False
        os.sched_yield()  # the thread that we wait for may need this very core
        if (after := monotonic()) - before > _CROWDED_SECONDS:
            self._until, self._crowded_until = 0.0, after + _REST_SECONDS
        return True
