"""The gateway as an operator meets it: set-up, tokens, TLS, start, death and drain."""

import asyncio
import json
import os
import queue
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import trustme
from gateway_support import GATED, fetch, free_port, inputs, port_of, status_of, tensor
from support import DOUBLE, wait_until
from tritonclient.utils import InferenceServerException

from farm.config import FarmConfig
from farm.errors import SetupError
from farm.gateway.convoy import Convoy
from farm.supervisor import services

X = np.ones((1, 4), np.float32)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"http": "0.0.0.0:0"}, "needs a token"),
        ({"http": 0, "grpc": "0.0.0.0:0"}, "needs a token"),
        ({"http": "eighty"}, "give a port"),
        ({"metrics": 70000}, "give a port"),
        ({"http": 0, "token_file": "absent"}, "cannot read absent"),
        ({"http": 0, "token_file": os.devnull}, "must hold one token"),
        ({"http": 0, "tls_cert": "cert.pem"}, "both"),
        ({"http": 0, "tls_cert": os.devnull, "tls_key": os.devnull}, "PEM certificate"),
    ],
)
def test_bad_settings_name_their_cure(settings, words):
    with ExitStack() as stack, pytest.raises(SetupError, match=words):
        services.service_roles(FarmConfig(**settings), stack)


@pytest.mark.parametrize("flag", ["http", "grpc", "metrics"])
def test_a_port_is_loopback_and_never_shared_with_a_second_farm(flag):
    port = free_port()
    with ExitStack() as stack:
        roles = services.service_roles(FarmConfig(**{flag: port}), stack)
        assert f"127.0.0.1:{port}" in next(iter(roles.values())).serves[0]
        with pytest.raises(SetupError, match=f"cannot listen on {port} for --{flag}.*in use"):
            services.service_roles(FarmConfig(**{flag: port}), stack)


def test_other_hosts_are_served_with_a_token_or_by_choice(monkeypatch):
    with ExitStack() as stack:
        assert services.service_roles(FarmConfig(grpc="0.0.0.0:0", insecure=True), stack)
        monkeypatch.setenv("FARM_TOKEN", "sesame")
        assert services.service_roles(FarmConfig(grpc="0.0.0.0:0"), stack)


def test_without_the_extra_only_metrics_start(up, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({services._EXTRA}))")
    environment, port = {**os.environ, "PYTHONPATH": str(tmp_path)}, free_port()
    refused = up("--gpus", "none", "--http", 0, env=environment)
    assert refused.process.wait(60) != 0
    assert ".[gateway]" in refused.output and "Traceback" not in refused.output
    up("--gpus", "none", "--metrics", port, env=environment).ready()
    assert b"farm_ready 1.0" in fetch(port, "/metrics")[1]


def test_token_and_tls(serve, onnx_file, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    issued.private_key_pem.write_to_path("key.pem")
    (tmp_path / "token").write_text("sesame\n")
    farm = serve(onnx_file(DOUBLE), http=0, grpc=0, token_file="token", tls_cert="cert.pem", tls_key="key.pem")
    assert "sesame" not in json.dumps(farm.client().status())
    port = port_of(farm, "HTTP")

    def curl(path, token, *more):
        command = ["curl", "-s", "--noproxy", "*", "--cacert", "ca.pem", "-o", os.devnull, "-w", "%{http_code}", *more]
        authorization = ["-H", f"Authorization: Bearer {token}"] if token else []
        return int(subprocess.check_output([*command, *authorization, f"https://127.0.0.1:{port}{path}"]))

    assert [curl(f"/v2/health/{probe}", None) for probe in ("live", "ready")] == [200, 200]
    for path, *more in (["/v2/models/model/infer", "-d", json.dumps(tensor(X.tolist()))], ["/metrics"], ["/v2"]):
        assert [curl(path, token, *more) for token in (None, "sesam", "é", "sesame")] == [401, 401, 401, 200]
    with pytest.raises((OSError, ssl.SSLError)):
        fetch(port, "/v2/health/live")

    url, replies = f"127.0.0.1:{port_of(farm, 'gRPC')}", queue.Queue()
    with triton_grpc.InferenceServerClient(url, ssl=True, root_certificates="ca.pem") as client:
        assert client.is_server_live() and client.is_server_ready()
        result = client.infer("model", inputs(triton_grpc, x=X), headers={"authorization": "Bearer sesame"})
        assert (result.as_numpy("y") == 2).all()
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("model", inputs(triton_grpc, x=X), headers={"authorization": "Bearer wrong"})
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.get_model_repository_index()
        client.start_stream(lambda result, error: replies.put(error))
        assert "UNAUTHENTICATED" in replies.get(timeout=60).status()


def test_live_but_not_ready_while_a_model_loads(up, python_file, tmp_path):
    source = "import os, time\nwhile not os.path.exists('loaded'): time.sleep(0.01)\ndef model(x): return x"
    http, rpc, metrics = free_port(), free_port(), free_port()
    farm = up(python_file(source), "--http", http, "--grpc", rpc, "--metrics", metrics)
    for port in (http, metrics):
        wait_until(lambda port=port: status_of(port, "/v2/health/live") == 200)
        assert status_of(port, "/v2/health/ready") == 503
        assert b"farm_ready 0.0" in fetch(port, "/metrics")[1]
    assert fetch(http, "/v2/models/model/infer", tensor([1]))[0] == 503
    (tmp_path / "loaded").touch()
    assert f"HTTP at http://127.0.0.1:{http}" in farm.ready().output
    assert status_of(http, "/v2/health/ready") == status_of(metrics, "/v2/health/ready") == 200
    assert fetch(http, "/v2/models/model/infer", tensor([1]))[0] == 200


def test_a_full_queue_is_429_and_dead_gateways_are_replaced(serve, python_file, tmp_path):
    farm = serve(python_file(GATED), http=0, grpc=0, gateway_procs=2, max_queue=1)
    client, port, request = farm.client(), port_of(farm, "HTTP"), tensor([str(tmp_path / "gate")], "BYTES", [])
    held = client.submit(bytes(tmp_path / "gate"))
    wait_until((tmp_path / "gate.started").exists)
    status, _, headers = fetch(port, "/v2/models/model/infer", request)
    assert (status, headers["Retry-After"]) == (429, "1")
    (tmp_path / "gate").touch()
    held.result()

    def ready():
        return {service["pid"] for service in client.status()["services"] if service["state"] == "ready"}

    before = ready()
    for pid, number in zip(before, (signal.SIGKILL, signal.SIGTERM), strict=True):
        os.kill(pid, number)
    wait_until(lambda: len(ready() - before) == 2, 60)
    assert {fetch(port, "/v2/models/model/infer", request)[0] for _ in range(20)} == {200}
    with triton_grpc.InferenceServerClient(f"127.0.0.1:{port_of(farm, 'gRPC')}") as triton:
        assert triton.is_server_ready()


def test_a_grpc_retry_policy_applies_to_a_refusal(serve, python_file):
    source = """
        import itertools, farm
        calls = itertools.count(1)
        def model(x):
            if next(calls) % 3:
                raise farm.Overloaded("busy")
            return x
    """
    waits = {"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1}
    policy = {"maxAttempts": 3, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"], **waits}
    options = [("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]}))]
    port = port_of(serve(python_file(source), grpc=0), "gRPC")
    with triton_grpc.InferenceServerClient(f"127.0.0.1:{port}", channel_args=options) as triton:
        assert (triton.infer("model", inputs(triton_grpc, x=X)).as_numpy("output") == X).all()


def test_a_drain_answers_what_was_accepted_and_waits_for_no_idle_caller(up, python_file, tmp_path):
    (tmp_path / "slow.toml").write_text("drain_seconds = 600\ngateway_procs = 1")
    http, rpc, gate = free_port(), free_port(), tmp_path / "gate"
    farm = up(python_file(GATED), "--config", "slow.toml", "--http", http, "--grpc", rpc).ready()
    request, replies = tensor([str(gate)], "BYTES", []), queue.Queue()
    x, body = inputs(triton_grpc, x=np.array(bytes(gate), object)), json.dumps(request).encode()
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(2))
        triton = stack.enter_context(triton_grpc.InferenceServerClient(f"127.0.0.1:{rpc}"))
        stack.callback(gate.touch)
        stack.enter_context(socket.create_connection(("127.0.0.1", http)))
        half_sent = stack.enter_context(socket.create_connection(("127.0.0.1", http), 60))
        head = f"POST /v2/models/model/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        half_sent.sendall(head.encode() + body[:5])
        over_http = pool.submit(fetch, http, "/v2/models/model/infer", request)
        over_grpc = pool.submit(triton.infer, "model", x)
        triton.start_stream(lambda result, error: replies.put(error or result))
        triton.async_stream_infer("model", x)
        wait_until(lambda: farm.status()["models"][0]["outstanding"] == 3)
        farm.process.terminate()
        wait_until(lambda: status_of(http, "/v2/health/ready") is None)
        half_sent.sendall(body[5:])
        gate.touch()
        assert over_http.result()[0] == 200 and half_sent.recv(100).startswith(b"HTTP/1.1 200")
        assert over_grpc.result().as_numpy("output") == replies.get(timeout=60).as_numpy("output") == bytes(gate)
        assert "UNAVAILABLE" in replies.get(timeout=60).status()
        assert farm.process.wait(60) == 0
    assert "Traceback" not in farm.output and "warning" not in farm.output


def test_a_convoy_holds_no_lone_request_and_loses_none_of_a_crowd(monkeypatch):
    monkeypatch.setattr("farm.gateway.convoy._BUSY_GAP_SECONDS", 60)

    async def run():
        convoy, sent = Convoy(), {}

        def join(number):
            return convoy.join(lambda: sent.setdefault(number, asyncio.get_running_loop().create_future()))

        tickets = [join(0)]
        assert list(sent) == [0]
        tickets += map(join, range(1, 99))
        assert 98 not in sent
        tickets.pop().cancel()
        while len(sent) < 98:
            await asyncio.sleep(0.001)
        for number, future in sent.items():
            future.set_result(number)
        assert await asyncio.gather(*tickets) == list(sent) == list(range(98))

    asyncio.run(run())
