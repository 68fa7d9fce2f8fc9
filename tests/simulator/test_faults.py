"""Each kind of defect is reported, and its correct twin is not."""

import numpy as np
import pytest
from simulator.launching import Unset, kernel, launch

from pliant.backends.cuda import driver
from pliant.testing.simulator import Fault

WORDS = np.arange(128, dtype=np.int32)
TILE = """.shared .align 16 .b8 tile[256]; mov.u32 %r1, tile; mad.lo.u32 %r2, %thread, 4, %r1;
    xor.b32 %r3, %thread, {partner}; mad.lo.u32 %r3, %r3, 4, %r1;"""
SWAP = TILE + "st.shared.u32 [%r2], %index; {barrier} ld.shared.u32 %r4, [%r3]; st.global.u32 [%mine_b], %r4;"


def run(body, a=WORDS, b=None, blocks=2, threads=64):
    return launch(kernel(body), "k", [a, Unset(128) if b is None else b], blocks, threads)[1]


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("ld.global.u32 %r1, [%mine_a+4];", "out of bounds", "offset 512 of allocation"),
        ("st.global.u32 [%mine_a+-4], 1;", "out of bounds", "offset -4 of allocation"),
        ("mov.u64 %rd1, 0; ld.u8 %h1, [%rd1];", "out of bounds", "no live allocation"),
        (TILE.format(partner=0) + "st.shared.u32 [%r2+4], 1;", "out of bounds", "tile .256 bytes of shared"),
        (".local .b8 own[8]; st.local.u32 [own+8], 1;", "out of bounds", "own .8 bytes of local"),
        ("ld.global.v2.u32 {%r1, %r2}, [%a+4];", "misaligned", "8 bytes at offset 4"),
        ("ld.global.u32 %r1, [%mine_b];", "uninitialised", "offset 0"),
        ("st.global.u8 [%mine_b], 1; ld.global.u32 %r1, [%mine_b];", "uninitialised", "4 bytes"),
        (TILE.format(partner=0) + "ld.shared.u32 %r4, [%r2];", "uninitialised", "tile"),
        ("st.global.u32 [%b], %index;", "race", "another value"),
        ("st.global.u32 [%b], 1; st.global.u32 [%b], 2;", "race", "since a write"),
        ("ld.global.u32 %r1, [%a]; st.global.u32 [%mine_a], 7;", "race", "since a read"),
        ("st.global.u32 [%mine_a], 7; ld.global.u8 %h1, [%a+9];", "race", "since a write by thread 2 of block 0"),
        ("st.global.u32 [%mine_a], 7; bar.sync 0; ld.global.u32 %r1, [%a];", "race", "thread 0 of block 0"),
        ("red.global.add.u32 [%a], 1; ld.global.u32 %r1, [%a];", "race", "atomic update"),
        (SWAP.format(partner=1, barrier=""), "race", "tile"),
        (SWAP.format(partner=32, barrier="bar.warp.sync -1;"), "race", "tile"),
        (SWAP.format(partner=32, barrier="bar.sync 0;") + "st.shared.u32 [%r2], 0;", "race", "since a read"),
        ("setp.lt.u32 %p1, %thread, 40; @%p1 bar.sync 0; st.global.u32 [%mine_b], 1;", "divergence", "40 of a block"),
        ("setp.lt.u32 %p1, %thread, 5; @%p1 shfl.sync.up.b32 %r1, %index, 1, 0, -1; trap;", "divergence", "lanes"),
        ("trap;", "trap", "aborted"),
        ("ld.shared.u32 %r1, [%a];", "misuse", "shared memory that points into"),
        ("bra END; dp4a.u32.u32 %r1, %r1, %r1, %r1; END:", "unsupported", "dp4a"),
        ("add.rz.f32 %r1, %r1, %r1;", "unsupported", "add.rz.f32"),
        ("red.global.add.f32 [%a], %r1;", "unsupported", "red.global.add.f32"),
        ("mov.u32 %r1, %clock;", "unsupported", "%clock"),
    ],
)
def test_defects_are_reported(body, kind, words):
    with pytest.raises(Fault, match=f"{kind}: .*{words}"):
        run(body)


def test_a_fault_names_its_instruction_and_thread():
    with pytest.raises(Fault) as caught:
        run("ld.global.u32 %r1, [%mine_a+4];")
    assert "`ld.global.u32 %r1, [%mine_a+4]` in the kernel k" in caught.value.__notes__[0]
    assert "thread 63 of block 1" in caught.value.__notes__[0]


@pytest.mark.parametrize(("partner", "barrier"), [(1, "bar.warp.sync -1;"), (32, "bar.sync 0;"), (0, "")])
def test_barriers_order_accesses(partner, barrier):
    np.testing.assert_array_equal(run(SWAP.format(partner=partner, barrier=barrier)), WORDS ^ partner)


def test_blocks_may_pass_different_numbers_of_barriers():
    body = (
        TILE
        + """mov.u32 %r4, %index; mov.u32 %r5, 0; AGAIN: st.shared.u32 [%r2], %r4; bar.sync 0;
        ld.shared.u32 %r4, [%r3]; {barrier} add.u32 %r5, %r5, 1; setp.le.u32 %p1, %r5, %block; @%p1 bra AGAIN;
        st.global.u32 [%mine_b], %r4;"""
    )
    result = run(body.format(partner=33, barrier="bar.sync 0;"))
    np.testing.assert_array_equal(result, np.where(WORDS < 64, WORDS ^ 33, WORDS))
    with pytest.raises(Fault, match="race"):
        run(body.format(partner=33, barrier=""))


def test_all_threads_may_set_a_flag_to_one_value():
    assert run("st.global.u32 [%b], 5; st.global.u32 [%b], 5;")[0] == 5


def test_blocks_that_do_not_run_together_still_race():
    with pytest.raises(Fault, match="race"):
        run("shr.u32 %r1, %block, 4; st.global.u32 [%b], %r1;", blocks=17, threads=1024)


def test_a_pool_hides_nothing():
    gpu = driver.current()
    address = gpu.allocate(512)
    gpu.upload(address, WORDS)
    function = gpu.function(gpu.load(kernel("ld.global.u32 %r1, [%mine_a];")), "k")
    arguments = np.array([address, 0], np.uint64).tobytes()
    for size, kind in [(512, "uninitialised"), (124, "out of bounds"), (0, "out of bounds")]:
        gpu.recycle(address, size)
        with pytest.raises(Fault, match=kind):
            gpu.launch(function, (1, 1, 1), (32, 1, 1), arguments)
    gpu.free(address)
    with pytest.raises(Fault, match="no live allocation"):
        gpu.launch(function, (1, 1, 1), (32, 1, 1), arguments)


@pytest.mark.parametrize(
    ("grid", "block", "size", "shared_bytes"),
    [
        ((0, 1, 1), 32, 16, 0),
        ((1, 65536, 1), 32, 16, 0),
        ((1, 1, 1), 1025, 16, 0),
        ((1, 1, 1), 32, 12, 0),
        ((1, 1, 1), 32, 16, 50000),
    ],
)
def test_launches_that_hardware_would_refuse(grid, block, size, shared_bytes):
    gpu = driver.current()
    with pytest.raises(Fault, match="misuse"):
        gpu.launch(gpu.function(gpu.load(kernel("")), "k"), grid, (block, 1, 1), bytes(size), shared_bytes)


def test_running_out_of_memory():
    with pytest.raises(driver.OutOfMemoryError):
        driver.current().allocate(1 << 40)
