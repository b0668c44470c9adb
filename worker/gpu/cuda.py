"""All that the worker asks of CUDA. pycuda supplies most; cuda-bindings adds graphs and pinning shared memory."""

import mmap
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pycuda.driver as driver
from cuda.bindings import driver as bindings

from farm.errors import SetupError
from farm.tensors import Array
from farm.worker.runner import Fatal

Error = driver.Error
Stream, Event = driver.Stream, driver.Event
to_device, to_host, fill = driver.memcpy_htod_async, driver.memcpy_dtoh_async, driver.memset_d8_async


class Gpu:
    """The process's one visible GPU, with its primary context current on this thread."""

    def __init__(self, max_pinned_bytes: int) -> None:
        try:
            driver.init()
            device = driver.Device(0)
            self._context = device.retain_primary_context()
            self._context.push()
        except Error as error:
            raise SetupError(
                f"the GPU cannot be used: {error}. Check it with `nvidia-smi` and `farm doctor`, "
                "or serve on the CPU with --gpus none"
            ) from None
        self.name: str = device.name()
        self.architecture = "{}.{}".format(*device.compute_capability())
        self.uuid = (
            f"GPU-{uuid.UUID(bytes=bytes(_call(bindings.cuDeviceGetUuid, _call(bindings.cuDeviceGet, 0)).bytes))}"
        )
        self._pinnable = max_pinned_bytes

    def free_bytes(self) -> int:
        return int(driver.mem_get_info()[0])

    def pin(self, memory: mmap.mmap) -> Callable[[], None] | None:
        """Let the GPU read the mapping in place. Past the cap it stays pageable, and the driver copies it."""
        address, size = np.frombuffer(memory, np.uint8).ctypes.data, len(memory)
        if size > self._pinnable or bindings.cuMemHostRegister(address, size, 0)[0]:
            return None
        self._pinnable -= size

        def unpin() -> None:
            if status := bindings.cuMemHostUnregister(address)[0]:
                raise Fatal(f"cuMemHostUnregister failed: {status}")
            self._pinnable += size

        return unpin


class DeviceBuffer:
    """Grows when asked for more, which moves it."""

    def __init__(self) -> None:
        self._allocation: Any = None
        self.address = self.size = 0

    def reserve(self, size: int) -> bool:
        """Returns whether it moved."""
        if size <= self.size and self.address:
            return False
        grown = max(size, min(2 * self.size, size + (64 << 20)), 256)
        allocation = driver.mem_alloc(grown)
        if self._allocation is not None:
            _before_freeing()
        self._allocation, self.address, self.size = allocation, int(allocation), grown
        return True


class HostBuffer:
    """Pinned memory that grows when asked for more."""

    def __init__(self) -> None:
        self.bytes: Array = driver.pagelocked_empty(1 << 20, np.uint8)

    def reserve(self, size: int) -> Array:
        if size > len(self.bytes):
            grown = driver.pagelocked_empty(max(size, min(2 * len(self.bytes), size + (64 << 20))), np.uint8)
            _before_freeing()
            self.bytes = grown
        return self.bytes


def pinned_copy(array: Array) -> Array:
    copy: Array = np.ndarray(array.shape, array.dtype, HostBuffer().reserve(array.nbytes))
    copy[...] = array
    return copy


class Graph:
    """Work captured from a stream, fixed to the shapes and addresses that it had then."""

    def __init__(self, executable: Any, stream: Any) -> None:
        self._executable, self._stream = executable, stream

    @classmethod
    def capture(cls, stream: Any, enqueue: Callable[[], bool]) -> "Graph | None":
        """None if the work cannot be captured, as with loops and data-dependent shapes."""
        handle = bindings.CUstream(stream.handle)
        _call(bindings.cuStreamBeginCapture, handle, bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueued = enqueue()
        finally:
            status, graph = bindings.cuStreamEndCapture(handle)
        if status:
            return None
        status, executable = bindings.cuGraphInstantiate(graph, 0)
        _call(bindings.cuGraphDestroy, graph)
        made = None if status else cls(executable, handle)
        return made if enqueued else None

    def launch(self) -> None:
        _call(bindings.cuGraphLaunch, self._executable, self._stream)

    def __del__(self) -> None:
        bindings.cuGraphExecDestroy(self._executable)


def settle(stream: Any) -> None:
    """After a failure, leave the stream idle. An error's class does not tell if the context is dead; this does."""
    try:
        stream.synchronize()
    except Error as sticky:
        raise Fatal(str(sticky)) from sticky


def _before_freeing() -> None:
    """Freeing waits for the GPU too, but pycuda only prints a fault that shows then."""
    driver.Context.synchronize()


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status!r}")
    return results[0] if results else None
