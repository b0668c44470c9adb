"""Lanes: streams with their own buffers, so that one batch's copies overlap another's compute."""

from collections.abc import Callable, Mapping

from farm.errors import SetupError
from farm.worker.gpu import cuda
from farm.worker.runner import Fatal, Outputs, Seconds


class Lane:
    """Runs one batch at a time, of any model, so all its execution contexts share one block of scratch memory."""

    def __init__(self, scratch_bytes: int) -> None:
        self.stream = cuda.Stream()
        self.runner: object = None  # of its latest batch
        self.scratch = cuda.DeviceBuffer()
        self.scratch.reserve(scratch_bytes)
        self.staging, self.results = cuda.HostBuffer(), cuda.HostBuffer()
        self.started, self.copied_in, self.computed, self.copied_out = (cuda.Event() for _ in range(4))


class Pool:
    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self.free: list[Lane] = []

    def open(self, wanted: int, scratch_bytes: int, buffer_bytes: int, free_bytes: int) -> int:
        """Make as many of the wanted lanes as fit."""
        count = max(1, min(wanted, int(0.8 * free_bytes) // (scratch_bytes + buffer_bytes + 1)))
        try:
            self.lanes = [Lane(scratch_bytes) for _ in range(count)]
        except cuda.Error as error:
            raise SetupError(
                f"the GPU lacks the {scratch_bytes >> 20:,} MB that a worker needs ({error}). "
                "Lower --procs, max_batch or the ranges in `shapes`"
            ) from None
        self.free = self.lanes[::-1]
        return count


class GpuFlight:
    def __init__(
        self,
        pool: Pool,
        lane: Lane,
        run: Callable[[], None],
        outputs: Outputs,
        widen: Mapping[str, str],
        host_seconds: float,
    ) -> None:
        self.lane = lane
        self._pool = pool
        self._run = run
        self._outputs = outputs
        self._widen = widen
        self._host_seconds = host_seconds

    def ready(self) -> bool:
        try:
            return bool(self.lane.copied_out.query())
        except cuda.Error as error:
            raise Fatal(str(error)) from None

    def collect(self) -> tuple[Outputs, Seconds]:
        lane = self.lane
        try:
            lane.copied_out.synchronize()
            copy_in = lane.copied_in.time_since(lane.started) / 1000
            compute = lane.computed.time_since(lane.copied_in) / 1000
            copy_out = lane.copied_out.time_since(lane.computed) / 1000
        except cuda.Error as error:
            raise Fatal(str(error)) from None
        self._pool.free.append(lane)
        for name in self._widen.keys() & self._outputs.keys():
            self._outputs[name] = self._outputs[name].astype(self._widen[name])
        return self._outputs, (copy_in + self._host_seconds, compute, copy_out)

    def replay(self) -> None:
        """Run the engine again on what the lane holds, to measure it without copies."""
        self.lane.computed.synchronize()
        self.lane.computed.record(self.lane.stream)  # before the run, so that one more is always queued
        self._run()
