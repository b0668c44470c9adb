"""Holds each TensorRT name and call in worker/gpu/ against the real classes of TensorRT 10 and 11.

The lean libraries have no builder, so there the names that come with one are left to TensorRT for RTX.
"""

import json
import subprocess

import pytest
from support import ROOT
from tensorrt_parts import NAMES, folder_of

SOURCES = {file.name: file.read_text() for file in sorted((ROOT / "worker" / "gpu").glob("*.py"))}


def check(name, sources, full_names):
    folder = folder_of(name)
    command = [folder / "python", ROOT / "tests" / "tensorrt_names.py", folder]
    return json.loads(subprocess.check_output(command, input=json.dumps([sources, full_names]), text=True))


@pytest.fixture(scope="module")
def full_names():
    return check(next(name for name in NAMES if name.startswith("rtx")), {}, [])["names"]


@pytest.fixture(params=NAMES)
def check_with(request, full_names):
    return lambda sources: check(request.param, sources, full_names)


def test_every_name_and_call_exists(check_with):
    found = check_with(SOURCES)
    assert found["problems"] == []
    assert {"execute_async_v3", "deserialize_cuda_engine", "USER_MANAGED", "notify_shape"} <= set(found["checked"])
    older = {"device_memory_size", "create_execution_context_without_device_memory"}
    assert set(found["escaped"]) <= older, "extend CLASSES"


@pytest.mark.parametrize(
    "mistake",
    [
        "self._engine.num_bindings",
        "binding.context.execute_async_v2(buffers, stream)",
        "context.set_tensor_address(name)",
        "context.execute_async_v3(stream=1)",
        "trt.Runtime()",
        "trt.TensorIOMode.IN",
        "trt.NoSuchClass",
        "if hasattr(engine, 'num_io_tensors'): engine.max_batch_size",
        "class Allocator(trt.IOutputAllocator):\n def notify_shape(self): ...",
    ],
)
def test_the_check_catches(check_with, mistake):
    assert check_with({"mistake.py": mistake})["problems"]
