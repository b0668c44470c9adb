"""farm inspect, verify, infer and doctor."""

import json
import os
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import DOUBLE, FARM, run_farm, save_onnx

from farm import Farm
from farm.supervisor import gpus

CENTRED = "(float[n, 4] x) => (float[n, 4] z, float[n, 4] y) { z = Neg(x) m = ReduceMean<axes=[0]>(x) y = Sub(x, m) }"
PAIR = "(float[n, 4] a, float[n, 4] b) => (float[n, 4] file, float[n, 4] gap) { file = Add(a, b) gap = Sub(a, b) }"


def test_inspect_shows_the_signature_and_why_a_model_batches(onnx_file, device):
    files = onnx_file(DOUBLE, "double"), onnx_file(CENTRED, "centred")
    text = run_farm("inspect", *files, "--gpus", device, "--shape", "x=1x4:32x4").stdout
    assert "in   x: float32[1..32, 4]" in text and "out  y: float32[?, 4]" in text
    assert "batching on, up to 32 rows" in text and "batching off: its rows influence each other" in text
    report = json.loads(run_farm("inspect", files[0], "--gpus", "none", "--json").stdout)
    assert report["models"][0]["batching"] is True


def test_verify_passes_right_answers_and_fails_mixed_rows(onnx_file, device):
    centred = onnx_file(CENTRED, "centred")
    np.save("sample.npy", np.arange(20).reshape(5, 4))
    right = run_farm("verify", onnx_file(DOUBLE), centred, "--gpus", device, "--sample", "sample.npy")
    assert right.returncode == 0 and right.stdout.count("  ok") == 3, right.stderr
    mixed = run_farm("verify", centred, "--gpus", device, "--batching", "on")
    assert mixed.returncode == 1 and 'set batching = "off"' in mixed.stderr
    assert "z: alone 0, batched 0  ok" in mixed.stdout and "y: alone 0, batched 1  FAILED" in mixed.stdout


def test_verify_fails_a_model_that_differs_from_its_reference(onnx_file):
    other = onnx_file(DOUBLE.replace("Add", "Mul"), "other")
    result = run_farm("verify", onnx_file(DOUBLE), "--gpus", "none", "--reference", other)
    assert result.returncode == 1 and "FAILED" in result.stdout


def test_verify_says_that_a_random_model_cannot_be_compared(onnx_file):
    result = run_farm("verify", onnx_file(DOUBLE.replace("Add(x, x)", "RandomUniformLike(x)")), "--gpus", "none")
    assert result.returncode == 1 and "'y' differs from run to run" in result.stderr


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    with Farm(save_onnx(folder / "double.onnx", DOUBLE), save_onnx(folder / "pair.onnx", PAIR), gpus="none") as farm:
        yield lambda *arguments: run_farm("infer", "--address", farm.address, *arguments)


def test_infer_mirrors_a_folder_and_goes_on_past_bad_files(served):
    Path("in/deep").mkdir(parents=True)
    arrays = {"a.1": np.ones(4), "deep/a.1": np.ones((3, 4)), "many": np.arange(40_000.0).reshape(-1, 4)}
    for name, array in {**arrays, "bad_shape": np.ones(5), "objects": np.array([None])}.items():
        np.save(f"in/{name}.npy", array)
    Path("in/cut.npz").write_bytes(b"PK\3\4")
    for _ in range(2):  # the first run's answers are not the second's inputs
        result = served("in", "-o", "in/out", "-m", "double")
        assert result.returncode == 1 and "3 of 6 files failed" in result.stderr
    assert all(f"in/{name}" in result.stderr for name in ("bad_shape.npy", "objects.npy", "cut.npz"))
    assert len(list(Path("in/out").rglob("*.np?"))) == 3
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.load(f"in/out/{name}.npy"), np.float32(2 * array), strict=True)


def test_infer_follows_links_reports_broken_ones_and_skips_hidden_folders(served):
    for folder in ("store", "in/.cache"):
        Path(folder).mkdir(parents=True)
        np.save(f"{folder}/x.npy", np.ones(4))
    for link, target in (("linked", "../store"), ("circle", "."), ("gone.npy", "nowhere")):
        Path("in", link).symlink_to(target)
    result = served("in", "-o", "out", "-m", "double")
    assert "1 of 2 files failed" in result.stderr and "in/gone.npy" in result.stderr
    assert list(Path("out").rglob("*.npy")) == [Path("out/linked/x.npy")]


def test_infer_saves_no_text_that_numpy_would_cut_short(serve, python_file):
    farm = serve(python_file("def model(x): return [b'a', b'b\\0']"))
    np.save("x.npy", 1)
    result = run_farm("infer", "x.npy", "-o", "y.npy", "--address", farm.address)
    assert result.returncode == 1 and "ends in a zero byte" in result.stderr and not Path("y.npy").exists()


def test_inspect_gives_json_alone_whatever_a_model_prints(python_file):
    result = run_farm("inspect", python_file("print('hello')\ndef model(x): return x"), "--json")
    assert json.loads(result.stdout)["models"][0]["name"] == "model" and "hello" in result.stderr


def test_infer_takes_and_gives_named_arrays(served):
    np.savez("x.npz", a=np.full((2, 4), 5), b=np.ones((2, 4)))
    assert served("x.npz", "-m", "pair", "-o", "y.npz").returncode == 0
    assert {name: array[0, 0] for name, array in np.load("y.npz").items()} == {"file": 6, "gap": 4}
    assert served("x.npz", "-m", "pair", "--only", "gap").stdout.startswith("x.npz\n  gap: [[4. 4. 4. 4.]")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.npy -m double -o .", "would overwrite an input"),
        (". -m double -o out", "would share one answer file"),
        ("x.npz -m pair -o y.npy", "a .npy file holds one array"),
        ("x.npy -m duoble", "Did you mean 'double'"),
    ],
)
def test_infer_refuses_what_would_lose_data(served, arguments, message):
    np.save("x.npy", np.ones(4))
    np.savez("x.npz", a=np.ones(4), b=np.ones(4))
    result = served(*arguments.split())
    assert result.returncode == 1 and message in result.stderr
    assert sorted(os.listdir()) == ["x.npy", "x.npz"] and np.load("x.npy").sum() == 4


def test_doctor_finds_no_fault_in_a_working_install(device):
    result = run_farm("doctor", "--gpus", device)
    assert result.returncode == 0 and "FAULT" not in result.stdout and "ok     shared memory" in result.stdout
    assert ("ok     TensorRT on GPU 0" in result.stdout) == (device == "0")


def test_doctor_gives_each_fault_of_a_gpu_install_its_cure(tmp_path):
    if gpus.select(None):
        pytest.skip("this machine has a GPU")
    Path("nvidia-smi").write_text(
        '#!/bin/sh\n[ "$1" = -L ] && echo "GPU 0: A (UUID: GPU-1)" || { echo mismatch; exit 1; }'
    )
    Path("nvidia-smi").chmod(0o755)
    Path("tensorrt.py").write_text("__version__ = '8.2.1'")
    Path("pycuda.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(tmp_path)}
    result = run_farm("doctor", env=environment)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    for fault in ("driver: mismatch", "TensorRT: 8.2.1 is too old", "pycuda: the process that tried it died"):
        assert f"FAULT  {fault}" in result.stdout
    assert result.stdout.count("FAULT") == result.stdout.count("cure: ")


def test_doctor_faults_a_socket_folder_that_others_can_write_to(tmp_path):
    Path("open").mkdir()
    Path("open").chmod(0o777)
    moved = f"from farm import address; address.user_folder = lambda: {str(tmp_path / 'open')!r}; {FARM[-1]}"
    result = subprocess.run([*FARM[:-1], moved, "doctor", "--gpus", "none"], capture_output=True, text=True)
    assert result.returncode == 1 and "FAULT  sockets" in result.stdout


def test_infer_reports_an_archive_of_other_things_than_arrays(served):
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.writestr("cat.jpg", "no array")
    result = served("photos.zip", "-m", "double")
    assert result.returncode == 1 and "photos.zip: " in result.stderr and "Traceback" not in result.stderr
