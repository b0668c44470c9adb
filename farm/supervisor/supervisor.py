"""Takes a farm from start to stop, and through the owner's changes.

A change, like the start, is a candidate plan. Its workers load beside the serving ones. Once all are ready the broker
switches over and the old ones drain; if any fails, the candidate is dropped and nothing has changed.
"""

import contextlib
import logging
import os
import selectors
import shutil
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import msgspec

from farm.channel import Channel, Message
from farm.config import MAX_SCALE, FarmConfig
from farm.errors import FarmError, SetupError
from farm.spec import Source
from farm.spin import Spinner
from farm.supervisor.control import ControlServer
from farm.supervisor.crew import BROKER, Crew
from farm.supervisor.plan import Plan, Role, worker_roles
from farm.supervisor.services import service_roles
from farm.supervisor.site import Site
from farm.supervisor.sources import restore, snapshot

log = logging.getLogger("farm.supervisor")
_RELOADABLE = {"models", "gpus", "procs", "precision", "lanes", "graphs", "max_pinned_mb", "drain_seconds"}
_EXIT_SECONDS = 1.0  # for idle workers to leave by themselves
# Silence is counted in beats rather than seconds, so that a pause of the whole machine is not held against the broker.
_BEAT_SECONDS, _SILENT_BEATS = 2.0, 5

# Hears `{"note": text}` while a plan loads, then `{"ready": roster}`, or for a change `{"failed": text}`.
Listener = Callable[[Message], None]


class Supervisor:
    def __init__(self, read_config: Callable[[], FarmConfig], listener: Listener) -> None:
        self._read_config = read_config
        self._listener: Listener | None = listener  # of the start, or of the change under way
        self._asker: Channel | None = None  # who asked for that change
        self._serving: Plan | None = None
        self._candidate: Plan | None = None
        self._models: list[Message] = []
        self._commands: deque[tuple[Message, Channel]] = deque()
        self._stops = 0
        self._stop_by: float | None = None
        self._roster: Message = {}
        self._before: list[str] = []  # the versions that served when the latest change began
        self._serial = 0
        self._told: object = None  # the broker that has the roster
        self._note = ""
        self._beat_at, self._silent_beats = 0.0, 0

    def run(self, config: FarmConfig) -> None:
        """Serve until told to stop. Raises SetupError if the farm cannot start."""
        Spinner()  # a bad FARM_SPIN_MS gets its message here, rather than crashing every child
        self._config = self._candidate_config = config  # as read, without the effect of `farm scale`
        with contextlib.ExitStack() as stack:
            selector = stack.enter_context(selectors.DefaultSelector())
            stack.enter_context(self._signals(selector))
            self._site = site = stack.enter_context(Site(config))
            common: Message = {"log_level": config.log_level, "log_json": config.log_json}
            common |= {"broker": site.workers_address, "lines": site.worker_lines, "farm_id": os.urandom(4).hex()}
            self._crew = Crew(selector, common, {"FARM_ADDRESS": site.local_address})
            self._broker: dict[Hashable, Role] = {
                BROKER: Role(BROKER, "farm.broker.loop", site.broker_setup, fds=site.fds)
            }
            self._services = service_roles(config, stack)
            control = ControlServer(site.control, selector)
            try:
                self._candidate = self._plan(config, None)
                while (wait := self._turn(control)) != 0:
                    selector.select(wait)
                    with contextlib.suppress(BlockingIOError):
                        self._alarm.recv(4096)
            finally:
                self._crew.dismiss()

    @contextlib.contextmanager
    def _signals(self, selector: selectors.BaseSelector) -> Iterator[None]:
        def stop(number: int, frame: object) -> None:
            self._stops += 1

        self._alarm, ringer = socket.socketpair()
        with self._alarm, ringer:
            self._alarm.setblocking(False)
            ringer.setblocking(False)
            selector.register(self._alarm, selectors.EVENT_READ)
            signal.set_wakeup_fd(ringer.fileno(), warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.signal(signal.SIGINT, stop)
            signal.signal(signal.SIGTERM, stop)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                signal.signal(signal.SIGHUP, stop)
            try:
                yield
            finally:
                signal.set_wakeup_fd(-1)

    def _turn(self, control: ControlServer) -> float:
        """Bring the processes in line with the plans. Returns how long to sleep at most, or 0 when it is over."""
        for command, channel in control.poll():
            if command.get("command") == "down":
                self._stops = max(self._stops, 1)
            else:
                self._commands.append((command, channel))
        if self._stops:
            return self._wind_down()
        crew = self._crew
        if failure := crew.listen():
            self._give_up(failure)
        abandoned = self._candidate and self._asker and self._asker.closed  # its model may never finish loading
        if abandoned and any(command.get("command") == "reload" for command, _ in self._commands):
            self._give_up("its command was interrupted, and another reload has come")
        if self._candidate and self._is_ready(self._candidate):
            self._promote(self._candidate)
        if self._candidate is None and self._listener and crew.applied == self._serial and self._told_is_current():
            self._listener({"ready": {**self._roster, "before": self._before}})
            self._listener = None
        while self._listener is None and self._commands:
            self._begin(*self._commands.popleft())
        crew.want(self._wanted())
        wait = crew.hire()
        self._publish("ready" if self._serving else "loading", self._check_pulse())
        self._tidy()
        settled = self._candidate and self._is_ready(self._candidate)
        return 0.001 if settled else max(0.001, min(self._beat_at - time.monotonic(), wait))

    def _check_pulse(self) -> bool:
        """Kill a broker that has stopped taking up rosters. Returns whether to send it one, to see that it does."""
        now, broker = time.monotonic(), self._crew.posts[BROKER]
        if now < self._beat_at:
            return False
        self._beat_at = now + _BEAT_SECONDS
        silent = broker.ready and self._told_is_current() and self._crew.applied != self._serial
        self._silent_beats = self._silent_beats + 1 if silent else 0
        if broker.child and self._silent_beats == _SILENT_BEATS:
            log.warning("%s has been silent for %g s; killing it", broker.name, _SILENT_BEATS * _BEAT_SECONDS)
            broker.child.signal(signal.SIGKILL)
        return not silent

    def _is_ready(self, plan: Plan) -> bool:
        posts, needed = self._crew.posts, plan.needed_after(self._serving)
        return all(key in posts and posts[key].ready for key in (*needed, *self._broker, *self._services))

    def _wanted(self) -> dict[Hashable, Role]:
        plans = [plan.roles for plan in (self._candidate, self._serving) if plan]
        return {key: role for roles in (*plans, self._broker, self._services) for key, role in roles.items()}

    def _plan(self, config: FarmConfig, sources: dict[str, Source] | None) -> Plan:
        if sources is None:
            sources = {name: snapshot(name, model, self._site.folder) for name, model in config.models.items()}
            known = {source.key: source for source in self._serving.sources.values()} if self._serving else {}
            for name, fresh in sources.items():
                if fresh.key in known:
                    sources[name] = restore(known[fresh.key], fresh)
        return Plan(config, sources, worker_roles(config, sources))

    def _begin(self, command: Message, channel: Channel) -> None:
        assert self._serving is not None
        self._listener, self._asker, self._note = channel.send, channel, ""
        self._before = [source.key for source in self._serving.sources.values()]
        try:
            if command.get("command") == "scale":
                if type(procs := command.get("procs")) is not int or not 1 <= procs <= MAX_SCALE:
                    raise SetupError(f"procs must be a whole number from 1 to {MAX_SCALE:,}; got {procs!r}")
                config = msgspec.structs.replace(self._serving.config, procs=procs)
                self._candidate = self._plan(config, self._serving.sources)
            elif command.get("command") == "reload":
                config = self._read_config()
                fixed = set(FarmConfig.__struct_fields__) - _RELOADABLE
                if changed := sorted(key for key in fixed if getattr(config, key) != getattr(self._config, key)):
                    raise SetupError(f"{', '.join(changed)} cannot change while serving. Restart the farm for that")
                # `farm scale` outlasts a reload, unless the file's own number has changed.
                procs = self._serving.config.procs if config.procs == self._config.procs else config.procs
                self._candidate = self._plan(msgspec.structs.replace(config, procs=procs), None)
                self._candidate_config = config
            else:
                raise SetupError(f"unknown command {command!r}")
        except FarmError as error:
            self._give_up(error.message)
        except Exception as error:  # such as a full disk or a vanished folder: no reason to stop serving
            log.debug("cannot plan the change", exc_info=True)
            self._give_up(f"cannot read or copy the config and its models: {type(error).__name__}: {error}")

    def _promote(self, plan: Plan) -> None:
        reported = [report["models"] for key in plan.roles if (report := self._crew.posts[key].report)]
        infos = {info["name"]: info for models in (self._models, *reported) for info in models}
        self._models = [infos[name] for name in plan.sources]
        self._serving, self._candidate, self._told = plan, None, None
        self._config = self._candidate_config

    def _give_up(self, failure: str) -> None:
        if self._serving is None:
            raise SetupError(failure)
        log.warning("a change is refused, and the farm serves as before: %s", failure)
        if self._listener:
            self._listener({"failed": failure})
        self._candidate = self._listener = None
        self._candidate_config = self._config
        self._crew.want(self._wanted())  # now, or the next change would inherit this one's workers

    def _told_is_current(self) -> bool:
        return self._told is not None and self._told is self._crew.posts[BROKER].child

    def _publish(self, state: str, unchanged_too: bool = False) -> None:
        """Tell the broker, and whoever waits for a plan, what has changed."""
        crew = self._crew
        starting = [post.note for post in crew.posts.values() if post.note and not post.ready]
        note = next((note for note in starting if note.startswith("building")), starting[0] if starting else "")
        if note and note != self._note and self._listener and self._candidate:
            self._listener({"note": note})
        self._note = note
        broker = crew.posts[BROKER].child
        roster = {
            "state": state,
            "note": note or ("" if self._serving else "starting"),
            "address": self._site.address,
            "pid": os.getpid(),
            "broker_pid": broker.pid if broker else None,
            "restarts": crew.restarts,
            "models": self._models,
            "workers": [post.describe() for post in crew if post.role.assignment and post.name],
            "services": [post.describe() for post in crew if post.role.serves],
        }
        if self._told_is_current() and crew.applied != self._serial:
            return  # one at a time: sending to a broker that reads nothing would block us
        if broker and (unchanged_too or roster != self._roster or not self._told_is_current()):
            self._roster, self._told = roster, broker
            self._serial += 1
            broker.channel.send({**roster, "serial": self._serial})

    def _tidy(self) -> None:
        """Remove the copies of models that no process has any more."""
        sources = [source for post in self._crew if post.role.assignment for source in post.role.assignment.sources]
        sources += [source for plan in (self._serving, self._candidate) if plan for source in plan.sources.values()]
        for copy in set(self._site.folder.glob("model-*")) - {Path(source.file).parent for source in sources}:
            shutil.rmtree(copy, ignore_errors=True)

    def _wind_down(self) -> float:
        """Services finish their callers' requests, then the broker its own; then the workers see it go, and leave."""
        crew, now = self._crew, time.monotonic()
        if self._serving is None or self._stops > 1:
            return 0
        if self._stop_by is None:
            self._stop_by = now + self._serving.config.drain_seconds
            self._candidate, self._services = None, {}
            self._site.leave_to_broker()
        broker = crew.posts[BROKER]
        if broker.child is None or broker.child.exited():
            self._stop_by = min(self._stop_by, now + _EXIT_SECONDS)
            if all(post.child is None or not post.ready or post.child.exited() for post in crew):
                return 0
            time.sleep(0.005)
            return 0.001 if now < self._stop_by else 0
        crew.listen()
        crew.want(self._wanted())
        wait = crew.hire() if broker.child else 0.001  # a worker that dies now still owes its requests a successor
        self._publish("ready" if any(not post.role.assignment for post in crew.leaving) else "stopping")
        if now >= self._stop_by:
            log.warning("requests are still unanswered after drain_seconds; stopping anyway")
            if broker.child:
                broker.child.channel.send({"give_up": True})
                broker.child.last_status()
            return 0
        return max(0.001, min(self._stop_by - now, 1.0, wait))
