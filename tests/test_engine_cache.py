"""The engine cache's key and lock, which need no TensorRT."""

import multiprocessing
import os
import shutil
import signal
import stat
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from support import DOUBLE

from farm.config import ModelConfig
from farm.errors import SetupError
from farm.supervisor.sources import snapshot
from farm.worker.gpu import cache

PLATFORM = "NVIDIA H100 sm90 10.16.1"
SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def key(tmp_path):
    def find(path, platform=PLATFORM, name="model", **settings):
        config = msgspec.convert({"path": str(path), "precision": "model", **settings}, ModelConfig)
        return cache.engine_file(snapshot(name, config, tmp_path), platform)

    return find


def test_all_that_shapes_an_engine_is_in_its_key(key, onnx_file, tmp_path):
    model, plugin = onnx_file(DOUBLE), tmp_path / "plugin.so"
    keys = [
        key(model),
        key(onnx_file(DOUBLE.replace("Add", "Mul"), "other")),
        key(model, PLATFORM.replace("H100", "H200")),
        key(model, PLATFORM.replace("10.16.1", "10.16.0")),
        key(model, precision="fp16"),
        key(model, precision="fp32"),
        key(model, max_batch=8),
        key(model, shapes={"x": {"min": [1, 4], "max": [8, 4]}}),
        key(model, shapes={"x": {"min": [1, 4], "opt": [2, 4], "max": [8, 4]}}),
        key(model, padding={"fill": {"x": 0}, "buckets": [4]}),
    ]
    for code in (b"one", b"two"):
        plugin.write_bytes(code)
        keys.append(key(model, plugins=[str(plugin)]))
    assert len(set(keys)) == len(keys)


def test_names_places_and_serving_settings_cause_no_rebuild(key, onnx_file, tmp_path):
    model = onnx_file(DOUBLE)
    moved = shutil.copy(model, tmp_path / "moved.onnx")
    assert key(moved, name="other", retries=0, max_queue=5, gpus="1", batching="off") == key(model)


def test_external_weights_are_in_the_key(key, onnx_file):
    model = onnx_file("(float[n, 512] x) => (float[n, 512] y) { y = Add(x, w) }", w=np.zeros(512, np.float32))
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin")
    before = key(model)
    Path(model).with_name("weights.bin").write_bytes(np.ones(512, np.float32).tobytes())
    assert key(model) != before


def build_unless_built(file, events):
    with cache.locked(file, lambda: events.put("waiting")):
        if not file.exists():
            cache.write(file, b"engine")
            events.put("built")
        events.put(file.read_bytes())


def stall_while_writing(file, events):
    def stall(descriptor):
        events.put("writing")
        signal.pause()

    os.fsync = stall
    with cache.locked(file, lambda: None):
        cache.write(file, b"a longer engine that is never finished")


def test_one_process_builds_while_others_wait_and_a_killed_builder_leaves_nothing(folder):
    file, events, own_events = folder / "a.engine", SPAWN.Queue(), SPAWN.Queue()
    first = SPAWN.Process(target=stall_while_writing, args=(file, own_events), daemon=True)
    others = [SPAWN.Process(target=build_unless_built, args=(file, events), daemon=True) for _ in range(2)]
    first.start()
    assert own_events.get(timeout=60) == "writing"
    for other in others:
        other.start()
    assert [events.get(timeout=60) for _ in others] == ["waiting"] * 2
    assert not file.exists()
    with cache.locked(folder / "b.engine", lambda: pytest.fail("another engine's lock held this one up")):
        first.kill()
    assert sorted((events.get(timeout=60) for _ in range(3)), key=str) == [b"engine", b"engine", "built"]
    for process in (first, *others):
        process.join()
    assert not list(folder.glob("*.partial"))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700  # an engine is executable content


def test_a_cache_that_cannot_be_made_names_the_cure(folder):
    folder.touch()
    with (
        pytest.raises(SetupError, match="cannot write the engine cache.*FARM_CACHE"),
        cache.locked(folder / "a", print),
    ):
        pass


def test_a_full_disk_names_the_cure_and_leaves_no_part_of_an_engine(folder):
    folder.mkdir()
    (folder / "a.partial").symlink_to("/dev/full")
    with pytest.raises(SetupError, match="No space left.*FARM_CACHE"):
        cache.write(folder / "a.engine", b"engine")
    assert not list(folder.iterdir())
