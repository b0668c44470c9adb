"""What a Python model's parameters say about its inputs, and how inputs become its arguments."""

import inspect
import re
from typing import Any

from farm import tensors
from farm.errors import BadInput
from farm.spec import TensorSpec
from farm.tensors import Array

_LISTS = {"list", "List", "Sequence"}
_FILLER = {"class", "typing", "collections", "abc", "Optional", "Union", "None", "NoneType"}


class Parameters:
    def __init__(self, call: Any) -> None:
        by_pytorch = getattr(call.__call__, "__module__", "") == "torch.nn.modules.module"
        parameters = inspect.signature(call.forward if by_pytorch else call).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.any_names = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.specs: dict[str, TensorSpec] = {}
        self.listed: dict[str, bool] = {}  # text parameters that take only a list, or only one string
        for parameter in named:
            dtype, listed = _text_type(parameter.annotation)
            self.specs[parameter.name] = TensorSpec(
                parameter.name, dtype, optional=parameter.default is not parameter.empty
            )
            if listed is not None:
                self.listed[parameter.name] = listed
        self._positional = [(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY]

    def bind(self, inputs: dict[str, Array]) -> tuple[list[Any], dict[str, Any]]:
        values = dict(zip(inputs, map(tensors.to_value, inputs.values())))
        for name, listed in self.listed.items():
            if (array := inputs.get(name)) is None or array.dtype.kind != "O":
                continue
            if not listed and array.size != 1:
                raise BadInput(f"{name}: got {array.size} strings, and the model takes one. Send each by itself")
            values[name] = (values[name] if array.ndim else [values[name]]) if listed else array.item()
        return [values.pop(*entry) for entry in self._positional] if self._positional else [], values


def _text_type(annotation: Any) -> tuple[str | None, bool | None]:
    """`str` or `bytes`, and whether in a list; None for either. By its words, since an annotation may be a string."""
    words = [word for word in re.findall(r"\w+", str(annotation)) if word not in _FILLER]
    kinds = [word for word in words if word not in _LISTS]
    if set(kinds) not in ({"str"}, {"bytes"}):
        return None, None
    either = len(kinds) > 1
    return kinds[0], None if either else not _LISTS.isdisjoint(words)
