"""Checks a request's form against its model, and works out how such requests run. Done once per distinct form."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from farm import tensors, wire
from farm.errors import BadInput, UnknownModel, did_you_mean
from farm.spec import ModelInfo, TensorSpec, describe_range
from farm.tensors import Shape

_USUAL_PARTS = 64
_MAX_PARTS = 1 << 16
_MAX_ROUTES = 8192

_Shape = Annotated[tuple[Annotated[int, Meta(ge=0, lt=1 << 40)], ...], Meta(max_length=wire.MAX_DIMENSIONS)]


class Tensor(Struct, array_like=True):
    name: str
    dtype: str
    shape: _Shape


class Form(Struct, array_like=True):
    model: str | None
    inputs: Annotated[list[Tensor], Meta(max_length=wire.MAX_TENSORS)]
    outputs: list[str] | None = None
    via: str | None = None  # FARM/WORKER/MODEL, if a Python model is calling


class Route(Struct, eq=False):
    model: ModelInfo
    inputs: list[Tensor]  # named, and with the batch axis
    sizes: list[int]  # bytes per input, -1 for text
    size: int
    rows: int
    group: Hashable  # requests may share a batch if this is equal
    limit: int  # rows to a batch; 0 for a request that runs by itself
    parts: list[tuple[int, int, bytes]]  # first row, end row, and the layout that tells a worker what it gets
    doubtful: list[tuple[int, str]]  # inputs whose cast depends on their values, and the type they need
    key: str  # the model's, worked out once
    lineup: "Routes"
    via: str  # the worker of this farm that is calling, if any


class Routes:
    """Those to one line-up of model versions. A Python model's calls stay in the line-up that took its request."""

    def __init__(self, infos: Iterable[ModelInfo], farm_id: str) -> None:
        self.known: dict[bytes, Route] = {}
        self.models = {info.name: info for info in infos}
        self.keys = {info.key for info in self.models.values()}
        self.callees: dict[str, set[str]] = {}  # by key: all that a model has been seen to call, directly or not
        self._farm_id = farm_id

    def worker_of(self, form: bytes) -> str:
        """The worker of this farm whose Python model sent the form, if any."""
        if route := self.known.get(form):
            return route.via
        return self._via(_parse(form))[0] if self._farm_id.encode() in form else ""  # spares most forms a second parse

    def model_of(self, form: bytes) -> str:
        """The served model that a refused form was meant for, if any."""
        if route := self.known.get(form):
            return route.model.name
        try:
            return self._find(_parse(form).model).name
        except BadInput:
            return ""

    def add(self, encoded: bytes) -> Route:
        form = _parse(encoded)
        model = self._find(form.model)
        worker, caller = self._via(form)
        if caller in self.models:
            self._note_call(self.models[caller], model)
        route = _route(model, form, self, worker)
        if len(self.known) >= _MAX_ROUTES:
            self.known.clear()
        if len(route.parts) <= _USUAL_PARTS:
            self.known[encoded] = route
        return route

    def _via(self, form: Form) -> tuple[str, str]:
        farm_id, _, rest = (form.via or "").partition("/")
        worker, _, model = rest.partition("/")
        return (worker, model) if farm_id == self._farm_id else ("", "")

    def _find(self, name: str | None) -> ModelInfo:
        if name is None and len(self.models) == 1:
            name = next(iter(self.models))
        if name is None:
            raise BadInput(f"this farm serves several models; pass model= one of {list(self.models)}")
        if name not in self.models:
            served = list(self.models)
            raise UnknownModel(f"no model named {name[:200]!r}; this farm serves {served}.{did_you_mean(name, served)}")
        return self.models[name]

    def _note_call(self, caller: ModelInfo, called: ModelInfo) -> None:
        reached = {called.key, *self.callees.get(called.key, ())}
        if caller.key in reached:
            raise BadInput(
                f"model {caller.name!r} calls {called.name!r}, which leads back to {caller.name!r}. Their workers "
                "would end up waiting for each other: call that code directly, or serve it under a second name"
            )
        self.callees.setdefault(caller.key, set())
        for key, callees in self.callees.items():
            if key == caller.key or caller.key in callees:
                callees |= reached


def _parse(encoded: bytes) -> Form:
    try:
        return msgspec.msgpack.decode(encoded, type=Form)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        limits = f"up to {wire.MAX_TENSORS} named tensors of up to {wire.MAX_DIMENSIONS} dimensions"
        raise BadInput(f"cannot read the request's form ({error}); it may describe {limits}") from None


def _route(model: ModelInfo, form: Form, lineup: Routes, via: str) -> Route:
    inputs = form.inputs
    specs = _match_names(model, inputs)
    wanted = _match_outputs(model, form.outputs)
    for tensor, spec in zip(inputs, specs):
        _check_dtype(tensor, spec)
    sizes = [tensors.byte_size(tensor.dtype, tensor.shape) for tensor in inputs]
    size = sum(max(size, 0) for size in sizes)
    # Zeros aside: numpy refuses even an empty array whose other dimensions are absurd.
    if size > wire.MAX_REQUEST_BYTES or any(math.prod(filter(None, t.shape)) > wire.MAX_REQUEST_BYTES for t in inputs):
        shapes_given = [list(tensor.shape) for tensor in inputs]
        raise BadInput(f"got shapes {shapes_given}; a request may hold {wire.MAX_REQUEST_BYTES:,} bytes")
    given = {tensor.name: tensor.shape for tensor in inputs}
    lone = _is_lone_sample(model, inputs, specs)
    if lone:
        inputs = [Tensor(tensor.name, tensor.dtype, (1, *tensor.shape)) for tensor in inputs]
    shapes = {tensor.name: tensor.shape for tensor in inputs}
    for spec in specs:
        _check_shape(model, spec, shapes[spec.name], given[spec.name])
    length = _pad(model, shapes)
    doubtful = [
        (index, spec.dtype)
        for index, (tensor, spec) in enumerate(zip(inputs, specs))
        if spec.dtype and tensors.may_lose_values(tensor.dtype, spec.dtype)
    ]

    def layout(rows: int | None) -> bytes:
        described = [(t.name, t.dtype, t.shape if rows is None else (rows, *t.shape[1:])) for t in inputs]
        return msgspec.msgpack.encode((described, wanted, lone, length))

    apart = id(lineup) if model.backend == "python" else None  # a batch's own calls can go to only one line-up
    if not model.batching:
        if not model.profiles_for(shapes):
            raise _no_profile(model, shapes, given)
        return Route(model, inputs, sizes, size, 1, apart, 0, [(0, 1, layout(None))], doubtful, model.key, lineup, via)
    rows = _count_rows(shapes)
    most = max((high for _, high in model.row_ranges(shapes)), default=0)
    if not most:
        raise _no_profile(model, shapes, given)
    limit = max(1, min(most, model.max_batch, model.batch_bytes * rows // max(size, 1)))
    if all(low == high for low, high in model.row_ranges(shapes)):
        limit = most  # a fixed batch costs the same however empty it is
    step = min(most, max(limit, -(-rows // _USUAL_PARTS)))
    if rows > step * _MAX_PARTS:
        raise BadInput(f"got {rows:,} rows; a request to {model.name!r} may hold {step * _MAX_PARTS:,}")
    layouts = {count: layout(count) for count in (step, rows % step)}
    parts = [(start, min(start + step, rows), layouts[min(step, rows - start)]) for start in range(0, rows, step)]
    group = sorted((t.name, spec.dtype or t.dtype, shapes[t.name][1:]) for t, spec in zip(inputs, specs))
    packed = msgspec.msgpack.encode((group, apart))  # bytes rather than a tuple, since they remember their hash
    return Route(model, inputs, sizes, size, rows, packed, limit, parts, doubtful, model.key, lineup, via)


def _match_names(model: ModelInfo, inputs: list[Tensor]) -> list[TensorSpec]:
    specs = {spec.name: spec for spec in model.inputs}
    required = [spec.name for spec in model.inputs if not spec.optional]
    expected = f"model {model.name!r} takes {', '.join(map(str, model.inputs)) or 'no named inputs'}"
    if len(inputs) == 1 and not inputs[0].name:
        if len(required) > 1 or not (specs or model.any_inputs):
            raise BadInput(f"got one unnamed array, but {expected}. Pass a dict of arrays by name")
        inputs[0].name = next(iter(required or specs), "input")
    names = [tensor.name for tensor in inputs]
    for name in names:
        if name not in specs and not model.any_inputs:
            raise BadInput(f"got an input named {name[:200]!r}, but {expected}.{did_you_mean(name, specs)}")
    if len(set(names)) < len(names):
        raise BadInput(f"got the inputs {names}; each name may appear once")
    if missing := [name for name in required if name not in names]:
        raise BadInput(f"got the inputs {names}, but {expected}. Add {', '.join(missing)}")
    return [specs.get(name) or TensorSpec(name) for name in names]


def _match_outputs(model: ModelInfo, wanted: list[str] | None) -> list[str] | None:
    names = [spec.name for spec in model.outputs]
    if wanted == []:
        raise BadInput("got outputs=[]; name at least one, or leave it out to get them all")
    for name in wanted or ():
        if names and name not in names:
            raise BadInput(f"no output named {name[:200]!r}; {model.name!r} gives {names}.{did_you_mean(name, names)}")
    return list(dict.fromkeys(wanted)) if wanted else None


def _check_dtype(tensor: Tensor, spec: TensorSpec) -> None:
    if tensor.dtype not in tensors.NUMERIC and tensor.dtype not in tensors.TEXT:
        carried = ", ".join([*tensors.NUMERIC, *tensors.TEXT])
        raise BadInput(f"{spec.name}: got dtype {tensor.dtype[:50]!r}; the farm carries {carried}")
    if spec.dtype and (tensor.dtype in tensors.TEXT) != (spec.dtype in tensors.TEXT) and 0 not in tensor.shape:
        cure = "Pass text" if spec.dtype in tensors.TEXT else "Decode or tokenize it first, or in a Python model"
        raise BadInput(f"{spec.name}: got {tensor.dtype}, the model takes {spec.dtype}. {cure}")


def _is_lone_sample(model: ModelInfo, inputs: list[Tensor], specs: list[TensorSpec]) -> bool:
    """Whether the request is one sample that lacks its batch axis."""

    def lacks_axis(tensor: Tensor, spec: TensorSpec) -> bool:
        if spec.shape is None:
            return model.batching and not tensor.shape
        return len(tensor.shape) == len(spec.shape) - 1 and (model.batching or spec.shape[0] in (-1, 1))

    return bool(inputs) and all(map(lacks_axis, inputs, specs))


def _check_shape(model: ModelInfo, spec: TensorSpec, shape: Shape, given: Shape) -> None:
    if spec.shape is None:
        return
    expected = (-1, *spec.shape[1:]) if model.batching else spec.shape

    def fits(candidate: Shape) -> bool:
        return len(candidate) == len(expected) and all(want in (-1, got) for got, want in zip(candidate, expected))

    if fits(shape):
        return
    cure = ""
    if len(shape) >= 4 and fits((shape[0], shape[-1], *shape[1:-1])):
        cure = ". That looks channels-last, and the model is channels-first: use np.moveaxis(x, -1, -3)"
    elif len(shape) >= 4 and fits((shape[0], *shape[2:], shape[1])):
        cure = ". That looks channels-first, and the model is channels-last: use np.moveaxis(x, -3, -1)"
    elif fits((*given, 1)):
        cure = ". It lacks a last axis of length 1: use x[..., None]"
    elif len(shape) == len(expected) - 1 and fits((1, *shape)):
        cure = ". Give the batch axis on every input or on none"
    elif len(shape) > len(expected) and 1 in shape:
        cure = ". Drop the extra axis of length 1"
    elif fits((*expected[:1], *shape[1:])):
        cure = f". Its rows are never split or padded, because {model.batching_reason}"
    elif len(shape) == len(expected):
        cure = ". Resize or crop it to fit"
    raise BadInput(f"{spec.name}: got shape {list(given)}, model {model.name!r} takes {spec}{cure}")


def _pad(model: ModelInfo, shapes: dict[str, Shape]) -> tuple[int, int] | None:
    """Change `shapes` to what the model will see. Returns the length before and after, if that differs."""
    if not (rule := model.padding):
        return None
    if short := [name for name in rule.fill if name in shapes and len(shapes[name]) <= rule.axis]:
        raise BadInput(f"{short[0]}: got shape {list(shapes[short[0]])}, but it is padded along axis {rule.axis}")
    lengths = {name: shapes[name][rule.axis] for name in rule.fill if name in shapes}
    if not lengths:
        return None
    if len(set(lengths.values())) > 1:
        raise BadInput(f"the inputs must be equally long on axis {rule.axis}; got {lengths}")
    length = next(iter(lengths.values()))
    if not length:
        raise BadInput(f"the inputs are empty on axis {rule.axis}")
    bucket = rule.bucket(length)
    for name in lengths:
        shapes[name] = (*shapes[name][: rule.axis], bucket, *shapes[name][rule.axis + 1 :])
    return (length, bucket) if bucket > length else None


def _count_rows(shapes: Mapping[str, Shape]) -> int:
    counts = {shape[:1] for shape in shapes.values()}
    got = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    if len(counts) != 1 or counts == {()}:
        raise BadInput(
            f"every input needs the same number of rows on its first axis; got {got or 'no input'}. "
            'Repeat a shared input for each row, or serve the model with batching = "off"'
        )
    if counts == {(0,)}:
        raise BadInput(f"the request has zero rows (got {got}); send at least one")
    return counts.pop()[0]


def _no_profile(model: ModelInfo, shapes: Mapping[str, Shape], given: Mapping[str, Shape]) -> BadInput:
    got = ", ".join(f"{name} {list(shape)}" for name, shape in given.items())
    filled = {name: tuple(n or 1 for n in shape) for name, shape in shapes.items()}
    if filled != shapes and (model.row_ranges(filled) if model.batching else model.profiles_for(filled)):
        return BadInput(f"got {got}, but model {model.name!r} takes no empty axis there")
    takes = " or ".join(
        ", ".join(f"{name} {describe_range(*bounds)}" for name, bounds in profile.items()) for profile in model.profiles
    )
    why = "" if model.batching else f" Its rows are never split, because {model.batching_reason}."
    return BadInput(
        f"got {got}, but model {model.name!r} takes {takes}.{why} Resize the input, or serve a wider range (`shapes`)"
    )
