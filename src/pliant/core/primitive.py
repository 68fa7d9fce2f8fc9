"""The base of all primitives: one definition holds an op's contract, evaluation, derivative and element.

| Part of the contract | Where a primitive states it |
| --- | --- |
| Its operands' dtypes and its parameters' types | `signature` |
| What must hold of their sizes, and of their elements | `requires`, `requires_of_elements` |
| Its results' types | `infer` |
| Whether it can fail even so | `can_fail` |
| What it aliases | Nothing, unless it is a `ViewPrimitive` |
| What it means on jagged rows | `jagged_rule` |

Every primitive is tested against these, on operands that are made from them. Its name and its signature are also part
of the format of saved programs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from pliant.core.contract import Conditions, Signature
from pliant.core.dispatch import apply
from pliant.core.dtypes import DType
from pliant.core.tape import RESULT
from pliant.core.types import Decide, Params, Shape, TensorType
from pliant.sizes.expression import Extent

if TYPE_CHECKING:
    from pliant.core.tensor import Tensor

Index = tuple[Extent, ...]

__all__ = ["RESULT", "Index", "Operand", "Primitive", "TensorType", "UpdatePrimitive", "ViewPrimitive"]


class Operand(Protocol):
    """An input as `Primitive.element` sees it: `operand[index]` is a scalar expression."""

    shape: tuple[Extent, ...]
    dtype: DType

    def __getitem__(self, index: Sequence[Extent]) -> Any: ...


class Primitive:
    """A strict op. Its callers have already promoted, broadcast and validated.

    Tensors are passed by position and parameters by keyword. A parameter may hold sizes, also inside tuples. They
    are ints in `evaluate`, ints or `SymInt`s in `derivative`, and size expressions in `infer` and `element`.
    """

    registry: ClassVar[dict[str, Primitive]] = {}

    # Without one, a primitive can be neither saved nor loaded.
    signature: Signature | None = None
    # The name of the rule in `pliant.jagged` that gives it a meaning on jagged rows. Without one it refuses them.
    jagged_rule: str | None = None
    is_view = False
    is_differentiable = True
    # Whether other processes take part in each call, so that two equal calls are still two. See `core.journal`.
    is_collective = False
    # Whether `infer`, `evaluate` and the call give a tuple of results, of any length, instead of one.
    has_many_results = False
    # Whether the results equal the first inputs, so that the call and its regions matter only to autograd.
    only_for_gradients = False
    # Whether `backward` accepts gradients that exist only on some runs, as `autograd.presence.Perhaps`.
    takes_conditions = False
    # Whether `backward` calls the user's code, which the parameter `derivative` names.
    runs_python = False
    # Whether a call stands for many ops, so that separate backward passes may each go through some of its results.
    is_compound = False

    def __init__(self, name: str) -> None:
        self.name = name
        Primitive.registry[name] = self

    def __call__(self, *inputs: Tensor, **params: object) -> Any:
        return apply(self, inputs, params)

    def replay(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        """The results of a call that a graph holds. A compound primitive also sees to which of them have a history."""
        results = apply(self, inputs, params)
        return results if self.has_many_results else (results,)

    def __repr__(self) -> str:
        return self.name

    def requires(self, *inputs: TensorType, **params: object) -> Conditions:
        """What must hold of the sizes of operands and parameters that fit the signature."""
        yield from ()

    def requires_of_elements(self, *inputs: Tensor, **params: object) -> Iterator[Tensor]:
        """Boolean tensors that must be true everywhere, as for indices in range. It is written in primitives."""
        yield from ()

    def can_fail(self, **params: object) -> bool:
        """Whether a call that meets all requirements may still raise. It then runs even if its results are unused."""
        return False

    def infer(self, *inputs: TensorType, **params: object) -> Any:
        """The `TensorType` of the result, from those of the inputs."""
        raise NotImplementedError

    def result_types(self, inputs: Iterable[TensorType], params: Params) -> Sequence[TensorType]:
        """What `infer` gives, as a sequence even if there is one result."""
        types = self.infer(*inputs, **params)
        return types if self.has_many_results else (types,)

    def evaluate(self, *arrays: np.ndarray, **params: object) -> Any:
        """The result, from NumPy arrays. Only a view primitive may return memory that an input owns."""
        raise NotImplementedError

    def evaluate_in_place(self, *arrays: np.ndarray, **params: object) -> bool:
        """Put the result in the first array, which overlaps no other, and say so. Or change nothing, and say no."""
        return False

    def reads(self, position: int, count: int) -> Collection[int]:
        """Which of the `count` inputs, and whether `RESULT`, the derivative for input `position` reads.

        Only those are saved. Of the others, the derivative gets just a `TensorType`.
        """
        return ()

    def saves(self, position: int, count: int, params: Params) -> Collection[int]:
        """What the tape keeps: `reads`, unless the parameters show that less will do."""
        return self.reads(position, count)

    def derivative(
        self, position: int, grad: Tensor, result: Tensor | TensorType, *inputs: Tensor | TensorType, **params: object
    ) -> Tensor | None:
        """The gradient of input `position`, written in primitives, or `None` for zero.

        The engine sums it over broadcast axes and converts it to the input's dtype.
        """
        raise NotImplementedError(f"{self.name} has no derivative")

    def backward(
        self,
        grads: Sequence[Any],
        wanted: Sequence[bool],
        results: Sequence[Any],
        inputs: Sequence[Any],
        **params: object,
    ) -> Sequence[Any]:
        """The gradients of all wanted inputs. Override it instead of `derivative` to share work between them.

        One that exists only on some runs is given as `autograd.presence.perhaps` makes it.
        """
        return [
            self.derivative(position, grads[0], results[0], *inputs, **params) if is_wanted else None
            for position, is_wanted in enumerate(wanted)
        ]

    def has_element(self, *inputs: TensorType, **params: object) -> bool:
        """Whether `element` is defined for inputs of these types.

        If it is not, compiled code runs a native routine, or else calls back into `evaluate`.
        """
        return type(self).element is not Primitive.element

    def element(self, index: Index, *inputs: Operand, **params: object) -> Any:
        """The element of the result at `index`, as a scalar expression. It may read inputs only in range."""
        raise NotImplementedError


class ViewPrimitive(Primitive):
    """A primitive of one input whose result shares that input's memory."""

    is_view = True
    # Whether the view's elements are all distinct and `write_back` is defined.
    is_invertible = True

    def strides(self, shape: Shape, strides: Shape, decide: Decide, /, **params: object) -> Shape:
        """The result's strides, in elements, from the input's shape and strides. `decide` compares sizes."""
        raise NotImplementedError

    def write_back(self, base: Tensor, value: Tensor, **params: object) -> Tensor:
        """A copy of `base` in which the part that this view shows is `value`."""
        raise NotImplementedError


class UpdatePrimitive(Primitive):
    """A copy of the first input, with each element of the second combined into it at some destination.

    The parameter `combiner` is `replace`, `add`, `multiply`, `minimum` or `maximum`. Elements that share a
    destination arrive in row-major order. Compiled code updates in place when the first input is dead.
    """

    def infer(self, *inputs: TensorType, **params: object) -> TensorType:
        return inputs[0]

    def destination(self, index: Index, *inputs: Operand, **params: object) -> Index:
        """Where in the result the second input's element at `index` goes."""
        raise NotImplementedError
