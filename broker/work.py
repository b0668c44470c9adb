"""The things that the scheduler keeps track of."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from farm.broker.routes import Route
from farm.errors import FarmError

_AHEAD = 1


class Request(Struct, eq=False, gc=False):
    """What a client waits for. It ends exactly once, with `results` or an `error`.

    The garbage collector does not track it, so whoever ends or refuses one must empty `jobs`, which point back at it.
    """

    client: Any  # a key for the loop's own use
    id: int
    route: Route
    caller: Hashable  # who shares fairly with whom
    priority: int
    size: int
    arrived: float
    deadline: float
    jobs: "list[Job]"
    results: list[Any]  # one per job
    unfinished: int
    running: int = 0
    error: FarmError | None = None
    queued: float = -1.0  # seconds until its first job left for a worker
    stages: Any = None  # a worker's report of its batch, or the sum of several
    movable: bool = False  # goes back to its client rather than wait for a model without workers


class Job(Struct, eq=False, gc=False):
    """The rows of a request that run together: all of them, unless it is split."""

    request: Request
    index: int
    rows: int
    item: Any  # what the worker is sent
    frames: Any
    group: Hashable
    losses: int = 0  # workers that died while they held it


@dataclass(eq=False, slots=True)
class Device:
    """A GPU, or one CPU worker's share of the cores."""

    lanes: int
    load: int = 0  # batches in flight, those of late workers aside
    workers: int = 0

    @property
    def ahead(self) -> int:
        """How many full batches may wait at a worker, so that a lane starts again without a round trip to us."""
        return _AHEAD if self.lanes > 1 else 0


@dataclass(eq=False, slots=True)
class Worker:
    name: str
    device: Device
    lanes: int
    models: list[Any]
    batches: "dict[int, Batch]" = field(default_factory=dict)
    progress_at: float = 0.0
    late: bool = False  # silent for much longer than its batches usually take
    isolating: bool = False  # runs one suspect job and nothing else
    retiring: bool = False
    condemned: bool = False  # past its hang limit, and about to be killed


class Batch(Struct, eq=False):
    id: int
    worker: Worker
    model: Any
    jobs: list[Job]
    rows: int
    sent_at: float
