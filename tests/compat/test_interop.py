"""DLPack in both directions, and `as_torch`."""

import gc
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import pliant
from pliant.core.dtypes import BY_NAME
from pliant.interop import as_torch


@pytest.mark.parametrize("name", BY_NAME)
def test_dlpack_shares_memory_both_ways(name):
    theirs = torch.arange(12).view(3, 4).to(getattr(torch, name)).t()[1:]
    ours = pliant.from_dlpack(theirs)
    assert (ours.dtype.name, ours.stride(), ours.tolist()) == (name, theirs.stride(), theirs.tolist())
    for back in (torch.from_dlpack(ours), torch.from_dlpack(pliant.utils.dlpack.to_dlpack(ours))):
        assert (back.dtype, back.data_ptr(), back.stride()) == (theirs.dtype, theirs.data_ptr(), theirs.stride())
    ours.fill_(1)
    assert theirs.tolist() == [[1] * 3] * 3


def test_a_capsule_keeps_its_memory_alive_and_is_used_once():
    capsule = torch.utils.dlpack.to_dlpack(torch.arange(3, dtype=torch.bfloat16))
    ours = pliant.from_dlpack(capsule)
    with pytest.raises(RuntimeError, match="has not been used"):
        pliant.from_dlpack(capsule)
    del capsule
    gc.collect()
    assert ours.tolist() == [0, 1, 2]


def test_pending_conjugation_and_negation_are_resolved():
    z = torch.tensor([1 + 2j]).conj()
    assert (pliant.from_dlpack(z).item(), pliant.from_dlpack(z.imag).item()) == (1 - 2j, -2)


def test_copy_false_shares_memory_or_raises():
    z = torch.tensor([1 + 2j])
    assert pliant.from_dlpack(z, copy=False).data_ptr() == z.data_ptr()
    assert pliant.from_dlpack(pliant.from_dlpack(z), copy=False).data_ptr() == z.data_ptr()
    for source in (z.conj(), z.conj().imag, pliant.from_numpy(np.arange(3.0)[::-1])):
        with pytest.raises(BufferError, match="leave out copy=False"):
            pliant.from_dlpack(source, copy=False)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (torch.tensor([1.0, 2], requires_grad=True), pliant.float32),
        (torch.tensor([1, 2]).bfloat16(), pliant.bfloat16),
        (torch.tensor([1 + 0j, 2]).conj(), pliant.complex64),
        (list(torch.tensor([1, 2])), pliant.int64),
        (pd.Series([1.0, 2], index=[7, 3]), pliant.float64),
        (pa.array([1, 2], pa.uint16()), pliant.uint16),
        (np.array([1, 2], ">i4"), pliant.int32),
        (np.array([(0, 1), (0, 2)], "i1,f4")["f1"], pliant.float32),
    ],
)
def test_the_advice_to_wrap_a_value_in_tensor_works(value, dtype):
    with pytest.raises(TypeError, match=r"wrap it in tensor\(\)"):
        pliant.sin(value)
    for converted in (pliant.tensor(value), pliant.as_tensor(value)):
        assert (converted.dtype, converted.add_(1).tolist()) == (dtype, [2, 3])


def test_symbolic_numbers_are_not_taken_for_another_librarys_arrays():
    function = pliant.compile(lambda x: pliant.tensor([x.shape[0], x.shape[0] > 2, x.sum().item()]))
    assert [function(pliant.ones(n)).tolist() for n in (2, 3, 4)] == [[2, 0, 2], [3, 1, 3], [4, 1, 4]]
    assert function.compile_count == 1


def test_arrows_unsigned_ids_convert_and_its_refusals_have_remedies():
    ids = pliant.jagged.from_arrow(pa.array([[2, 1], None], pa.list_(pa.uint32())).fill_null([]))
    assert pliant.nn.functional.embedding(ids, pliant.eye(3)).sum(1).tolist() == [[0, 1, 1], [0, 0, 0]]
    for rows, remedy in (([[1], None], r"fill_null\(\[\]\)"), ([[1, None]], "to_pylist")):
        with pytest.raises(ValueError, match=remedy):
            pliant.jagged.from_arrow(pa.array(rows))
    for dtype, remedy in ((pliant.bfloat16, pliant.Tensor.float), (pliant.complex64, pliant.view_as_real)):
        with pytest.raises(TypeError, match=remedy.__name__):
            pliant.jagged.to_arrow(ids.to(dtype))
        assert len(pliant.jagged.to_arrow(remedy(ids.to(dtype)))) == 2


def test_pytorchs_random_state_resumes_a_stream_that_depends_on_it_alone():
    def drawn_after(seed):
        torch.save(torch.Generator().manual_seed(seed).get_state(), file := io.BytesIO())
        return pliant.rand(2, generator=pliant.Generator().set_state(pliant.load(io.BytesIO(file.getvalue())))).tolist()

    assert drawn_after(0) == drawn_after(0) != drawn_after(1)


def test_reversed_and_read_only_memory_is_exported_as_a_copy():
    array = np.arange(3.0)
    assert torch.from_dlpack(pliant.from_numpy(array[::-1])).tolist() == [2, 1, 0]
    array.flags.writeable = False
    torch.from_dlpack(pliant.from_numpy(array)).zero_()
    assert array.tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="copy"):
        pliant.from_numpy(array).__dlpack__(copy=False)


def test_history_and_jagged_rows_are_not_dropped_silently():
    for tensor in (pliant.ones(2, requires_grad=True), pliant.jagged.from_list([[1], [2, 3]])):
        with pytest.raises(BufferError):
            np.from_dlpack(tensor)


def test_a_pytorch_model_hands_over_its_ragged_part():
    @pliant.compile
    def pooled(values, offsets):
        rows = pliant.jagged.from_offsets(values, offsets)
        return (rows.softmax(1) * rows).sum(1)

    layer, function = torch.nn.Linear(3, 2), as_torch(pooled)
    for lengths in ([2, 0, 3], [1], [4, 4]):
        values = layer(torch.randn(sum(lengths), 3))
        found = function(values, offsets=torch.tensor([0, *lengths]).cumsum(0))
        expected = torch.stack([(row.softmax(0) * row).sum(0) for row in values.split(lengths)])
        gradients = (torch.autograd.grad(y.sin().sum(), layer.weight, retain_graph=True) for y in (found, expected))
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*gradients)
    assert pooled.compile_count == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_it_is_differentiable_twice(dtype):
    function = as_torch(pliant.compile(lambda x, y, unused: ((x * y).tanh(), x.exp().sum())))
    inputs = [torch.linspace(0.1, end, 3, dtype=dtype).requires_grad_() for end in (1, 2, 3)]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_nothing_is_copied_and_containers_are_kept():
    seen = []

    def function(batch, scale):
        y = batch["x"][0] * scale
        seen.extend((batch["x"][0].data_ptr(), y.data_ptr()))
        return {"y": y, "best": (y.argmax(), None, 3)}

    x = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    result = as_torch(function)({"x": [x]}, 2)
    assert seen == [x.data_ptr(), result["y"].data_ptr()]
    assert result["best"] == (torch.tensor(0), None, 3)
    result["y"].sum().backward()
    assert x.grad.tolist() == [2] * 4
    with torch.no_grad():
        assert not as_torch(function)({"x": [x]}, 2)["y"].requires_grad


def test_pliants_own_parameters_get_gradients():
    layer = pliant.nn.Linear(2, 1)
    as_torch(pliant.compile(layer))(torch.ones(3, 2)).sum().backward()
    assert layer.weight.grad.tolist() == [[3, 3]]


@pytest.mark.parametrize("written", ["input", "result"])
def test_a_write_before_the_backward_pass_raises(written):
    x = torch.ones(2, requires_grad=True) * 2
    y = as_torch(lambda x: (x * x).exp())(x)
    (x if written == "input" else y).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_pytorch_learns_of_writes_and_gets_no_hidden_aliases(is_compiled):
    x = torch.ones(2)
    product = (torch.ones(2, requires_grad=True) * x).sum()
    as_torch(pliant.compile(lambda x: x.add_(1), disable=not is_compiled))(x).zero_()
    assert x.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
