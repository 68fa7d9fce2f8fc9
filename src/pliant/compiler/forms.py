"""The form of a kernel: all that it means, but for which buffers and symbols it is given.

Kernels of one form can share their code. A form is text that is the same in every process, so it can also name that
code on disk, and it takes far less time to write than the code does.
"""

from __future__ import annotations

from collections.abc import Sequence

from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Buffer, Kernel
from pliant.scalar.expression import Computed, Scalar
from pliant.sizes.expression import Binary, Expression, Symbol

_SEQUENCES, _NODES = (tuple, list), (Buffer, Expression, Scalar)


def form_of(step: Kernel | Contraction, arguments: Sequence[Buffer | Symbol]) -> str:
    """The form of a kernel, or of a contraction without its epilogue, that is passed `arguments`, in that order."""
    listing = _Listing()
    if isinstance(step, Kernel):
        loops = [(variable, variable in step.ordered) for variable in step.variables]
        whole = listing.name((arguments, loops, step.stores))
    else:
        tables = [store.buffer.length for store in step.chain.sums] if step.chain else []
        whole = listing.name((arguments, step.groups, step.row, step.column, step.products, step.chain, tables))
    return "\n".join([*listing.lines, whole])


def listing_of(parts: object) -> str:
    """The form of any nest of tuples and lists of buffers, sizes, scalars and plain values."""
    listing = _Listing()
    whole = listing.name(parts)
    return "\n".join([*listing.lines, whole])


class _Listing:
    """Describes each node of some expressions once, on a line whose number then stands for it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Buffer | Expression | Scalar, str] = {}

    def name(self, part: object) -> str:
        if isinstance(part, _NODES):
            return self._names.get(part) or self._new_name(part)
        return f"({' '.join(map(self.name, part))})" if isinstance(part, _SEQUENCES) else repr(part)

    def _new_name(self, node: Buffer | Expression | Scalar) -> str:
        if isinstance(node, Scalar):
            # Most nodes are of this kind, and have no payload.
            parts = node.operands if node.payload is None else (*node.operands, node.payload)
            line = f"{node.op} {node.dtype.char} {' '.join(map(self.name, parts))}"
        else:
            line = f"{type(node).__name__}{self.name(_contents(node))}"
        name = self._names[node] = f"%{len(self.lines)}"
        self.lines.append(line)
        return name


def _contents(node: Buffer | Expression) -> tuple[object, ...]:
    if isinstance(node, Buffer):
        return ()
    if isinstance(node, Symbol):
        # Code relies on what the bounds prove, as when it divides without a sign.
        return node.lower, node.upper
    if isinstance(node, Binary):
        return node.left, node.right
    return (node.scalar,) if isinstance(node, Computed) else node.terms
