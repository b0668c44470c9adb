"""Test inputs for the load-time check, and how it runs them."""

from collections.abc import Iterator, Sequence

import numpy as np

from farm import samples
from farm.errors import BadInput, SetupError
from farm.samples import Arrays
from farm.tensors import Array
from farm.worker.runner import Outputs, Runner, least_rows, run_now


class Trials:
    def __init__(self, runner: Runner, sample_file: str | None) -> None:
        self.runner, self.info = runner, runner.info
        self.rng = np.random.default_rng(0)
        self.tolerance = samples.tolerance(runner.info)
        try:
            self.sample = samples.read_sample(runner.info, sample_file) if sample_file else None
        except BadInput as error:
            raise SetupError(f"`sample`: {error}") from None

    def rows(self, count: int, size: int) -> Arrays:
        """As near to `count` rows as the model takes: the user's, or made up with free dimensions of `size`."""
        if not self.sample:
            return samples.made_up(self.info, samples.shapes(self.info, count, size), self.rng)
        if not all(array.ndim for array in self.sample.values()):
            return self.sample
        ranges = self._row_ranges(self.sample)
        count = min(max(count, min((low for low, _ in ranges), default=1)), self.most_rows(self.sample))
        return {name: array.take(np.arange(count), 0, mode="wrap") for name, array in self.sample.items()}

    def most_rows(self, rows: Arrays) -> int:
        return max((high for _, high in self._row_ranges(rows)), default=1)

    def run(self, rows: Arrays) -> Outputs:
        """Run them as a batch would: padded to the least that the model takes, and trimmed."""
        count = count_rows(rows)
        pad = least_rows(self.info, {name: array.shape for name, array in rows.items()}, count) - count
        outputs = run_now(self.runner, rows, pad)
        return {k: v[:count] if v.shape[:1] == (count + pad,) else v for k, v in outputs.items()}

    def extremes(self, rows: Arrays) -> Iterator[Arrays]:
        """Rows of the same shape and very different values, the mildest first."""
        yield {name: np.roll(array, 1, 0) for name, array in rows.items()}  # values that the model is sure to take
        yield samples.made_up(self.info, {name: array.shape for name, array in rows.items()}, self.rng)
        for level in range(6):
            yield {name: self._extreme(array, level) for name, array in rows.items()}

    def signed(self, array: Array) -> Array:
        """Floats of both signs and several magnitudes, for what a model does only outside 0..1."""
        if array.dtype.kind != "f":
            return array
        return np.asarray(
            self.rng.standard_normal(array.shape) * 10 ** self.rng.uniform(0, 2.5, array.shape), array.dtype
        )

    def _extreme(self, array: Array, level: int) -> Array:
        if array.dtype.kind == "f":
            value = (1e4, -1e4, 3, 0, np.nan, min(1e30, float(np.finfo(array.dtype).max)))[level]
            return np.asarray(self.rng.uniform(0.5, 1, array.shape) * value, array.dtype)
        if array.dtype.kind == "O":
            return np.full(array.shape, ("", "x" * 100, "0", " ", "Z", "a b c")[level], object)
        limits = np.iinfo(array.dtype) if array.dtype.kind != "b" else None
        whole = (100, -1, 1, 0, 30000, 2)[level]
        return np.full(array.shape, min(max(whole, limits.min), limits.max) if limits else whole > 0, array.dtype)

    def _row_ranges(self, rows: Arrays) -> list[tuple[int, int]]:
        return self.info.row_ranges({name: array.shape for name, array in rows.items()})


def shortened(array: Array) -> Array:
    """As if each row were half as long and padded with zeros. One whole number to a row is taken for its length."""
    if array.dtype.kind == "O":
        return array
    if array.dtype.kind in "iu" and array.size == len(array):
        return np.asarray(array - array // 2)
    short, kept = np.zeros_like(array), (slice(None), *(slice((size + 1) // 2) for size in array.shape[1:]))
    short[kept] = array[kept]
    return short


def count_rows(rows: Arrays) -> int:
    return len(next(iter(rows.values())))


def pick(rows: Arrays, indices: Sequence[int]) -> Arrays:
    return {name: array[list(indices)] for name, array in rows.items()}
