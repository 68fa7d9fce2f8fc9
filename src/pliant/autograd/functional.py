"""Derivatives of a function at a point: Jacobians, Hessians, and their products with vectors.

`inputs` is a tensor or a tuple of tensors, and results are nested to match. They have a history only with
`create_graph`. A derivative that is zero because nothing depends on an input raises if `strict`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pliant.autograd.engine import as_tuple, grad
from pliant.core.state import setting
from pliant.core.tensor import Tensor
from pliant.primitives.creation import iota
from pliant.primitives.views import concatenate
from pliant.sizes import require_shape

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

_Tensors = tuple[Tensor, ...]
_Point = Tensor | _Tensors
_Function = Callable[..., _Point]
_Item = TypeVar("_Item")


def _tensors(op: str, role: str, value: _Point) -> _Tensors:
    if not all(isinstance(item, Tensor) for item in (value if isinstance(value, tuple) else (value,))):
        raise TypeError(f"{op}: the {role} must be a tensor or a tuple of tensors, not {value!r}")
    return as_tuple(value)


def _nested_like(template: _Point, items: Sequence[_Item]) -> _Item | tuple[_Item, ...]:
    return tuple(items) if isinstance(template, tuple) else items[0]


class _Evaluation:
    """A function's value at a point, ready to be differentiated."""

    def __init__(self, op: str, func: _Function, inputs: _Point, create_graph: bool, strict: bool) -> None:
        self.op, self.given, self.create_graph, self.strict = op, inputs, create_graph, strict
        with setting(grad_enabled=True):
            # A tensor that is passed twice counts as two inputs.
            self.inputs = tuple(
                x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_()
                for x in _tensors(op, "inputs", inputs)
            )
            self.returned = func(*self.inputs)
        self.outputs = _tensors(op, "function's result", self.returned)

    def pull_back(
        self, outputs: _Tensors, inputs: _Tensors, seeds: Sequence[Tensor | None], create_graph: bool
    ) -> _Tensors:
        """The product of `seeds` with the Jacobian, with zeros for inputs that are not used."""
        live = [(output, seed) for output, seed in zip(outputs, seeds) if output.requires_grad]
        gradients: Sequence[Tensor | None] = [None] * len(inputs)
        if live:
            gradients = grad([y for y, _ in live], inputs, [v for _, v in live], True, create_graph, allow_unused=True)
        if self.strict and (len(live) < len(outputs) or any(gradient is None for gradient in gradients)):
            raise RuntimeError(f"{self.op}: an output is independent of an input; pass strict=False to get zeros")
        return tuple(x.new_zeros(x.shape) if gradient is None else gradient for x, gradient in zip(inputs, gradients))

    def push_forward(self, outputs: _Tensors, vectors: _Tensors) -> _Tensors:
        """The product of the Jacobian with `vectors`. Pulling back is linear, so its own derivative is that product."""
        with setting(grad_enabled=True):
            seeds = tuple(y.new_zeros(y.shape).requires_grad_() for y in outputs)
            pulled = self.pull_back(outputs, self.inputs, seeds, True)
        return self.pull_back(pulled, seeds, vectors, self.create_graph)

    def gradient(self) -> _Tensors:
        """The gradient of the function's only value, with its history."""
        if isinstance(self.returned, tuple) or self.returned.numel() != 1:
            raise RuntimeError(f"{self.op}: the function must return a single tensor with a single element")
        return self.pull_back(self.outputs, self.inputs, [None], True)

    def vectors(self, v: _Point | None, like: _Tensors) -> _Tensors:
        """The argument `v`, which may be left out if it would have a single element."""
        if v is None and (len(like) != 1 or like[0].numel() != 1):
            raise RuntimeError(f"{self.op}: v can be left out only where it would be a single number; pass it")
        vectors = (like[0].new_ones(like[0].shape),) if v is None else _tensors(self.op, "vector v", v)
        if len(vectors) != len(like):
            raise RuntimeError(f"{self.op}: v must hold {len(like)} tensors, not {len(vectors)}")
        for vector, tensor in zip(vectors, like):
            require_shape(vector.shape, tensor.shape, self.op + ": v has shape {}, but shape {} is needed")
        return vectors

    def with_value(self, template: _Point, products: _Tensors) -> tuple[_Point, _Point]:
        """The function's value and `products`, nested as `template` is."""
        outputs = self.outputs
        if not self.create_graph:
            outputs, products = (tuple(x.detach() for x in tensors) for tensors in (outputs, products))
        return _nested_like(self.returned, outputs), _nested_like(template, products)

    def rows(self, output: Tensor) -> _Point:
        """The Jacobian of one output with respect to each input, a row at a time."""
        rows: list[list[Tensor]] = [[x.new_zeros(0, *x.shape)] for x in self.inputs]
        for position in range(output.numel()):
            seed = (iota(length=output.numel()) == position).to(output.dtype).reshape(output.shape)
            for collected, row in zip(rows, self.pull_back((output,), self.inputs, [seed], self.create_graph)):
                collected.append(row.unsqueeze(0))
        blocks = [concatenate(*own, axis=0).reshape(output.shape + x.shape) for own, x in zip(rows, self.inputs)]
        return _nested_like(self.given, blocks)


def vjp(
    func: _Function, inputs: _Point, v: _Point | None = None, create_graph: bool = False, strict: bool = False
) -> tuple[_Point, _Point]:
    """The function's value, and the product of `v` with its Jacobian."""
    point = _Evaluation("vjp", func, inputs, create_graph, strict)
    products = point.pull_back(point.outputs, point.inputs, point.vectors(v, point.outputs), create_graph)
    return point.with_value(inputs, products)


def jvp(
    func: _Function, inputs: _Point, v: _Point | None = None, create_graph: bool = False, strict: bool = False
) -> tuple[_Point, _Point]:
    """The function's value, and the product of its Jacobian with `v`."""
    point = _Evaluation("jvp", func, inputs, create_graph, strict)
    return point.with_value(point.returned, point.push_forward(point.outputs, point.vectors(v, point.inputs)))


def vhp(
    func: _Function, inputs: _Point, v: _Point | None = None, create_graph: bool = False, strict: bool = False
) -> tuple[_Point, _Point]:
    """The value of a scalar function, and the product of `v` with its Hessian."""
    point = _Evaluation("vhp", func, inputs, create_graph, strict)
    products = point.pull_back(point.gradient(), point.inputs, point.vectors(v, point.inputs), create_graph)
    return point.with_value(inputs, products)


def hvp(
    func: _Function, inputs: _Point, v: _Point | None = None, create_graph: bool = False, strict: bool = False
) -> tuple[_Point, _Point]:
    """The value of a scalar function, and the product of its Hessian with `v`. For a smooth one, `vhp` is cheaper."""
    point = _Evaluation("hvp", func, inputs, create_graph, strict)
    return point.with_value(inputs, point.push_forward(point.gradient(), point.vectors(v, point.inputs)))


def jacobian(
    func: _Function,
    inputs: _Point,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """For each output and each input, a tensor of shape `output.shape + input.shape`.

    `vectorize` and `strategy` change nothing. `func.jacrev` and `func.jacfwd` take all rows at once.
    """
    point = _Evaluation("jacobian", func, inputs, create_graph, strict)
    with setting(grad_enabled=create_graph):
        return _nested_like(point.returned, [point.rows(output) for output in point.outputs])


def hessian(
    func: _Function,
    inputs: _Point,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian of a scalar function's gradient. The last two options change nothing."""
    point = _Evaluation("hessian", func, inputs, create_graph, strict)
    with setting(grad_enabled=create_graph):
        return _nested_like(inputs, [point.rows(gradient) for gradient in point.gradient()])
