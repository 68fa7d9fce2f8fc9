"""Each record of the op table under `vmap` against a loop over rows, and under `jvp` against reverse mode.

The suite takes a seeded slice. `make transforms` sets `ALL_OPS=1`, which takes every record, and compiles too.
"""

import functools
import os
import random
import re

import numpy as np
import pytest
from op_table.record import families, leaves, records

import pliant
from pliant import func, jagged
from pliant.testing import assert_close

TAKES_ALL = bool(os.environ.get("ALL_OPS"))
# Rows of one batch cannot draw what each would draw alone.
EVERY_OP = [
    pytest.param(op, id=f"{name}-{op.name}-{op.variant}")
    for name in families()
    for op in records(name)
    if not re.search("dropout|gumbel|rand|lowrank|rrelu|fractional", op.name)
]
OPS = EVERY_OP if TAKES_ALL else random.Random(0).sample([op for op in EVERY_OP if "foreach" not in op.id], 40)
WRAPS = {"eager": lambda function: function} | ({"compiled": pliant.compile} if TAKES_ALL else {})


def tensors_of(sample):
    arrays = [(pliant.from_numpy(np.array(x)), type(x) is np.ndarray) for x in sample if isinstance(x, np.ndarray)]
    return [x.requires_grad_(is_variable and x.dtype.is_inexact) for x, is_variable in arrays]


def on_tensors(function, sample):
    """The record's function of its tensors alone, with the results that are tensors."""

    def call(*tensors):
        given = iter(tensors)
        results = function(pliant, *(next(given).clone() if isinstance(x, np.ndarray) else x for x in sample))
        return [y for y in leaves(results) if isinstance(y, pliant.Tensor)]

    return call


def with_gradients(op, rows, variables):
    """The results of all rows, and then the gradients of one number that depends on them all."""
    results = [y for row in rows for y in row]
    terms = [(y.real + y.imag if y.dtype.is_complex else y).sin().sum() for y in results if y.requires_grad]
    variables = [x for x in variables if x.requires_grad]
    if not (op.order and terms and variables):
        return results
    return results + list(pliant.autograd.grad(sum(terms), variables, materialize_grads=True))


def compare(op, call, rows, batches, in_dims, wrap):
    variables = list({id(x): x for row in rows for x in row}.values())
    wanted = with_gradients(op, [call(*row) for row in rows], variables)
    results = wrap(func.vmap(call, tuple(in_dims)))(*batches)
    got = with_gradients(op, list(zip(*(y.unbind() for y in results))), variables)
    for pair in zip(got, wanted, strict=True):
        tolerance = 1e-7 if pair[1].dtype in (pliant.float64, pliant.complex128) else 1e-3
        assert_close(*pair, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("op", OPS)
def test_dense_batch(op, wrap):
    function, (sample, *_) = op.bind(op.dtypes[0])
    other = type(op)(**vars(op) | {"name": op.name + "'"}).bind(op.dtypes[0])[1][0]
    first, second = tensors_of(sample), tensors_of(other)
    if [x.shape for x in first] != [x.shape for x in second]:
        second = first
    count = len(first)
    # All tensors mapped, and then each alone. Values of two samples may not fit each other, so those rows are equal.
    for chosen in [range(count), *([place] for place in range(count) if count > 1 and wrap == "eager")][: count + 1]:
        last = second if len(chosen) == count else first
        rows = [
            first,
            [x.detach().clone().requires_grad_(x.requires_grad) if k in chosen else x for k, x in enumerate(last)],
        ]
        batches = [pliant.stack(pair) if place in chosen else pair[0] for place, pair in enumerate(zip(*rows))]
        if count:
            in_dims = [0 if place in chosen else None for place in range(count)]
            compare(op, on_tensors(function, sample), rows, batches, in_dims, WRAPS[wrap])


def as_batch(column):
    """The rows as one tensor, which is jagged wherever they differ, or `None` if that is along several dimensions."""
    axes = [axis for axis, sizes in enumerate(zip(*(x.shape for x in column))) if len(set(sizes)) > 1]
    if len(axes) != 1:
        return None if axes else pliant.stack(column)
    return jagged.from_list([x.movedim(axes[0], 0) for x in column]).movedim(1, axes[0] + 1)


@functools.cache
def can_be_jagged(position):
    op = OPS[position].values[0]
    samples = op.bind(op.dtypes[0])[1]
    has_only_tensors = all(isinstance(x, np.ndarray) for x in samples[0])
    columns = list(zip(*map(tensors_of, samples)))
    return has_only_tensors and op.compiles == 1 and columns and all(as_batch(x) is not None for x in columns)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("op", [op for position, op in enumerate(OPS) if can_be_jagged(position)])
def test_jagged_batch(op, wrap):
    function, samples = op.bind(op.dtypes[0])
    rows = list(map(tensors_of, samples))
    batches = list(map(as_batch, zip(*rows)))
    compare(op, on_tensors(function, samples[0]), rows, batches, [0] * len(batches), WRAPS[wrap])


@pytest.mark.parametrize("op", [op for op in OPS if op.values[0].order == 2 and "float64" in op.values[0].dtypes])
def test_forward_mode_is_the_transpose_of_reverse_mode(op):
    function, (sample, *_) = op.bind("complex128" if "complex128" in op.dtypes else "float64")
    call, tensors = on_tensors(function, sample), tensors_of(sample)
    primals = tuple(x.detach() for x in tensors if x.requires_grad)

    def of_primals(*variables):
        given = iter(variables)
        results = call(*(next(given) if x.requires_grad else x for x in tensors))
        return [*variables, *(y for y in results if y.dtype.is_inexact)]

    def inner(first, second):
        return sum((a.conj() * b).real.sum().double() for a, b in zip(first, second))

    if primals:
        pliant.manual_seed(0)
        tangents = tuple(map(pliant.randn_like, primals))
        results, pushed = func.jvp(of_primals, primals, tangents)
        cotangents = list(map(pliant.randn_like, results))
        pulled = func.vjp(of_primals, *primals)[1](cotangents)
        assert not any(x.requires_grad for x in (*results, *pushed, *pulled))
        assert_close(inner(pushed, cotangents), inner(tangents, pulled), rtol=1e-5, atol=1e-5, equal_nan=True)
