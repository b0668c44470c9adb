"""The HTTP bodies of an inference: JSON, then the tensors of the binary extension."""

import itertools
import json
import math
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from farm import wire
from farm.errors import BadInput
from farm.gateway import catalog, datatypes, relay
from farm.gateway.refusals import TooLarge
from farm.gateway.relay import Inference
from farm.tensors import Array

MAX_JSON_BYTES = 64 << 20  # parsed, it takes many times its size
_VALUES = {"b": list[bool], "i": list[int], "u": list[Annotated[int, Meta(ge=0)]], "f": list[float], "O": list[str]}


class _Input(Struct):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] | None = None
    data: list[Any] | None = None


class _Output(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(Struct):
    inputs: Annotated[list[_Input], Meta(max_length=wire.MAX_TENSORS)]
    outputs: Annotated[list[_Output], Meta(max_length=wire.MAX_TENSORS)] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


_decode, _encode = msgspec.json.Decoder(_Request).decode, msgspec.json.Encoder().encode


def read(model: str, version: str, body: bytes, json_bytes: int) -> Inference:
    if json_bytes > MAX_JSON_BYTES:
        raise TooLarge(f"got {json_bytes:,} bytes of JSON; the limit is {MAX_JSON_BYTES:,}. Send tensors as binary")
    request, view, end = _parse(body[:json_bytes]), memoryview(body), json_bytes
    inputs = []
    for tensor in request.inputs:
        name, parameters = tensor.name, tensor.parameters or {}
        if "binary_data_size" in parameters and tensor.data is None:
            start, end = end, end + relay.whole_number(parameters, "binary_data_size")
            inputs.append((name, datatypes.from_raw(name, tensor.datatype, tensor.shape, view[start:end])))
        elif "binary_data_size" not in parameters and tensor.data is not None:
            inputs.append((name, _from_json(tensor, tensor.data)))
        else:
            relay.refuse_shared_memory(parameters)
            raise BadInput(f"{name}: give either `data` or the parameter binary_data_size")
    if end != len(body):
        raise BadInput(f"the body has {len(body):,} bytes, and its JSON and binary_data_size add up to {end:,}")
    outputs = {output.name: output.parameters or {} for output in request.outputs or ()}
    return Inference(model, version, request.id or "", inputs, outputs, request.parameters or {})


def read_bare(model: catalog.Document, body: bytes) -> Inference:
    """A body with no JSON at all is the model's only input: one row of it, if the model is batched."""
    inputs = catalog.metadata(model)["inputs"]
    if len(inputs) != 1:
        raise BadInput(f"a body with no JSON suits a model with one input, and this one has {len(inputs)}")
    name, datatype, shape = inputs[0]["name"], inputs[0]["datatype"], inputs[0]["shape"]
    if datatype == "BYTES":
        array = datatypes.from_values(name, datatype, [1] * len(shape), [body])
    else:
        if shape.count(-1) > 1 and model["batching"]:
            shape[0] = 1
        if shape.count(-1) == 1:
            step = datatypes.dtype_of(name, datatype).itemsize * -math.prod(shape)
            shape[shape.index(-1)] = len(body) // max(step, 1)
        array = datatypes.from_raw(name, datatype, shape, body)
    return Inference(model["name"], "", "", [(name, array)], {}, {"binary_data_output": True})


def write(inference: Inference, arrays: list[tuple[str, Array]]) -> list[bytes | memoryview]:
    """The body's JSON, then each binary tensor."""
    all_binary = inference.parameters.get("binary_data_output", False)
    outputs, raws = [], []
    for name, array in arrays:
        output: dict[str, Any] = {"name": name, "datatype": datatypes.datatype_of(array), "shape": array.shape}
        if inference.outputs.get(name, {}).get("binary_data", all_binary):
            raws.append(datatypes.to_raw(array))
            output["parameters"] = {"binary_data_size": len(raws[-1])}
        else:
            output["data"] = _to_json(name, array)
        outputs.append(output)
    reply = {"model_name": inference.model, "model_version": catalog.VERSION, "outputs": outputs}
    if inference.id:
        reply["id"] = inference.id
    return [_encode(reply), *raws]


def _parse(text: bytes) -> _Request:
    try:
        if (encoding := json.detect_encoding(text)) != "utf-8":  # a file from Windows, sent with curl
            text = text.decode(encoding).encode()
        if b"NaN" in text or b"Infinity" in text:  # not JSON, but Triton and its clients write them
            request = json.loads(text)
            json.dumps(request, ensure_ascii=False).encode()  # json lets half a surrogate pair through
            return msgspec.convert(request, _Request)
        return _decode(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the body is not an inference request in JSON: {error}") from None


def _from_json(tensor: _Input, values: list[Any]) -> Array:
    name, kind = tensor.name, datatypes.dtype_of(tensor.name, tensor.datatype).kind
    try:
        while values and type(values[0]) is list:
            rows = msgspec.convert(values, list[list[Any]])
            if len(set(map(len, rows))) > 1:
                raise BadInput(f"{name}: the nested lists of `data` differ in length")
            values = list(itertools.chain.from_iterable(rows))
        values = msgspec.convert(values, _VALUES[kind])
    except msgspec.ValidationError as error:
        raise BadInput(f"{name}: `data` does not hold {tensor.datatype} values: {error}") from None
    if kind == "O":
        values = [value.encode() for value in values]
    return datatypes.from_values(name, tensor.datatype, tensor.shape, values)


def _to_json(name: str, array: Array) -> Any:
    values = array.ravel().tolist()
    if array.dtype.kind == "O":
        try:
            return [value if isinstance(value, str) else value.decode() for value in values]
        except UnicodeError:
            raise BadInput(f"{name}: its bytes are not UTF-8, so JSON cannot carry it. Ask for binary_data") from None
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        return msgspec.Raw(json.dumps(values))  # NaN and Infinity as Triton writes them; msgspec would write null
    return values
