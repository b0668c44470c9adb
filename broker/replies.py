"""Answers ended requests: one message for all that a client had in a batch."""

import logging
from collections import defaultdict
from typing import Any

import msgspec

from farm import errors, wire
from farm.broker.port import Port
from farm.broker.stats import Stats
from farm.broker.work import Request
from farm.spec import ModelInfo

log = logging.getLogger("farm.broker")
_encoder = msgspec.msgpack.Encoder()


# A client as the scheduler knows it: the port that it came in by, and its identity there.
Client = tuple[Port, bytes]


class Framed(msgspec.Struct):
    """A worker's result whose large tensors are frames."""

    result: Any
    frames: list[Any]


def encode(message: Any) -> bytes:
    return wire.MAGIC + _encoder.encode(message)


def window(info: ModelInfo) -> tuple[int, int]:
    """The requests and bytes that a model's clients may pipeline between them."""
    return info.max_queue // 2, info.max_queue_bytes // 2


def refuse(client: Client, request_id: int, model: str, error: errors.FarmError, stats: Stats, at_door: bool) -> None:
    port, identity = client
    if not isinstance(error, errors.Resend):
        stats.models[model].failures[errors.to_wire(error)[0]] += 1
        level = logging.WARNING if isinstance(error, errors.WorkerLost) else logging.INFO
        log.log(level, "%s: %s: %s", model, type(error).__name__, error, extra={"request_id": request_id})
    port.send(identity, encode((wire.FAILED, request_id, errors.to_wire(error, with_traceback=port.local), at_door)))


def answer(ended: list[Request], load: tuple[int, int], stats: Stats, now: float, with_frames: bool) -> None:
    """`load` is the outstanding requests, and the clients that have any.

    `with_frames` says that some result may be `Framed`.
    """
    groups: defaultdict[tuple[Client, int], list[Request]] = defaultdict(list)
    for request in ended:
        if request.error is None:
            groups[request.client, id(request.stages)].append(request)
        else:
            refuse(request.client, request.id, request.route.model.name, request.error, stats, at_door=False)
    for ((port, identity), _), requests in groups.items():
        first = requests[0]
        frames = _lift_frames(requests) if with_frames or len(first.results) > 1 else ()
        replies = [(request.id, request.queued, request.results) for request in requests]
        port.send(identity, encode((wire.DONE, load + window(first.route.model), first.stages, replies)), frames)
        model = stats.models[first.route.model.name]
        model.queued += [reply[1] for reply in replies]
        model.groups.append((len(replies), *first.stages[:3], now - first.arrived - first.queued))
        if log.isEnabledFor(logging.DEBUG):
            for request in requests:
                log.debug(
                    "%s: answered by %s", first.route.model.name, first.stages[4], extra={"request_id": request.id}
                )


def _lift_frames(requests: list[Request]) -> list[Any]:
    frames = []
    for request in requests:
        for index, result in enumerate(request.results):
            if type(result) is Framed:
                request.results[index] = result.result
                frames += result.frames
    return frames
