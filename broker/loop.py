"""The broker process: moves messages between sockets and the scheduler."""

import gc
import logging
import os
import socket
import time
from typing import Any, NoReturn, cast

import msgspec
import zmq

from farm import errors, wire
from farm.broker import door, replies
from farm.broker.placement import Model
from farm.broker.port import Port
from farm.broker.replies import Client, Framed, encode
from farm.broker.routes import Route, Routes
from farm.broker.scheduler import Scheduler
from farm.broker.segments import Owner, Segments
from farm.broker.stats import Stats
from farm.channel import Channel, Message
from farm.errors import BadInput, FarmError, Resend, WorkerLost
from farm.escort import escort_of
from farm.spec import ModelInfo
from farm.spin import Spinner

log = logging.getLogger("farm.broker")
_TICK_SECONDS = 0.02
_SWEEP_SECONDS = 0.25
_MESSAGES_PER_TURN = 64


class WorkerHello(msgspec.Struct, array_like=True, tag=wire.HELLO):
    device: str
    lanes: int
    models: list[ModelInfo]


class WorkerDone(msgspec.Struct, array_like=True, tag=wire.DONE):
    batch: int
    stages: tuple[float, float, float, int]
    results: list[msgspec.Raw]  # passed on unread
    errors: dict[int, list[str]]
    frame_counts: dict[int, int]


_from_worker = msgspec.msgpack.Decoder(WorkerHello | WorkerDone)


class Broker:
    def __init__(self, supervisor: Channel, setup: Message) -> None:
        self._supervisor = supervisor
        self._ports = [Port(**port) for port in setup["ports"]]
        self._workers = wire.open_socket(zmq.ROUTER)
        self._workers.set(zmq.USE_FD, setup["workers"]["fd"])
        self._workers.bind(setup["workers"]["address"])
        lines = (socket.socket(fileno=setup[key]) for key in ("client_lines", "worker_lines"))
        self._segments = Segments(next(lines), next(lines), self._forget)
        self._scheduler = Scheduler()
        self._farm_id: str = setup["farm_id"]
        self._routes = Routes((), self._farm_id)
        self._stats = Stats()
        self._roster: Message = {"state": "loading", "note": "starting", "models": [], "workers": []}
        self._serving: dict[str, Model] = {}
        self._started = time.monotonic()
        self._tick_at = self._sweep_at = 0.0
        self._answered = 0  # in this turn of the loop
        self._settled = False  # the last tick left nothing to watch

    def run(self) -> None:
        poller = zmq.Poller()
        sources: dict[Any, Any] = {port.socket: port for port in self._ports}
        for source in (self._workers, *sources, self._segments.fileno(), self._supervisor.fileno()):
            poller.register(source, zmq.POLLIN)
        poll, watched, clock = zmq.zmq_poll, poller.sockets, time.monotonic
        spinner, escort = Spinner(is_broker=True), escort_of(os.getpid())
        self._read_supervisor()  # it may have come along with the set-up
        gc.freeze()
        gc.set_threshold(50_000)
        while self._roster["state"] != "stopping" or self._owes_replies():
            wait_ms = 0 if spinner.goes_on() else -1 if self._settled else int(_TICK_SECONDS * 1000)
            events = poll(watched, wait_ms)
            now, self._answered = clock(), 0
            for source, _ in events:
                if source is self._workers:
                    self._read_workers(now)
                elif source in sources:
                    self._read_clients(sources[source], now)
                elif source == self._segments.fileno():
                    self._segments.poll()
                else:
                    self._read_supervisor()
                self._settled = False
            if now >= self._tick_at and not self._settled:
                self._tick(now)
            elif not events:
                continue
            self._act(now, False)
            done = clock()
            self._stats.busy_seconds += done - now
            if events:
                spinner.start(done, self._scheduler.requests + self._answered <= 1)
                escort.review(done)
        for port in self._ports:  # which tells clients that what is still unanswered was never read
            port.announce(encode((wire.WELCOME, wire.STOPPED, "", 0, 0)))
        self._exit()

    def _exit(self) -> NoReturn:
        for port in self._ports:
            port.close()
        self._workers.close()
        wire.context(os.getpid()).term()  # waits until the last replies have left
        raise SystemExit(0)

    def _read_clients(self, port: Port, now: float) -> None:
        router = port.socket
        for _ in range(_MESSAGES_PER_TURN):
            client = (port, router.recv())
            header, frames = wire.receive(router)
            try:
                message = door.decode(header)
            except BadInput as error:
                log.info("refused a message: %s", error)
                port.send(client[1], encode((wire.REFUSED, error.message)))
            else:
                if type(message) is door.Infer:
                    self._admit(client, message.entries, frames, now)
                elif type(message) is door.Cancel:
                    self._scheduler.cancel(client, message.id, message.expired)
                elif type(message) is door.Status:
                    port.send(client[1], encode((wire.REPORT, message.id, self._status(now))))
                elif type(message) is door.Hello:
                    port.greet(client[1], self._welcome())
                    if message.recall:
                        self._scheduler.recall(client, message.recall)
            if not wire.readable(router):
                break

    def _admit(self, client: Client, entries: list[door.Entry], frames: wire.Frames, now: float) -> None:
        scheduler, known, unread = self._scheduler, self._routes.known, iter(frames)
        owner = self._owner(client)
        state = self._roster["state"]
        for entry in entries:
            own_frames = door.take_frames(entry, unread) if frames else []
            try:
                if state == "loading":
                    raise Resend(state)
                if (route := known.get(entry.form)) is None or route.via:
                    route = self._route(entry)
                if entry.resent and not route.model.retries:
                    raise WorkerLost("the connection broke while it may have run, and the model has retries = 0")
                if state == "stopping" and not route.via:
                    raise Resend(state)
                if entry.id in scheduler.clients.get(client, ()):
                    raise BadInput(f"request {entry.id} is outstanding already")
                request = door.admit(entry, own_frames, route, client, owner, now)
                try:
                    scheduler.submit(scheduler.models[route.key], request)
                except FarmError:
                    request.jobs = []
                    raise
            except FarmError as error:
                replies.refuse(client, entry.id, self._routes.model_of(entry.form), error, self._stats, at_door=True)

    def _route(self, entry: door.Entry) -> Route:
        """A Python model's call takes the line-up and the priority of the request that it is serving."""
        routes, worker = self._routes, self._scheduler.workers.get(self._routes.worker_of(entry.form))
        if worker and worker.batches:
            serving = next(iter(worker.batches.values())).jobs[0].request
            routes, entry.priority = serving.route.lineup, entry.priority or serving.priority
        route = routes.known.get(entry.form) or routes.add(entry.form)
        if route.key not in self._scheduler.models:
            raise WorkerLost(f"model {route.model.name!r} was replaced midway, and its old workers are gone")
        return route

    def _owner(self, client: Client) -> Owner | None:
        port, identity = client
        if not port.local:
            return None
        if identity not in self._segments.clients:
            self._segments.poll()  # its Unix socket may be waiting to be accepted
        return self._segments.clients.get(identity)

    def _read_workers(self, now: float) -> None:
        while True:
            identity = self._workers.recv()
            header, frames = wire.receive(self._workers)
            message, name = _from_worker.decode(wire.body(header)), identity.decode()
            if isinstance(message, WorkerHello):
                self._segments.poll()
                if identity in self._segments.workers:
                    self._scheduler.add_worker(name, message.device, message.lanes, message.models)
                    self._retire_workers()
                    self._supervisor.send({"joined": name})
            elif worker := self._scheduler.workers.get(name):
                self._finish(name, worker.batches[message.batch], message, frames, now)
            if not wire.readable(self._workers):
                break

    def _finish(self, name: str, batch: Any, done: WorkerDone, frames: list[zmq.Frame], now: float) -> None:
        results: list[Any] = done.results
        start = 0
        for index, count in done.frame_counts.items():
            results[index] = Framed(results[index], frames[start : start + count])
            start += count
        info = batch.model.info
        failed = dict(zip(done.errors, map(errors.from_wire, done.errors.values()))) if done.errors else {}
        self._stats.worker_seconds[name] += now - max(batch.sent_at, batch.worker.progress_at)
        self._stats.models[info.name].batch_rows.append(done.stages[3])
        self._scheduler.finish(name, batch.id, results, failed, (*done.stages, name, info.name, info.version), now)
        self._act(now, bool(frames))

    def _act(self, now: float, with_frames: bool) -> None:
        """Carry out what the scheduler has decided. Workers are fed before clients are answered."""
        scheduler = self._scheduler
        while self._segments.gone:
            owner = self._segments.gone.pop()
            assert owner.identity is not None
            if not owner.is_worker:
                scheduler.drop_client((self._ports[0], owner.identity))
            elif (name := owner.identity.decode()) in scheduler.workers:
                self._lose_worker(name)
        for port in self._ports:
            while port.gone:
                scheduler.drop_client((port, port.gone.pop()))
        for batch in scheduler.dispatch(now):
            items, frames = [], []
            for job in batch.jobs:
                items.append(job.item)
                frames += job.frames
            self._tell(batch.worker.name.encode(), (wire.RUN, batch.id, batch.model.info.name, items), frames)
        if ended := scheduler.ended:
            scheduler.ended = []
            self._answered += len(ended)
            replies.answer(ended, (scheduler.requests, len(scheduler.clients)), self._stats, now, with_frames)

    def _tell(self, worker: bytes, message: Any, frames: wire.Frames = ()) -> None:
        try:
            wire.send(self._workers, encode(message), frames, worker)
        except zmq.ZMQError:
            return  # it is dead, which its Unix socket is about to tell

    def _forget(self, worker: bytes, owner: int, segment: int) -> None:
        self._tell(worker, (wire.FORGET, owner, segment))

    def _lose_worker(self, name: str) -> None:
        self._scheduler.lose_worker(name)
        self._stats.worker_seconds.pop(name, None)

    def _tick(self, now: float) -> None:
        scheduler = self._scheduler
        self._tick_at = now + _TICK_SECONDS
        for worker in scheduler.check_workers(now):
            self._supervisor.send({"hung": worker.name})
        for worker in scheduler.spent():
            self._tell(worker.name.encode(), (wire.STOP,))
            self._lose_worker(worker.name)
        for port in self._ports:
            port.retry()
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            scheduler.expire(now)
            for port, identity in cast(set[Client], scheduler.stranded()):
                port.send(identity, self._welcome())
            self._stats.fold()
        self._settled = not self._owes_replies()

    def _owes_replies(self) -> bool:
        return bool(self._scheduler.clients) or any(port.backlogs for port in self._ports)

    def _read_supervisor(self) -> None:
        for roster in self._supervisor.drain():
            if "give_up" in roster:
                self._scheduler.give_up()
                self._act(time.monotonic(), False)
                self._exit()
            drains = roster["state"] == "stopping" != self._roster["state"]
            self._roster = roster
            infos = msgspec.convert(self._roster["models"], list[ModelInfo])
            self._scheduler.serve(infos)
            self._serving = {info.name: self._scheduler.models[info.key] for info in infos}
            if infos != list(self._routes.models.values()):
                self._routes = Routes(infos, self._farm_id)
            self._retire_workers()
            if drains:
                self._scheduler.drain()
                for port in self._ports:
                    port.announce(self._welcome())
            self._supervisor.send({"applied": self._roster["serial"]})
        if self._supervisor.closed:
            raise SystemExit(0)

    def _retire_workers(self) -> None:
        for worker in self._roster["workers"]:
            if worker["state"] == "draining" and worker["name"] in self._scheduler.workers:
                self._scheduler.retire(worker["name"])

    def _welcome(self) -> bytes:
        """The state, a note on it, and the smallest of the models' windows."""
        windows = [replies.window(model.info) for model in self._serving.values()] or [(0, 0)]
        window, window_bytes = map(min, zip(*windows))
        return encode((wire.WELCOME, self._roster["state"], self._note(), window, window_bytes))

    def _note(self) -> str:
        routes = self._routes
        unserved = [name for name, info in routes.models.items() if self._scheduler.lacks_worker(info.key, routes)]
        return wire.NO_WORKER + ", ".join(unserved) if unserved else self._roster["note"]

    def _status(self, now: float) -> dict[str, Any]:
        roster, live = self._roster, self._scheduler.workers
        workers = [
            {
                **worker,
                "state": "starting" if worker["state"] == "ready" and worker["name"] not in live else worker["state"],
                "batches": len(live[worker["name"]].batches) if worker["name"] in live else 0,
                "busy_seconds": self._stats.worker_seconds.get(worker["name"], 0.0),
            }
            for worker in roster["workers"]
        ]
        models = [
            {
                **msgspec.to_builtins(model.info),
                "ready": bool(model.workers),
                "outstanding": model.requests,
                "outstanding_bytes": model.bytes,
                "queued_rows": sum(group.rows for line in model.lines.values() for group in line.groups.values()),
            }
            for model in self._serving.values()
        ]
        return {
            **roster,
            "ready": roster["state"] == "ready" and all(model["ready"] for model in models),
            "note": self._note(),
            "uptime_seconds": now - self._started,
            "models": models,
            "workers": workers,
            "stats": self._stats.report(),
        }


def main(supervisor: Channel, setup: Message) -> None:
    broker = Broker(supervisor, setup)
    supervisor.send({"ready": {}})
    broker.run()
