"""Inputs that fit a model: read from the user's file, or made up."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from farm import tensors
from farm.errors import BadInput
from farm.spec import UNBOUNDED, ModelInfo, TensorSpec
from farm.tensors import Array, Shape

Arrays = dict[str, Array]
SIZES = (16, 64, 224)  # to try in turn for dimensions that vary
_MASKED = -9000  # BERT's -10,000 is the mildest in common use


def read_arrays(file: str | Path) -> Array | Arrays:
    """The array in a .npy file, or the arrays by name in a .npz file."""
    try:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
        if others := [name for name, member in arrays.items() if not isinstance(member, np.ndarray)]:
            raise ValueError(f"it holds {others[0]!r}, which is no array")
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        if "pickle" in str(reason):  # numpy's word for any file that it does not know
            reason = "it is of another format, or holds Python objects (save text with .astype(str))"
        raise BadInput(f"cannot read {file}: {reason}. It must be a .npy or .npz file of plain arrays") from None
    return arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays


def read_sample(info: ModelInfo, file: str | Path) -> Arrays:
    """The file's arrays in the model's types, each with its batch axis."""
    loaded = read_arrays(file)
    named = loaded if isinstance(loaded, dict) else {spec.name: loaded for spec in info.inputs[:1]}
    sample = {}
    for spec in info.inputs:
        if spec.name not in named:
            raise BadInput(f"{file} has no array named {spec.name!r}; save one per input with np.savez")
        array, dtype = tensors.to_array(named[spec.name], spec.name)
        array = tensors.cast(array, dtype, spec.dtype or dtype, spec.name)
        sample[spec.name] = array[None] if spec.shape is not None and array.ndim == len(spec.shape) - 1 else array
    return sample


def shapes(info: ModelInfo, rows: int, size: int) -> dict[str, Shape]:
    """Shapes in the first profile, as near as it allows to `rows` on the first axis and `size` on other free ones."""
    found = {}
    for spec in info.inputs:
        if spec.shape is None:
            raise BadInput(f"model {info.name!r} does not say what shape {spec.name!r} has; give a sample input")
        free = [(1, UNBOUNDED) if n < 0 else (n, n) for n in spec.shape]
        bounds = zip(*info.profiles[0][spec.name]) if spec.name in info.profiles[0] else free
        found[spec.name] = tuple(min(max(size if axis else rows, low), high) for axis, (low, high) in enumerate(bounds))
    return found


def made_up(info: ModelInfo, sizes: Mapping[str, Shape], rng: np.random.Generator) -> Arrays:
    return {spec.name: _random(spec, sizes[spec.name], rng) for spec in info.inputs}


def _random(spec: TensorSpec, shape: Shape, rng: np.random.Generator) -> Array:
    dtype = spec.dtype or "float32"
    if dtype in tensors.TEXT:
        words = np.array(rng.choice(["one", "two", "three", "farm"], shape).tolist(), dtype=object)
        return tensors.cast(words, "str", dtype, spec.name)
    if dtype.startswith("float"):
        return np.asarray(rng.random(shape, np.float32), dtype)
    if dtype == "uint8":
        return np.asarray(rng.integers(0, 256, shape, np.uint8))
    # Integers are mostly indices and masks. 0 and 1 suit both, once each row has a 1.
    values = np.asarray(rng.integers(0, 2, shape))
    if values.ndim > 1 and values.shape[-1] > 1:
        values[..., 0] = 1
    return values.astype(dtype)


def difference(first: Array, second: Array) -> float:
    """The largest difference as a share of the largest value; infinite if shapes, text or NaNs differ."""
    if first.shape != second.shape:
        return np.inf
    if first.dtype.kind != "f":
        return 0.0 if np.array_equal(first, second) else np.inf
    finite = np.isfinite(first) & np.isfinite(second)
    if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
        return np.inf
    a, b = first[finite].astype(np.float64), second[finite].astype(np.float64)
    sizes = np.maximum(np.abs(a), np.abs(b))
    # Scores that the model has masked out, with -1e9 or the like, would hide any error in the rest.
    masked = np.maximum(a, b) < _MASKED
    rest = sizes[~masked].max(initial=0)
    apart = 0 < 100 * rest < sizes[masked].min(initial=np.inf)
    scale = np.where(masked, sizes, rest) if apart else sizes.max(initial=0)
    return float((np.abs(a - b) / np.maximum(scale, 1e-30)).max(initial=0))


def tolerance(info: ModelInfo) -> float:
    """The `difference` that rounding may cause between batch sizes, which use different kernels."""
    half = any(spec.dtype == "float16" for spec in (*info.inputs, *info.outputs))
    return 3e-2 if info.backend == "tensorrt" or half else 1e-4
