"""The back end for Python models: `file.py:name`, a function or a class."""

import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from farm import tensors
from farm.config import Declared
from farm.errors import BadInput, DeadlineExceeded, ModelError, Overloaded, SetupError, UnknownModel, WorkerLost
from farm.spec import UNBOUNDED, Source, TensorSpec, Verdict
from farm.tensors import Array
from farm.worker.python_parameters import Parameters
from farm.worker.python_source import load, summary
from farm.worker.runner import Columns, Finished, Flight, Outputs

# Raised by a model or by the models that it calls, these tell its caller what to do.
_PASSED_ON = (BadInput, DeadlineExceeded, ModelError, Overloaded, WorkerLost)


class PythonRunner:
    unbatchable = mixing = ""

    def __init__(self, source: Source) -> None:
        config = source.config
        self._call = load(source)
        self._loop: Any = None
        self._parameters = Parameters(self._call)
        inputs, any_inputs = dict(self._parameters.specs), self._parameters.any_names
        for name, declared in config.inputs.items():
            if name not in inputs and not any_inputs:
                raise SetupError(f"`inputs` names {name!r}, but the model's parameters are {list(inputs)}")
            inputs[name] = _declared(name, declared, name in inputs and inputs[name].optional)
        outputs = [_declared(name, declared, False) for name, declared in config.outputs.items()]
        self._declared = {name: declared.dtype for name, declared in config.outputs.items()}
        info = self.info = source.describe("python", f"Python {sys.version.split()[0]}", list(inputs.values()), outputs)
        info.any_inputs, info.profiles = any_inputs, [{}]
        asks = config.batching == "on" or (config.batching == "auto" and getattr(self._call, "batching", False) is True)
        reason = "the model asks for it" if asks else "a Python model is batched only if it asks (batching = True)"
        info.adopt(Verdict(asks, reason, [spec.name for spec in outputs if spec.shape and spec.shape[0] in (-1, 1)]))
        if asks:
            self._parameters.listed.clear()  # a batch is always a list
            info.profiles = [{"": ((1,), (config.max_batch or UNBOUNDED,))}]

    def round_rows(self, columns: Columns, rows: int) -> int:
        return rows

    def launch(self, columns: Columns, wanted: Sequence[str] | None, pad: int) -> Flight:
        return Finished(columns, pad, True, self._run)

    def warm(self) -> None:
        """A class warms itself in `__init__`. We never call user code with inputs of our own."""

    def _run(self, inputs: dict[str, Array]) -> Outputs:
        positional, values = self._parameters.bind(inputs)
        try:
            result = self._call(*positional, **values)
            if isinstance(result, types.CoroutineType):
                result = self._await(result)
        except MemoryError:
            raise
        except BaseException as error:  # sys.exit() too: it is the request's failure, not the worker's
            if isinstance(error, _PASSED_ON) and not isinstance(error, UnknownModel):
                raise
            raise ModelError(f"model {self.info.name!r} raised {summary(error)}", _traceback(error)) from None
        if type(result) is not np.ndarray and isinstance(result, Mapping):
            names, results = list(map(str, result)), tuple(result.values())
        else:
            names, results = list(self._declared), result if isinstance(result, tuple) else (result,)
            if len(names) != len(results):
                names = [f"output_{index}" for index in range(len(results))] if len(results) != 1 else ["output"]
        try:
            return dict(zip(names, map(self._output, names, results)))
        except BadInput as error:
            raise ModelError(f"model {self.info.name!r} returned something that cannot be sent: {error}") from None

    def _output(self, name: str, value: Any) -> Array:
        array, dtype = tensors.to_array(value, name)
        if (declared := self._declared.get(name, dtype)) == dtype:
            return array
        if (declared in tensors.TEXT) != (dtype in tensors.TEXT) and array.size:
            raise BadInput(f"{name}: it is {dtype}, and is declared as {declared}")
        return tensors.cast(array, dtype, declared, name)

    def _await(self, coroutine: Any) -> Any:
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(coroutine)


def _declared(name: str, declared: Declared, optional: bool) -> TensorSpec:
    known = [*tensors.NUMERIC, *tensors.TEXT]
    if declared.dtype not in known:
        raise SetupError(f"{name!r} is declared as {declared.dtype!r}; choose from {', '.join(known)}")
    return TensorSpec(name, declared.dtype, declared.shape, optional)


def _traceback(error: BaseException) -> str:
    below_us = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, below_us))
