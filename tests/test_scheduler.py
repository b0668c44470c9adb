"""The scheduler, driven by events and a made-up clock."""

import itertools
import random
from collections import Counter

import msgspec
import pytest

from farm.broker import door
from farm.broker.routes import Routes
from farm.broker.scheduler import Scheduler
from farm.errors import DeadlineExceeded, ModelError, Overloaded, WorkerLost
from farm.spec import ModelInfo, TensorSpec


def info(name="m", **settings):
    defaults = {"version": "1", "batching": True, "max_batch": 4, "retries": 3, "hang_seconds": 60}
    limits = {"max_queue": 100_000, "max_queue_bytes": 1 << 30}
    inputs = [TensorSpec("x", "uint8", (-1, -1))]
    return ModelInfo(
        name=name, backend="", runtime="", inputs=inputs, outputs=[], profiles=[{}], **(defaults | limits | settings)
    )


class World:
    """Plays the loop's part."""

    def __init__(self, *infos):
        self.scheduler, self.now = Scheduler(), 0.0
        self.accepted, self.ended, self.sent = [], [], Counter()
        self._numbers = itertools.count()
        self.serve(*infos)

    def serve(self, *infos):
        self.infos = {entry.name: entry for entry in infos}
        self.scheduler.serve(infos)
        self.routes = Routes(infos, "farm")

    def hire(self, *models, device=None, lanes=1):
        name = f"w{next(self._numbers)}"
        self.scheduler.add_worker(name, device or name, lanes, [self.infos[model] for model in models or self.infos])
        return name

    def submit(self, client="a", model="m", rows=1, width=1, timeout=1e6, priority=0):
        form = msgspec.msgpack.encode((model, [("x", "uint8", (rows, width))]))
        entry = door.Entry(next(self._numbers), form, [bytes(rows * width)], timeout, priority=priority)
        request = door.admit(entry, [], self.routes.known.get(form) or self.routes.add(form), client, None, self.now)
        self.scheduler.submit(self.scheduler.models[self.infos[model].key], request)
        self.accepted.append(request)
        return request

    def held(self, *workers):
        chosen = [worker for name, worker in self.scheduler.workers.items() if name in workers or not workers]
        return [batch for worker in chosen for batch in worker.batches.values()]

    def dispatch(self):
        for batch in self.scheduler.dispatch(self.now):
            assert len(batch.jobs) == 1 or not batch.model.info.batching or batch.rows <= batch.model.info.max_batch
            assert len({job.group for job in batch.jobs}) == 1
            for job in batch.jobs:
                assert job.request.error is None and job.request.deadline > self.now
                assert job.request.route.model.key == batch.model.info.key
                self.sent[job] += 1
                assert self.sent[job] <= 1 + batch.model.info.retries
        self.collect()

    def finish(self, batch, failing=()):
        results = [(job.request.id, job.index) for job in batch.jobs]
        errors = {index: ModelError() for index in failing}
        self.scheduler.finish(batch.worker.name, batch.id, results, errors, (0, 0.001, 0, batch.rows), self.now)
        self.collect()

    def collect(self):
        running = {job.request for batch in self.held() for job in batch.jobs}
        for request in self.scheduler.ended:
            assert request not in running, "its client would reuse memory that a worker still has"
            assert request.error or request.results == [(request.id, i) for i in range(len(request.results))]
        self.ended += self.scheduler.ended
        self.scheduler.ended = []

    def turn(self, *workers):
        self.dispatch()
        for batch in self.held(*workers):
            self.finish(batch)

    def check_books(self):
        scheduler = self.scheduler
        unanswered = set(self.accepted) - set(self.ended)
        assert len(self.ended) == len(set(self.ended))
        assert {request for requests in scheduler.clients.values() for request in requests.values()} == unanswered
        assert sum(model.requests for model in scheduler.models.values()) == len(unanswered)
        assert sum(model.bytes for model in scheduler.models.values()) == sum(request.size for request in unanswered)
        assert all(model.requests <= model.info.max_queue for model in scheduler.models.values())
        for worker in scheduler.workers.values():
            mates = [other for other in scheduler.workers.values() if other.device is worker.device]
            assert worker.device.load == sum(len(other.batches) for other in mates if not other.late)
            assert len(worker.batches) <= worker.lanes + worker.device.ahead


def random_event(world, rng, versions):
    scheduler, workers, held = world.scheduler, list(world.scheduler.workers), world.held()
    weights = {"submit": 30, "finish": 20, "fail": 2, "tick": 8, "cancel": 3, "drop": 1, "hire": 4, "lose": 3}
    match rng.choices([*weights, "retire", "reload"], [*weights.values(), 1, 1])[0]:
        case "submit":
            shape = {"rows": rng.choice([1, 1, 1, 3, 11]), "width": rng.choice([1, 2])}
            wishes = {"timeout": rng.choice([0, 0.1, 1e6, 1e6]), "priority": rng.choice([0, 0, 9])}
            try:
                world.submit(rng.choice("abc"), rng.choice("mn"), **shape, **wishes)
            except Overloaded:
                assert scheduler.clients
        case "finish" if held:
            world.finish(rng.choice(held))
        case "fail" if held:
            world.finish(rng.choice(held), [0])
        case "tick":
            world.now += rng.choice([0.01, 0.2, 70])
            scheduler.check_workers(world.now)
            scheduler.expire(world.now)
            for worker in scheduler.spent():
                scheduler.lose_worker(worker.name)
        case "cancel" if world.accepted:
            request = rng.choice(world.accepted[-20:])
            scheduler.cancel(request.client, request.id)
        case "drop":
            scheduler.drop_client(rng.choice("abc"))
        case "hire" if len(workers) < 5:
            world.hire(*rng.choice(["m", "n", "mn"]), device=rng.choice([None, "0", "1"]), lanes=rng.randint(1, 3))
        case "lose" if workers:
            scheduler.lose_worker(rng.choice(workers))
        case "retire" if workers:
            scheduler.retire(rng.choice(workers))
        case "reload":
            world.serve(rng.choice(versions), world.infos["n"])


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_every_accepted_request_ends_once_in_any_order_of_events(seeds):
    for seed in seeds:
        print("seed", seed)
        rng = random.Random(seed)
        versions = [info(version=version, retries=rng.choice([0, 1, 3]), max_queue=30) for version in "123"]
        world = World(versions[0], info("n", batching=False, max_queue_bytes=100))
        for _ in range(300):
            random_event(world, rng, versions)
            if rng.random() < 0.6:
                world.dispatch()
            world.collect()
            world.check_books()
        for worker in [worker for worker in world.scheduler.workers.values() if worker.condemned]:
            world.scheduler.lose_worker(worker.name)
        world.hire()
        for _ in range(300):
            world.turn()
        world.check_books()
        assert set(world.ended) == set(world.accepted) and not world.scheduler.clients


@pytest.mark.parametrize("seed", range(20))
def test_a_request_that_kills_workers_fails_alone(seed):
    rng = random.Random(seed)
    world = World(info(retries=rng.randint(1, 4)))
    lanes, workers = rng.randint(1, 3), rng.randint(1, 3)
    requests = [world.submit(rng.choice("abc"), rows=rng.choice([1, 2, 9])) for _ in range(40)]
    guilty = rng.sample(requests, 3)
    for _ in range(2000):
        if len(world.scheduler.workers) < workers:
            world.hire(device=rng.choice("01"), lanes=lanes)
        world.dispatch()
        if held := world.held():
            batch = rng.choice(held)
            if any(job.request in guilty for job in batch.jobs):
                world.scheduler.lose_worker(batch.worker.name)
            else:
                world.finish(batch)
    assert set(world.ended) == set(requests)
    assert {request: type(request.error) for request in requests if request.error} == dict.fromkeys(guilty, WorkerLost)


@pytest.mark.parametrize("batching", [True, False])
@pytest.mark.parametrize("shapes", [1, 50])
def test_one_request_is_not_stuck_behind_another_clients_thousand(batching, shapes):
    world = World(info(batching=batching))
    world.hire()
    for index in range(1000):
        world.submit("greedy", width=1 + index % shapes)
    world.turn()
    modest = world.submit("modest", width=shapes)
    world.turn(), world.turn()
    assert modest in world.ended and len(world.ended) < 20


def test_busy_clients_and_models_get_equal_shares():
    world = World(info("m"), info("n"))
    world.hire()
    for client, model, count in (("a", "m", 3000), ("b", "m", 500), ("c", "n", 1000)):
        for _ in range(count):
            world.submit(client, model)
    for _ in range(200):
        world.turn()
    assert Counter(request.client for request in world.ended) == pytest.approx({"a": 200, "b": 200, "c": 400}, abs=4)


@pytest.mark.parametrize("seed", range(20))
def test_priority_goes_first_and_starves_nobody_however_busy_other_models_are(seed):
    rng = random.Random(seed)
    world = World(info("m", max_batch=1), info("busy", max_batch=1))
    ours, theirs = world.hire("m"), world.hire("busy")
    backlog, newcomer = rng.choice([(0, 9), (9, 0)])
    for _ in range(400):
        world.submit("a", "m", priority=backlog), world.submit("a", "busy")
    for _ in range(rng.randint(100, 300)):
        world.turn(theirs)
    request = world.submit("b", "m", priority=newcomer)
    for _ in range(2 if newcomer else 30):
        world.turn(ours)
        world.turn(theirs)
    assert request in world.ended


def test_a_steady_trickle_of_urgent_requests_leaves_room_for_the_rest():
    world = World(info(max_batch=1))
    world.hire()
    patient = world.submit()
    for _ in range(40):
        world.submit("b", priority=9)
        world.turn()
    assert 0 < world.ended.index(patient) < 30


def test_queues_are_bounded_in_requests_and_bytes():
    world = World(info("few", max_queue=2), info("small", max_queue_bytes=100))
    world.submit(model="few"), world.submit(model="few"), world.submit(model="small", width=500)
    for model in ("few", "small"):
        with pytest.raises(Overloaded, match=model):
            world.submit(model=model)


def test_a_timeout_that_the_client_notices_first_still_counts_as_one():
    world = World(info())
    request = world.submit()
    world.scheduler.cancel("a", request.id, expired=True)
    assert isinstance(request.error, DeadlineExceeded)


def test_a_silent_worker_does_not_block_its_gpu_and_is_condemned_only_past_its_limit():
    world = World(info(max_batch=1, hang_seconds=10))
    world.hire(device="0"), world.hire(device="0")
    stuck, other = world.submit(), world.submit()
    world.dispatch()
    (batch,) = world.held()
    world.now = 9
    assert not world.scheduler.check_workers(world.now)
    world.turn(*set(world.scheduler.workers) - {batch.worker.name})
    assert world.ended == [other]
    world.now = 11
    assert world.scheduler.check_workers(world.now) == [batch.worker]
    world.scheduler.lose_worker(batch.worker.name)
    world.turn()
    assert world.ended == [other, stuck] and stuck.error is None
