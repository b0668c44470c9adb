"""Crashes, CUDA faults and long runs, on a real GPU."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import networks
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import DOUBLE, alive, wait_until, worker_pids
from test_five_failures import ANY_WIDTH, WIDTHS

from farm import FarmClient
from farm.config import FarmConfig
from farm.supervisor.site import Site

pytestmark = pytest.mark.gpu

# Loaded into the workers, it makes SIGUSR1 run a kernel that writes to an address nobody owns.
FAULT = '''
import signal

PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry fault() { .reg .b64 %a; mov.u64 %a, 256; st.global.u64 [%a], %a; ret; }
"""
kept = []

def fault(*_):
    import pycuda.driver as cuda

    kept.append(cuda.module_from_buffer(PTX))
    kept[-1].get_function("fault")(block=(1, 1, 1))

signal.signal(signal.SIGUSR1, fault)
'''


@pytest.mark.parametrize(("number", "procs"), [(signal.SIGKILL, 2), (signal.SIGUSR1, 2), (signal.SIGUSR1, 1)])
def test_no_request_is_lost_to_a_kill_or_an_illegal_address(up, onnx_file, tmp_path, number, procs):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    shape = "x={}x{}:{}x{}".format(*WIDTHS["x"]["min"], *WIDTHS["x"]["max"])
    arguments = (onnx_file(ANY_WIDTH), "--gpus", "0", "--procs", procs, "--shape", shape)
    farm = up(*arguments, env={**os.environ, "PYTHONPATH": str(tmp_path)}).ready()
    client, stop = FarmClient(timeout=120), threading.Event()

    def answered():
        return client.status()["stats"]["models"].get("model", {"outcomes": {"ok": 0}})["outcomes"]["ok"]

    def load(width):
        tags = itertools.takewhile(lambda _: not stop.is_set(), itertools.count())
        answers = client.map(np.full((1, width), tag, np.float32) for tag in tags)
        return [bool((y == 2 * tag).all()) for tag, y in enumerate(answers)]

    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(load, width) for width in (4, 50_000)]
        try:
            for _ in range(2):
                wait_until(lambda: len(worker_pids(client)) == procs, 60)
                enough = answered() + 1000
                wait_until(lambda enough=enough: answered() > enough)
                pid = wait_until(lambda: [w["pid"] for w in client.status()["workers"] if w["batches"]])[0]
                os.kill(pid, number)
                wait_until(lambda pid=pid: not alive(pid) and pid not in worker_pids(client), 60)
            wait_until(lambda: len(worker_pids(client)) == procs, 60)
        finally:
            stop.set()
        right = [answer for load in loads for answer in load.result()]
    print(len(right), "requests", farm.output)
    assert right and all(right) and "PyCUDA" not in farm.output
    assert ("illegal memory access" in farm.output) == (number == signal.SIGUSR1)


def test_sigterm_ends_workers_without_an_abort(up, onnx_file):
    farm = up(onnx_file(DOUBLE), "--gpus", "0", "--procs", "2").ready()
    assert_array_equal(FarmClient().infer(np.ones(4)), np.full(4, 2))
    assert all(worker["uuid"].startswith("GPU-") for worker in farm.status()["workers"])
    farm.process.terminate()
    assert farm.process.wait(30) == 0
    assert not any(word in farm.output for word in ("PyCUDA", "Abort", "Traceback", "signal"))


def test_a_worker_restarts_from_its_cached_engine_though_the_models_copy_is_gone(serve, onnx_file):
    farm = serve(onnx_file(DOUBLE), gpus="0")
    client, site = farm.client(), Site(FarmConfig(address=farm.address))
    (copy,) = site.folder.glob("model-*/*")
    copy.unlink()
    os.kill(*worker_pids(client), signal.SIGKILL)
    assert_array_equal(client.infer(np.ones(4), timeout=60), np.full(4, 2))


def test_gpu_memory_is_bounded_over_a_thousand_shapes(serve):
    shapes = {"image": {"min": [1, 3, 100, 100], "max": [500, 3, 410, 224]}}
    client = serve(networks.cached(networks.small_cnn), gpus="0", precision="fp16", shapes=shapes).client()
    import pynvml

    pynvml.nvmlInit()
    (pid,) = worker_pids(client)

    def used():
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return next(process.usedGpuMemory for process in processes if process.pid == pid) >> 20

    sizes = list(itertools.product(range(100, 400, 6), range(100, 220, 6)))
    megabytes = [used()]
    for half in (sizes[:500], sizes[500:]):
        for height, width in half:
            image = np.ones((1, 3, height, width), np.float32)
            first, *others = (client.infer(image) for _ in range(5))  # often enough to earn a graph
            assert_array_equal(others[-1], first)
        megabytes.append(used())
    print("MB before, after 500 and after 1,000 shapes:", megabytes)
    assert len(sizes) == 1000 and megabytes[2] - megabytes[1] < 64
