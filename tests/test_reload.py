"""Changing a farm while it serves."""

import contextlib
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import FARM, run_farm, save_onnx, wait_until, worker_pids

from farm import BadInput, FarmClient
from farm.config import FarmConfig
from farm.errors import SetupError
from farm.supervisor.site import Site

ADD = "(float[n, 4] x) => (float[n, 4] y) { y = Add(x, k) }"
CONFIG = 'gpus = "none"\n[models.add]\npath = "add.onnx"\nmax_batch = 8\n'
PIPELINE = "from farm import FarmClient\nclient = FarmClient()\ndef model(x): return client.infer(x, 'add')"


def write_add(k, name="add"):
    save_onnx(f"{name}.onnx", ADD, k=np.float32(k))


@contextlib.contextmanager
def load(client, *models):
    """Callers of whole and split requests. Yields each (model, version, k) that they have seen."""
    seen, stop = set(), threading.Event()

    def call(model, rows):
        while not stop.wait(0.002):
            inputs = [np.random.randint(1000, size=(rows, 4)).astype(np.float32) for _ in range(3)]
            for x, future in [(x, client.submit(x, model)) for x in inputs]:
                (k,) = np.unique(future.result() - x)
                seen.add((model, future.timing.version, int(k)))

    with ThreadPoolExecutor(2 * len(models)) as pool:
        callers = [pool.submit(call, model, rows) for model in models for rows in (1, 200)]
        try:
            yield seen
        finally:
            stop.set()
            for caller in callers:
                caller.result()


def test_twenty_reloads_under_load_lose_nothing_and_mix_no_versions(serve):
    write_add(0)
    Path("via.py").write_text(PIPELINE)
    Path("farm.toml").write_text(f'{CONFIG}[models.via]\npath = "via.py:model"\nprocs = 1')
    farm = serve()
    client = farm.client(120)
    with load(client, "add", "via") as seen:
        for k in range(21):
            if k:
                write_add(k)
                farm.reload()
            assert client.infer([0] * 4, "add")[0] == k
            version = client.status()["models"][0]["version"]
            wait_until(lambda: ("add", version, k) in seen)  # noqa: B023
    versions = [version for model, version, _ in seen if model == "add"]
    assert len(versions) == len(set(versions)) == 21
    wait_until(lambda: len(client.status()["workers"]) == 2)
    assert client.status()["restarts"] == 0


def test_a_failed_reload_leaves_the_old_version_serving(serve):
    write_add(1)
    Path("farm.toml").write_text(CONFIG)
    Path("bad.py").write_text("import no_such_module")
    farm = serve()
    client = farm.client(120)
    pids = worker_pids(client)
    faults = [
        ("farm.toml", CONFIG + "max_bacth = 1", "Did you mean 'max_batch'"),
        ("farm.toml", "http = 8000\n" + CONFIG, "http cannot change while serving"),
        ("farm.toml", CONFIG + '[models.more]\npath = "bad.py:model"', "no_such_module"),
        ("add.onnx", "half a download", "not a usable ONNX model"),
    ]
    with load(client, "add") as seen:
        for file, text, message in faults:
            Path("farm.toml").write_text(CONFIG)
            Path(file).write_text(text)
            with pytest.raises(SetupError, match=f"(?s){message}.*serves as before"):
                farm.reload()
    assert {k for *_, k in seen} == {1} and worker_pids(client) == pids
    psutil.Process(pids[0]).kill()
    assert client.infer([0] * 4)[0] == 1  # its successor has the old file too


def test_the_commands_add_remove_and_scale(up):
    write_add(1)
    write_add(2, "other")
    Path("farm.toml").write_text(CONFIG)
    up().ready()
    with FarmClient(timeout=120) as client:
        with load(client, "add"):
            assert "3 workers" in run_farm("scale", 3).stdout
            assert len(worker_pids(client)) == 3
            assert "1 worker on" in run_farm("scale", 1).stdout
            pids = worker_pids(client)
            assert run_farm("reload").returncode == 0 and worker_pids(client) == pids
            Path("farm.toml").write_text(CONFIG + '[models.other]\npath = "other.onnx"')
            report = run_farm("reload").stdout
            assert "other  (version" in report and "Unchanged: add\n" in report
            assert client.infer([0] * 4, "other")[0] == 2
        Path("farm.toml").write_text('gpus = "none"\n[models.other]\npath = "other.onnx"')
        assert run_farm("reload").returncode == 0
        with pytest.raises(BadInput, match="no model named 'add'"):
            client.infer([0] * 4, "add")


def test_a_python_model_reloads_with_the_modules_and_files_that_it_names(serve, python_file):
    Path("parts").mkdir()
    Path("parts/__init__.py").write_text("A = 1")
    Path("helper.py").write_text("import numpy as np\nfrom parts import A\nB = np.load('b 1.npy')")
    np.save("b 1.npy", 10)
    farm = serve(python_file("from helper import A, B\ndef model(): return A + B"))
    client = farm.client()
    assert client.infer({}) == 11
    Path("parts/__init__.py").write_text("A = 2")
    farm.reload()
    assert client.infer({}) == 12
    np.save("b 1.npy", 20)
    farm.reload()
    assert client.infer({}) == 22
    pids = worker_pids(client)
    Path("unrelated.py").write_text("pass")
    farm.reload()
    assert worker_pids(client) == pids


def test_a_reload_sees_weights_behind_a_link_though_their_size_and_time_are_the_same(serve, python_file):
    for folder, value in (("first", "1"), ("second", "2")):
        Path(folder).mkdir()
        Path(folder, "k").write_text(value)
        os.utime(f"{folder}/k", (0, 0))
    Path("weights").mkdir()
    Path("weights/current").symlink_to("../first")
    farm = serve(python_file("K = int(open('weights/current/k').read())\ndef model(): return K"))
    assert farm.client().infer({}) == 1
    Path("weights/current").unlink()
    Path("weights/current").symlink_to("../second")
    farm.reload()
    assert farm.client().infer({}) == 2


def test_new_workers_import_the_modules_that_their_siblings_did(serve, python_file):
    Path("parts").mkdir()
    Path("parts/inner.py").write_text("A = 1")
    Path("helper.py").write_text("from parts.inner import A")
    farm = serve(python_file("def model():\n import helper\n return helper.A, helper.__file__"))
    client = farm.client()
    Path("parts/inner.py").write_text("A = 2")
    Path("helper.py").write_text("half an edit")
    (worker,) = worker_pids(client)
    psutil.Process(worker).kill()
    assert client.infer({}) == {"output_0": 1, "output_1": str(Path("helper.py").absolute())}


def test_a_setting_that_came_with_a_failed_reload_applies_with_the_next(serve):
    write_add(1)
    Path("farm.toml").write_text(CONFIG)
    farm = serve()
    Path("farm.toml").write_text("procs = 2\n" + CONFIG)
    Path("add.onnx").write_text("half a download")
    with pytest.raises(SetupError):
        farm.reload()
    write_add(1)
    farm.reload()
    assert len(worker_pids(farm.client())) == 2


def test_an_interrupted_reload_that_never_loads_gives_way_to_the_next(up, python_file):
    up(python_file("def model(): return 1")).ready()
    python_file("import time; open('loading', 'w'); time.sleep(1000)")
    with subprocess.Popen([*FARM, "reload"]) as stuck:
        wait_until(Path("loading").exists)
        stuck.terminate()
    python_file("def model(): return 2")
    assert run_farm("reload").returncode == 0 and FarmClient().infer({}) == 2


def test_a_change_that_the_host_has_no_room_for_is_refused(up, python_file):
    supervisor = psutil.Process(up(python_file("def model(): return 1")).ready().process.pid)
    before = supervisor.num_fds()
    supervisor.rlimit(psutil.RLIMIT_NOFILE, (before + 12, supervisor.rlimit(psutil.RLIMIT_NOFILE)[1]))
    refusal = run_farm("scale", 12).stderr
    assert "Too many open files" in refusal and "serves as before" in refusal
    wait_until(lambda: supervisor.num_fds() <= before)
    assert run_farm("scale", 2).returncode == 0 and FarmClient().infer({}) == 1


def test_a_reload_replaces_a_version_that_can_no_longer_start(up, python_file):
    Path("weights").write_text("1")
    up(python_file("k = int(open('weights').read())\ndef model(): return k")).ready()
    with FarmClient() as client:
        Path("weights").unlink()
        psutil.Process(*worker_pids(client)).kill()
        wait_until(lambda: client.status()["restarts"] > 1)
        waiting = client.submit({})
        python_file("def model(): return 2")
        assert subprocess.run([*FARM, "reload"], timeout=20).returncode == 0
        assert waiting.result() == 2


def test_a_reload_that_fails_in_an_unforeseen_way_leaves_the_farm_serving(up, python_file):
    Path("release").mkdir()
    up(python_file("def model(): return 1"), cwd="release").ready()
    Path("release").rmdir()
    refusal = run_farm("reload").stderr
    assert "No such file" in refusal and "serves as before" in refusal
    assert FarmClient().infer({}) == 1


def test_a_missing_config_does_not_bring_in_the_demo(up, serve):
    write_add(1)
    Path("farm.toml").write_text(CONFIG)
    up().ready()
    embedded = serve()
    Path("farm.toml").unlink()
    for address in ([], ["--address", embedded.address]):
        assert "cannot read farm.toml" in run_farm("reload", *address).stderr
    assert FarmClient().infer([0] * 4)[0] == embedded.client().infer([0] * 4)[0] == 1


def test_a_module_and_a_folder_of_one_name_are_both_part_of_the_version(serve, python_file):
    Path("table").mkdir()
    Path("table/b").write_text("10")
    Path("table.py").write_text("A = 1")
    farm = serve(python_file("from table import A\nB = int(open('table/b').read())\ndef model(): return A + B"))
    for file, text, answer in [("table.py", "A = 2", 12), ("table/b", "200", 202)]:
        Path(file).write_text(text)
        farm.reload()
        assert farm.client().infer({}) == answer


def test_a_model_s_own_thread_keeps_no_worker_from_leaving(up, python_file):
    thread = "import threading\nthreading.Thread(target=threading.Event().wait).start()\n"
    up(python_file(thread + "def model(): return 1")).ready()
    python_file(thread + "1 / 0")
    refused = subprocess.run([*FARM, "reload"], timeout=20, capture_output=True, text=True)
    assert "ZeroDivisionError" in refused.stderr
    python_file(thread + "def model(): return 2")
    assert run_farm("reload").returncode == 0
    with FarmClient() as client:
        wait_until(lambda: len(client.status()["workers"]) == 1)


def test_a_model_that_can_no_longer_start_holds_up_no_change_to_another(serve, python_file):
    Path("weights").write_text("1")
    Path("apart").mkdir()
    broken = python_file(f"open({str(Path.cwd() / 'weights')!r})\ndef model(): return 1", "apart/broken")
    farm = serve(broken, python_file("def model(): return 1"))
    with farm.client() as client:
        Path("weights").unlink()
        psutil.Process(next(w["pid"] for w in client.status()["workers"] if w["models"] == ["broken"])).kill()
        wait_until(lambda: client.status()["restarts"] > 1)
        python_file("def model(): return 2")
        farm.reload()
        assert client.infer({}, "model") == 2
        assert [model["ready"] for model in client.status()["models"]] == [False, True]


def test_scaling_past_the_limit_is_refused(serve):
    farm = serve()
    with pytest.raises(SetupError, match="from 1 to 1,024"):
        farm.scale(10**6)
    assert "1<=x<=1024" in run_farm("scale", 10**30, "--address", farm.address).stderr


def test_a_reload_puts_back_a_copy_that_a_cleaner_has_removed(serve, python_file):
    farm = serve(python_file("def model(x): return x + 1"))
    client, site = farm.client(), Site(FarmConfig(address=farm.address))
    (copy,) = site.folder.glob("model-*/*")
    copy.unlink()
    farm.reload()
    os.kill(*worker_pids(client), signal.SIGKILL)
    assert client.infer(1) == 2 and copy.exists()
