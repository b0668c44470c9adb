"""Takes a private copy of a model's files, and names the version by their content.

The user may then overwrite the originals at any time: a restarted worker still loads what its siblings serve.
"""

import contextlib
import hashlib
import itertools
import mmap
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from farm import folders
from farm.config import ModelConfig, split_callable
from farm.errors import SetupError, did_you_mean
from farm.spec import Source

_KINDS = {".onnx": "onnx", ".engine": "plan", ".plan": "plan", ".trt": "plan", ".py": "python"}
_MAX_COMPANIONS = 10_000  # files to look at in one folder
_GLANCE_BYTES = 16 << 10  # read from the middle of each


def snapshot(name: str, config: ModelConfig, folder: Path) -> Source:
    path, callable_name = split_callable(config.path)
    file = Path(path)
    kind = _KINDS.get(file.suffix.lower())
    try:
        found = stat.S_ISREG(file.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        found = False
    except OSError as error:  # such as a folder that this user may not enter
        raise SetupError(f"model {name!r}: cannot reach {file}: {error.strerror}. Check the path") from None
    if not found:
        near = did_you_mean(file.name, (other.name for other in file.parent.glob("*") if other != file))
        raise SetupError(f"model {name!r}: there is no file {file}. Check the path.{near}")
    if kind is None or (kind == "python" and not callable_name):
        raise SetupError(
            f"model {name!r}: cannot serve {file}. Give an .onnx file (export other formats to ONNX), "
            "a TensorRT plan (.engine, .plan, .trt), or a Python function or class as file.py:name"
        )
    if kind != "python" and (config.inputs or config.outputs):
        raise SetupError(f"model {name!r}: only a Python model declares `inputs` and `outputs`. Remove them")
    if kind == "python" and (config.padding or config.shapes):
        raise SetupError(f"model {name!r}: `padding` and `shapes` do not apply to a Python model. Remove them")
    copy, digest = Path(tempfile.mkdtemp(prefix="model-", dir=folder)), hashlib.sha256()
    try:
        _absorb(file, digest, copy / file.name)
        for weights in _external_weights(copy / file.name) if kind == "onnx" else ():
            _absorb(file.parent / weights, digest, copy / weights)
        for plugin in config.plugins:
            _absorb(Path(plugin), digest, None)
        for module, code in _absorb_companions(file, digest).items() if kind == "python" else ():
            target = copy / module.relative_to(file.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(code)
        version = digest.copy()
        if config.sample:
            _absorb(Path(config.sample), version, None)
    except OSError as error:
        raise SetupError(
            f"model {name!r}: cannot read or copy {error.filename or file}: {error.strerror}. Check that path, that "
            f"external weights lie beside the model, and that {folder.parent} has room for a copy"
        ) from None
    settings = msgspec.structs.replace(config, path=callable_name or "", gpus=None, procs=None, sample=None, plugins=[])
    version.update(msgspec.json.encode(settings, order="sorted"))
    return Source(name, kind, version.hexdigest()[:12], digest.hexdigest(), str(copy / file.name), config)


def restore(source: Source, fresh: Source) -> Source:
    """Put back what a cleaner of /tmp has taken from the copy, out of a fresh one of the same version."""
    folder, donor = Path(source.file).parent, Path(fresh.file).parent
    for file in folders.walk(donor, hidden=True):
        if not (target := folder / file.relative_to(donor)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    return source


def _absorb(file: Path, digest: Any, copy: Path | None) -> None:
    if copy is not None:
        copy.parent.mkdir(parents=True, exist_ok=True)
        file = Path(shutil.copyfile(file, copy))
    with open(file, "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)


def _absorb_companions(file: Path, digest: Any) -> dict[Path, bytes]:
    """What a Python model is likely to load: the modules, files and folders beside it that its code names.

    Returns the code of those modules.
    """
    beside: dict[str, list[Path]] = {}  # one word may name both a module and a folder
    for other in sorted(file.parent.iterdir()):
        beside.setdefault(other.stem if other.suffix == ".py" else other.name, []).append(other)
    found, modules = [file], {}
    for path in found:  # grows as modules name others
        with contextlib.suppress(OSError):  # such as a log that has just been rotated
            if path.is_dir():
                found += filter(os.path.isfile, itertools.islice(folders.walk(path, hidden=True), _MAX_COMPANIONS))
            elif path.suffix == ".py":
                modules[path] = code = path.read_bytes()
                digest.update(code)
                words = {os.fsdecode(word) for pattern in (rb"\w+", rb"[^'\"/]+") for word in re.findall(pattern, code)}
                found += [other for word in sorted(words & beside.keys()) for other in beside.pop(word)]
            elif path.suffix != ".pyc" and path.is_file():
                status = path.stat()
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
                with open(path, "rb") as stream:  # some builds and downloads give every file the same time
                    stream.seek(max(0, status.st_size - _GLANCE_BYTES) // 2)
                    digest.update(stream.read(_GLANCE_BYTES))
    return modules


def _external_weights(file: Path) -> list[Path]:
    if not file.stat().st_size:
        return []
    with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data:
        if data.find(b"\x08location") < 0:  # spares most models a parse
            return []
    import onnx

    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except Exception:
        return []  # the worker will say what is wrong with it
    entries = (entry for tensor in _tensors(model, onnx.TensorProto) for entry in tensor.external_data)
    paths = sorted({Path(entry.value) for entry in entries if entry.key == "location"})
    if outside := [path for path in paths if path.is_absolute() or ".." in path.parts]:
        raise SetupError(
            f"{file.name} keeps weights outside its folder, in {outside[0]}. Export it with them beside it"
        )
    return paths


def _tensors(message: Any, tensor_type: type) -> Iterator[Any]:
    if isinstance(message, tensor_type):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(inner, tensor_type)
