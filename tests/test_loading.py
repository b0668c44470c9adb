"""Models as people export them, and the one message that they get when one cannot be served."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support import DOUBLE, run_farm, save_onnx

from farm import BadInput
from farm.supervisor import gpus

DENSE = "(float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }"


def save_external(scale):
    Path("split").mkdir(exist_ok=True)
    Path("split/weights.bin").unlink(missing_ok=True)
    model = onnx.load(save_onnx("whole.onnx", DENSE, w=scale * np.eye(4, dtype=np.float32)))
    onnx.save(model, "split/m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)


def test_external_weights_are_served_and_are_part_of_the_version(serve):
    save_external(2)
    Path("split/weights.bin").rename("blob")
    Path("split/weights.bin").symlink_to("../blob")  # as in Hugging Face's cache
    farm = serve("split/m.onnx")
    assert farm.client().infer([1, 2, 3, 4]).tolist() == [2, 4, 6, 8]
    save_external(3)
    farm.reload()
    assert farm.client().infer([1, 2, 3, 4]).tolist() == [3, 6, 9, 12]


def test_a_shape_range_is_enforced(serve, onnx_file):
    file = onnx_file("(float[n, t] x) => (float[n, t] y) { y = Neg(x) }")
    client = serve(file, shapes={"x": {"min": [2, 3], "max": [4, 5]}}).client()
    for shape in [(1, 3), (4, 5), (9, 4)]:
        np.testing.assert_array_equal(client.infer(np.ones(shape)), -np.ones(shape, np.float32), strict=True)
    for length in (2, 6):
        with pytest.raises(BadInput, match=r"x \[2..4, 3..5\]"):
            client.infer(np.ones((2, length)))


def test_a_model_that_crashes_on_made_up_inputs_is_served_unbatched(serve, onnx_file):
    graph = """(float[n, 64, 1] x, int64[n, 2] sizes) => (float[n, ?, ?, 2] y) {
        length = ReduceMin<keepdims=0>(sizes) y = STFT(x, step, , length) }"""
    file = onnx_file(graph, step=np.int64(8))
    client = serve(file, procs=2).client()
    assert client.infer({"x": np.ones((1, 64, 1)), "sizes": [[16, 16]]}).shape == (1, 7, 9, 2)
    assert "batching off: the check told nothing" in run_farm("inspect", file, "--gpus", "none").stdout


@pytest.fixture
def broken():
    whole = Path(save_onnx("good.onnx", DOUBLE)).read_bytes()
    Path("cut.onnx").write_bytes(whole[:-20])
    Path("empty.onnx").touch()
    Path("model.pt").touch()
    Path("model.engine").write_bytes(b"ftrt")
    save_onnx("custom.onnx", "(float[n] x) => (float[n] y) { y = NoSuchOperator(x) }")
    save_onnx("listed.onnx", "(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }")
    save_external(1)
    Path("split/weights.bin").unlink()
    Path("app.py").write_text("def predict(x): return x\nclass Model:\n    def __init__(self): 1 / 0")
    Path("package").mkdir()
    Path("package/inner.py").write_text("from .other import f")
    Path("syntax.py").write_text("def f(:")
    Path("script.py").write_text("raise SystemExit(0)")
    Path("vast.toml").write_text('[models.a]\npath = "good.onnx"\nmax_queue_mb = 99999999999999')
    Path("quits.py").write_text("import os; os._exit(0)")


@pytest.mark.parametrize(
    ("arguments", "cause", "cure"),
    [
        ("good.onnx --gpus 0", "no NVIDIA GPU", "--gpus none"),
        ("god.onnx", "there is no file", "Did you mean 'good.onnx'"),
        ("cut.onnx --procs 3", "cut.onnx is not a usable ONNX model", "Export it again"),
        ("empty.onnx", "empty.onnx is not a usable ONNX model", "Export it again"),
        ("good.onnx custom.onnx", "NoSuchOperator", "Export it again"),
        ("listed.onnx", "'y' of", "with tensors there"),
        ("split/m.onnx", "weights.bin", "beside the model"),
        ("model.pt", "cannot serve", "export other formats to ONNX"),
        ("model.engine", "needs a GPU", "serve its ONNX file"),
        ("app.py:predcit", "named 'predcit'", "Did you mean 'predict'"),
        ("app.py:Model", "ZeroDivisionError: division by zero at line 3", "Fix that"),
        ("syntax.py:f", "SyntaxError", "Fix that"),
        ("package/inner.py:f", "relative import", "a file beside package/"),
        ("script.py:f", "SystemExit", "Fix that"),
        ("quits.py:f", "exited with status 0 while loading quits", "check the model"),
        ("good.onnx --shape y=1x4:2x4", "`shapes` names 'y'", "inputs are ['x']"),
        ("good.onnx --address tcp://a..b:5555", "not a host name", "Choose another"),
        ("good.onnx --metrics a..b:5555", "not a host name", "Choose another"),
        pytest.param(f"m=./{'a' * 300}.onnx", "name too long", "Check the path", id="unreachable"),
        ("--config vast.toml", "models.a.max_queue_mb", "<= 1000000000000"),
        ("--config nowhere.toml", "cannot read nowhere.toml", "Check the path"),
    ],
)
def test_farm_up_fails_once_with_the_cause_and_the_cure(broken, arguments, cause, cure):
    if "--gpus" in arguments and gpus.select(None):
        pytest.skip("this machine has a GPU")
    result = run_farm("up", "--gpus", "none", *arguments.split())
    *notes, message = result.stderr.split("Error: ", 1)
    assert result.returncode == 1 and not result.stdout
    assert all(line.startswith(("loading", "checking", "warming")) for line in notes[0].splitlines())
    assert cause in message and cure in message and len(message.splitlines()) == 1, message
