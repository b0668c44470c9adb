"""Workers, brokers and whole farms that die, hang or pause under requests."""

import os
import signal
import time

import numpy as np
import pytest
from puppet import CRASH, EXHAUST, HOLD, NAP, RAISE, Puppet, is_right, outstanding, row
from support import DOUBLE, alive, wait_until, worker_pids

from farm import BadInput, DeadlineExceeded, FarmClient, ModelError, Unavailable, WorkerLost


@pytest.fixture
def puppet(tmp_path):
    return Puppet(tmp_path)


def queue_together(client, puppet, rows, tag=1000):
    """Submit the rows while the only worker is held, so that they form one batch."""
    puppet.hold(client, tag)
    sent = [client.submit(x) for x in rows]
    wait_until(lambda: outstanding(client) == 1 + len(rows))
    puppet.release(tag)
    return sent


def test_a_lone_worker_is_replaced_and_readiness_follows_it(serve, python_file, puppet, tmp_path):
    gated = python_file("""
        import os, time
        from puppet import model
        while os.path.exists("closed"):
            time.sleep(0.01)
    """)
    client = serve(gated).client()
    pending, worker = puppet.hold(client, 1)
    (tmp_path / "closed").touch()
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not client.status()["ready"])
    wait_until(lambda: "its model has no worker" in str(client.submit(row(2), timeout=0.5).exception()))
    (tmp_path / "closed").unlink()
    assert puppet.holder(1, run=1) != worker
    puppet.release(1)
    assert is_right(pending, row(1, HOLD))
    assert client.status()["ready"] and client.status()["restarts"] == 1


def test_killing_workers_under_load_loses_nothing(serve, onnx_file, device):
    client = serve(onnx_file(DOUBLE), gpus=device, procs=2).client(timeout=120)
    victims = worker_pids(client)
    inputs = [np.full((1 + index % 3, 4), index, np.float32) for index in range(3000)]
    for index, (x, y) in enumerate(zip(inputs, client.map(inputs), strict=True)):
        assert np.array_equal(y, 2 * x)
        if index in (500, 1500):
            os.kill(victims.pop(), signal.SIGKILL)
    wait_until(lambda: client.status()["restarts"] == 2 and len(worker_pids(client)) == 2, 120)


@pytest.mark.parametrize("action", [CRASH, EXHAUST])
def test_a_request_that_keeps_killing_workers_fails_alone(serve, puppet, action):
    client = serve(puppet.path, retries=2).client()
    rows = [row(tag, action if tag == 3 else 0) for tag in range(8)]
    sent = queue_together(client, puppet, rows)
    with pytest.raises(WorkerLost, match="3 workers"):
        sent[3].result()
    assert all(is_right(sent[tag], rows[tag]) for tag in range(8) if tag != 3)
    assert puppet.batches()[1][1] == list(range(8))
    assert len(set(puppet.runs(3))) == len(puppet.runs(3)) == 3


def test_one_bad_request_in_a_batch_fails_alone(serve, puppet):
    client = serve(puppet.path, inputs={"x": {"dtype": "int64", "shape": [-1, 2]}}).client()
    rows = [row(tag, RAISE if tag == 5 else 0) for tag in range(8)]
    misshapen = client.submit(row(99, width=3))
    sent = queue_together(client, puppet, rows)
    assert isinstance(misshapen.exception(), BadInput) and not puppet.runs(99)
    with pytest.raises(ModelError, match="row 5 is unlucky"):
        sent[5].result()
    assert all(is_right(sent[tag], rows[tag]) for tag in range(8) if tag != 5)
    assert puppet.batches()[1][1] == list(range(8)) and client.status()["restarts"] == 0


def test_a_model_without_retries_runs_nothing_twice(serve, puppet):
    client = serve(puppet.path, retries=0).client()
    for tag in (1, 2):
        pending, worker = puppet.hold(client, tag)
        os.kill(worker if tag == 1 else client.status()["broker_pid"], signal.SIGKILL)
        with pytest.raises(WorkerLost, match="retries = 0"):
            pending.result()
    assert is_right(client.submit(row(3)), row(3))
    assert [tags for _, tags in puppet.batches()] == [[1], [2], [3]]


def test_the_hang_limit_is_each_models_own(serve, puppet, tmp_path):
    (tmp_path / "farm.toml").write_text(
        f'[models.slow]\npath = "{puppet.path}"\n'
        f'[models.strict]\npath = "{puppet.path}"\nhang_seconds = 0.3\nretries = 1'
    )
    client = serve(config="farm.toml").client()
    slow, slow_worker = puppet.hold(client, 1, model="slow")
    hung, hung_worker = puppet.hold(client, 2, model="strict")
    with pytest.raises(WorkerLost, match="hung for 0.3 s"):
        hung.result()
    puppet.release(1)
    assert is_right(slow, row(1, HOLD)) and puppet.runs(1) == [slow_worker] and not alive(hung_worker)


def test_a_paused_worker_delays_only_what_it_holds_and_a_new_one_shares_the_backlog(serve, puppet):
    farm = serve(puppet.path, procs=3, max_batch=4)
    client = farm.client()
    delayed, paused = puppet.hold(client, 1000)
    os.kill(paused, signal.SIGSTOP)
    rows = np.concatenate([row(tag, NAP) for tag in range(90)])
    assert np.array_equal(client.infer(rows), 2 * rows), "23 parts of uneven speed come back in order"
    assert len({pid for pid, _ in puppet.batches()}) == 3
    busy = [puppet.hold(client, tag)[1] for tag in (1001, 1002)]
    backlog = [client.submit(row(tag)) for tag in range(100, 120)]
    farm.scale(4)
    assert all(is_right(pending, row(tag)) for tag, pending in enumerate(backlog, 100))
    assert puppet.holder(100) not in (paused, *busy) and not delayed.done()
    os.kill(paused, signal.SIGCONT)
    for tag in (1000, 1001, 1002):
        puppet.release(tag)
    assert is_right(delayed, row(1000, HOLD))


def test_a_late_worker_cannot_touch_a_newer_call(serve, puppet):
    client, wide = serve(puppet.path, procs=2).client(), 20_000
    assert is_right(client.submit(row(1, width=wide)), row(1, width=wide))  # from now on, outputs use shared memory
    late = client.submit(row(2, HOLD, wide), timeout=1.5)
    paused = puppet.holder(2)
    os.kill(paused, signal.SIGSTOP)
    assert isinstance(late.exception(), DeadlineExceeded)
    lent = [client.empty((1, wide), "int64") for _ in range(8)]  # these would take any slot freed too early
    for tag, x in enumerate(lent, 10):
        x[:] = row(tag, width=wide)
        assert is_right(client.submit(x), x)
    puppet.release(2)
    os.kill(paused, signal.SIGCONT)
    wait_until(lambda: not outstanding(client))
    for tag, x in enumerate(lent, 10):
        assert np.array_equal(x, row(tag, width=wide)) and is_right(client.submit(x), x)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stuck"])
def test_requests_outlive_the_broker(serve, puppet, fate):
    client = serve(puppet.path, max_queue=8).client(timeout=120)
    held, worker = puppet.hold(client, 1000)
    rows = [row(tag, width=20_000 if tag % 2 else 2) for tag in range(20)]  # most of them wait in the client
    sent = [client.submit(x) for x in rows]
    time.sleep(1.1)  # longer than a new call waits for a farm to appear
    os.kill(client.status()["broker_pid"], fate)
    wait_until(lambda: not alive(worker))
    puppet.release(1000)
    assert is_right(held, row(1000, HOLD)) and all(map(is_right, sent, rows))


def test_one_client_carries_on_when_the_farm_is_killed_and_restarted(up, puppet, address):
    farm = up(puppet.path).ready()
    with FarmClient() as client:
        patient, _ = puppet.hold(client, 1, timeout=120)
        hasty = client.submit(row(2), timeout=1)
        farm.kill()
        assert isinstance(hasty.exception(), Unavailable | DeadlineExceeded)
        with pytest.raises(Unavailable, match=address):
            client.infer(row(3))
        puppet.release(1)
        up(puppet.path)
        assert is_right(patient, row(1, HOLD)) and is_right(client.submit(row(4)), row(4))
        assert not puppet.runs(2) and not puppet.runs(3)


def test_a_backlog_without_a_worker_outlives_a_restart(serve, python_file, tmp_path):
    model = python_file("import os\nassert not os.path.exists('broken')\ndef model(x): return x")
    farm = serve(model, max_queue=8, drain_seconds=2)
    with FarmClient(farm.address) as client:
        (tmp_path / "broken").touch()
        os.kill(*worker_pids(client), signal.SIGKILL)
        wait_until(lambda: not client.status()["ready"])
        sent = [client.submit(tag) for tag in range(20)]
        wait_until(lambda: outstanding(client) == 4)
        farm.close()
        (tmp_path / "broken").unlink()
        farm.start()
        assert [pending.result() for pending in sent] == list(range(20))


def test_a_worker_that_cannot_come_back_is_retried_ever_more_slowly(serve, python_file, tmp_path):
    model = python_file("""
        import os, time
        if os.path.exists("broken"):
            print(time.monotonic(), file=open("broken", "a"), flush=True)
            os._exit(3)
        def model(x):
            return x
    """)
    client, broken = serve(model).client(), tmp_path / "broken"
    broken.touch()
    os.kill(*worker_pids(client), signal.SIGKILL)
    wait_until(lambda: len(broken.read_text().split()) >= 5)
    assert (np.diff(np.loadtxt(broken)[:5]) >= [0.05, 0.1, 0.2, 0.4]).all()
    broken.unlink()
    assert client.infer(7) == 7
