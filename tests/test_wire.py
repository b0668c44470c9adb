"""What a peer that is not our client can send, and the paths that large tensors take."""

import contextlib
import ctypes
import os
import random
import socket

import msgpack
import numpy as np
import psutil
import pytest
import zmq
from numpy.testing import assert_array_equal
from support import wait_until

from farm import BadInput, Farm, FarmClient, Unavailable, address, shm, wire
from farm.broker import door
from farm.broker.port import Port
from farm.broker.routes import Routes
from farm.config import Padding
from farm.spec import ModelInfo, TensorSpec

MODEL = """
import numpy as np
def model(x):
    return {"large": np.repeat(x[:, :1], 1 << 18, 1), "same": x, "small": x[:, :4]}
model.batching = True
"""
ONES = np.ones((1, 4), np.float32)


def form(shape=(1, 4), dtype="float32"):
    return msgpack.packb((None, [("x", dtype, shape)], ["same"]))


def infer(data=None, timeout=30, out=None, id=1, **described):
    return wire.encode(
        (wire.INFER, [(id, form(**described), [ONES.tobytes()] if data is None else data, timeout, out)])
    )


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    (file := tmp_path_factory.mktemp("wire") / "model.py").write_text(MODEL)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Farm(f"{file}:model", address=f"tcp://127.0.0.1:{port}", max_batch=4) as running:
        yield running
        assert running.client().status()["restarts"] == 0


class Raw:
    def __init__(self, endpoint, stack):
        self.identity, self._endpoint, self._stack = b"raw" + os.urandom(8), endpoint, stack
        self.socket = stack.enter_context(wire.open_socket(zmq.DEALER))
        self.socket.routing_id, self.socket.rcvtimeo, self.socket.rcvhwm = self.identity, 30_000, 10
        self.socket.connect(endpoint)

    def read(self):
        return wire.decode(memoryview(self.socket.recv_multipart()[0]))

    def ask(self, *frames):
        self.socket.send_multipart(frames)
        return self.read()

    def share(self, *fds):
        path = address.ipc_path(self._endpoint) + address.SHM_SUFFIX
        line = self._stack.enter_context(shm.connect(path, self.identity, blocking=True))
        for number, fd in enumerate(fds):
            shm.send(line, (shm.ADD, number), fd)
            os.close(fd)
        return line


@pytest.fixture
def raw(farm):
    with contextlib.ExitStack() as stack:
        yield lambda endpoint=None: Raw(endpoint or farm.client().address, stack)


MALFORMED = {
    "not a farm message": [b"GET / HTTP/1.1"],
    "not a farm": [b""],
    "protocol 2": [b"farm\x02" + infer()[5:]],
    "truncated": [infer()[:-3]],
    "trailing": [infer() + b"\0"],
    "Invalid value 'down'": [wire.encode(["down"])],
    "Invalid value 'run'": [wire.encode([wire.RUN, 1, "model", []])],
    "malformed": [wire.MAGIC + b"\x92\xa5infer\xdd\xff\xff\xff\xff"],
    "malformed message": [wire.MAGIC + b"\x92\xa5hello" + b"\x91" * 100_000],
    "Expected `float`": [infer(timeout=float("nan"))],
    "frame is missing": [infer([None])],
    "16 bytes; got 15": [infer([None]), bytes(15)],
    "16 bytes; got 17": [infer([bytes(17)])],
    "data came for 2": [infer([bytes(16)] * 2)],
    "got dtype 'object'": [infer(dtype="object")],
    "may hold 2,147,483,648": [infer(shape=(1 << 39, 1 << 39))],
    "a request may hold": [infer([b""], shape=(1, 0, 1 << 39, 1 << 39))],
    "cannot read the request's form": [infer(shape=(-1, 4))],
    "32 dimensions": [infer(shape=[1] * 33)],
    "msgpack list of 4 str": [infer(dtype="str")],
    "has not shared": [infer([(0, 0)])],
}


def test_malformed_messages_get_an_error_and_the_next_request_its_answer(raw):
    peer = raw()
    for message, frames in MALFORMED.items():
        kind, *fields = peer.ask(*frames)
        assert kind in (wire.REFUSED, wire.FAILED) and message in str(fields).replace("\\", ""), fields
        assert peer.ask(infer())[3][0][2][0][1] == [ONES.tobytes()]


def test_a_refused_request_does_not_shift_its_neighbours_frames(raw):
    peer, entries = raw(), [(1, form(dtype="nonsense"), [None], 30), (2, form(), [None], 30)]
    assert peer.ask(wire.encode((wire.INFER, entries)), bytes(16), ONES.tobytes())[:2] == [wire.FAILED, 1]
    assert peer.read()[3][0][2][0][1] == [ONES.tobytes()]


def test_shared_memory_must_be_sealed_in_range_and_the_senders_own(raw, farm):
    owner, unsealed = raw(), ctypes.CDLL(None).memfd_create(b"unsealed", 0)
    os.ftruncate(unsealed, 4096)
    line = owner.share(shm.create(4096), unsealed)
    assert owner.ask(infer([(0, 4080)]))[0] == wire.DONE
    for message in (infer([(0, 4096)]), infer([(0, 1)]), infer([(1, 0)]), infer(out=(0, 16, 4096))):
        assert owner.ask(message)[2][0] == "BadInput"
    for stranger in (raw(), raw(farm.address)):
        assert "has not shared" in stranger.ask(infer([(0, 0)]))[2][1]
    shm.send(line, (shm.FETCH, 1, 0))
    assert line.recv(100) == b"", "only workers are given segments"


def test_a_peer_that_stops_reading_harms_nobody_and_loses_no_reply(raw, farm):
    peer, client, count = raw(), farm.client(), 10_000
    for _ in range(count):
        peer.socket.send(wire.encode((wire.HELLO,)))
    assert_array_equal(client.infer(ONES, outputs="same"), ONES)
    assert [peer.read()[0] for _ in range(count)] == [wire.WELCOME] * count


@pytest.mark.parametrize("size", [30_000, 1 << 20])
def test_unread_replies_are_bounded_and_their_peer_is_told(raw, address, monkeypatch, size):
    monkeypatch.setattr("farm.broker.port._UNREAD_BYTES", 100 << 20)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address[6:])
    listener.listen()
    port, peer, reply = Port(address, listener.detach(), True), raw(address), (wire.encode([wire.DONE]), [bytes(size)])
    peer.socket.send(b"")
    port.socket.recv_multipart()
    for _ in range((250 << 20) // size):  # a peer that keeps up is never cut off
        port.send(peer.identity, *reply)
        assert peer.read() == [wire.DONE]
    for _ in range((300 << 20) // size):
        port.send(peer.identity, *reply)
    assert port.gone == [peer.identity]
    while wait_until(lambda: port.retry() or peer.socket.poll(1)) and (kind := peer.read()[0]) != wire.RESET:
        assert kind == wire.DONE
    port.close()


def test_a_farm_of_another_protocol_version_is_named(address):
    with wire.open_socket(zmq.ROUTER) as future_farm, FarmClient() as client:
        future_farm.bind(address)
        pending = client.submit(ONES)
        while not pending.done():
            if future_farm.poll(10):
                with contextlib.suppress(zmq.ZMQError):
                    future_farm.send_multipart([future_farm.recv_multipart()[0], b"farm\x02"])
        with pytest.raises(Unavailable, match="speaks farm protocol 2"):
            pending.result()


@pytest.mark.parametrize("path", ["shared memory", "tcp", "no shared memory to be had"])
def test_large_and_small_tensors_stay_together_when_pipelined_and_split(farm, path, monkeypatch):
    def full(size):
        raise OSError(28, "No space left on device")

    if path.startswith("no"):
        monkeypatch.setattr(shm, "create", full)
    rng = np.random.default_rng(0)
    inputs = [rng.random((50 if n == 70 else 1, 10_001 if n % 2 else 4), np.float32) for n in range(200)]
    inputs += [rng.random((13, 10_001), np.float32) for _ in range(2)]
    with FarmClient(farm.address) if path == "tcp" else farm.client() as client:
        for x, y in zip(inputs, client.map(inputs), strict=True):
            assert np.array_equal(y["same"], x) and np.array_equal(y["small"], x[:, :4])
            assert y["large"].shape == (len(x), 1 << 18) and (y["large"] == x[:, :1]).all()


def test_large_tensors_bypass_the_broker_on_one_host(farm):
    with farm.client() as client:
        broker, x = psutil.Process(client.status()["broker_pid"]), np.ones((1, 1 << 22), np.float32)
        client.infer(x)  # the first reply tells the client how much room to offer
        assert not [entry for entry in broker.memory_maps() if "memfd:farm" in entry.path]
        worker = psutil.Process(client.status()["workers"][0]["pid"])
        assert_array_equal(client.infer(x)["same"], x)
        assert sum(entry.rss for entry in worker.memory_maps() if "memfd:farm" in entry.path) >= 2 * x.nbytes
    wait_until(lambda: not [entry for entry in worker.memory_maps() if "memfd:farm" in entry.path])


@pytest.mark.parametrize("path", ["shared memory", "tcp"])
def test_a_551_megabyte_request_works(farm, path):
    x = np.broadcast_to(np.arange(500, dtype=np.float32)[:, None], (500, 3 * 410 * 224))
    with FarmClient(farm.address, 120) if path == "tcp" else farm.client(120) as client:
        assert_array_equal(client.infer(x, outputs="small"), x[:, :4])


def mutate(value, rng):
    """The value with one part of it swapped for something else."""
    if isinstance(value, list) and value and rng.random() < 0.85:
        index = rng.randrange(len(value))
        return (
            value[:index]
            + rng.choice([[mutate(value[index], rng)]] * 6 + [[], [value[index]] * 2])
            + value[index + 1 :]
        )
    numbers = [0, 1, 2, 4, 9, -1, 1 << 20, 1 << 39, (1 << 64) - 1, 0.5, float("inf")]
    return rng.choice([*numbers, None, True, "", "x", "str", "int8", "a", "b", "c", b"", bytes(8), [], [0, 0], {}])


@pytest.mark.parametrize("seed", range(4))
def test_the_decoder_admits_only_what_is_consistent_and_raises_only_bad_input(seed):
    def info(name, inputs, **settings):
        common = {"version": "", "backend": "", "runtime": "", "outputs": [], "profiles": [{}], "max_batch": 2}
        return ModelInfo(name=name, inputs=inputs, **common, **settings)

    rng, admitted = random.Random(seed), 0
    models = [
        info("a", [TensorSpec("x", "uint8", (-1, -1))], batching=True),
        info("b", [], any_inputs=True, batching=True, padding=Padding(fill={"x": 0}, buckets=[4])),
        info("c", [TensorSpec("x", optional=True)]),
    ]
    routes = Routes(models, "farm")
    for _ in range(10_000):
        dtype, datum = rng.choice([("int32", bytes(24)), ("int32", None), ("str", msgpack.packb(["t"] * 6))])
        described = [rng.choice("abc"), [["x", dtype, [3, 2]]], None, None]
        for _ in range(rng.randrange(3)):
            described = mutate(described, rng)
        message = [wire.INFER, [[1, msgpack.packb(described), [datum], 1.0, None, 0, "", False]]]
        header = bytearray(wire.encode(mutate(message, rng) if rng.random() < 0.3 else message))
        if rng.random() < 0.2:
            header[rng.randrange(len(header))] = rng.randrange(256)
        with contextlib.suppress(BadInput):
            frames = iter([bytes(24)])
            for entry in getattr(door.decode(memoryview(header)), "entries", ()):
                route = routes.add(entry.form)
                request = door.admit(entry, door.take_frames(entry, frames), route, "client", None, 0.0)
                admitted += 1
                for job in request.jobs:
                    own = iter(job.frames)
                    for (_, dtype, shape), datum in zip(msgpack.unpackb(job.item[0])[0], job.item[1], strict=True):
                        door.tensors.from_buffer(next(own) if datum is None else datum, dtype, shape)
    assert 1000 < admitted < 9000
