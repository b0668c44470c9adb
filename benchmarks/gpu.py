"""The farm on one GPU, beside the bare engine, threads with a lock, and Triton. Every reply is checked.

    python benchmarks/gpu.py [SECTION ...] [--seconds 2] [--triton FOLDER] [--json FILE]

Sections: resnet, interfaces, encoder, padding, dynamic, start. The first run builds the engines.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import networks
import numpy as np
import triton_gpu

from farm import Farm, FarmClient
from farm.address import local_path
from farm.bench import cases
from farm.bench.callers import Load, Target
from farm.bench.runner import Runner
from farm.cli import describe
from farm.config import load_config
from farm.supervisor.oneshot import load_once

HERE = Path(__file__).parent
SATURATED = Load("submit", 12, 80, warm_up=1)
FEW = Load("submit", 4, 8)
LONE = Load("infer", 1, 1)


class Bench:
    def __init__(self, runner, options):
        self.runner, self.options, self.figures = runner, options, {}

    def record(self, name, value, text):
        self.figures[name] = value
        print(f"{name:<34}{text}", flush=True)

    def ceiling(self, name, model, size=32, **settings):
        config = load_config([model], None, {"precision": "fp16", "gpus": "0", **settings})
        report = next(load_once(config, lambda note: None, "measure", seconds=self.options.seconds / 2, size=size))
        found = report["ceiling"]
        rates = "  ".join(f"{rows}: {rate:,.0f}/s" for rows, rate in found["rates"].items())
        self.record("device", report["device"]["name"], f"{report['device']['name']}; {report['models'][0]['runtime']}")
        self.record(f"{name} bare", found, f"{rates}; one row in process {found['lone_seconds'] * 1000:.3f} ms")
        return found["best_rate"], found["lone_seconds"] * 1000, found["engine_file"]

    @contextlib.contextmanager
    def farm(self, model, requests=None, **settings):
        with Farm(model, **{"precision": "fp16", "gpus": "0", **settings}) as farm:
            client = farm.client()
            (info,) = describe.infos(client.status())
            assert info.batching, info.batching_reason
            checked = cases.answer(client, info, requests or cases.inputs_for(info, None, 32))
            yield Target(farm.address, settings.get("keys"), info.name, checked)

    def load(self, name, target, load, ceiling=None):
        result = self.runner.run(target, dataclasses.replace(load, seconds=self.options.seconds))
        self.record(
            name, dataclasses.asdict(result), (f"{result.rate / ceiling:4.0%}" if ceiling else "    ") + str(result)
        )
        assert not result.wrong and not result.failures
        return result


def resnet(bench):
    model = networks.cached(networks.resnet50)
    ceiling, alone_ms, engine = bench.ceiling("resnet", model)
    with bench.farm(model) as target:
        saturated = bench.load("saturated", target, SATURATED, ceiling)
        few = bench.load("4 clients x 8", target, FEW, ceiling)
        lone = bench.load("lone", target, LONE)
        bench.load("lone, client.empty", target, Load("empty", 1, 1))
        bench.load("one process, client.empty", target, Load("empty", 1, 384, warm_up=1), ceiling)
        for share in (0.3, 0.5, 0.7, 0.85):
            bench.load(f"Poisson at {share:.0%}", target, Load("poisson", 12, 128, share * ceiling, warm_up=2), ceiling)
    with bench.farm(model, procs=3) as three:
        split = bench.load("saturated, --procs 3", three, SATURATED, ceiling)
    command = [sys.executable, HERE / "plain_engine.py", engine, str(bench.options.seconds)]
    locked = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    bench.record("threads with a lock", locked, f"{locked:13,.0f}/s; the farm is {saturated.rate / locked:.2f}x")
    print(
        f"--procs 3 is {split.rate / saturated.rate:.1%} of --procs 1; lone is {lone.p50_ms / alone_ms:.2f}x in process"
    )
    if bench.options.triton:
        peer = triton_gpu.measure(bench, engine, target.cases, {"saturated": SATURATED, "4 x 8": FEW, "lone": LONE})
        print(
            f"against Triton: saturated {saturated.rate / peer['saturated'].rate:.2f}x, "
            f"4 x 8 {few.rate / peer['4 x 8'].rate:.2f}x, lone latency {lone.p50_ms / peer['lone'].p50_ms:.2f}x"
        )


def interfaces(bench):
    """ResNet-50 from one client process through each interface, then over TCP."""
    model = networks.cached(networks.resnet50)
    with bench.farm(model, address="tcp://127.0.0.1:18555") as remote:
        local = dataclasses.replace(remote, address=f"ipc://{local_path(remote.address)}")
        for interface, in_flight in (("submit", 128), ("map", 1), ("infer", 32), ("asyncio", 128)):
            bench.load(f"one process, {interface}", local, Load(interface, 1, in_flight))
        bench.load("TCP, 4 x 32", remote, Load("submit", 4, 32))


def encoder(bench):
    model, rng = networks.cached(networks.encoder), np.random.default_rng(0)
    ceiling, *_ = bench.ceiling("encoder", model, shapes=networks.ENCODER_SHAPES)
    requests = [networks.sentence(rng, 32) for _ in range(16)]
    with bench.farm(model, requests, shapes=networks.ENCODER_SHAPES) as target:
        bench.load("encoder, saturated", target, Load("submit", 8, 128, warm_up=20), ceiling)
        bench.load("encoder, lone", target, LONE)


def padding(bench):
    model, rng = networks.cached(networks.encoder), np.random.default_rng(0)
    requests = [networks.sentence(rng, tokens) for tokens in rng.permutation(np.arange(8, 129))]
    rates = []
    for name, rule in (("by exact shape", None), ("padded to buckets", networks.ENCODER_PADDING)):
        with bench.farm(model, requests, shapes=networks.ENCODER_SHAPES, padding=rule) as target:
            rates.append(bench.load(f"8 to 128 tokens, {name}", target, Load("submit", 6, 96, warm_up=4)).rate)
    print(f"padding gives {rates[1] / rates[0]:.2f}x")


def dynamic(bench):
    shapes = {"image": {"min": [1, 3, 100, 100], "max": [500, 3, 410, 224]}}
    with Farm(networks.cached(networks.small_cnn), gpus="0", precision="fp16", shapes=shapes) as farm:
        client = farm.client()
        for shape in ((1, 3, 100, 100), (450, 3, 410, 224), (500, 3, 410, 224)):
            images = np.random.default_rng(0).random(shape, np.float32)
            for _ in range(6):
                pending = client.submit(images)
                assert np.allclose(pending.result()[-1], client.infer(images[-1]), atol=1e-2)
            timing = pending.timing._asdict()
            stages = " ".join(f"{k} {v * 1000:.2f} ms" for k, v in timing.items() if isinstance(v, float))
            bench.record(f"dynamic {shape}", timing, f"{stages}; parts of {timing['batch_size']} rows")


def start(bench):
    model, address = networks.cached(networks.resnet50), f"ipc:///tmp/farm-bench-{os.getpid()}"
    for attempt in ("first", "second"):
        begin = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "farm",
            "up",
            model,
            "--gpus",
            "0",
            "--precision",
            "fp16",
            "--address",
            address,
        ]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as up:
            try:
                notes = []
                with FarmClient(address, timeout=600) as client:
                    pending = client.submit(np.zeros((3, 224, 224), np.float32))
                    for line in up.stderr:
                        notes.append(f"{line.split()[0]} at {time.perf_counter() - begin:.2f}")
                        if line.startswith("checking"):
                            break
                    pending.result()
                seconds = time.perf_counter() - begin
            finally:
                up.send_signal(signal.SIGTERM)
        bench.record(f"first answer, {attempt} start", seconds, f"{seconds:.2f} s ({', '.join(notes)})")


def main():
    sections = {section.__name__: section for section in (resnet, interfaces, encoder, padding, dynamic, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--triton", type=Path, help="a folder made as benchmarks/triton_gpu.py says")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    sys.path += [str(options.triton)] if options.triton else []
    with Runner(12) as runner:
        bench = Bench(runner, options)
        try:
            for name in options.sections or sections:
                sections[name](bench)
        finally:
            if options.json:
                options.json.write_text(json.dumps(bench.figures, indent=1))


if __name__ == "__main__":
    main()
