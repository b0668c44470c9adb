"""farm.toml, arguments and flags."""

import re
from pathlib import Path

import pytest
from support import ROOT

from farm import Farm
from farm.config import DEMO_MODEL, FarmConfig, ModelConfig, load_config
from farm.errors import SetupError

TEXT = """# Größen
procs = 2
precision = "fp16"
[models.a]
path = "modèles/a.onnx"
gpus = [1]
shapes.x = { min = [1, 2], max = [4, 8] }
[models.b]
path = "b.py:run"
procs = 4
"""


def load(text, *models, encoding="utf-8", **flags):
    Path("conf").mkdir(exist_ok=True)
    Path("conf/farm.toml").write_bytes(text.encode(encoding))
    return load_config(models, "conf/farm.toml", flags)


def test_paths_are_relative_to_the_file_and_models_inherit(tmp_path):
    a, b = load(TEXT).models.values()
    assert (a.path, b.path) == (f"{tmp_path}/conf/modèles/a.onnx", f"{tmp_path}/conf/b.py:run")
    assert (a.precision, a.gpus, b.procs) == ("fp16", [1], 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_loads_the_same(encoding):
    assert load(TEXT.replace("\n", "\r\n"), encoding=encoding) == load(TEXT)


def test_flags_override_the_file(tmp_path):
    shapes = {"y": {"min": [1], "max": [2]}}
    config = load(TEXT, "a=new.onnx", "c.onnx", gpus="none", precision="fp32", max_batch=7, shapes=shapes, procs=None)
    a, b, c = config.models.values()
    assert (config.gpus, config.procs, a.gpus, a.precision, a.max_batch) == ("none", 2, None, "fp32", 7)
    assert (a.path, c.path) == (f"{tmp_path}/new.onnx", f"{tmp_path}/c.onnx")
    assert (list(a.shapes), b.shapes) == (["x", "y"], {})


def test_a_keyword_reaches_the_models_given_as_tables_unless_they_set_it():
    shapes = {"x": {"min": [1], "max": [2]}}
    tables = {"a": {"path": "a.onnx"}, "b": {"path": "b.py:run", "max_batch": 2, "procs": 3}}
    a, b = load_config(flags={"models": tables, "max_batch": 7, "procs": 2, "shapes": shapes}).models.values()
    assert (a.max_batch, a.procs, list(a.shapes)) == (7, None, ["x"])
    assert (b.max_batch, b.procs, b.shapes) == (2, 3, {})
    with pytest.raises(SetupError, match="missing required field `path`"):
        load_config(flags={"models": {"a": {}}, "shapes": shapes})


def test_with_no_model_it_is_farm_toml_or_else_the_demo():
    assert load_config().models["digits"].path == str(DEMO_MODEL)
    Path("farm.toml").write_text(TEXT, encoding="utf-8")
    assert list(load_config().models) == ["a", "b"]
    assert list(load_config(["runs/lr=0.1/best (2).onnx"]).models) == ["best _2_"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("procs = 2", "porcs = 2", "porcs: unknown setting. Did you mean 'procs'?"),
        ("gpus =", "gpu =", "models.a.gpu: unknown setting. Did you mean 'gpus'?"),
        ("min =", "mini =", "models.a.shapes.x.mini: unknown setting. Did you mean 'min'?"),
        ("procs = 4", "http = 80", "models.b.http: a setting of the whole farm. Move it above the first ["),
        ("procs = 2", "max_batch = 2", "max_batch: a setting of one model. Move it under [models.NAME]"),
        ("procs = 4", "procs = 0", "models.b.procs: Expected `int` >= 1"),
        ('"fp16"', '"half"', "precision: Invalid enum value 'half'. Choose from fp16, fp32, model"),
        ("[4, 8]", "[4, 1]", "models.a.shapes.x: min, opt and max need"),
        ('path = "b.py:run"', "", "models.b: Object missing required field `path`"),
        ("[models.b]", "[models.b.v2]", 'models.b.v2: unknown setting. If it is part of a name, quote that: "b.v2"'),
        ('"b.py:run"', '""', "models.b.path: Expected `str` of length >= 1"),
        ("[models.b]", "[models]", "models: give each model a table of its own, headed [models.NAME]"),
        ("[models.b]", "[[models.b]]", "models: give each model a table of its own"),
        ("procs = 4", "procs 4", "line 10"),
    ],
)
def test_an_error_names_the_file_and_the_key(old, new, message):
    with pytest.raises(SetupError, match=f"^conf/farm.toml.*{re.escape(message)}"):
        load(TEXT.replace(old, new))


def test_a_tilde_is_a_home_folder_only_if_there_is_such_a_user(tmp_path):
    a, b = load_config(["~/a.onnx", "~no-such-user/b.onnx"]).models.values()
    assert (a.path, b.path) == (f"{Path.home()}/a.onnx", f"{tmp_path}/~no-such-user/b.onnx")


def test_two_models_cannot_share_a_name():
    with pytest.raises(SetupError, match="two models are named 'model'"):
        load_config(["a/model.onnx", "b/model.onnx"])


@pytest.mark.parametrize("name", ["a/b", "a=b", ""])
def test_a_bad_name_in_a_dict_of_models_is_refused_as_a_name(name):
    with pytest.raises(SetupError, match=f"{name!r} cannot name a model"):
        Farm({name: DEMO_MODEL})


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [key for key in FarmConfig.__struct_fields__ + ModelConfig.__struct_fields__ if f"`{key}`" not in page] == []
