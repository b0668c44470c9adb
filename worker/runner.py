"""What the worker's loop asks of a back end."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from farm.spec import ModelInfo
from farm.tensors import Array, Shape

# Per input, the chunks to join along the first axis. A request that runs by itself has one chunk, of any rank.
Columns = Mapping[str, Sequence[Array]]
Outputs = dict[str, Array]
Seconds = tuple[float, float, float]  # copy in, compute, copy out


class Fatal(BaseException):
    """The process cannot go on, as after a sticky CUDA error. Its requests rerun elsewhere."""


class Flight(Protocol):
    """A launched batch. It holds a lane until it is collected."""

    def ready(self) -> bool: ...

    def collect(self) -> tuple[Outputs, Seconds]:
        """Wait for the outputs, which are valid until the next launch."""


class Runner(Protocol):
    """One loaded model."""

    info: ModelInfo
    unbatchable: str  # why its rows can never be merged, if that is known without running it
    mixing: str  # how they influence each other, if its graph shows that

    def round_rows(self, columns: Columns, rows: int) -> int:
        """The batch size that `rows` rows run at."""

    def launch(self, columns: Columns, wanted: Sequence[str] | None, pad: int) -> Flight:
        """Start the rows, with `pad` rows of zeros after them. The columns stay untouched until it is collected."""

    def warm(self) -> None:
        """Prepare for requests, once `info` says whether they are batched."""


class Finished:
    """A batch run on the CPU, which is over when `launch` returns."""

    def __init__(self, columns: Columns, pad: int, own: bool, run: Callable[[dict[str, Array]], Outputs]) -> None:
        """`own` gives the model arrays that it may keep and change."""
        start = time.perf_counter()
        inputs = {name: _join(chunks, pad, own) for name, chunks in columns.items()}
        joined = time.perf_counter()
        self._outputs = run(inputs)
        self._seconds = (joined - start, time.perf_counter() - joined, 0.0)

    def ready(self) -> bool:
        return True

    def collect(self) -> tuple[Outputs, Seconds]:
        return self._outputs, self._seconds


def _join(chunks: Sequence[Array], pad: int, own: bool) -> Array:
    first = chunks[0]
    if pad:
        return np.concatenate(
            [*chunks, np.full((pad, *first.shape[1:]), "" if first.dtype == object else 0, first.dtype)]
        )
    if len(chunks) > 1:
        return np.concatenate(chunks)
    return first.copy() if own or not first.flags.aligned else first


def first_shapes(columns: Columns) -> dict[str, Shape]:
    """Beyond the first axis, these are the shapes of every chunk."""
    return {name: chunks[0].shape for name, chunks in columns.items()}


def least_rows(info: ModelInfo, shapes: Mapping[str, Shape], rows: int) -> int:
    """The smallest batch of at least `rows` that one of the model's profiles takes."""
    return min((max(rows, low) for low, high in info.row_ranges(shapes) if rows <= high), default=rows)


def run_now(runner: Runner, inputs: Mapping[str, Array], pad: int = 0) -> Outputs:
    """Run one batch and return copies of its outputs."""
    columns = {name: [np.asarray(array, order="C")] for name, array in inputs.items()}
    return {name: array.copy() for name, array in runner.launch(columns, None, pad).collect()[0].items()}
