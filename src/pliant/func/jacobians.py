"""Whole Jacobians: the function runs once, and its derivative is mapped over the unit vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pliant.core.tensor import Tensor
from pliant.func.derivatives import Argnums, Function, Recording, like_arguments, named_after, record_at
from pliant.func.mapping import vmap
from pliant.func.trees import with_leaves
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert
from pliant.primitives.views import positions_of

# For each output, its block of the Jacobian for each input.
Blocks = Sequence[Sequence[Tensor]]


def _on_unit_vectors(
    product: Callable[[Sequence[Tensor | None]], list[Tensor]], spaces: Sequence[Tensor], chunk_size: int | None
) -> Blocks:
    """For each of `spaces`, the results of `product` for each of its unit vectors, stacked in its shape."""

    def stacked(place: int, space: Tensor) -> list[Tensor]:
        def of_unit(position: Tensor) -> list[Tensor]:
            unit = convert(positions_of(tuple(space.shape)) == position, space.dtype)
            return product([unit if other == place else None for other in range(len(spaces))])

        stacks: list[Tensor] = vmap(of_unit, chunk_size=chunk_size)(iota(length=space.numel()))  # type: ignore[assignment]
        return [stack.reshape((*space.shape, *stack.shape[1:])) for stack in stacks]

    return [stacked(place, space) for place, space in enumerate(spaces)]


def _jacobian(
    op: str, function: Function, argnums: Argnums, has_aux: bool, blocks_of: Callable[[Recording], Blocks]
) -> Function:
    @named_after(function)
    def jacobian(*args: object, **kwargs: object) -> object:
        recording = record_at(op, function, argnums, has_aux, args, kwargs, is_forward=blocks_of is _by_columns)
        for tensor in (*recording.inputs, *recording.outputs):
            if tensor.dtype.is_complex:
                raise RuntimeError(f"{op}: the inputs and outputs must be real, not {tensor.dtype}; use view_as_real()")
            if tensor._is_wrapper:
                raise NotImplementedError(f"{op}: the inputs and outputs must be dense; for rows, use vmap({op}(f))")
        rows = [like_arguments(recording, argnums, row) for row in blocks_of(recording)]
        result = recording.released(with_leaves(recording.returned, rows))
        return (result, recording.aux()) if has_aux else result

    return jacobian


def jacrev(func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """A function that gives the Jacobian of `func` by reverse mode, which suits few outputs.

    For each output and each argument at `argnums`, it has a tensor of shape `output.shape + argument.shape`.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"jacrev: chunk_size must be positive or None, not {chunk_size}")

    def by_rows(recording: Recording) -> Blocks:
        return _on_unit_vectors(recording.pull_back, recording.outputs, chunk_size)

    return _jacobian("jacrev", func, argnums, has_aux, by_rows)


def _by_columns(recording: Recording) -> Blocks:
    def outputs_first(block: Tensor, rank: int) -> Tensor:
        return block.permute([*range(rank, block.ndim), *range(rank)])

    columns = _on_unit_vectors(recording.push_forward, recording.inputs, None)
    return [[outputs_first(block, x.ndim) for block, x in zip(row, recording.inputs)] for row in zip(*columns)]


def jacfwd(func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error") -> Function:
    """`jacrev` by forward mode, which suits few inputs. `func` runs once, so all columns see the same random draws."""
    return _jacobian("jacfwd", func, argnums, has_aux, _by_columns)


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """A function that gives the second derivatives of `func`."""
    return jacfwd(jacrev(func, argnums), argnums)
