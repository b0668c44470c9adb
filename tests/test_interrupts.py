"""Ctrl-C lands anywhere in a caller that is reading replies for everyone, and harms no other request."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from farm import FarmClient

# An interrupt that lands in a finalizer is reported and dropped.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupt(action, step):
    """Raise at the `step`th of the places where Python runs signal handlers. False if `action` ended before it."""
    steps = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


@pytest.fixture
def farm(serve, python_file, monkeypatch):
    monkeypatch.setenv("FARM_SPIN_MS", "0")  # or most steps would be the same few of the polling loop
    return serve(python_file("def model(x): return x"))


def sweep(attempt):
    """Interrupt at each step in turn, until the action has long been over by then."""
    completed = step = 0
    while completed < 50:
        completed = 0 if attempt(step) else completed + 1
        step += 1
    assert step > 150


@pytest.mark.parametrize(("how", "size"), [("infer", 4), ("submit", 20_000)])
def test_other_requests_outlive_an_interrupt(farm, size, how):
    def attempt(step):
        client.infer(x)
        bystanders = [client.submit(x * n) for n in range(2)]
        interrupted = interrupt(lambda: client.infer(x) if how == "infer" else client.submit(x).result(), step)
        for n, bystander in enumerate(bystanders):
            assert_array_equal(other_thread.submit(bystander.result, 20).result(30), x * n)
            assert bystander.timing
        assert_array_equal(other_thread.submit(client.infer, x).result(30), x)
        return interrupted

    x = np.ones(size, np.float32)
    with ThreadPoolExecutor(1) as other_thread, FarmClient(farm.address) as client:
        sweep(attempt)


def test_a_client_outlives_an_interrupt_while_it_connects(farm):
    def attempt(step):
        with FarmClient(farm.address) as client:
            interrupted = interrupt(lambda: client.infer(x), step)
            assert_array_equal(client.submit(x * 2).result(20), x * 2)
        return interrupted

    x = np.ones(20_000, np.float32)
    sweep(attempt)
