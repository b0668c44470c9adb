"""How requests of one layout are read and answered. The same few layouts recur, so each is worked out once."""

from typing import NamedTuple

import msgspec
from msgspec import Struct

from farm import tensors, wire
from farm.errors import BadInput
from farm.spec import ModelInfo
from farm.tensors import Shape
from farm.worker.padding import trim_axes
from farm.worker.runner import Outputs

_MAX_RECIPES = 8192
Kinds = list[tuple[str, str, Shape]]  # of a batch's outputs: name, type, and shape apart from any batch axis


class Layout(Struct, array_like=True):
    inputs: list[tuple[str, str, Shape]]
    wanted: list[str] | None
    lone: bool  # it came without a batch axis, and goes back without one
    lengths: tuple[int, int] | None  # before and after padding


class Input(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    small: bool  # numbers, too few for a frame
    cast_to: str | None
    fill: float | None  # what it is padded with


class Output(NamedTuple):
    name: str
    trimmed: tuple[int, ...]  # the axes that padding has lengthened
    size: int  # bytes for each item
    small: bool


class Recipe:
    def __init__(self, info: ModelInfo, layout: Layout) -> None:
        self._info = info
        self.layout = layout
        self.rows = layout.inputs[0][2][0] if info.batching else 0
        self.inputs = [self._input(*described) for described in layout.inputs]
        self._kinds: Kinds | None = None

    def reply(self, outputs: Outputs, kinds: Kinds) -> tuple[bytes, list[Output]]:
        """The form of one item's result, and where its tensors come from."""
        if kinds != self._kinds:
            self._reply, self._kinds = self._describe(outputs, {name: dtype for name, dtype, _ in kinds}), kinds
        return self._reply

    def _input(self, name: str, dtype: str, shape: Shape) -> Input:
        info = self._info
        cast_to = next((spec.dtype for spec in info.inputs if spec.name == name and spec.dtype != dtype), None)
        fill = info.padding.fill.get(name) if info.padding and self.layout.lengths else None
        return Input(name, dtype, shape, _is_small(dtype, shape), cast_to, fill)

    def _describe(self, outputs: Outputs, dtypes: dict[str, str]) -> tuple[bytes, list[Output]]:
        info, layout = self._info, self.layout
        specs = {spec.name: spec for spec in info.outputs}
        described, sources = [], []
        for name in layout.wanted or outputs:
            if name not in outputs:
                raise BadInput(f"no output named {name!r}; model {info.name!r} gave {list(outputs)}")
            array = outputs[name][: self.rows] if info.batching else outputs[name]
            trimmed: tuple[int, ...] = ()
            if layout.lengths and name in specs:
                array = trim_axes(array, trimmed := specs[name].length_axes, layout.lengths[0])
            shape = array.shape
            if layout.lone and shape[:1] == (1,) and (info.batching or (name in specs and specs[name].per_row)):
                shape = shape[1:]
            described.append((name, dtypes[name], shape))
            sources.append(Output(name, trimmed, array.nbytes, _is_small(dtypes[name], shape)))
        return msgspec.msgpack.encode(described), sources


class Recipes(dict[bytes, Recipe]):
    """One model's, by encoded layout."""

    def __init__(self, info: ModelInfo) -> None:
        self.info = info

    def __missing__(self, encoded: bytes) -> Recipe:
        if len(self) >= _MAX_RECIPES:
            self.clear()
        recipe = self[encoded] = Recipe(self.info, msgspec.msgpack.decode(encoded, type=Layout))
        return recipe


def _is_small(dtype: str, shape: Shape) -> bool:
    return 0 <= tensors.byte_size(dtype, shape) < wire.LARGE_BYTES
