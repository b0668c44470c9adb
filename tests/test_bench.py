import json
import socket
from pathlib import Path

import numpy as np
import pytest
from support import DOUBLE, run_farm

from farm.bench import cases
from farm.bench.callers import INTERFACES, Load, Target
from farm.bench.runner import Runner
from farm.cli import describe

BRIEF = ("--seconds", 0.2, "--clients", 2, "--in-flight", 4)


def test_a_model_is_measured_bare_and_through_a_private_farm(onnx_file):
    result = run_farm("bench", onnx_file(DOUBLE), "--gpus", "none", *BRIEF, "--json", "--plot")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["ceiling"]["best_rate"] == max(report["ceiling"]["rates"].values()) > 0
    assert {entry["load"]["interface"] for entry in report["results"]} == {"infer", "submit", "poisson"}
    assert not any(entry["wrong"] or entry["failures"] for entry in report["results"])
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")


def test_mixed_up_replies_from_a_running_farm_are_caught(serve, python_file):
    model = python_file("def model(x):\n    return x[::-1]\nmodel.batching = True")
    np.save("rows.npy", np.arange(64.0).reshape(16, 4))
    arguments = ("--address", serve(model).address, "--sample", "rows.npy", "--seconds", 1, "--in-flight", 32)
    result = run_farm("bench", *arguments, "--clients", 2)
    assert result.returncode == 1 and "replies differ" in result.stderr
    assert all(word in result.stdout for word in ("requests/s", "p99", "compute"))


def test_every_interface_gets_right_replies(serve, onnx_file):
    farm = serve(onnx_file(DOUBLE))
    (info,) = describe.infos(farm.client().status())
    target = Target(farm.address, None, info.name, cases.answer(farm.client(), info, cases.inputs_for(info, None, 1)))
    with Runner(1) as runner:
        for interface in INTERFACES:
            load = Load(interface, 1, 4, rate=500, seconds=0.1, warm_up=0)
            while not (result := runner.run(target, load)).rate:  # a busy machine may miss so short a window
                load.seconds *= 2
            assert (result.wrong, result.failures) == (0, {})


@pytest.mark.parametrize(("arguments", "message"), [((), "no farm answers"), (("--plot", "a/b.png"), "cannot draw")])
def test_a_mistake_gets_a_message(arguments, message):
    result = run_farm("bench", *arguments)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_a_model_that_cannot_be_measured_gets_a_message(python_file):
    result = run_farm("bench", python_file("def model(x): return x"), *BRIEF)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "give a sample input" in result.stderr.splitlines()[-1]


def test_a_private_farm_leaves_the_config_s_ports_and_other_models_alone(onnx_file):
    onnx_file(DOUBLE, "a"), onnx_file(DOUBLE.replace("x", "z"), "b")
    np.savez("a.npz", x=np.arange(8.0).reshape(2, 4))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        models = '[models.a]\npath = "a.onnx"\nsample = "a.npz"\n[models.b]\npath = "b.onnx"'
        Path("two.toml").write_text(f'gpus = "none"\nmetrics = {taken.getsockname()[1]}\n{models}')
        result = run_farm("bench", "--config", "two.toml", "--model", "a", *BRIEF)
    assert result.returncode == 0, result.stderr


def test_a_load_that_gets_no_answer_in_time_still_gives_valid_json(serve, python_file):
    farm = serve(python_file("import time\ndef model(): time.sleep(0.6); return 1"))
    np.savez("none.npz")
    arguments = ("--address", farm.address, "--sample", "none.npz", "--seconds", 0.01, "--clients", 1, "--in-flight", 1)
    report = json.loads(run_farm("bench", *arguments, "--json").stdout, parse_constant=pytest.fail)
    assert report["results"][0]["p50_ms"] is None
