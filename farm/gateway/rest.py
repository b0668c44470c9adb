"""The Open Inference Protocol over HTTP, on aiohttp's low-level server."""

import asyncio
import contextlib
import functools
import logging
import re
import ssl
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import HttpVersion11, web

from farm.channel import Message
from farm.errors import BadInput, FarmError, Unavailable
from farm.gateway import access, bodies, catalog, compression, metrics, refusals, relay
from farm.gateway.listener import Listener
from farm.gateway.refusals import NotFound, TooLarge, Unsupported, WrongMethod

_JSON_LENGTH = "Inference-Header-Content-Length"
_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config|stats))?/?")
_TRITON_ONLY = re.compile(r"/v2/(\w+sharedmemory/|repository/models/|logging|.*trace/setting|.*/generate)")
_PATHS = {
    "/v2/health/live": "live",
    "/v2/health/ready": "serving",
    "/v2": "server",
    "/v2/repository/index": "index",
    "/v2/models/stats": "stats",
    "/metrics": "metrics",
}
_PROBES = ("live", "serving")
_POSTED = ("infer", "index")
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_BUFFER_BYTES = 1 << 20  # per connection, each way


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class RestServer:
    def __init__(self, farm: relay.Relay, setup: Message) -> None:
        self._farm = farm
        self._setup = setup
        self._token: str | None = setup["token"]
        self._local_only: bool = setup["local_only"]
        self._max_bytes: int = setup["max_bytes"]
        self._active = 0
        self._draining = False

    async def start(self) -> None:
        context = None
        if self._setup["tls"]:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*self._setup["tls"])
        # aiohttp logs each malformed request as an error, with a traceback; the caller's 400 is enough.
        logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
        self._server = Listener(
            self._handle, handler_cancellation=True, access_log=None, auto_decompress=False, read_bufsize=_BUFFER_BYTES
        )
        await self._server.listen(self._setup["http"], context)

    async def drain(self, seconds: float) -> None:
        self._draining = True
        await self._server.drain(seconds, lambda: self._active > 0)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._active += 1
        try:
            response = await self._answer(request)
        except Exception as error:
            status, _, message = refusals.explain(error)
            response = _json({"error": message}, status)
            response.headers.update(_ERROR_HEADERS.get(status, {}))
        finally:
            self._active -= 1
        if self._draining:
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        headers = request.headers
        action, model, version = _route(request.raw_path)
        access.check_page(headers.get("Origin"), headers.get("Host", ""), self._local_only and action not in _PROBES)
        if self._token and action not in _PROBES:
            access.check_token(self._token, headers.get("Authorization", ""))
        if request.method not in (("POST",) if action in _POSTED else ("GET", "HEAD")):
            raise WrongMethod(f"this path takes {'POST' if action in _POSTED else 'GET'}")
        if action != "infer":
            return await self._describe(request, action, model, version)
        body = await self._read(request)
        if not self._farm.loaded:
            await self._farm.check_loaded()
        if (json_bytes := _json_bytes(headers.get(_JSON_LENGTH), len(body))) is None:
            inference = bodies.read_bare(catalog.find(await self._farm.status(), model, version), body)
        else:
            inference = bodies.read(model, version, body, json_bytes)
        # By host: a connection holds one request at a time, so sharing among connections would be no sharing.
        pending = self._farm.submit(inference, f"{request.remote} {headers.get(relay.CALLER_HEADER, '')}")
        del body  # the farm takes its own copy
        parts = bodies.write(inference, relay.outputs(inference, await pending))
        return await _reply(parts, headers.get("Accept-Encoding"))

    async def _read(self, request: web.BaseRequest) -> bytes:
        headers, content = request.headers, request.content
        self._check_size(request.content_length or 0)
        if headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, size = [], 0
        try:
            while not content.at_eof():
                chunks.append((await content.readchunk())[0])
                size += len(chunks[-1])
                self._check_size(size)
        except (web.RequestPayloadError, ConnectionError) as error:
            raise BadInput(f"cannot read the body: {error}") from None
        if encoding := headers.get("Content-Encoding"):
            return await compression.expand(b"".join(chunks), encoding.lower(), self._max_bytes)
        return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TooLarge(f"the body is past the limit of {self._max_bytes:,} bytes (the setting max_body_mb)")

    async def _describe(self, request: web.BaseRequest, action: str, name: str, version: str) -> web.Response:
        if action == "live":
            return _json({"live": True})
        if action == "server":
            return _json(catalog.server())
        if action in ("serving", "metrics"):
            report = None
            with contextlib.suppress(FarmError):
                report = await self._farm.status()
            if action == "metrics":
                body = await asyncio.to_thread(metrics.render, report)
                return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})
            ready = bool(report and report["ready"]) and not self._draining
            return _json({"ready": ready}, 200 if ready else 503)
        status = await self._farm.status()
        if action == "index":
            try:
                wanted = msgspec.json.decode(await self._read(request) or b"{}", type=_IndexRequest)
            except (ValueError, RecursionError) as error:
                raise BadInput(f"the body is not a request for the index: {error}") from None
            return _json(catalog.index(status, wanted.ready))
        if action == "stats":
            return _json(catalog.statistics(status, name, version))
        model = catalog.find(status, name, version)
        if action == "ready":
            if not model["ready"]:
                raise Unavailable(f"model {name!r} is waiting for a worker")
            return _json({"name": name, "ready": True})
        return _json(catalog.config(model) if action == "config" else catalog.metadata(model))


@functools.lru_cache(256)
def _route(target: str) -> tuple[str, str, str]:
    """What is asked for, and of which model and version."""
    path = target.partition("?")[0]
    if action := _PATHS.get(path.rstrip("/")):
        return action, "", ""
    if match := _MODEL_PATH.fullmatch(path):
        return match[3] or "metadata", unquote(match[1]), unquote(match[2] or "")
    if _TRITON_ONLY.match(path):
        raise Unsupported(f"{path[:200]} belongs to an extension of Triton's that the farm lacks; /v2 lists its own")
    raise NotFound(f"no such path as {path[:200]!r}. Models are at /v2/models/NAME and /v2/models/NAME/infer")


def _json_bytes(header: str | None, body_bytes: int) -> int | None:
    """How much of the body is JSON; None for a bare tensor."""
    if header is None:
        return body_bytes
    if not (header.isascii() and header.isdecimal() and len(header) < 20 and int(header) <= body_bytes):
        raise BadInput(f"{_JSON_LENGTH} is {header[:50]!r}, and the body has {body_bytes:,} bytes")
    return int(header) or None


async def _reply(parts: list[bytes | memoryview], encoding: str | None) -> web.Response:
    if len(parts) == 1:
        headers = {"Content-Type": "application/json"}
    else:
        headers = {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(parts[0]))}
    # Only for a caller who names one encoding. HTTP libraries offer a list unasked, and tensors pack slowly.
    if encoding in compression.ENCODINGS:
        parts, headers["Content-Encoding"] = [await compression.compress(b"".join(parts), encoding)], encoding
    if (size := sum(map(len, parts))) <= _BUFFER_BYTES:
        return web.Response(body=b"".join(parts), headers=headers)
    # aiohttp keeps a connection's last response until its next request. A spent generator holds nothing.
    return web.Response(body=_slices(parts), headers={**headers, "Content-Length": str(size)})


async def _slices(parts: list[bytes | memoryview]) -> AsyncIterator[memoryview]:
    for part in parts:
        for start in range(0, len(part), _BUFFER_BYTES):
            yield memoryview(part)[start : start + _BUFFER_BYTES]


def _json(document: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), status=status, content_type="application/json")
