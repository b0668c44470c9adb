import concurrent.futures
import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from puppet import Puppet, is_right, row
from support import wait_until

from farm import DeadlineExceeded
from farm.client.window import REQUESTS


def test_a_future_that_is_polled_without_waiting_still_ends(serve, tmp_path):
    puppet = Puppet(tmp_path)
    pending, _ = puppet.hold(serve(puppet.path).client(), 1)
    for attempt in range(20_000):
        with contextlib.suppress(concurrent.futures.TimeoutError):
            assert pending.exception(0) is None
            return
        if attempt == 50:
            puppet.release(1)
        time.sleep(0.001)
    raise AssertionError("it never ended")


def test_a_callback_that_exits_strands_no_other_future(serve, tmp_path):
    puppet = Puppet(tmp_path)
    client = serve(puppet.path).client()
    first, _ = puppet.hold(client, 1)
    first.add_done_callback(lambda _: sys.exit())
    puppet.release(1)
    wait_until(first.done)
    second = client.submit(row(2))
    wait_until(second.done)
    assert is_right(second, row(2))


def test_a_burst_that_its_caller_walks_away_from_is_still_sent_and_answered(serve, tmp_path):
    client = serve(Puppet(tmp_path).path).client()
    assert is_right(client.submit(row(0)), row(0))  # from here on the caller drives
    burst = [client.submit(row(tag)) for tag in range(500)]
    wait_until(lambda: all(pending.done() for pending in burst))
    again = [client.submit(row(tag)) for tag in range(500)]
    assert not concurrent.futures.wait(again, 30).not_done
    assert all(is_right(pending, row(tag % 500)) for tag, pending in enumerate(burst + again))


def test_a_future_has_all_that_the_standard_one_sets_up(serve):
    pending = serve().client().submit(np.zeros((8, 8)))
    assert set(vars(concurrent.futures.Future())) <= set(dir(pending))
    assert pending.result().shape == (10,) and "finished returned ndarray" in repr(pending)


def test_a_backlog_takes_fresh_memory_in_steps_up_to_the_full_window(serve, python_file):
    source = "import os, time\ndef model(x):\n    while not os.path.exists('go'): time.sleep(0.01)\n    return x[0]"
    client = serve(python_file(source)).client()
    begin, pendings, taken_at = time.monotonic(), [], []
    for tag in range(256):  # none is answered, so only a wider window lets it go on
        pendings.append(client.submit(np.full(1 << 20, tag, np.uint8)))
        taken_at.append(time.monotonic() - begin)
    assert taken_at[-1] - taken_at[63] > 23 * 0.025
    assert not any(pending.done() for pending in pendings)
    Path("go").touch()
    assert [pending.result() for pending in pendings] == list(range(256))


@pytest.mark.parametrize("timeout", [None, 0])
def test_a_callback_that_reads_its_failure_runs_no_other_inside_itself(serve, tmp_path, timeout):
    puppet = Puppet(tmp_path)
    client, inside, depths, retries = serve(puppet.path).client(), [], [], []
    puppet.hold(client, 1)

    def retry(pending):
        inside.append(pending)
        retries.append(client.submit(row(2)))
        pending.exception(timeout)
        depths.append(len(inside))
        inside.pop()

    for pending in [client.submit(row(2), timeout=1) for _ in range(200)]:
        pending.add_done_callback(retry)
    wait_until(lambda: len(depths) == 200)
    puppet.release(1)
    assert set(depths) == {1} and all(is_right(pending, row(2)) for pending in retries)


def test_callbacks_that_wait_for_requests_of_their_own_all_finish(serve, tmp_path):
    puppet = Puppet(tmp_path)
    client, answers = serve(puppet.path).client(), []
    puppet.hold(client, 1)
    for tag in range(2, 502):
        client.submit(row(tag)).add_done_callback(lambda first: answers.append(client.infer(first.result())[0, 0]))
    puppet.release(1)
    wait_until(lambda: len(answers) == 500)
    assert sorted(answers) == list(range(8, 2008, 4))


def test_a_request_that_finds_no_room_within_its_timeout_says_so(serve, tmp_path):
    puppet = Puppet(tmp_path)
    client = serve(puppet.path).client()
    puppet.hold(client, 1)
    backlog = [client.submit(row(2)) for _ in range(REQUESTS - 1)]
    with pytest.raises(DeadlineExceeded, match="no room within 0.1 s"):
        client.submit(row(3), timeout=0.1).result()
    puppet.release(1)
    assert all(is_right(pending, row(2)) for pending in backlog) and not puppet.runs(3)


def test_a_client_made_before_gevent_patches_still_answers(serve, tmp_path):
    source = """if True:
        import sys, farm
        client = farm.FarmClient(sys.argv[1])
        import gevent.monkey
        gevent.monkey.patch_all()
        tasks = [gevent.spawn(lambda tag: client.submit([[tag, 0]]).result()[0, 0], tag) for tag in range(8)]
        print(*(task.get() for task in tasks))
    """
    command = [sys.executable, "-c", source, serve(Puppet(tmp_path).path).address]
    assert subprocess.check_output(command, text=True, timeout=60) == "0 2 4 6 8 10 12 14\n"
