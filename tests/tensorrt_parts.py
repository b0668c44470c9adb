"""Runs functions in a process where `import tensorrt` gives one of the libraries in tensorrt-parts.txt."""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import ROOT
from tensorrt_names import import_as_tensorrt

NAMES = [line.split()[0] for line in (ROOT / "tests" / "tensorrt-parts.txt").read_text().splitlines()]


def folder_of(name):
    """It holds the library, and `python`, a link to the interpreter that it is for."""
    folder = ROOT / ".venv" / "tensorrt" / name
    if not (folder / "python").exists():
        pytest.skip(f"needs TensorRT {name}, which `./run test` installs")
    return folder


@contextlib.contextmanager
def process_with(name):
    folder = folder_of(name)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), import_as_tensorrt, (folder,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
