"""A stream is a client's requests to one model at one priority. A backlog in one must not hold up the others."""

from typing import Any

from farm.client.call import Call

NOTHING = (0, 0)


def stream_of(model: Any, priority: Any) -> str:
    return f"{priority}/{model}"


class Held(dict[str, tuple[int, int]]):
    """The number of calls and their bytes, for each stream that has any."""

    def add(self, call: Call) -> None:
        count, size = self.get(call.stream, NOTHING)
        self[call.stream] = count + 1, size + call.size

    def remove(self, call: Call) -> None:
        count, size = self.get(call.stream, NOTHING)  # Ctrl-C may have come before `add`
        if count > 1:
            self[call.stream] = count - 1, size - call.size
        else:
            self.pop(call.stream, None)
