"""Recurrent layers, and the cells that take one step of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from pliant.capture.control_flow import counted_loop
from pliant.core.dtypes import DType
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, loop_work
from pliant.jagged.recurrence import scan_rows
from pliant.nn import functional as F
from pliant.nn.functional.operands import expect_choice, expect_rank
from pliant.nn.modules.layer import Layer, check_batch_first, new_parameter, reset_uniformly
from pliant.nn.utils.rnn import PackedSequence, repacked
from pliant.ops.arguments import expect_tensor
from pliant.ops.autocast import cast_eligible
from pliant.ops.shaping.joining import cat, stack
from pliant.ops.types import DeviceLike
from pliant.sizes import require_equal, require_shape

# The hidden state, and for an LSTM the cell state after it.
States = tuple[Tensor, ...]
# The weights for the input and for the hidden state, their biases, and the weight of an LSTM's projection.
Cell = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, states: States) -> States:
    admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    cell = keep.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, states: States) -> States:
    (input_reset, input_keep, input_new), (reset, keep, new) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (input_new + (input_reset + reset).sigmoid() * new).tanh()
    return (candidate + (input_keep + keep).sigmoid() * (states[0] - candidate),)


class _Recurrence(NamedTuple):
    """A kind of cell. `step` gives the next states from the projections of the input and of the hidden state."""

    gate_count: int
    state_count: int
    step: Callable[[Tensor, Tensor, States], States]
    # Whether `step` reads only the sum of the two projections.
    adds_projections: bool = True


_RECURRENCES = {
    "RNN_TANH": _Recurrence(1, 1, lambda from_input, from_hidden, _: ((from_input + from_hidden).tanh(),)),
    "RNN_RELU": _Recurrence(1, 1, lambda from_input, from_hidden, _: ((from_input + from_hidden).relu(),)),
    "GRU": _Recurrence(3, 1, _gru_step, adds_projections=False),
    "LSTM": _Recurrence(4, 2, _lstm_step),
}


@compiled_when_large(work=lambda states, projected, *_: loop_work(projected))
def _recur(
    states: States, projected: Tensor, mode: str, weight_hh: Tensor, bias_hh: Tensor | None, weight_hr: Tensor | None
) -> tuple[Tensor, States]:
    """A cell's output at every position, and its last states, from the projections of its inputs."""
    recurrence = _RECURRENCES[mode]
    # A program that knows how the sizes relate before the loop has nothing to check or to copy inside it.
    template = mode + ": a weight or a state has shape {}, but the others call for {}"
    batch, width, gates = states[0].shape[:-1], states[0].shape[-1], recurrence.gate_count * states[-1].shape[-1]
    require_shape(weight_hh.shape, (gates, width), template)
    require_shape(projected.shape[1:], (*batch, gates), template)
    require_shape(states[-1].shape[:-1], batch, template)

    def advance(entry: Tensor, states: States) -> States:
        hidden, *rest = recurrence.step(entry, F.linear(states[0], weight_hh, bias_hh), states)
        return hidden if weight_hr is None else F.linear(hidden, weight_hr), *rest

    def step(position: int, states: States, entry: Tensor) -> tuple[States, States]:
        states = advance(entry, states)
        return states, states[:1]

    if projected._is_wrapper:
        states, output = scan_rows(counted_loop, advance, projected, states)
    else:
        states, (output,) = counted_loop(projected.shape[0], step, states, sequences=(projected,))
    return output, tuple(states)


def sweep(mode: str, cell: Cell, is_reversed: bool, sequence: Tensor, states: States) -> tuple[Tensor, States]:
    """One cell's output at every position of `sequence`, and its last states."""
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = cell
    if _RECURRENCES[mode].adds_projections and bias_ih is not None and bias_hh is not None:
        # Both biases can then stay out of the loop.
        bias_ih, bias_hh = bias_ih + bias_hh, None
    projected = F.linear(sequence.flip(0) if is_reversed else sequence, weight_ih, bias_ih)
    output, states = _recur(states, projected, mode, weight_hh, bias_hh, weight_hr)
    return output.flip(0) if is_reversed else output, states


def _plain_mode(nonlinearity: str) -> str:
    expect_choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Layer):
    """What layers and cells share: their parameters, and the checks of their arguments."""

    def _recurrence(self) -> _Recurrence:
        raise NotImplementedError(f"{type(self).__name__} has no kind of cell; define forward, or use a subclass")

    def _add_cell(
        self, suffix: str, gate_count: int, input_size: int, projection: int, device: DeviceLike, dtype: DType | None
    ) -> None:
        gates = gate_count * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (gates, input_size),
            "weight_hh": (gates, projection or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)}
        if projection:
            shapes["weight_hr"] = (projection, self.hidden_size)
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, new_parameter(shape, device, dtype))

    def reset_parameters(self) -> None:
        """Draw fresh parameters."""
        reset_uniformly(self.hidden_size, *self.parameters())

    def _check_input(self, input: Tensor, batched_rank: int) -> None:
        name = type(self).__name__
        expect_rank(name, "input", input, batched_rank - 1, batched_rank, ValueError)
        template = name + ": the input's last dimension must be input_size, {}, but is {}"
        require_equal(self.input_size, input.shape[-1], template, self.input_size, input.shape[-1])

    def _first_states(
        self, hx: Tensor | States | None, input: Tensor, leading: Sequence[int], projection: int = 0
    ) -> States:
        """The states that `hx` gives, checked, or else zeros."""
        name, count = type(self).__name__, self._recurrence().state_count
        shapes = [(*leading, width) for width in (projection or self.hidden_size, self.hidden_size)[:count]]
        if hx is None:
            return tuple(input.new_zeros(shape) for shape in shapes)
        if count == 2 and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"{name}: hx must be a pair of the hidden state and the cell state")
        states = tuple(expect_tensor(name, given, "hx") for given in (hx if count == 2 else (hx,)))
        for given, shape in zip(states, shapes):
            require_shape(given.shape, shape, name + ": a state has shape {}, expected {}")
            if given.dtype is not input.dtype and state.autocast is None:
                raise RuntimeError(f"{name}: a state is {given.dtype} but the input is {input.dtype}; convert one")
        return states


class RNNBase(_Recurrent):
    """Layers of cells that run along a sequence. A call gives the last layer's outputs and all the final states.

    The input is `(L, N, input_size)`, or `(N, L, input_size)` with `batch_first`, or `(L, input_size)`. A state is
    `(layers * directions, N, width)`. `L` may be jagged, and each row's final state is then that of its own last
    entry, as it is for a `PackedSequence`. Compiled, the steps are one native loop that serves every length.
    """

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        name = type(self).__name__
        expect_choice(name, "mode", mode, _RECURRENCES)
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"{name}: dropout must be a probability between 0 and 1, not {dropout}")
        if hidden_size <= 0 or num_layers <= 0:
            raise ValueError(f"{name}: hidden_size ({hidden_size}) and num_layers ({num_layers}) must be positive")
        if proj_size and (mode != "LSTM" or not 0 < proj_size < hidden_size):
            raise ValueError(
                f"{name}: proj_size ({proj_size}) is for LSTM only, between 0 and hidden_size ({hidden_size})"
            )
        super().__init__(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=float(dropout),
            bidirectional=bidirectional,
            proj_size=proj_size,
        )
        self.mode = mode
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            width = len(suffixes) * (proj_size or hidden_size) if layer else input_size
            for suffix in suffixes:
                self._add_cell(suffix, _RECURRENCES[mode].gate_count, width, proj_size, device, dtype)
        self.reset_parameters()

    def _recurrence(self) -> _Recurrence:
        return _RECURRENCES[self.mode]

    def _suffixes(self, layer: int) -> list[str]:
        """The endings of the names of one layer's parameters, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        suffixes = (suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer))
        return [[value for name, value in self.named_parameters() if name.endswith(suffix)] for suffix in suffixes]

    def flatten_parameters(self) -> None:
        """A speed hint for GPUs, which has no effect here."""

    def forward(self, input: Tensor | PackedSequence, hx: Tensor | States | None = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            output, hidden = self._run(input.to_jagged(), hx, batch_first=True)
            return repacked(output, input), hidden
        return self._run(input, hx, self.batch_first)

    def _run(self, input: Tensor, hx: Tensor | States | None, batch_first: bool) -> tuple[Tensor, Any]:
        self._check_input(input, 3)
        if (low := state.autocast) is not None:
            # The loop keeps full precision. The results have the dtypes that PyTorch gives them.
            with setting(autocast=None):
                results = self._run(*cast_eligible((input, hx), next(self.parameters()).dtype), batch_first)
            return cast_eligible(results, input.dtype if self.mode == "GRU" else low)
        check_batch_first(self, input, batch_first)
        is_swapped = batch_first and input.ndim == 3
        sequence = input.transpose(0, 1) if is_swapped else input
        cell_count = self.num_layers * len(self._suffixes(0))
        firsts = self._first_states(hx, input, (cell_count, *sequence.shape[1:-1]), self.proj_size)
        finals: list[States] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                sequence = F.dropout(sequence, self.dropout, self.training)
            outputs = []
            for suffix, is_reversed in zip(self._suffixes(layer), (False, True)):
                states = tuple(first[len(finals)] for first in firsts)
                output, states = self._sweep(suffix, is_reversed, sequence, states)
                outputs.append(output)
                finals.append(states)
            sequence = cat(outputs, -1) if self.bidirectional else outputs[0]
        hidden = tuple(stack(column) for column in zip(*finals))
        return sequence.transpose(0, 1) if is_swapped else sequence, hidden if len(hidden) > 1 else hidden[0]

    def _sweep(self, suffix: str, is_reversed: bool, sequence: Tensor, states: States) -> tuple[Tensor, States]:
        weight_ih, weight_hh = (getattr(self, name + suffix) for name in ("weight_ih", "weight_hh"))
        bias_ih, bias_hh = (getattr(self, name + suffix) if self.bias else None for name in ("bias_ih", "bias_hh"))
        weight_hr = getattr(self, "weight_hr" + suffix) if self.proj_size else None
        return sweep(self.mode, (weight_ih, weight_hh, bias_ih, bias_hh, weight_hr), is_reversed, sequence, states)


class RNN(RNNBase):
    """`h = tanh(linear(x) + linear(h))` at each step, or the same with a ReLU. The other arguments are `RNNBase`'s."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(_plain_mode(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    """Gated recurrent units. The arguments are `RNNBase`'s."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", input_size, hidden_size, *args, **kwargs)


class LSTM(RNNBase):
    """Long short-term memory, with the state `(h, c)`. `proj_size` narrows `h`. The arguments are `RNNBase`'s."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", input_size, hidden_size, *args, **kwargs)


class RNNCellBase(_Recurrent):
    """One step of a recurrent layer: the next state, from an input of `(N, input_size)` or `(input_size,)`.

    The weights have `num_chunks * hidden_size` rows, one block for each gate.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size=input_size, hidden_size=hidden_size, bias=bias)
        self._add_cell("", num_chunks, input_size, 0, device, dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Tensor | States | None = None) -> Any:
        self._check_input(input, 2)
        states = self._first_states(hx, input, input.shape[:-1])
        from_input = F.linear(input, self.weight_ih, self.bias_ih)
        states = self._recurrence().step(from_input, F.linear(states[0], self.weight_hh, self.bias_hh), states)
        return states if len(states) > 1 else states[0]


class RNNCell(RNNCellBase):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def _recurrence(self) -> _Recurrence:
        return _RECURRENCES[_plain_mode(self.nonlinearity)]


class _GatedCell(RNNCellBase):
    _mode: ClassVar[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, self._recurrence().gate_count, device, dtype)

    def _recurrence(self) -> _Recurrence:
        return _RECURRENCES[self._mode]


class GRUCell(_GatedCell):
    """One step of a `GRU`."""

    _mode = "GRU"


class LSTMCell(_GatedCell):
    """One step of an `LSTM`."""

    _mode = "LSTM"
