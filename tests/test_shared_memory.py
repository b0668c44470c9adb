"""How much shared memory a client takes, and when it gives it back."""

import asyncio
import collections
import concurrent.futures
import gc
import resource

import numpy as np
import psutil
from puppet import RAISE, Puppet, is_right, row
from support import wait_until

from farm import AsyncFarmClient, FarmClient
from farm.client.arena import Arena
from farm.client.rooms import Rooms

WIDE = 20_000  # a row of this width goes through shared memory


def shared_bytes():
    return sum(entry.size for entry in psutil.Process().memory_maps() if "memfd:farm" in entry.path)


def test_shared_memory_is_reused_whatever_a_request_comes_to_and_is_given_back(serve, tmp_path, monkeypatch):
    client = serve(Puppet(tmp_path).path, max_batch=16).client()
    monkeypatch.setattr("farm.client.session.IDLE_SECONDS", 0.1)
    monkeypatch.setattr("farm.client.pump.IDLE_SECONDS", 0.1)
    gc.collect()
    before, good, bad = shared_bytes(), row(1, width=WIDE), row(2, RAISE, WIDE)
    for _ in range(200):
        sent = [client.submit(x) for x in (good, good, bad, {"unknown": good})] + [client.submit(good, timeout=0)]
        sent[0].cancel()
        concurrent.futures.wait(sent)
        assert is_right(sent[1], good)
    assert shared_bytes() - before < 16 << 20
    wait_until(lambda: shared_bytes() <= before)


def test_a_bursts_shared_memory_is_given_back_under_steady_traffic():
    arena = Arena()
    burst = [arena.allocate(40_000) for _ in range(1500)]
    steady = collections.deque(burst[::30])
    for slot in set(burst) - set(steady):
        arena.free(slot)
    for _ in range(3):
        for _ in range(200):
            steady.append(arena.allocate(40_000))
            arena.free(steady.popleft())
        arena.trim()
    assert len(set(steady)) == 50 and sum(len(slab.memory) for slab in arena.slabs.values()) < 8 << 20


def test_one_large_reply_does_not_make_every_later_request_reserve_as_much(serve, python_file):
    farm = serve(python_file("import numpy\ndef model(x): return numpy.ones(int(x), 'u1')"))

    async def main():
        async with AsyncFarmClient(farm.address) as client:
            gc.collect()
            before = shared_bytes()
            for sizes in ([20 << 20], [10] * 100, [20 << 20] * 5, [10, 20 << 20] * 3):
                replies = await asyncio.gather(*map(client.submit, sizes))
                assert [reply.sum() for reply in replies] == sizes
                assert shared_bytes() - before < 256 << 20

    asyncio.run(main())


def test_room_for_replies_follows_their_size_both_ways():
    rooms = Rooms(Arena())
    for _ in range(20):
        rooms.learn(b"form", 8 << 20)
    guess = rooms.guesses[b"form"]
    assert all(rooms.take(guess) for _ in range(20))
    for _ in range(100):
        rooms.learn(b"form", 1 << 20)
    assert rooms.guesses[b"form"].size == 1 << 20
    for _ in range(100):
        rooms.learn(b"form", 0)
    assert not rooms.guesses


def test_a_farm_that_is_short_of_descriptors_still_answers_large_requests(up, tmp_path):
    up(Puppet(tmp_path).path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))).ready()
    clients = [FarmClient() for _ in range(10)]
    for width in np.geomspace(5_000, 100_000, 16).astype(int):
        for tag, client in enumerate(clients):
            assert is_right(client.submit(x := row(tag, width=width)), x)
    assert is_right(FarmClient().submit(row(1)), row(1))
