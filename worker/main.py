"""A worker process: loads its models, reports them to the supervisor, then serves."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from farm import caller
from farm.channel import Channel, Message
from farm.errors import FarmError, SetupError
from farm.spec import CHECKING, Assignment, Source, Verdict
from farm.worker import probe
from farm.worker.loop import WorkerLoop
from farm.worker.mappings import Pin
from farm.worker.runner import Fatal, Runner

log = logging.getLogger("farm.worker")
_CLEAN_UP_SECONDS = 5.0


@dataclass
class _Loaded:
    runners: dict[str, Runner]
    device: Message
    lanes: int = 1
    pin: Pin | None = None


def main(supervisor: Channel, setup: Message) -> None:
    assignment = msgspec.convert(setup["assignment"], Assignment)
    if setup["task"] != "serve":
        os.dup2(2, 1)  # what a model prints must not land in the command's JSON
    # The driver frees what a process held on the GPU. Tearing down a broken context ourselves would complain or abort.
    leave = _exit_soon if assignment.gpu is None else os._exit
    try:
        code = _work(supervisor, setup, assignment)
    except (Fatal, MemoryError) as error:
        log.error("cannot go on after %s: %s", type(error).__name__, error)
        leave(1)
    except SystemExit as stop:
        leave(1 if stop.code else 0)
    except BaseException:
        log.exception("failed")
        leave(1)
    leave(code)


def _exit_soon(code: int) -> NoReturn:
    """Python waits at exit for a model's threads, which may never end. Without those, its `atexit` handlers run."""
    timer = threading.Timer(_CLEAN_UP_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()
    sys.exit(code)


def _work(supervisor: Channel, setup: Message, assignment: Assignment) -> int:
    def report(note: str) -> None:
        supervisor.send({"note": note})

    if (first := assignment.sources[0]).kind == "python":  # it has the worker to itself
        caller.via = f"{setup.get('farm_id')}/{setup['name']}/{first.name}"
    try:
        loaded = _load(assignment, report)
        verdicts = {source.key: _check(source, loaded.runners[source.name], report) for source in assignment.sources}
        result: Message = {
            "models": [runner.info for runner in loaded.runners.values()],
            "verdicts": verdicts,
            "device": {**loaded.device, "lanes": loaded.lanes},
        }
        if setup["task"] == "measure":
            report("measuring the bare engine")
            result["ceiling"] = _measure(assignment.sources[0], loaded, setup)
    except SetupError as error:
        supervisor.send({"failed": error.message})
        return 1
    if setup["task"] != "serve":
        supervisor.send({"ready": result})
        return 0
    try:
        loop = WorkerLoop(loaded.runners, loaded.lanes, loaded.pin, setup)
    except ConnectionError:
        return 0  # the farm is stopping
    supervisor.send({"ready": result})
    loop.run(assignment.gpu or setup["name"])
    return 0


def _load(assignment: Assignment, report: Callable[[str], None]) -> _Loaded:
    runners: dict[str, Runner] = {}
    if assignment.gpu is None:
        for source in assignment.sources:
            report(f"loading {source.name}")
            with _loading(source):
                runners[source.name] = _load_on_cpu(source, assignment.threads)
        return _Loaded(runners, {"name": "CPU", "uuid": None})
    try:
        from farm.worker.gpu import cuda, engine, lanes
    except (ImportError, OSError) as error:
        raise SetupError(
            f"GPU {assignment.gpu} cannot be used: {error}. Install TensorRT and pycuda with "
            "`pip install '.[gpu]'` in the project's folder, or serve on the CPU with --gpus none"
        ) from None
    gpu = cuda.Gpu(assignment.max_pinned_bytes)
    pool = lanes.Pool()
    engines = []
    for source in assignment.sources:
        report(f"loading {source.name}")
        with _loading(source):
            runners[source.name] = runner = engine.EngineRunner(source, gpu, pool, assignment.graphs, report)
            engines.append(runner)
    scratch, buffers = max(e.scratch_bytes for e in engines), sum(e.buffer_bytes for e in engines)
    count = pool.open(assignment.lanes, scratch, buffers, gpu.free_bytes() // assignment.neighbours)
    return _Loaded(runners, {"name": gpu.name, "uuid": gpu.uuid}, count, gpu.pin)


def _load_on_cpu(source: Source, threads: int) -> Runner:
    source.require_file()
    if source.kind == "python":
        from farm.worker.python_model import PythonRunner

        return PythonRunner(source)
    from farm.worker.onnx_cpu import OnnxRunner

    return OnnxRunner(source, threads)


def _check(source: Source, runner: Runner, report: Callable[[str], None]) -> Verdict | None:
    if source.kind == "python":
        return None
    with _loading(source):
        if (verdict := source.verdict) is None:
            report(CHECKING.format(source.name))
            verdict = probe.check(runner, source.config)
        report(f"warming {source.name}")
        info = runner.info
        info.adopt(verdict)
        if info.batching:
            lows, highs = zip(*info.row_ranges({}))
            info.max_batch = min(max(info.max_batch, min(lows)), max(highs))
        runner.warm()
    return verdict


def _measure(source: Source, loaded: _Loaded, setup: Message) -> Message:
    from farm.worker.ceiling import measure

    try:
        return measure(loaded.runners[source.name], source.config, loaded.lanes, setup)
    except Exception as error:
        log.debug("cannot measure %s", source.name, exc_info=True)
        cause = error.message if isinstance(error, FarmError) else f"{type(error).__name__}: {error}"
        raise SetupError(f"model {source.name!r} cannot be measured: {cause}. Set its inputs with --sample") from None


@contextlib.contextmanager
def _loading(source: Source) -> Iterator[None]:
    try:
        yield
    except FarmError as error:
        raise SetupError(f"model {source.name!r}: {error.message}") from None
    except (Exception, Fatal) as error:
        log.debug("cannot load %s", source.name, exc_info=True)
        cure = "Run `farm doctor`; --log-level debug shows more"
        raise SetupError(f"model {source.name!r} cannot be loaded: {type(error).__name__}: {error}. {cure}") from None
