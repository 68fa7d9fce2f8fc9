"""What a long-lived process relies on. Cases that fork, take signals or measure the process run in one of their own."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pliant
from pliant import nn
from pliant.backends.cpu import threads
from pliant.backends.cpu.jit import Library
from pliant.testing import assert_close

SPIN = """
import pliant

@pliant.compile
def spin(flag):
    '''Runs until someone else clears the last element of `flag`.'''
    return pliant.while_loop(lambda n: flag[n % 2] > 0, lambda n: (n + 1,), (pliant.tensor(0),))
"""


def run(tmp_path, *parts, **environment):
    """The output of a program. The timeout turns a hang into a failure."""
    path = tmp_path / "program.py"
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("PLIANT_NUM_THREADS", "OMP_NUM_THREADS")
    }
    done = subprocess.run(
        [sys.executable, path], env=inherited | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_eight_threads_share_one_compiled_model():
    pliant.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8)).eval()

    @pliant.no_grad()
    def serve(x):
        return model(x[x[:, 0] > 0]).softmax(-1)

    requests = [pliant.randn(rows, 32) for rows in (0, 1, 3, 50, 700, 2000) * 4]
    expected = [serve(x) for x in requests]
    compiled, start = pliant.compile(serve), threading.Barrier(8)

    def client(number):
        start.wait()
        order = [(number + step) % len(requests) for step in range(len(requests))]
        return {position: compiled(requests[position]) for position in order}

    with ThreadPoolExecutor(8) as pool:
        for answers in pool.map(client, range(8)):
            assert_close([answers[position] for position in range(len(requests))], expected)
    assert compiled.compile_count == 1


def test_a_call_releases_the_gil(tmp_path):
    program = """
    import sys, threading, numpy

    flag = numpy.zeros(2, dtype=numpy.int64)
    spin(pliant.from_numpy(flag))
    flag[:] = 1
    caller = threading.Thread(target=lambda: print(spin(pliant.from_numpy(flag))[0].item() > 0))
    # With no forced switches, this thread gets the GIL back only when the caller gives it up.
    sys.setswitchinterval(1000)
    caller.start()
    caller.join(0.3)
    assert caller.is_alive()
    flag[:] = 0
    caller.join()
    """
    assert run(tmp_path, SPIN, program) == "True"


def test_ctrl_c_stops_a_compiled_loop_and_undoes_its_writes(tmp_path):
    program = """
    import signal

    @pliant.compile
    def step(flag, log):
        log[0] += 1
        return spin(flag)

    log = pliant.zeros(4)
    step(pliant.zeros(2), log)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        step(pliant.ones(2), log)
    except KeyboardInterrupt:
        step(pliant.zeros(2), log)
        print(log[0].item(), step.compile_count)
    """
    assert run(tmp_path, SPIN, program) == "2.0 1"


def test_fork_and_multiprocessing(tmp_path):
    program = """
    import multiprocessing, pliant

    @pliant.compile
    def score(x):
        return (x @ x.T).tanh().sum(1)

    def work(function, x):
        return function(x), pliant.compile(lambda y: y + 1)(x)

    if __name__ == "__main__":
        pliant.set_num_threads(2)
        x = pliant.randn(300, 64)
        expected = score(x)
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                scores, moved = pool.apply(work, (score, x))
                print(pliant.equal(scores, expected), pliant.equal(moved, x + 1))
                print(pliant.equal(pool.apply(score, (x,)), expected))
        model = pliant.compile(pliant.nn.Linear(64, 2).requires_grad_(False))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pliant.equal(pool.apply(model, (x,)), model(x)))
    """
    assert run(tmp_path, program).split() == ["True"] * 7


def test_a_child_forked_while_another_thread_traces_can_compile(tmp_path):
    program = """
    import os, signal, threading, time, pliant

    is_tracing = threading.Event()

    def slow(x):
        is_tracing.set()
        time.sleep(0.3)
        return x + 1

    threading.Thread(target=pliant.compile(slow), args=(pliant.ones(1),)).start()
    is_tracing.wait()
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(int(pliant.compile(lambda x: x * 7)(pliant.ones(1)).item()))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(tmp_path, program) == "7"


MODES = pytest.mark.parametrize("is_compiled", [False, True])


@MODES
@pytest.mark.parametrize(
    "make",
    [
        lambda n: pliant.ones(n, 2),
        lambda n: pliant.arange(n),
        lambda n: pliant.ones(1).expand(n).exp(),
        lambda n: pliant.ones(3).repeat(n),
        lambda n: pliant.ones(1).repeat_interleave(pliant.full((1,), n)),
        lambda n: pliant.ones(n, 1) @ pliant.ones(1, 3),
    ],
)
def test_a_size_that_cannot_be_allocated_raises(make, is_compiled):
    function = pliant.compile(make, disable=not is_compiled)
    shape = function(4).shape
    with pytest.raises(MemoryError):
        function(2**55)
    assert function(4).shape == shape


@MODES
@pytest.mark.parametrize(
    "make",
    [
        lambda n: pliant.ones(n, n),
        lambda n: pliant.ones(n * n),
        lambda n: pliant.ones(n * n + 3),
        lambda n: pliant.ones(1, 1).expand(n, n).flatten(),
        lambda n: pliant.ones(1, 1).repeat(n, n),
    ],
)
@pytest.mark.filterwarnings("ignore:.*its trace ends with OverflowError")
def test_a_size_that_overflows_raises(make, is_compiled):
    """The square of 2**32 wraps to 0 in 64 bits."""
    function = pliant.compile(make, disable=not is_compiled)
    shape = function(2).shape
    with pytest.raises((MemoryError, OverflowError, RuntimeError, ValueError)):
        function(2**32)
    assert function(2).shape == shape


@MODES
@pytest.mark.parametrize(
    "divide",
    [
        lambda x, y: x // y,
        lambda x, y: x % y,
        lambda x, y: pliant.fmod(x, y),
        lambda x, y: pliant.div(x, y, rounding_mode="trunc"),
        lambda x, y: x + x.shape[0] // y.item(),
        lambda x, y: x + x.shape[0] % y.item(),
    ],
)
def test_integer_division_by_zero_raises(divide, is_compiled):
    function, x = pliant.compile(divide, disable=not is_compiled), pliant.tensor([7, -(2**63)])
    assert_close(function(x, pliant.tensor(-1)), divide(x, pliant.tensor(-1)))
    with pytest.raises((ZeroDivisionError, RuntimeError), match=r"(?i)zero"):
        function(x, pliant.tensor(0))
    assert_close(function(x, pliant.tensor(2)), divide(x, pliant.tensor(2)))


@pytest.mark.parametrize("trains", [False, True])
def test_dropping_a_compiled_function_frees_its_code_and_its_tensors(trains):
    def use():
        model = nn.Linear(4, 4)
        compiled = pliant.compile(model)
        with pliant.set_grad_enabled(trains):
            result = compiled(pliant.ones(2, 4))
        if trains:
            result.sum().backward()
        return weakref.ref(model.weight._data)

    def libraries():
        gc.collect()
        return sum(type(instance) is Library for instance in gc.get_objects())

    use()
    before = libraries()
    weights = use()
    assert libraries() == before
    assert weights() is None


def test_results_return_their_memory(tmp_path):
    program = """
    import os, resource

    # A process starts with the peak of the one that ran it, which would hide a leak. A fork starts afresh.
    if os.fork():
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    import pliant

    peaks = []
    for round in range(12):
        pliant.compile(lambda n: pliant.ones(n) + 1)(8_000_000 + round)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(peaks[-1] / peaks[2])
    """
    assert float(run(tmp_path, program)) < 1.2


def test_an_idle_process_uses_no_processor(tmp_path):
    program = """
    import time, pliant

    pliant.set_num_threads(4)
    x = pliant.randn(512, 512)
    pliant.compile(lambda x: (x @ x).tanh())(x)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.5)
    print(time.process_time() - before)
    """
    # One spinning thread would use all of the half second.
    assert float(run(tmp_path, program)) < 0.05


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_the_default_thread_count_respects_affinity_and_quotas(tmp_path, monkeypatch):
    program = """
    import os, pliant

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(pliant.get_num_threads())
    """
    assert run(tmp_path, program) == "1"

    (tmp_path / "cpu.max").write_text("250000 100000\n")
    limits = threads.container_limits(tmp_path, tmp_path / "missing")
    monkeypatch.delenv("PLIANT_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "container_limits", lambda *paths: limits)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(np.arange(64)))
    assert threads._default_thread_count() == 3
