"""Which processes a config calls for."""

import signal
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from farm.channel import Message
from farm.config import FarmConfig
from farm.errors import SetupError
from farm.spec import CHECKING, Assignment, Source, Verdict
from farm.spin import usable_cores
from farm.supervisor import gpus

WORKER = "farm.worker.main"
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV)


@dataclass
class Role:
    """One process that the farm should have. It tells the supervisor `ready` or `failed`, and may send a `note`."""

    label: str  # the stem of its name
    module: str
    setup: Message
    environment: dict[str, str] = field(default_factory=dict)
    fds: list[int] = field(default_factory=list)
    assignment: Assignment | None = None  # workers have one
    gpu: str | None = None  # as the user counts them
    serves: list[str] = field(default_factory=list)  # a service's lines in the banner

    def forgo_check(self, note: str, status: int) -> bool:
        """Whether the process crashed on the load-time check's own inputs. If so, the next one will do without it."""
        for source in self.assignment.sources if self.assignment and -status in _CRASHES else ():
            config = source.config
            if note == CHECKING.format(source.name) and config.batching != "on" and not config.padding:
                source.verdict = Verdict.unknown("the model crashes on its test inputs")
                return True
        return False


@dataclass
class Plan:
    config: FarmConfig
    sources: dict[str, Source]
    roles: dict[Hashable, Role]  # a role whose key is in two plans carries on from one to the next

    def needed_after(self, serving: "Plan | None") -> list[Hashable]:
        """The roles that must be ready before it takes over: new ones, and those whose peers it retires.

        No other counts, since a model that can no longer start would hold up every change.
        """
        before = serving.roles if serving else {}
        thinned = {role.label for key, role in before.items() if key not in self.roles}
        return [key for key, role in self.roles.items() if key not in before or role.label in thinned]


def worker_roles(config: FarmConfig, sources: Mapping[str, Source]) -> dict[Hashable, Role]:
    """Engines on one device share its workers. Each Python model has its own, so that it can call the others."""
    pools: dict[tuple[str, str | None, str | None], list[Source]] = {}
    for name, source in sources.items():
        model = config.models[name]
        if source.kind == "python":
            pools[f"py-{name}", None, None] = [source]
            continue
        if model.procs is not None:
            raise SetupError(f"model {name!r}: only a Python model has its own `procs`. Set it at the top level")
        chosen = gpus.select(config.gpus if model.gpus is None else model.gpus)
        if not chosen and source.kind == "plan":
            raise SetupError(f"model {name!r} is a TensorRT plan, which needs a GPU. On the CPU, serve its ONNX file")
        for number_given, name_for_cuda in chosen.items():
            pools.setdefault((f"gpu{number_given}", number_given, name_for_cuda), []).append(source)
        if not chosen:
            pools.setdefault(("cpu", None, None), []).append(source)
    roles: dict[Hashable, Role] = {}
    for (label, number, gpu), members in pools.items():
        procs = config.models[members[0].name].procs or config.procs
        threads = 1 if gpu else max(1, usable_cores() // procs)
        assignment = Assignment(gpu, members, threads, procs, config.lanes, config.graphs, config.max_pinned_mb << 20)
        environment = {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        settings = (threads, config.lanes, config.graphs, config.max_pinned_mb)
        for index in range(procs):
            key = (label, gpu, index, tuple(source.key for source in members), settings)
            setup = {"task": "serve", "assignment": assignment}
            roles[key] = Role(label, WORKER, setup, environment, assignment=assignment, gpu=number)
    return roles
