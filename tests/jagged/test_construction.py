"""Getting data into and out of jagged tensors, and the errors for bad input."""

import copy
import pickle

import numpy as np
import pyarrow
import pytest
import torch

import pliant
from pliant import jagged, nested

ROWS = [[1.0, 2.0, 3.0], [], [4.0, 5.0]]
ENGINES = pytest.mark.parametrize("engine", [lambda function: function, pliant.compile], ids=["eager", "compiled"])


@pytest.fixture
def x():
    return jagged.from_list(ROWS)


def test_every_constructor_gives_the_same_rows():
    values, padded = pliant.arange(1.0, 6.0), pliant.tensor([[1.0, 2, 3], [9, 9, 9], [4, 5, 9]])
    for x in (
        jagged.from_offsets(values, pliant.tensor([0, 3, 3, 5], dtype=pliant.int32)),
        jagged.from_lengths(values, [3, 0, 2]),
        jagged.from_list([pliant.tensor(row) for row in ROWS]),
        jagged.from_list([np.array(ROWS[0], np.float32), [], ROWS[2]]),
        jagged.from_padded(padded, pliant.tensor([3, 0, 2])),
        jagged.from_padded(padded, mask=padded != 9),
        nested.nested_tensor(ROWS, layout=pliant.jagged),
        nested.nested_tensor_from_jagged(values, lengths=pliant.tensor([3, 0, 2])),
        nested.nested_tensor_from_jagged(padded.flatten(), pliant.tensor([0, 3, 6, 9]), pliant.tensor([3, 0, 2])),
        nested.narrow(padded, 1, 0, pliant.tensor([3, 0, 2]), layout=pliant.jagged),
        nested.masked_select(padded, padded != 9),
    ):
        assert (x.tolist(), x.dtype, x.ndim, len(x), x.numel()) == (ROWS, pliant.float32, 2, 3, 5)
        assert (x.offsets().tolist(), x.lengths().tolist()) == ([0, 3, 3, 5], [3, 0, 2])
        assert x.to_padded(9).tolist() == padded.tolist()


def test_padding_cuts_or_extends_and_keeps_large_integers(x):
    assert x.to_padded(-1, 2).tolist() == [[1, 2], [-1, -1], [4, 5]]
    assert x.long().to_padded(2**53 + 1, 4)[2].tolist() == [4, 5, 2**53 + 1, 2**53 + 1]
    assert jagged.from_list([]).to_padded().shape == (0, 0)
    assert (x[:, :, None] * x[:, None]).to_padded()[2].tolist() == [[16, 20, 0], [20, 25, 0], [0, 0, 0]]


def test_nested_names_agree_with_pytorch():
    rows = [np.arange(2.0 * length).reshape(2, length) for length in (3, 1)]
    theirs = torch.nested.nested_tensor(list(map(torch.tensor, rows)), layout=torch.jagged)
    ours = nested.nested_tensor(list(map(pliant.tensor, rows)), requires_grad=True)
    assert (ours.is_leaf, ours.requires_grad) == (True, True)
    assert nested.to_padded_tensor(ours, 7.0).tolist() == torch.nested.to_padded_tensor(theirs, 7.0).tolist()
    assert nested.to_padded_tensor(ours, 7.0, (2, 3, 4))[1].tolist() == [[0, 7, 7, 7], [1, 7, 7, 7], [7] * 4]
    with pytest.raises(RuntimeError, match="at least the padded size"):
        nested.to_padded_tensor(ours, 0.0, (2, 2, 2))


def test_padding_has_a_gradient(x):
    padding = pliant.tensor(1.0, requires_grad=True)
    x.to_padded(padding).sum().backward()
    jagged.ops.jagged_to_padded_dense(x.values(), [x.offsets()], [2], padding).sum().backward()
    assert padding.grad == 4 + 2


@ENGINES
def test_rows_with_gaps_are_views_as_in_pytorch(engine):
    cache, lengths = pliant.zeros(2, 3), pliant.tensor([1, 2])
    narrowed = engine(lambda cache, lengths: nested.narrow(cache, 1, 1, lengths))(cache, lengths)
    cut = nested.nested_tensor_from_jagged(cache.view(6), pliant.tensor([0, 3, 6]), lengths)
    cache += 1
    narrowed *= 2
    assert (cache.tolist(), cut.tolist()) == ([[1, 2, 1], [1, 2, 2]], [[1], [1, 2]])


def test_values_and_rows_are_views_but_offsets_are_not():
    values, offsets = pliant.zeros(3), pliant.tensor([0, 1, 3])
    x = jagged.from_offsets(values, offsets)
    offsets[1] = 100
    x.offsets().fill_(100)
    x[1] += 2
    x.unbind()[0].fill_(1)
    x[:, 1:].contiguous().zero_()
    assert (values.tolist(), x.tolist()) == ([1, 2, 2], [[1], [2, 2]])


def test_a_jagged_leaf_gets_a_jagged_gradient(x):
    x.requires_grad_().sum(1).square().sum().backward()
    assert x.grad.tolist() == [[12, 12, 12], [], [18, 18]]


def test_copies_and_pickles_keep_the_rows(x):
    assert copy.deepcopy(x).tolist() == pickle.loads(pickle.dumps(x)).tolist() == ROWS


def test_printing(x):
    assert repr(x) == "jagged([[1., 2., 3.],\n        [],\n        [4., 5.]], size=(3, j))"
    assert "size=(100, j, 2), dtype=pliant.int8" in repr(jagged.from_lengths(pliant.ones(100, 2).char(), [1] * 100))


def test_the_batch_dimension(x):
    assert x[[2, 0, 2]].tolist() == [ROWS[2], ROWS[0], ROWS[2]]
    assert x[x.lengths() > 0].tolist() == x[::2].tolist() == [ROWS[0], ROWS[2]]
    assert x.flip(0).tolist() == ROWS[::-1]
    assert pliant.cat([x, pliant.ones(1, 2), x[:1]]).tolist() == [*ROWS, [1, 1], ROWS[0]]
    assert (x.sum().item(), x.mean().item(), x.max().item(), x.argmax().item()) == (15, 3, 5, 4)
    assert (x > 2).nonzero().tolist() == [[0, 2], [2, 0], [2, 1]]
    assert np.isnan(x.mean(1).tolist()[1])


@ENGINES
def test_bad_offsets_raise(engine):
    total = engine(lambda values, offsets: jagged.from_offsets(values, offsets).sum(1))
    assert total(pliant.ones(5), pliant.tensor([0, 2, 5])).tolist() == [2, 3]
    for offsets, message in (
        ([1, 2, 5], "must start at 0, not at 1"),
        ([0, 10**12, 5], "row 1 starts at 1000000000000 and ends at 5"),
        ([0, 2, 10**12], "hold 1000000000000 entries in all, but the values have 5"),
        ([0, 2, 4], "hold 4 entries"),
        ([], "offsets are empty"),
    ):
        with pytest.raises(ValueError, match=message):
            total(pliant.ones(5), pliant.tensor(offsets, dtype=pliant.int64))


def test_compiled_code_refuses_values_that_have_shrunk(x):
    total = pliant.compile(lambda x: x.sum(1))
    assert total(x).tolist() == [6, 0, 9]
    x.values().data = pliant.ones(1)
    with pytest.raises(RuntimeError, match="its rows hold 5 entries"):
        total(x)


@ENGINES
def test_equal_lengths_combine_and_others_name_the_row(engine, x):
    add = engine(lambda left, right: left + right)
    assert add(x, jagged.from_list(ROWS)).tolist() == [[2, 4, 6], [], [8, 10]]
    with pytest.raises(RuntimeError, match="row 1 has length 0 in one and 1 in the other"):
        add(x, jagged.from_lengths(x.values(), [3, 1, 1]))
    with pytest.raises(RuntimeError, match="row 2 has length 2 in one and 3 in the other"):
        add(x, jagged.from_lengths(pliant.ones(6), [3, 0, 3]))


@ENGINES
def test_a_row_that_is_too_short_is_named(engine, x):
    for function in (lambda x: x[:, 0], lambda x: x.amax(1), lambda x: x[:, [0]]):
        function = engine(function)
        assert function(x[::2]).numel() == 2
        with pytest.raises(IndexError, match="row 1"):
            function(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jagged.from_offsets(x.values(), pliant.tensor([0.0, 5.0])), TypeError, "must hold integers"),
        (lambda x: jagged.from_lengths(x.values(), [6, -1]), ValueError, "row 1 cannot have length -1"),
        (lambda x: jagged.from_lengths(x.values(), [2**62] * 4 + [5]), ValueError, "row 1 cannot have length"),
        (lambda x: jagged.from_padded(pliant.ones(1, 2), [3]), ValueError, "padded length 2"),
        (lambda x: jagged.from_list([pliant.ones(1, 2), pliant.ones(1, 3)]), ValueError, "only in their first"),
        (lambda x: jagged.from_list([["a"]]), TypeError, "no Pliant dtype"),
        (lambda x: nested.narrow(pliant.ones(2, 3), 1, 0.5, 2), TypeError, "must hold integers"),
        (lambda x: nested.narrow(pliant.ones(2, 3), 1, 2, 2), RuntimeError, "do not fit"),
        (lambda x: x + pliant.ones(3, 3), RuntimeError, r"\(3, j\) and \(3, 3\).*row 1"),
        (lambda x: x.sum(0), NotImplementedError, "vary along dimension 0"),
        (lambda x: x.cumsum(0), NotImplementedError, "to_padded"),
        (lambda x: pliant.fft.fft(x), RuntimeError, "data points.*row 1"),
        (lambda x: pliant.nn.functional.max_pool1d(x[::2, None], x[::2].size(1)), NotImplementedError, "adaptive"),
        (lambda x: pliant.arange(x.shape[1]).max(), RuntimeError, "is empty.*row 1"),
        (lambda x: x.stride(), NotImplementedError, "needs a dense tensor"),
        (lambda x: range(x.shape[1]), RuntimeError, "differs from row to row"),
        (lambda x: bool(x.shape[1] > 2), RuntimeError, "false in row 1"),
        (lambda x: x.reshape(3, -1, 2), RuntimeError, "row 0 has 3 elements"),
    ],
)
def test_errors(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)


def test_jagged_arguments_and_results_compile_once():
    function = pliant.compile(lambda x: (x[:, 1:] * 2, x.to_padded()))
    for rows in (ROWS, [[1.0]], [], [[], []]):
        x = jagged.from_list(rows)
        tails, padded = function(x)
        assert tails.tolist() == [[2 * value for value in row[1:]] for row in rows]
        assert padded.tolist() == x.to_padded().tolist()
    assert function.compile_count == 1


def test_arrow_arrays_share_their_memory():
    array = pyarrow.array([[9.0], *ROWS, [9.0]], pyarrow.list_(pyarrow.float32()))
    x = jagged.from_arrow(array[1:4])
    assert x.tolist() == ROWS
    assert np.shares_memory(x.values().numpy(), array.values.to_numpy())
    assert np.shares_memory(x.values().numpy(), jagged.to_arrow(x).values.to_numpy())
    assert jagged.from_arrow(pyarrow.chunked_array([array[1:2], array[:0], array[2:4]])).tolist() == ROWS
    assert jagged.from_arrow(pyarrow.chunked_array([], array.type)).tolist() == []


def test_arrow_nesting_and_errors():
    rows = [[[[1, 2]], []], [], [[[3, 4], [5, 6]]]]
    array = pyarrow.array(rows, pyarrow.large_list(pyarrow.list_(pyarrow.list_(pyarrow.int64(), 2))))
    assert jagged.to_arrow(jagged.from_arrow(array[1:])).to_pylist() == rows[1:]
    with pytest.raises(ValueError, match="null"):
        jagged.from_arrow(pyarrow.array([[1], None]))
    with pytest.raises(TypeError, match="string"):
        jagged.from_arrow(pyarrow.array([["a"]]))
