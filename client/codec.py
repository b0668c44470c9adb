"""Turns callers' arguments into calls."""

import functools
import itertools
import math
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np
import numpy.typing as npt

from farm import caller, tensors, wire
from farm.client.arena import Arena, Slot
from farm.client.call import Answerable, Call, Staged
from farm.client.results import BRIEF_COPY_BYTES
from farm.client.streams import Stream, stream_of
from farm.client.threads import Lock
from farm.errors import BadInput
from farm.tensors import Array

_MAX_TIMEOUT_S = 1e7
_NUMBERS, _MAPPINGS = (float, int, np.number), (dict, Mapping)  # the quickest test first
_shared_arrays: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


class Codec:
    """Safe from any thread."""

    def __init__(self, arena: Arena, share: bool) -> None:
        _keep_freed_buffers()
        self._arena = arena
        self._share = share
        self._ids = itertools.count(int.from_bytes(os.urandom(8), "big") >> 12)  # exact in JavaScript's numbers too
        self._own: dict[int, Slot] = {}  # arrays from `empty`, by id()
        self._loans: dict[int, int] = {}  # how many requests hold each
        self._loan_lock = Lock()

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike) -> Array:
        kind = np.dtype(dtype)
        shape = tuple(np.atleast_1d(shape).astype(int).tolist())
        if kind not in tensors.NUMERIC.values() or min(shape, default=0) < 0:
            raise BadInput(f"cannot make a {kind} array of shape {shape}; the types are {', '.join(tensors.NUMERIC)}")
        slot = self._allocate(kind.itemsize * math.prod(shape))
        if slot is None:
            return np.empty(shape, kind)
        # Views refer to this array rather than to the slab, so the slot stays taken while any of them lives.
        array: Array = np.ndarray(shape, kind, slot[0].memory, slot[1])
        self._own[id(array)], _shared_arrays[id(array)] = slot, array
        weakref.finalize(array, _disown, self._own, id(array), self._arena)
        return array

    def new_call(self, future: Answerable, timeout: float | None, default: float) -> Call:
        seconds = default if timeout is None else timeout
        if type(seconds) is not float or not 0 <= seconds <= _MAX_TIMEOUT_S:
            seconds = check_timeout(seconds)
        if caller.deadline is not None:
            left = min(caller.deadline - time.monotonic(), _MAX_TIMEOUT_S)
            seconds = left if timeout is None else min(seconds, left)
        future.id = number = next(self._ids)
        return Call(number, future, seconds)

    def fill(
        self, call: Call, inputs: Any, model: str | None, outputs: Sequence[str] | None, priority: int, named: bool
    ) -> None:
        """Capture the inputs, so that the caller may change its arrays at once."""
        if priority:
            if priority not in range(wire.MAX_PRIORITY + 1):
                raise BadInput(f"priority must be a whole number from 0 to {wire.MAX_PRIORITY}; got {priority!r}")
            call.priority = int(priority)
        call.named = named
        given = inputs.items() if type(inputs) is not np.ndarray and isinstance(inputs, _MAPPINGS) else (("", inputs),)
        arrays, described = [], []
        for name, value in given:
            array, dtype = tensors.to_array(value, name or "input")
            arrays.append(array)
            described.append((name, dtype, array.shape))
        try:
            if outputs is not None:
                outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
            call.form, small_bytes, call.stream = _describe(model, tuple(described), outputs, caller.via, call.priority)
        except (TypeError, UnicodeError):
            raise BadInput("the names of the model, its inputs and its outputs must be text") from None
        if small_bytes and not self._own:
            call.data, call.size = [*map(np.ndarray.tobytes, arrays)], small_bytes
            return
        try:
            call.data = [self._capture(call, array) for array in arrays]
            _check_size(call.size)
        except BaseException:
            self.release(call)
            raise

    def release(self, call: Call) -> None:
        """The farm is done with the call's memory."""
        for slot, _, lent in call.staged or ():
            if lent is None:
                self._arena.free(slot)
            else:
                with self._loan_lock:
                    if left := self._loans.pop(id(lent)) - 1:
                        self._loans[id(lent)] = left
                    else:
                        lent.setflags(write=True)
        call.staged, call.data = None, ()

    def _capture(self, call: Call, array: Array) -> Any:
        size = array.nbytes
        lent = None
        if (slot := self._own.get(id(array))) and array.flags.c_contiguous:
            lent = array
            with self._loan_lock:
                self._loans[id(array)] = self._loans.get(id(array), 0) + 1
                array.setflags(write=False)
        elif size >= wire.LARGE_BYTES and array.dtype.kind != "O" and (slot := self._allocate(size)):
            if size <= BRIEF_COPY_BYTES and array.flags.c_contiguous:
                slot[0].memory[slot[1] : slot[1] + size] = array.data
            else:
                np.ndarray(array.shape, array.dtype, slot[0].memory, slot[1])[...] = array
        else:
            try:
                data = tensors.to_bytes(array)
            except UnicodeError as error:
                raise BadInput(f"the text is not valid Unicode: {error}") from None
            call.size += len(data)
            if len(data) < wire.LARGE_BYTES:
                return data
            call.staged = call.staged or []
            return memoryview(data)
        staged = Staged(slot, size, lent)
        call.staged = [*(call.staged or ()), staged]
        call.size += size
        return staged

    def _allocate(self, size: int) -> Slot | None:
        _check_size(size)
        try:
            return self._arena.allocate(size) if self._share else None
        except OSError:
            return None  # out of descriptors or address space: frames still work


def check_timeout(seconds: Any) -> float:
    if not isinstance(seconds, _NUMBERS) or not seconds >= 0:
        raise BadInput(f"timeout must be a number of seconds, zero or more; got {seconds!r}")
    return float(min(seconds, _MAX_TIMEOUT_S))


def _leave_to_parent() -> None:
    """A fork does not copy shared memory, so a child that wrote to these would change its parent's requests."""
    for array in _shared_arrays.values():
        array.setflags(write=False)


os.register_at_fork(after_in_child=_leave_to_parent)


@functools.cache
def _keep_freed_buffers() -> None:
    """Or glibc gives each image-sized result back to the kernel, and the next one is faulted in afresh.

    It keeps freed blocks up to the largest that it has seen freed, so we show it one. Its pages are never touched.
    """
    np.empty(30 << 20, np.uint8)


def _disown(own: dict[int, Slot], key: int, arena: Arena) -> None:
    arena.free(own.pop(key))


def _check_size(size: int) -> None:
    if size > wire.MAX_REQUEST_BYTES:
        raise BadInput(f"got {size:,} bytes; a request may hold {wire.MAX_REQUEST_BYTES:,}. Send it in parts")


@functools.lru_cache(4096)
def _describe(
    model: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...] | None, via: str | None, priority: int
) -> tuple[bytes, int, Stream]:
    """The form; the request's size if all its tensors are numbers that go in the header, else 0; and its stream."""
    form: bytes = msgpack.packb((model, inputs, outputs, via))
    if len(inputs) > wire.MAX_TENSORS or len(form) > wire.MAX_FORM_BYTES:
        raise BadInput(
            f"got {len(inputs)} tensors, described in {len(form):,} bytes; "
            f"a request may hold {wire.MAX_TENSORS}, described in {wire.MAX_FORM_BYTES:,}"
        )
    sizes = [tensors.byte_size(dtype, shape) for _, dtype, shape in inputs]
    _check_size(sum(size for size in sizes if size > 0))
    return form, sum(sizes) if all(0 <= size < wire.LARGE_BYTES for size in sizes) else 0, stream_of(model, priority)
