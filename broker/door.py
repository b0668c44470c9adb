"""Reads what clients send. Nothing that passes here can trip a worker."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from farm import tensors, wire
from farm.broker.routes import Route
from farm.broker.segments import Owner
from farm.broker.work import Job, Request
from farm.errors import BadInput, Resend

_Index = Annotated[int, Meta(ge=0)]
_Reference = tuple[_Index, _Index]  # segment, offset


class Entry(Struct, array_like=True, gc=False):
    """One request."""

    id: _Index
    form: Annotated[bytes, Meta(max_length=wire.MAX_FORM_BYTES)]
    data: list[bytes | _Reference | None]
    timeout: Annotated[float, Meta(ge=-1e9, le=1e9)]
    out: tuple[_Index, _Index, _Index] | None = None  # segment, offset, size
    priority: Annotated[int, Meta(ge=0, le=wire.MAX_PRIORITY)] = 0
    caller: Annotated[str, Meta(max_length=wire.MAX_CALLER_CHARS)] = ""
    resent: bool = False
    movable: bool = False  # the client has another farm to try


class Infer(Struct, array_like=True, tag=wire.INFER):
    entries: list[Entry]


class Hello(Struct, array_like=True, tag=wire.HELLO):
    recall: frozenset[str] = frozenset()  # models that the client has another farm for


class Cancel(Struct, array_like=True, tag=wire.CANCEL):
    id: _Index
    expired: bool = False  # the client's clock ran out just before ours


class Status(Struct, array_like=True, tag=wire.STATUS):
    id: _Index


Message = Infer | Hello | Cancel | Status
_decoder = msgspec.msgpack.Decoder(Message)


def decode(header: memoryview) -> Message:
    try:
        return _decoder.decode(wire.body(header))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"malformed message: {error}") from None


def take_frames(entry: Entry, frames: Iterator[Any]) -> list[Any]:
    """The entry's own frames. Taken before anything can refuse it, so that the next entry gets the right ones."""
    return [next(frames, None) for datum in entry.data if datum is None]


def admit(entry: Entry, frames: list[Any], route: Route, client: Any, owner: Owner | None, now: float) -> Request:
    """The request and its jobs, once the data is what the form says."""
    data, size, deadline = entry.data, route.size, now + entry.timeout
    if [len(datum) if type(datum) is bytes else None for datum in data] != route.sizes:
        size = _check_data(data, frames, route, owner)
    if entry.out is not None:
        _check_reference("the output", owner, *entry.out)
    for index, dtype in route.doubtful:
        if type(data[index]) is bytes:  # larger tensors are left to the worker, which checks them before they run
            tensor = route.inputs[index]
            tensors.cast(tensors.from_buffer(data[index], tensor.dtype, tensor.shape), tensor.dtype, dtype, tensor.name)
    caller = (client, entry.caller) if entry.caller else client
    count, number = len(route.parts), owner.number if owner else 0
    jobs: list[Job] = []
    request = Request(client, entry.id, route, caller, entry.priority, size, now, deadline, jobs, [None] * count, count)
    request.movable = entry.movable
    if count == 1:
        item = (route.parts[0][2], data, number, entry.out, deadline)
        jobs.append(Job(request, 0, route.rows, item, frames, route.group))
    else:
        for index, (layout, rows, part, part_frames, out) in enumerate(_split(entry, frames, route)):
            jobs.append(Job(request, index, rows, (layout, part, number, out, deadline), part_frames, route.group))
    return request


def _check_data(data: list[Any], frames: list[Any], route: Route, owner: Owner | None) -> int:
    if len(data) != len(route.sizes):
        raise BadInput(f"the form describes {len(route.sizes)} tensors, but data came for {len(data)}")
    total, unread = 0, iter(frames)
    for tensor, size, datum in zip(route.inputs, route.sizes, data):
        if type(datum) is tuple:
            _check_reference(tensor.name, owner, datum[0], datum[1], size)
            total += size
            continue
        if datum is None and (datum := next(unread, None)) is None:
            raise BadInput(f"{tensor.name}: its frame is missing")
        if size not in (-1, len(datum)):
            raise BadInput(f"{tensor.name}: {tensor.dtype}{list(tensor.shape)} is {size:,} bytes; got {len(datum):,}")
        total += len(datum)
    if total > wire.MAX_REQUEST_BYTES:
        raise BadInput(f"got {total:,} bytes; a request may hold {wire.MAX_REQUEST_BYTES:,}")
    return total


def _check_reference(name: str, owner: Owner | None, segment: int, offset: int, size: int) -> None:
    if owner is None or (length := owner.size_of(segment)) is None:
        if owner is not None and owner.turned_away:
            raise Resend(f"{wire.NOT_HELD}{segment}")
        raise BadInput(f"{name}: refers to shared-memory segment {segment}, which this client has not shared")
    if size < 0 or offset + size > length or offset % 16:
        raise BadInput(f"{name}: {size:,} bytes at offset {offset:,} are not an aligned range of segment {segment}")


def _split(entry: Entry, frames: list[Any], route: Route) -> Iterator[tuple[bytes, int, list[Any], list[Any], Any]]:
    """Each part's layout, row count, data, frames and room for output. Large tensors are sliced, not copied."""
    unread = iter(frames)
    sources: list[Any] = []
    for tensor, datum in zip(route.inputs, entry.data):
        source = memoryview(next(unread)) if datum is None else datum
        text = tensor.dtype in tensors.TEXT
        sources.append(tensors.from_buffer(source, tensor.dtype, tensor.shape) if text else source)
    for start, stop, layout in route.parts:
        data: list[Any] = []
        part_frames = []
        for source, size in zip(sources, route.sizes):
            row = size // route.rows
            if size < 0:
                data.append(tensors.to_bytes(source[start:stop]))
            elif type(source) is tuple:
                data.append((source[0], source[1] + start * row))
            elif type(source) is bytes:
                data.append(source[start * row : stop * row])
            else:
                data.append(None)
                part_frames.append(source[start * row : stop * row])
        out = None
        if entry.out is not None:
            segment, offset, room = entry.out
            first, end = (room * edge // route.rows // 16 * 16 for edge in (start, stop))
            out = (segment, offset + first, end - first)
        yield layout, stop - start, data, part_frames, out
