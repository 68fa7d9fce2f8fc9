"""Instructions that threads carry out together, and the counts of their traffic."""

import numpy as np
import pytest
from simulator.launching import kernel, launch

INDEX = np.arange(128, dtype=np.int32)
LANE, FIRST = INDEX % 32, INDEX // 32 * 32


def run(body):
    """Each thread's %r1 at the end."""
    return launch(kernel(body + "st.global.u32 [%mine_b], %r1;"), "k", [INDEX, INDEX * 0], 2, 64)[1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.down.b32 %r1, %index, 3, 31, -1;", np.where(LANE < 29, INDEX + 3, INDEX)),
        ("shfl.sync.up.b32 %r1, %index, 2, 0x1800, -1;", np.where(INDEX % 8 >= 2, INDEX - 2, INDEX)),
        ("shfl.sync.idx.b32 %r1, %index, 21, 0x101f, -1;", INDEX // 16 * 16 + 5),
        ("shfl.sync.down.b32 %r2|%p1, %index, 1, 31, -1; selp.u32 %r1, 1, 0, %p1;", LANE < 31),
        ("setp.lt.u32 %p1, %index, 35; vote.sync.ballot.b32 %r1, %p1, -1;", np.repeat([-1, 7, 0, 0], 32)),
        ("setp.lt.u32 %p1, %index, 35; vote.sync.all.pred %p2, %p1, -1; selp.u32 %r1, 1, 0, %p2;", INDEX < 32),
        ("setp.lt.u32 %p1, %index, 35; vote.sync.any.pred %p2, !%p1, -1; selp.u32 %r1, 1, 0, %p2;", INDEX >= 32),
        ("shr.u32 %r2, %index, 1; match.any.sync.b32 %r1, %r2, -1;", 3 << (LANE & 30)),
        ("redux.sync.add.s32 %r1, %index, -1;", 32 * FIRST + 496),
        ("setp.lt.u32 %p1, %index, 70; bar.red.popc.u32 %r1, 0, %p1;", np.repeat([64, 6], 64)),
        ("atom.global.add.u32 %r2, [%a+8], 3; redux.sync.min.u32 %r1, %r2, -1;", 2 + 3 * (96 - FIRST)),
        (
            "setp.lt.u32 %p1, %thread, 9; selp.u64 %rd1, %mine_a, %mine_b, %p1; ld.u32 %r1, [%rd1];",
            INDEX * (INDEX % 64 < 9),
        ),
    ],
)
def test_results(body, expected):
    np.testing.assert_array_equal(run(body), expected)


def test_threads_meet_again_whatever_the_order_of_the_code():
    body = """mov.u32 %r2, %index; mov.u32 %r3, 0; bra TOP;
        MEET: shfl.sync.bfly.b32 %r2, %r2, 1, 31, -1; add.u32 %r3, %r3, 1; setp.lt.u32 %p2, %r3, 3; @%p2 bra TOP;
        mov.u32 %r1, %r2; bra END;
        TOP: and.b32 %r4, %index, 1; setp.eq.u32 %p1, %r4, 0; @%p1 bra MEET; add.u32 %r2, %r2, 1000; bra MEET; END:"""
    np.testing.assert_array_equal(run(body), (INDEX ^ 1) + np.where(INDEX % 2, 1000, 2000))


@pytest.mark.parametrize(("stride", "sectors"), [(4, 4), (8, 8), (64, 32)])
def test_sectors(report, stride, sectors):
    body = f"mad.wide.u32 %rd1, %index, {stride}, %a; ld.global.u32 %r1, [%rd1];"
    launch(kernel(body), "k", [np.zeros(512, np.int32), None])
    (launched,) = report.launches
    assert (launched.traffic.sectors, launched.traffic.ideal_sectors, launched.traffic.needed_sectors) == (
        sectors,
        4,
        4,
    )
    assert (report.uploads, report.reads_back) == (1, 1)


@pytest.mark.parametrize(
    ("stride", "store", "passes"),
    [(0, "u32 [%r1], 0", 1), (4, "u32 [%r1], 0", 1), (128, "u32 [%r1], 0", 32), (132, "u32 [%r1], 0", 1),
     (16, "v2.u64 [%r1], {0, 0}", 4), (32, "v2.u64 [%r1], {0, 0}", 8)],
)  # fmt: skip
def test_bank_passes(report, stride, store, passes):
    body = f".shared .b8 tile[8192]; mov.u32 %r1, tile; mad.lo.u32 %r1, %thread, {stride}, %r1; st.shared.{store};"
    launch(kernel(body), "k", [None, None])
    assert report.launches[0].traffic.bank_passes == passes
