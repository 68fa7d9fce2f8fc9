"""The generic tests that every record of the op table passes."""

import os

import numpy as np
import pytest
import torch

import pliant
from op_table.record import Constant, families, leaves, records

MODES = {"compile": lambda function: pliant.compile(function)}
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


def tensors(T, sample, order):
    arguments = [T.from_numpy(np.array(x)) if isinstance(x, np.ndarray) else x for x in sample]
    for argument, x in zip(arguments, sample):
        if order and type(x) is np.ndarray and x.dtype.kind in "fc" and not isinstance(x, Constant):
            argument.requires_grad_()
    return arguments


def array(value):
    return np.array(value.detach().clone().numpy() if hasattr(value, "detach") else value)


def directions(T, arrays, seed):
    rng = np.random.default_rng(seed)
    values = [rng.standard_normal(x.shape) + 1j * rng.standard_normal(x.shape) for x in arrays]
    return [T.from_numpy(np.array(v if x.dtype.kind == "c" else v.real, x.dtype)) for v, x in zip(values, arrays)]


def derivatives(T, function, arguments, seeds):
    """The outputs, then one derivative for each list of seeds."""
    inputs = [x for x in arguments if getattr(x, "requires_grad", False)]
    results = level = leaves(function(T, *arguments))
    for depth, level_seeds in enumerate(seeds if inputs else ()):
        live = [pair for pair in zip(level, level_seeds) if getattr(pair[0], "requires_grad", False)]
        grads = [None] * len(inputs)
        if live:
            outputs, upstream = zip(*live)
            grads = T.autograd.grad(outputs, inputs, upstream, create_graph=depth + 1 < len(seeds), allow_unused=True)
        level = [T.zeros_like(x) if g is None else g for g, x in zip(grads, inputs)]
        results = results + level
    return [x.detach() if hasattr(x, "detach") else x for x in results]


def prepare(T, function, sample, order):
    arguments = tensors(T, sample, order)
    outputs = [array(x) for x in leaves(function(T, *tensors(T, sample, 0)))] if order else []
    inputs = [array(x) for x in arguments if getattr(x, "requires_grad", False)]
    return arguments, [directions(T, inputs if depth else outputs, depth) for depth in range(order)]


def assert_same(got, want, where):
    assert len(got) == len(want), where
    for position, (g, w) in enumerate(zip(map(array, got), map(array, want))):
        message = f"{where}, result {position} (outputs, then each order of derivative)"
        assert (g.dtype, g.shape) == (w.dtype, w.shape), message
        if w.dtype.kind in "fc":
            tolerance = TOLERANCES[w.real.dtype.itemsize]
            scale = np.abs(w[np.isfinite(w)]).max(initial=1)
            np.testing.assert_allclose(g, w, tolerance, tolerance * scale / 10, err_msg=message)
        else:
            np.testing.assert_array_equal(g, w, message)


@pytest.mark.parametrize(("op", "dtype"), list(table(lambda op: op.dtypes)))
def test_agrees_with_pytorch(op, dtype):
    function, samples = op.bind(dtype)
    for size, sample in zip(op.sizes, samples):
        order = order_in(op, dtype)
        while True:
            try:
                want = derivatives(torch, function, *prepare(torch, function, sample, order))
                break
            except RuntimeError:
                if not order:
                    raise
                order -= 1
        assert_same(derivatives(pliant, function, *prepare(pliant, function, sample, order)), want, f"size {size}")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("op", "dtype"), list(table(compiled_dtypes)))
def test_compiled_agrees_with_eager(op, dtype, mode):
    function, samples = op.bind(dtype)
    program = MODES[mode](lambda arguments, seeds: derivatives(pliant, function, arguments, seeds))
    for size, sample in zip(op.sizes, samples):
        want = derivatives(pliant, function, *prepare(pliant, function, sample, order_in(op, dtype)))
        assert_same(program(*prepare(pliant, function, sample, order_in(op, dtype))), want, f"size {size}")
    assert program.compile_count == op.compiles
