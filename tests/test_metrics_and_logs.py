import json
import os
import signal
import subprocess

import numpy as np
import pytest
from gateway_support import GATED, fetch, free_port, port_of, tensor
from prometheus_client.parser import text_string_to_metric_families
from support import DOUBLE, FARM, wait_until, worker_pids

from farm import BadInput, FarmClient, ModelError


def scrape(port):
    """Samples by name and label values, the latter in the order of the labels' names."""
    families = text_string_to_metric_families(fetch(port, "/metrics")[1].decode())
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value for sample in samples}


def test_metrics_count_what_happened(serve, onnx_file, python_file, tmp_path):
    farm = serve({"double": onnx_file(DOUBLE), "gated": python_file(GATED)}, metrics=0, http=0)
    client, port, http = farm.client(), port_of(farm, "Metrics"), port_of(farm, "HTTP")
    assert scrape(port)["farm_requests_total", "double", "ok"] == 0
    for _ in range(5):
        client.infer(np.ones((3, 4), np.float32), "double")
    assert fetch(http, "/v2/models/double/infer", tensor([[1, 2, 3, 4]]))[0] == 200
    for model in ("double", 'made"up\n'):
        with pytest.raises(BadInput):
            client.infer(np.ones((1, 5)), model)
    held = [client.submit(bytes(tmp_path / "gate"), "gated") for _ in range(10)]
    wait_until(lambda: scrape(port)["farm_queue_depth", "gated"] == 10)
    for samples in map(scrape, (port, http)):
        assert samples["farm_requests_total", "double", "ok"] == 6
        assert samples["farm_requests_total", "double", "BadInput"] == 1
        assert samples["farm_requests_total", "", "UnknownModel"] == 1
        assert samples["farm_batch_rows_sum", "double"] == 16
        assert samples["farm_batch_rows_bucket", "1.0", "double"] == 1
        assert samples["farm_request_seconds_bucket", "+Inf", "double", "queue"] == 6
        compute, total = (samples["farm_request_seconds_sum", "double", stage] for stage in ("compute", "total"))
        assert 0 < compute < total
        assert 0 < samples["farm_queued_rows", "gated"] < 10
        assert (samples["farm_ready",], samples["farm_workers", "ready"], samples["farm_restarts_total",]) == (1, 2, 0)
    (tmp_path / "gate").touch()
    assert all(pending.result() for pending in held)
    os.kill(worker_pids(client)[0], signal.SIGKILL)
    wait_until(lambda: scrape(port)["farm_restarts_total",] == 1)
    assert fetch(port, "/v2/models/double")[0] == 404
    assert fetch(port, "/metrics", headers={"Origin": "https://example.com"})[0] == 403


@pytest.mark.gpu
def test_metrics_show_the_gpu(serve, onnx_file):
    farm = serve(onnx_file(DOUBLE), gpus="0", metrics=0)
    samples = {key[0]: value for key, value in scrape(port_of(farm, "Metrics")).items()}
    assert 0 < samples["farm_gpu_memory_used_bytes"] < samples["farm_gpu_memory_total_bytes"]
    assert 0 <= samples["farm_gpu_utilization_ratio"] <= 1


def test_logs_are_quiet_by_default(up):
    port = free_port()
    farm = up("--gpus", "none", "--http", port, "--metrics", 0).ready()
    banner = wait_until(lambda: "FarmClient(" in farm.output and farm.output)
    assert fetch(port, "/v2/models/digits/infer", tensor(np.zeros((8, 8)).tolist(), name="image"))[0] == 200
    assert fetch(port, "/v2/models/digits/infer", b"{")[0] == 400
    assert fetch(port, "/", headers={"Content-Length": "many"})[0] == 400
    farm.process.terminate()
    farm.process.wait(60)
    assert farm.output == banner


@pytest.mark.parametrize("as_json", [False, True], ids=["text", "json"])
def test_logs_carry_correlation_ids_and_keep_to_one_line(up, python_file, as_json):
    port, model = free_port(), python_file(r"def model(x): raise ValueError('one\ntwo\x1b[2J')")
    farm = up(model, "--http", port, "--log-level", "info", *["--log-json"] * as_json).ready()
    pending = FarmClient().submit(np.ones(1))
    with pytest.raises(ModelError):
        pending.result()
    assert fetch(port, "/v2/models/model/infer", {**tensor([1]), "id": "order-17"})[0] == 500
    lines = farm.output.splitlines()
    assert "\x1b" not in farm.output and not any(line.startswith("two") for line in lines)

    def ids(words):
        found = [line for line in lines if words in line and "request" in line]
        if as_json:
            return [record["request_id"] for record in map(json.loads, found) if "request_id" in record]
        return [int(line.partition("] request ")[2].partition(":")[0]) for line in found if "] request " in line]

    assert {pending.id, *ids("order-17")} == set(ids("ValueError")) and ids("order-17")


@pytest.mark.parametrize("length", [10, 9000])
def test_a_log_that_nobody_reads_does_not_stop_the_farm(python_file, length):
    model = python_file(f"import farm\ndef model(x): raise farm.BadInput('x' * {length})")
    command = [*FARM, "up", model, "--log-level", "info", "--log-json"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as farm, FarmClient() as client:
        try:
            client.wait_ready(60)
            assert all(isinstance(client.submit([1]).exception(), BadInput) for _ in range(2000))
            lines = farm.stderr.read1(1 << 20)
            assert isinstance(client.submit([1]).exception(), BadInput)
        finally:
            farm.terminate()
        lines += farm.stderr.read()
    assert "lines were dropped" in json.loads(lines.splitlines()[-2])["message"]
