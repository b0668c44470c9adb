"""AsyncFarmClient, alone and inside the FastAPI example."""

import asyncio
import contextlib
import multiprocessing
import pickle
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ROOT, save_onnx, wait_until

from farm import AsyncFarmClient, BadInput, DeadlineExceeded, Farm, FarmError, Unavailable
from farm.client.window import REQUESTS
from farm.config import DEMO_MODEL

# Notes each run in a folder, and holds the run until that folder has a file named `open`.
GATED = """
import pathlib, time

def model(folder, tag):
    folder = pathlib.Path(str(folder[0]))
    (folder / f"ran-{tag[0]}").touch()
    while not (folder / "open").exists():
        time.sleep(0.005)
    return tag
"""


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "gated.py").write_text(GATED)
    double = save_onnx(folder / "double.onnx", "(float[n, w] x) => (float[n, w] y) { y = Add(x, x) }")
    with Farm({"double": double, "gated": f"{folder}/gated.py:model"}, gpus="none", drain_seconds=1) as farm:
        yield farm


@pytest.fixture
def gate(tmp_path):
    yield SimpleNamespace(
        request=lambda tag: {"folder": np.array([str(tmp_path)]), "tag": np.array([tag])},
        ran=lambda: sorted(int(file.name[4:]) for file in tmp_path.glob("ran-*")),
        open=(tmp_path / "open").touch,
    )
    (tmp_path / "open").touch()


@pytest.fixture
def run(farm):
    async def with_client(body):
        async with AsyncFarmClient(farm.address) as client:
            await asyncio.wait_for(body(client), 120)

    return lambda body: asyncio.run(with_client(body))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_each_task_gets_its_own_answer_with_no_thread(run):
    async def body(client):
        threads = set(threading.enumerate())
        # More than a client keeps outstanding, so some wait their turn.
        inputs = [np.full((1, 50_000 if tag % 50 == 0 else 4), tag, np.float32) for tag in range(3000)]
        for x, y in zip(inputs, await asyncio.gather(*(client.infer(x, "double") for x in inputs))):
            assert np.array_equal(y, 2 * x)
        assert set(threading.enumerate()) <= threads

    run(body)


def test_submit_gives_a_future_with_an_id_and_timing(run):
    async def body(client):
        await client.wait_ready()
        x = client.empty((2, 50_000))
        x[:] = 3
        first, second = client.submit(x, "double", named=True), client.submit(x, "double")
        assert_array_equal((await first)["y"], await second)
        assert second.result()[1, -1] == 6
        assert first.id != second.id and first.timing.model == "double" and first.timing.total > 0

    run(body)


def test_an_error_reaches_only_its_own_task(run):
    async def body(client):
        x = np.ones((1, 4), np.float32)
        calls = [client.infer(x[None], "double"), client.infer(x, "double"), client.infer(x, "nowhere")]
        shape, good, model = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(shape, BadInput) and isinstance(model, BadInput) and "nowhere" in str(model)
        assert_array_equal(good, 2 * x)

    run(body)


@pytest.mark.parametrize("how", ["task", "future", "wait_for", "timeout"])
def test_an_abandoned_request_never_runs(run, gate, how):
    async def body(client):
        blocker = client.submit(gate.request(1), "gated")
        await until(gate.ran)
        with pytest.raises({"wait_for": asyncio.TimeoutError, "timeout": DeadlineExceeded}.get(how, BaseException)):
            if how == "wait_for":
                await asyncio.wait_for(client.infer(gate.request(2), "gated"), 0.05)
            elif how == "timeout":
                await client.infer(gate.request(2), "gated", timeout=0.05)
            else:
                start = client.submit if how == "future" else client.infer
                waiting = asyncio.ensure_future(start(gate.request(2), "gated"))
                await asyncio.sleep(0)
                await client.status()  # in order behind the request, so the broker has that by now
                assert waiting.cancel()
                await waiting
        assert how in ("wait_for", "timeout") or waiting.cancelled()
        await client.status()
        gate.open()
        assert await blocker == 1 and await client.infer(gate.request(3), "gated") == 3
        assert gate.ran() == [1, 3]

    run(body)


def test_the_late_answer_to_a_cancelled_request_goes_to_nobody(run, gate):
    async def body(client):
        running = asyncio.create_task(client.infer(gate.request(1), "gated"))
        await until(gate.ran)
        running.cancel()
        following = client.submit(gate.request(2), "gated")
        gate.open()
        assert await following == 2 and running.cancelled()

    run(body)


def test_cancelling_tasks_that_wait_for_room_strands_no_other(run):
    async def body(client):
        tasks = [asyncio.create_task(client.infer(np.float32([[tag]]), "double")) for tag in range(3000)]
        await asyncio.sleep(0)
        for task in tasks[500:2900]:
            task.cancel()
        kept = [*range(500), *range(2900, 3000)]
        assert [(await tasks[tag]).item() for tag in kept] == [2 * tag for tag in kept]

    run(body)


def test_closing_ends_what_is_outstanding(run, gate):
    async def body(client):
        pending = client.submit(gate.request(1), "gated")
        await until(gate.ran)
        await client.close()
        for call in (pending, client.infer(gate.request(2), "gated")):
            with pytest.raises(Unavailable, match="closed"):
                await call

    run(body)


def test_a_client_serves_one_loop_after_another_but_not_two_at_once(farm):
    client, x = AsyncFarmClient(farm.address), np.ones((1, 4), np.float32)

    async def from_a_second_loop():
        await client.status()
        await asyncio.to_thread(asyncio.run, client.infer(x, "double"))

    with pytest.raises(FarmError, match="one event loop at a time"):
        asyncio.run(from_a_second_loop())
    for _ in range(2):
        assert_array_equal(asyncio.run(client.infer(x, "double")), 2 * x)


def test_a_loop_that_runs_again_finishes_the_requests_it_left(farm, gate):
    client = pickle.loads(pickle.dumps(AsyncFarmClient(farm.address)))
    with contextlib.closing(asyncio.new_event_loop()) as first:
        task = first.create_task(client.infer(gate.request(1), "gated"))
        first.run_until_complete(until(gate.ran))
        assert asyncio.run(client.infer(np.float32([[1]]), "double")) == 2
        gate.open()
        assert first.run_until_complete(asyncio.wait_for(task, 60)) == 1


def test_waiting_for_room_ends_when_none_comes_within_the_timeout(run, gate):
    async def body(client):
        backlog = [client.submit(gate.request(1), "gated") for _ in range(REQUESTS)]
        with pytest.raises(DeadlineExceeded, match="no room within 0.1 s"):
            await client.infer(gate.request(2), "gated", timeout=0.1)
        gate.open()
        await asyncio.gather(*backlog)
        assert gate.ran() == [1]

    run(body)


def test_an_empty_array_is_read_only_in_a_forked_child(farm):
    shared = AsyncFarmClient(farm.address).empty(20_000)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(shared.flags.writeable))
    child.start()
    child.join()
    assert child.exitcode == 0 and shared.flags.writeable


def test_the_fastapi_example_classifies_and_reports_an_absent_farm(up):
    with np.load(DEMO_MODEL.with_name("held_out.npz")) as data:
        images, labels = data["image"][:40], data["label"][:40]

    async def classify(port, images):
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as web:
            return await asyncio.gather(*(web.post("/classify", json={"pixels": x.tolist()}) for x in images))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        command = ["-m", "uvicorn", "fastapi_app:app", "--app-dir", ROOT / "examples", "--fd", str(fd)]
        server = subprocess.Popen([sys.executable, *command], pass_fds=[fd])
    try:
        (absent,) = asyncio.run(classify(port, images[:1]))
        assert absent.status_code == 503 and "farm up" in absent.json()["detail"]
        up("--gpus", "none").ready()
        *replies, bad = asyncio.run(classify(port, [*images, images[0][:3]]))
        assert np.mean([reply.json()["digit"] for reply in replies] == labels) > 0.9
        assert bad.status_code == 422
    finally:
        server.kill()
        server.wait()


def test_an_answer_that_came_in_time_outlasts_a_blocked_loop(serve, python_file, tmp_path):
    farm = serve(python_file(GATED))

    async def main():
        async with AsyncFarmClient(farm.address) as client:
            await client.wait_ready()
            pending = client.submit({"folder": [str(tmp_path)], "tag": [1]}, timeout=3)
            expiry = time.monotonic() + 3
            await asyncio.to_thread(wait_until, (tmp_path / "ran-1").exists)
            (tmp_path / "open").touch()
            wait_until(lambda: time.monotonic() > expiry)
            return await pending

    assert asyncio.run(main()) == [1]
