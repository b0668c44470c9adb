"""Python models, and pipelines made of them."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import DOUBLE, run_farm, save_onnx, wait_until

from farm import BadInput, DeadlineExceeded, Farm, FarmClient, ModelError
from farm.errors import SetupError

SOURCE = """
from __future__ import annotations
import dataclasses, os, sys, time
from pathlib import Path
import numpy as np
from farm import AsyncFarmClient, BadInput, DeadlineExceeded, FarmClient
from helper import OFFSET

client = FarmClient()

def arrays(x, scale=2):
    x *= scale
    return {"scaled": x, "total": x.sum() + OFFSET}

def text(words: str): return words.upper(), len(words)
def raw(data: bytes): return data[::-1]
def listed(words: List[str], note: str | None = None, either: str | list[str] = ""): return repr((words, note, either))
def positional(a, b=1, c=2, /): return a + 10 * b + 100 * c

class Module:
    def __call__(self, *arguments, **named): return self.forward(*arguments, **named)
    __call__.__module__ = "torch.nn.modules.module"
    def forward(self, x): return x + 1

def anything(**inputs): return sorted(inputs)
def declared(x): return x / 2
def nothing(x): return None
def lost(x): return client.infer(x, "no_such_model")
def circle(x): return client.infer(x, "circle")

def fails(how: str):
    if how == "exit":
        sys.exit(3)
    raise {"value": ValueError, "input": BadInput}[how]("no good")

@dataclasses.dataclass
class Counts:
    calls: int = 0
    def __call__(self):
        self.calls += 1
        return self.calls

class Batched:
    batching = True
    def __call__(self, x):
        time.sleep(0.005)
        if (x < 0).any():
            raise ValueError("negative")
        return x + 1

def lengths(words: list[str]): return {"upper": [word.upper() for word in words], "size": list(map(len, words))}
lengths.batching = True

def forgetful(x): return x.sum()
forgetful.batching = True

def middle(x): return client.infer(x, "double") + 1
def outer(x): return sum(client.map([x, x], "middle")) + client.infer(x, "double")

async def awaits(x):
    async with AsyncFarmClient() as other:
        return await other.infer(x, "double")

def gate(path: str):
    while not os.path.exists(path):
        time.sleep(0.01)
    return 1

def impatient(path: str):
    try:
        return client.infer(path, "gate", timeout=1000)
    except DeadlineExceeded:
        Path(path + ".gave-up").touch()
        raise
"""
NAMES = "arrays text raw listed positional Module anything declared nothing lost circle fails Counts Batched lengths forgetful middle outer awaits gate impatient"  # noqa: E501


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    (folder / "app.py").write_text(SOURCE)
    (folder / "helper.py").write_text("OFFSET = 100")
    models = {name: {"path": f"{folder}/app.py:{name}"} for name in NAMES.split()}
    models["declared"] |= {
        "inputs": {"x": {"dtype": "int32", "shape": [-1, 2]}},
        "outputs": {"half": {"dtype": "float16", "shape": [-1, 2]}},
    }
    models["outer"]["procs"] = 2
    models["double"] = {"path": save_onnx(folder / "double.onnx", DOUBLE)}
    with Farm(models=models, gpus="none", drain_seconds=1) as farm, farm.client(120) as client:
        yield client


def test_a_model_takes_arrays_text_or_bytes(client):
    x = np.arange(100_000)
    result = client.infer(x, "arrays")
    assert (result["scaled"] == 2 * x).all() and result["total"] == 2 * x.sum() + 100 and x[1] == 1
    assert client.infer({"x": [1], "scale": 5}, "arrays", outputs=["scaled"]).tolist() == [5]
    assert client.infer("größe\0", "text") == {"output_0": "GRÖSSE\0", "output_1": 6}
    assert client.infer(b"\0ab" * 100_000, "raw") == b"ba\0" * 100_000
    assert client.infer({"b": 1, "a": "text"}, "anything") == ["a", "b"]


def test_a_parameter_gets_what_its_signature_says(client):
    given = {"words": b"one", "note": [b"two"], "either": ["three"]}
    assert client.infer(given, "listed") == repr((["one"], "two", ["three"]))
    with pytest.raises(BadInput, match="got 2 strings, and the model takes one"):
        client.infer(["a", "b"], "text")
    assert client.infer({"a": 5, "c": 3}, "positional") == 315
    assert client.infer(1, "Module") == 2


def test_declared_tensors_are_checked_and_cast(client):
    np.testing.assert_array_equal(client.infer([1, 3], "declared"), np.float16([0.5, 1.5]), strict=True)
    with pytest.raises(BadInput, match=r"takes x: int32\[\?, 2\]"):
        client.infer([[1, 2, 3]], "declared")


def test_a_class_is_set_up_once_and_never_probed(client):
    assert [client.infer({}, "Counts") for _ in range(3)] == [1, 2, 3]


def test_only_a_model_that_asks_is_batched(client):
    futures = [client.submit([[-1 if index == 9 else index]], "Batched") for index in range(60)]
    assert isinstance(futures.pop(9).exception(), ModelError)
    assert [future.result().item() for future in futures] == [index + 1 for index in range(60) if index != 9]
    assert max(future.timing.batch_size for future in futures) > 1
    futures = [client.submit([index], "arrays") for index in range(60)]
    assert [future.result()["total"] for future in futures] == [2 * index + 100 for index in range(60)]


def test_rows_of_text_are_split_and_rejoined_in_order(client):
    words = [f"é{index}" * (index % 300) for index in range(2000)]
    assert client.infer(words, "lengths", outputs=["upper"]) == [word.upper() for word in words]
    assert client.infer("one", "lengths") == {"upper": "ONE", "size": 3}


@pytest.mark.parametrize(
    ("model", "value", "kind", "message"),
    [
        ("fails", "value", ModelError, "raised ValueError: no good"),
        ("fails", "exit", ModelError, "raised SystemExit: 3"),
        ("fails", "input", BadInput, "no good"),
        ("nothing", 1, ModelError, "returned something that cannot be sent"),
        ("forgetful", [1, 2], ModelError, "one row of output per row of input"),
        ("lost", 1, ModelError, "no model named 'no_such_model'"),
        ("circle", 1, BadInput, "leads back to 'circle'"),
    ],
)
def test_a_failure_reaches_the_caller_and_costs_no_worker(client, model, value, kind, message):
    with pytest.raises(kind, match=message):
        client.infer(value, model)
    assert client.status()["restarts"] == 0


def test_pipelines_three_deep_do_not_deadlock_under_load(client):
    def work(thread):
        inputs = [np.full((1, 4), 1000 * thread + index, np.float32) for index in range(40)]
        model, expected = [("outer", lambda x: 6 * x + 2), ("middle", lambda x: 2 * x + 1)][thread % 2]
        return all((y == expected(x)).all() for x, y in zip(inputs, client.map(inputs, model), strict=True))

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(16)))


def test_a_coroutine_may_call_other_models(client):
    assert [client.infer([n] * 4, "awaits").tolist() for n in (1, 2)] == [[2] * 4, [4] * 4]


def test_a_nested_call_inherits_the_deadline(client, tmp_path):
    gate = tmp_path / "gate"
    with pytest.raises(DeadlineExceeded):
        client.infer(str(gate), "impatient", timeout=1.5)
    wait_until((tmp_path / "gate.gave-up").exists)
    gate.touch()
    assert client.infer(str(gate), "impatient") == 1


def test_only_local_callers_see_the_traceback(serve, python_file, tmp_path):
    assert run_farm("keygen", tmp_path / "keys").returncode == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    farm = serve(python_file("def model(x):\n    return {}['secret' * 0]"), address=address, keys=tmp_path / "keys")
    local = farm.client().submit(1).exception()
    with FarmClient(address, keys=tmp_path / "keys") as client:
        remote = client.submit(1).exception()
    assert type(local) is type(remote) is ModelError
    assert 'model.py", line 2' in local.traceback and "secret" in str(local)
    assert str(remote) == "model 'model' raised KeyError: ''"


def test_an_empty_list_passes_for_text_both_ways(serve, python_file):
    path = python_file("def model(words: list[str]): return [word.upper() for word in words]")
    client = serve(path, outputs={"loud": {"dtype": "str"}}).client()
    assert client.infer(["a"]) == ["A"] and client.infer([]) == []


def test_a_script_that_serves_itself_unguarded_is_told_so(python_file):
    path = python_file("""
        from farm import Farm
        def model(x): return x
        Farm(f"{__file__}:model", gpus="none").start()
    """)
    with pytest.raises(SetupError, match='if __name__ == "__main__"'):
        Farm(path, gpus="none").start()
