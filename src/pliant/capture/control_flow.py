"""Control flow, written out. Eager code runs it as Python's `if`, `while` and `for`; a trace records it as nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from pliant.autograd.regions import LoopBody, record_loop
from pliant.core.dispatch import current
from pliant.core.state import builds_program, setting, state
from pliant.core.tape import TapeNode
from pliant.core.tensor import Tensor
from pliant.graph.tracer import Tracer
from pliant.primitives.creation import full, zeros_like
from pliant.primitives.views import concatenate, reshape
from pliant.sizes import require

if TYPE_CHECKING:
    from pliant.capture.lazy_mode import Recorder

__all__ = ["cond", "counted_loop", "while_loop"]

Tensors = tuple[Tensor, ...]


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    """`true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`. Only the chosen one runs in compiled code.

    `pred` is a bool, a condition on sizes or a tensor of one element. Both functions return the same nesting of
    tensors and numbers, with the same dtypes and ranks; sizes may differ.
    """
    operands = _as_arguments("cond", "operands", operands)
    return (true_fn if pred else false_fn)(*operands)


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried: Sequence[Any]) -> tuple[Any, ...]:
    """Replace `carried` by `body_fn(*carried)` for as long as `cond_fn(*carried)` holds, and return it.

    `carried` is a tuple of tensors and numbers, which may be nested. Each keeps its dtype and rank; sizes may change.
    """
    carried = _as_arguments("while_loop", "carried", carried)
    while cond_fn(*carried):
        result = body_fn(*carried)
        carried = tuple(result) if isinstance(result, tuple | list) else (result,)
    return carried


def counted_loop(
    count: Any,
    body: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]],
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor] = (),
) -> tuple[Tensors, Tensors]:
    """Run `carries, outputs = body(step, carries)` for `count` steps. Return the carries, and each output stacked.

    Each output has one shape in all steps. `count` may be symbolic, or 0. For each of `sequences`, the body gets
    `sequence[step]` as a further argument, which in eager mode is cheaper to differentiate than indexing is.
    """
    require(count >= 0, "counted_loop: the count must not be negative, but is {}", count, error=ValueError)
    for sequence in sequences:
        require(sequence.shape[0] == count, "counted_loop: a sequence has {} rows, not {}", sequence.shape[0], count)
    carries = tuple(carries)

    def step(number: Any, values: Sequence[Tensor], *rows: Tensor) -> tuple[Tensors, list[Tensor]]:
        values, outputs = body(number, tuple(values), *(rows or (sequence[number] for sequence in sequences)))
        return tuple(values), [reshape(output, shape=(1, *output.shape)) for output in outputs]

    if builds_program():
        finals, stacks = record_loop(step, carries, count)
        return tuple(finals), tuple(stacks)
    if count == 0:
        return carries, _empty_stacks(step, carries)
    collected = []
    for number, *rows in zip(range(count), *map(_rows_of, sequences)):
        carries, outputs = step(number, carries, *rows)
        collected.append(outputs)
    return carries, tuple(concatenate(*column, axis=0) for column in zip(*collected))


def _empty_stacks(step: LoopBody, carries: Tensors) -> Tensors:
    """What a loop of no steps collects. One step is traced to learn the types."""
    if state.interpreter is not None:
        cast("Recorder", state.interpreter).sync()
    with Tracer().recording(), setting(grad_enabled=False):
        types = [(tuple(stack.shape), stack.dtype) for stack in record_loop(step, carries, 0)[1]]
    return tuple(full(shape=shape, value=0, dtype=dtype) for shape, dtype in types)


class _RowsBackward(TapeNode):
    """The history of all rows of a tensor. Indexing would give each its own gradient of the whole tensor's size."""

    __slots__ = ()

    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        rows = (zeros_like(row) if grad is None else grad for grad, row in zip(grads, self.outputs))
        return [concatenate(*(reshape(row, shape=(1, *row.shape)) for row in rows), axis=0)]


def _rows_of(sequence: Tensor) -> Sequence[Tensor]:
    rows = sequence.detach().unbind(0)
    if state.grad_enabled and sequence.requires_grad:
        _RowsBackward((current(sequence),), rows).attach(rows)
    return rows


def _as_arguments(op: str, name: str, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, tuple | list):
        raise TypeError(f"{op}: {name} must be a tuple, not {type(values).__name__}; write (value,) for a single one")
    return tuple(values)
