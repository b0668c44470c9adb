"""Decides what runs where and when. It has no sockets and no clock: the loop reports events, with the time.

The rules:
- Every accepted request appears in `ended` exactly once, and only when no worker holds any part of it. Its reply is
  therefore also the client's leave to reuse its memory.
- A batch is what waits when a lane is free. Nothing is ever held back to fill one.
- Processes on one GPU take turns while lanes overlap, so a GPU's batches go to its busiest worker.
- A lost worker's jobs run again: first among themselves, then each alone on a worker, so that one which keeps killing
  workers takes no other with it.
"""

import itertools
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from farm import wire
from farm.broker.placement import Model, batch_limit, choose_worker, has_successor
from farm.broker.queues import Line
from farm.broker.routes import Routes
from farm.broker.shares import Shares
from farm.broker.work import Batch, Device, Job, Request, Worker
from farm.errors import Cancelled, DeadlineExceeded, FarmError, Overloaded, Resend, WorkerLost
from farm.spec import ModelInfo

_LATE_SECONDS = 0.05


class Scheduler:
    def __init__(self) -> None:
        self.ended: list[Request] = []  # for the loop to answer, and empty
        self.models: dict[str, Model] = {}
        self.workers: dict[str, Worker] = {}
        self.clients: dict[Hashable, dict[int, Request]] = {}
        self.requests = 0  # outstanding, of all models
        self._devices: dict[str, Device] = {}
        self._waiting: dict[Line, tuple[Model, int]] = {}
        self._isolating: dict[Model, None] = {}
        self._shares: dict[Model, Shares] = {}  # of those whose queue has just been full
        self._batch_ids = itertools.count()

    def serve(self, infos: Iterable[ModelInfo]) -> None:
        """Make these the current versions. Older ones finish what they have accepted."""
        current = {info.key: info for info in infos}
        for key, info in current.items():
            self.models.setdefault(key, Model(info)).info = info
        for key, model in list(self.models.items()):
            model.current = key in current
            self._close_if_abandoned(model)
        for worker in self.workers.values():
            self._offer(worker)

    def add_worker(self, name: str, device: str, lanes: int, infos: Sequence[ModelInfo]) -> None:
        shared = self._devices.setdefault(device, Device(lanes))
        shared.lanes = max(shared.lanes, lanes)
        shared.workers += 1
        models = [self.models.setdefault(info.key, Model(info, current=False)) for info in infos]
        worker = self.workers[name] = Worker(name, shared, lanes, models)
        for model in models:
            model.workers[worker] = None
        for other in self.workers.values():
            self._offer(other)

    def retire(self, name: str) -> None:
        """From now on the worker runs only what no other can."""
        self.workers[name].retiring = True
        for worker in self.workers.values():
            self._offer(worker)

    def spent(self) -> list[Worker]:
        """Retiring workers with nothing left to do."""
        return [
            worker
            for worker in self.workers.values()
            if worker.retiring and not worker.batches
            if not any(any(self._relying_on(model.info.key)) for model in worker.models if not has_successor(model))
        ]

    def lose_worker(self, name: str) -> None:
        """The worker has exited, or will be sent nothing more and holds nothing."""
        worker = self.workers.pop(name)
        worker.device.workers -= 1
        if not worker.late:
            worker.device.load -= len(worker.batches)
        self._devices = {key: device for key, device in self._devices.items() if device.workers}
        for batch in reversed(worker.batches.values()):
            for job in reversed(batch.jobs):
                self._rerun(batch.model, job, worker.condemned)
        for model in worker.models:
            del model.workers[worker]
            model.free.pop(worker, None)
            self._close_if_abandoned(model)
            if model.current and not model.workers:
                self._hand_back(request for request in self._relying_on(model.info.key) if request.movable)
        for other in self.workers.values():
            self._offer(other)

    def submit(self, model: Model, request: Request) -> None:
        """Accept a request whose ID its client has not outstanding, or raise `Overloaded` or `Resend`."""
        info = model.info
        if request.movable and self._lacks_worker(request):
            raise Resend(wire.UNSERVED)
        if model.requests >= info.max_queue or (model.bytes + request.size > info.max_queue_bytes and model.requests):
            self._make_room(model, request)
        self.requests += 1
        model.requests += 1
        model.bytes += request.size
        requests = self.clients.get(request.client)
        if requests is None:
            requests = self.clients[request.client] = {}
        requests[request.id] = request
        line = model.lines.get(request.priority) or self._open_line(model, request.priority)
        for job in request.jobs:
            line.add(job)

    def cancel(self, client: Hashable, request_id: int, expired: bool = False) -> None:
        if request := self.clients.get(client, {}).get(request_id):
            self._fail(request, _too_late(request) if expired else Cancelled())

    def drop_client(self, client: Hashable) -> None:
        for request in list(self.clients.get(client, {}).values()):
            self._fail(request, Cancelled())

    def dispatch(self, now: float) -> list[Batch]:
        batches: list[Batch] = []
        held = self._isolate(batches, now) if self._isolating else ()
        open_lines = [line for line, (model, _) in self._waiting.items() if model.free] if self._waiting else []
        while open_lines:
            line = open_lines[0] if len(open_lines) == 1 else min(open_lines, key=lambda line: line.used)
            model, priority = self._waiting[line]
            head, waiting = line.peek()
            worker = choose_worker(model, held, 0 < head.request.route.limit <= waiting)
            if worker is not None:
                jobs = line.take(head, batch_limit(model, worker, head, waiting))
                if len(open_lines) > 1:
                    self._rebase(open_lines, worker, line.used)
                line.used = 1 / (1 + 3 * priority)
                if not line.turns:
                    self._close_line(model, priority)
                self._start(batches, worker, model, jobs, now)
            else:
                open_lines.remove(line)
            open_lines = list(filter(self._waiting.__contains__, open_lines))
        return batches

    def finish(
        self,
        name: str,
        batch_id: int,
        results: Sequence[Any],
        errors: Mapping[int, FarmError],
        stages: tuple[Any, ...],
        now: float,
    ) -> None:
        """A worker has answered a batch. `stages` starts with its seconds of copy in, compute and copy out."""
        worker = self.workers[name]
        batch = worker.batches.pop(batch_id)
        worker.device.load += len(worker.batches) if worker.late else -1
        worker.progress_at, worker.late, worker.isolating = now, False, False
        self._offer(worker)
        model = batch.model
        model.batch_seconds += (now - batch.sent_at - model.batch_seconds) / 4
        model.row_seconds += (sum(stages[:3]) / batch.rows - model.row_seconds) / 4
        for index, job in enumerate(batch.jobs):
            request = job.request
            request.running -= 1
            if request.error is not None or (errors and index in errors):
                self._fail(request, request.error or errors[index])
                continue
            request.results[job.index] = results[index]
            request.stages = stages if request.stages is None else _add_stages(request.stages, stages)
            request.unfinished -= 1
            if not request.unfinished:
                self._end(model, request)

    def expire(self, now: float) -> None:
        self._shares = {model: shares for model, shares in self._shares.items() if now < shares.stale_at}
        for request in [r for requests in self.clients.values() for r in requests.values() if r.deadline <= now]:
            self._fail(request, _too_late(request))

    def lacks_worker(self, key: str, lineup: Routes) -> bool:
        """Whether the model has none, or a model that it calls."""
        if key in lineup.callees and any(not self.models[k].workers for k in lineup.callees[key] & self.models.keys()):
            return True
        return not self.models[key].workers

    def drain(self) -> None:
        """The other farms may be draining too, so from now on only a client's `recall` moves a request."""
        for requests in self.clients.values():
            for request in requests.values():
                request.movable = False

    def give_up(self) -> None:
        """A drain is out of time. What has not run goes back, so that even with no retries it may run elsewhere."""
        for request in [r for requests in self.clients.values() for r in requests.values() if r.queued < 0]:
            self._fail(request, Resend(wire.UNSERVED))

    def stranded(self) -> set[Hashable]:
        """The clients that wait for a model which has no worker."""
        if all(model.workers or not model.requests for model in self.models.values()):
            return set()
        return {client for client, requests in self.clients.items() if any(map(self._lacks_worker, requests.values()))}

    def recall(self, client: Hashable, models: Container[str]) -> None:
        """The client has another farm to try for its requests to these models."""
        requests = self.clients.get(client, {}).values()
        self._hand_back(request for request in requests if request.route.model.name in models)

    def check_workers(self, now: float) -> list[Worker]:
        """Work around workers that are late. Returns those that have just passed their hang limit."""
        hung = []
        for worker in self.workers.values():
            if batches := worker.batches.values():
                usual = max(batch.model.batch_seconds for batch in batches)
                if not worker.late and now - worker.progress_at > max(_LATE_SECONDS, 4 * usual):
                    worker.late = True
                    worker.device.load -= len(batches)
                    self._offer(worker)
                limit = max(batch.model.info.hang_seconds for batch in batches)
                if not worker.condemned and now - max(worker.progress_at, next(iter(batches)).sent_at) > limit:
                    worker.condemned = True
                    self._offer(worker)
                    hung.append(worker)
        return hung

    def _relying_on(self, key: str) -> Iterator[Request]:
        """A version's own requests, and those of Python models that may yet call it."""
        for requests in self.clients.values():
            for request in requests.values():
                route = request.route
                if route.key == key or (route.model.backend == "python" and key in route.lineup.keys):
                    yield request

    def _make_room(self, model: Model, request: Request) -> None:
        """Hand back requests of callers who hold more of the queue. Their clients send them again, as newcomers."""
        info, shares = model.info, self._shares.get(model)
        if shares is None or request.arrived >= shares.stale_at:
            outstanding = (other for requests in self.clients.values() for other in requests.values())
            shares = self._shares[model] = Shares(info, outstanding, request.arrived)
        while model.requests >= info.max_queue or model.bytes + request.size > info.max_queue_bytes:
            if (displaced := shares.displaced_by(request)) is None:
                raise Overloaded(
                    f"model {info.name!r} has {model.requests:,} requests of {model.bytes >> 20:,} MB outstanding, and "
                    f"its limits are {info.max_queue:,} and {info.max_queue_bytes >> 20:,} MB. Back off and try again"
                )
            self._fail(displaced, Resend("displaced"))
        shares.add(request)

    def _start(self, batches: list[Batch], worker: Worker, model: Model, jobs: list[Job], now: float) -> None:
        live, rows = [], 0
        for job in jobs:
            request = job.request
            if request.deadline <= now:
                self._fail(request, _too_late(request))
                continue
            request.running += 1
            if request.queued < 0:
                request.queued = now - request.arrived
            live.append(job)
            rows += job.rows
        if live:
            batch = Batch(next(self._batch_ids), worker, model, live, rows, now)
            if not worker.batches:
                worker.progress_at = now
            worker.batches[batch.id] = batch
            worker.device.load += not worker.late
            batches.append(batch)
        self._offer(worker)

    def _isolate(self, batches: list[Batch], now: float) -> set[Worker]:
        """Give suspects an idle worker each. Returns the workers that must run dry for those still waiting."""
        held: set[Worker] = set()
        for model in list(self._isolating):
            while model.suspects:
                if model.suspects[0].request.error is not None:
                    model.suspects.popleft()
                    continue
                able = [w for w in model.workers if w not in held and not (w.isolating or w.late or w.condemned)]
                worker = min(able, key=lambda worker: len(worker.batches), default=None)
                if worker is None:
                    break
                if worker.batches:
                    held.add(worker)
                    break
                self._start(batches, worker, model, [model.suspects.popleft()], now)
                worker.isolating = bool(worker.batches)
                self._offer(worker)
            else:
                del self._isolating[model]
        return held

    def _rerun(self, model: Model, job: Job, hung: bool) -> None:
        request, retries = job.request, model.info.retries
        request.running -= 1
        job.losses += 1
        if request.error is not None or job.losses > retries:
            fate = f"hung for {model.info.hang_seconds:g} s (the model's hang_seconds)" if hung else "died"
            cause = "it is the likely cause" if retries else "the model has retries = 0"
            times = f"each of the {job.losses} workers that ran it" if retries else "the worker that ran it"
            self._fail(request, request.error or WorkerLost(f"request {request.id}: {times} {fate}; {cause}"))
        elif hung or job.losses > 1 or job.losses == retries:
            model.suspects.append(job)
            self._isolating[model] = None
        else:
            job.group = ("rerun", job.group)
            (model.lines.get(request.priority) or self._open_line(model, request.priority)).add(job, first=True)

    def _fail(self, request: Request, error: FarmError) -> None:
        if not request.jobs:
            return  # it has ended
        model = self.models[request.route.key]
        if request.error is None:
            request.error = error
            if line := model.lines.get(request.priority):
                for job in request.jobs:
                    line.discard(job)
                if not line.turns:
                    self._close_line(model, request.priority)
        if not request.running:
            self._end(model, request)

    def _end(self, model: Model, request: Request) -> None:
        request.jobs = []
        self.requests -= 1
        model.requests -= 1
        model.bytes -= request.size
        requests = self.clients[request.client]
        del requests[request.id]
        if not requests:
            del self.clients[request.client]
            if self._shares and not self.clients:
                self._shares.clear()  # they refer to results, and an idle loop does not call `expire`
        self.ended.append(request)

    def _offer(self, worker: Worker) -> None:
        """Bring the worker's place among its models' free workers up to date."""
        free = len(worker.batches) < worker.lanes + worker.device.ahead and not (worker.isolating or worker.condemned)
        free = free and not (worker.late and worker.device.workers > 1)
        for model in worker.models:
            model.free.pop(worker, None)
            if free and not (worker.retiring and has_successor(model)):
                model.free[worker] = None

    def _open_line(self, model: Model, priority: int) -> Line:
        line = model.lines[priority] = Line(1 / (2 + 6 * priority))
        self._waiting[line] = model, priority
        return line

    def _rebase(self, lines: list[Line], worker: Worker, used: float) -> None:
        """Move up the lines that wanted this worker too. No other's place changes, however busy its neighbours are."""
        for line in lines:
            if worker in self._waiting[line][0].free:
                line.used -= used

    def _close_line(self, model: Model, priority: int) -> None:
        del self._waiting[model.lines.pop(priority)]

    def _lacks_worker(self, request: Request) -> bool:
        return self.lacks_worker(request.route.key, request.route.lineup)

    def _hand_back(self, requests: Iterable[Request]) -> None:
        """Not those that have run: one that kills workers would go round the farms without using up its retries."""
        for request in list(requests):
            if request.queued < 0 and self._lacks_worker(request):
                self._fail(request, Resend(wire.UNSERVED))

    def _close_if_abandoned(self, model: Model) -> None:
        """An old version that has lost its workers gets no new ones: requests that rely on it start over."""
        if not model.current and not model.workers:
            key = model.info.key
            for request in list(self._relying_on(key)):
                if request.queued < 0 or request.route.model.retries:
                    self._fail(request, Resend("replaced"))
                elif request.route.key == key:
                    self._fail(request, WorkerLost("its model was replaced midway"))
            self._isolating.pop(model, None)
            del self.models[key]


def _add_stages(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*(a + b for a, b in zip(first[:3], second)), max(first[3], second[3]), *second[4:])


def _too_late(request: Request) -> FarmError:
    return DeadlineExceeded(f"no answer to request {request.id} within {request.deadline - request.arrived:.3g} s")
