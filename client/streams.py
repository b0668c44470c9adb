"""A stream is a client's requests to one model at one priority. A backlog in one must not hold up the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from farm import wire

PARTS = 8  # a stream that holds less than one such part of a window never waits for the others
UNNAMED = str(None)  # the model of a request that names none, and so means a farm's only one
_IDLE_KEPT = 256  # a relay's callers may name any number of models

Stream = tuple[str, int]


def stream_of(model: Any, priority: Any) -> Stream:
    """Takes a caller's arguments before they are checked."""
    return str(model), int(priority) if priority in range(wire.MAX_PRIORITY + 1) else 0


@dataclass(slots=True)
class ModelTally:
    """What all streams of one model have outstanding on a link."""

    calls: int = 0
    bytes: int = 0
    window: Sequence[int] = ()  # the calls and bytes that the model's clients may pipeline between them


@dataclass(slots=True)
class Tally:
    """What one stream has outstanding, in all or on a link."""

    calls: int = 0
    bytes: int = 0
    model: ModelTally = field(default_factory=ModelTally)


class Tallies(dict[Stream, Tally]):
    def __missing__(self, stream: Stream) -> Tally:
        if len(self) % _IDLE_KEPT == 0:
            for idle in [key for key, tally in self.items() if not tally.calls]:
                del self[idle]
        siblings = (self.get((stream[0], priority)) for priority in range(wire.MAX_PRIORITY + 1))
        tally = self[stream] = Tally(model=next((other.model for other in siblings if other), ModelTally()))
        return tally
