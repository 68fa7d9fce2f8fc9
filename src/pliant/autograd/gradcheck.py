"""Check derivatives against central differences. A complex number counts as two real ones."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType

import numpy as np

from pliant.autograd.engine import as_tuple, grad
from pliant.autograd.forward_ad import dual_level, make_dual, unpack_dual
from pliant.core import dtypes
from pliant.core.arrays import on_host
from pliant.core.state import setting
from pliant.core.tensor import Tensor, from_data
from pliant.primitives.creation import zeros_like

Position = tuple[int, ...]
_OTHER_CHECKS = {"check_batched_grad", "check_batched_forward_grad", "check_undefined_grad", "check_grad_dtypes"}

_Tensors = Tensor | Sequence[Tensor]


class GradcheckError(RuntimeError):
    """A derivative disagrees with finite differences."""


def units(array: np.ndarray) -> Iterator[tuple[Position, complex]]:
    """Each real coordinate of `array`: a position, and 1 for the real part or 1j for the imaginary one."""
    for position in np.ndindex(array.shape):
        for unit in (1, 1j) if array.dtype.kind == "c" else (1,):
            yield position, unit


def central_difference(
    evaluate: Callable[[], np.ndarray],
    array: np.ndarray,
    position: Position | EllipsisType,
    direction: complex | np.ndarray,
    step: float,
) -> np.ndarray:
    """How fast `evaluate()` changes as `array[position]` moves in `direction`. The array is restored afterwards."""
    original = np.copy(array[position])
    try:
        array[position] = original + step * direction
        ahead = evaluate()
        array[position] = original - step * direction
        with np.errstate(invalid="ignore"):
            return (ahead - evaluate()) / (2 * step)
    finally:
        array[position] = original


def random_like(array: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Normal values of the shape and dtype of `array`."""
    values = generator.standard_normal(array.shape)
    values = values + 1j * generator.standard_normal(array.shape) if array.dtype.kind == "c" else values
    return np.array(values, array.dtype)


def _coordinates(tensors: Sequence[Tensor]) -> np.ndarray:
    """All the real coordinates of `tensors` as one vector, in the order of `units`."""
    arrays = [on_host(tensor._unwrap()._data) for tensor in tensors]
    return np.concatenate(
        [x.astype(np.complex128 if x.dtype.kind == "c" else float).ravel().view(float) for x in arrays]
    )


def _named(role: str, tensors: dict[int, Tensor], coordinate: int) -> str:
    coordinates = [(k, tensor, *unit) for k, tensor in tensors.items() for unit in units(tensor._unwrap()._data)]
    index, tensor, position, unit = coordinates[coordinate]
    part = ("the real part of " if unit == 1 else "the imaginary part of ") if tensor.dtype.is_complex else ""
    return f"{part}element {position} of {role} {index}"


def _differentiated(op: str, inputs: Sequence[object]) -> dict[int, Tensor]:
    found = {k: x for k, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
    if not found:
        raise ValueError(f"{op}: expected at least one input that requires grad; call requires_grad_() on it")
    for position, tensor in found.items():
        array = tensor._unwrap()._data
        if tensor.dtype.to_real() is not dtypes.float64:
            warnings.warn(f"{op}: input {position} is {tensor.dtype}, too coarse for finite differences", stacklevel=3)
        if any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape)) and array.size:
            raise RuntimeError(f"{op}: elements of input {position} share memory, as after expand(); clone() it")
    return found


def _inexact_outputs(returned: _Tensors) -> dict[int, Tensor]:
    return {k: y for k, y in enumerate(as_tuple(returned)) if isinstance(y, Tensor) and y.dtype.is_inexact}


def _analytical_jacobian(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> np.ndarray:
    rows = []
    for output in outputs:
        array = output._unwrap()._data
        for position, unit in units(array):
            seed = np.zeros(array.shape, array.dtype)
            seed[position] = unit
            if output.requires_grad:
                rows.append(_coordinates(grad(output._unwrap(), inputs, from_data(seed), True, materialize_grads=True)))
            else:
                rows.append(np.zeros_like(_coordinates(inputs)))
    return np.array(rows)


def _forward_jacobian(
    func: Callable[..., _Tensors], arguments: Sequence[Tensor], inputs: Sequence[int], outputs: Sequence[int]
) -> np.ndarray:
    columns = []
    for place in inputs:
        primal = arguments[place].detach()
        array = primal._unwrap()._data
        for position, unit in units(array):
            tangent = np.zeros(array.shape, array.dtype)
            tangent[position] = unit
            with dual_level():
                dual = make_dual(primal, primal._rewrap(from_data(tangent).to(primal.device)))
                results = as_tuple(func(*arguments[:place], dual, *arguments[place + 1 :]))
                pairs = [unpack_dual(results[k]) for k in outputs]
            columns.append(_coordinates([zeros_like(y._unwrap()) if each is None else each for y, each in pairs]))
    return np.array(columns).T


def gradcheck(
    func: Callable[..., _Tensors],
    inputs: _Tensors,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    **other_checks: bool,
) -> bool:
    """Whether the Jacobian that autograd gives for the `inputs` that require grad agrees with finite differences.

    The inputs should be float64 or complex128. They are changed in place and restored. `fast_mode` changes nothing,
    nor do PyTorch's `other_checks`, such as `check_batched_grad`.
    """
    if unknown := other_checks.keys() - _OTHER_CHECKS:
        raise TypeError(f"gradcheck: unexpected keyword arguments {sorted(unknown)}")
    if not (check_forward_ad or check_backward_ad):
        raise ValueError("gradcheck: there is nothing to check; set check_forward_ad or check_backward_ad")
    arguments = as_tuple(inputs)
    variables = _differentiated("gradcheck", arguments)
    with setting(grad_enabled=True):
        outputs = _inexact_outputs(func(*arguments))
        # An output may be without a gradient on purpose, but if all are, then none may depend on the inputs.
        outputs = {k: y for k, y in outputs.items() if y.requires_grad} or outputs
        if not any(all(x.numel() for x in pair) for pair in itertools.product(outputs.values(), variables.values())):
            return True
        jacobians = {}
        if check_backward_ad:
            jacobians["autograd"] = _analytical_jacobian(list(outputs.values()), list(variables.values()))
        if check_forward_ad:
            jacobians["forward mode"] = _forward_jacobian(func, arguments, list(variables), list(outputs))

        dense = [tensor._unwrap() for tensor in variables.values()]
        arrays = [on_host(tensor._data) for tensor in dense]

        def evaluate() -> np.ndarray:
            for tensor, array in zip(dense, arrays):
                if array is not tensor._data:
                    tensor._data[...] = array
                # Whatever was cached from the inputs' elements, such as packed weights, is out of date.
                tensor._storage.writes += 1
            results = as_tuple(func(*arguments))
            return _coordinates([results[position] for position in outputs])

        numerical = np.array([central_difference(evaluate, x, *unit, eps) for x in arrays for unit in units(x)]).T
        evaluate()
    for mode, analytical in jacobians.items():
        mismatches = np.argwhere(~np.isclose(analytical, numerical, rtol, atol))
        if not len(mismatches):
            continue
        if not raise_exception:
            return False
        row, column = mismatches[0]
        raise GradcheckError(
            f"Jacobian mismatch for {_named('output', outputs, row)} with respect to "
            f"{_named('input', variables, column)}: {mode} gives {analytical[row, column]:.9g}, and finite "
            f"differences give {numerical[row, column]:.9g}; {len(mismatches)} of {analytical.size} entries differ"
        )
    return True


def gradgradcheck(
    func: Callable[..., _Tensors],
    inputs: _Tensors,
    grad_outputs: _Tensors | None = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """`gradcheck`, with the same options, of the gradient as a function of `inputs` and of `grad_outputs`."""
    arguments = as_tuple(inputs)
    positions = list(_differentiated("gradgradcheck", arguments))
    if grad_outputs is None:
        generator = np.random.default_rng(0)
        grad_outputs = [
            y._rewrap(from_data(random_like(y._unwrap()._data, generator)).requires_grad_())
            for y in _inexact_outputs(func(*arguments)).values()
        ]

    def gradients(*operands: Tensor) -> tuple[Tensor, ...]:
        outputs = _inexact_outputs(func(*operands[: len(arguments)])).values()
        live = [(y, seed) for y, seed in zip(outputs, operands[len(arguments) :]) if y.requires_grad]
        variables = [operands[position] for position in positions]
        return grad([y for y, _ in live], variables, [seed for _, seed in live], create_graph=True, allow_unused=True)

    operands = (*arguments, *as_tuple(grad_outputs))
    return gradcheck(gradients, operands, eps=eps, atol=atol, rtol=rtol, raise_exception=raise_exception)
