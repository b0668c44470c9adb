"""Starting and stopping, by every means and in every phase."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from gateway_support import free_port
from puppet import HOLD, Puppet, is_right, outstanding, row
from support import DOUBLE, alive, run_farm, wait_until

from farm import AsyncFarmClient, DeadlineExceeded, Farm, FarmClient, Unavailable
from farm.address import local_path
from farm.config import FarmConfig
from farm.supervisor.site import Site

SLOW_TO_LOAD = """
    import os, subprocess, time
    helper = subprocess.Popen(["sleep", "100"])
    open("loading", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    def model(x):
        return x
"""


class Footprint:
    """What a running farm has on the host."""

    def __init__(self, pid):
        self.pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
        self.site = Site(FarmConfig())
        assert self.site.folder.exists() and len(self.pids) >= 4

    def is_gone(self):
        sockets = list(Path(self.site.address[6:]).parent.iterdir())
        return not any(map(alive, self.pids)) and not self.site.folder.exists() and not sockets


def with_ctrl_c():
    """A shell that runs the tests in the background has them ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGHUP", "down"])
def test_stopping_answers_what_was_accepted_and_leaves_nothing(up, tmp_path, how):
    puppet = Puppet(tmp_path)
    farm = up(puppet.path, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)).ready()
    footprint, banner = Footprint(farm.process.pid), farm.output
    with FarmClient() as client:
        held, _ = puppet.hold(client, 100)
        rows = [row(tag, width=20_000) for tag in range(20)]
        queued = [client.submit(x) for x in rows]
        wait_until(lambda: outstanding(client) == 21)
        if how == "down":
            stopper = subprocess.Popen([sys.executable, "-m", "farm", "down"])
        else:
            os.killpg(farm.process.pid, signal.Signals[how])
        wait_until(lambda: client.status()["state"] == "stopping")
        if how == "SIGTERM":
            with pytest.raises(Unavailable, match="shutting down"):
                client.infer(row(101))
        puppet.release(100)
        assert is_right(held, row(100, HOLD)) and all(map(is_right, queued, rows))
    assert how != "down" or stopper.wait() == 0
    assert farm.process.wait(30) == 0 and footprint.is_gone()
    assert farm.output.startswith(banner) and "Traceback" not in farm.output and "replacing" not in farm.output


def test_replies_wait_for_a_client_that_reads_them_after_the_farm_has_gone(serve, tmp_path):
    async def main():
        async with AsyncFarmClient(farm.address, timeout=5) as client:
            pending = client.submit(row(1, HOLD))
            while not puppet.runs(1):
                await asyncio.sleep(0.01)
            puppet.release(1)
            farm.close()  # blocks the loop, and with it the client
            return await pending

    puppet = Puppet(tmp_path)
    farm = serve(puppet.path)
    assert (asyncio.run(main()) == 2 * row(1, HOLD)).all()


def test_a_drain_waits_for_a_remote_client_that_pauses_before_it_reads(up, python_file):
    remote = f"tcp://127.0.0.1:{free_port()}"
    model = "import os, time, numpy\ndef model(x):\n    while not os.path.exists('go'): time.sleep(0.01)\n"
    Path("slow.toml").write_text("drain_seconds = 600")
    farm = up(
        python_file(model + "    return numpy.full(8 << 20, x, 'u1')"), "--config", "slow.toml", "--address", remote
    )
    source = "import sys, farm; print(*(y[-1] for y in farm.FarmClient(sys.argv[1], 120).map(range(4))))"
    farm.ready()
    with subprocess.Popen([sys.executable, "-c", source, remote], stdout=subprocess.PIPE, text=True) as reader:
        with FarmClient(remote) as client:
            wait_until(lambda: outstanding(client) == 4)
        reader.send_signal(signal.SIGSTOP)
        farm.process.terminate()
        Path("go").touch()
        with contextlib.suppress(subprocess.TimeoutExpired):
            farm.process.wait(4)

        def newcomer_is_refused(address):
            with FarmClient(address, 600) as newcomer, pytest.raises(Unavailable) as refusal:
                newcomer.infer(0)
            return "no farm answers" in str(refusal.value)

        try:
            wait_until(lambda: newcomer_is_refused(remote))
            assert newcomer_is_refused(f"ipc://{local_path(remote)}")
        finally:
            reader.send_signal(signal.SIGCONT)
        assert reader.communicate(timeout=60)[0] == "0 1 2 3\n"
    assert farm.process.wait(60) == 0 and "warning" not in farm.output


def test_a_farm_serves_with_its_output_closed(up, tmp_path):
    up(Puppet(tmp_path).path, preexec_fn=lambda: os.closerange(0, 3))
    with FarmClient() as client:
        client.wait_ready(60)
        assert is_right(client.submit(row(1)), row(1))
        assert os.readlink(f"/proc/{client.status()['workers'][0]['pid']}/fd/2") == os.devnull


def test_an_engine_stops_cleanly(up, onnx_file, device):
    farm = up(onnx_file(DOUBLE), "--gpus", device).ready()
    footprint = Footprint(farm.process.pid)
    FarmClient().infer([[1, 2, 3, 4]])
    banner = farm.output
    farm.process.terminate()
    assert farm.process.wait(30) == 0 and footprint.is_gone() and farm.output == banner


@pytest.mark.parametrize("ending", ["second signal", "drain_seconds"])
def test_a_drain_is_bounded(up, tmp_path, ending):
    puppet = Puppet(tmp_path)
    seconds = 0.3 if ending == "drain_seconds" else 600
    Path("farm.toml").write_text(f'drain_seconds = {seconds}\n[models.puppet]\npath = "{puppet.path}"')
    farm = up().ready()
    footprint, client = Footprint(farm.process.pid), FarmClient()
    puppet.hold(client, 1)
    farm.process.send_signal(signal.SIGINT)
    if ending == "second signal":
        wait_until(lambda: client.status()["state"] == "stopping")
        farm.process.send_signal(signal.SIGINT)
    assert farm.process.wait(30) == 0 and footprint.is_gone()


def test_a_worker_that_dies_during_the_drain_is_still_replaced(up, tmp_path):
    puppet = Puppet(tmp_path)
    farm, client = up(puppet.path).ready(), FarmClient()
    held, worker = puppet.hold(client, 1)
    farm.process.terminate()
    wait_until(lambda: client.status()["state"] == "stopping")
    os.kill(worker, signal.SIGKILL)
    puppet.holder(1, run=1)
    puppet.release(1)
    assert is_right(held, row(1, HOLD)) and farm.process.wait(30) == 0


@pytest.mark.parametrize("module", ["signal", "farm.errors", "click", "msgspec", "farm.supervisor.site"])
def test_ctrl_c_during_imports_prints_no_traceback(module, address):
    source = f"""if True:
        import os, sys
        sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and os.kill(os.getpid(), 2))
        from farm.__main__ import main
        main()
    """
    command = [sys.executable, "-c", source, "up"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, preexec_fn=with_ctrl_c)
    assert done.returncode and "Traceback" not in done.stderr and not os.listdir(Path(address[6:]).parent)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "down"])
def test_stopping_while_loading_leaves_nothing(up, python_file, number):
    farm = up(python_file(SLOW_TO_LOAD))
    wait_until(Path("loading").exists)
    footprint = Footprint(farm.process.pid)
    run_farm("down", check=True) if number == "down" else os.killpg(farm.process.pid, number)
    assert farm.process.wait(30) == (-number if number == signal.SIGKILL else 0)
    wait_until(footprint.is_gone, 5)
    assert "Traceback" not in farm.output


def test_after_sigkill_nothing_survives_and_the_next_start_works(up, tmp_path):
    puppet, client = Puppet(tmp_path), FarmClient()
    for busy in (False, True):
        farm = up(puppet.path, "--procs", 2).ready()
        footprint = Footprint(farm.process.pid)
        assert is_right(client.submit(row(1, width=20_000)), row(1, width=20_000))
        assert not any(
            "/dev/shm" in entry.path for pid in footprint.pids for entry in psutil.Process(pid).memory_maps()
        )
        if busy:
            os.kill(puppet.hold(client, 2)[1], signal.SIGSTOP)
        farm.kill()
        wait_until(footprint.is_gone, 5)


def test_a_private_farm_ends_with_its_program(tmp_path, address):
    source = "import sys, farm; f = farm.Farm(sys.argv[1], address=sys.argv[2]).start(); print(flush=True); input()"
    for kill in (True, False):
        command = [sys.executable, "-c", source, Puppet(tmp_path).path, address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
            program.stdout.readline()
            footprint = Footprint(program.pid)
            program.kill() if kill else program.communicate(b"\n")
        wait_until(footprint.is_gone, 5)


def test_a_private_farm_ends_with_its_program_though_a_fork_lives_on(address):
    source = "import os, farm; f = farm.Farm(gpus='none').start(); os.fork() and print(f.pid, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        supervisor = int(program.stdout.readline())
        program.kill()
        wait_until(lambda: not alive(supervisor))
        program.communicate(b"\n")


def test_a_private_farm_starts_once_for_many_threads_and_again_after_its_death(tmp_path):
    with contextlib.closing(Farm(Puppet(tmp_path).path, procs=np.int64(1))) as farm, ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda tag: is_right(farm.client().submit(row(tag)), row(tag)), range(4)))
        os.kill(first := farm.pid, signal.SIGKILL)
        wait_until(lambda: not alive(first))
        assert is_right(farm.start().client().submit(row(1)), row(1)) and farm.pid != first


def test_a_loading_farm_is_waited_for_and_holds_its_address(up, python_file, address):
    model = python_file(SLOW_TO_LOAD)
    up(model)
    wait_until(Path("loading").exists)
    with FarmClient(timeout=60) as client:
        patient = client.submit(5)
        assert not client.status()["ready"]
        with pytest.raises(DeadlineExceeded, match="still building"):
            client.infer(1, timeout=1.2)
        with pytest.raises(DeadlineExceeded, match="not ready"):
            client.wait_ready(0.1)
        second = run_farm("up", model)
        assert second.returncode == 1 and f"a farm already runs at {address}" in second.stderr
        Path("go").touch()
        client.wait_ready()
        assert patient.result() == 5 and FarmClient().infer(6) == 6


def test_a_file_at_the_address_is_not_overwritten(address):
    Path(address[6:]).write_text("precious")
    assert "is not a socket" in run_farm("up").stderr and Path(address[6:]).read_text() == "precious"


def test_down_without_a_farm_says_so(address):
    done = run_farm("down")
    assert done.returncode == 1 and f"no farm of yours runs at {address}" in done.stderr


def test_a_command_says_that_the_supervisor_is_suspended(serve):
    farm = serve()
    os.kill(farm.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(farm.pid).status() == psutil.STATUS_STOPPED)
        result = run_farm("down", "--address", farm.address)
    finally:
        os.kill(farm.pid, signal.SIGCONT)
    assert result.returncode == 1 and f"kill -CONT {farm.pid}" in result.stderr
