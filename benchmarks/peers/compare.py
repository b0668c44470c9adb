"""The farm beside Triton (its Python back end) and mosec, on the CPU.

    benchmarks/peers/setup FOLDER
    python benchmarks/peers/compare.py FOLDER [--peers farm,triton] [--workloads AB]

Run it where the farm is installed with its `gateway` and `test` extras. A workload's servers all stay up and take
turns, round after round, so that drift in the machine's speed meets them alike. Each figure is a median of rounds.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import load
import servers
import uvloop
import workloads
from clients import CLIENTS

LONE, MANY = 1, 32
ROW = "{:<8}{:<7}{:<12}{:<28}{:<30}{}"
TRITONCLIENT = ("http", "grpc", "stream")
# For every process, the peers' included. Without the last two, glibc faults each image-sized buffer in afresh.
ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class Case(NamedTuple):
    peer: str
    batch: int | None  # the peer's largest batch; the farm is left to itself
    client: str
    in_flight: int


def both(peer, batch, *clients):
    return [Case(peer, batch, client, in_flight) for client in clients for in_flight in (LONE, MANY)]


# The peers' cases include the quickest that a search over their batch sizes and clients found.
CASES = {
    "A": [
        *both("farm", None, "native", *TRITONCLIENT),
        *both("triton", 16, *TRITONCLIENT),
        Case("triton", 16, "stream-shm", MANY),
        *both("mosec", 1, "msgpack"),
        Case("mosec", 16, "msgpack", MANY),
        *both("grpcio", None, "grpc", "stream"),
    ],
    "B": [
        *both("farm", None, "native", *TRITONCLIENT),
        *both("triton", 1, *TRITONCLIENT, "http-shm"),
        *both("mosec", 1, "msgpack"),
        *both("grpcio", None, "grpc", "stream"),
    ],
    "C": [
        *both("farm", None, "native", "http"),
        *both("triton", 8, "http"),
        Case("mosec", 1, "msgpack", LONE),
        Case("mosec", 8, "msgpack", MANY),
        Case("bare", 1, "direct", LONE),
        *(Case("bare", batch, "direct", MANY) for batch in (8, 16)),
    ],
}


async def measure(name, cases, rounds, seconds):
    requests, model = workloads.requests(name), workloads.load(name)
    expected = [model(*request) for request in requests]
    async with contextlib.AsyncExitStack() as stack:
        place = functools.cache(lambda peer, batch: stack.enter_context(servers.running(peer, name, batch)))
        bare = functools.cache(lambda: load.bare_processes(name, stack))
        drivers = {}
        for case in cases:
            if case.peer == "bare":
                drivers[case] = functools.partial(load.drive_bare, bare()[: case.in_flight], case.batch)
            else:
                connect, where = CLIENTS[case.client], place(case.peer, case.batch)
                callers = await connect(where, workloads.WORKLOADS[name], case.in_flight, stack)
                drivers[case] = functools.partial(load.drive, callers, requests, expected)
        for drive in drivers.values():
            await drive(seconds / 5)
        figures, costs = {case: [] for case in cases}, {case: Counter() for case in cases}
        for _ in range(rounds):
            for case, drive in drivers.items():
                before = load.cpu_seconds()
                figures[case].append(await drive(seconds / 2 if case.in_flight == LONE else seconds))
                costs[case] += load.cpu_seconds() - before
    return figures, {
        case: {kind: used / (sum(figures[case]) * seconds) for kind, used in costs[case].items()}
        for case in cases
        if case.in_flight == MANY
    }


def report(name, rounds, costs):
    figures = {case: statistics.median(values) for case, values in rounds.items()}

    def best(in_flight, peers, clients=None):
        chosen = [
            figure
            for case, figure in figures.items()
            if case.in_flight == in_flight and case.peer in peers and case.client in (clients or [case.client])
        ]
        return (min if in_flight == LONE else max)(chosen, default=None)

    def cell(case, digits):
        if case not in rounds:
            return ""
        return f"{figures[case]:,.{digits}f} ({min(rounds[case]):,.{digits}f} to {max(rounds[case]):,.{digits}f})"

    def compare(label, our_clients, peers, their_clients, ours="farm"):
        pairs = [(best(n, [ours], our_clients), best(n, peers, their_clients)) for n in (MANY, LONE)]
        if all(map(all, pairs)):
            (rate, their_rate), (p50, their_p50) = pairs
            lone = f"{p50 / their_p50:.2f}× ({p50 - their_p50:+.2f} ms)"
            print(f"{label:<44} throughput {rate / their_rate:.2f}×, lone p50 {lone}")

    print(f"\n{name}, {workloads.WORKLOADS[name].title}")
    print(
        ROW.format("server", "batch", "client", "lone p50, ms", f"requests/s, {MANY} in flight", "CPU µs per request")
    )
    for peer, batch, client in dict.fromkeys(case[:3] for case in rounds):
        lone, many = cell(Case(peer, batch, client, LONE), 3), cell(Case(peer, batch, client, MANY), 0)
        cost = costs.get(Case(peer, batch, client, MANY), {})
        spent = ", ".join(f"{kind} {used * 1e6:.0f}" for kind, used in cost.items() if used > max(cost.values()) / 50)
        print(ROW.format(peer, batch or "", client, lone, many, spent))
    compare("FarmClient / the better peer at its best", ["native"], ["triton", "mosec"], None)
    compare("FarmClient / bare ONNX Runtime", ["native"], ["bare"], None)
    for client in TRITONCLIENT:
        compare(f"gateway / Triton, tritonclient {client}", [client], ["triton"], [client])
        compare(f"grpcio alone / Triton, tritonclient {client}", [client], ["triton"], [client], "grpcio")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where `setup` put the peers")
    parser.add_argument("--peers", default="farm,triton,mosec,bare,grpcio")
    parser.add_argument("--workloads", default="ABC")
    parser.add_argument("--clients", default=",".join([*CLIENTS, "direct"]))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="for one round of one case; C takes twice as long")
    parser.add_argument("--json", type=Path, help="write every round's figure here")
    options = parser.parse_args()
    environment = {**ENVIRONMENT, "PEERS": str(options.folder.resolve())}
    if not environment.items() <= os.environ.items():  # glibc reads its settings as a process starts
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **environment})
    peers, clients, results = options.peers.split(","), options.clients.split(","), []
    if unknown := set(options.workloads) - set(CASES) | set(peers) - set(parser.get_default("peers").split(",")):
        parser.error(f"no such workload or peer: {', '.join(sorted(unknown))}")

    async def run():
        for name in options.workloads:
            cases = [case for case in CASES[name] if case.peer in peers and case.client in clients]
            rounds, costs = await measure(name, cases, options.rounds, options.seconds * (2 if name == "C" else 1))
            report(name, rounds, costs)
            results.extend({"workload": name, **case._asdict(), "rounds": values} for case, values in rounds.items())

    uvloop.run(run())
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
