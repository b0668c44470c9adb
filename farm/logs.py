"""Logging for the farm's own processes: one line per record, as text or JSON."""

import json
import logging
import select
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


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops lines while nobody reads them, rather than stop the farm."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        room = select.poll()
        room.register(2, select.POLLOUT)
        if not room.poll(0 if self._dropped else _PATIENCE_MS):
            self._dropped += 1
            return
        if dropped := self._dropped:
            self._dropped = 0
            logging.getLogger("farm").warning("%d lines were dropped while the log was not read", dropped)
        super().emit(record)


def configure(level: str, as_json: bool) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("farm").setLevel(level.upper())
    logging.captureWarnings(as_json)
