"""`farm doctor`."""

import os
import subprocess
from collections.abc import Iterator

import click

from farm import address, shm
from farm.cli import describe
from farm.errors import FarmError
from farm.supervisor import gpus
from farm.supervisor.process import Child, describe_exit

Finding = tuple[str, str, str]  # the subject, what was found, and the cure if that is a fault


@click.command()
@click.option("--gpus", "wanted", metavar="LIST", help="Numbers or UUIDs.  [default: all, if any]")
def doctor(wanted: str | None) -> None:
    """Check the driver, GPUs, TensorRT, pycuda and shared memory. Fails if there is a fault, and gives its cure."""
    faults = 0
    for subject, found, cure in _examine(wanted):
        click.echo(describe.printable(f"{'FAULT' if cure else 'ok':<6} {subject}: {found}"))
        if cure:
            click.echo(f"       cure: {cure}")
            faults += 1
    if faults:
        raise FarmError(f"{faults} {'fault' if faults == 1 else 'faults'} found")


def _examine(wanted: str | None) -> Iterator[Finding]:
    yield _shared_memory()
    try:
        address.check_user_folder()
    except FarmError as error:
        yield "sockets", error.message, "Make that folder yours alone: every farm keeps its private files there"
    else:
        yield "sockets", f"in {address.user_folder()}", ""
    try:
        chosen = gpus.select(wanted)
    except FarmError as error:
        chosen = {}
        yield "GPUs", error.message, "Choose GPUs that `nvidia-smi -L` lists, or install the NVIDIA driver"
    else:
        yield "GPUs", ", ".join(chosen) if chosen else "none in use, so models run on the CPU", ""
    if chosen or wanted not in ("none", "cpu"):
        yield _driver(needed=bool(chosen))
    yield from _in_child("libraries", {"needed": bool(chosen)}, {})
    for number, name in chosen.items():
        yield from _in_child("gpu", {"label": f"GPU {number}"}, {"CUDA_VISIBLE_DEVICES": name})


def _shared_memory() -> Finding:
    try:
        os.close(shm.create(1 << 20))
    except (OSError, AttributeError) as error:
        return "shared memory", str(error), "Use Linux, and let the container call memfd_create"
    return "shared memory", "sealed memfds work; the size of /dev/shm does not matter", ""


def _driver(needed: bool) -> Finding:
    cure = "Install the NVIDIA driver, and reboot after an update. Start a container with --gpus all"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(query, capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        return "driver", "there is no nvidia-smi" + ("" if needed else ", and no GPU to need it"), ""
    except (OSError, subprocess.TimeoutExpired) as error:
        return "driver", str(error), cure
    return "driver", (result.stdout + result.stderr).strip().partition("\n")[0], cure if result.returncode else ""


def _in_child(task: str, setup: dict[str, object], environment: dict[str, str]) -> Iterator[Finding]:
    """A broken CUDA install can crash whoever loads it."""
    child = Child("farm.worker.doctor", {"task": task, "log_level": "error", "log_json": False, **setup}, environment)
    subject = "the check"
    try:
        while (message := child.channel.receive()) is not None:
            if "done" in message:
                return
            subject = message["subject"]
            if "found" in message:
                yield subject, message["found"], message["cure"]
    finally:
        status = child.reap()
    yield subject, f"the process that tried it {describe_exit(status)}", "Reinstall it, for this driver's CUDA version"
