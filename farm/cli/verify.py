"""`farm verify`."""

import math
from collections.abc import Callable
from typing import Any

import click
import numpy as np

from farm import FarmClient, samples, tensors
from farm.cli import describe, options
from farm.cli.private import private_farm
from farm.cli.progress import Progress
from farm.config import ModelConfig, load_config
from farm.errors import BadInput, FarmError, SetupError
from farm.samples import Arrays
from farm.spec import ModelInfo

Run = Callable[[Arrays], Arrays]
_REQUESTS, _ROWS = 16, 3
_TIMEOUT_S = 600


@click.command()
@options.models
@click.option("--reference", metavar="FILE", help="The ONNX file that a TensorRT plan was built from.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The error allowed, as a share of an output's largest value.  [default: 0.03 on a GPU or in float16, "
    "else 0.0001]",
)
def verify(
    models: tuple[str, ...], config: str | None, reference: str | None, tolerance: float | None, **flags: Any
) -> None:
    """Compare served answers, alone and batched, with ONNX Runtime's. Fails if they differ.

    It starts a private farm. The inputs come from --sample, or else are made up.
    """
    settings = load_config(models, config, flags)
    if reference and len(settings.models) > 1:
        raise SetupError("--reference is for one model. Verify each plan by itself")
    engines = {name: model for name, model in settings.models.items() if not model.is_python}
    if not engines:
        raise SetupError("a Python model has no reference to be compared with. Verify the models that it calls")
    for name in sorted(settings.models.keys() - engines.keys()):
        click.echo(f"{name}: left out, since a Python model has no reference to be compared with")
    failed = []
    with Progress() as progress:
        progress.note(f"loading {', '.join(engines)}")
        settings.models, settings.procs = engines, 1
        with private_farm(settings) as farm, farm.client(_TIMEOUT_S) as client:
            progress.close()
            for info in describe.infos(client.status()):
                if not _verify(client, info, engines[info.name], reference, tolerance):
                    failed.append(info.name)
    if failed:
        raise FarmError(
            f'the answers of {", ".join(failed)} are off. If only batched ones are, set batching = "off". '
            "If all are, try --precision fp32, or real inputs with --sample"
        )


def _verify(
    client: FarmClient, info: ModelInfo, model: ModelConfig, reference: str | None, tolerance: float | None
) -> bool:
    def served(inputs: Arrays) -> Arrays:
        return _arrays(client.infer(inputs, info.name, named=True))

    reference = reference or (model.path if model.path.lower().endswith(".onnx") else None)
    truth = _onnx_runtime(reference) if reference else served
    requests, expected = _cases(info, model, truth)
    limit = samples.tolerance(info) if tolerance is None else tolerance
    for name, again in truth(requests[0]).items():
        if samples.difference(expected[0][name], again) > limit:
            raise SetupError(f"model {info.name!r} cannot be verified: its output {name!r} differs from run to run")
    alone = list(map(served, requests))
    together = [client.submit(inputs, info.name, named=True) for inputs in requests]
    batched = [(want, _arrays(pending.result())) for want, pending in zip(expected, together)]
    if info.batching:
        # Timing decides whether those were merged. Rows in one request always are.
        shapes = [[array.shape for array in inputs.values()] for inputs in requests]
        alike = [index for index, shape in enumerate(shapes) if shape == shapes[0]]
        rows = served({name: np.concatenate([requests[i][name] for i in alike]) for name in requests[0]})
        shares = {name: np.array_split(array, len(alike)) for name, array in rows.items()}
        batched += [(expected[i], {name: shares[name][at] for name in shares}) for at, i in enumerate(alike)]
    click.echo(describe.model(info))
    against = "ONNX Runtime" if reference else "its own answers alone (--reference adds ONNX Runtime)"
    click.echo(f"  worst error in {len(requests)} requests, against {against}; {limit:g} is allowed")
    passed = True
    for spec in info.outputs:
        if spec.name not in expected[0]:
            raise SetupError(f"{reference} has no output {spec.name!r}. Give the file that the plan was built from")
        worst = [
            max(samples.difference(want[spec.name], got[spec.name]) for want, got in pairs)
            for pairs in (zip(expected, alone), batched)
        ]
        solo, merged = ("unequal" if math.isinf(error) else f"{error:.2g}" for error in worst)
        verdict = "ok" if max(worst) <= limit else "FAILED"
        mode = "batched" if info.batching else "at once"
        click.echo(describe.printable(f"    {spec.name}: alone {solo}, {mode} {merged}  {verdict}"))
        passed &= max(worst) <= limit
    return passed


def _cases(info: ModelInfo, model: ModelConfig, truth: Run) -> tuple[list[Arrays], list[Arrays]]:
    """Requests that the model can answer, and their right answers."""
    failure = None
    for size in samples.SIZES[:1] if model.sample else (*samples.SIZES, _ROWS):  # a later axis may be a batch too
        try:
            requests = _sampled(info, model.sample) if model.sample else _made_up(info, size)
            return requests, list(map(truth, requests))
        except (BadInput, RuntimeError) as error:
            failure = failure or error
    raise SetupError(f"model {info.name!r} cannot be verified: {failure}. Give inputs that it takes with --sample")


def _sampled(info: ModelInfo, file: str) -> list[Arrays]:
    sample = samples.read_sample(info, file)
    if not info.batching:
        return [sample] * 2
    count = min(map(len, sample.values()))
    step = max(1, min((low for low, _ in info.row_ranges({k: v.shape for k, v in sample.items()})), default=1))
    return [
        {name: array[np.arange(start * step, (start + 1) * step) % count] for name, array in sample.items()}
        for start in range(max(2, min(count, 4 * _REQUESTS)))
    ]


def _made_up(info: ModelInfo, size: int) -> list[Arrays]:
    rng = np.random.default_rng(1)
    sizes = [size - index % 3 if info.padding else size for index in range(_REQUESTS)]
    return [samples.made_up(info, samples.shapes(info, 1 if info.batching else _ROWS, n), rng) for n in sizes]


def _onnx_runtime(file: str) -> Run:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    try:
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise SetupError(f"ONNX Runtime cannot load {file}, so there is nothing to compare with: {error}") from None
    names = [output.name for output in session.get_outputs()]
    # A plan from TensorRT 8 takes int32 where its ONNX file takes int64.
    wide = {given.name for given in session.get_inputs() if given.type == "tensor(int64)"}

    def run(inputs: Arrays) -> Arrays:
        try:
            feed = {name: array.astype(np.int64) if name in wide else array for name, array in inputs.items()}
            return dict(zip(names, session.run(names, feed)))
        except Exception as error:
            raise RuntimeError(str(error)) from None

    return run


def _arrays(outputs: dict[str, Any]) -> Arrays:
    return {name: tensors.to_array(value, name)[0] for name, value in outputs.items()}
