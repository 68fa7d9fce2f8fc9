"""The floats of 8 bits and the wider unsigned integers, against PyTorch."""

import numpy as np
import pytest
import torch

import pliant
from pliant.nn import functional as F

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
UNSIGNED = ["uint16", "uint32", "uint64"]
MODES = pytest.mark.parametrize("jit", [lambda function: function, pliant.compile], ids=["eager", "compiled"])


def telling_floats():
    """Every bfloat16, which includes each tie between narrower numbers, and the float32 on either side of it."""
    bits = np.arange(2**16, dtype=np.uint32) << 16
    return np.concatenate([bits, bits + 1, bits - 1]).view(np.float32)


def assert_same_floats(ours, theirs):
    ours, theirs = ours.numpy(), theirs.numpy()
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours) & (ours == 0), np.signbit(theirs) & (theirs == 0))


@MODES
@pytest.mark.parametrize("name", FLOAT8)
def test_float8_rounds_and_widens_as_in_pytorch(name, jit):
    values, ours, theirs = telling_floats(), getattr(pliant, name), getattr(torch, name)
    narrow = jit(lambda x: x.to(ours))(pliant.from_numpy(values))
    assert narrow.dtype is ours
    assert_same_floats(narrow.float(), torch.from_numpy(values).to(theirs).float())
    codes = np.arange(256, dtype=np.uint8)
    wide = jit(lambda x: x.float())(pliant.from_numpy(codes.view(ours.numpy)))
    assert_same_floats(wide, torch.from_numpy(codes).view(theirs).float())


@MODES
def test_each_converts_to_each_and_moves(jit):
    dtypes = [getattr(pliant, name) for name in [*FLOAT8, *UNSIGNED, "bfloat16", "int8", "complex64"]]

    def function(x):
        moved = pliant.cat([x.flip(0)[pliant.tensor([2, 1])], pliant.full((1,), 8, dtype=x.dtype)])
        return [moved.to(dtype) for dtype in dtypes]

    function = jit(function)
    for source in (pliant.float8_e4m3fn, pliant.float8_e4m3fnuz, pliant.float8_e5m2, pliant.uint32):
        results = function(pliant.tensor([1, 2, 4], dtype=source))
        assert [(x.dtype, x.tolist()) for x in results] == [(dtype, [1, 2, 8]) for dtype in dtypes]


@MODES
@pytest.mark.parametrize("name", UNSIGNED)
def test_unsigned_integers_use_their_top_bit(name, jit):
    dtype = getattr(pliant, name)
    top = pliant.iinfo(dtype).max
    assert top == torch.iinfo(getattr(torch, name)).max
    x = pliant.tensor([top, 1, top // 2 + 1], dtype=dtype)
    results = jit(lambda x: [x.double(), x > 1, x + 1, x // 2, x.amax(), x.sort().values, x[1:].double().to(dtype)])(x)
    assert [result.tolist() for result in results] == [
        [float(top), 1, top // 2 + 1],
        [True, False, True],
        [0, 2, top // 2 + 2],
        [top // 2, 0, top // 4 + 1],
        top,
        [1, top // 2 + 1, top],
        [1, top // 2 + 1],
    ]


@MODES
def test_unsigned_token_ids_index(jit):
    ids, table = pliant.from_numpy(np.array([2, 0], np.uint16)), pliant.arange(6.0).reshape(3, 2)
    for rows in jit(lambda ids: [F.embedding(ids, table), table[ids]])(ids):
        assert rows.tolist() == [[4, 5], [0, 1]]


def test_limits_names_and_refusals():
    ours, theirs = pliant.finfo(pliant.float8_e4m3fn), torch.finfo(torch.float8_e4m3fn)
    assert (ours.min, ours.max, ours.eps, ours.tiny) == (theirs.min, theirs.max, theirs.eps, theirs.tiny)
    x = pliant.tensor([500.0, 0.5], dtype=pliant.float8_e4m3fn)
    assert repr(x) == "tensor([448.0000,   0.5000], dtype=pliant.float8_e4m3fn)"
    assert x.type() == "pliant.Float8_e4m3fnTensor"
    with pytest.raises(RuntimeError, match=r"no dtype holds both pliant\.uint64 and pliant\.int64"):
        pliant.ones(1, dtype=pliant.uint64) + pliant.ones(1, dtype=pliant.int64)
    with pytest.raises(TypeError, match="16 bits or more"):
        pliant.set_default_dtype(pliant.float8_e5m2)
