"""What a remote caller is told when a request fails."""

import logging

from farm import errors
from farm.errors import BadInput, FarmError

log = logging.getLogger("farm.gateway")


class Unauthorized(FarmError):
    """The token is missing or wrong."""


class Forbidden(FarmError):
    """The request comes from a web page."""


class NotFound(FarmError):
    """No such path."""


class WrongMethod(FarmError):
    """The path takes another HTTP method."""


class TooLarge(BadInput):
    """The request is past a limit on size."""


class UnknownEncoding(BadInput):
    """The body is compressed in a way that we cannot read."""


class Unsupported(BadInput):
    """The request relies on a feature of Triton's that the farm lacks."""


# The HTTP status, and the name of the gRPC one.
_STATUS: dict[type, tuple[int, str]] = {
    BadInput: (400, "INVALID_ARGUMENT"),
    Unsupported: (400, "UNIMPLEMENTED"),
    Unauthorized: (401, "UNAUTHENTICATED"),
    Forbidden: (403, "PERMISSION_DENIED"),
    NotFound: (404, "NOT_FOUND"),
    errors.UnknownModel: (404, "NOT_FOUND"),
    WrongMethod: (405, "UNIMPLEMENTED"),
    TooLarge: (413, "RESOURCE_EXHAUSTED"),
    UnknownEncoding: (415, "UNIMPLEMENTED"),
    errors.Overloaded: (429, "RESOURCE_EXHAUSTED"),
    errors.Unavailable: (503, "UNAVAILABLE"),
    errors.DeadlineExceeded: (504, "DEADLINE_EXCEEDED"),
    Exception: (500, "INTERNAL"),
}
_MESSAGE_CHARS = 2000  # gRPC carries the message in a header, and clients drop large ones


def explain(error: Exception) -> tuple[int, str, str]:
    """The HTTP status, the gRPC status and the message. Never a traceback, which is for the farm's owner alone."""
    http, grpc = next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
    if isinstance(error, FarmError):
        log.info("refused with %d: %s", http, error.message)
        message = error.message.encode(errors="backslashreplace")[:_MESSAGE_CHARS].decode(errors="ignore")
    else:
        log.error("the gateway failed on a request", exc_info=error)
        message = "the gateway failed on this request; the farm's log has the cause"
    error.__traceback__ = error.__context__ = None  # or its frames, and the request in them, would await a collection
    return http, grpc, message
