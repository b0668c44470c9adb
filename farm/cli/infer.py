"""`farm infer`."""

import sys
import zipfile
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

from farm import FarmClient, Pending, folders, samples
from farm.cli import describe, options, progress
from farm.errors import BadInput, FarmError, Unavailable, UnknownModel, did_you_mean
from farm.spec import ModelInfo
from farm.tensors import Array

_ARRAYS = (".npy", ".npz")
_PART_BYTES, _PART_ROWS = 16 << 20, 4096
_WINDOW_BYTES, _WINDOW_REQUESTS = 256 << 20, 256


@dataclass
class _File:
    source: Path
    target: Path | None  # without a suffix, unless the user has named the file
    parts: int = 1
    results: list[dict[str, Any]] = field(default_factory=list)
    error: str = ""


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "-o", "--out", "--output", "out", type=click.Path(path_type=Path), help="A folder, or for one input a file."
)
@click.option("-m", "--model", metavar="NAME", help="Needed if the farm serves several.")
@click.option("--only", multiple=True, metavar="OUTPUT", help="Fetch only this output. May be repeated.")
@click.option("--timeout", type=click.FloatRange(0), default=600.0, show_default=True, help="Seconds per request.")
@options.address
@options.keys
def infer(
    inputs: tuple[Path, ...],
    out: Path | None,
    model: str | None,
    only: tuple[str, ...],
    timeout: float,
    address: str | None,
    keys: str | None,
) -> None:
    """Send .npy and .npz files, or folders of them, to a running farm, and save or print the answers.

    A model that takes bytes is sent files of any kind, as they are.
    """
    with FarmClient(address, timeout, keys=keys) as client:
        info = _find(client, model)
        raw = [spec.dtype for spec in info.inputs if not spec.optional] == ["bytes"]
        files = _plan(inputs, out, raw)
        named = out is not None and out.suffix in _ARRAYS
        failures = 0
        with progress.bar(len(files)) as advance:
            for file, pending in _pipelined(client, info, files, raw, only or None):
                try:
                    file.results.append(pending.result() if pending else {})
                except Unavailable:
                    raise
                except FarmError as error:
                    file.results.append({})
                    file.error = file.error or str(error)
                advance(1 / file.parts)
                if len(file.results) == file.parts:
                    failures += not _finish(file, named)
    if out is not None:
        click.echo(f"Answered {len(files) - failures:,} of {len(files):,} files; see {out}", err=True)
    if failures:
        raise FarmError(f"{failures:,} of {len(files):,} files failed")


def _find(client: FarmClient, name: str | None) -> ModelInfo:
    if client.status(5)["state"] == "loading":
        client.wait_ready()
    infos = {info.name: info for info in describe.infos(client.status())}
    if name is None and len(infos) == 1:
        return infos.popitem()[1]
    if name is None or name not in infos:
        raise UnknownModel(f"give --model one of {list(infos)}.{did_you_mean(name or '', infos)}")
    return infos[name]


def _plan(inputs: tuple[Path, ...], out: Path | None, raw: bool) -> list[_File]:
    found = [(source, source.relative_to(given)) for given in inputs for source in _search(given, out, raw)]
    if not found:
        raise BadInput(f"there are no {'' if raw else '.npy or .npz '}files in {', '.join(map(str, inputs))}")
    if out is None:
        return [_File(source, None) for source, _ in found]
    if out.suffix in _ARRAYS:
        if len(found) > 1:
            raise BadInput(f"{len(found):,} inputs cannot go to one file. Give --out a folder")
        files = [_File(found[0][0], out)]
    else:
        files = [_File(source, out / within.parent / source.stem) for source, within in found]
    sources = {file.source.resolve() for file in files}
    taken: dict[Path | None, _File] = {}
    for file in files:
        if (other := taken.setdefault(file.target, file)) is not file:
            raise BadInput(f"{other.source} and {file.source} would share one answer file. Run them separately")
        if any(Path(f"{file.target}{suffix}").resolve() in sources for suffix in ("", *_ARRAYS)):
            raise BadInput(f"the answer to {file.source} would overwrite an input. Give --out another place")
    return files


def _search(given: Path, out: Path | None, raw: bool) -> list[Path]:
    if not given.is_dir():
        return [given]
    inside = out is not None and given.resolve() in out.resolve().parents  # it holds the answers of earlier runs
    return [
        file
        for file in folders.walk(given, hidden=False)
        # A broken link, or a folder that cannot be read, stays in to be reported.
        if file.is_dir() or ((raw or file.suffix.lower() in _ARRAYS) and (file.is_file() or not file.exists()))
        if not (inside and out is not None and file.resolve().is_relative_to(out.resolve()))
    ]


def _pipelined(
    client: FarmClient, info: ModelInfo, files: list[_File], raw: bool, only: tuple[str, ...] | None
) -> Iterator[tuple[_File, Pending | None]]:
    """Each part of each file in order, with a bounded amount sent ahead."""
    ahead: deque[tuple[_File, Pending | None, int]] = deque()
    held = 0
    for file in files:
        try:
            as_bytes = raw and file.source.suffix.lower() not in _ARRAYS
            parts = [file.source.read_bytes()] if as_bytes else _split(info, samples.read_arrays(file.source))
            file.parts, size = len(parts), file.source.stat().st_size // len(parts)
        except (BadInput, OSError) as error:
            file.error, parts, size = str(error), [None], 0
        for part in parts:
            try:
                pending = None if file.error else client.submit(part, info.name, outputs=only, named=True)
            except BadInput as error:
                file.error, pending = str(error), None
            ahead.append((file, pending, size))
            held += size
            while held > _WINDOW_BYTES or len(ahead) > min(_WINDOW_REQUESTS, info.max_queue - 1):
                held -= ahead[0][2]
                yield ahead.popleft()[:2]
    yield from (entry[:2] for entry in ahead)


def _split(info: ModelInfo, loaded: Array | samples.Arrays) -> list[Any]:
    """Many rows go in parts, so that a file may be larger than a request and the bar moves."""
    arrays = loaded if isinstance(loaded, dict) else {spec.name: loaded for spec in info.inputs[:1]}
    ranks = {spec.name: len(spec.shape or ()) for spec in info.inputs}
    counts = {len(array) if 0 < array.ndim == ranks.get(name) else 0 for name, array in arrays.items()}
    if not info.batching or len(counts) != 1 or not (rows := counts.pop()):
        return [loaded]
    step = max(1, min(_PART_ROWS, _PART_BYTES * rows // max(1, sum(array.nbytes for array in arrays.values()))))
    return [{name: array[at : at + step] for name, array in arrays.items()} for at in range(0, rows, step)]


def _finish(file: _File, named: bool) -> bool:
    results, file.results = file.results, []
    try:
        if file.error:
            raise BadInput(file.error)
        outputs = {
            name: np.concatenate([result[name] for result in results]) if len(results) > 1 else first
            for name, first in results[0].items()
        }
        if file.target is None:
            lines = [f"{file.source}", *(f"  {name}: {value}" for name, value in outputs.items())]
            print(describe.printable("\n".join(lines)))  # not click.echo, which would write through the bar
        else:
            suffix = "" if named else ".npy" if len(outputs) == 1 else ".npz"
            _save(Path(f"{file.target}{suffix}"), outputs)
    except (BadInput, OSError, ValueError) as error:
        print(describe.printable(f"{file.source}: {error}"), file=sys.stderr)
        return False
    return True


def _save(target: Path, outputs: Mapping[str, Any]) -> None:
    """The file appears whole or not at all."""
    if target.suffix == ".npy" and len(outputs) != 1:
        raise BadInput(f"a .npy file holds one array, and the model gave {list(outputs)}. Use .npz, or --only")
    # numpy's own bytes type would drop trailing zeros.
    arrays = {k: np.frombuffer(v, np.uint8) if isinstance(v, bytes) else np.asarray(v) for k, v in outputs.items()}
    if cut := [k for k, v in outputs.items() if arrays[k].dtype.kind in "SU" and arrays[k].tolist() != v]:
        raise BadInput(f"a string of {cut[0]!r} ends in a zero byte, which {target.suffix} would drop. Return uint8")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        with open(partial, "wb") as stream:
            if target.suffix == ".npy":
                np.save(stream, arrays.popitem()[1])
            else:
                with zipfile.ZipFile(stream, "w") as archive:  # np.savez cannot take an output named "file"
                    for name, array in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
