"""Tensors print exactly as PyTorch's do."""

import numpy as np
import pytest
import torch

import pliant

SHAPES = [(), (0,), (2, 0), (3,), (40,), (2, 13), (2, 2, 3), (1001,), (40, 30), (7, 2, 80)]
DTYPES = ["float32", "float64", "float16", "int64", "uint8", "bool", "complex64", "complex128"]


def arrays():
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for dtype in DTYPES:
            values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
            values = values if "complex" in dtype else abs(values) if dtype == "uint8" else values.real
            for scaled in (values, np.round(values * 50), values * 1e-5, values * 1e4):
                with np.errstate(all="ignore"):
                    yield np.array(scaled).astype(dtype)
    for values in ([np.nan, 1], [np.inf, -np.inf, 0.5], [0, -0.0], [1e9, 1], [np.nan], [1e-5, 0, np.nan], [1e9, 2e9]):
        yield np.array(values, np.float32)


def assert_prints_alike(ours, theirs):
    # The package's name is one letter longer, which may move a line break.
    assert repr(ours).replace("pliant.", "torch.").replace(",\n       dtype", ", dtype") == repr(theirs).replace(
        ",\n       dtype", ", dtype"
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"profile": "short"},
        {"sci_mode": True},
        {"sci_mode": False, "precision": 1},
        {"linewidth": 30, "threshold": 9},
    ],
)
def test_elements(options):
    try:
        for T in (pliant, torch):
            T.set_printoptions(**options)
        for array in arrays():
            assert_prints_alike(pliant.from_numpy(array), torch.from_numpy(array))
    finally:
        for T in (pliant, torch):
            T.set_printoptions(profile="default")


def test_history_and_bfloat16():
    for count in (2, 17, 18):
        assert_prints_alike(*(T.ones(count, requires_grad=True) for T in (pliant, torch)))
    assert_prints_alike(*(T.tensor([1.5, -3]).bfloat16() for T in (pliant, torch)))
    assert str(pliant.zeros(1, requires_grad=True).exp()) == "tensor([1.], grad_fn=<ExpBackward>)"


def test_format_takes_a_0d_tensor_as_its_number():
    assert f"{pliant.tensor(0.25):.1%} {pliant.tensor(3)} {pliant.ones(1)}" == "25.0% 3 tensor([1.])"


def test_compiled_code_shows_the_elements_of_each_call():
    seen = []
    show = pliant.compile(lambda x: seen.append(repr(x.sum(0))) or x)
    for rows in (2, 3):
        show(pliant.ones(rows, 2))
    assert seen == ["tensor([2., 2.])", "tensor([3., 3.])"]
