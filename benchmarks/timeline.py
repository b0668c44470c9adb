"""Where a lone request's time goes, from the call to its result: medians of clock readings in each process.

python benchmarks/timeline.py A|B|resnet    # peers/workloads.py's A and B on the CPU, or ResNet-50 on a GPU
"""

import mmap
import os
import sys
import tempfile
from pathlib import Path
from time import monotonic

from farm import wire

HERE = Path(__file__).resolve().parent
STAGES = (
    *("client: capture the input", "client: send", "message to the broker", "broker: check and schedule"),
    *("message to the worker", "worker: gather", "model, with its copies", "worker: deal out"),
    *("message to the broker", "broker: answer", "message to the client", "client: read the result"),
)
SECONDS = 2


def shared_marks():
    """When each stage began."""
    with open(os.environ["TIMELINE"], "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def mark(owner, name, stage, on_return=False):
    function, marks = getattr(owner, name), shared_marks()

    def before(*arguments):
        marks[stage] = monotonic()
        return function(*arguments)

    def after(*arguments):
        function(*arguments)
        marks[stage] = monotonic()

    setattr(owner, name, after if on_return else before)


def mark_child():
    """Each of the farm's processes calls this as it starts."""
    if "farm.broker.loop" in sys.orig_argv:
        from farm.broker.loop import Broker, Port

        mark(Broker, "_read_clients", 3)
        mark(Broker, "_tell", 4)
        mark(Broker, "_read_workers", 9)
        mark(Port, "send", 10)
    elif "farm.worker.main" in sys.orig_argv:
        from farm.worker.batch import Gathered

        mark(wire, "receive", 5)
        mark(Gathered, "__init__", 6, on_return=True)
        mark(Gathered, "scatter", 7)
        mark(wire, "send", 8)


def main(workload):
    import networks
    import numpy as np

    from farm import Farm
    from farm.client.codec import Codec

    if workload == "resnet":
        farm = Farm(networks.cached(networks.resnet50), gpus="0", precision="fp16")
    else:
        model = f"{HERE}/peers/workloads.py:{ {'A': 'double', 'B': 'channel_means'}[workload] }"
        farm = Farm(model, gpus="none", procs=2, batching=workload == "A")
    inputs = np.random.default_rng(0).random((16, 1, 16) if workload == "A" else (16, 1, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text("import timeline; timeline.mark_child()")
        Path(folder, "marks").write_bytes(bytes(8 * (len(STAGES) + 1)))
        os.environ.update(TIMELINE=f"{folder}/marks", PYTHONPATH=f"{folder}:{HERE}")
        mark(Codec, "fill", 1, on_return=True)
        mark(wire, "send", 2)
        mark(wire, "receive", 11)
        with farm, farm.client() as client:
            marks, rows, stop = shared_marks(), [], monotonic() + SECONDS
            while monotonic() < stop:
                marks[0] = monotonic()
                client.infer(inputs[len(rows) % len(inputs)])
                marks[-1] = monotonic()
                rows.append(marks.tolist())
    times = np.array(rows) * 1e6
    for stage, microseconds in zip(STAGES, np.median(np.diff(times), 0)):
        print(f"{stage:<30}{microseconds:7.0f} µs")
    print(f"{'all':<30}{np.median(times[:, -1] - times[:, 0]):7.0f} µs")


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] in (["A"], ["B"], ["resnet"]) else sys.exit(__doc__)
