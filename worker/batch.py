"""Gathers a batch's requests into columns for a back end, and deals its outputs back out.

Requests of one layout are handled together, as a *run*, so the cost per request is little more than a slice.
"""

from typing import Any

import numpy as np
from msgspec import Struct

from farm import tensors, wire
from farm.errors import ModelError
from farm.tensors import Array
from farm.worker.mappings import Mappings
from farm.worker.padding import pad_axis, trim_axes
from farm.worker.recipes import Input, Kinds, Recipe, Recipes
from farm.worker.runner import Outputs


class Item(Struct, array_like=True, gc=False):
    """One request, or one part of a split one."""

    layout: bytes
    data: list[Any]
    owner: int
    out: tuple[int, int, int] | None  # segment, offset, size
    deadline: float
    index: int = 0  # its place in the batch


class Gathered:
    """Items that run together."""

    def __init__(self, recipes: Recipes, items: list[Item], mappings: Mappings) -> None:
        self._info = recipes.info
        self._mappings = mappings
        self._runs: dict[Recipe, list[Item]] = {}
        for item in items:
            self._runs.setdefault(recipes[item.layout], []).append(item)
        self.columns: dict[str, list[Array]] = {}
        rows = 0
        wanted: dict[str, None] | None = {}
        for recipe, run in self._runs.items():
            for position, tensor in enumerate(recipe.inputs):
                self.columns.setdefault(tensor.name, []).extend(self._read(recipe, run, position, tensor))
            rows += recipe.rows * len(run)
            names = recipe.layout.wanted
            wanted = None if wanted is None or names is None else wanted | dict.fromkeys(names)
        self.rows = rows or 1
        self.wanted = None if wanted is None else list(wanted)

    def scatter(self, outputs: Outputs, pad: int, results: list[Any], frames: dict[int, list[Any]]) -> None:
        """Put each item's result, and any frames for it, at its index. Nothing there refers to `outputs`."""
        batching = self._info.batching
        kinds: Kinds = []
        for name, array in outputs.items():
            shape = array.shape
            if batching and shape[:1] != (self.rows + pad,):
                raise ModelError(
                    f"model {self._info.name!r} is batched, but gave {name!r} of shape {list(shape)} for "
                    f'{self.rows + pad} rows. Give one row of output per row of input, or set batching = "off"'
                )
            kinds.append((name, tensors.to_array(array, name)[1], shape[1:] if batching else shape))
        start = 0
        for recipe, run in self._runs.items():
            form, sources = recipe.reply(outputs, kinds)
            rows, count = recipe.rows, len(run)
            stop, room = start + rows * count, 0
            data = []
            for name, trimmed, size, small in sources:
                array = outputs[name][start:stop] if batching else outputs[name]
                if trimmed and recipe.layout.lengths:
                    array = trim_axes(array, trimmed, recipe.layout.lengths[0])
                if small:
                    blob = array.tobytes()
                    data.append([blob[i * size : (i + 1) * size] for i in range(count)] if count > 1 else [blob])
                else:
                    shares = [array[i * rows : (i + 1) * rows] for i in range(count)] if batching else [array]
                    data.append([self._write(item, share, room, frames) for item, share in zip(run, shares)])
                    room += -(-size // 16) * 16
            for item, entries in zip(run, zip(*data) if data else [()] * count):
                results[item.index] = (form, entries)
            start = stop

    def _read(self, recipe: Recipe, run: list[Item], position: int, tensor: Input) -> list[Array]:
        """One input of every item, as the model takes it: a single array if they are small, else each where it lies."""
        name, dtype, shape, small, cast_to, fill = tensor
        read, chunks = tensors.from_buffer, []
        if small and len(run) > 1 and list not in map(type, data := [item.data[position] for item in run]):
            chunks.append(read(b"".join(data), dtype, (shape[0] * len(run), *shape[1:])))
        else:
            for item in run:
                if type(datum := item.data[position]) is list:
                    chunks.append(read(self._mappings[item.owner, datum[0]], dtype, shape, datum[1]))
                else:
                    chunks.append(read(datum, dtype, shape))
        if cast_to:
            chunks = [tensors.cast(chunk, dtype, cast_to, name) for chunk in chunks]
        if fill is not None and (rule := self._info.padding) and (lengths := recipe.layout.lengths):
            chunks = [pad_axis(chunk, rule.axis, lengths[1], fill) for chunk in chunks]
        return chunks

    def _write(self, item: Item, array: Array, used: int, frames: dict[int, list[Any]]) -> wire.Datum:
        """Large outputs go straight to the client's shared memory if it has offered enough, else as frames."""
        if item.out is not None and array.dtype.kind != "O" and used + array.nbytes <= item.out[2]:
            segment, offset = item.out[0], item.out[1] + used
            np.ndarray(array.shape, array.dtype, self._mappings[item.owner, segment], offset)[...] = array
            return segment, offset
        data = tensors.to_bytes(array)
        if len(data) < wire.LARGE_BYTES:
            return data
        frames.setdefault(item.index, []).append(data)
        return None
