"""Lists whose length is known only when the program runs.

Such a list is still the user's own list. One of its entries, a `Run`, stands for all the items that a captured loop or
branch appended. `stack`, `cat`, `len`, indexing and further loops take it as it is, and it leaves the program as its
items. For anything else, `expanded` freezes its length and puts the items themselves in place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pliant.autograd.grad_mode import enable_grad
from pliant.autograd.region_aliases import link
from pliant.autograd.watching import withhold
from pliant.capture.control.leaves import kind_of, summary, to_tensor
from pliant.capture.log.forms import made_of_its_fields
from pliant.capture.log.values import as_resolved
from pliant.core import dtypes
from pliant.core.dispatch import current
from pliant.core.number import read_number
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError
from pliant.graph.tracer import Tracer
from pliant.primitives.creation import full
from pliant.primitives.views import concatenate
from pliant.sizes import prove, require, sym_max
from pliant.sizes.expression import Extent
from pliant.sizes.symbolic import unwrap

# An item is a row of a stack, so its history leaves out what the loop went on to compute from it.
_COLLECTED = (
    "the gradient of a tensor that a compiled branch or loop has appended to a list cannot be taken, hooked or "
    "retained outside the call; call retain_grad() or register_hook() on it inside the function"
)

# While there are none, as in most code, no list has to be searched for one.
_alive: weakref.WeakSet[Run] = weakref.WeakSet()


@made_of_its_fields
@dataclass(eq=False, repr=False)
class Run:
    """Any number of consecutive items of a list, all of one `kind`: tensors, bools, ints or floats.

    Items of one shape are stacked in `tensors[0]`. Items whose size along one `axis` varies are concatenated there
    with that axis first, and `tensors[1]` holds their sizes.
    """

    tensors: tuple[Tensor, ...]
    kind: type
    axis: int | None = None

    def __post_init__(self) -> None:
        _alive.add(self)

    @property
    def count(self) -> Any:
        """How many items there are."""
        return self.tensors[-1].shape[0]

    def holding(self, tensors: Sequence[Tensor]) -> Run:
        """A run of the same form."""
        return Run(tuple(tensors), self.kind, self.axis)

    def emptied(self) -> Run:
        """A run of the same form without items."""
        # The sizes may rely on a condition that does not hold here.
        shapes = [(0, *(sym_max(size, 0) for size in x.shape[1:])) for x in self.tensors]
        return self.holding([full(shape=shape, value=0, dtype=x.dtype) for shape, x in zip(shapes, self.tensors)])

    @enable_grad()
    def item(self, position: Any) -> Any:
        """One of the items."""
        if self.axis is not None:
            values, sizes = self.tensors
            start, size = read_number(sizes[:position].sum(), 0), read_number(sizes[position], 0)
            return withhold(values.narrow(0, start, size).movedim(0, self.axis), _COLLECTED)
        row = self.tensors[0][position]
        return withhold(row, _COLLECTED) if self.kind is Tensor else read_number(row)

    @enable_grad()
    def items(self) -> list[Any]:
        """All the items. Their number is frozen."""
        if self.axis is None:
            return [self.item(position) for position in range(self.count)]
        values, sizes = self.tensors
        pieces, start = [], 0
        for position in range(self.count):
            size = read_number(sizes[position], 0)
            pieces.append(withhold(values.narrow(0, start, size).movedim(0, self.axis), _COLLECTED))
            start = start + size
        return pieces

    @enable_grad()
    def sliced(self, start: int | None, stop: int | None) -> Run:
        """Some of the items, which have one shape."""
        return self.holding([self.tensors[0][start:stop]])

    @enable_grad()
    def along(self, axis: int) -> Run:
        """The same items, concatenated along `axis` and not stacked."""
        if self.axis is not None:
            return self
        values = self.tensors[0].movedim(axis + 1, 1)
        sizes = full(shape=(self.count,), value=values.shape[1], dtype=dtypes.int64)
        return Run((values.flatten(0, 1), sizes), self.kind, axis)

    def __repr__(self) -> str:
        return "<the items that a captured loop or branch appends>"


class ListIsRead(BaseException):
    """A loop reads a list that it appends to, so it must carry that list. No handler of the user's should see this."""

    def __init__(self, marker: EarlierItems) -> None:
        self.marker = marker


class EarlierItems(Run):
    """What earlier steps appended, while a loop is traced in the hope that it only appends."""

    def __init__(self) -> None:
        _alive.add(self)

    def __getattribute__(self, name: str) -> Any:
        if name in ("tensors", "kind", "axis"):
            raise ListIsRead(self)
        return super().__getattribute__(name)


def has_run(value: Any) -> bool:
    """Whether `value` is a list of unknown length."""
    return isinstance(value, list) and bool(_alive) and any(isinstance(item, Run) for item in list.__iter__(value))


def length(items: list[Any]) -> Any:
    """`len(items)`."""
    return sum(item.count if isinstance(item, Run) else 1 for item in items)


def expanded(items: Any) -> list[Any]:
    """`items`, with each run replaced by what it stands for."""
    return [part for item in items for part in (item.items() if isinstance(item, Run) else [item])]


def _as_run(item: Any, name: str) -> Run:
    if isinstance(item := as_resolved(item), Run):
        return item
    kind = kind_of(item)
    if kind is None or (isinstance(item, Tensor) and item._is_wrapper):
        raise CaptureError(
            f"{summary(item)} is appended to {name}; a captured branch or loop can collect dense tensors and numbers, "
            "so keep one list for each"
        )
    return Run((to_tensor(item, item).unsqueeze(0),), kind)


@enable_grad()
def pack(items: Sequence[Any], name: str, is_fixed: Callable[[Extent], bool] = lambda size: True) -> Run:
    """One run for all of `items`. Their sizes may differ, or fail `is_fixed`, along one axis at most."""
    runs = [_as_run(item, name) for item in items]
    varying = {run.axis for run in runs} - {None}
    shapes = [item_shape(run) for run in runs]
    is_uniform = len({(run.kind, run.tensors[0].dtype, len(shape)) for run, shape in zip(runs, shapes)}) == 1
    for axis, sizes in enumerate(zip(*shapes)):
        if axis not in varying and not all(is_fixed(unwrap(size)) and prove(size == sizes[0]) for size in sizes):
            varying.add(axis)
    if not is_uniform or len(varying) > 1:
        raise CaptureError(
            f"the items appended to {name} must have one dtype and rank, and may differ in one size only; "
            "pad them, or keep several lists"
        )
    alike = runs if (ragged_axis := next(iter(varying), None)) is None else [run.along(ragged_axis) for run in runs]
    columns = zip(*(run.tensors for run in alike))
    return _copy_of(runs, alike[0].holding([x[0] if len(x) == 1 else concatenate(*x, axis=0) for x in columns]))


def _copy_of(originals: Sequence[Run], copy: Run) -> Run:
    """`copy`, noted as standing for the same tensors as `originals`, so that no write to either goes astray."""
    tracer, values = state.interpreter, current(copy.tensors[0])
    for run in originals if copy.kind is Tensor else ():
        if isinstance(tracer, Tracer) and (original := current(run.tensors[0]))._storage is not values._storage:
            link(tracer, values, original, lambda: True)
    return copy


def item_shape(run: Run) -> list[Any]:
    """The shape of the items, with `None` for the size that varies."""
    shape: list[Any] = list(run.tensors[0].shape[1:])
    if run.axis is not None:
        shape.insert(run.axis, None)
    return shape


def as_one_run(items: list[Any], may_be_ragged: bool = False) -> Run | None:
    """All of `items` as one run, if they are alike enough."""
    try:
        run = pack(items, "a list")
    except CaptureError:
        return None
    return run if may_be_ragged or run.axis is None else None


@enable_grad()
def reverse(items: list[Any]) -> list[Any]:
    """`items[::-1]`."""
    if any(isinstance(item, Run) and item.axis is not None for item in items):
        items = expanded(items)
    return [
        _copy_of([item], item.holding([item.tensors[0].flip(0)])) if isinstance(item, Run) else item
        for item in reversed(items)
    ]


def joined(items: list[Any], dim: Any, is_stack: bool) -> tuple[list[Tensor], int] | None:
    """Tensors, and the axis along which `cat` of them is `stack` or `cat` of `items`. `None` if there are none such."""
    runs = [item for item in items if isinstance(item, Run)]
    rank = len(item_shape(runs[0])) + is_stack
    if not -rank <= dim < rank or any(
        (item.kind if isinstance(item, Run) else kind_of(item)) is not Tensor for item in items
    ):
        return None
    axis = int(dim) % rank
    if any(run.axis is not None and (is_stack or run.axis != axis) for run in runs):
        return None
    require(length(items) >= 1, f"{'stack' if is_stack else 'cat'}: expected a non-empty list of tensors")
    pieces = []
    for item in items:
        if isinstance(item, Run):
            pieces.append((item if is_stack else item.along(axis)).tensors[0].movedim(0, axis))
        else:
            pieces.append(item.unsqueeze(axis) if is_stack else item)
    return pieces, axis
