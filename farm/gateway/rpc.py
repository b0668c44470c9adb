"""The Open Inference Protocol over gRPC, with Triton's additions."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NoReturn

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from farm.channel import Message
from farm.errors import BadInput, FarmError, SetupError, Unavailable
from farm.gateway import access, catalog, messages, refusals, relay
from farm.gateway.readahead import Charge, ReadAhead

_SERVICE = "inference.GRPCInferenceService"
_PROBES = ("ServerLive", "ServerReady")
_DESCRIBING = (
    *_PROBES,
    *("ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics", "RepositoryIndex"),
)
_NOT_YET_READ = 100_000  # calls that may wait for this process to pick them up; gRPC cancels them from 1,000 on

Context = Any  # grpc.aio.ServicerContext
# A request of a stream, by its id: under way, or refused.
Turn = tuple[str, tuple[relay.Inference, asyncio.Future[Any]] | Exception, Charge]


class RpcServer:
    def __init__(self, farm: relay.Relay, setup: Message) -> None:
        self._farm = farm
        self._setup = setup
        self._token: str | None = setup["token"]
        self._readers: set[asyncio.Task[None]] = set()
        self._draining = False

    async def start(self) -> None:
        # gRPC's threads inherit this. Where cores are short they then wake without preempting, and find more to do.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)
        unary: dict[str, Callable[[bytes, Context], Awaitable[bytes]]] = {"ModelInfer": self._infer}
        unary |= {method: functools.partial(self._describe, method) for method in _DESCRIBING}
        handlers = {method: grpc.unary_unary_rpc_method_handler(handler) for method, handler in unary.items()}
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        options = {
            "grpc.so_reuseport": 1,
            "grpc.max_receive_message_length": self._setup["max_bytes"],
            "grpc.server.max_pending_requests": _NOT_YET_READ,
            "grpc.server.max_pending_requests_hard_limit": _NOT_YET_READ,
            "grpc.enable_channelz": 0,
            "grpc.http2.max_ping_strikes": 0,  # or a caller's keepalive pings would end its calls to a slow model
        }
        self._server = server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(_SERVICE, handlers)], options=list(options.items())
        )
        where = self._setup["grpc"]
        try:
            if self._setup["tls"]:
                cert, key = (Path(file).read_bytes() for file in self._setup["tls"])
                server.add_secure_port(where, grpc.ssl_server_credentials([(key, cert)]))
            else:
                server.add_insecure_port(where)
        except RuntimeError as error:
            raise SetupError(f"cannot listen on {where} for --grpc: {error}") from None
        await server.start()

    async def drain(self, seconds: float) -> None:
        self._draining = True
        for reader in self._readers:  # or an idle stream would hold the farm up for all of `seconds`
            reader.cancel()
        await self._server.stop(seconds)

    def _admit(self, context: Context) -> str:
        """Check the token, and return who the caller is."""
        metadata = dict(context.invocation_metadata())
        if self._token:
            access.check_token(self._token, metadata.get("authorization", ""))
        return f"{context.peer()} {metadata.get(relay.CALLER_HEADER, '')}"

    async def _infer(self, data: bytes, context: Context) -> bytes:
        try:
            return await self._answer(data, context)
        except Exception as error:
            del data  # gRPC keeps this frame in a reference cycle
            await _abort(context, error)

    async def _answer(self, data: bytes, context: Context) -> bytes:
        caller = self._admit(context)
        if not self._farm.loaded:
            await self._farm.check_loaded()
        inference, reply = messages.read(_parse(service_pb2.ModelInferRequest, data)), service_pb2.ModelInferResponse()
        pending = self._farm.submit(inference, caller, context.time_remaining())
        messages.write(inference, relay.outputs(inference, await pending), reply)
        return reply.SerializeToString()  # type: ignore[no-any-return]

    async def _stream(self, _: object, context: Context) -> None:
        """Requests overlap, and are answered in order. One that fails leaves the stream open."""
        try:
            caller = self._admit(context)
        except FarmError as error:
            await _abort(context, error)
        turns: asyncio.Queue[Turn | None] = asyncio.Queue()
        ahead = ReadAhead()
        reader = asyncio.create_task(self._read_stream(context, caller, turns, ahead))
        self._readers.add(reader)
        reader.add_done_callback(lambda _: turns.put_nowait(None))
        try:
            while turn := await turns.get():
                reply, charge = await _stream_reply(turn), turn[2]
                del turn
                await context.write(reply)
                ahead.release(charge, len(reply))
                del reply  # or an idle stream would keep it
        finally:
            self._readers.remove(reader)
            reader.cancel()
            while not turns.empty():
                if (turn := turns.get_nowait()) and isinstance(turn[1], tuple):
                    _abandon(turn[1][1])
        if self._draining:
            await _abort(context, Unavailable("the farm is shutting down; send what is unanswered to another"))
        reader.result()

    async def _read_stream(
        self, context: Context, caller: str, turns: asyncio.Queue[Turn | None], ahead: ReadAhead
    ) -> None:
        while not self._draining and (data := await context.read()) is not grpc.aio.EOF:
            turns.put_nowait(await self._start_turn(data, caller, ahead))
            del data
            await ahead.wait_for_room()

    async def _start_turn(self, data: bytes, caller: str, ahead: ReadAhead) -> Turn:
        request_id, charge = "", None
        try:
            request = _parse(service_pb2.ModelInferRequest, data)
            request_id = request.id
            if not self._farm.loaded:
                await self._farm.check_loaded()
            inference = messages.read(request)
            charge = ahead.charge(inference)
            return request_id, (inference, self._farm.submit(inference, caller)), charge
        except Exception as error:
            return request_id, error, charge or ahead.charge(None)

    async def _describe(self, method: str, data: bytes, context: Context) -> bytes:
        reply = getattr(service_pb2, f"{method}Response")()
        try:
            if method not in _PROBES:
                self._admit(context)
            ParseDict(await self._document(method, _parse(getattr(service_pb2, f"{method}Request"), data)), reply)
        except Exception as error:
            await _abort(context, error)
        return reply.SerializeToString()  # type: ignore[no-any-return]

    async def _document(self, method: str, request: Any) -> catalog.Document:
        if method == "ServerLive":
            return {"live": True}
        if method == "ServerMetadata":
            return catalog.server()
        if method in ("ServerReady", "ModelReady"):
            with contextlib.suppress(FarmError):
                status = await self._farm.status()
                subject = status if method == "ServerReady" else catalog.find(status, request.name, request.version)
                return {"ready": subject["ready"] and not self._draining}
            return {"ready": False}
        status = await self._farm.status()
        if method == "RepositoryIndex":
            return {"models": catalog.index(status, request.ready)}
        if method == "ModelStatistics":
            return catalog.statistics(status, request.name, request.version)
        model = catalog.find(status, request.name, request.version)
        return {"config": catalog.config(model)} if method == "ModelConfig" else catalog.metadata(model)


async def _stream_reply(turn: Turn) -> bytes:
    request_id, work, _ = turn
    reply = service_pb2.ModelStreamInferResponse()
    try:
        if isinstance(work, Exception):
            raise work
        inference, pending = work
        messages.write(inference, relay.outputs(inference, await pending), reply.infer_response)
    except Exception as error:
        reply.Clear()
        reply.error_message = refusals.explain(error)[2] or type(error).__name__
        reply.infer_response.id = request_id
    return reply.SerializeToString()  # type: ignore[no-any-return]


def _abandon(pending: asyncio.Future[Any]) -> None:
    if not pending.cancel() and not pending.cancelled():
        pending.exception()  # or asyncio logs that nobody looked at it


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs an error, with a traceback, when a caller leaves just as its reply is sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise BadInput(f"the message is not a {kind.__name__}") from None


async def _abort(context: Context, error: Exception) -> NoReturn:
    """This sends trailers alone. After `set_code` headers go out too, and callers' retry policies no longer apply."""
    _, code, message = refusals.explain(error)
    await context.abort(grpc.StatusCode[code], message)
    raise AssertionError("abort always raises")
