"""The `farm` command."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from farm.errors import FarmError

# By the module that defines each. Only the one that is run gets imported.
_COMMANDS = {
    "up": "serve",
    "status": "serve",
    "down": "serve",
    "reload": "serve",
    "scale": "serve",
    "keygen": "serve",
    "build": "build",
    "demo": "demo",
    "bench": "bench",
    "infer": "infer",
    "inspect": "inspect",
    "verify": "verify",
    "doctor": "doctor",
    "top": "top",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return getattr(import_module(f"farm.cli.{_COMMANDS[name]}"), name) if name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        for name in ("stdin", "stdout", "stderr"):
            if getattr(sys, name) is None:  # started with it closed; a socket would soon take its number
                setattr(sys, name, nowhere := open(os.devnull, "r+"))  # noqa: SIM115
                os.set_inheritable(nowhere.fileno(), True)
        try:
            return super().invoke(ctx)
        except FarmError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="inference-farm")
def main() -> None:
    """Serve TensorRT, ONNX and Python models from worker processes."""
