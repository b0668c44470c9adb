"""A stream is a client's requests to one model at one priority. A backlog in one must not hold up the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_IDLE_KEPT = 256  # a relay's callers may name any number of models


def stream_of(model: Any, priority: Any) -> str:
    return f"{priority}/{model}"


@dataclass(slots=True)
class Tally:
    """What one stream has outstanding, in all or on one link."""

    calls: int = 0
    bytes: int = 0
    window: Sequence[int] = ()  # on a link: the calls and bytes that the model's clients may pipeline between them


class Tallies(dict[str, Tally]):
    def __missing__(self, stream: str) -> Tally:
        if len(self) % _IDLE_KEPT == 0:
            for idle in [key for key, tally in self.items() if not tally.calls]:
                del self[idle]
        tally = self[stream] = Tally()
        return tally
