"""What a loaded model takes and gives, and how its requests may be merged."""

import os
from collections.abc import Mapping, Sequence

from msgspec import Struct

from farm.config import DEFAULT_MAX_BATCH, ModelConfig, Padding
from farm.errors import SetupError

Shape = tuple[int, ...]  # as in farm.tensors, whose numpy the supervisor can do without
UNBOUNDED = 1 << 62
CHECKING = "checking how {} batches"  # a worker's note while it runs a model on test inputs
# The least and greatest shape of each input, as in a TensorRT optimization profile.
Profile = dict[str, tuple[Shape, Shape]]


class TensorSpec(Struct):
    name: str
    dtype: str | None = None  # None, here and for the shape: a Python model that takes anything
    shape: Shape | None = None  # -1 marks a dimension that varies
    optional: bool = False
    first_axis: str = ""  # what an ONNX file calls it
    per_row: bool = False  # an output whose first axis is the batch
    length_axes: tuple[int, ...] = ()  # an output's axes that grow with padding, and are trimmed back

    def __str__(self) -> str:
        shape = "" if self.shape is None else "[" + ", ".join("?" if n < 0 else str(n) for n in self.shape) + "]"
        return f"{self.name}: {self.dtype or 'any'}{shape}"


class Verdict(Struct):
    """What the load-time check found out."""

    batching: bool
    reason: str
    per_row: list[str] | None = None  # None leaves it to what the model's file declares
    length_axes: dict[str, tuple[int, ...]] = {}
    most_rows: int = UNBOUNDED  # of a slow model: the largest batch that there was time to check

    @classmethod
    def unknown(cls, cause: str) -> "Verdict":
        cure = 'Give real inputs with `sample = "FILE.npz"`, or decide with `batching = "on"` or `"off"`'
        return cls(False, f"the check told nothing: {cause}. {cure}")


class ModelInfo(Struct, kw_only=True):
    name: str
    version: str
    backend: str  # "tensorrt", "onnxruntime" or "python"
    runtime: str  # the library, its version and the precision, for people
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]  # empty for a Python model that does not declare them
    any_inputs: bool = False  # a Python model with **kwargs
    profiles: list[Profile] = []  # inputs that a profile leaves out are not limited
    max_batch: int = 1
    batching: bool = False
    batching_reason: str = ""
    padding: Padding | None = None
    max_queue: int = 0
    max_queue_bytes: int = 0
    retries: int = 0
    hang_seconds: float = 0

    @property
    def key(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def batch_bytes(self) -> int:
        """Merging copies rows. That is free on the way to a GPU; on a CPU it pays only while a batch stays in cache."""
        return 256 << 20 if self.backend == "tensorrt" else 4 << 20

    def adopt(self, verdict: Verdict) -> None:
        self.batching, self.batching_reason = verdict.batching, verdict.reason
        self.max_batch = min(self.max_batch, verdict.most_rows) if verdict.batching else 1
        for output in self.outputs:
            output.per_row = output.per_row if verdict.per_row is None else output.name in verdict.per_row
            output.length_axes = verdict.length_axes.get(output.name, ())

    def profiles_for(self, shapes: Mapping[str, Shape]) -> list[int]:
        """The indices of the profiles that hold these shapes."""
        return [index for index, profile in enumerate(self.profiles) if _holds(profile, shapes, 0)]

    def row_ranges(self, shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
        """The least and most rows of each profile that holds these shapes, their first axis aside."""
        return [
            (
                max((low[0] for low, _ in profile.values() if low), default=1),
                min((high[0] for _, high in profile.values() if high), default=UNBOUNDED),
            )
            for profile in self.profiles
            if _holds(profile, shapes, 1)
        ]


def _holds(profile: Profile, shapes: Mapping[str, Shape], first_axis: int) -> bool:
    return all(
        low[axis] <= shapes[name][axis] <= high[axis]
        for name, (low, high) in profile.items()
        if name in shapes
        for axis in range(first_axis, len(low))
    )


def describe_range(low: Sequence[int], high: Sequence[int]) -> str:
    """A shape range for people, such as [1..128, 3, 224, 224]."""
    sizes = (str(a) if a == b else "?" if b >= UNBOUNDED and a <= 1 else f"{a}..{b}" for a, b in zip(low, high))
    return "[" + ", ".join(sizes) + "]"


class Source(Struct):
    """A model as the supervisor hands it to workers."""

    name: str
    kind: str  # "onnx", "plan" or "python"
    version: str  # changes with the files and the settings
    digest: str  # changes with the files
    file: str  # a private copy, so that a restarted worker loads the same version
    config: ModelConfig
    verdict: Verdict | None = None  # once a worker has checked it

    @property
    def key(self) -> str:
        return f"{self.name}@{self.version}"

    def require_file(self) -> None:
        if not os.path.exists(self.file):
            raise SetupError(f"something has removed {self.file}, the farm's copy of it. Run `farm reload`")

    def describe(self, backend: str, runtime: str, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> ModelInfo:
        config = self.config
        return ModelInfo(
            name=self.name,
            version=self.version,
            backend=backend,
            runtime=runtime,
            inputs=inputs,
            outputs=outputs,
            max_batch=config.max_batch or DEFAULT_MAX_BATCH,
            padding=config.padding,
            max_queue=config.max_queue,
            max_queue_bytes=config.max_queue_mb << 20,
            retries=config.retries,
            hang_seconds=config.hang_seconds,
        )


class Assignment(Struct):
    """What one worker is to do."""

    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it
    sources: list[Source]
    threads: int
    neighbours: int  # workers that share its device, itself included
    lanes: int
    graphs: bool
    max_pinned_bytes: int
