"""Runs the supervisor's copies of a Python model and its modules, as if they were the originals."""

import inspect
import os
import sys
import traceback
import types
from importlib import machinery
from pathlib import Path
from typing import Any

from farm.config import split_callable
from farm.errors import DeadlineExceeded, SetupError, did_you_mean
from farm.spec import Source

_LOADING = "FARM_LOADED_BY"  # the models whose code has started this farm, one to a line


def load(source: Source) -> Any:
    path, name = split_callable(source.config.path)
    file = Path(path)
    hosts = os.environ.get(_LOADING, "")
    if source.config.path in hosts.splitlines():
        raise SetupError(f'{file.name} starts a farm that serves it. Put that under `if __name__ == "__main__":`')
    os.environ[_LOADING] = f"{hosts}\n{source.config.path}"
    module = types.ModuleType(file.stem if file.stem not in sys.modules else f"farm_model_{file.stem}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    _import_from_copies(file.parent, Path(source.file).parent)
    sys.dont_write_bytecode = True  # a .pyc would hide an edit of the same size within the same second
    try:
        exec(compile(Path(source.file).read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
        target = getattr(module, str(name), None)
        model = target() if inspect.isclass(target) else target
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f" at line {frames[-1].lineno}" if frames else ""
        cure = "Fix that"
        if isinstance(error, DeadlineExceeded):
            cure = "Other models answer only once all are set up: call them per request"
        elif isinstance(error, ImportError) and (error.name == file.parent.name or "relative import" in str(error)):
            cure = f"It runs as a script, so serve a file beside {file.parent.name}/ that imports {name} from it"
        raise SetupError(f"{path} raised {summary(error)}{where} while it was set up. {cure}") from None
    if not callable(model):
        defined = [
            k for k, v in vars(module).items() if callable(v) and getattr(v, "__module__", "") == module.__name__
        ]
        raise SetupError(
            f"{path} has no function, or class with __call__, named {name!r}. "
            f"It defines {defined}.{did_you_mean(str(name), set(defined) - {str(name)})}"
        )
    return model


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _import_from_copies(folder: Path, copies: Path) -> None:
    """Modules keep their own `__file__`, by which they find the data beside them."""

    class Loader(machinery.SourceFileLoader):
        def get_code(self, fullname: str) -> types.CodeType | None:
            copy = copies / Path(self.path).relative_to(folder)
            return self.source_to_code(copy.read_bytes(), self.path) if copy.is_file() else super().get_code(fullname)

    def finder(entry: str) -> machinery.FileFinder:
        if not (Path(entry).is_relative_to(folder) and (copies / Path(entry).relative_to(folder)).is_dir()):
            raise ImportError(entry)  # which leaves it to Python's own hooks
        return machinery.FileFinder(
            entry,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (Loader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(0, finder)
    sys.path_importer_cache.clear()
    sys.path.insert(0, str(folder))
