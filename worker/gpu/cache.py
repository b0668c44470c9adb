"""Built engines on disk. One process builds while the others wait, and a file appears whole or not at all."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from farm.errors import SetupError
from farm.spec import Source

_FORMAT = 1


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "farm"
    return Path(os.environ.get("FARM_CACHE") or default)


def engine_file(source: Source, platform: str) -> Path:
    """`platform` names the GPU and the TensorRT version. The name holds all that the engine depends on."""
    config = source.config
    # A padding rule matters only to ranges that are guessed.
    padding = config.padding if config.padding and config.padding.fill.keys() - config.shapes.keys() else None
    name = _hash(source.digest, platform, config.precision, config.shapes, config.max_batch, padding)
    return folder() / f"{name}.engine"


def timings_file(platform: str) -> Path:
    return folder() / f"{_hash(platform)}.timings"


@contextlib.contextmanager
def locked(file: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(file.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise _unwritable(file, error) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def write(file: Path, data: bytes) -> None:
    """Call it holding the file's lock."""
    partial = file.with_suffix(".partial")
    try:
        with open(partial, "wb") as out:
            out.write(data)
            out.flush()
            os.fsync(out.fileno())
        partial.replace(file)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise _unwritable(file, error) from None


def _unwritable(file: Path, error: OSError) -> SetupError:
    return SetupError(f"cannot write the engine cache {file.parent}: {error.strerror}. Set FARM_CACHE")


def _hash(*parts: Any) -> str:
    return hashlib.sha256(msgspec.json.encode([_FORMAT, *parts], order="sorted")).hexdigest()[:32]
