"""How far a gRPC stream is read ahead of its caller, which bounds what one who stops reading leaves here.

Each unanswered request is charged the size of recent replies to its kind: same model and outputs, and inputs of
about the same size.
"""

import asyncio

from farm.gateway.relay import Inference

_BYTES = 256 << 20
_UNKNOWN, _LEAST, _MOST = _BYTES // 32, _BYTES // 1024, _BYTES // 2
_MAX_KINDS = 4096

Charge = tuple[int | None, int]


class ReadAhead:
    def __init__(self) -> None:
        self._charged = 0
        self._sizes: dict[int | None, int] = {}
        self._released = asyncio.Event()

    async def wait_for_room(self) -> None:
        while self._charged >= _BYTES:
            self._released.clear()
            await self._released.wait()

    def charge(self, inference: Inference | None) -> Charge:
        """None stands for a request that could not be read."""
        kind = None
        if inference is not None:
            kind = hash((inference.model, *inference.outputs, *[a.size.bit_length() for _, a in inference.inputs]))
        size = self._sizes.get(kind, _UNKNOWN)
        self._charged += size
        return kind, size

    def release(self, charge: Charge, reply_bytes: int) -> None:
        kind, size = charge
        if len(self._sizes) >= _MAX_KINDS:
            self._sizes.clear()
        # By halves on the way down, or one error message would let a thousand large replies in.
        self._sizes[kind] = min(max(reply_bytes, self._sizes.get(kind, size) // 2, _LEAST), _MOST)
        self._charged -= size
        self._released.set()
