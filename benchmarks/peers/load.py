"""Closed-loop load, on a server or on the bare model. A lone request gives p50 in ms; many give requests/s."""

import asyncio
import contextlib
import inspect
import multiprocessing
import statistics
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from time import clock_gettime, perf_counter, process_time

import gevent
import numpy as np
import psutil
import workloads

_bare = {}  # in a process of the floor: its model and requests


async def drive(callers, requests, expected, seconds):
    """Keep one request in flight for each caller. Every reply is checked, once the clock has stopped."""
    records = []

    def turns(index):
        while perf_counter() < start + seconds:
            index = (index + 1) % len(requests)
            yield index, perf_counter()

    def blocking(first, infer):
        for index, sent in turns(first):
            records.append((index, infer(requests[index]), perf_counter() - sent))

    async def awaiting(first, infer):
        for index, sent in turns(first):
            records.append((index, await infer(requests[index]), perf_counter() - sent))

    gevent.get_hub().loop.update_now()  # its clock stands still while other clients run
    start = perf_counter()
    if inspect.iscoroutinefunction(callers[0]):
        await asyncio.wait_for(asyncio.gather(*(awaiting(*caller) for caller in enumerate(callers))), seconds + 60)
    elif len(callers) == 1:
        blocking(0, callers[0])
    else:  # tritonclient's HTTP client is built on gevent
        gevent.joinall([gevent.spawn(blocking, *caller) for caller in enumerate(callers)], raise_error=True)
    elapsed = perf_counter() - start
    for index, reply, _ in records:
        if reply.shape != expected[index].shape or not np.abs(reply - expected[index]).max() < 1e-3:
            raise SystemExit(f"the reply to request {index} is wrong")
    return 1000 * statistics.median(record[2] for record in records) if len(callers) == 1 else len(records) / elapsed


def cpu_seconds():
    """So far, of this process and of each kind among the servers' processes."""
    used = Counter(client=process_time())
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            kind = next((word.split(".")[1] for word in process.cmdline() if word.startswith("farm.")), "server")
            used[kind] += clock_gettime(~process.pid << 3 | 2)  # Linux's ID for a process's CPU clock
    return used


def bare_processes(name, stack):
    """Two processes that hold the model, with no server."""
    context = multiprocessing.get_context("spawn")
    return [stack.enter_context(ProcessPoolExecutor(1, context, _load, (name,))) for _ in range(2)]


async def drive_bare(processes, batch, seconds):
    runs = [process.submit(_call, batch, seconds) for process in processes]
    times = [await asyncio.wrap_future(run) for run in runs]
    return 1000 * statistics.median(times[0]) if len(times) == 1 else sum(batch / statistics.mean(t) for t in times)


def _load(name):
    _bare.update(model=workloads.load(name), requests=workloads.requests(name))


def _call(batch, seconds):
    arrays = [np.concatenate(column) for column in zip(*_bare["requests"][:batch])]
    times, deadline = [], perf_counter() + seconds
    while (start := perf_counter()) < deadline:
        _bare["model"](*arrays)
        times.append(perf_counter() - start)
    return times
