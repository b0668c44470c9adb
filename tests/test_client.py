"""The blocking client's API."""

import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from puppet import HOLD, NAP, RAISE, Puppet, is_right, outstanding, row
from support import wait_until

import farm as package
from farm import BadInput, DeadlineExceeded, Farm, FarmClient, ModelError, Unavailable

WIDE = 20_000  # a row of this width goes through shared memory
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
tags = itertools.count(1_000_000)


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    return Puppet(tmp_path_factory.mktemp("puppet"))


@pytest.fixture(scope="module")
def farm(puppet):
    with Farm(puppet.path, max_batch=16, drain_seconds=1) as running:
        yield running


@pytest.fixture
def client(farm):
    with farm.client() as connected:
        yield connected


@pytest.fixture
def release(client, puppet):
    """The only worker is busy until this is called."""
    tag = next(tags)
    with FarmClient(client.address) as other:
        puppet.hold(other, tag)
        yield lambda: puppet.release(tag)
        puppet.release(tag)
        wait_until(lambda: not outstanding(other))


def script(source, *arguments):
    return subprocess.run([sys.executable, "-c", source, *arguments], capture_output=True, text=True, timeout=60)


def test_results_belong_to_the_caller_and_inputs_may_change_at_once(client):
    for width in (2, WIDE):
        x, sent = row(0, width=width), []
        for tag in range(30):
            x[:] = row(tag, width=width)
            sent.append(client.submit(x))
        results = [pending.result() for pending in sent]
        assert all(y.flags.writeable and y.flags.owndata for y in results)
        assert_array_equal(results, [2 * row(tag, width=width) for tag in range(30)])


def test_a_pending_request_is_a_standard_future(client):
    sent = {client.submit(row(tag, RAISE if tag == 2 else 0)): tag for tag in range(4)}
    assert len({pending.id for pending in sent}) == 4
    for pending in concurrent.futures.as_completed(sent, 30):
        if sent[pending] == 2:
            assert isinstance(pending.exception(), ModelError) and pending.timing is None
        else:
            assert is_right(pending, row(sent[pending])) and pending.timing.total > 0 and not pending.cancel()

    async def wrapped():
        return await asyncio.wrap_future(client.submit(row(5), named=True))

    assert_array_equal(asyncio.run(wrapped())["output"], 2 * row(5))


def test_waiting_in_vain_leaves_the_request_running(client, release):
    pending = client.submit(row(1))
    with pytest.raises(concurrent.futures.TimeoutError):
        pending.result(0.01)
    release()
    assert is_right(pending, row(1))


def test_callbacks_may_fail_use_the_client_or_close_it(client, release):
    seen, first = concurrent.futures.Future(), client.submit(row(1))

    def chain(done):
        seen.set_result((client.infer(done.result()), client.submit(row(3)).result(30)))
        client.close()

    first.add_done_callback(lambda _: 1 / 0)
    first.add_done_callback(chain)
    release()
    assert_array_equal(seen.result(20), [4 * row(1), 2 * row(3)])


def test_cancelled_and_expired_requests_are_not_run(client, puppet, release):
    client.status()
    unwanted = [next(tags) for _ in range(21)]
    cancelled = []
    for tag in unwanted[1:]:
        cancelled.append(client.submit(row(tag)))
        assert cancelled[-1].cancel()
    with pytest.raises(DeadlineExceeded, match="no answer to request"):
        client.infer(row(unwanted[0]), timeout=0.05)
    assert not concurrent.futures.wait(cancelled, 10).not_done and all(pending.cancelled() for pending in cancelled)
    wait_until(lambda: outstanding(client) == 1)
    release()
    assert is_right(client.submit(row(1)), row(1)) and not any(map(puppet.runs, unwanted))
    assert client.status()["stats"]["models"]["puppet"]["outcomes"]["DeadlineExceeded"]


def test_an_interrupted_call_is_cancelled_and_the_client_carries_on(client, puppet, release):
    def interrupt():
        wait_until(lambda: outstanding(watcher) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    tag, bystander = next(tags), client.submit(row(2, width=WIDE))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with FarmClient(client.address) as watcher, pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            client.infer(row(tag))
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until(lambda: outstanding(client) == 2)
    release()
    assert is_right(bystander, row(2, width=WIDE)) and is_right(client.submit(row(3)), row(3))
    assert not puppet.runs(tag)


def test_priority_overtakes_a_backlog(client, puppet, release):
    ordinary, urgent = [next(tags) for _ in range(200)], next(tags)
    sent = [*(client.submit(row(tag)) for tag in ordinary), client.submit(row(urgent), priority=9)]
    wait_until(lambda: outstanding(client) == 202)
    release()
    concurrent.futures.wait(sent)
    order = [tag for _, batch in puppet.batches() for tag in batch if tag in (urgent, *ordinary)]
    assert order.index(urgent) <= 16


def test_map_keeps_order_and_reads_only_a_little_ahead(client):
    read = itertools.count()
    results = client.map(row(tag, width=WIDE if tag % 50 == 0 else 2) for tag in read)
    assert [y[0, 0] for y in itertools.islice(results, 2000)] == list(range(0, 4000, 2))
    assert next(read) <= 2000 + 513
    results.close()
    wait_until(lambda: not outstanding(client))
    assert list(client.map([])) == []


@pytest.mark.parametrize("bad, error", [(row(2, RAISE), ModelError), (object(), BadInput)])
def test_map_raises_after_the_results_before_the_failure(client, bad, error):
    results = client.map([row(0), row(1), bad, row(3)])
    assert [next(results)[0, 0], next(results)[0, 0]] == [0, 2]
    with pytest.raises(error):
        next(results)


def test_map_keeps_up_with_a_live_source(client):
    def camera():
        for tag in range(40):
            time.sleep(0.002)
            client.infer(row(tag))  # by now the frames before this one are answered
            taken.append(tag)
            yield row(tag)

    taken = []
    assert max(len(taken) - index for index, _ in enumerate(client.map(camera()))) <= 4


def test_an_empty_array_is_lent_read_only(client, release):
    x = client.empty((1, WIDE), "int64")
    x[:] = row(7, width=WIDE)
    sent = [client.submit(x), client.submit(x), client.submit(x[:, :5])]
    with pytest.raises(ValueError, match="read-only"):
        x[0, 0] = 8
    release()
    assert all(map(is_right, sent, [x, x, x[:, :5]]))
    x[0, 0] = 8
    assert_array_equal(client.infer(x), 2 * x)
    view = x[:, 2:]
    del x, sent
    others = [client.empty((1, WIDE), "int64") for _ in range(10)]
    for other in others:
        other[:] = 0
    assert (view == 7).all()
    with pytest.raises(BadInput, match="object"):
        client.empty(3, object)


def test_threads_share_one_client(client):
    def run(thread):
        rows = [row(thread * 100 + index, width=WIDE if index % 9 == 0 else 2) for index in range(30)]
        ways = (client.infer, lambda x: client.submit(x).result(), lambda x: next(client.map([x])))
        return all(np.array_equal(ways[thread % 3](x), 2 * x) for x in rows)

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert all(pool.map(run, range(32)))


def test_eighty_clients_each_get_their_own_answers(farm):
    def run(number):
        with farm.client() as client:
            rows = [row(number * 100 + index, width=WIDE if index % 9 == 0 else 2) for index in range(30)]
            return all(np.array_equal(y, 2 * x) for x, y in zip(rows, client.map(rows), strict=True))

    with concurrent.futures.ThreadPoolExecutor(80) as pool:
        assert all(pool.map(run, range(80)))


def test_a_client_passed_between_threads_leaks_nothing(farm, client):
    def resources():
        gc.collect()
        return psutil.Process().num_fds(), threading.active_count()

    def in_thread(action):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(action).result()

    client.status()
    before, held = resources(), []
    in_thread(lambda: held.append(FarmClient(farm.address)))
    assert in_thread(lambda: is_right(held[0].submit(row(1, width=WIDE)), row(1, width=WIDE)))
    in_thread(held.clear)
    wait_until(lambda: all(now <= then for now, then in zip(resources(), before)))


def test_a_request_outlives_the_last_reference_to_its_client(farm):
    assert is_right(FarmClient(farm.address).submit(row(3, NAP)), row(3, NAP))


def test_closing_ends_every_request(client, release):
    def keep_submitting():
        with pytest.raises(Unavailable, match="closed"):
            while True:
                sent.append(client.submit(row(1)))

    sent = []
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        submitters = [pool.submit(keep_submitting) for _ in range(3)]
        wait_until(lambda: len(sent) >= 1024)
        client.close()
    assert not any(submitter.exception() for submitter in submitters)
    assert len(sent) < 1030, "a client that pipelines is slowed"
    assert all(isinstance(pending.exception(10), Unavailable) for pending in sent)
    client.close()


def test_a_failure_inside_the_client_ends_its_requests_and_no_later_ones(client, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("farm.client.reader.read_result", exhausted)
        assert "MemoryError" in str(client.submit(row(1)).exception(30))
    assert is_right(client.submit(row(2)), row(2))


def test_forked_children_and_their_parent_do_not_mix(client, puppet):
    def child(tag):
        with pytest.raises(Unavailable, match="forked"):
            inherited.result()
        with pytest.raises(ValueError, match="read-only"):
            shared[:] = tag
        assert all(is_right(client.submit(x), x) for x in [shared, *(row(tag + i, width=WIDE) for i in range(20))])
        client.close()

    tag, shared = next(tags), client.empty((1, WIDE), "int64")
    shared[:] = 0
    inherited, _ = puppet.hold(client, tag)
    children = [multiprocessing.get_context("fork").Process(target=child, args=[100 * n]) for n in range(3)]
    for process in children:
        process.start()
    puppet.release(tag)
    for process in children:
        process.join()
    assert [process.exitcode for process in children] == [0, 0, 0] and is_right(inherited, row(tag, HOLD))


def test_clients_and_errors_can_be_pickled(client):
    assert is_right(pickle.loads(pickle.dumps(client)).submit(row(1)), row(1))
    for name in ("BadInput", "DeadlineExceeded", "ModelError", "Overloaded", "Unavailable", "WorkerLost"):
        copy = pickle.loads(pickle.dumps(getattr(package, name)("why", "where")))
        assert isinstance(copy, package.FarmError) and (type(copy).__name__, str(copy)) == (name, "why\n\nwhere")


def test_hundreds_of_clients_fit_in_one_process(farm):
    source = """if True:
        import resource, sys, zmq
        from farm import FarmClient
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        clients = [FarmClient(sys.argv[1]) for _ in range(350)]
        print(sum(client.infer([[1, 0]])[0, 0] for client in clients))
        zmq.Context.instance().term()  # the application's own use of ZeroMQ is no concern of theirs
        print(clients[0].infer([[2, 0]])[0, 0])
    """
    done = script(source, farm.address)
    assert (done.stdout.split(), done.stderr) == (["700", "4"], "")


@pytest.mark.parametrize(
    "arguments", [{"timeout": -1}, {"timeout": "1"}, {"timeout": np.nan}, {"priority": 10}, {"outputs": 5}]
)
def test_bad_arguments_are_named(client, arguments):
    for call in (client.infer, lambda x, **options: next(client.map([x], **options))):
        with pytest.raises(BadInput, match=next(iter(arguments))):
            call(row(1), **arguments)


def test_with_no_farm_a_script_names_the_address_and_exits(address):
    source = "from farm import FarmClient; c = FarmClient(timeout=600); c.submit([1.0] * 99999); c.infer([1.0])"
    done = script(source)
    assert done.returncode == 1 and f"Unavailable: no farm answers at {address}" in done.stderr


def test_an_address_that_cannot_work_is_explained():
    with pytest.raises(Unavailable, match="tcp://HOST:PORT"):
        FarmClient("localhost:5555")
    with pytest.raises(Unavailable, match="cannot use the farm at ipc:///tmp/xxx"):
        FarmClient("ipc:///tmp/" + "x" * 200).infer([1], timeout=0.3)


@pytest.mark.parametrize("how", ["infer", "submit", "map", "asyncio"])
def test_a_failed_request_lets_go_of_its_input_without_a_collection(client, how):
    async def ask(x):
        async with package.AsyncFarmClient(client.address) as other:
            with contextlib.suppress(BadInput):
                await other.infer(x, "none")

    calls = {
        "infer": lambda x: client.infer(x, "none"),
        "submit": lambda x: client.submit(x, "none").result(),
        "map": lambda x: list(client.map([x], "none")),
        "asyncio": lambda x: asyncio.run(ask(x)),
    }
    x = np.zeros(4)
    kept = weakref.ref(x)
    gc.disable()
    try:
        with contextlib.suppress(BadInput):
            calls[how](x)
        del x
        wait_until(lambda: kept() is None, 5)
    finally:
        gc.enable()
