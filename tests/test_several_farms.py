"""Several farms, each on its own loopback address and with keys, behind one client."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from puppet import outstanding
from support import Up, wait_until

from farm import FarmClient, Unavailable, keys
from farm.client import directory

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
# Answers with its farm's number beside the tag. A negative tag is held until the file `open-NUMBER` exists.
MODEL = """
import os, time
import numpy as np

def model(tag):
    number = int(os.environ["NUMBER"])
    while tag[0] < 0 and not os.path.exists(f"open-{number}"):
        open(f"holding-{number}", "w").close()
        time.sleep(0.005)
    time.sleep(0.001)
    return np.array([tag[0], number])
"""


class Fleet:
    def __init__(self, folder, stack):
        self.folder, self.keys = folder, folder / "keys"
        for name in ("server", "client"):
            keys.generate(self.keys, name)
        (folder / "model.py").write_text(MODEL)
        with socket.create_server((HOSTS[0], 0)) as probe:
            self.port = probe.getsockname()[1]
        self.addresses = [f"tcp://{host}:{self.port}" for host in HOSTS]
        self._stack = stack
        self.farms = [self.start(number) for number in range(len(HOSTS))]
        for farm in self.farms:
            farm.ready()

    def start(self, number):
        arguments = ["model.py:model", "--address", self.addresses[number], "--keys", self.keys]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NUMBER", str(number))
            farm = Up(arguments, self.folder / f"{number}.log", cwd=self.folder)
        self._stack.callback(farm.kill)
        return farm

    def client(self, address=None):
        return self._stack.enter_context(FarmClient(address or self.addresses, keys=self.keys))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Fleet(tmp_path_factory.mktemp("fleet"), stack)


@contextlib.contextmanager
def load(client, threads=8):
    """Yields the answers so far by farm. A request that fails, or gets another's answer, fails the test."""
    stop, tags, answered = threading.Event(), itertools.count(), Counter()

    def call():
        while not stop.is_set():
            echo, number = client.infer(np.array([tag := next(tags)]))
            assert echo == tag
            answered[number] += 1

    with ThreadPoolExecutor(threads) as pool:
        callers = [pool.submit(call) for _ in range(threads)]
        try:
            yield answered
        finally:
            stop.set()
            for caller in callers:
                caller.result()


def wait_for_more(answered, numbers, count=30):
    before = {number: answered[number] for number in numbers}
    wait_until(lambda: all(answered[number] >= before[number] + count for number in numbers))


def farms_in_use(client):
    return {int(y[1]) for y in client.map(np.arange(60)[:, None])}


def test_requests_go_round_a_farm_that_is_stuck(fleet):
    client = fleet.client()
    wait_until(lambda: farms_in_use(client) == {0, 1, 2})
    for number in (1, 2):
        (fleet.folder / f"open-{number}").touch()
    try:
        held = []
        while not (fleet.folder / "holding-0").exists():
            held.append(pending := client.submit(np.array([-1])))
            wait_until(lambda: pending.done() or (fleet.folder / "holding-0").exists())
        wait_until(lambda: sum(not pending.done() for pending in held) == 1)
        assert {client.infer(np.array([tag]), timeout=10)[1] for tag in range(50)} <= {1, 2}
    finally:
        (fleet.folder / "open-0").touch()
    assert [pending.result()[1] for pending in held].count(0) == 1


def test_a_name_stands_for_all_its_addresses_as_they_change(fleet, monkeypatch):
    answer, resolve = HOSTS[:2], socket.getaddrinfo

    def name_server(host, *arguments, **options):
        assert host == "farms.test"
        if not answer:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [entry for ip in answer for entry in resolve(ip, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    monkeypatch.setattr(directory, "REFRESH_SECONDS", 0.05)
    with fleet.client(f"tcp://farms.test:{fleet.port}") as client, load(client, 2) as answered:
        wait_until(lambda: farms_in_use(client) == {0, 1})
        answer = HOSTS[1:]
        wait_until(lambda: farms_in_use(client) == {1, 2})
        answer = []  # the last answer stays in use
        wait_for_more(answered, [1, 2], 100)
    with pytest.raises(Unavailable, match="farms.test does not resolve"):
        fleet.client(f"tcp://farms.test:{fleet.port}").infer(np.array([1]))


@pytest.mark.parametrize("wrong", ["client.key_secret", "server.key", "no keys"])
def test_a_wrong_key_gets_a_clear_error(fleet, tmp_path, wrong):
    folder = None
    if wrong != "no keys":
        folder = shutil.copytree(fleet.keys, tmp_path / "keys")
        keys.generate(tmp_path / "other", wrong.split(".")[0])
        shutil.copy(tmp_path / "other" / wrong, folder)
    # A timeout beyond the test's own: the error must not wait for it.
    with FarmClient(fleet.addresses, 1000, keys=folder) as client, pytest.raises(Unavailable, match="refused.*keys"):
        client.infer(np.array([1]))


def test_no_request_is_lost_when_one_farm_is_killed_and_one_drained(fleet):
    with load(fleet.client()) as answered:
        wait_for_more(answered, [0, 1, 2])
        fleet.farms[0].kill()
        wait_for_more(answered, [1, 2])
        fleet.farms[1].process.terminate()
        assert fleet.farms[1].process.wait() == 0
        wait_for_more(answered, [2])
        fleet.farms[:2] = [fleet.start(number) for number in (0, 1)]
        wait_for_more(answered, [0, 1, 2])


@pytest.fixture
def pair(serve, python_file, monkeypatch, address):
    """Starts farms 0 and 1, with MODEL as `model`. Farm 0 cannot load it while the file `broken` exists."""
    path = python_file("import os\nassert os.environ['NUMBER'] == '1' or not os.path.exists('broken')\n" + MODEL)

    def start(number, *others, **settings):
        monkeypatch.setenv("NUMBER", number)
        return serve(path, *others, address=address + number, procs=1, **settings)  # `status` prefers the first

    return lambda *others, **settings: [start(number, *others, **settings) for number in "01"]


def break_model(watcher):
    Path("broken").touch()
    os.kill(next(w["pid"] for w in watcher.status()["workers"] if "model" in w["models"]), signal.SIGKILL)
    wait_until(lambda: not watcher.status()["ready"])


def open_both():
    for number in "01":
        Path(f"open-{number}").touch()


def test_requests_leave_a_farm_whose_model_has_no_worker(pair):
    farms = pair()
    Path("open-1").touch()
    addresses, watcher = [farm.address for farm in farms], farms[0].client()
    with FarmClient(addresses, 1000) as client:
        watcher.submit(np.array([-1]))
        wait_until(Path("holding-0").exists)
        sent = []
        while outstanding(watcher) < 2:
            sent.append(client.submit(np.array([len(sent)])))
        break_model(watcher)
        assert [pending.result(30).tolist() for pending in sent] == [[tag, 1] for tag in range(len(sent))]
    for tag in range(10):
        with FarmClient(addresses) as client:
            assert client.infer(np.array([tag])).tolist() == [tag, 1]
            client.wait_ready(30)
    with FarmClient(addresses) as client:  # `farm top` needs one farm's reports in a row
        wait_until(lambda: not any(client.status()["ready"] for _ in range(3)))
    watcher.close()


def test_a_drain_loses_nothing_that_may_run_only_once(serve, python_file):
    farms = [serve(python_file("def model(tag): return [tag[0], 0]"), retries=0) for _ in range(2)]
    with FarmClient([farm.address for farm in farms]) as client, load(client) as answered:
        for farm in farms * 3:
            wait_for_more(answered, [0], 2000)
            farm.close()
            farm.start()


@pytest.mark.parametrize("first_back", ["the farm without a worker", "the farm that was down"])
def test_requests_go_to_whichever_farm_is_first_to_have_a_worker(serve, python_file, first_back):
    broken = serve(python_file("import os\nassert not os.path.exists('broken')\ndef model(x): return x"))
    down, watcher = serve(python_file("def model(x): return x", "other")), broken.client()
    down.close()
    break_model(watcher)
    with FarmClient([broken.address, down.address]) as client:
        wait_until(lambda: "has no worker" in str(client.submit(0, timeout=0.1).exception()))
        sent = [client.submit(tag) for tag in range(20)]
        wait_until(lambda: outstanding(watcher) == 20)  # where the queue's bound applies
        down.start() if first_back == "the farm that was down" else Path("broken").unlink()
        assert [pending.result() for pending in sent] == list(range(20))


def test_a_pipeline_leaves_the_farm_where_a_model_that_it_calls_has_no_worker(pair, python_file):
    farms = pair(python_file("import farm\ndef model(x): return farm.FarmClient().infer(x, 'model')", "outer"))
    watcher = farms[0].client()
    assert watcher.infer([1], "outer").tolist() == [1, 0]
    break_model(watcher)
    wait_until(lambda: "calls one that has none" in str(watcher.submit([1], "outer", timeout=0.3).exception()))
    for tag in range(10):
        with FarmClient([farm.address for farm in farms]) as client:
            assert client.infer([tag], "outer").tolist() == [tag, 1]


@pytest.mark.parametrize("lost", ["the worker", "the farm"])
def test_accepted_requests_that_move_to_a_full_farm_wait_for_room(pair, lost):
    farms = pair(max_queue=8)
    farms[1].close()
    with FarmClient([farm.address for farm in farms]) as client, ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(client.infer, [-1]) for _ in range(4)]
        wait_until(lambda: outstanding(farms[0].client()) == 4)
        other = farms[1].start().client()
        sent += [FarmClient(other.address).submit([-1]) for _ in range(8)]  # none has a share to give up
        wait_until(lambda: outstanding(other) == 8)
        break_model(farms[0].client()) if lost == "the worker" else os.kill(farms[0].pid, signal.SIGKILL)
        wait_until(lambda: other.status()["stats"]["models"].get("model", {}).get("outcomes", {}).get("Overloaded"))
        open_both()
        Path("broken").unlink(missing_ok=True)
        assert [pending.result()[0] for pending in sent] == [-1] * 12


def test_a_silent_farm_does_not_hold_up_what_a_pipeline_can_answer_alone(pair, python_file):
    source = "import farm\ndef model(x): return farm.FarmClient().infer(x, 'model') if x[0] else x"
    farms = pair(python_file(source, "outer"))
    farms[0].client().infer([1], "outer")
    break_model(farms[0].client())
    paused = [farms[1].pid, farms[1].client().status()["broker_pid"]]
    try:
        for pid in paused:
            os.kill(pid, signal.SIGSTOP)
        assert FarmClient([farm.address for farm in farms]).infer([0], "outer") == 0
    finally:
        for pid in paused:
            os.kill(pid, signal.SIGCONT)


def test_a_worker_that_dies_while_every_farm_drains_loses_no_request(pair):
    farms = pair(drain_seconds=60)
    watchers = [farm.client() for farm in farms]
    with FarmClient([farm.address for farm in farms]) as client, ThreadPoolExecutor(2) as pool:
        wait_until(lambda: farms_in_use(client) == {0, 1})
        sent = []
        while min(map(outstanding, watchers)) < 6:
            sent.append(client.submit([-1]))
            wait_until(lambda: sum(map(outstanding, watchers)) == len(sent))
        for farm in farms:
            pool.submit(farm.close)
        watchers = [FarmClient(farm.address) for farm in farms]
        wait_until(lambda: all(watcher.status()["state"] == "stopping" for watcher in watchers))
        break_model(watchers[0])
        wait_until(lambda: watchers[0].status()["restarts"] > 1)
        Path("broken").unlink()
        open_both()
        assert [pending.result()[0] for pending in sent] == [-1] * len(sent)


def test_a_request_moves_while_its_client_polls_the_status(pair):
    farms = pair()
    watcher = farms[0].client()
    farms[1].close()
    break_model(watcher)
    with FarmClient([farm.address for farm in farms]) as client:
        pending = client.submit([7], timeout=600)
        wait_until(lambda: outstanding(watcher) == 1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(farms[1].start)
            wait_until(lambda: client.status() and pending.done())
        assert pending.result().tolist() == [7, 1]
