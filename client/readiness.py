"""When `wait_ready` is over, for both clients."""

import time
from typing import Any

from farm.errors import DeadlineExceeded, FarmError

POLL_SECONDS = 0.02


class Wait:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def attempt_seconds(self) -> float:
        return max(0.25, self._deadline - time.monotonic())

    def is_over(self, report: dict[str, Any] | FarmError) -> bool:
        """Whether the farm is ready, given its status or the failure to get it. Raises once time is up."""
        if isinstance(report, dict) and report["ready"]:
            return True
        if time.monotonic() < self._deadline:
            return False
        if isinstance(report, FarmError):
            raise report
        raise DeadlineExceeded(f"the farm is not ready after {self._timeout:g} s: {report['note'] or report['state']}")
