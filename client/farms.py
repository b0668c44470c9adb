"""A client's links: keeping them connected, and choosing among them."""

import math
import selectors
import time
from collections.abc import Callable, Sequence

import zmq

from farm.client.call import Call
from farm.client.directory import Directory
from farm.client.link import Link
from farm.client.streams import UNNAMED

_POLL_SECONDS = 0.02  # between asking a loading farm whether it is ready
_WORKER_POLL_SECONDS = 0.1  # and one that lacks a worker
_OPENING_SECONDS = 1.0  # by when a healthy farm has answered a new connection
_NO_WORKER = "its model has no worker, or calls one that has none; `farm status` and the farm's log tell why"


class Farms:
    def __init__(
        self,
        addresses: Sequence[str],
        keys: tuple[bytes, bytes, bytes] | None,
        selector: selectors.BaseSelector,
        wake: Callable[[], None],
    ) -> None:
        self.links: list[Link] = []
        self.ready: list[Link] = []
        self.due_at = 0.0  # when `maintain` has something to do
        self._name = ", ".join(addresses)
        self._keys = keys
        self._selector = selector
        self._wake = wake
        self._directory = Directory(addresses, self._on_new_endpoints)

    def choose(self, call: Call) -> Link | None:
        """The least loaded farm that can take the call now."""
        if call.form is None:
            welcomed = [link for link in self.links if link.state in ("loading", "stopping")]
            return min(self.ready + welcomed, key=lambda link: call.roams and bool(link.workerless), default=None)
        best = None
        for link in self.ready:
            if link.workerless and self._passes_over(link, call.stream[0]):
                continue
            lighter = best is None or len(link.calls) + link.load < len(best.calls) + best.load
            if lighter and (not call.patient or link.has_room(call)):
                best = link
        return best

    def has_other(self, link: Link, model: str) -> bool:
        """Whether another farm has a worker for the model. Otherwise its calls wait in a farm, which bounds them."""
        return any(other is not link and not other.lacks_worker(model) for other in self.ready)

    def greet(self, link: Link) -> None:
        """Ask for the farm's state, and recall the calls that wait there for a worker which another farm has."""
        movable = {model for (model, _), share in link.shares.items() if share.calls and self.has_other(link, model)}
        link.greet([model for model in link.workerless if model in movable or UNNAMED in movable])

    @property
    def reachable(self) -> bool:
        """Whether some farm is there, if only loading, restarting its broker or busy."""
        return any(link.state in ("loading", "ready") or link.is_opening for link in self.links)

    def set_state(self, link: Link, state: str, now: float) -> None:
        link.state = state
        if state == "down":
            link.failures += 1
            link.retry_at = now + min(0.25, 0.01 * link.failures)
        elif state == "loading":
            link.retry_at = now + _POLL_SECONDS
        else:
            link.failures, link.retry_at = 0, now + _WORKER_POLL_SECONDS if link.workerless else math.inf
        self.due_at = min(self.due_at, link.retry_at)
        self._list_ready()

    def maintain(self, now: float) -> None:
        self.due_at = math.inf
        if now >= self._directory.refresh_at:
            self._directory.refresh(now)
        endpoints = self._directory.endpoints
        known = {link.endpoint for link in self.links}
        self.links += [Link(endpoint, self._keys, self._selector) for endpoint in sorted(endpoints - known)]
        for link in list(self.links):
            link.load //= 2  # or a farm that was once busy would never be tried again
            if link.endpoint not in endpoints and not link.calls:
                link.close()
                self.links.remove(link)
            elif now >= link.retry_at:
                if link.socket is not None:
                    self.greet(link)
                    continue
                try:
                    link.open()
                    alive = link.watch()
                except zmq.ZMQError as error:  # out of descriptors, or a path too long for a socket
                    link.trouble, alive = str(error), False
                if not alive:
                    link.close()
                    self.set_state(link, "down", now)
        self._list_ready()
        several = now + 0.1 if len(self.links) > 1 else math.inf
        self.due_at = min(self.due_at, several, self._directory.refresh_at, *(link.retry_at for link in self.links))

    def explain(self) -> str:
        """Why no farm takes requests."""
        states = {link.state: link for link in self.links}
        if "loading" in states:
            return f"the farm at {self._name} is still building or loading ({states['loading'].trouble})"
        if self.reachable:
            return f"the farm at {self._name} has not answered yet"
        if "stopping" in states:
            return f"the farm at {self._name} is shutting down"
        if trouble := next((link.trouble for link in self.links if link.trouble), self._directory.trouble):
            return f"cannot use the farm at {self._name}: {trouble}"
        return f"no farm answers at {self._name}. Start one with `farm up`, or set FARM_ADDRESS to where it runs"

    def explain_delay(self, call: Call) -> str:
        """Why the call has had no answer, if that is known."""
        if not (links := [call.link] if call.link else self.ready):
            return self.explain()
        stranded = all(link.lacks_worker(call.stream[0]) for link in links)
        return _NO_WORKER if stranded else ""

    def _passes_over(self, link: Link, model: str) -> bool:
        """Also while another farm has yet to answer: a pipeline's call would start at once, beyond recall."""
        awaited = (other.is_opening and time.monotonic() < other.opened_at + _OPENING_SECONDS for other in self.links)
        return link.lacks_worker(model) and (self.has_other(link, model) or any(awaited))

    def _list_ready(self) -> None:
        endpoints = self._directory.endpoints
        self.ready = [link for link in self.links if link.state == "ready" and link.endpoint in endpoints]

    def _on_new_endpoints(self) -> None:
        self.due_at = 0.0
        self._wake()
