"""What a Python model's own calls take from the request that it serves."""

import os
import signal
import time
from pathlib import Path

import pytest
from puppet import HOLD, Puppet, outstanding, row
from support import alive, wait_until, worker_pids

CLIENT = "import os, time, farm\nclient = farm.FarmClient()\n"


@pytest.mark.parametrize("renamed", [False, True])
def test_a_request_meets_one_line_up_of_models_across_a_reload(serve, python_file, renamed):
    def write(factor, name):
        wait = "    while not os.path.exists('go'): time.sleep(0.01)\n"
        python_file(f"{CLIENT}def model(x):\n{wait}    return client.infer(x * {factor}, 'middle')", "outer")
        python_file(f"{CLIENT}def model(x): return client.infer(x, '{name}')", "middle")
        python_file(f"def model(x): return x // {factor}", "inner")
        files = {"outer": "outer", "middle": "middle", name: "inner"}
        Path("farm.toml").write_text("".join(f'models.{k}.path = "{v}.py:model"\n' for k, v in files.items()))

    write(1, "first")
    farm = serve()
    client = farm.client(120)
    early = [client.submit(tag, "outer") for tag in range(20)]
    wait_until(lambda: outstanding(client) == 20)
    write(255, "second" if renamed else "first")
    farm.reload()
    late = [client.submit(tag, "outer") for tag in range(20)]
    Path("go").touch()
    assert [pending.result() for pending in early + late] == [*range(20)] * 2
    assert early[-1].timing.version != late[0].timing.version
    wait_until(lambda: len(client.status()["workers"]) == len(worker_pids(client)) == 3)


def test_requests_start_over_if_the_old_version_that_they_would_call_dies(serve, python_file):
    wait = "    while not os.path.exists('go'): time.sleep(0.01)\n"
    outer = python_file(f"{CLIENT}def model(x):\n{wait}    return client.infer(x, 'inner')", "outer")
    farm = serve(outer, python_file("def model(x): return x + 1", "inner"))
    client = farm.client(120)
    sent = [client.submit(tag, "outer") for tag in range(20)]
    wait_until(lambda: outstanding(client) == 20)
    (old,) = [worker["pid"] for worker in client.status()["workers"] if worker["models"] == ["inner"]]
    python_file("def model(x): return x + 100", "inner")
    farm.reload()
    os.kill(old, signal.SIGKILL)
    wait_until(lambda: not alive(old))
    Path("go").touch()
    assert [pending.result() for pending in sent] == list(range(100, 120))


def test_a_call_takes_the_priority_of_the_request(serve, python_file, tmp_path):
    puppet = Puppet(tmp_path)
    relay = python_file(f"{CLIENT}def model(x): return client.infer(x, 'puppet')")
    client = serve({"puppet": puppet.path, "relay": relay}, max_batch=1).client()
    backlog = [client.submit(row(1, HOLD), "puppet", priority=5)]
    puppet.holder(1)
    backlog += [client.submit(row(2), "puppet", priority=5) for _ in range(30)]
    urgent = client.submit(row(3), "relay", priority=9)
    wait_until(lambda: outstanding(client) == 33)
    puppet.release(1)
    assert all(pending.exception() is None for pending in (urgent, *backlog))
    assert [tags for _, tags in puppet.batches()].index([3]) <= 2


def test_a_thread_of_the_model_keeps_no_deadline_of_a_past_request(serve, python_file):
    source = f"""{CLIENT}import pathlib, threading
def later():
    while not os.path.exists("go"): time.sleep(0.01)
    pathlib.Path("answer").write_text(str(client.infer(7, "echo")))
def model(x):
    threading.Thread(target=later).start()
    return x"""
    client = serve(python_file(source), python_file("def model(x): return x", "echo")).client()
    client.infer(1, "model", timeout=2)
    time.sleep(2)  # until that deadline has passed
    Path("go").touch()
    wait_until(lambda: Path("answer").exists() and Path("answer").read_text() == "7")


def test_a_model_may_call_its_namesake_on_another_farm(serve, python_file):
    other = serve({"embed": python_file("def model(x): return x + 1", "far")})
    source = f"import farm\nclient = farm.FarmClient({other.address!r})\ndef model(x): return client.infer(x, 'embed')"
    assert serve({"embed": python_file(source)}).client().infer(1) == 2
