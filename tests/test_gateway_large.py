"""Large requests and replies: the gateway delivers them whole, and then lets go of them."""

import asyncio
import itertools
import json
import queue
import socket
import ssl
import time
from contextlib import ExitStack
from http.client import HTTPResponse

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
import trustme
from gateway_support import free_port, inputs, port_of, tensor
from support import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

ONES = "import numpy\ndef model(x): return numpy.ones(int(x[0]), 'u1')"
LARGE = 40 << 20


def ones(count, length=1):
    request = service_pb2.ModelInferRequest(model_name="model", raw_input_contents=[np.int64(count).tobytes() * length])
    request.inputs.add(name="x", datatype="INT64", shape=[length])
    return request


@pytest.fixture
def farm(serve, python_file):
    return serve(python_file(ONES), http=0, grpc=0, gateway_procs=1)


@pytest.fixture
def growth(farm):
    """Of the gateway's own memory."""
    gateway = psutil.Process(farm.client().status()["services"][0]["pid"])

    def private_bytes():
        memory = gateway.memory_info()
        return memory.rss - memory.shared

    before = private_bytes()
    return lambda: private_bytes() - before


def test_idle_connections_keep_no_replies(farm, growth):
    with ExitStack() as stack:
        for _ in range(8):
            triton = stack.enter_context(triton_http.InferenceServerClient(f"127.0.0.1:{port_of(farm, 'HTTP')}"))
            assert triton.infer("model", inputs(triton_http, x=[LARGE])).as_numpy("output").sum() == LARGE
        wait_until(lambda: growth() < 4 * LARGE)


def test_idle_streams_keep_no_replies(farm, growth):
    replies = queue.Queue()
    with ExitStack() as stack:
        for _ in range(8):
            triton = stack.enter_context(triton_grpc.InferenceServerClient(f"127.0.0.1:{port_of(farm, 'gRPC')}"))
            triton.start_stream(lambda result, error: replies.put(error or result))
            triton.async_stream_infer("model", inputs(triton_grpc, x=[LARGE]))
            assert replies.get(timeout=60).as_numpy("output").sum() == LARGE
        wait_until(lambda: growth() < 4 * LARGE)


def test_failed_grpc_calls_keep_no_requests(farm, growth):
    x = inputs(triton_grpc, x=np.full(LARGE // 32, -1))
    with triton_grpc.InferenceServerClient(f"127.0.0.1:{port_of(farm, 'gRPC')}") as triton:
        for model in ("model", "absent") * 50:
            with pytest.raises(InferenceServerException, match="negative|no model named"):
                triton.infer(model, x)
    wait_until(lambda: growth() < 10 * LARGE)


@pytest.mark.parametrize("small_ones_first", [0, 100])
def test_a_stream_of_large_replies_is_read_only_a_little_ahead_of_its_caller(farm, small_ones_first):
    small, large, client = ones(1), ones(8 << 20), farm.client()
    large.outputs.add(name="output")
    with grpc.insecure_channel(f"127.0.0.1:{port_of(farm, 'gRPC')}", [("grpc.max_receive_message_length", -1)]) as line:
        replies = service_pb2_grpc.GRPCInferenceServiceStub(line).ModelStreamInfer(
            iter([small] * small_ones_first + [large] * 100)
        )
        count = 0
        for reply in itertools.islice(replies, small_ones_first, None):
            count += 1
            assert len(reply.infer_response.raw_output_contents[0]) == 8 << 20
            assert client.status()["models"][0]["outstanding"] <= 40
    assert count == 100


def test_a_stream_may_be_written_in_full_before_it_is_read(farm):
    async def main():
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port_of(farm, 'gRPC')}") as line:
            call = service_pb2_grpc.GRPCInferenceServiceStub(line).ModelStreamInfer(timeout=120)
            for extra in range(100):
                await call.write(ones(1 << 20, length=(1 << 17) + extra))
            await call.done_writing()
            return [len(reply.infer_response.raw_output_contents[0]) async for reply in call]

    assert asyncio.run(main()) == [1 << 20] * 100


def test_a_drain_delivers_the_end_of_a_reply_over_tls(up, python_file, tmp_path):
    authority, context, port = trustme.CA(), ssl.create_default_context(), free_port()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("tls.pem")
    (tmp_path / "slow.toml").write_text("drain_seconds = 600\ngateway_procs = 1")
    tls = ("--tls-cert", "tls.pem", "--tls-key", "tls.pem")
    farm = up(python_file(ONES), "--config", "slow.toml", "--http", port, *tls).ready()
    body = json.dumps({**tensor([LARGE], "INT64"), "parameters": {"binary_data_output": True}})
    head = f"POST /v2/models/model/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"

    def connect():
        return context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60), server_hostname="127.0.0.1")

    with connect(), connect() as caller:  # the idle one holds nothing up
        caller.sendall((head + body).encode())
        reply = HTTPResponse(caller)
        reply.begin()
        farm.process.terminate()
        while reply.length:
            assert reply.read(1 << 16)
            time.sleep(0.003)  # a slow link
        assert farm.process.wait(60) == 0
