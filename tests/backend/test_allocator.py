"""The native allocator: alignment, accounting, reuse and footprint."""

import ctypes
import gc
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pliant.backends.cpu import allocator


@pytest.fixture(autouse=True)
def release_what_other_tests_dropped():
    gc.collect()


def acquire(size):
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(allocator.allocator_symbols()["pliant_acquire"])(size)


def release(block):
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(allocator.allocator_symbols()["pliant_release"])(block)


def churn(seed, turns=400):
    """Hold blocks of random sizes, and check that none is overwritten through another."""
    generator, held = random.Random(seed), []
    for turn in range(turns):
        size = int(2 ** generator.uniform(0, 18))
        block, mark = acquire(size), (seed + turn) % 256
        ctypes.memset(block, mark, size)
        held.append((block, size, mark))
        while held and (turn == turns - 1 or generator.random() < 0.45):
            block, size, mark = held.pop(generator.randrange(len(held)))
            assert ctypes.string_at(block, size) == bytes([mark]) * size
            release(block)


def test_blocks_are_aligned_and_counted():
    sizes = [0, 1, 63, 64, 4096, 65_535, 65_536, 1_000_001, 9_000_000]
    live = allocator.live_bytes()
    allocator.reset_peak_bytes()
    blocks = [acquire(size) for size in sizes]
    assert allocator.live_bytes() == live + sum(sizes)
    for block, size in zip(blocks, sizes):
        assert block % 64 == 0
        ctypes.memset(block, 255, max(size, 64))
    for block in [*blocks, None]:
        release(block)
    assert (allocator.live_bytes(), allocator.peak_bytes()) == (live, live + sum(sizes))


@pytest.mark.parametrize("size", [-1, -(2**63), 2**46, 2**63 - 1])
def test_absurd_sizes_give_null(size):
    assert acquire(size) is None


def test_the_latest_close_fit_is_reused_and_a_wasteful_one_is_not():
    first, second = acquire(300 << 20), acquire(300 << 20)
    release(first)
    release(second)
    assert acquire(295 << 20) == second
    small = acquire(1 << 20)
    assert small != first
    release(small)
    release(second)


def test_the_free_list_is_bounded():
    for blocks in ([acquire(70_000) for _ in range(3000)], [acquire(400 << 20) for _ in range(4)]):
        for block in blocks:
            release(block)
        assert allocator.cached_bytes() <= 1 << 30


def test_the_footprint_follows_the_peak_while_sizes_change():
    generator = random.Random(0)
    # A miss on a block larger than the free list can hold empties the list.
    release(acquire(1 << 30))
    assert allocator.cached_bytes() == 0
    widths = [512, 512, 1536, 2048, 512, 2048, 512]
    for step in range(3000):
        tokens = generator.randrange(200, 400 + min(step, 2000))
        for block in [acquire(tokens * width) for width in widths]:
            release(block)
        assert allocator.cached_bytes() <= 2.5 * (400 + min(step, 2000)) * sum(widths)


def test_eight_threads():
    live = allocator.live_bytes()
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(churn, range(8)))
    assert allocator.live_bytes() == live


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_while_the_list_is_locked_can_allocate():
    release(acquire(1 << 20))
    allocator._state.locked = 1
    try:
        if (child := os.fork()) == 0:
            signal.alarm(60)
            block = acquire(1 << 20)
            release(block)
            os._exit(0 if block else 1)
    finally:
        allocator._state.locked = 0
    assert os.waitpid(child, 0)[1] == 0
