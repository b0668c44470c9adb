"""Tensors as the Open Inference Protocol spells them: raw bytes, or lists of values."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from farm import tensors, wire
from farm.errors import BadInput
from farm.gateway.refusals import TooLarge
from farm.tensors import Array

MAX_STRINGS = 1 << 20  # each takes a turn of a Python loop, during which other callers wait

# By the farm's name for the type.
DATATYPES = {name: name.replace("float", "fp").upper() for name in tensors.NUMERIC} | dict.fromkeys(
    tensors.TEXT, "BYTES"
)
_DTYPES = {DATATYPES[name]: dtype for name, dtype in tensors.NUMERIC.items()} | {"BYTES": np.dtype(object)}
_OF_DTYPE = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_WIDEST = {"b": "bool", "i": "int64", "u": "uint64", "f": "float64"}
_LENGTH = struct.Struct("<I")


def dtype_of(name: str, datatype: str) -> np.dtype[Any]:
    if (dtype := _DTYPES.get(datatype)) is None:
        raise BadInput(f"{name}: got the datatype {datatype[:50]!r}; the farm carries {', '.join(_DTYPES)}")
    return dtype


def datatype_of(array: Array) -> str:
    return _OF_DTYPE[array.dtype]


def from_raw(name: str, datatype: str, shape: Sequence[int], raw: bytes | memoryview) -> Array:
    """Numbers are a view of `raw`."""
    dtype, count = dtype_of(name, datatype), _count(name, datatype, shape)
    if datatype == "BYTES":
        return from_values(name, datatype, shape, _split_strings(name, raw, count))
    if len(raw) != count * dtype.itemsize:
        raise BadInput(f"{name}: got {len(raw):,} bytes; {datatype} {list(shape)} takes {count * dtype.itemsize:,}")
    if datatype == "BOOL":
        return np.ndarray(shape, np.uint8, raw).astype(bool)  # engines assume that true is exactly 1
    return np.ndarray(shape, dtype, raw)


def from_values(name: str, datatype: str, shape: Sequence[int], values: Sequence[Any]) -> Array:
    """`values` are flat and of the right kind. One that the datatype cannot hold is refused."""
    dtype, count = dtype_of(name, datatype), _count(name, datatype, shape)
    if len(values) != count:
        raise BadInput(f"{name}: got {len(values):,} values; the shape {list(shape)} takes {count:,}")
    if datatype == "BYTES":
        return np.fromiter(values, object, count).reshape(shape)
    widest = _WIDEST[dtype.kind]
    try:
        return tensors.cast(np.fromiter(values, widest, count), widest, dtype.name, name).reshape(shape)
    except (OverflowError, BadInput):
        raise BadInput(f"{name}: its values run from {min(values)} to {max(values)}, beyond {datatype}") from None


def to_raw(array: Array) -> bytes | memoryview:
    """Numbers are a view of `array`."""
    if array.dtype.kind != "O":
        return array.ravel().view(np.uint8).data
    strings = (item.encode() if isinstance(item, str) else item for item in array.flat)
    return b"".join(part for string in strings for part in (_LENGTH.pack(len(string)), string))


def _count(name: str, datatype: str, shape: Sequence[int]) -> int:
    if len(shape) > wire.MAX_DIMENSIONS or (shape and min(shape) < 0):
        raise BadInput(f"{name}: a shape is up to {wire.MAX_DIMENSIONS} sizes, none negative; got {list(shape[:40])}")
    count = math.prod(shape)
    most = MAX_STRINGS if datatype == "BYTES" else wire.MAX_REQUEST_BYTES
    # Zeros aside: numpy refuses even an empty array whose other dimensions are absurd.
    if (count or math.prod(filter(None, shape))) > most:
        raise TooLarge(f"{name}: got the shape {list(shape)}; a {datatype} tensor may hold {most:,} elements")
    return count


def _split_strings(name: str, raw: bytes | memoryview, count: int) -> list[bytes]:
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and (start := end + _LENGTH.size) <= len(raw):
        end = start + _LENGTH.unpack_from(raw, end)[0]
        strings.append(bytes(raw[start:end]))
    if end != len(raw) or len(strings) != count:
        raise BadInput(f"{name}: its {len(raw):,} bytes are not {count:,} strings, each after its 4-byte length")
    return strings
