"""Gets a model's engine: from its own file, from the cache, or by building it."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from farm.errors import SetupError
from farm.spec import ModelInfo, Source, TensorSpec
from farm.worker.gpu import cache, library, plans

_PRECISIONS = {"model": "the model's own precision, TF32 on", "fp32": "FP32, TF32 off", "fp16": "FP16"}


def load(
    source: Source, gpu_name: str, architecture: str, report: Callable[[str], None]
) -> tuple[Any, ModelInfo, Path]:
    """The engine, what it takes, and the file that it came from."""
    library.load_plugins(source.config.plugins)
    if source.kind == "plan":
        source.require_file()
        file = Path(source.config.path)
        notes, engine = None, plans.deserialize(plans.read(Path(source.file))[1], gpu_name)
    else:
        platform = f"{gpu_name} {architecture} {library.VERSION}"
        file = cache.engine_file(source, platform)
        notes, engine = _cached(source, file, gpu_name, platform, report)
    inputs, outputs = plans.tensor_specs(engine)
    profiles = plans.profiles(engine, inputs)
    # Callers see the ONNX file's types and order, whatever the engine has made of them.
    declared = {spec.name: spec for spec in msgspec.convert(notes["tensors"] if notes else [], list[TensorSpec])}
    order = {name: index for index, name in enumerate(declared)}
    for spec in (*inputs, *outputs):
        known = declared.get(spec.name)
        spec.dtype = known.dtype if known else spec.dtype
        spec.first_axis = known.first_axis if known else ""
        spec.per_row = known.per_row if known else spec in outputs and (spec.shape or ())[:1] == (1,)
    for specs in (inputs, outputs):
        specs.sort(key=lambda spec: order.get(spec.name, 0))
    precision = _PRECISIONS[str(source.config.precision)] if notes else "the precision it was built with"
    info = source.describe("tensorrt", f"TensorRT {library.VERSION}, {precision}", inputs, outputs)
    info.profiles = profiles
    if not source.config.max_batch:
        info.max_batch = max(high for _, high in info.row_ranges({}))
    return engine, info, file


def _cached(source: Source, file: Path, gpu_name: str, platform: str, report: Callable[[str], None]) -> tuple[Any, Any]:
    def read() -> tuple[Any, Any]:
        notes, plan = plans.read(file)
        return notes, plans.deserialize(plan, gpu_name)

    with contextlib.suppress(OSError, SetupError):
        return read()
    with cache.locked(file, lambda: report(f"waiting for another process to build the engine for {source.name}")):
        try:
            return read()  # built meanwhile, unless it is damaged
        except (OSError, SetupError) as error:
            if isinstance(error, plans.OutOfMemory):
                raise
        from farm.worker.gpu.build import build

        source.require_file()
        report(f"building the TensorRT engine for {source.name}; this takes minutes, once")
        timings = cache.timings_file(platform)
        plan, inputs, outputs, grown = build(source, timings.read_bytes() if timings.exists() else b"")
        cache.write(file, plans.with_notes({"tensors": msgspec.to_builtins(inputs + outputs)}, plan))
        with contextlib.suppress(SetupError), cache.locked(timings, lambda: None):  # they only speed up later builds
            cache.write(timings, grown)
    return read()
