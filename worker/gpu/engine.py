"""Runs one TensorRT engine on the worker's lanes."""

import contextlib
import functools
import operator
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from farm import samples, tensors, wire
from farm.errors import BadInput
from farm.spec import Source
from farm.tensors import Array, Shape
from farm.worker.gpu import cuda, library, plans
from farm.worker.gpu.binding import Binding, Tensors, aligned
from farm.worker.gpu.graphs import MAX_GRAPHS, Graphs, bucket
from farm.worker.gpu.lanes import GpuFlight, Lane, Pool
from farm.worker.gpu.load import load
from farm.worker.runner import Columns, Outputs, first_shapes, least_rows

_CAPTURE_SHARE = 0.1  # making a graph stalls the worker for milliseconds; under load that takes at most this share
_WARM_SECONDS = 2.0  # graphs not made by then are made on demand
_SPARE_BYTES = 512 << 20
_bytes_of = operator.attrgetter("nbytes")


@dataclass
class _Seat:
    """What one model keeps on one lane."""

    general: Binding
    memory: cuda.DeviceBuffer = field(default_factory=cuda.DeviceBuffer)
    graphs: Graphs = field(default_factory=Graphs)


class EngineRunner:
    mixing = ""

    def __init__(self, source: Source, gpu: cuda.Gpu, pool: Pool, graphs: bool, report: Callable[[str], None]) -> None:
        self._engine, self.info, self.file = load(source, gpu.name, gpu.architecture, report)
        self._gpu = gpu
        self._pool = pool
        self._tensors = bound = Tensors(self._engine)
        self._seats: dict[Lane, _Seat] = {}
        self._latest: deque[Lane] = deque()  # of the batches launched last
        # On TensorRT 8 a profile serves one context, unless the plan was built to share it, which nothing reveals.
        # Each lane then loads its own copy of the engine, and there are no contexts to spare for graphs.
        exclusive = source.kind == "plan" and library.VERSION.startswith("8.") and bool(bound.dynamic or bound.on_host)
        self._plan = plans.read(Path(source.file))[1] if exclusive else None
        self._graphs_allowed, self._graphs_on = graphs and not bound.on_host and not exclusive, False
        self.eager = False  # make a graph of each new shape at once
        self._capture_at = 0.0  # the earliest that another graph may be made
        self._widen = {s.name: str(s.dtype) for s in self.info.outputs if s.dtype != bound.dtypes[s.name].name}
        self._output_names = [spec.name for spec in self.info.outputs]
        self._rounded = functools.lru_cache(4096)(self._round)
        self._value_ranges = source.config.shapes
        deciding = [name for name in bound.inputs if name in bound.on_host]
        self.unbatchable = f"the values of input {deciding[0]!r} decide shapes" if deciding else ""
        self._fixed_rows = all(low[1:] == high[1:] for p in self.info.profiles for low, high in p.values())
        self.scratch_bytes = library.scratch_bytes(self._engine)
        largest = (sum(bound.size(name, high) for name, (_, high) in p.items()) for p in self.info.profiles)
        self.buffer_bytes = 2 * max(largest) + len(self._plan or b"")  # outputs are taken to be as large as inputs

    def round_rows(self, columns: Columns, rows: int) -> int:
        return self._rounded(tuple(first_shapes(columns).items()), bucket(rows) if self._graphs_on else rows, rows)

    def launch(self, columns: Columns, wanted: Sequence[str] | None, pad: int) -> GpuFlight:
        start = time.perf_counter()
        lane = self._pool.free[-1]
        narrowed, shapes = {}, {}
        for name in self._tensors.inputs:
            chunks = narrowed[name] = self._narrow(name, columns[name])
            shapes[name] = (sum(map(len, chunks)) + pad, *chunks[0].shape[1:]) if chunks[0].ndim else ()
        try:
            binding, capture = self._bind(lane, shapes, narrowed)
            host_seconds = time.perf_counter() - start
            lane.started.record(lane.stream)
            self._copy_in(binding, narrowed, pad)
            lane.copied_in.record(lane.stream)
            self._wait_for_turn(lane)
            binding.run()
            if capture:
                self._capture(binding, start)
            lane.computed.record(lane.stream)
            outputs = self._copy_out(binding, wanted or self._output_names)
            lane.copied_out.record(lane.stream)
        except Exception:
            cuda.settle(lane.stream)
            raise
        return GpuFlight(self._pool, self._pool.free.pop(), binding.run, outputs, self._widen, host_seconds)

    def warm(self) -> None:
        """Run on every lane. If only the batch size varies, make each bucket's graph now, not under load."""
        info = self.info
        self._graphs_on = self._graphs_allowed
        if self.unbatchable:
            return
        self.eager, until = self._fixed_rows, time.monotonic() + _WARM_SECONDS
        most = info.max_batch if self._fixed_rows else 1
        sizes = {
            samples.shapes(info, min(bucket(rows), most), 64)[info.inputs[0].name][:1] for rows in range(1, most + 1)
        }
        *smaller, largest = sorted(sizes)
        for size in [largest, *smaller][:MAX_GRAPHS]:  # the largest first, so that no buffer has to move
            shapes = samples.shapes(info, size[0] if size else 1, 64)
            pad = size[0] if info.batching else 0
            zeros = {
                name: [np.zeros((0, *shape[1:]) if pad else shape, self._tensors.dtypes[name])]
                for name, shape in shapes.items()
            }
            flights = []
            # A model may refuse made-up shapes and still serve real ones.
            with contextlib.suppress(RuntimeError, BadInput):
                while self._pool.free:
                    flights.append(self.launch(zeros, None, pad))
            for flight in flights:
                flight.collect()
            if time.monotonic() > until:
                break
        self.eager = False

    def _wait_for_turn(self, lane: Lane) -> None:
        """Keep one lane copying while the others compute. Batches that all compute at once only finish later."""
        if len(self._latest) >= max(2, len(self._pool.lanes) - 1):
            earlier = self._latest.popleft()
            if earlier.runner is self:  # or its event is now another model's, which may take far longer
                lane.stream.wait_for_event(earlier.computed)
        lane.runner = self
        self._latest.append(lane)

    def _round(self, described: tuple[tuple[str, Shape], ...], preferred: int, rows: int) -> int:
        shapes = dict(described)
        if any(low <= preferred <= high for low, high in self.info.row_ranges(shapes)):
            return preferred
        return least_rows(self.info, shapes, rows)

    def _narrow(self, name: str, chunks: Sequence[Array]) -> Sequence[Array]:
        """Into the engine's type, such as the int32 that TensorRT 8 makes of int64."""
        dtype = self._tensors.dtypes[name]
        if chunks[0].dtype == dtype:
            return chunks
        joined = np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
        return [tensors.cast(joined, joined.dtype.name, dtype.name, name)]

    def _bind(self, lane: Lane, shapes: dict[str, Shape], columns: Columns) -> tuple[Binding, bool]:
        """A context set up for these shapes, and whether it should be captured after its first run."""
        seat, key = self._seats.get(lane) or self._seat(lane), tuple(shapes.values())
        if binding := seat.graphs.find(key):
            return binding, False
        capture = self._graphs_on and (self.eager or self._earns_graph(seat, key))
        binding = Binding(self._engine, self._tensors, lane) if capture else seat.general
        if binding.key != key or self._tensors.on_host:
            values = {name: columns[name][0].copy() for name in self._tensors.on_host if name in columns}
            if seat.memory.reserve(binding.set_shapes(self._profile(shapes, values), shapes, values)):
                seat.graphs.clear()
                seat.general.key = None
            binding.set_addresses(seat.memory.address, key)
        if binding.allocators:  # a graph cannot hold shapes that depend on the data
            self._graphs_on = False
        return binding, capture and self._graphs_on

    def _profile(self, shapes: dict[str, Shape], values: dict[str, Array]) -> int:
        """TensorRT checks shapes against the profile, but not always values."""
        refusal = f"the shapes {shapes} fit none of the engine's profiles"
        for index in self.info.profiles_for(shapes):
            for name, array in values.items():
                given = self._value_ranges.get(name)  # TensorRT 8 tells the range of the first value only
                low, high = (given.min, given.max) if given else plans.value_range(self._engine, index, name)
                if not all(least <= value <= most for least, value, most in zip(low, array.flat, high)):
                    refusal = f"{name}: got the values {array.tolist()}; the engine takes {list(low)} to {list(high)}"
                    break
            else:
                return index
        raise BadInput(refusal)

    def _seat(self, lane: Lane) -> _Seat:
        engine = self._engine
        if self._plan is not None and self._seats:
            engine = plans.deserialize(self._plan, self._gpu.name)
        self._seats[lane] = _Seat(Binding(engine, self._tensors, lane))
        return self._seats[lane]

    def _earns_graph(self, seat: _Seat, key: object) -> bool:
        due = seat.graphs.miss(key) and time.perf_counter() >= self._capture_at
        return due and seat.graphs.make_room() and self._gpu.free_bytes() > self.buffer_bytes + _SPARE_BYTES

    def _capture(self, binding: Binding, began: float) -> None:
        if binding.capture():
            self._seats[binding.lane].graphs.add(binding)
        else:
            self._graphs_on = False
        self._capture_at = began + (time.perf_counter() - began) / _CAPTURE_SHARE

    def _copy_in(self, binding: Binding, columns: Columns, pad: int) -> None:
        """Large chunks go from where they lie. Small ones are gathered in pinned memory and go as one."""
        stream = binding.lane.stream
        staged: dict[str, int] = {}
        for name, chunks in columns.items():
            if name not in binding.host:
                address, size = binding.addresses[name], sum(map(_bytes_of, chunks))
                if pad and (rest := self._tensors.size(name, binding.shapes[name]) - size):
                    cuda.fill(address + size, 0, rest, stream)
                if size >= wire.LARGE_BYTES * len(chunks):
                    for chunk in chunks:
                        cuda.to_device(address, chunk, stream)
                        address += chunk.nbytes
                elif size:
                    staged[name] = size
        if staged:
            staging, offset = binding.lane.staging.reserve(sum(map(aligned, staged.values()))), 0
            for name, size in staged.items():
                room = staging[offset : offset + size]
                np.concatenate(columns[name], axis=None, out=room.view(self._tensors.dtypes[name]))
                cuda.to_device(binding.addresses[name], room, stream)
                offset += aligned(size)

    def _copy_out(self, binding: Binding, names: Sequence[str]) -> Outputs:
        sizes = {name: self._tensors.size(name, binding.shapes[name]) for name in names if name not in binding.host}
        results, offset = binding.lane.results.reserve(sum(map(aligned, sizes.values()))), 0
        outputs = {name: binding.host.get(name) for name in names}
        for name, size in sizes.items():
            if size:
                cuda.to_host(results[offset : offset + size], binding.addresses[name], binding.lane.stream)
            outputs[name] = np.ndarray(binding.shapes[name], self._tensors.dtypes[name], results, offset)
            offset += aligned(size)
        return outputs  # type: ignore[return-value]
