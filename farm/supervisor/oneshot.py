"""Loads models in a worker with no farm around it: to build, inspect or measure them."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from farm.channel import Message
from farm.config import FarmConfig
from farm.errors import SetupError
from farm.supervisor.plan import Role, worker_roles
from farm.supervisor.post import Post
from farm.supervisor.process import describe_exit
from farm.supervisor.sources import snapshot


def load_once(
    config: FarmConfig, on_note: Callable[[str], None], task: str = "load", **extra: Any
) -> Iterator[Message]:
    """One worker's report for each device: its `models`, its `device`, and for the task "measure" the `ceiling`."""
    config = msgspec.structs.replace(config, procs=1)
    common = {"log_level": config.log_level, "log_json": config.log_json}
    with tempfile.TemporaryDirectory(prefix="farm-") as folder:
        sources = {name: snapshot(name, model, Path(folder)) for name, model in config.models.items()}
        for role in {role.label: role for role in worker_roles(config, sources).values()}.values():
            role.setup |= {"task": task, **extra}
            yield _report(role, common, on_note)


def _report(role: Role, common: Message, on_note: Callable[[str], None]) -> Message:
    child, note = Post(role).start(role.label, common, {}), "starting"
    try:
        while (message := child.channel.receive()) is not None and "note" in message:
            on_note(note := message["note"])
        status = child.last_status() if message is None else 0
    finally:
        child.reap()
    if message is None:
        if role.forgo_check(note, status):
            return _report(role, common, on_note)
        raise SetupError(f"the worker {describe_exit(status)} while {note}. Run `farm doctor`, and check the model")
    if "failed" in message:
        raise SetupError(message["failed"])
    return message["ready"]  # type: ignore[no-any-return]
