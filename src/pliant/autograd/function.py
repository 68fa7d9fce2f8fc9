"""`Function`: an op whose derivative the user writes."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeGuard

from pliant.autograd.engine import UserNode, fit_gradient
from pliant.autograd.hooks import wrapping_of
from pliant.autograd.mutation import write
from pliant.core.devices import type_of
from pliant.core.dispatch import current
from pliant.core.state import builds_program, followed, setting, state
from pliant.core.tape import Gradients, Saved, TensorType, already_released
from pliant.core.tensor import Tensor
from pliant.primitives import elementwise
from pliant.primitives.creation import zeros_like
from pliant.primitives.views import detach
from pliant.sizes import prove, require, require_equal, require_shape

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """What `forward` hands to `backward`. Save tensors with `save_for_backward`, and anything else as attributes."""

    def __init__(self) -> None:
        self.needs_input_grad: tuple[bool, ...] = ()
        self._to_save: tuple[Tensor | None, ...] = ()
        self._for_forward: tuple[Tensor | None, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materializes = True
        self._unpack: Callable[[], tuple[Tensor | None, ...]] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors until `backward` has run. Changing one in place before that raises there."""
        for position, tensor in enumerate(tensors):
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(
                    f"save_for_backward: argument {position} is a {type(tensor).__name__}, not a tensor or None; "
                    "store it as an attribute of ctx"
                )
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`, which gets them as `saved_tensors`."""
        self._for_forward = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What was given to `save_for_backward`. Inputs and outputs have their history."""
        return self._to_save if self._unpack is None else self._unpack()

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Name the inputs that `forward` has changed in place. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Name the outputs that have no gradient."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros, as by default, or `None` for an output that was not used."""
        self._materializes = value


def _position(tensor: object, among: Sequence[object]) -> int | None:
    return next((position for position, other in enumerate(among) if other is tensor), None)


def _wrapped(wrapping: Tensor | None, dense: Tensor) -> Tensor:
    return dense if wrapping is None else wrapping._rewrap(dense)


def separated(output: Tensor, others: Sequence[Tensor]) -> Tensor:
    """A dense `output` without history, copied if a write to it would otherwise change one of `others` unseen."""
    output = detach(output)
    return elementwise.copy(output) if any(output._storage is x._storage for x in others) else output


class _Argument(NamedTuple):
    """A tensor among the arguments or the outputs of a call."""

    position: int
    wrapping: Tensor | None
    type: TensorType

    @staticmethod
    def all_in(values: Sequence[object], is_chosen: Callable[[Tensor], bool]) -> tuple[_Argument, ...]:
        tensors = [(k, x) for k, x in enumerate(values) if isinstance(x, Tensor) and is_chosen(x)]
        return tuple(_Argument(k, wrapping_of(x), _type_of(x)) for k, x in tensors)


class _Call(NamedTuple):
    """One call of a `Function`. It lets the user's `backward` work on dense gradients, by position."""

    name: str
    function: Callable[..., object]
    jvp: Callable[..., object] | None
    ctx: FunctionCtx
    is_tensor: tuple[bool, ...]
    # The arguments and the outputs that can have a gradient, and the other tensors among the outputs.
    inputs: tuple[_Argument, ...]
    outputs: tuple[_Argument, ...]
    constants: tuple[_Argument, ...]
    output_count: int

    @staticmethod
    def of(function: type[Function], ctx: FunctionCtx, args: Sequence[object], outputs: Sequence[object]) -> _Call:
        def has_gradient(output: Tensor) -> bool:
            return output.dtype.is_inexact and _position(output, ctx._constant) is None

        return _Call(
            function.__name__ + "Backward",
            function.backward,
            None if function.jvp is Function.jvp else function.jvp,
            ctx,
            tuple(isinstance(arg, Tensor) for arg in args),
            _Argument.all_in(args, _is_inexact),
            _Argument.all_in(outputs, has_gradient),
            _Argument.all_in(outputs, lambda output: not has_gradient(output)),
            len(outputs),
        )

    def backward(self, grads: Gradients, ctx: FunctionCtx) -> list[Tensor | None]:
        arguments: list[Tensor | None] = [None] * self.output_count
        for (position, wrapping, output_type), grad in itertools.zip_longest(self.outputs + self.constants, grads):
            grad = zeros_like(output_type) if grad is None and ctx._materializes else grad
            arguments[position] = grad if grad is None or wrapping is None else wrapping._wrap_gradient(grad)
        returned = followed(self.function)(ctx, *arguments)
        returned = returned if isinstance(returned, tuple) else (returned,)
        count = len(self.is_tensor)
        if len(returned) < count or any(extra is not None for extra in returned[count:]):
            raise RuntimeError(
                f"{self.name} returned an incorrect number of gradients (expected {count}, got {len(returned)}); "
                "return one, or None, for each argument of forward"
            )
        for position, (gradient, is_tensor) in enumerate(zip(returned, self.is_tensor)):
            if gradient is not None and not isinstance(gradient, Tensor):
                raise TypeError(f"{self.name} returned a {type(gradient).__name__} at index {position}, not a tensor")
            if gradient is not None and not is_tensor:
                raise RuntimeError(f"{self.name} returned a gradient at index {position}, for no tensor; return None")
        gradients = [returned[x.position] if ctx.needs_input_grad[x.position] else None for x in self.inputs]
        return [None if gradient is None else self._fitted(gradient, *x) for gradient, x in zip(gradients, self.inputs)]

    def _fitted(self, gradient: Tensor, position: int, wrapping: Tensor | None, target: TensorType) -> Tensor:
        gradient = gradient if wrapping is None else wrapping._align_gradient(gradient)
        template = "{} returned an invalid gradient at index {}: got shape {}, but expected shape {}"
        values = self.name, position, tuple(gradient.shape), tuple(target.shape)
        require(gradient.ndim >= len(target.shape), template, *values)
        for size, expected in zip(reversed(gradient.shape), reversed(target.shape)):
            if not prove(expected == 1):
                require_equal(size, expected, template, *values)
        return fit_gradient(gradient, target)


def _keeps_python() -> bool:
    """Whether a trace is under way that can leave a derivative to be run as Python."""
    # Forward mode reads its tangents from the node of a call, before the trace ends.
    return state.interpreter is not None and state.interpreter.keeps_python and state.forward is None


def _is_inexact(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype.is_inexact


def _dense(tensor: Tensor) -> Tensor:
    return current(tensor._unwrap())


def _type_of(tensor: Tensor) -> TensorType:
    return type_of(tensor._unwrap())


class FunctionNode(UserNode):
    """The call of a `Function` on the tape."""

    __slots__ = ("call", "for_forward", "saved")

    def __init__(self, call: _Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.call = call
        self.saved: list[tuple[Tensor | None, Saved] | None] | None = []
        self.for_forward: list[tuple[Tensor | None, Saved] | None] = []
        super().__init__(inputs, outputs)
        # The context must not keep its node alive: that cycle would hold saved tensors until the collector runs.
        node, name = weakref.ref(self), call.name
        call.ctx._unpack = lambda: _unpacked(node(), name)

    def name(self) -> str:
        return self.call.name

    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        return self.call.backward(grads, self.call.ctx)

    def push_forward(self, tangents: Gradients) -> Gradients:
        """The tangents of the outputs from those of the inputs, by the user's `jvp`."""
        call, ctx = self.call, copy.copy(self.call.ctx)
        assert call.jvp is not None
        arguments: list[Tensor | None] = [None] * len(call.is_tensor)
        for (position, wrapping, input_type), tangent in zip(call.inputs, tangents):
            tangent = zeros_like(input_type) if tangent is None and ctx._materializes else tangent
            arguments[position] = None if tangent is None else _wrapped(wrapping, tangent)
        ctx._unpack = lambda: tuple(x and _wrapped(x[0], x[1].unpack(self)) for x in self.for_forward)
        returned = followed(call.jvp)(ctx, *arguments)
        returned = returned if isinstance(returned, tuple) else (returned,)
        name = call.name.removesuffix("Backward") + ".jvp"
        if len(returned) != call.output_count:
            raise RuntimeError(f"{name} returned {len(returned)} tangents for {call.output_count} outputs")
        results = []
        for position, wrapping, output_type in call.outputs:
            if (result := returned[position]) is not None:
                result = elementwise.convert(result if wrapping is None else wrapping._align(result), output_type.dtype)
                require_shape(result.shape, output_type.shape, name + " returned a tangent of shape {} for shape {}")
            results.append(result)
        return results

    def kept(self) -> list[Saved] | None:
        return None if self.saved is None else [entry[1] for entry in self.saved if entry]

    def release(self) -> None:
        if self.saved:
            self.saved = None


def _unpacked(node: FunctionNode | None, name: str) -> tuple[Tensor | None, ...]:
    if node is None:
        raise RuntimeError(f"{name}: the saved tensors were freed with the outputs; keep an output to read them")
    if node.saved is None:
        raise already_released(node)
    return tuple(entry and _wrapped(entry[0], entry[1].unpack(node)) for entry in node.saved)


def _traced(call: _Call, inputs: list[Tensor], outputs: list[Tensor], originals: Sequence[object]) -> list[Tensor]:
    """`outputs`, with the user's derivative kept in the graph. `originals` are they as `forward` returned them."""
    # Eager code has no use for the tracer, which this would load.
    from pliant.autograd.custom_gradient import with_derivative

    def derivative(grads: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor | None]:
        def restored(tensor: Tensor | None) -> Tensor | None:
            position = _position(tensor, originals)
            return tensor if tensor is None or position is None else tensor._rewrap(results[position])

        # The real backward pass may yet come, and must find the context as `forward` left it.
        ctx = copy.copy(call.ctx)
        ctx._to_save = tuple(map(restored, ctx._to_save))
        return call.backward(grads, ctx)

    return with_derivative(call.name, inputs, outputs, derivative)


def _kept_as_python(
    call: _Call, inputs: list[Tensor], outputs: list[Tensor], originals: Sequence[object]
) -> list[Tensor]:
    """`outputs`, with the place of the user's derivative kept in the graph. `originals` are as for `_traced`."""
    from pliant.autograd.python_gradient import Held, with_python_derivative

    ctx = call.ctx
    saved = tuple(None if x is None else (wrapping_of(x), Held(x._unwrap())) for x in ctx._to_save)
    ctx._to_save = ctx._for_forward = ctx._dirty = ctx._constant = ()
    dense = [x._unwrap() if isinstance(x, Tensor) else x for x in originals]
    return with_python_derivative(call.name, inputs, outputs, _backward_with, (call, saved), dense, FunctionCtx)


def _backward_with(needs: tuple[_Call, Sequence[tuple[Tensor | None, Tensor] | None]], grads: Gradients) -> Gradients:
    call, saved = needs
    ctx = call.ctx
    outer, ctx._to_save = ctx._to_save, tuple(entry and _wrapped(*entry) for entry in saved)
    try:
        return call.backward(grads, ctx)
    finally:
        ctx._to_save = outer


def _record(function: type[Function], ctx: FunctionCtx, args: Sequence[Any], outputs: list[Any]) -> None:
    """Give `outputs` their history, in place."""
    call = _Call.of(function, ctx, args, outputs)
    if any(_position(x, args) is None or _position(x, outputs) is None for x in ctx._dirty):
        raise RuntimeError(f"{function.__name__}: a tensor given to mark_dirty must be both an input and an output")
    inputs = [_dense(args[x.position]) for x in call.inputs]
    originals = [outputs[x.position] for x in call.outputs]
    is_dirty = [_position(x, ctx._dirty) is not None for x in originals]
    results: list[Tensor] = []
    for original, dirty in zip(originals, is_dirty):
        results.append(separated(_dense(original), () if dirty else inputs + results))
    # An input that is saved and returned unchanged is saved as the input.
    saveable = [x if dirty or _position(x, args) is None else ... for x, dirty in zip(originals, is_dirty)]
    constants, node = ctx._constant, None
    if _keeps_python():
        results = results and _kept_as_python(call, inputs, results, saveable)
    else:
        if builds_program() and results:
            results = _traced(call, inputs, results, saveable)
        if any(ctx.needs_input_grad):
            node = FunctionNode(call, inputs, results)
            node.attach(results)
    for position, output in enumerate(outputs):
        if _position(output, constants) is not None:
            outputs[position] = output.detach()
    for (position, _, _), original, result, dirty in zip(call.outputs, originals, results, is_dirty):
        if dirty:
            write(original, original._rewrap(result), function.__name__)
        else:
            outputs[position] = original._rewrap(result)
    if node is not None:
        node.saved, node.for_forward = (
            [None if x is None else (wrapping_of(x), _save(x, saveable, results)) for x in tensors]
            for tensors in (ctx._to_save, ctx._for_forward if state.forward else ())
        )
        ctx._to_save = ctx._for_forward = ctx._dirty = ctx._constant = ()


def _save(tensor: Tensor, originals: Sequence[object], results: Sequence[Tensor]) -> Saved:
    position = _position(tensor, originals)
    return Saved(_dense(tensor)) if position is None else Saved(results[position], position)


def _by_position(
    function: type[Function], takes_ctx: bool, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[object, ...]:
    """The arguments of `forward` but for `ctx`, as `backward` counts them. `setup_context` also gets the defaults."""
    forward = functools.partial(function.forward, None) if takes_ctx else function.forward
    bound = inspect.signature(forward).bind(*args, **kwargs)
    if bound.kwargs or not takes_ctx:
        bound.apply_defaults()
    if bound.kwargs:
        names = ", ".join(bound.kwargs)
        raise TypeError(f"{function.__name__}.apply: every argument needs a position, but {names} is keyword-only")
    return bound.args


class Function:
    """An op with its own derivative. Subclass it, write the static methods `forward` and `backward`, and call `apply`.

    Gradients are given their inputs' dtypes afterwards, so `backward` may return a complex one for a real input.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """The outputs, from `ctx` and the arguments, or from the arguments alone if there is a `setup_context`."""
        raise NotImplementedError("a subclass of autograd.Function must define the static method forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Save in `ctx` what `backward` needs. Defining it is optional."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """A gradient or `None` for each argument of `forward`, from a gradient for each output."""
        raise NotImplementedError("a subclass of autograd.Function must define backward to be differentiated")

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> object:
        """A tangent for each output, from one for each argument. Without it, forward mode transposes `backward`."""
        raise NotImplementedError("this subclass of autograd.Function does not define jvp")

    @classmethod
    def apply(cls, *args: object, **kwargs: object) -> Any:
        """Run `forward`, and record the call so that `backward` is its derivative."""
        takes_ctx = cls.setup_context is Function.setup_context
        if kwargs or not takes_ctx:
            args = _by_position(cls, takes_ctx, args, kwargs)
        ctx = FunctionCtx()
        ctx.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        with setting(grad_enabled=False):
            returned = followed(cls.forward)(ctx, *args) if takes_ctx else followed(cls.forward)(*args)
            if not takes_ctx:
                followed(cls.setup_context)(ctx, args, returned)
        for tensor in ctx._dirty:
            # `forward` may have written through NumPy, which no counter sees.
            _dense(tensor)._storage.version += 1
        # A graph may be differentiated later even if its example needs no gradient.
        is_recorded = any(ctx.needs_input_grad) or (
            builds_program() and not _keeps_python() and any(map(_is_inexact, args))
        )
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        if state.grad_enabled and is_recorded:
            _record(cls, ctx, args, outputs)
        else:
            outputs = [x.detach() if _is_inexact(x) and _position(x, ctx._dirty) is None else x for x in outputs]
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


class _NotTwice(Function):
    """The gradients that a `once_differentiable` method gave, as a function of those that it was given."""

    @staticmethod
    def forward(ctx: FunctionCtx, compute: Callable[[], object], *dependencies: object) -> object:
        return compute()

    @staticmethod
    def backward(ctx: FunctionCtx, *grad_outputs: Tensor) -> NoReturn:
        raise RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")


def once_differentiable(backward: Callable[..., object]) -> Callable[..., object]:
    """Mark a `backward` that autograd cannot follow, so that a second derivative raises instead of being wrong."""

    @functools.wraps(backward)
    def guarded(ctx: FunctionCtx, *grads: Tensor | None) -> object:
        return _NotTwice.apply(lambda: followed(backward)(ctx, *grads), *grads, *ctx.saved_tensors)

    return guarded
