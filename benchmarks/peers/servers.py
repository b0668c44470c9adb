"""Starts each server on loopback, with two workers and one model, named `m`."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from workloads import WORKLOADS, minilm_file

HERE = Path(__file__).resolve().parent


class Place(NamedTuple):
    folder: Path
    http: int
    grpc: int
    metrics: int

    @property
    def farm(self):
        return f"ipc://{self.folder}/farm"


def farm(place, name, batch):
    """At default settings, except that a Python model is batched only if it asks."""
    model = minilm_file() if name == "C" else f"{HERE}/workloads.py:{'double' if name == 'A' else 'channel_means'}"
    command = [sys.executable, "-m", "farm", "up", f"m={model}", "--gpus", "none", "--procs", "2"]
    command += ["--address", place.farm, "--http", place.http, "--grpc", place.grpc, "--metrics", place.metrics]
    return command + (["--batching", "on"] if name == "A" else []), {}, "/v2/health/ready"


def triton(place, name, batch):
    workload, venv = WORKLOADS[name], Path(os.environ["PEERS"], "venv-triton")
    packages = venv / "lib/python3.12/site-packages"
    server, python = packages / "pytriton/tritonserver", (venv / "bin/python").resolve().parent.parent
    config = [
        f'backend: "python" max_batch_size: {batch} instance_group {{ count: 2 kind: KIND_CPU }}',
        *(
            f'input {{ name: "{n}" data_type: TYPE_{workload.datatype} dims: {workload.dims} }}'
            for n in workload.inputs
        ),
        f'output {{ name: "{workload.output}" data_type: TYPE_FP32 dims: {workload.output_dims} }}',
        "dynamic_batching {}" if batch > 1 else "",
    ]
    (place.folder / "models/m/1").mkdir(parents=True)
    (place.folder / "models/m/config.pbtxt").write_text("\n".join(config))
    shutil.copy(HERE / "triton_model.py", place.folder / "models/m/1/model.py")
    shutil.copy(HERE / "workloads.py", place.folder / "models/m/1")
    command = [
        *(server / "bin/tritonserver", "--model-repository=models", f"--backend-directory={server}/backends"),
        *("--http-address=127.0.0.1", f"--http-port={place.http}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={place.grpc}"),
        *("--allow-metrics=false", "--disable-auto-complete-config", "--exit-timeout-secs=0"),
    ]
    environment = {"PYTHONHOME": python, "LD_LIBRARY_PATH": python / "lib", "PYTHONPATH": packages}
    return command, {**environment, "PATH": f"{venv}/bin:{os.defpath}"}, "/v2/health/ready"


def mosec(place, name, batch):
    command = [Path(os.environ["PEERS"], "venv-mosec/bin/python"), HERE / "mosec_model.py", "--log-level", "warning"]
    return [*command, "--address", "127.0.0.1", "--port", place.http], {"BATCH": batch, "TMPDIR": place.folder}, "/"


def grpcio(place, name, batch):
    return [sys.executable, HERE / "grpcio_alone.py", f"127.0.0.1:{place.grpc}"], {}, None


SERVERS = {server.__name__: server for server in (farm, triton, mosec, grpcio)}


@contextlib.contextmanager
def running(peer, name, batch):
    with tempfile.TemporaryDirectory(prefix="peer-") as folder, open(Path(folder, "log"), "w+") as log:
        place = Place(Path(folder), _free_port(), _free_port(), _free_port())
        command, environment, probe = SERVERS[peer](place, name, batch)
        process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, "WORKLOAD": name, **{key: str(value) for key, value in environment.items()}},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 120
            while not _answers(place, probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{peer} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield place
        except Exception:
            print(f"{peer} said:\n{Path(log.name).read_text()[-2000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(place, probe):
    """With no path to probe, an open gRPC port will do."""
    opener, url = urllib.request.build_opener(urllib.request.ProxyHandler({})), f"http://127.0.0.1:{place.http}{probe}"
    try:
        with opener.open(url, timeout=5) if probe else socket.create_connection(("127.0.0.1", place.grpc), 5):
            return True
    except OSError:
        return False


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
