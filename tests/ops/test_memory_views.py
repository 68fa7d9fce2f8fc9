"""`as_strided`, `view(dtype)` and `deepcopy` see the memory that PyTorch's see, in every mode."""

import copy
import functools
import io
import itertools

import numpy as np
import pytest
import torch

import pliant


def lazily(function):
    def run(*args):
        with pliant.lazy():
            return function(*args)

    return run


MODES = pytest.mark.parametrize("run", [lambda f: f, pliant.compile, lazily], ids=["eager", "compiled", "lazy"])


def write_through_strides(T, x):
    x.as_strided((2, x.shape[0] - 1), (1, 4), 2).mul_(-1)
    return (x + 1).as_strided_((3,), (2,))


def write_through_dtype(T, x):
    x[1:].view(T.int16)[:, 3::4] ^= -(2**15)
    return x


def write_to_deep_copy(T, x):
    whole, row = copy.deepcopy([x, x[1]])
    row.zero_()
    row_first = copy.deepcopy([x[2], x])
    row_first[1].neg_()
    return T.cat([whole, x, row_first[0][None]])


PROGRAMS = {
    "beyond the view": lambda T, x: x[1, 1:].as_strided((x.shape[0] - 2, 2), (4, 3)),
    "before the view": lambda T, x: (x * 2)[2:].as_strided((3,), (2,), 1),
    "after a transpose": lambda T, x: x.T[1:].as_strided((2, 2), (1, 5)),
    "after a detach": lambda T, x: x[1:].detach().as_strided((2, 2), (1, 5), 1),
    "of a new leaf": lambda T, x: (x * 2).detach().requires_grad_()[1:].as_strided((2, 2), (1, 5), 1),
    "from the offset": lambda T, x: x.as_strided((2,), (1,), x.diagonal(1)[1:].storage_offset()),
    "of complex parts": lambda T, x: T.complex(x, -x).imag.as_strided((5,), (1,)),
    "scatter": lambda T, x: x.T.as_strided_scatter(x[0, :3] * 9, (3,), (3,), 1),
    "empty": lambda T, x: T.tensor(T.empty_strided((2, x.shape[0]), (1, 3)).stride()),
    "write through strides": write_through_strides,
    "write through a dtype": write_through_dtype,
    "write to a deep copy": write_to_deep_copy,
}


@MODES
@pytest.mark.parametrize("name", PROGRAMS)
def test_agrees_with_pytorch(run, name):
    program = run(functools.partial(PROGRAMS[name], pliant))
    for rows in (3, 6):
        got, want = (T.arange(rows * 4.0, dtype=T.float64).view(rows, 4) for T in (pliant, torch))
        assert program(got).tolist() == PROGRAMS[name](torch, want).tolist()
        assert got.tolist() == want.tolist()
    assert getattr(program, "compile_count", 1) == 1


@MODES
def test_an_offset_counts_from_the_memory_of_an_argument(run):
    x, read = pliant.arange(12.0), run(lambda x: (x.as_strided((2,), (1,), 5), x.storage_offset()))
    for start in (0, 2, 5):
        part, offset = read(x[start:])
        assert (part.tolist(), offset) == ([5, 6], start)
    assert getattr(read, "compile_count", 1) == 1


def test_memory_ends_with_the_array_that_was_borrowed():
    x = pliant.from_numpy(np.arange(10.0)[2:8:2])
    assert x.storage_offset() == 0 and x.as_strided((5,), (1,)).tolist() == [2, 3, 4, 5, 6]
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.as_strided((6,), (1,))


@MODES
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: (x + 1).as_strided((4,), (2,)), "out of bounds"),
        (lambda x: (x + 1).as_strided((2, 2), (2**62, 2**62)), "out of bounds"),
        (lambda x: x.as_strided((2,), (-1,), 3), "must not be negative"),
        (lambda x: x[::2].view(pliant.int8), "the last stride is 2"),
        (lambda x: x[:3].view(pliant.int64), "not divisible by 2"),
        (lambda x: x.clone()[1:5].view(pliant.int64), "offset are not divisible"),
        (lambda x: x[0].view(pliant.int8), "0-d"),
    ],
)
def test_refusals(run, call, message):
    with pytest.raises(RuntimeError, match=message):
        run(call)(pliant.ones(6))


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_every_pair_of_dtypes(run):
    names = ("uint8", "int16", "bfloat16", "float16", "int32", "float32", "float64", "complex64", "complex128")
    pairs = list(itertools.product(names, names))
    dtypes = {name: getattr(pliant, name) for name in names}
    there_and_back = run(
        lambda xs: [xs[old].view(dtypes[new]).clone().view(pliant.uint8) + 0 for old, new in pairs],
    )
    octets = pliant.tensor(np.random.default_rng(0).integers(0, 120, (3, 32), np.uint8) ^ np.uint8([0, 128] * 16))
    for pair, result in zip(pairs, there_and_back({name: octets.view(dtypes[name]).clone() for name in names})):
        assert result.equal(octets), pair


def test_a_jagged_tensor_keeps_its_rows():
    rows = [pliant.ones(2, 2), -pliant.ones(1, 2)]
    for got, row in zip(pliant.jagged.from_list(rows).view(pliant.int16).unbind(), rows):
        assert got.equal(row.view(pliant.int16))


def test_a_saved_program_has_its_views():
    def program(x):
        return x.clone().as_strided((2, 2), (1, 2), 1).view(pliant.int32)

    file = io.BytesIO()
    pliant.jit.save(program, file, example_inputs=[pliant.ones(6)])
    assert pliant.jit.load(io.BytesIO(file.getvalue()))(pliant.arange(9.0)).equal(program(pliant.arange(9.0)))
    with pytest.raises(RuntimeError, match="lies in memory"):
        pliant.jit.save(lambda x: x.as_strided((2,), (2,)), file, example_inputs=[pliant.ones(6)])
