"""The gRPC messages of an inference."""

from typing import Any

from tritonclient.grpc import service_pb2

from farm import wire
from farm.errors import BadInput
from farm.gateway import catalog, datatypes, relay
from farm.gateway.refusals import TooLarge
from farm.gateway.relay import Inference
from farm.tensors import Array

_MAX_REPLY_BYTES = 2047 << 20
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def read(request: service_pb2.ModelInferRequest) -> Inference:
    tensors, raws = request.inputs, request.raw_input_contents
    if max(len(tensors), len(request.outputs)) > wire.MAX_TENSORS:
        raise BadInput(f"a request may name {wire.MAX_TENSORS} inputs and as many outputs")
    if len(raws) == len(tensors):
        inputs = [(t.name, datatypes.from_raw(t.name, t.datatype, t.shape[:], raw)) for t, raw in zip(tensors, raws)]
    else:
        for tensor in tensors:
            relay.refuse_shared_memory(tensor.parameters)
        if raws:
            raise BadInput(f"got {len(raws)} raw_input_contents for {len(tensors)} inputs; give one each, or none")
        inputs = [(tensor.name, _from_contents(tensor)) for tensor in tensors]
    outputs = {output.name: _parameters(output.parameters) for output in request.outputs}
    parameters = _parameters(request.parameters)
    return Inference(request.model_name, request.model_version, request.id, inputs, outputs, parameters)


def write(inference: Inference, arrays: list[tuple[str, Array]], reply: service_pb2.ModelInferResponse) -> None:
    """Always raw, since tritonclient reads no typed contents."""
    reply.model_name, reply.model_version, reply.id = inference.model, catalog.VERSION, inference.id
    room = _MAX_REPLY_BYTES
    for name, array in arrays:
        if (room := room - len(raw := datatypes.to_raw(array))) < 0:
            raise TooLarge(
                f"the reply is past gRPC's limit of {_MAX_REPLY_BYTES:,} bytes. Use HTTP, or send fewer rows"
            )
        reply.outputs.add(name=name, datatype=datatypes.datatype_of(array), shape=array.shape)
        reply.raw_output_contents.append(bytes(raw))


def _from_contents(tensor: Any) -> Array:
    datatypes.dtype_of(tensor.name, tensor.datatype)
    if tensor.datatype not in _CONTENTS:
        raise BadInput(f"{tensor.name}: send {tensor.datatype} in raw_input_contents")
    values = getattr(tensor.contents, _CONTENTS[tensor.datatype])
    return datatypes.from_values(tensor.name, tensor.datatype, tensor.shape[:], values)


def _parameters(given: Any) -> dict[str, Any]:
    if not given:
        return {}
    return {key: value for key, parameter in given.items() for _, value in parameter.ListFields()}
