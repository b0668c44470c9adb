"""The settings of a farm and its models, as farm.toml and flags give them. docs/configuration.md explains each."""

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from farm.errors import SetupError, did_you_mean

DEFAULT_FILE = "farm.toml"
DEFAULT_MAX_BATCH = 128
MAX_SCALE = 1024  # for `farm scale`, where a slip of the finger would take down a serving farm
DEMO_MODEL = Path(__file__).parent / "demo" / "digits.onnx"

_MOST = 10**12  # even as megabytes, it fits the 64 bits that messages have for a number
Count = Annotated[int, Meta(ge=1, le=_MOST)]
Size = Annotated[int, Meta(ge=0, le=_MOST)]
Seconds = Annotated[float, Meta(gt=0)]
Precision = Literal["model", "fp32", "fp16"]
Gpus = str | int | list[int | str]


class Table(Struct, forbid_unknown_fields=True, kw_only=True):
    """A TOML table: a key it does not know is an error."""


class ShapeRange(Table):
    min: tuple[Size, ...]
    max: tuple[Size, ...]
    opt: tuple[Size, ...] | None = None

    def __post_init__(self) -> None:
        opt = self.opt or self.max
        if not len(self.min) == len(opt) == len(self.max) or any(
            not low <= middle <= high for low, middle, high in zip(self.min, opt, self.max)
        ):
            raise ValueError("min, opt and max need the same length, and min <= opt <= max in every dimension")


class Padding(Table):
    fill: Annotated[dict[str, int | float], Meta(min_length=1)]
    buckets: Annotated[list[Count], Meta(min_length=1)]
    axis: Count = 1

    def bucket(self, length: int) -> int:
        """The length that a request is padded to. One longer than every bucket stays as it is."""
        return min((bucket for bucket in self.buckets if bucket >= length), default=length)


class Declared(Table):
    """A tensor of a Python model."""

    dtype: str
    shape: tuple[Annotated[int, Meta(ge=-1)], ...] | None = None


class ModelConfig(Table):
    path: Annotated[str, Meta(min_length=1)]
    gpus: Gpus | None = None
    procs: Count | None = None
    precision: Precision | None = None
    shapes: dict[str, ShapeRange] = {}
    max_batch: Count | None = None
    batching: Literal["auto", "on", "off"] | bool = "auto"
    sample: str | None = None
    padding: Padding | None = None
    plugins: list[str] = []
    inputs: dict[str, Declared] = {}
    outputs: dict[str, Declared] = {}
    max_queue: Count = 65536
    max_queue_mb: Count = 4096
    retries: Size = 3
    hang_seconds: Seconds = 60.0

    def __post_init__(self) -> None:
        if isinstance(self.batching, bool):
            self.batching = "on" if self.batching else "off"

    @property
    def is_python(self) -> bool:
        return split_callable(self.path)[1] is not None


class FarmConfig(Table):
    address: str | None = None
    gpus: Gpus | None = None
    procs: Count = 1
    precision: Precision = "model"
    lanes: Count = 3
    graphs: bool = True
    max_pinned_mb: Size = 8192
    drain_seconds: Seconds = 20.0
    group: str | None = None
    keys: str | None = None
    insecure: bool = False
    http: int | str | None = None
    grpc: int | str | None = None
    metrics: int | str | None = None
    gateway_procs: Count | None = None
    max_body_mb: Annotated[int, Meta(ge=1, le=2047)] = 256
    token_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "warning"
    log_json: bool = False
    models: dict[str, ModelConfig] = {}


_PATH_KEYS = {"path", "sample", "plugins", "keys", "token_file", "tls_cert", "tls_key"}
_TABLES_OF: dict[str, type[Table]] = {
    "models": ModelConfig,
    "shapes": ShapeRange,
    "inputs": Declared,
    "outputs": Declared,
}
_MODEL_KEYS = set(ModelConfig.__struct_fields__)


def load_config(models: Sequence[str] = (), file: str | None = None, flags: Mapping[str, Any] = {}) -> FarmConfig:
    """The settings from `[NAME=]MODEL` arguments, a config file, and flags, which override the file.

    A flag that names a model's setting applies to every model. The flag `models` holds tables, as the file does,
    and what they set overrides the other flags.
    """
    given = _resolve_paths({key: value for key, value in flags.items() if value is not None}, Path.cwd())
    tables = given.pop("models", {})
    file = _config_file(models, file, flags)
    table = _read(Path(file)) if file else {}
    _convert(table, FarmConfig, f"{file}: ")
    entries = table.setdefault("models", {})
    for name, path in _name_models(models).items():
        entries.setdefault(name, {})["path"] = _absolute(path, Path.cwd())
    if not entries and not tables:
        if file:
            raise SetupError(f'{file} names no model. Add one:\n  [models.NAME]\n  path = "model.onnx"')
        entries[DEMO_MODEL.stem] = {"path": str(DEMO_MODEL)}
    if not _holds_tables(tables):
        raise SetupError('`models` takes a table for each model, as in {"NAME": {"path": "model.onnx"}}')
    for name, entry in tables.items():
        entries.setdefault(name, {}).update(_resolve_paths(entry, Path.cwd()))
    for key, value in given.items():
        if key in FarmConfig.__struct_fields__ or key not in _MODEL_KEYS:
            table[key] = value
        for name, entry in entries.items():
            if key in tables.get(name, ()):
                continue
            if key in table:
                entry.pop(key, None)
            elif key == "shapes" and isinstance(value, dict):
                entry[key] = {} if split_callable(str(entry.get("path")))[1] else {**entry.get(key, {}), **value}
            else:
                entry[key] = value
    config: FarmConfig = _convert(table, FarmConfig, "")
    for name, model in config.models.items():
        check_name(name)
        model.precision = model.precision or config.precision
    return config


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+ -]{0,127}", name):
        raise SetupError(f"{name!r} cannot name a model: use letters, digits and _ . + - (as in NAME=MODEL)")
    return name


def config_reader(models: Sequence[str], file: str | None, flags: Mapping[str, Any]) -> Callable[[], FarmConfig]:
    """A farm that starts from ./farm.toml keeps to it. Were it gone at a reload, the demo would replace its models."""
    return functools.partial(load_config, models, _config_file(models, file, flags), flags)


def _config_file(models: Sequence[str], file: str | None, flags: Mapping[str, Any]) -> str | None:
    nothing_given = file is None and not models and not flags.get("models")
    return DEFAULT_FILE if nothing_given and os.path.exists(DEFAULT_FILE) else file


def split_callable(path: str) -> tuple[str, str | None]:
    """The file of a MODEL argument, and for `file.py:name` the name."""
    file, separator, name = path.rpartition(".py:")
    return (file + ".py", name) if separator else (path, None)


def _name_models(arguments: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for argument in arguments:
        name, separator, path = argument.partition("=")
        file = Path(split_callable(argument)[0])
        if not separator or "/" in name or os.path.exists(file):
            name, path = re.sub(r"^\W|[^\w.+ -]", "_", file.stem), argument
        if name in named:
            raise SetupError(f"two models are named {name!r}. Name them yourself: a={named[name]} b={path}")
        named[name] = path
    return named


def _read(file: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        data = file.read_bytes()
        table = tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}. Check the path given to --config") from None
    except UnicodeError as error:
        raise SetupError(f"{file} is not Unicode text ({error}). Save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file} is not valid TOML: {error}") from None
    folder = file.absolute().parent
    if isinstance(models := table.get("models"), dict):
        table["models"] = {k: _resolve_paths(v, folder) if isinstance(v, dict) else v for k, v in models.items()}
    return _resolve_paths(table, folder)


def _resolve_paths(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """An empty `path` stays empty, to be refused as such rather than read as the folder."""
    paths = _PATH_KEYS - {"path"} if table.get("path") == "" else _PATH_KEYS
    return {key: _absolute(value, folder) if key in paths else value for key, value in table.items()}


def _absolute(value: Any, folder: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_absolute(item, folder) for item in value]
    return str(folder / os.path.expanduser(value)) if isinstance(value, str | Path) else value


def _convert(table: Any, kind: type[Table], where: str) -> Any:
    """Validate inner tables first, since msgspec's messages leave out the names of dict keys."""
    if isinstance(table, dict):
        for key, value in table.items():
            if key not in kind.__struct_fields__:
                raise SetupError(f"{where}{key}: {_unknown(key, value, kind, where)}")
            if key == "padding" and value is not None:
                _convert(value, Padding, f"{where}{key}.")
            elif key == "models" and not _holds_tables(value):
                raise SetupError(f"{where}{key}: give each model a table of its own, headed [models.NAME]")
            elif key in _TABLES_OF and isinstance(value, dict):
                for name, inner in value.items():
                    _convert(inner, _TABLES_OF[key], f"{where}{key}.{name}.")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        key = key.rstrip("`")
        if choices := _choices(kind, key):
            problem += f". Choose from {', '.join(choices)}"
        raise SetupError(f"{(where + key).rstrip('.: ')}: {problem}") from None


def _holds_tables(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(inner, dict) for inner in value.values())


def _unknown(key: str, value: Any, kind: type[Table], where: str) -> str:
    if kind is not FarmConfig and key in FarmConfig.__struct_fields__ and key not in _MODEL_KEYS:
        return "a setting of the whole farm. Move it above the first [table]"
    if kind is not ModelConfig and key in _MODEL_KEYS:
        return "a setting of one model. Move it under [models.NAME]"
    if hint := did_you_mean(key.lower(), kind.__struct_fields__):
        return f"unknown setting.{hint}"
    if isinstance(value, dict) and kind in _TABLES_OF.values():  # TOML splits a bare name at its dots
        return f'unknown setting. If it is part of a name, quote that: "{where.split(".")[-2]}.{key}"'
    return f"unknown setting. Valid keys: {', '.join(kind.__struct_fields__)}"


def _choices(kind: type[Table], key: str) -> list[str]:
    found = [field.type for field in msgspec.inspect.type_info(kind).fields if field.name == key]  # type: ignore[attr-defined]
    members = [member for info in found for member in getattr(info, "types", [info])]
    return [value for member in members for value in getattr(member, "values", ())]
