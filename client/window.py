"""How much a client may have outstanding before a caller who pipelines has to wait.

A backlog takes fresh shared memory, and a GPU worker needs several times longer to map and pin a slot than to run what
is in it. Left to grow freely, a backlog would slow the farm and so feed itself. So the window widens in paced steps.
"""

import math

REQUESTS = 1024
_FIRST_BYTES, _STEP_BYTES, _MOST_BYTES = 64 << 20, 8 << 20, 256 << 20
_STEP_SECONDS = 0.025  # for each busy client of the farm; about ten times what a step costs a worker
_MOST_CROWD = 16


class Window:
    def __init__(self) -> None:
        self.bytes = _FIRST_BYTES
        self.widen_at = math.inf

    def review(self, now: float, used: int, crowd: int) -> None:
        """Call it when the window is full, and at `widen_at`."""
        if now >= self.widen_at:
            self.bytes, self.widen_at = min(self.bytes + _STEP_BYTES, _MOST_BYTES), math.inf
        if self.widen_at == math.inf and self.bytes <= used and self.bytes < _MOST_BYTES:
            self.widen_at = now + _STEP_SECONDS * min(crowd, _MOST_CROWD)

    def narrow(self, held: int) -> None:
        """Idle memory has been given back, and `held` bytes are left."""
        self.bytes = max(_FIRST_BYTES, min(self.bytes, held))
