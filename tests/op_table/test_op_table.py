"""The generic tests that every record of the op table passes.

`OP_FAMILY=products,spectral` runs only those files. `OP_MODES=compile,trace` replaces each record's modes.
"""

import functools
import io
import os

import numpy as np
import pytest
import torch

import pliant
from op_table.record import Constant, families, leaves, records
from pliant.testing import assert_close, check_op

TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-7}


def table(dtypes_of):
    chosen = os.environ.get("OP_FAMILY")
    for family in chosen.split(",") if chosen else families():
        for op in records(family):
            for dtype in dtypes_of(op):
                yield pytest.param(op, dtype, id="-".join(filter(None, (family, op.name, op.variant, dtype))))


def compiled_dtypes(op):
    return dict.fromkeys([op.dtypes[0], *[dtype for dtype in op.dtypes if "complex" in dtype][:1]])


def order_in(op, dtype):
    return op.order if dtype in ("float64", "complex128") else 0


def check(op, dtype, **options):
    function, samples = op.bind(dtype)
    constants = [position for position, x in enumerate(samples[0]) if isinstance(x, Constant)]
    function = functools.partial(function, pliant)
    check_op(function, *map(tuple, samples), order=order_in(op, dtype), no_grad=constants, **options)


def array(value):
    return np.array(value.detach().clone().numpy() if hasattr(value, "detach") else value)


def derivatives(T, function, sample, order):
    """In either library: the outputs, then each order of derivative along fixed random directions."""
    arguments = [T.from_numpy(np.array(x)) if isinstance(x, np.ndarray) else x for x in sample]
    inputs = [
        argument.requires_grad_()
        for argument, x in zip(arguments, sample)
        if order and type(x) is np.ndarray and x.dtype.kind in "fc"
    ]
    levels = [leaves(function(T, *arguments))]
    for depth in range(order if inputs else 0):
        rng, outputs, seeds = np.random.default_rng(depth), [], []
        for output in levels[-1]:
            value = array(output)
            seed = rng.standard_normal(value.shape) + 1j * rng.standard_normal(value.shape)
            if getattr(output, "requires_grad", False):
                outputs.append(output)
                seeds.append(T.from_numpy(np.array(seed if value.dtype.kind == "c" else seed.real, value.dtype)))
        grads = [None] * len(inputs)
        if outputs:
            grads = T.autograd.grad(outputs, inputs, seeds, create_graph=depth + 1 < order, allow_unused=True)
        levels.append([T.zeros_like(x) if grad is None else grad for grad, x in zip(grads, inputs)])
    return [list(map(array, level)) for level in levels]


def pytorch_derivatives(function, sample, order):
    """As many orders as PyTorch has, and how many that is."""
    try:
        return derivatives(torch, function, sample, order), order
    except RuntimeError:
        if not order:
            raise
    return pytorch_derivatives(function, sample, order - 1)


def assert_same(got, want, where):
    tolerance = TOLERANCES[want.real.dtype.itemsize] if want.dtype.kind in "fc" else 0
    atol = tolerance and tolerance / 10 * np.abs(want[np.isfinite(want)]).max(initial=1)
    assert_close(got, want, rtol=tolerance, atol=atol, equal_nan=True, msg=lambda message: f"{where}: {message}")


@pytest.mark.parametrize(("op", "dtype"), list(table(lambda op: op.dtypes)))
def test_agrees_with_pytorch(op, dtype):
    function, samples = op.bind(dtype)
    orders = []
    for size, sample in zip(op.sizes, samples):
        expected, order = pytorch_derivatives(function, sample, order_in(op, dtype))
        orders.append(order)
        for depth, levels in enumerate(zip(derivatives(pliant, function, sample, order), expected, strict=True)):
            for position, (got, want) in enumerate(zip(*levels, strict=True)):
                assert_same(got, want, f"size {size}, derivative {depth}, result {position}")
    if min(orders) < order_in(op, dtype):
        check(op, dtype, modes=())


@pytest.mark.parametrize(("op", "dtype"), list(table(compiled_dtypes)))
def test_compiled_agrees_with_eager(op, dtype):
    modes = os.environ["OP_MODES"].split(",") if "OP_MODES" in os.environ else op.modes
    check(op, dtype, modes=modes, compiles=op.compiles, finite_differences=False)


@pytest.mark.parametrize("family", families())
def test_every_record_can_be_saved_and_loaded(family):
    """`forward` replays the loaded graph without compiling it, which is cheap enough for the whole table."""
    for op in records(family):
        if "reload" not in op.modes:
            function, samples = op.bind(op.dtypes[0])
            example = [pliant.from_numpy(np.array(x)) if isinstance(x, np.ndarray) else x for x in samples[0]]
            file = io.BytesIO()
            pliant.jit.save(functools.partial(function, pliant), file, example_inputs=example)
            loaded = pliant.jit.load(io.BytesIO(file.getvalue()))
            for sample in samples if op.compiles == 1 else samples[:1]:
                got = derivatives(pliant, lambda T, *x, loaded=loaded: loaded.forward(*x), sample, 0)
                for pair in zip(got[0], derivatives(pliant, function, sample, 0)[0], strict=True):
                    assert_same(*pair, op.name)
