"""`farm bench`."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from farm import FarmClient
from farm.bench import cases
from farm.bench.callers import INTERFACES, Load, Target
from farm.bench.runner import STAGES, Result, Runner
from farm.cli import describe, options
from farm.cli.private import private_farm
from farm.cli.progress import Progress
from farm.config import load_config
from farm.errors import BadInput, FarmError, ModelError, SetupError, Unavailable
from farm.spec import ModelInfo
from farm.spin import usable_cores
from farm.supervisor.oneshot import load_once

_OFFERED_SHARES = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 1.0)


@click.command()
@options.models
@options.address
@options.keys
@click.option("--model", "name", help="Which of the farm's models to load.")
@click.option("--procs", type=click.IntRange(1), help="Workers of a private farm.")
@click.option("--clients", type=click.IntRange(1), help="Load processes.  [default: the cores less 4, from 2 to 12]")
@click.option("--in-flight", type=click.IntRange(1), default=80, show_default=True, help="Requests per process.")
@click.option("--interface", type=click.Choice([key for key in INTERFACES if key != "poisson"]), default="submit")
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="Poisson arrivals a second, not a closed loop.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=3.0, show_default=True, help="Per load.")
@click.option("--size", type=click.IntRange(1), default=64, show_default=True, help="Of dimensions that vary.")
@click.option("--plot", is_flag=False, flag_value="bench.png", metavar="[FILE]", help="Draw latency against load.")
@click.option("--json", "as_json", is_flag=True, help="Print the results for programs.")
def bench(
    models: tuple[str, ...],
    config: str | None,
    address: str | None,
    keys: str | None,
    name: str | None,
    clients: int | None,
    in_flight: int,
    interface: str,
    rate: float | None,
    seconds: float,
    size: int,
    plot: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Load a farm from several processes, check its replies, and report throughput, latency and where time goes.

    Given a MODEL, also measure its bare engine and report the farm's share of that rate. The running farm is used if
    it serves MODEL and you give no --procs; otherwise a private one is started.
    """
    if plot and not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib. Install it with `pip install '.[plot]'` in the project's folder")
    if plot and (not Path(plot).parent.is_dir() or Path(plot).suffix.lower() not in (".png", ".svg", ".pdf")):
        raise SetupError(f"cannot draw to {plot}. Give a .png, .svg or .pdf file in a folder that exists")
    clients = clients or min(12, max(2, usable_cores() - 4))
    main = Load("poisson" if rate else interface, clients, in_flight, rate or 0.0, seconds)
    ceiling, sample = None, flags["sample"]
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress())
        client = stack.enter_context(FarmClient(address, keys=keys))
        if models or config:
            settings = load_config(models, config, flags)
            name = _only(name, list(settings.models))
            alone = msgspec.structs.replace(settings, models={name: settings.models[name]})
            report = next(load_once(alone, progress.note, "measure", seconds=min(seconds, 1.0), size=size))
            ceiling, sample = report["ceiling"], settings.models[name].sample
            if flags["procs"] or not _serves(client, describe.infos(report)[0]):
                progress.note("starting a private farm")
                client = stack.enter_context(private_farm(settings)).client()
        status = client.status()
        if not status["ready"]:
            progress.note("waiting for the farm to be ready")
            client.wait_ready()
            status = client.status()
        infos = {info.name: info for info in describe.infos(status)}
        info = infos[_only(name, list(infos))]
        try:
            checked = cases.answer(client, info, cases.inputs_for(info, sample, size))
        except ModelError as error:
            raise ModelError(f"{error.message}\nGive inputs that it takes with --sample", error.traceback) from None
        target, runner = Target(client.address, keys, info.name, checked), stack.enter_context(Runner(clients))

        def run(load: Load) -> Result:
            progress.note(f"loading {info.name} with {_label(load)}")
            return runner.run(target, load)

        lone = Load("infer", 1, 1, seconds=min(seconds, 1.0), warm_up=0.2)
        results = [run(lone), run(main)]
        # `infer` is what a lone caller uses, but only a future says where its time went.
        timed = runner.run(target, dataclasses.replace(lone, interface="submit", seconds=0.3))
        results[0].batch_size, stages = timed.batch_size, {k: v for k, v in timed.stages_ms.items() if k in STAGES}
        results[0].stages_ms = {**stages, "transport": max(0.0, results[0].p50_ms - sum(stages.values()))}
        if plot:
            results += _sweep(run, main)
        if ceiling:  # measured on one device
            ceiling["devices"] = len({w["gpu"] for w in status["workers"] if info.name in w["models"]})
    if plot:
        from farm.bench.plot import draw

        closed = sorted((r for r in results if not r.load.rate), key=lambda r: r.load.processes * r.load.in_flight)
        poisson = sorted((r for r in results if r.load.rate), key=lambda r: r.load.rate)
        draw(plot, info.name, closed, poisson, ceiling and ceiling["best_rate"] * ceiling["devices"])
    if as_json:
        click.echo(msgspec.json.encode({"model": info.name, "ceiling": ceiling, "results": results}))
    else:
        _print(info, status, results, ceiling)
        click.echo(f"Drew {plot}\n" if plot else "", nl=False)
    if wrong := sum(result.wrong for result in results):
        raise FarmError(f"{wrong:,} replies differ from what the same request gets alone. Try `farm verify`")


def _only(name: str | None, names: list[str]) -> str:
    if name not in names and (name is not None or len(names) != 1):
        raise BadInput(f"choose a model with --model, one of {names}")
    return name or names[0]


def _serves(client: FarmClient, info: ModelInfo) -> bool:
    try:
        return any((other.key, other.backend) == (info.key, info.backend) for other in describe.infos(client.status()))
    except Unavailable:
        return False


def _sweep(run: Callable[[Load], Result], main: Load) -> list[Result]:
    brief = dataclasses.replace(main, interface="submit", rate=0.0, seconds=min(main.seconds, 1.5), warm_up=0.3)
    depths = sorted({min(depth, main.in_flight) for depth in (1, 4, 16, 48)} - {main.in_flight})
    closed = [run(dataclasses.replace(brief, in_flight=depth)) for depth in (*depths, main.in_flight)]
    best = max(1.0, *(result.rate for result in closed))
    offered = [dataclasses.replace(brief, interface="poisson", rate=share * best) for share in _OFFERED_SHARES]
    return closed[: None if main.rate else -1] + [run(load) for load in offered]


def _label(load: Load) -> str:
    return f"Poisson, {load.rate:,.0f}/s" if load.rate else f"{load.processes} x {load.in_flight} in flight"


def _print(info: ModelInfo, status: dict[str, Any], results: list[Result], ceiling: dict[str, Any] | None) -> None:
    click.echo(f"{describe.model(info)}\n{describe.devices(status['workers'])}\n")
    click.echo(f"{'load':<24}{'requests/s':>11}{'p50 ms':>10}{'p99 ms':>10}{'batch':>7}{'wrong':>7}{'failed':>8}")
    for result in results:
        click.echo(
            f"{_label(result.load):<24}{result.rate:>11,.0f}{result.p50_ms:>10.2f}{result.p99_ms:>10.2f}"
            f"{format(result.batch_size, '.1f') if result.batch_size else '-':>7}{result.wrong:>7,}"
            f"{sum(result.failures.values()):>8,}"
        )
    lone, loaded = results[:2]
    click.echo(f"\n{'mean ms by stage':<24}" + "".join(f"{stage.replace('_', ' '):>11}" for stage in lone.stages_ms))
    for result in (result for result in (lone, loaded) if result.stages_ms):
        click.echo(f"{_label(result.load):<24}" + "".join(f"{ms:>11.3f}" for ms in result.stages_ms.values()))
    if ceiling:
        best, alone_ms = ceiling["best_rate"] * ceiling["devices"], ceiling["lone_seconds"] * 1000
        click.echo(f"\nThe bare engine's best rate is {best:,.0f}/s; the farm reaches {loaded.rate / best:.0%} of it.")
        click.echo(
            f"In process one request takes {alone_ms:.3f} ms; through the farm, {lone.p50_ms / alone_ms:.2f}x that."
        )
