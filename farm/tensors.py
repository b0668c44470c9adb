"""Tensors as the wire names them: data types, casts, and turning what people pass into arrays."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import msgpack
import numpy as np
import numpy.typing as npt

from farm.errors import BadInput

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

NUMERIC: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64"),
    )
}
# Text tensors are object arrays in memory and a flat msgpack list on the wire.
TEXT: dict[str, type] = {"str": str, "bytes": bytes}
_NAMES = {dtype: name for name, dtype in NUMERIC.items()}


def to_array(value: Any, name: str) -> tuple[Array, str]:
    """`value` as an array in native byte order, with any memory layout, and the wire's name for its type."""
    if type(value) is np.ndarray and (known := _NAMES.get(value.dtype)):
        return value, known
    try:
        array = _convert(value)
    except Exception as error:
        raise BadInput(f"{name}: cannot make an array of this {type(value).__name__}: {error}") from None
    if array.dtype.kind in "OUST":
        array = array.astype(object, copy=False)
        for text_name, kind in TEXT.items():
            if all(isinstance(item, kind) for item in array.flat):
                return array, text_name
        kinds = ", ".join(sorted({type(item).__name__ for item in array.flat}))
        raise BadInput(f"{name}: got an object array of {kinds}; pass numbers of one numpy type, or all str or bytes")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype not in _NAMES:
        raise BadInput(f"{name}: got dtype {array.dtype}; the farm carries {', '.join([*NUMERIC, *TEXT])}")
    return array, _NAMES[array.dtype]


def _has_masked(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], list | tuple | np.ndarray) and any(map(_has_masked, value))
    return bool(np.ma.isMaskedArray(value) and np.ma.is_masked(value))


def _frozen(value: Any) -> Any:
    """numpy would take a bytearray for a row of numbers."""
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) == {bytes} else list(map(_frozen, value))
    return bytes(value) if isinstance(value, bytearray) else value


def _convert(value: Any) -> Array:
    if _has_masked(value):
        raise ValueError("it has masked values; choose what stands in for them with .filled()")
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, str | bytes | bytearray):  # numpy's own string types drop trailing NULs
        return np.array(value if isinstance(first, str) else _frozen(value), dtype=object)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    array = np.asarray(value)
    if array.dtype.kind in "US" and isinstance(value, list | tuple):  # numpy spelt out the numbers of a mixed list
        return np.array(value, dtype=object)
    huge = type(first) is int and array.dtype.kind == "f" and array.max() >= 2**63
    if huge and all(type(item) is int for item in np.array(value, dtype=object).flat):
        return np.array(value, np.uint64)  # numpy rounds whole numbers on both sides of 2**63 to floats
    return array


def to_value(array: Array) -> Any:
    """What users are handed: numbers as an array, text as str, bytes or lists of them."""
    return array.tolist() if array.dtype.kind == "O" else array


def to_bytes(array: Array) -> bytes:
    if array.dtype.kind == "O":
        return msgpack.packb(array.ravel().tolist())  # type: ignore[no-any-return]
    return array.tobytes()


def from_buffer(buffer: Any, dtype: str, shape: Sequence[int], offset: int = 0) -> Array:
    """The tensor stored in `buffer`. Numbers are a view of it."""
    if dtype not in TEXT:
        return np.ndarray(shape, NUMERIC[dtype], buffer, offset)
    try:
        items = msgpack.unpackb(buffer)
    except (ValueError, TypeError):
        items = None
    count = math.prod(shape)
    if type(items) is not list or len(items) != count or not set(map(type, items)) <= {TEXT[dtype]}:
        raise BadInput(f"a {dtype} tensor of shape {list(shape)} must be a msgpack list of {count} {dtype} values")
    return np.array(items, dtype=object).reshape(shape)


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    """Bytes in a numeric tensor; -1 for text, whose size its shape does not tell."""
    return -1 if dtype in TEXT else NUMERIC[dtype].itemsize * math.prod(shape)


def may_lose_values(source: str, target: str) -> bool:
    """Whether it depends on the values if `cast` from one type to the other succeeds."""
    return source != target and (source in TEXT or not np.can_cast(source, target))


def cast(array: Array, source: str, target: str, name: str) -> Array:
    """`array` as type `target`. Float precision may be lost; a value that would overflow or truncate is refused."""
    if source == target:
        return array
    if not array.size:  # such as [], which numpy takes for floats
        return np.empty(array.shape, NUMERIC.get(target, object))
    if target in TEXT:
        try:
            items = [item.decode() if target == "str" else item.encode() for item in array.flat]
        except UnicodeError as error:
            raise BadInput(f"{name}: got bytes where the model takes text, and they are not UTF-8: {error}") from None
        return np.array(items, dtype=object).reshape(array.shape)
    with np.errstate(all="ignore"):
        result = array.astype(target)
        if not may_lose_values(source, target):
            return result
        if result.dtype.kind == "f":
            changed = np.isinf(result)
            if changed.any():
                changed &= np.isfinite(array)
        else:
            changed = (result.astype(source) != array) | ((result < 0) != (array < 0))
    if changed.any():
        raise BadInput(
            f"{name}: got {source}, the model takes {target}, and the value {array[changed].flat[0]} does not fit "
            f"in it. Round, clip or scale the values, then pass {target}"
        )
    return result
