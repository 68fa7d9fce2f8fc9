import pytest
from simulator.assembling import assert_assembles
from simulator.launching import kernel


def holding(count):
    """A kernel that has `count` values alive at once."""
    loads = (f"ld.volatile.global.u32 %v{i}, [%mine_a];" for i in range(count))
    stores = (f"st.volatile.global.u32 [%mine_b], %v{i};" for i in range(count))
    return kernel(f".reg .b32 %v<{count}>; {' '.join([*loads, *stores])}")


def test_spills_and_bad_syntax_fail():
    assert_assembles([holding(20)], may_spill=False)
    with pytest.raises(AssertionError, match="spills"):
        assert_assembles([holding(300)], may_spill=False)
    with pytest.raises(AssertionError, match="error"):
        assert_assembles([kernel("add.u32 %r1, %rd1, 1;")])
