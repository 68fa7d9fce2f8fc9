"""The `Tensor` class: its state and nothing else. Its methods are bound in `pliant.ops.methods`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pliant.core.arrays import Array, is_array
from pliant.core.dtypes import BY_NUMPY, DType
from pliant.core.state import state
from pliant.core.storage import Change, Storage, View
from pliant.core.tape import TapeNode
from pliant.core.types import Blank, Params
from pliant.sizes.symbolic import wrap

if TYPE_CHECKING:
    from pliant.core.batch_axes import BatchAxis
    from pliant.core.methods import TensorMethods
    from pliant.core.primitive import Primitive
else:
    TensorMethods = object


class Size(tuple):
    """A shape. Its entries are ints, or stand for ints while a program is being compiled."""

    __slots__ = ()

    def numel(self) -> Any:
        """The number of elements in a tensor of this shape."""
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        return Size(tuple.__getitem__(self, key)) if type(key) is slice else tuple.__getitem__(self, key)

    def __add__(self, other: Iterable[int]) -> Size:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented


class Tensor(TensorMethods):
    """An array of one dtype, which may record how it was computed so that it can be differentiated."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_change",
        "_data",
        "_grad",
        "_node",
        "_output_index",
        "_storage",
        "_view",
        "dtype",
    )

    # A wrapper, such as a jagged tensor, has no data of its own and gives each primitive its meaning in `_apply`.
    _is_wrapper = False
    # The axes of a dense tensor that came from the batch of a jagged one. See `core.batch_axes`.
    _batch: tuple[BatchAxis, ...] = ()
    # For a `.grad` in a trace: the condition on which it would not be `None` in eager code. See `autograd.presence`.
    _exists: Any = True
    # What to add to the version of the memory so that this tensor's own goes on unbroken when `.data` is assigned.
    _version_shift = 0
    __array_priority__ = 1000

    dtype: DType
    _data: Any  # an `Array`, a `Blank`, or a value of the graph being traced
    _storage: Storage
    _view: View | None
    _change: Change | None
    _node: TapeNode | None  # `None` exactly when no gradient is required
    _output_index: int
    _grad: Tensor | None

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        data = self._data
        return Size(data.shape if type(data) is np.ndarray else map(wrap, data.shape))

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._data.shape)

    def __hash__(self) -> int:
        return id(self)

    def _initialize(self, data: Any, storage: Storage) -> None:
        self._data = data
        if is_array(data):
            self.dtype = BY_NUMPY[data.dtype]
        else:
            self.dtype = data.dtype
            if state.interpreter is not None:
                state.interpreter.created(self)
        self._storage = storage
        self._view = self._change = self._node = self._grad = None
        self._output_index = 0

    def _alias(self) -> Tensor:
        """The same data and counters, without history."""
        return from_data(self._data, self._storage)

    def _twin(self) -> Tensor:
        """Another tensor with the same data, counters and history."""
        twin = self._alias()
        twin._node, twin._output_index = self._node, self._output_index
        return twin

    def _step_aside(self) -> Tensor:
        """Before a change of shape or memory: a twin that takes this tensor's place for the views made from it."""
        former = self._twin()
        former._view = self._view
        if self._batch or self._version_shift:
            former._batch, former._version_shift = self._batch, self._version_shift
        if self._change is not None:
            self._change.former, self._change = former, None
        return former

    def _set_history(self, node: TapeNode | None, output_index: int) -> None:
        """Replace the history after a write. A retained gradient follows the tensor; hooks stay with the old value."""
        retained = self._node.retained if self._node is not None else None
        if node is not None and retained and self._output_index in retained:
            node.retained = {**(node.retained or {}), output_index: retained.pop(self._output_index)}
        self._node = node
        self._output_index = output_index

    def _apply(self, primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> Any:
        """For a wrapper among `inputs`: the result of `primitive`."""
        raise NotImplementedError

    def _unwrap(self) -> Tensor:
        """The dense tensor that holds a wrapper's elements and its history. A dense tensor gives itself."""
        return self

    def _rewrap(self, dense: Tensor) -> Tensor:
        """`dense`, which has the shape of `self._unwrap()`, wrapped as `self` is."""
        return dense

    def _flatten(self) -> tuple[Sequence[Tensor], Any]:
        """For a wrapper: the dense tensors that it consists of, and a comparable value whose `unflatten` joins them."""
        raise NotImplementedError

    def _align(self, other: Tensor) -> Tensor:
        """The elements of `other`, which has this tensor's shape, laid out as those of `self._unwrap()` are."""
        return other

    def _wrap_gradient(self, dense: Tensor) -> Tensor:
        """`_rewrap` for a gradient. It differs where several stored elements add up to one, as sparse entries may."""
        return self._rewrap(dense)

    def _align_gradient(self, other: Tensor) -> Tensor:
        """`_align` for a gradient."""
        return self._align(other)

    def _expect_batch(self, op: str) -> None:
        """For a wrapper that stands for one tensor in each row of a batch: refuse to be read as a single one."""

    def _count(self, axes: Sequence[int]) -> Any:
        """How many elements a reduction over `axes` combines. A wrapper may give a tensor, with those axes kept."""
        shape = self.shape
        return math.prod(shape[axis] for axis in axes)


def from_data(data: Any, storage: Storage | None = None) -> Tensor:
    """A tensor without history over an array or a graph value."""
    if is_array(data):
        return from_array(data, storage)
    tensor = object.__new__(Tensor)
    tensor._initialize(data, storage or Storage())
    return tensor


def from_array(array: Array, storage: Storage | None = None) -> Tensor:
    """`from_data` for an array, written out because every result of an eager op or a compiled call takes it."""
    tensor = object.__new__(Tensor)
    tensor._data = array
    tensor.dtype = BY_NUMPY[array.dtype]
    tensor._storage = storage or Storage()
    tensor._view = tensor._change = tensor._node = tensor._grad = None
    tensor._output_index = 0
    return tensor


def escaped(tensor: Tensor, error: type[Exception] = RuntimeError) -> NoReturn:
    """Refuse a tensor that has no elements: a meta tensor, or a traced one that has outlived its trace."""
    if type(tensor._data) is Blank:
        raise error(
            "a meta tensor has no data to read, copy or compile with; give a module memory with "
            "to_empty(device='cpu'), or with load_state_dict(state, assign=True)"
        )
    raise RuntimeError(
        f"this value was made at {tensor._data.location} while a function was being compiled, and has no elements "
        "outside it; return it from that function, or assign it to an attribute"
    )
