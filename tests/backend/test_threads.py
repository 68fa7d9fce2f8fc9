"""The thread pool, driven by tasks that record what happened to them."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from backend.native import load

from pliant.backends.cpu import threads
from pliant.backends.llvm.builder import I32, I64, POINTER, VOID, Module

INNER_COUNT = 5
PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@pytest.fixture(scope="module")
def tasks():
    module = Module()
    signature = (VOID, [POINTER, I64, POINTER])

    function = module.function("count", *signature, exported=True)
    counts, index, _ = function.arguments
    function.atomic_update("add", function.offset(counts, index, I64), 1)

    function = module.function("scribble", *signature)
    function.store(function.constant(I64, -1), function.arguments[2])
    function.call("count", VOID, *function.arguments)

    # Launches from inside a task, and counts a second time if its own scratch has survived that.
    function = module.function("nest", *signature, exported=True)
    counts, index, scratch = function.arguments
    function.store(index, scratch)
    function.store(index, function.offset(scratch, threads.SCRATCH_BYTES - 8))
    inner = function.offset(counts, index * INNER_COUNT, I64)
    function.call("pliant_parallel", VOID, function.symbol("scribble"), inner, INNER_COUNT)
    with function.when((function.load(I64, scratch) == index) & (function.cast(scratch, I64) % 64 == 0)):
        function.call("pliant_parallel", VOID, function.symbol("count"), inner, INNER_COUNT)

    # Returns only once as many tasks are running at the same time as the second word asks.
    function = module.function("meet", *signature, exported=True)
    words = function.arguments[0]
    function.atomic_update("add", words, 1)
    with function.loop(0, 20_000):
        with function.when(function.atomic_load(I64, words) == function.load(I64, function.offset(words, 8))):
            function.atomic_update("add", function.offset(words, 16), 1)
            function.return_()
        function.call("usleep", I32, function.constant(I32, 500))

    # Launches back to back, so that late workers meet the next launch.
    function = module.function("repeat", VOID, [POINTER, I64], exported=True)
    with function.loop(0, function.arguments[1]) as turn:
        function.call("pliant_parallel", VOID, function.symbol("count"), function.arguments[0], turn % 8)
    return load(module, ["count", "nest", "meet", "repeat"], threads.thread_symbols())


def launch(tasks, name, words, count):
    words = np.array(words, np.int64)
    PARALLEL(threads.thread_symbols()["pliant_parallel"])(tasks.address(name), words.ctypes.data, count)
    return words.tolist()


def threads_meet(tasks, count):
    threads.set_num_threads(count)
    return launch(tasks, "meet", [0, count, 0], count)[2] == count


@pytest.mark.parametrize("thread_count", [1, 2, 3, 7])
def test_every_index_runs_once(tasks, thread_count):
    threads.set_num_threads(thread_count)
    for count in (-1, 0, 1, 2, 3, 8, 1001, 50_000):
        assert launch(tasks, "count", [0] * (count + 2), count) == [1] * count + [0] * min(count + 2, 2)
    counts = np.zeros(8, np.int64)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(tasks.address("repeat"))(counts.ctypes.data, 80_000)
    assert counts.tolist() == [10_000 * (7 - index) for index in range(8)]


def test_tasks_run_at_the_same_time_even_after_workers_sleep(tasks):
    for count in (2, 4, 3, 4):
        assert threads_meet(tasks, count)
        time.sleep(0.01)


def test_many_callers_with_nested_launches(tasks):
    def check(count):
        return launch(tasks, "nest", [0] * count * INNER_COUNT, count) == [2] * count * INNER_COUNT

    threads.set_num_threads(3)
    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(check, range(400)))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_in_the_middle_of_a_launch_has_a_pool(tasks):
    def keep_busy():
        while not stop.is_set():
            launch(tasks, "count", np.zeros(20_000), 20_000)

    threads.set_num_threads(3)
    stop = threading.Event()
    busy = threading.Thread(target=keep_busy)
    busy.start()
    statuses = []
    for _ in range(4):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if threads_meet(tasks, 3) else 1)
        statuses.append(os.waitpid(child, 0)[1])
    stop.set()
    busy.join()
    assert statuses == [0] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_workers_go_to_sleep(tasks):
    def running():
        states = [path.read_text().rpartition(") ")[2][0] for path in Path("/proc/self/task").glob("*/stat")]
        return states.count("R")

    assert threads_meet(tasks, 4)
    assert any(time.sleep(0.01) or running() == 1 for _ in range(1000))


def test_the_count_is_read_and_set_without_llvm():
    source = (
        "import sys; from pliant.backends.cpu.threads import *; first = get_num_threads(); set_num_threads(2);"
        "print(first, get_num_threads(), 'llvmlite' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", source], env=os.environ | {"PLIANT_NUM_THREADS": "5"})
    assert output.split() == [b"5", b"2", b"False"]


@pytest.mark.parametrize(("own", "openmp", "count"), [("", "3", 3), ("", "7,2", 7), ("5", "3", 5), ("", "", None)])
def test_omp_num_threads_counts_unless_our_own_variable_is_set(monkeypatch, own, openmp, count):
    def count_with(own, openmp):
        monkeypatch.setenv("PLIANT_NUM_THREADS", own)
        monkeypatch.setenv("OMP_NUM_THREADS", openmp)
        monkeypatch.setattr(threads, "_thread_count", ctypes.c_int64(0))
        return threads.get_num_threads()

    assert count_with(own, openmp) == (count or count_with("", "not a number"))


def test_bad_counts_raise(monkeypatch):
    with pytest.raises(RuntimeError, match="positive"):
        threads.set_num_threads(0)
    with pytest.raises(TypeError):
        threads.set_num_threads(1.5)
    monkeypatch.setenv("PLIANT_NUM_THREADS", "many")
    monkeypatch.setattr(threads, "_thread_count", ctypes.c_int64(0))
    with pytest.raises(ValueError, match="PLIANT_NUM_THREADS"):
        threads.get_num_threads()


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({}, []),
        ({"cpu.max": "max 100000"}, []),
        ({"membership": "0::/a/b", "a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, [3]),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_limits(tmp_path, files, limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.container_limits(tmp_path, tmp_path / "membership") == limits
