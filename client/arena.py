"""The client's shared memory: slabs of equal slots, reused so that workers map and pin each slab once."""

import itertools
import mmap
import os
import weakref
from collections import deque

from farm import shm
from farm.client.threads import Lock

_FIRST_SLAB_BYTES = 1 << 20
_LARGEST_SLAB_BYTES = 8 << 20  # a worker stalls while it pins one
_SPARE_BYTES = 512 << 20  # unused slabs beyond this go at once
IDLE_SECONDS = 5.0  # and any other after one to two of these


class Slab:
    def __init__(self, number: int, slot_bytes: int, slots: int) -> None:
        self.number = number
        self.slot_bytes = slot_bytes
        self.fd = shm.create(slot_bytes * slots)
        weakref.finalize(self, os.close, self.fd)
        self.memory = shm.map_whole(self.fd)
        self.offsets = [index * slot_bytes for index in reversed(range(slots))]  # of its free slots
        self.used = 0
        self.idle = False  # unused since the last trim
        self.retired = False


Slot = tuple[Slab, int]  # and the offset in it


class Arena:
    """Safe from any thread. Slots may be freed from finalizers."""

    def __init__(self) -> None:
        self.slabs: dict[int, Slab] = {}
        self.dropped: deque[int] = deque()  # slabs that the farms should forget
        self._open: dict[int, list[Slab]] = {}  # those not retired, by slot size
        self._freed: deque[Slot] = deque()
        self._numbers = itertools.count()
        self._lock = Lock()
        self.free = self._freed.append

    def allocate(self, size: int) -> Slot:
        # Four slot sizes to each doubling: at most a quarter is wasted.
        step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 3))
        slot_bytes = -(-size // step) * step or step
        with self._lock:
            self._collect()
            # The oldest first, so that the slabs which a burst has added fall idle, even under steady traffic.
            for slab in self._open.get(slot_bytes, ()):
                if slab.offsets:
                    break
            else:
                slab = self._grow(slot_bytes)
            slab.used += 1
            slab.idle = False
            return slab, slab.offsets.pop()

    def retire(self, slab: Slab) -> None:
        """Never hand out this slab's slots again: a worker that we can no longer hear from may still use them."""
        with self._lock:
            self._retire(slab)

    def trim(self) -> int:
        """Give back the slabs that nothing has used since the last call. Returns the bytes still held."""
        with self._lock:
            self._collect()
            for slab in [slab for slab in self.slabs.values() if not slab.used]:
                if slab.idle:
                    self._retire(slab)
                slab.idle = True
            return sum(len(slab.memory) for slab in self.slabs.values())

    def clear(self) -> None:
        self.slabs, self._open = {}, {}
        self._freed.clear()

    def _collect(self) -> None:
        while self._freed:
            slab, offset = self._freed.popleft()
            slab.used -= 1
            slab.offsets.append(offset)
            if slab.retired and not slab.used:
                self._drop(slab)

    def _grow(self, slot_bytes: int) -> Slab:
        spare = [slab for slab in self.slabs.values() if not slab.used]
        while sum(len(slab.memory) for slab in spare) > _SPARE_BYTES:
            self._retire(spare.pop(0))
        held = sum(len(slab.memory) for slab in self.slabs.values() if slab.slot_bytes == slot_bytes)
        slots = max(1, min(max(held, _FIRST_SLAB_BYTES), _LARGEST_SLAB_BYTES) // slot_bytes)
        slab = Slab(next(self._numbers), slot_bytes, slots)
        self.slabs[slab.number] = slab
        self._open.setdefault(slot_bytes, []).append(slab)
        return slab

    def _retire(self, slab: Slab) -> None:
        if not slab.retired:
            slab.retired = True
            self._open[slab.slot_bytes] = [other for other in self._open.get(slab.slot_bytes, ()) if other is not slab]
            if not slab.used:
                self._drop(slab)

    def _drop(self, slab: Slab) -> None:
        self.slabs.pop(slab.number, None)
        self.dropped.append(slab.number)
