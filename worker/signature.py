"""Reads an ONNX file's inputs and outputs, and applies the user's shape ranges to them."""

from typing import Any

import numpy as np

from farm import tensors, wire
from farm.errors import SetupError, did_you_mean
from farm.spec import Source, TensorSpec


def read_onnx(source: Source) -> tuple[Any, list[TensorSpec], list[TensorSpec]]:
    """The model without its external weights, its inputs and its outputs."""
    import onnx

    try:
        model = onnx.load(source.file, format="protobuf", load_external_data=False)
    except Exception as error:
        raise not_onnx(source, error) from None
    graph = model.graph
    if not graph.output:
        raise not_onnx(source, "it has no outputs")
    constants = {tensor.name for tensor in graph.initializer}
    given = [value for value in graph.input if value.name not in constants]
    inputs, outputs = [_spec(source, value) for value in given], [_spec(source, value) for value in graph.output]
    if len(inputs) > wire.MAX_TENSORS:
        raise SetupError(
            f"{source.config.path} has {len(inputs):,} inputs, and a request holds up to {wire.MAX_TENSORS:,}. "
            "Export it with its columns joined in one tensor"
        )
    batch_names = {_first_axis(value) for value in given}
    for spec, value in zip(outputs, graph.output):
        spec.per_row = bool(spec.shape) and _first_axis(value) in batch_names - {""}
    check_shape_names(source, inputs)
    for spec in inputs:
        if spec.shape is None and spec.name in source.config.shapes:
            spec.shape = (-1,) * len(source.config.shapes[spec.name].max)
    return model, inputs, outputs


def not_onnx(source: Source, cause: object) -> SetupError:
    return SetupError(
        f"{source.config.path} is not a usable ONNX model: {cause}. Export it again; if it came from Git LFS or a "
        "download, fetch it whole"
    )


def check_shape_names(source: Source, inputs: list[TensorSpec]) -> None:
    names = [spec.name for spec in inputs]
    for name in source.config.shapes:
        if name not in names:
            raise SetupError(f"`shapes` names {name!r}, but the model's inputs are {names}.{did_you_mean(name, names)}")


def given_range(source: Source, spec: TensorSpec) -> tuple[tensors.Shape, ...] | None:
    """The least, usual and greatest shape that the user has set for an input."""
    if (limits := source.config.shapes.get(spec.name)) is None:
        return None
    shape = spec.shape or ()
    if len(limits.min) != len(shape) or any(
        n >= 0 and not n == a == b for n, a, b in zip(shape, limits.min, limits.max)
    ):
        raise SetupError(
            f"`shapes` gives {list(limits.min)} to {list(limits.max)}, which does not fit {spec}. "
            "Give every dimension, and keep those that the model fixes"
        )
    usual = limits.opt or tuple((low + high + 1) // 2 for low, high in zip(limits.min, limits.max))
    return limits.min, usual, limits.max


def _first_axis(value: Any) -> Any:
    dims = value.type.tensor_type.shape.dim
    return (dims[0].dim_param or dims[0].dim_value or "") if dims else ""


def _spec(source: Source, value: Any) -> TensorSpec:
    import onnx

    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        raise SetupError(
            f"{value.name!r} of {source.config.path} is a {str(kind).removesuffix('_type')}, and the farm carries only "
            "tensors. Export the model with tensors there (for skl2onnx: options={'zipmap': False})"
        )
    tensor = value.type.tensor_type
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)).name if tensor.elem_type else "undefined"
    if dtype != "object" and dtype not in tensors.NUMERIC:
        raise SetupError(
            f"{value.name!r} of {source.config.path} is {dtype}, which the farm does not carry. "
            "Export the model with a Cast to a numpy type, such as float32, at that tensor"
        )
    shape = tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    dtype, first_axis = "str" if dtype == "object" else dtype, str(_first_axis(value))
    return TensorSpec(value.name, dtype, shape if tensor.HasField("shape") else None, first_axis=first_axis)
