"""Logging for the farm's own processes: one line per record, as text or JSON."""

import contextlib
import json
import logging
import os
import select
import stat
import time

_PATIENCE_MS = 1000


def printable(text: str, kept: str = "") -> str:
    """Text from callers and model files must not start a line of its own or steer the terminal."""
    return "".join(char if char.isprintable() or char in kept else repr(char)[1:-1] for char in text)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03}Z"
        message = record.getMessage()
        if record.exc_info:
            message += "\n" + self.formatException(record.exc_info)
        request_id = getattr(record, "request_id", None)
        if self._as_json:
            fields = {"time": stamp, "level": record.levelname.lower(), "logger": record.name, "pid": record.process}
            request = {} if request_id is None else {"request_id": request_id}
            return json.dumps({**fields, **request, "message": message})
        message = printable(message)
        prefix = "" if request_id is None else f"request {request_id}: "
        return f"{stamp} {record.levelname.lower()} {record.name}[{record.process}] {prefix}{message}"


class _Handler(logging.Handler):
    """Writes to stderr. It drops lines while nobody reads them, rather than stop the farm."""

    def __init__(self) -> None:
        super().__init__()
        self._room = select.poll()
        self._room.register(2, select.POLLOUT)
        self._dropped = 0
        self._cut = b""  # ends a line that was written only in part

    def emit(self, record: logging.LogRecord) -> None:
        if self._dropped and self._room.poll(0):
            dropped, self._dropped = self._dropped, 0
            logging.getLogger("farm").warning("%d lines were dropped while the log was not read", dropped)
        with contextlib.suppress(Exception):  # as with any handler, a log call never raises
            data = self._cut + self.format(record).encode(errors="backslashreplace") + b"\n"
            most = len(data) if stat.S_ISREG(os.fstat(2).st_mode) else select.PIPE_BUF  # what `poll` has room for
            while data and not self._dropped and self._room.poll(_PATIENCE_MS):
                data = data[os.write(2, data[:most]) :]
                self._cut = b"\n" if data else b""
            self._dropped += bool(data)


def configure(level: str, as_json: bool) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("farm").setLevel(level.upper())
    logging.captureWarnings(as_json)
