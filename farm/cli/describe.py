"""Models and workers in words."""

from collections import Counter

import msgspec

from farm import address, logs
from farm.channel import Message
from farm.spec import ModelInfo, TensorSpec, describe_range


def printable(text: str) -> str:
    return logs.printable(text, kept="\n")


def infos(report: Message) -> list[ModelInfo]:
    return msgspec.convert(report["models"], list[ModelInfo])


def model(info: ModelInfo) -> str:
    lines = [f"{info.name}  (version {info.version}; {info.runtime})"]
    for spec in info.inputs:
        ranges = dict.fromkeys(describe_range(*profile[spec.name]) for profile in info.profiles if spec.name in profile)
        lines.append(f"  in   {spec.name}: {spec.dtype}{' or '.join(ranges)}" if ranges else f"  in   {spec}")
    lines += [f"  out  {spec}" for spec in info.outputs]
    batching = f"on, up to {info.max_batch} rows" if info.batching else "off"
    lines.append(f"  batching {batching}: {info.batching_reason}")
    if info.padding:
        lines.append(f"  axis {info.padding.axis} is padded to {sorted(info.padding.buckets)}, which changes no answer")
    return printable("\n".join(lines))


def devices(workers: list[Message]) -> str:
    def place(worker: Message) -> str:
        if worker["gpu"] is None:
            return f"the CPU, {_count(worker['threads'], 'thread')} each"
        return f"GPU {worker['gpu']} ({worker['device']}), {_count(worker['lanes'], 'lane')} each"

    serving = Counter((place(w), ", ".join(w["models"])) for w in workers if w["state"] == "ready")
    return "\n".join(f"{_count(count, 'worker')} on {where}: {names}" for (where, names), count in serving.items())


def banner(roster: Message, keys: str | None) -> str:
    models = infos(roster)
    first, where = models[0], roster["address"].replace("//*:", "//127.0.0.1:").replace("//0.0.0.0:", "//127.0.0.1:")
    arguments = [] if where == f"ipc://{address.user_folder()}/default" else [repr(where)]
    arguments += [f"keys={keys!r}"] if keys and where.startswith("tcp") else []
    examples = {spec.name: _example(first, spec) for spec in first.inputs if not spec.optional}
    inputs = "{" + ", ".join(f"{name!r}: {example}" for name, example in examples.items()) + "}"
    call = [*examples.values()] if len(examples) == 1 else [inputs]
    call += [f"model={first.name!r}"] if len(models) > 1 else []
    return "\n".join(
        [
            *map(model, models),
            "",
            devices(roster["workers"]),
            *dict.fromkeys(line for service in roster["services"] for line in service["serves"]),
            f"Ready at {roster['address']}. Try:",
            "  import numpy as np; from farm import FarmClient",
            f"  FarmClient({', '.join(arguments)}).infer({', '.join(call)})",
        ]
    )


def _example(info: ModelInfo, spec: TensorSpec) -> str:
    if spec.dtype in ("str", "bytes"):
        text = "'text'" if spec.dtype == "str" else "b'data'"
        return "[" * len(spec.shape or ()) + text + "]" * len(spec.shape or ())
    declared = (1, 4) if spec.shape is None else spec.shape
    low, high = info.profiles[0].get(spec.name, ([0] * len(declared), [64] * len(declared)))
    shape = [
        n if n >= 0 else min(max(a, 64 if axis else 1), b) for axis, (n, a, b) in enumerate(zip(declared, low, high))
    ]
    return f"np.ones({tuple(shape)}, {spec.dtype or 'float32'!r})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
