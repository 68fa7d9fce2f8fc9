"""`nn.utils.rnn`, and packed sequences through the recurrent layers."""

import pickle

import numpy as np
import pytest
import torch

import pliant
from pliant.nn.utils import rnn

LENGTHS = [(3, 5, 1, 5), (1,), (2, 7), (4, 4, 4)]


def assert_same(found, expected):
    if isinstance(expected, tuple | list):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_same(*pair)
    elif expected is None:
        assert found is None
    else:
        torch.testing.assert_close(torch.from_dlpack(found.detach()), expected.detach())


def padded_batch(lengths):
    return np.random.default_rng(0).normal(size=(max(lengths) + 1, len(lengths), 3))


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_each_function_agrees_with_pytorch(lengths, batch_first):
    def results(library):
        tools, x = library.nn.utils.rnn, library.tensor(padded_batch(lengths))
        rows = [x[:length, row] for row, length in enumerate(lengths)]
        x = x.transpose(0, 1) if batch_first else x
        packed = tools.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
        in_order = tools.pack_sequence(sorted(rows, key=len, reverse=True))
        return [
            *(packed, in_order, packed.float(), tools.pack_sequence(rows, enforce_sorted=False)),
            tools.PackedSequence(packed.data, packed.batch_sizes, packed.sorted_indices),
            tools.pad_packed_sequence(packed, batch_first, -1.0, total_length=9),
            tools.pad_packed_sequence(pickle.loads(pickle.dumps(in_order)), batch_first),
            tools.unpack_sequence(packed),
            tools.pad_sequence(rows, batch_first, 2.0),
            tools.pad_sequence([row[:, 0].long() for row in rows], batch_first, padding_side="left"),
            tools.unpad_sequence(x.clone(), library.tensor(lengths), batch_first),
        ]

    assert_same(results(pliant), results(torch))


@pytest.mark.parametrize(("kind", "is_compiled"), [("RNN", False), ("GRU", False), ("LSTM", False), ("LSTM", True)])
def test_a_recurrent_layer_gives_pytorchs_states_and_gradients(kind, is_compiled):
    theirs, ours = (
        getattr(library.nn, kind)(3, 2, 2 - is_compiled, bidirectional=True).double() for library in (torch, pliant)
    )
    ours.load_state_dict({name: pliant.from_dlpack(value) for name, value in theirs.state_dict().items()})
    layers = {torch: theirs, pliant: pliant.compile(ours, disable=not is_compiled)}

    def results(library, lengths):
        x = library.tensor(padded_batch(lengths), requires_grad=True)
        first = library.tensor(np.random.default_rng(1).normal(size=(2 * theirs.num_layers, len(lengths), 2)))
        first.requires_grad_()
        packed = library.nn.utils.rnn.pack_padded_sequence(x, library.tensor(lengths), enforce_sorted=False)
        output, last = layers[library](packed, (first, -first) if kind == "LSTM" else first)
        loss = output.data.sin().sum() + sum(state.square().sum() for state in last)
        return output, last, library.autograd.grad(loss, [x, first, *layers[library].parameters()])

    for lengths in LENGTHS:
        assert_same(results(pliant, lengths), results(torch, lengths))
    assert not is_compiled or layers[pliant].compile_count == 1


def test_jagged_tensors_go_in_and_come_out():
    rows = pliant.jagged.from_list([[1, 2], [3, 4, 5], [6]])
    packed = rnn.pack_sequence(rows, enforce_sorted=False)
    assert packed.data.tolist() == [3, 1, 6, 4, 2, 5]
    assert packed.to_jagged().tolist() == rows.tolist()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_bad_lengths_are_refused(is_compiled):
    pack = pliant.compile(rnn.pack_padded_sequence, disable=not is_compiled)
    cases = {(2, 3): "decreasing order", (2, 0): "length 0", (5, 1): "length 5", (2, 2, 2): "3 lengths for 2"}
    for lengths, message in cases.items():
        with pytest.raises(RuntimeError, match=message):
            pack(pliant.ones(4, 2), pliant.tensor(lengths))


@pytest.mark.parametrize(
    ("sizes", "order", "message"),
    [([1, 2], None, "never increase"), ([2, 2], None, "4 entries"), ([2, 1], [0, 1, 2], "ordering")],
)
def test_a_sequence_packed_wrongly_by_hand_is_refused(sizes, order, message):
    packed = rnn.PackedSequence(pliant.ones(3, 1), pliant.tensor(sizes), order and pliant.tensor(order))
    with pytest.raises((RuntimeError, ValueError), match=message):
        pliant.nn.GRU(1, 1)(packed)


def test_other_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="total_length is 1"):
        rnn.pad_packed_sequence(rnn.pack_sequence([pliant.ones(2)]), total_length=1)
    with pytest.raises(RuntimeError, match="empty list"):
        rnn.pad_sequence([])
    with pytest.raises(RuntimeError, match="pad_sequence: rows may differ only"):
        rnn.pad_sequence([pliant.ones(1, 2), pliant.ones(1, 3)])
