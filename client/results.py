"""Turns replies into results that belong to the caller."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np

from farm import tensors
from farm.client.arena import Slot
from farm.tensors import Array

# numpy lets go of the GIL to copy. Among busy threads, getting it back costs more than copying this much.
BRIEF_COPY_BYTES = 1 << 20
_FEW_VALUES = 500  # up to here it keeps the GIL


def read_result(parts: list[Any], frames: Iterator[Any], out: Slot | None, named: bool) -> tuple[Any, int]:
    """The caller's own copy of a reply, and the bytes of its large tensors."""
    values: dict[str, Any] = {}
    large, whole = 0, len(parts) == 1
    for form, data in parts:
        for (name, dtype, shape, tiny), datum in zip(_unpack_form(form), data):
            if type(datum) is bytes:
                if whole and tiny is not None:
                    values[name] = np.ndarray(shape, tiny, datum).copy()
                    continue
                array = tensors.from_buffer(datum, dtype, shape)
            else:
                if datum is None:
                    array = tensors.from_buffer(next(frames).buffer, dtype, shape)
                else:
                    assert out is not None
                    array = tensors.from_buffer(out[0].memory, dtype, shape, datum[1])
                large += array.nbytes + 256  # room to align it
            if whole:
                values[name] = array.tolist() if dtype in tensors.TEXT else _own_copy(array)
            else:
                values.setdefault(name, []).append(array)
    if not whole:
        values = {name: tensors.to_value(_join(name, arrays)) for name, arrays in values.items()}
    return (values if named or len(values) != 1 else values.popitem()[1]), large


def _join(name: str, parts: list[Array]) -> Array:
    try:
        return np.concatenate(parts)
    except ValueError:
        shapes = " and ".join(map(str, sorted({part.shape for part in parts})[:2]))
        raise ValueError(
            f"the parts of this split request do not fit together: output {name!r} came as {shapes}. "
            "Its size depends on the data, so send one row per request"
        ) from None


@functools.lru_cache(4096)
def _unpack_form(form: bytes) -> list[tuple[str, str, tuple[int, ...], np.dtype[Any] | None]]:
    """Each tensor's name, type and shape, and numpy's type if it holds only a few numbers."""
    return [
        (name, dtype, tuple(shape), tensors.NUMERIC.get(dtype) if math.prod(shape) <= _FEW_VALUES else None)
        for name, dtype, shape in msgpack.unpackb(form)
    ]


def _own_copy(array: Array) -> Array:
    if array.nbytes > BRIEF_COPY_BYTES:
        return array.copy()
    copy = np.empty_like(array)
    copy.data.cast("B")[:] = array.data.cast("B")
    return copy
