"""Spawns a child that cannot outlive us."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence

from farm.channel import Channel, Message

# The child gets our module path exactly. `-m` would put the working folder first, where any file could shadow ours.
_START = "import sys; _, module, fd, *sys.path = sys.argv; from farm.child import run; run(module, int(fd))"
_EXIT_SECONDS = 2.0
_DEFAULT_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "CUDA_MODULE_LOADING": "LAZY",
    "PYTHONUNBUFFERED": "1",
    # Or glibc hands each large buffer back to the kernel, and the next request faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_children: "weakref.WeakSet[Child]" = weakref.WeakSet()


class Child:
    """A fresh interpreter, never a fork, in a process group of its own. A terminal's Ctrl-C reaches only us."""

    def __init__(
        self,
        module: str,
        setup: Message,
        environment: Mapping[str, str] = {},
        fds: Sequence[int] = (),
        threads: int | None = 1,
    ) -> None:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS") if threads else (), str(threads))
        with contextlib.ExitStack() as lent, contextlib.ExitStack() as unless_started:
            ours, theirs = socket.socketpair()
            unless_started.enter_context(ours)
            lent.enter_context(theirs)
            tether, held = os.pipe()
            self._tether = unless_started.enter_context(open(held, "wb", 0))
            lent.callback(os.close, tether)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, module, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                env={**_DEFAULT_ENVIRONMENT, **limits, **os.environ, **environment},
                pass_fds=(theirs.fileno(), tether, *fds),
                start_new_session=True,
            )
            self.pid = self._process.pid
            # When our end of this pipe closes, however we die, the kernel sends the child's whole group SIGKILL.
            # That needs nothing of the child, which may be stopped, or stuck in a driver.
            fcntl.fcntl(tether, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)
            unless_started.pop_all()
        self.channel = Channel(ours)
        _children.add(self)
        self.channel.send(setup)

    def exited(self) -> bool:
        """Does not reap it, so its ID stays ours until `reap` has ended its group."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:  # an embedding program may ignore SIGCHLD
            return True

    def signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def last_status(self) -> int:
        """Reap one that is on its way out, after a moment for it to finish. Our SIGKILL would also hide why it left."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while not self.exited() and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.reap()

    def reap(self) -> int:
        """End it and whatever it started. Returns its exit status."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            self.let_go()
        return self._process.wait()

    def let_go(self) -> None:
        self.channel.socket.close()
        self._tether.close()


def _leave_to_parent() -> None:
    """Or a fork of ours that outlives us would keep our children alive."""
    for child in _children:
        child.let_go()


os.register_at_fork(after_in_child=_leave_to_parent)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (if nobody killed it, memory ran out)" if status == -signal.SIGKILL else ""
    return f"died of signal {-status}, {signal.strsignal(-status)}{hint}"
