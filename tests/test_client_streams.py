"""One client's backlog for a model holds up neither its other models nor its more urgent requests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from puppet import HOLD, Puppet, is_right, outstanding, row
from support import wait_until

from farm import AsyncFarmClient, DeadlineExceeded, FarmClient, Unavailable, WorkerLost
from farm.client.window import REQUESTS


@pytest.fixture
def puppet(tmp_path):
    return Puppet(tmp_path)


@pytest.mark.parametrize("max_queue", [4, 65536])
def test_submit_passes_a_backlog_for_another_model(serve, puppet, max_queue):
    client = serve(
        models={"slow": {"path": puppet.path, "max_queue": max_queue}, "idle": {"path": puppet.path}}
    ).client()
    backlog = [client.submit(row(1, HOLD), "slow") for _ in range(REQUESTS)]
    assert all(is_right(client.submit(row(tag), "idle"), row(tag)) for tag in range(2, 20))
    assert not any(pending.done() for pending in backlog)
    puppet.release(1)
    assert all(is_right(pending, row(1, HOLD)) for pending in backlog)


def test_an_urgent_coroutine_passes_its_clients_backlog(serve, puppet):
    farm = serve(puppet.path)
    watcher = farm.client()
    puppet.hold(watcher, 1)

    async def main():
        async with AsyncFarmClient(farm.address) as client:
            backlog = asyncio.gather(*(client.infer(row(2)) for _ in range(3 * REQUESTS)))
            await asyncio.to_thread(wait_until, lambda: outstanding(watcher) == REQUESTS + 1)
            urgent = asyncio.create_task(client.infer(row(3), priority=9))
            await asyncio.to_thread(wait_until, lambda: outstanding(watcher) == REQUESTS + 2)
            puppet.release(1)
            await backlog
            return await urgent

    assert asyncio.run(main()).tolist() == [[6, 0]]


def test_a_client_learns_of_a_queue_that_a_reload_has_lengthened(serve, puppet, tmp_path):
    config = tmp_path / "farm.toml"
    config.write_text(f'[models.m]\npath = "{puppet.path}"\nmax_queue = 4\n')
    farm = serve(config=config)
    client = farm.client()
    client.infer(row(1))
    config.write_text(config.read_text().replace("= 4", "= 400"))
    farm.reload()
    client.infer(row(1))
    sent = [client.submit(row(2, HOLD)) for _ in range(50)]
    wait_until(lambda: outstanding(client) == 50)
    puppet.release(2)
    assert all(is_right(pending, row(2, HOLD)) for pending in sent)


@pytest.mark.parametrize(
    ("max_queue", "priorities", "most"), [(8, [0, 1] * 100, 5), (64, sorted([*range(10)] * 40), 58)]
)
def test_backlogs_at_several_priorities_leave_room_for_an_urgent_request(serve, puppet, max_queue, priorities, most):
    client = serve(puppet.path, max_queue=max_queue).client()
    puppet.hold(client, 1)
    backlog = [client.submit(row(2), priority=priority) for priority in priorities]
    wait_until(lambda: outstanding(client) >= max_queue // 2)
    assert outstanding(client) <= most
    puppet.release(1)
    assert all(is_right(pending, row(2)) for pending in backlog)


@pytest.mark.parametrize("priority", [0, None, True])
def test_a_stuck_line_times_out_while_another_moves(serve, puppet, priority):
    farm = serve({"stuck": puppet.path, "busy": puppet.path})

    async def main():
        async with AsyncFarmClient(farm.address, 600) as client:

            async def keep_busy():
                while True:
                    await client.infer(row(2), "busy")

            tasks = [client.submit(row(1, HOLD), "stuck", priority=priority) for _ in range(REQUESTS)]
            tasks += [asyncio.create_task(keep_busy()) for _ in range(200)]
            with pytest.raises(DeadlineExceeded, match="was not sent"):
                await client.infer(row(3), "stuck", timeout=0.5, priority=priority)
            for task in tasks:
                task.cancel()

    asyncio.run(main())
    puppet.release(1)


def test_a_drain_cut_short_loses_only_what_had_started(serve, puppet):
    farm = serve(puppet.path, retries=0, max_batch=1, drain_seconds=0.3)
    with FarmClient(farm.address) as client:
        running, _ = puppet.hold(client, 1)
        queued = [client.submit(row(tag)) for tag in range(2, 22)]
        wait_until(lambda: outstanding(client) == 21)
        (waiting,) = (model["queued_rows"] for model in client.status()["models"])
        farm.close()
        farm.start()
        assert isinstance(running.exception(), WorkerLost)
        assert waiting > 15  # the rest are with the worker
        for tag in range(22 - waiting, 22):
            assert is_right(queued[tag - 2], row(tag)) and len(puppet.runs(tag)) == 1


@pytest.mark.parametrize("ending", ["drained", "cut short"])
def test_held_back_requests_outlast_a_restart(serve, puppet, ending):
    farm = serve(puppet.path, max_queue=8, drain_seconds=60 if ending == "drained" else 0.3)
    with FarmClient(farm.address) as client, FarmClient(farm.address) as watcher, ThreadPoolExecutor(1) as pool:
        puppet.hold(client, 1)
        backlog = [client.submit(row(2)) for _ in range(20)]
        wait_until(lambda: outstanding(client) == 4)
        closing = pool.submit(farm.close)
        if ending == "drained":
            wait_until(lambda: watcher.status()["state"] == "stopping")
            puppet.release(1)
        closing.result()
        with pytest.raises(Unavailable):  # a new request's time to wait for a farm has passed
            client.infer(row(3))
        puppet.release(1)
        farm.start()
        assert all(is_right(pending, row(2)) for pending in backlog)
