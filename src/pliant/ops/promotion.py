"""Bring the operands of an elementwise op to one dtype and to shapes that its primitive accepts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pliant.core import dtypes
from pliant.core.arrays import is_in_host_memory
from pliant.core.dispatch import apply
from pliant.core.dtypes import DType, computation_dtype, promote_types
from pliant.core.number import SymFloat
from pliant.core.primitive import Primitive
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.core.types import Number
from pliant.primitives.creation import number
from pliant.primitives.elementwise import convert
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import expand
from pliant.sizes import SymBool, SymInt, as_batch, example, is_batch, prove, require, require_equal, shown
from pliant.sizes.prover import depends_on_data
from pliant.sizes.scope import current_scope
from pliant.sizes.symbolic import unwrap

# What an elementwise op accepts: a tensor, or a Python, NumPy or symbolic number.
Operand = Tensor | Number
RealOperand = Tensor | float

_PYTHON_KINDS = {bool: dtypes.BOOLEAN, int: dtypes.INTEGER, float: dtypes.FLOATING, complex: dtypes.COMPLEX}
_NUMBER_KINDS = (
    (bool | np.bool_, dtypes.BOOLEAN),
    (int | np.integer, dtypes.INTEGER),
    (float | np.floating, dtypes.FLOATING),
    (complex | np.complexfloating, dtypes.COMPLEX),
)


def kind_of_number(value: object) -> int | None:
    """The dtype kind of a Python, NumPy or symbolic number. `None` for anything else."""
    if type(value) in _PYTHON_KINDS:
        return _PYTHON_KINDS[type(value)]
    for types, kind in _NUMBER_KINDS:
        if isinstance(value, types):
            return kind
    return None


def _outranking(higher: DType | None, lower: DType) -> DType:
    """Combine two groups of operands. The lower group matters only if its kind is the higher."""
    if higher is None or lower.kind <= higher.kind:
        return higher or lower
    return higher.to_complex() if higher.is_floating_point else lower


def _dtype_of_tensors(operands: Sequence[Operand]) -> DType:
    # By whether the tensors have dimensions.
    groups: dict[bool, DType] = {}
    for operand in operands:
        if isinstance(operand, Tensor):
            group = operand.ndim > 0
            groups[group] = promote_types(groups.get(group, operand.dtype), operand.dtype)
    return _outranking(groups.get(True), groups[False]) if False in groups else groups[True]


def common_dtype(op: str, *operands: Operand) -> DType:
    """PyTorch's result type: tensors with dimensions outrank 0-d tensors, which outrank numbers."""
    dtype: DType | None = None
    number_kind = dtypes.BOOLEAN
    for operand in operands:
        if isinstance(operand, Tensor):
            dtype = operand.dtype if dtype is None or dtype is operand.dtype else _dtype_of_tensors(operands)
        elif (kind := _PYTHON_KINDS.get(type(operand)) or kind_of_number(operand)) is None:
            raise TypeError(f"{op}: expected a tensor or a number, not {type(operand).__name__}; wrap it in tensor()")
        elif kind > number_kind:
            number_kind = kind
    if dtype is not None and number_kind <= dtype.kind:
        return dtype
    return _outranking(dtype, dtypes.default_of(number_kind))


def inexact(dtype: DType) -> DType:
    """`dtype`, or the default floating-point dtype in place of an integer or boolean one."""
    return dtype if dtype.is_inexact else dtypes.get_default_dtype()


def as_tensor_of(operand: Operand, dtype: DType) -> Tensor:
    """A tensor or a number as a tensor of `dtype`."""
    if isinstance(operand, Tensor):
        return convert(operand, dtype)
    if type(operand) is float or (type(operand) is int and -(2**63) <= operand < 2**63):
        return number(operand, dtype)
    if isinstance(operand, SymFloat):
        return convert(operand.tensor, dtype)
    if isinstance(operand, np.generic):
        operand = operand.item()
    if type(operand) is complex and not dtype.is_complex:
        if operand.imag and dtype is not dtypes.bool:
            raise RuntimeError(f"the value {operand} cannot be converted to {dtype} without losing its imaginary part")
        operand = operand.real or operand.imag
    if type(operand) is int and not -(2**63) <= operand < 2**64:
        if not dtype.is_inexact:
            raise OverflowError(f"the integer {operand} does not fit in {dtype}")
        operand = float(operand)
    return number(operand, dtype)


def _meet_jagged(jagged: int, other: int, template: str, *shapes: Sequence[int]) -> None:
    """Check that `other` is 1 or has the same length in every row. A jagged size itself never broadcasts."""
    if is_jagged(other) or not (prove(other == 1) or (example(other) == 1 and other == 1)):
        require_equal(jagged, other, template, *map(tuple, shapes))
    else:
        _spell_as_one(other)


def _assume_no_stretching(size: int, other: int) -> None:
    """Where no example shows the pattern, as in an arm that it does not take, guard that `size` is not a 1 that grows.

    A call in which it is then gets a program of its own, or runs as Python if data decides that. Lazy mode has neither.
    """
    stretches = (size == 1) & (other != 1)
    is_lazy = state.interpreter is not None and state.interpreter.keeps_tape
    if isinstance(stretches, SymBool) and not (is_lazy and depends_on_data(stretches.margin)):
        current_scope().check(-stretches.margin - 1, None)


def _spell_as_one(*sizes: int) -> None:
    for size in sizes:
        current_scope().spell_as_one(unwrap(size))


def _broadcast_size(op: str, left: int, right: int, shapes: Sequence[Sequence[int]]) -> int:
    """The size in which two meet."""
    template = op + ": shapes " + " and ".join("{}" for _ in shapes) + " cannot be broadcast together"
    if is_jagged(left) or is_jagged(right):
        jagged, other = (left, right) if is_jagged(left) else (right, left)
        _meet_jagged(jagged, other, template, *shapes)
        return jagged
    for one, other in ((left, right), (right, left)):
        if prove(one == 1):
            _spell_as_one(one)
            return other
    if prove(left == right):
        return left
    template += "; counting from the last dimension, sizes must be equal or 1"
    examples = example(left), example(right)
    if None in examples and 1 not in examples:
        _assume_no_stretching(left, right)
        _assume_no_stretching(right, left)
        require_equal(left, right, template, *map(tuple, shapes))
        return left
    # The pattern that the example shows is guarded, and a call with another pattern gets its own program.
    one, other = (left, right) if examples[0] == 1 else (right, left)
    if not (left == right if examples[0] == examples[1] else one == 1):
        raise RuntimeError(template.format(*shown(shapes)))
    if examples[0] == examples[1]:
        return left
    _spell_as_one(one)
    return other


def broadcast_shape(op: str, *shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape to which all of `shapes` broadcast. A size that grows is a literal 1 from then on."""
    longest: Sequence[int] = max(shapes, key=len)
    result = list(longest)
    for count, shape in enumerate(shapes):
        for axis, size in enumerate(shape, -len(shape)):
            known = result[axis]
            if size is not known and not (type(size) is int and (size == 1 or (type(known) is int and size == known))):
                result[axis] = _broadcast_size(op, known, size, shapes)
                if type(known) is SymInt and unwrap(known) == 1:
                    _spell_as_one(*(each[axis] for each in (longest, *shapes[:count]) if len(each) >= -axis))
                if (is_batch(size) or is_batch(known)) and prove(result[axis] == (size if is_batch(size) else known)):
                    result[axis] = as_batch(result[axis])
    return tuple(result)


def _plainly_fit(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors are eager and dense, and all broadcast to the first longest shape, as they mostly do."""
    whole: tuple[int, ...] = ()
    for tensor in tensors:
        if tensor._is_wrapper or not is_in_host_memory(tensor._data):
            return False
        shape = tensor._data.shape
        if len(shape) > len(whole):
            shape, whole = whole, shape
        if shape and shape != whole:
            for size, whole_size in zip(shape, whole[-len(shape) :]):
                if size != whole_size and size != 1:
                    return False
    return True


def expect_broadcast(op: str, *tensors: Tensor) -> None:
    """Check that `tensors` broadcast together, as elementwise primitives need."""
    if not _plainly_fit(tensors) and sum(tensor.ndim > 0 for tensor in tensors) > 1:
        broadcast_shape(op, *(tensor.shape for tensor in tensors if tensor.ndim))


def broadcast_into(op: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor` expanded to exactly `shape`."""
    own, shape = tuple(tensor.shape), tuple(shape)
    if _are_same_ints(own, shape):
        return tensor
    template = op + ": shape {} cannot be broadcast to shape {}; only sizes of 1 can grow"
    require(len(own) <= len(shape), template, own, shape)
    is_expanded = len(own) < len(shape)
    for size, target in zip(reversed(own), reversed(shape)):
        if prove(size == target):
            # The expansion changes no element, but tells the result which of its axes is the batch.
            is_expanded |= is_batch(target) and not is_batch(size)
            continue
        if is_jagged(size) or is_jagged(target):
            if is_jagged(target):
                _meet_jagged(target, size, template, own, shape)
            else:
                require_equal(size, target, template, own, shape)
            is_expanded |= not is_jagged(size)
            continue
        examples = example(size), example(target)
        if prove(size == 1) or (examples[0] == 1 != examples[1] and size == 1):
            is_expanded = True
            _spell_as_one(size)
        elif None in examples or size != target:
            if None in examples:
                _assume_no_stretching(size, target)
            require_equal(size, target, template, own, shape)
    return expand(tensor, shape=shape) if is_expanded else tensor


def promote(op: str, *operands: Operand, to_inexact: bool = False) -> tuple[list[Tensor], DType]:
    """The operands as tensors of the dtype to compute in, and the dtype that the result should have."""
    dtype = common_dtype(op, *operands)
    if to_inexact:
        dtype = inexact(dtype)
    wide = computation_dtype(dtype)
    tensors = []
    for operand in operands:
        tensors.append(
            operand if isinstance(operand, Tensor) and operand.dtype is wide else as_tensor_of(operand, wide)
        )
    return tensors, dtype


def refuse_kinds(op: str, dtype: DType, *kinds: int) -> None:
    """Raise if `op` has no meaning for dtypes of one of these kinds."""
    if dtype.kind in kinds:
        raise NotImplementedError(f"{op}: not implemented for {dtype}; convert the input with .to(dtype) first")


def elementwise(
    op: str, primitive: Primitive, *operands: Operand, to_inexact: bool = False, refuse: tuple[int, ...] = ()
) -> Tensor:
    """Call an elementwise primitive whose result has its operands' dtype. Dtypes of a kind in `refuse` raise."""
    tensors, dtype = promote(op, *operands, to_inexact=to_inexact)
    if dtype.kind in refuse:
        refuse_kinds(op, dtype, *refuse)
    expect_broadcast(op, *tensors)
    result = apply(primitive, tensors, {})
    return result if result.dtype is dtype else convert(result, dtype)


def keeps_zeros(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Mark an elementwise op that leaves zero as it is although some of its steps do not, as sparse tensors need."""

    @functools.wraps(function)
    def op(input: Tensor) -> Tensor:
        on_entries = getattr(input, "_on_entries", None)
        return function(input) if on_entries is None else on_entries(function)

    return op


def _are_same_ints(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two shapes are equal and hold nothing but plain ints. Asking records no guard."""
    for size, other_size in zip(shape, other):
        if type(size) is not int or type(other_size) is not int or size != other_size:
            return False
    return len(shape) == len(other)
