"""Derivatives of a function at a point, on the one tape.

Each transform gives its arguments nodes of their own and differentiates only up to those. Transforms around it see
that work as ordinary ops, so nesting needs no levels.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

from pliant.autograd.engine import run_backward
from pliant.autograd.forward_mode import forward_mode
from pliant.autograd.grad_mode import recording as recording_modes
from pliant.autograd.presence import Gradient
from pliant.autograd.tangents import (
    Tangents,
    Variable,
    are_followed,
    behind,
    close,
    dense_gradient,
    edge_of,
    released,
    variable,
)
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.func.trees import leaves, matching_tensors, tensors_in, with_leaves
from pliant.primitives.creation import full, zeros_like
from pliant.primitives.elementwise import convert
from pliant.sizes import require_shape, shown

Function = Callable[..., object]
Argnums = int | tuple[int, ...]


class Recording:
    """One call of a function on the tape, from which its derivatives are read."""

    def __init__(
        self, op: str, function: Function, primals: tuple[object, ...], has_aux: bool, is_forward: bool = False
    ) -> None:
        self.op, self.primals = op, primals
        self.inputs = tensors_in(op, "arguments that are differentiated", primals)
        for tensor in self.inputs:
            if not tensor.dtype.is_inexact:
                raise RuntimeError(
                    f"{op}: only floating-point and complex tensors have derivatives, not {tensor.dtype}"
                )
        if not self.inputs:
            raise RuntimeError(f"{op}: there is no tensor to differentiate with respect to")
        variables = list(map(variable, self.inputs))
        # Kept apart from the tensors, to which the function may write.
        self.starts = [edge for edge in map(edge_of, variables) if edge]
        self.floor = self.starts[0][0].order
        try:
            with forward_mode() if is_forward else contextlib.nullcontext() as self._mode:
                if self._mode is not None:
                    self._mode.start_at(*self.starts)
                with setting(grad_enabled=True, tangents_only=False):
                    returned = function(*with_leaves(primals, variables))  # type: ignore[misc]
                if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
                    raise RuntimeError(f"{op}: with has_aux=True the function must return a tuple (output, aux)")
                self.returned: object = returned[0] if has_aux else returned  # type: ignore[index]
                self._aux: object = returned[1] if has_aux else None  # type: ignore[index]
                self.outputs = tensors_in(op, "function's output", self.returned)
                self.ends = list(map(edge_of, self.outputs))
        finally:
            close(variables)
            for node, _ in self.starts:
                if isinstance(node, Variable):
                    node.is_open = False
        if not self.outputs:
            raise RuntimeError(f"{op}: the function must return at least one tensor")

    def released(self, tree: object) -> object:
        """`tree` as the caller gets it: no tensor in it has a history that only this transform needed."""
        found = leaves(tree)
        tensors = iter(released([leaf for leaf in found if isinstance(leaf, Tensor)], self.floor, state.forward))
        return with_leaves(tree, [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in found])

    def aux(self) -> object:
        """What the function returned beside its output."""
        return self.released(self._aux)

    def depends_on_inputs(self) -> list[bool]:
        """For each output, whether a gradient can reach any input from it."""
        variables = {node for node, _ in self.starts}
        return [not variables.isdisjoint(behind([edge], self.floor, self._mode)) for edge in self.ends]

    def _is_differentiated(self, vectors: Sequence[Tensor | None]) -> bool:
        """Whether a product with `vectors` must be on the tape. A graph may be differentiated later in any case."""
        given = [vector for vector in vectors if vector is not None]
        return state.grad_enabled and (
            state.interpreter is not None or any(are_followed([*self.outputs, *given], self.floor, state.forward))
        )

    def pull_back(self, cotangents: Sequence[Tensor | None], retains: bool = True) -> list[Tensor]:
        """For each input, the product of one cotangent for each output with the Jacobian. `None` is zero."""
        seeds = [
            (edge, output._align_gradient(cotangent))
            for edge, output, cotangent in zip(self.ends, self.outputs, cotangents)
            if edge is not None and cotangent is not None
        ]
        with setting(grad_enabled=self._is_differentiated(cotangents), autocast=None):
            gradients = run_backward(seeds, self.starts, False, retains or state.grad_enabled, self.floor)
        return [x._wrap_gradient(_or_zeros(gradient, x)) for x, gradient in zip(self.inputs, gradients)]

    def push_forward(self, tangents: Sequence[Tensor | None]) -> list[Tensor]:
        """For each output, the product of the Jacobian with one tangent for each input. `None` is zero."""
        assert self._mode is not None
        sweep = Tangents(self._mode)
        for edge, primal, tangent in zip(self.starts, self.inputs, tangents):
            if tangent is not None:
                sweep.give(edge, convert(primal._align(tangent), primal.dtype))
        with setting(grad_enabled=self._is_differentiated(tangents)):
            return [y._rewrap(_or_zeros(tangent, y)) for y, tangent in zip(self.outputs, sweep.of(self.ends))]

    def vectors(self, role: str, tree: object, model: object) -> list[Tensor]:
        """The tangents or cotangents in `tree`, checked against the tensors in `model`."""
        vectors = matching_tensors(self.op, role, tree, model)
        for vector, tensor in zip(vectors, tensors_in(self.op, role, model)):
            require_shape(vector.shape, tensor.shape, f"{self.op}: one of the {role} has shape {{}}, but needs {{}}")
        return vectors


def _or_zeros(dense: Gradient | None, model: Tensor) -> Tensor:
    return zeros_like(model._unwrap()) if dense is None else dense_gradient(dense)


def record_at(
    op: str,
    function: Function,
    argnums: Argnums,
    has_aux: bool,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    is_forward: bool = False,
) -> Recording:
    """Record a call as a function of the arguments that `argnums` names."""
    positions = argnums if isinstance(argnums, tuple) else (argnums,)
    if not positions or not all(isinstance(position, int) for position in positions):
        raise RuntimeError(f"{op}: argnums must be an int or a non-empty tuple of ints, not {argnums!r}")
    if not all(-len(args) <= position < len(args) for position in positions):
        raise RuntimeError(f"{op}: argnums is {argnums}, but the call has {len(args)} positional arguments")
    positions = tuple(int(position) % len(args) for position in positions)
    if len(set(positions)) < len(positions):
        raise RuntimeError(f"{op}: argnums {argnums} names an argument twice")

    def of_chosen(*chosen: object) -> object:
        given = dict(zip(positions, chosen))
        return function(*(given.get(position, arg) for position, arg in enumerate(args)), **kwargs)

    return Recording(op, of_chosen, tuple(args[position] for position in positions), has_aux, is_forward)


def like_arguments(recording: Recording, argnums: Argnums, tensors: Sequence[object]) -> object:
    """One item for each input, nested as the arguments that `argnums` names are."""
    return with_leaves(recording.primals if isinstance(argnums, tuple) else recording.primals[0], tensors)


def named_after(function: Function) -> Callable[[Function], Function]:
    """`functools.wraps` for a function that may be a module, whose attributes must not be copied."""

    def name(transformed: Function) -> Function:
        functools.update_wrapper(transformed, function, ("__name__", "__doc__"), ())
        del transformed.__wrapped__  # type: ignore[attr-defined]
        return transformed

    return name


def _gradient(op: str, recording: Recording, argnums: Argnums) -> object:
    output = recording.returned
    if not isinstance(output, Tensor) or output.ndim or output.dtype.is_complex:
        found = (
            f"{output.dtype} of shape {shown(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise RuntimeError(
            f"{op}: the function must return a real 0-d tensor, not {found}; use vjp or jacrev, or has_aux=True"
        )
    gradients = recording.pull_back([full(shape=(), value=1, dtype=output.dtype)], retains=False)
    return recording.released(like_arguments(recording, argnums, gradients))


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `func`, which returns a 0-d tensor, for the arguments at `argnums`.

    With `has_aux`, `func` returns a pair, whose second item is passed on beside the gradient.
    """

    @named_after(func)
    def gradient(*args: object, **kwargs: object) -> object:
        recording = record_at("grad", func, argnums, has_aux, args, kwargs)
        gradients = _gradient("grad", recording, argnums)
        return (gradients, recording.aux()) if has_aux else gradients

    return gradient


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the function gives a pair: the gradient, and all that `func` returns."""

    @named_after(func)
    def gradient_and_value(*args: object, **kwargs: object) -> object:
        recording = record_at("grad_and_value", func, argnums, has_aux, args, kwargs)
        gradients, value = _gradient("grad_and_value", recording, argnums), recording.released(recording.returned)
        return gradients, (value, recording.aux()) if has_aux else value

    return gradient_and_value


def vjp(func: Function, *primals: object, has_aux: bool = False) -> tuple[object, ...]:
    """`func(*primals)`, and a function from cotangents, nested as that result is, to a gradient for each primal."""
    recording = Recording("vjp", func, primals, has_aux)
    for output in recording.outputs:
        if not output.dtype.is_inexact:
            raise RuntimeError(f"vjp: an output has dtype {output.dtype}, and so no derivative; use has_aux=True")

    def pull_back(cotangents: object, retain_graph: bool = True, create_graph: bool | None = None) -> object:
        vectors = recording.vectors("cotangents", cotangents, recording.returned)
        with setting(**{} if create_graph is None else recording_modes(create_graph)):
            return recording.released(with_leaves(primals, recording.pull_back(vectors, retain_graph)))

    return recording.released(recording.returned), pull_back, *([recording.aux()] if has_aux else [])


def _tangents(recording: Recording, tangents: object) -> object:
    results = recording.push_forward(recording.vectors("tangents", tangents, recording.primals))
    return recording.released(with_leaves(recording.returned, results))


def jvp(
    func: Function, primals: tuple[object, ...], tangents: object, *, strict: bool = False, has_aux: bool = False
) -> tuple[object, ...]:
    """`func(*primals)`, and the product of its Jacobian with `tangents`.

    With `strict`, an output that does not depend on the primals raises instead of getting zeros.
    """
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp: primals must be a tuple, not {type(primals).__name__}; write (x,) for a single one")
    recording = Recording("jvp", func, primals, has_aux, is_forward=True)
    if strict and not all(recording.depends_on_inputs()):
        raise RuntimeError("jvp: an output is independent of the inputs; pass strict=False to get zeros for it")
    return (
        recording.released(recording.returned),
        _tangents(recording, tangents),
        *([recording.aux()] if has_aux else []),
    )


def linearize(func: Function, *primals: object) -> tuple[object, Function]:
    """`func(*primals)`, and a function that does `jvp` at that point without calling `func` again."""
    recording = Recording("linearize", func, primals, has_aux=False, is_forward=True)
    return recording.released(recording.returned), lambda *tangents: _tangents(recording, tangents)
