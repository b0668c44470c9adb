"""Runs functions in a process where `import tensorrt` gives one of the libraries in tensorrt-parts.txt."""

import contextlib
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import ROOT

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
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_as_tensorrt, (folder,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def _import_as_tensorrt(folder):
    sys.path.insert(0, str(folder))
    sys.modules["tensorrt"] = importlib.import_module(next(folder.glob("*_bindings")).name)
