"""Commands that start, stop and change a farm."""

import json
import logging
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from farm import logs
from farm.channel import Message
from farm.cli import describe, options
from farm.cli.progress import Progress
from farm.config import MAX_SCALE, FarmConfig, config_reader
from farm.errors import SetupError
from farm.supervisor import control
from farm.supervisor.supervisor import Supervisor


@click.command()
@options.models
@click.option("--procs", type=click.IntRange(1), help="Workers per GPU; on the CPU, in all.  [default: 1]")
@click.option("--address", help="Where to listen.  [default: the config's, FARM_ADDRESS, else a socket of your own]")
@options.keys
@click.option("--http", metavar="[HOST:]PORT", help="Serve the Open Inference Protocol and /metrics over HTTP.")
@click.option("--grpc", metavar="[HOST:]PORT", help="Serve the Open Inference Protocol over gRPC.")
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve only /metrics and health probes.")
@click.option("--token-file", metavar="FILE", help="The token that HTTP and gRPC callers need.  [default: FARM_TOKEN]")
@click.option("--tls-cert", metavar="FILE", help="A PEM certificate, for HTTPS and gRPC over TLS.")
@click.option("--tls-key", metavar="FILE", help="Its private key.")
@click.option("--insecure", is_flag=True, default=None, help="Serve other hosts without keys or a token.")
@click.option("--group", help="A Unix group whose members may send requests.")
@click.option("--log-json", is_flag=True, default=None, help="Log one JSON object per line.")
def up(models: tuple[str, ...], config: str | None, **flags: Any) -> None:
    """Serve models until stopped.

    MODEL is an .onnx file, a TensorRT plan, or file.py:name. With none: ./farm.toml, else the demo model.
    """
    from_environment = click.get_current_context().get_parameter_source("keys") is ParameterSource.ENVIRONMENT
    default_keys = flags.pop("keys") if from_environment else None
    read_given = config_reader(models, config, flags)

    def read_config() -> FarmConfig:
        settings = read_given()
        settings.keys = settings.keys or default_keys
        return settings

    def listen(message: Message) -> None:
        if "note" in message:
            (logging.getLogger("farm.supervisor").info if settings.log_json else progress.note)(message["note"])
        else:
            progress.close()
            click.echo(describe.banner(message["ready"], settings.keys))

    settings = read_config()
    logs.configure(settings.log_level, settings.log_json)
    with Progress() as progress:
        Supervisor(read_config, listen).run(settings)


@click.command()
@options.address
@options.keys
@click.option("--json", "as_json", is_flag=True, help="Everything, for programs.")
def status(address: str | None, keys: str | None, as_json: bool) -> None:
    """Show the farm's models and workers. Fails while no farm answers."""
    from farm import FarmClient

    with FarmClient(address, timeout=5, keys=keys) as client:
        report = client.status()
    if as_json:
        return click.echo(json.dumps(report))
    state = "ready" if report["ready"] else f"not ready ({report['note'] or report['state']})"
    click.echo(f"The farm at {client.address} is {state}.\n")
    for info, entry in zip(describe.infos(report), report["models"]):
        outcomes = report["stats"]["models"].get(info.name, {}).get("outcomes", {"ok": 0})
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
        click.echo(f"{describe.model(info)}\n  requests: {counts}, {entry['outstanding']:,} outstanding")
    click.echo()
    for worker in report["workers"]:
        where = "CPU" if worker["gpu"] is None else f"GPU {worker['gpu']} ({worker['uuid']})"
        click.echo(f"{worker['name']:<12} {worker['state']:<10} pid {worker['pid'] or '-':<8} {where}")


@click.command()
@options.address
def down(address: str | None) -> None:
    """Answer what the farm has accepted, then stop it."""
    control.command(address, {"command": "down"})
    click.echo("The farm has stopped.")


@click.command()
@options.address
def reload(address: str | None) -> None:
    """Apply changed config and model files, dropping no request."""
    with Progress() as progress:
        roster = control.command(address, {"command": "reload"}, progress.note)
    infos = describe.infos(roster)
    click.echo("\n".join([*map(describe.model, infos), "", describe.devices(roster["workers"])]))
    if unchanged := [info.name for info in infos if info.key in roster.get("before", ())]:
        click.echo(f"Unchanged: {', '.join(unchanged)}")


@click.command()
@click.argument("procs", type=click.IntRange(1, MAX_SCALE))
@options.address
def scale(procs: int, address: str | None) -> None:
    """Change the number of workers per GPU (on the CPU: in all)."""
    with Progress() as progress:
        roster = control.command(address, {"command": "scale", "procs": procs}, progress.note)
    click.echo(describe.devices(roster["workers"]))


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="keys")
@click.option("--client", default="client", show_default=True, help="The name of the client key to add.")
def keygen(folder: Path, client: str) -> None:
    """Write the keys that a farm on TCP and its clients need. Existing keys are kept."""
    from farm import keys

    if client == "server" or not client.replace("-", "_").isidentifier():
        raise SetupError(f"{client!r} cannot name a client key: use letters, digits, - and _, and not 'server'")
    try:
        for name in ("server", client):
            click.echo(f"{'Wrote' if keys.generate(folder, name) else 'Kept'} {folder / name}.key and .key_secret")
    except OSError as error:
        raise SetupError(f"cannot write keys to {folder}: {error.strerror}") from None
    click.echo(f"Serve with: farm up --address tcp://0.0.0.0:5555 --keys {folder}")
    click.echo(f"A client needs server.key and {client}.key_secret, in a folder given as keys= or FARM_KEYS.")
