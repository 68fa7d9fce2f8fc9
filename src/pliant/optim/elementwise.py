"""What the built-in optimizers share: each parameter is updated from its own gradient and state.

An update is a pure function in ordinary tensor ops, so in a compiled step it fuses into one kernel per parameter.
Hyperparameters and step counts are run-time values there, and only whether an option is on or off shapes the program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import pliant
from pliant.autograd.engine import possible_grad, stored_grad
from pliant.autograd.grad_mode import enable_grad, no_grad
from pliant.autograd.mutation import write_rows
from pliant.autograd.row_gradient import RowGradient
from pliant.core import arrays, dtypes
from pliant.core.number import SymFloat
from pliant.core.state import state as modes
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, elements
from pliant.nn.parameter import is_lazy
from pliant.optim.optimizer import Optimizer, Parameters
from pliant.primitives.creation import number
from pliant.primitives.indexing import gather
from pliant.sizes import SymBool

Loss = TypeVar("Loss")

# A number that the whole parameter shares: a float in an eager step, and a 0-d float64 tensor in a compiled one.
Number = float | Tensor
Numbers = dict[str, Number]
State = dict[str, Tensor]
# Whether a parameter has a gradient, which a compiled step may know only when it runs.
Exists = bool | SymBool
# A parameter, the distinct rows that its gradient holds or `None` for all, that gradient, the condition on which it
# exists, and the parameter's state.
Entry = tuple[Tensor, Tensor | None, Tensor, Exists, State]

# An eager step updates this many parameters in one call. More would save little, and take longer to compile.
_PARAMETERS_AT_ONCE = 8
# The entries of a state that are one number for the whole parameter. As in PyTorch, they are kept in float32.
_NUMBERS = ("step", "mu_product", "eta", "mu")
_NUMBER = ((), dtypes.float32)


def _scalar(value: Number) -> Number:
    """A number in the form that is cheapest to compute with in double precision."""
    if modes.interpreter is None:
        return float(value)
    if isinstance(value, SymFloat):
        return value.tensor
    if isinstance(value, Tensor):
        return value.to(dtypes.float64).reshape(())
    return pliant.full((), value, dtype=dtypes.float64)


def choose(condition: bool | Tensor, chosen: Number, other: Number) -> Number:
    """`chosen if condition else other`, without a branch in a compiled step."""
    if isinstance(condition, Tensor):
        return pliant.where(condition, _scalar(chosen), _scalar(other))
    return chosen if condition else other


def larger(first: Number, second: Number) -> Number:
    """`max`, without a branch in a compiled step."""
    return choose(first > second, first, second)


class Options:
    """The hyperparameters of one group, read once for all of its parameters."""

    def __init__(self, group: dict[str, Any]) -> None:
        self.group = group
        self._numbers: dict[str | tuple[str, int], Number] = {}
        self._switches: dict[str, bool] = {}

    def __getitem__(self, key: str | tuple[str, int]) -> Number:
        """A hyperparameter, or with a position one of several."""
        if key not in self._numbers:
            self._numbers[key] = _scalar(self.group[key] if isinstance(key, str) else self.group[key[0]][key[1]])
        return self._numbers[key]

    def has(self, name: str) -> bool:
        """Whether an option is on: true, or not zero."""
        if name not in self._switches:
            self._switches[name] = bool(self.group.get(name))
        return self._switches[name]


class ElementwiseOptimizer(Optimizer):
    """An optimizer that is given by its first state and its update."""

    # Whether the update makes sense for the real and imaginary parts of a complex parameter.
    _takes_complex: ClassVar[bool] = True

    def __init__(self, params: Parameters, **defaults: object) -> None:
        if defaults.get("differentiable"):
            raise NotImplementedError(
                f"{type(self).__name__}: differentiable=True is not supported; write the update with tensor ops"
            )
        super().__init__(params, defaults)

    def _refuse_negative(self, **numbers: Number) -> None:
        for name, value in numbers.items():
            if not value >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must be 0 or more, not {value}")

    def _checked_betas(self, betas: Sequence[float]) -> tuple[float, ...]:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers, at least 0 and below 1, not {betas}")
        return tuple(betas)

    def _first_state(self, options: Options, present: State) -> dict[str, float]:
        """The value that fills each entry of a parameter's state before the first step that needs it."""
        raise NotImplementedError

    def _state_shape(self, name: str, parameter: Tensor) -> tuple[int, ...] | None:
        """The shape of a tensor in a parameter's state, or `None` if this parameter has no use for it."""
        return parameter.shape

    @staticmethod
    def _update(value: Tensor, grad: Tensor, state: State, numbers: Numbers, options: Options) -> Tensor:
        """A parameter's new value. It replaces entries of `state` and `numbers`, whose "step" counts this step."""
        raise NotImplementedError

    def _skips_unused(self, options: Options) -> bool:
        """Whether a zero gradient leaves an element and its state as they are, so that unused rows need no update."""
        return False

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        with enable_grad():
            loss = None if closure is None else closure()
        with no_grad():
            for group in self.param_groups:
                options = Options(group)
                entries = [entry for parameter in group["params"] if (entry := self._entry(parameter, options))]
                settings = {key: group[key] for key in self.defaults}
                for start in range(0, len(entries), _PARAMETERS_AT_ONCE):
                    _step(type(self), entries[start : start + _PARAMETERS_AT_ONCE], settings)
        return loss

    def _complete_states(self, groups: list[dict[str, Any]], states: dict[Tensor, State]) -> None:
        # With state that is there from the start, the first compiled step is like every later one.
        for group in groups:
            for parameter in group["params"]:
                if parameter.requires_grad and not (is_lazy(parameter) or parameter.is_meta):
                    self._state_of(parameter, Options(group), states)

    def _state_of(self, parameter: Tensor, options: Options, states: dict[Tensor, State]) -> State:
        """The entries of a parameter's state that a step needs. Those that are missing are made."""
        if parameter.dtype.is_complex and not self._takes_complex:
            raise RuntimeError(f"{type(self).__name__}: cannot optimize a complex parameter; use Adam for it")
        wanted = self._first_state(options, states.get(parameter, {}))
        if not wanted:
            return {}
        state = states.setdefault(parameter, {})
        if _fits(state, wanted, parameter):
            return state
        needed = {}
        for name, first in wanted.items():
            shape = () if name in _NUMBERS else self._state_shape(name, parameter)
            if shape is None:
                continue
            dtype = dtypes.float32 if name in _NUMBERS else parameter.dtype
            entry, device = state.get(name), "cpu" if name in _NUMBERS else parameter.device
            if isinstance(entry, Tensor) and entry.shape != shape:
                # State that no step has touched may date from before the parameter was resized.
                if (entry != first).any():
                    raise ValueError(
                        f"{type(self).__name__}: the state {name!r} has shape {tuple(entry.shape)}, but should have "
                        f"shape {tuple(shape)}; it belongs to another parameter, so make a new optimizer"
                    )
                entry = None
            if not isinstance(entry, Tensor):
                value = first if entry is None else entry
                state[name] = pliant.full(
                    shape, value * (1 + 1j) if dtype.is_complex else value, dtype=dtype, device=device
                )
            elif entry.dtype is not dtype or (arrays.gpu_in_use and entry.device.type != pliant.device(device).type):
                state[name] = entry.to(device, dtype)
            needed[name] = state[name]
        return needed

    def _entry(self, parameter: Tensor, options: Options) -> Entry | None:
        """What a step needs to update a parameter, or `None` if that has no gradient."""
        stored = stored_grad(parameter._unwrap())
        if stored is None:
            return None
        state = self._state_of(parameter, options, self.state)
        if isinstance(stored, RowGradient) and self._skips_unused(options):
            return parameter, *stored.summed(), stored._exists, state
        grad = possible_grad(parameter) if stored._is_wrapper or parameter._is_wrapper else stored
        return None if grad is None else (parameter, None, grad, stored._exists, state)


def _fits(state: State, wanted: dict[str, float], parameter: Tensor) -> bool:
    """Whether a state has just the entries that a step needs, each as it should be. So it is on nearly every step."""
    if list(state) != list(wanted) or arrays.gpu_in_use:
        return False
    like_parameter = parameter.shape, parameter.dtype
    for name, entry in state.items():
        if type(entry) is not Tensor or (entry.shape, entry.dtype) != (_NUMBER if name in _NUMBERS else like_parameter):
            return False
    return True


@compiled_when_large(work=lambda kind, entries, settings: 2 * elements([entry[2] for entry in entries]))
def _step(kind: type[ElementwiseOptimizer], entries: list[Entry], settings: dict[str, Any]) -> None:
    """This is an op: it reads only its arguments and changes only tensors. So capture need not interpret it."""
    options = Options(settings)
    for parameter, rows, grad, exists, stored in entries:
        grad = -grad if options.has("maximize") else grad
        if "step" in stored:
            stored["step"].add_(exists if isinstance(exists, bool) else exists.as_int())
        state = {name: _read(tensor, rows) for name, tensor in stored.items() if name not in _NUMBERS}
        numbers = {name: _scalar(tensor) for name, tensor in stored.items() if name in _NUMBERS}
        value = kind._update(_read(parameter, rows), _as_real(grad), state, numbers, options)
        for name, tensor in stored.items():
            if name not in _NUMBERS:
                _write(tensor, rows, state[name], exists)
            elif name != "step":
                _write(tensor, None, pliant.as_tensor(numbers[name], dtypes.float32), exists)
        _write(parameter, rows, value, exists)


def _as_real(tensor: Tensor) -> Tensor:
    """`tensor` in a dtype to compute in. The two parts of a complex element are optimized as two real ones."""
    if tensor.dtype.is_complex:
        return pliant.view_as_real(tensor)
    wide = dtypes.computation_dtype(tensor.dtype)
    return tensor if wide is tensor.dtype else tensor.to(wide)


def _read(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return _as_real(tensor if rows is None else gather(tensor, rows))


def _write(target: Tensor, rows: Tensor | None, value: Tensor, exists: Exists) -> None:
    if exists is not True:
        value = value.where(number(exists, dtypes.bool), _read(target, rows))
    value = pliant.view_as_complex(value) if target.dtype.is_complex else value
    if rows is None:
        target.copy_(value)
    else:
        write_rows(target, rows, value.to(target.dtype), "step")
