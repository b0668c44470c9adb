"""The ONNX Runtime back end."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnxruntime as ort

from farm.spec import UNBOUNDED, Profile, Source
from farm.tensors import Array
from farm.worker import signature
from farm.worker.runner import Columns, Finished, Flight, Outputs, first_shapes, least_rows


class OnnxRunner:
    unbatchable = ""

    def __init__(self, source: Source, threads: int) -> None:
        model, inputs, outputs = signature.read_onnx(source)
        quantizer = _quantizer(model)
        self.mixing = f"{quantizer} takes one scale for the whole batch" if quantizer else ""
        operators = {node.op_type for node in _all_nodes(model)}
        del model  # before ONNX Runtime loads its own copy
        if "TreeEnsembleClassifier" in operators:
            threads = 1  # several would add up the trees in an order that depends on the batch, which flips tied votes
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 4  # its errors reach us as exceptions
        options.add_session_config_entry("session.force_spinning_stop", "1")  # clients need those cores between runs
        try:
            self._session = ort.InferenceSession(source.file, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise signature.not_onnx(source, str(error).replace(source.file, source.config.path)) from None
        note = "; fp16 applies on GPUs only" if source.config.precision == "fp16" else ""
        self.info = source.describe(
            "onnxruntime", f"ONNX Runtime {ort.__version__}, the model's own precision{note}", inputs, outputs
        )
        profile: Profile = {}
        for spec in inputs:
            if limits := signature.given_range(source, spec):
                profile[spec.name] = limits[0], limits[2]
            elif spec.shape:
                high = tuple(UNBOUNDED if n < 0 else n for n in spec.shape)
                # ONNX Runtime aborts its process on an LSTM with an empty batch, and on a GRU with any empty axis.
                least = (int("GRU" in operators or ("LSTM" in operators and not axis)) for axis in range(len(high)))
                profile[spec.name] = tuple(map(max, spec.shape, least)), high
        self.info.profiles = [profile]
        self._max_batch = source.config.max_batch
        self._names = [spec.name for spec in outputs]
        self._least = max((low[0] for low, _ in profile.values() if low), default=1)

    def round_rows(self, columns: Columns, rows: int) -> int:
        return least_rows(self.info, first_shapes(columns), rows) if rows < self._least else rows

    def launch(self, columns: Columns, wanted: Sequence[str] | None, pad: int) -> Flight:
        def run(inputs: dict[str, Array]) -> Outputs:
            names = wanted or self._names
            return dict(zip(names, self._session.run(names, inputs)))

        return Finished(columns, pad, False, run)

    def warm(self) -> None:
        """The load-time check has run the model, free of `max_batch`. From now on that bounds a split's parts too."""
        if self.info.batching and self._max_batch:
            profile = self.info.profiles[0]
            for name, (low, high) in profile.items():
                profile[name] = low, (min(high[0], max(self._max_batch, low[0])), *high[1:])


def _quantizer(model: Any) -> str | None:
    """An operator that quantizes something other than a weight as the model runs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    quantizers = (node for node in _all_nodes(model) if node.op_type.startswith("DynamicQuantize"))
    return next((node.op_type for node in quantizers if node.input[0] not in weights), None)


def _all_nodes(model: Any) -> Iterator[Any]:
    return (node for graph in (model.graph, *model.functions) for node in _nodes(graph))


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
