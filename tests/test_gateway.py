"""Triton's own clients and curl, against one farm."""

import asyncio
import gzip
import json
import os
import queue
import shutil
import socket
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.grpc.aio as triton_grpc_aio
import tritonclient.http as triton_http
import tritonclient.http.aio as triton_http_aio
from gateway_support import GATED, fetch, inputs, port_of, tensor
from numpy.testing import assert_allclose, assert_array_equal
from support import reference, save_onnx, wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from farm import Farm, tensors
from farm.config import DEMO_MODEL

PAIR = "(float[n, 3] a, float[n, 3] b) => (float[n, 3] sum, float[n, 3] gap) { sum = Add(a, b) gap = Sub(a, b) }"
SOURCES = {
    "echo": "def model(x): return {'y': x}",
    "shout": "def model(x: list[str]): return [text.upper() for text in x]",
    "broken": "def model(x):\n    secret_line = 1\n    raise ValueError('no good')",
    "gated": GATED,
    "order": "import itertools\nturns = itertools.count()\n" + GATED.replace("return x", "return next(turns)"),
}
LIMIT = 8 << 20
A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.full((2, 3), 0.5, np.float32)
IMAGES = np.load(DEMO_MODEL.with_name("held_out.npz"))["image"][:5].astype(np.float32)
((SCORES_NAME, SCORES),) = reference(DEMO_MODEL, {"image": IMAGES}).items()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    models = {"digits": DEMO_MODEL, "pair": save_onnx(folder / "pair.onnx", PAIR)}
    for name, source in SOURCES.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        models[name] = f"{folder / name}.py:model"
    with Farm(models, gpus="none", http=0, grpc=0, gateway_procs=1, max_body_mb=LIMIT >> 20, drain_seconds=2) as farm:
        yield SimpleNamespace(client=farm.client(), http=port_of(farm, "HTTP"), grpc=port_of(farm, "gRPC"))


def connect(api, gateway):
    return api.InferenceServerClient(f"127.0.0.1:{gateway.http if 'http' in api.__name__ else gateway.grpc}")


@pytest.fixture(params=[triton_http, triton_grpc], ids=["http", "grpc"])
def triton(request, gateway):
    api = request.param
    with connect(api, gateway) as client:
        as_json = {"as_json": True} if api is triton_grpc else {}
        yield SimpleNamespace(api=api, client=client, as_json=as_json)


@pytest.fixture
def stub(gateway):
    with grpc.insecure_channel(f"127.0.0.1:{gateway.grpc}") as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def outstanding(gateway, name):
    return next(model["outstanding"] for model in gateway.client.status()["models"] if model["name"] == name)


def test_blocking_clients_get_right_answers(triton):
    api, client = triton.api, triton.client
    assert_allclose(client.infer("digits", inputs(api, image=IMAGES)).as_numpy(SCORES_NAME), SCORES, atol=1e-5)
    result = client.infer("pair", inputs(api, b=B, a=A), model_version="1", request_id="mine")
    assert_array_equal(result.as_numpy("sum"), A + B)
    assert_array_equal(result.as_numpy("gap"), A - B)
    assert result.get_response(**triton.as_json)["id"] == "mine"
    result = client.infer("pair", inputs(api, a=A, b=B), outputs=[api.InferRequestedOutput("gap")])
    assert_array_equal(result.as_numpy("gap"), A - B)
    assert result.as_numpy("sum") is None


@pytest.mark.parametrize("api", [triton_http_aio, triton_grpc_aio], ids=["http", "grpc"])
def test_asyncio_clients_each_get_their_own_answers(gateway, api):
    async def run():
        async with connect(api, gateway) as client:
            assert await client.is_server_ready()
            digits = await client.infer("digits", inputs(api, image=IMAGES))
            return digits, await asyncio.gather(*(client.infer("pair", inputs(api, a=A + n, b=B)) for n in range(200)))

    digits, pairs = asyncio.run(run())
    assert_allclose(digits.as_numpy(SCORES_NAME), SCORES, atol=1e-5)
    for n, result in enumerate(pairs):
        assert_array_equal(result.as_numpy("sum"), A + n + B)
        assert_array_equal(result.as_numpy("gap"), A + n - B)


def test_curl_gets_right_answers(gateway):
    def curl(model, request):
        url = f"http://127.0.0.1:{gateway.http}/v2/models/{model}/infer"
        reply = subprocess.check_output(["curl", "-sSf", "--noproxy", "*", url, "-d", json.dumps(request)])
        return {out["name"]: np.reshape(out["data"], out["shape"]) for out in json.loads(reply)["outputs"]}

    assert_allclose(curl("digits", tensor(IMAGES.tolist(), name="image"))[SCORES_NAME], SCORES, atol=1e-5)
    flat, nested = tensor(A.ravel().tolist(), shape=A.shape, name="a"), tensor(B.tolist(), name="b")
    outputs = curl("pair", {"inputs": flat["inputs"] + nested["inputs"]})
    assert_array_equal(outputs["sum"], A + B)
    assert_array_equal(outputs["gap"], A - B)


def test_health_metadata_config_index_and_statistics(triton):
    client, as_json = triton.client, triton.as_json
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("pair", "1")
    assert not client.is_model_ready("absent") and not client.is_model_ready("pair", "2")
    assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
    first = client.get_model_metadata("pair", **as_json)["inputs"][0]
    assert (first["name"], first["datatype"], list(map(int, first["shape"]))) == ("a", "FP32", [-1, 3])
    config = client.get_model_config("pair", **as_json)
    config = config.get("config", config)
    assert config["max_batch_size"] == 128
    assert [(out["data_type"], list(map(int, out["dims"]))) for out in config["output"]] == [("TYPE_FP32", [3])] * 2
    assert client.get_model_config("echo", **as_json)
    index = client.get_model_repository_index(**as_json)
    states = {model["name"]: model["state"] for model in (index["models"] if as_json else index)}
    assert states == dict.fromkeys(["digits", "pair", *SOURCES], "READY")

    def rows():
        return int(client.get_inference_statistics("pair", **as_json)["model_stats"][0].get("inference_count", 0))

    before = rows()
    client.infer("pair", inputs(triton.api, a=A, b=B))
    assert rows() == before + 2


def test_every_datatype_and_shape_comes_back_unchanged(triton):
    arrays = [np.array([[0, 1], [1, 0]], dtype) for dtype in tensors.NUMERIC]
    arrays += [np.array([b"", b"\xff\0", "é".encode()], object), np.zeros((0, 3), np.float32), np.array(7)]
    arrays += [np.arange(1_500_000, dtype=np.float32)]
    for x in arrays:
        y = triton.client.infer("echo", inputs(triton.api, x=x)).as_numpy("y")
        assert y.dtype == x.dtype
        assert_array_equal(y, x, strict=x.ndim > 0)


def test_a_model_of_text_gets_str(triton):
    result = triton.client.infer("shout", inputs(triton.api, x=np.array(["né", "b"], object)))
    assert result.as_numpy("output").tolist() == ["NÉ".encode(), b"B"]


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("UINT64", [0, 2**64 - 1]),
        ("INT64", [-(2**63), 2**63 - 1]),
        ("BOOL", [True, False]),
        ("FP16", [0.5, 2.0]),
        ("FP32", [float("nan"), float("-inf"), 1.0]),
        ("BYTES", ["NaN", "é"]),
    ],
)
def test_json_keeps_values_exact(gateway, datatype, data):
    status, body, _ = fetch(gateway.http, "/v2/models/echo/infer", tensor(data, datatype))
    assert status == 200, body
    (output,) = json.loads(body)["outputs"]
    assert (output["datatype"], repr(output["data"])) == (datatype, repr(data))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_gives_the_same_answer(gateway, encoding):
    path, text = "/v2/models/echo/infer", json.dumps(tensor(["größe"], "BYTES"), ensure_ascii=False)
    assert fetch(gateway.http, path, text.encode(encoding))[:2] == (200, fetch(gateway.http, path, text.encode())[1])


def test_each_output_is_json_or_binary_as_asked(gateway):
    wanted = [triton_http.InferRequestedOutput("gap", binary_data=False), triton_http.InferRequestedOutput("sum")]
    with connect(triton_http, gateway) as client:
        result = client.infer("pair", inputs(triton_http, a=A, b=B), outputs=wanted)
    assert [(out["name"], "data" in out) for out in result.get_response()["outputs"]] == [("gap", True), ("sum", False)]
    assert_array_equal(result.as_numpy("sum"), A + B)
    assert_array_equal(result.as_numpy("gap"), A - B)


def test_a_bare_tensor_needs_no_json(gateway):
    length = "Inference-Header-Content-Length"
    status, body, headers = fetch(gateway.http, "/v2/models/digits/infer", IMAGES.tobytes(), {length: "0"})
    assert status == 200, body
    assert_allclose(np.frombuffer(body[int(headers[length]) :], np.float32), SCORES.ravel(), atol=1e-5)


def test_typed_grpc_contents(stub):
    request = service_pb2.ModelInferRequest(model_name="echo")
    request.inputs.add(name="x", datatype="INT8", shape=[2]).contents.int_contents.extend([-3, 127])
    assert stub.ModelInfer(request).raw_output_contents == [np.array([-3, 127], np.int8).tobytes()]
    request.inputs[0].contents.int_contents[1] = 128
    with pytest.raises(grpc.RpcError, match="beyond INT8"):
        stub.ModelInfer(request)


def test_classification(triton):
    wanted = [triton.api.InferRequestedOutput(SCORES_NAME, class_count=2)]
    classes = triton.client.infer("digits", inputs(triton.api, image=IMAGES), outputs=wanted).as_numpy(SCORES_NAME)
    assert [[int(entry.split(b":")[1]) for entry in row] for row in classes] == np.argsort(-SCORES)[:, :2].tolist()


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(triton, algorithm):
    keys = ["request_compression_algorithm", "response_compression_algorithm"]
    options = dict.fromkeys(keys if triton.api is triton_http else ["compression_algorithm"], algorithm)
    assert_array_equal(triton.client.infer("echo", inputs(triton.api, x=A), **options).as_numpy("y"), A)
    with pytest.raises(InferenceServerException) as refusal:
        triton.client.infer("echo", inputs(triton.api, x=np.zeros(LIMIT + 1, np.uint8)), **options)
    assert refusal.value.status() in ("413", "StatusCode.RESOURCE_EXHAUSTED")


def test_a_stream_answers_in_order_and_outlives_a_bad_request(gateway):
    replies = queue.Queue()
    with connect(triton_grpc, gateway) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for n in range(1500):
            client.async_stream_infer(
                "absent" if n == 7 else "pair", inputs(triton_grpc, a=A + n, b=B), "", None, str(n)
            )
        for n in range(1500):
            reply = replies.get(timeout=60)
            if n == 7:
                assert "absent" in reply.message()
            else:
                assert reply.get_response().id == str(n)
                assert_array_equal(reply.as_numpy("sum"), A + n + B)


@pytest.mark.parametrize(
    ("model", "arrays", "options", "statuses", "words"),
    [
        ("absent", {"x": A}, {}, "404 NOT_FOUND", "no model named 'absent'"),
        ("echo", {"x": A}, {"model_version": "2"}, "404 NOT_FOUND", "no version '2'"),
        ("pair", {"a": A}, {}, "400 INVALID_ARGUMENT", "Add b"),
        ("pair", {"a": A.T, "b": B.T}, {}, "400 INVALID_ARGUMENT", "got shape [3, 2]"),
        ("echo", {"x": A}, {"sequence_id": 5}, "400 UNIMPLEMENTED", "sequence_id"),
        ("broken", {"x": A}, {}, "500 INTERNAL", "ValueError: no good"),
    ],
)
def test_errors_have_the_right_status_and_no_traceback(triton, model, arrays, options, statuses, words):
    with pytest.raises(InferenceServerException) as refusal:
        triton.client.infer(model, inputs(triton.api, **arrays), **options)
    assert refusal.value.status().removeprefix("StatusCode.") in statuses.split()
    assert words in refusal.value.message()
    assert "Traceback" not in str(refusal.value) and ".py" not in str(refusal.value)


def binary(size, shape, datatype="FP32"):
    entry = {"name": "x", "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}
    return json.dumps({"inputs": [entry]}).encode()


@pytest.mark.parametrize(
    ("body", "tail", "status", "words"),
    [
        (b"", None, 400, "JSON"),
        (b"{", None, 400, "JSON"),
        (b'{"id": "\xff", "inputs": []}', None, 400, "JSON"),
        (b'{"parameters": {"a": ' + b"[" * 100_000, None, 400, "JSON"),
        (b'{"id": "\\ud800 NaN", "inputs": []}', None, 400, "JSON"),
        ({}, None, 400, "inputs"),
        (tensor([1.5], "INT32"), None, 400, "INT32"),
        (tensor([256], "UINT8"), None, 400, "beyond UINT8"),
        (tensor([2**70], "INT64"), None, 400, "INT64"),
        (tensor([1e39]), None, 400, "beyond FP32"),
        (tensor(["1"]), None, 400, "FP32"),
        (tensor([None]), None, 400, "FP32"),
        (tensor([[1], [2, 3, 4]], shape=[2, 2]), None, 400, "differ in length"),
        (tensor([1], shape=[2]), None, 400, "takes 2"),
        (tensor([1], shape=[-1]), None, 400, "negative"),
        (tensor([], shape=[0, 2**62, 2**62]), None, 413, "may hold"),
        (tensor([1], "BF16"), None, 400, "BF16"),
        ({"inputs": tensor([1])["inputs"] * 2}, None, 400, "name of its own"),
        ({**tensor([1]), "parameters": {"timeout": "soon"}}, None, 400, "timeout"),
        ({**tensor([1]), "outputs": [{"name": "z"}]}, None, 400, "'z'"),
        ({**tensor([1]), "outputs": [{"name": "y", "parameters": {"shared_memory_region": "r"}}]}, None, 400, "shared"),
        (binary(4, [1]), b"123", 400, "got 3 bytes"),
        (binary(4, [1]), b"12345", 400, "add up"),
        (binary(-4, [1]), b"1234", 400, "binary_data_size"),
        (binary(5, [1], "BYTES"), b"\x09\0\0\0a", 400, "4-byte length"),
        (binary(5, [1], "BYTES"), b"\x01\0\0\0\xff", 400, "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_bodies_are_refused_with_the_cause(gateway, body, tail, status, words):
    headers = {"Inference-Header-Content-Length": len(body)} if tail else {}
    code, reply, _ = fetch(gateway.http, "/v2/models/echo/infer", body + tail if tail else body, headers)
    assert (code, words in json.loads(reply)["error"]) == (status, True), reply


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/nowhere", None, {}, 404),
        ("/v2/models/absent", None, {}, 404),
        ("/v2/models/echo/infer", None, {}, 405),
        ("/v2/repository/models/echo/unload", b"", {}, 400),
        ("/v2/models/echo/infer", b"{}", {"Inference-Header-Content-Length": "3"}, 400),
        ("/v2/models/echo/infer", b"{}", {"Content-Encoding": "br"}, 415),
        ("/v2/models/echo/infer", b"{}", {"Content-Encoding": "gzip"}, 400),
        ("/v2/models/echo/infer", gzip.compress(b"{}", mtime=0)[:-1], {"Content-Encoding": "gzip"}, 400),
        ("/v2/models/echo/infer", b"", {"Content-Length": str(LIMIT + 1)}, 413),
        ("/v2/models/echo/infer", [bytes(1 << 20)] * 9, {}, 413),
        ("/v2/models/echo/infer", tensor([1]), {"Origin": "https://example.com"}, 403),
        ("/v2/models/echo/infer", tensor([1]), {"Origin": "null"}, 403),
        ("/v2/models/echo/infer", tensor([1]), {"Origin": "http://localhost:1"}, 403),
        ("/v2/models/echo/infer", tensor([1]), {"Origin": "http://example.com", "Host": "example.com"}, 403),
        ("/metrics", None, {"Host": "example.com"}, 403),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_refused(gateway, path, body, headers, status):
    code, reply, _ = fetch(gateway.http, path, body, headers)
    assert (code, list(json.loads(reply))) == (status, ["error"])


def test_a_caller_that_expects_100_continue_gets_it(gateway):
    body = json.dumps(tensor([1])).encode()
    head = f"POST /v2/models/echo/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", gateway.http), 30) as connection:
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def gate_request(gate, **parameters):
    return {**tensor([str(gate)], "BYTES", shape=[]), "parameters": parameters}


def test_the_timeout_is_in_microseconds(triton, tmp_path):
    gate = np.array(bytes(tmp_path / "gate"), object)
    with pytest.raises(InferenceServerException) as refusal:
        triton.client.infer("gated", inputs(triton.api, x=gate), timeout=200_000)
    (tmp_path / "gate").touch()
    assert refusal.value.status() in ("504", "StatusCode.DEADLINE_EXCEEDED")
    triton.client.infer("gated", inputs(triton.api, x=gate), timeout=60_000_000)


@pytest.mark.parametrize(
    ("headers", "parameters"), [({"Farm-Caller": "polite"}, {}), ({}, {"priority": 1})], ids=["fairness", "priority"]
)
def test_a_request_overtakes_a_flood(gateway, tmp_path, headers, parameters):
    def turn(headers, parameters):
        reply = fetch(gateway.http, "/v2/models/order/infer", gate_request(tmp_path / "gate", **parameters), headers)
        return json.loads(reply[1])["outputs"][0]["data"][0]

    with ThreadPoolExecutor(41) as pool:
        flood = [pool.submit(turn, {}, {}) for _ in range(40)]
        wait_until(lambda: outstanding(gateway, "order") == 40)
        late = pool.submit(turn, headers, parameters)
        wait_until(lambda: outstanding(gateway, "order") == 41)
        (tmp_path / "gate").touch()
    assert sum(other.result() < late.result() for other in flood) < 15


def test_callers_that_hang_up_cancel_their_requests(gateway, stub, tmp_path):
    gate = bytes(tmp_path / "gate")
    ahead = [gateway.client.submit(gate, "gated") for _ in range(10)]
    request = service_pb2.ModelInferRequest(model_name="gated")
    request.inputs.add(name="x", datatype="BYTES").contents.bytes_contents.append(gate)
    body = json.dumps(gate_request(gate.decode()))
    wait_until(lambda: outstanding(gateway, "gated") == 10)
    calls = [stub.ModelInfer.future(request), stub.ModelStreamInfer(iter([request] * 3))]
    with socket.create_connection(("127.0.0.1", gateway.http)) as connection:
        head = f"POST /v2/models/gated/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: outstanding(gateway, "gated") == 15)
    for call in calls:
        call.cancel()
    wait_until(lambda: outstanding(gateway, "gated") == 10)
    (tmp_path / "gate").touch()
    assert [pending.result() for pending in ahead] == [gate] * 10


def test_keepalive_pings_do_not_end_a_slow_call(gateway, tmp_path):
    url, x = f"127.0.0.1:{gateway.grpc}", inputs(triton_grpc, x=np.array(bytes(tmp_path / "gate"), object))
    eager = triton_grpc.KeepAliveOptions(keepalive_time_ms=100, http2_max_pings_without_data=0)
    with triton_grpc.InferenceServerClient(url, keepalive_options=eager) as client:
        with pytest.raises(InferenceServerException) as refusal:
            client.infer("gated", x, client_timeout=2)
        (tmp_path / "gate").touch()
    assert refusal.value.status() == "StatusCode.DEADLINE_EXCEEDED"


def test_a_burst_of_cancellations_spares_the_other_calls_of_its_channel(gateway, stub, tmp_path):
    request = service_pb2.ModelInferRequest(model_name="gated")
    request.inputs.add(name="x", datatype="BYTES").contents.bytes_contents.append(bytes(tmp_path / "gate"))
    bystander, *unwanted = (stub.ModelInfer.future(request) for _ in range(1500))
    wait_until(lambda: outstanding(gateway, "gated") == 1500)
    for call in unwanted:
        call.cancel()
    (tmp_path / "gate").touch()
    assert bystander.result(60).raw_output_contents[0].endswith(b"gate")


PERF_ANALYZER = os.environ.get("PERF_ANALYZER") or shutil.which("perf_analyzer")


@pytest.mark.skipif(not PERF_ANALYZER, reason="needs perf_analyzer on PATH, or its path in PERF_ANALYZER")
@pytest.mark.parametrize("protocol", ["http", "grpc", "grpc --streaming"])
def test_perf_analyzer_completes_a_run(gateway, protocol):
    url = f"127.0.0.1:{getattr(gateway, protocol[:4])}"
    options = f"-m pair -b 2 -u {url} -i {protocol} --concurrency-range 4 -p 300 --stability-percentage 999"
    run = subprocess.run([PERF_ANALYZER, *options.split()], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0 and "infer/sec" in run.stdout, run.stdout + run.stderr
