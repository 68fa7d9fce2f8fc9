"""The functions that PyTorch's own modules call, and that programs written for Pliant have no use for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import pliant
from pliant import jagged
from pliant.capture.control_flow import counted_loop
from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.modules.recurrent import sweep
from pliant.nn.utils.parametrizations import norm_except_dim
from pliant.sizes import require_equal

# Each is `torch`'s function of the same name.
__all__ = ["_weight_norm", "gru", "lstm", "rnn_relu", "rnn_tanh"]

Row = tuple[Tensor, ...]


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / norm_except_dim(direction, None if dim == -1 else dim))


def grouped_mm(
    rows: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: None = None
) -> Tensor:
    """Each group of `rows` times its own matrix. `offs` says where each group ends, and the rows after them are 0."""
    if offs is None or rows.ndim != 2 or weights.ndim != 3 or bias is not None or out_dtype is not None:
        raise NotImplementedError("grouped_mm: expected a matrix of rows, a stack of matrices and offs, and no more")
    require_equal(
        offs.shape[0], weights.shape[0], "grouped_mm: got {} groups for {} matrices", offs.shape[0], weights.shape[0]
    )
    offsets = F.pad(offs.long(), (1, 0))
    used = offsets[-1].item()
    products = (jagged.from_offsets(rows.narrow(0, 0, used), offsets) @ weights).values()
    return F.pad(products, (0, 0, 0, rows.shape[0] - products.shape[0]))


def scan(combine: Callable[[Row, Row], Sequence[Tensor]], sequences: Sequence[Tensor], dim: int, reverse: bool) -> Row:
    """Each prefix of some sequences along `dim`, combined from the left. It is one loop, which serves every length."""
    moved = [(x.flip(dim) if reverse else x).movedim(dim, 0) for x in sequences]

    def step(position: int, totals: Row, *entries: Tensor) -> tuple[Row, Row]:
        totals = tuple(combine(totals, entries))
        return totals, totals

    _, rests = counted_loop(moved[0].shape[0] - 1, step, [x[0] for x in moved], [x[1:] for x in moved])
    results = (pliant.cat([x[:1], rest]).movedim(0, dim) for x, rest in zip(moved, rests))
    return tuple(x.flip(dim) if reverse else x for x in results)


def _recur(
    mode: str,
    input: Tensor,
    first: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The outputs of the last layer, and then each kind of final state."""
    if isinstance(weights, Tensor) or not isinstance(has_biases, bool):
        raise NotImplementedError(f"{mode}: a PackedSequence of PyTorch's cannot be compiled; pass the padded tensor")
    firsts = [first] if isinstance(first, Tensor) else first
    directions = (False, True)[: 1 + is_bidirectional]
    count = len(weights) // (layer_count * len(directions))
    sequence = input.transpose(0, 1) if batch_first else input
    finals: list[Sequence[Tensor]] = []
    for layer in range(layer_count):
        if layer and dropout:
            sequence = F.dropout(sequence, dropout, is_training)
        outputs = []
        for is_reversed in directions:
            of_input, of_hidden, *rest = weights[count * len(finals) : count * (len(finals) + 1)]
            of_input_bias, of_hidden_bias = (rest.pop(0), rest.pop(0)) if has_biases else (None, None)
            states = tuple(each[len(finals)] for each in firsts)
            cell = of_input, of_hidden, of_input_bias, of_hidden_bias, rest[0] if rest else None
            output, states = sweep(mode, cell, is_reversed, sequence, states)
            outputs.append(output)
            finals.append(states)
        sequence = pliant.cat(outputs, -1)
    return sequence.transpose(0, 1) if batch_first else sequence, *map(pliant.stack, zip(*finals))


def lstm(*args: object) -> tuple[Tensor, ...]:
    """What `nn.LSTM` calls."""
    return _recur("LSTM", *args)  # type: ignore[arg-type]


def gru(*args: object) -> tuple[Tensor, ...]:
    """What `nn.GRU` calls."""
    return _recur("GRU", *args)  # type: ignore[arg-type]


def rnn_tanh(*args: object) -> tuple[Tensor, ...]:
    """What `nn.RNN` calls."""
    return _recur("RNN_TANH", *args)  # type: ignore[arg-type]


def rnn_relu(*args: object) -> tuple[Tensor, ...]:
    """What `nn.RNN` calls with `nonlinearity="relu"`."""
    return _recur("RNN_RELU", *args)  # type: ignore[arg-type]
