"""Measures a loaded model with no farm around it."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from farm import samples
from farm.config import ModelConfig
from farm.worker.runner import Columns, Runner


def measure(runner: Runner, config: ModelConfig, lanes: int, setup: Mapping[str, Any]) -> dict[str, Any]:
    """Rows per second by batch size, and the seconds that one row takes from host memory to host memory.

    On a GPU the rates are of all lanes running the engine again and again, with no copies.
    """
    info, seconds = runner.info, setup["seconds"]
    if config.sample:
        row = samples.read_sample(info, config.sample)
    else:
        row = samples.made_up(info, samples.shapes(info, 1, setup["size"]), np.random.default_rng(0))
    if info.batching:
        row = {name: array[:1] for name, array in row.items()}
    if info.backend == "tensorrt":
        from farm.worker.gpu.cuda import pinned_copy

        row = {name: pinned_copy(array) for name, array in row.items()}

    def batch(rows: int) -> tuple[Columns, None, int]:
        columns = {name: [np.repeat(array, rows, 0) if rows > 1 else array] for name, array in row.items()}
        return columns, None, runner.round_rows(columns, rows) - rows if info.batching else 0

    def timed(arguments: tuple[Columns, None, int]) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < 2 or time.perf_counter() < end:
            start = time.perf_counter()
            runner.launch(*arguments).collect()
            times.append(time.perf_counter() - start)
        return times[1:]

    rates = {}
    for rows in sorted({min(rows, info.max_batch) for rows in (1, 8, 32, 64, info.max_batch)}):
        if info.backend == "tensorrt":
            rates[str(rows)] = rows * _replay(runner, batch(rows), lanes, seconds)
        else:
            rates[str(rows)] = rows / statistics.mean(timed(batch(rows)))
    lone, file = statistics.median(timed(batch(1))), str(getattr(runner, "file", config.path))
    return {"rates": rates, "best_rate": max(rates.values()), "lone_seconds": lone, "engine_file": file}


def _replay(runner: Any, arguments: tuple[Columns, None, int], lanes: int, seconds: float) -> float:
    runner.eager = True
    flights = [runner.launch(*arguments) for _ in range(lanes)]
    for flight in flights:
        flight.collect()
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for flight in flights:
            flight.replay()
            count += 1
    for flight in flights:
        flight.lane.stream.synchronize()
    return count / (time.perf_counter() - start)
