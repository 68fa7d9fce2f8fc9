"""Functions that run around a module's forward and backward passes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pliant import autograd
from pliant.core.state import state
from pliant.core.tensor import Tensor

if TYPE_CHECKING:
    from pliant.nn.modules.module import Module

_BACKWARD_MOMENTS = ("before_backward", "after_backward")


class Hook(NamedTuple):
    """A registered function, and when and how it is called."""

    identity: object
    moment: str  # "before" or "after" the forward pass, or one of `_BACKWARD_MOMENTS`
    function: Callable[..., Any]
    with_kwargs: bool
    always_call: bool


class Hooks(tuple[Hook, ...]):
    """A module's hooks, in calling order. It is replaced and never changed, so compiled code watches one attribute."""

    __slots__ = ()

    def at(self, moment: str) -> Iterator[Hook]:
        """The hooks of one moment."""
        return (hook for hook in self if hook.moment == moment)

    def call(self, module: Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the module's `forward` amid these hooks."""
        output = None
        pending = list(self.at("after"))
        try:
            for hook in self.at("before"):
                result = hook.function(module, args, kwargs) if hook.with_kwargs else hook.function(module, args)
                if result is not None:
                    args, kwargs = result if hook.with_kwargs else (_as_tuple(result), kwargs)
            backward = _Backward(module, self)
            args = backward.watch_inputs(args)
            output = forward(*args, **kwargs)
            while pending:
                output = _after(pending.pop(0), module, args, kwargs, output)
            return backward.watch_outputs(output)
        except Exception:
            for hook in pending:
                if hook.always_call:
                    # The first error is the one that explains what went wrong.
                    with contextlib.suppress(Exception):
                        _after(hook, module, args, kwargs, output)
            raise


class HookHandle:
    """Registers a hook, which lasts until `remove()` or the end of a `with` block."""

    def __init__(
        self,
        module: Module,
        moment: str,
        function: Callable[..., Any],
        prepend: bool,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> None:
        self._module = module
        self._identity = object()
        hook = Hook(self._identity, moment, function, with_kwargs, always_call)
        others = module._hooks_around_calls
        module._hooks_around_calls = Hooks((hook, *others) if prepend else (*others, hook))

    @property
    def id(self) -> int:
        """A number that no other hook has while this one lasts."""
        return id(self._identity)

    def remove(self) -> None:
        """Stop calling the hook."""
        self._module._hooks_around_calls = Hooks(
            hook for hook in self._module._hooks_around_calls if hook.identity is not self._identity
        )

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _after(hook: Hook, module: Module, args: Any, kwargs: Any, output: Any) -> Any:
    result = hook.function(module, args, kwargs, output) if hook.with_kwargs else hook.function(module, args, output)
    return output if result is None else result


class Intercept(autograd.Function):
    """Copies of some of `count` values, at `places`, whose gradients pass together through `handle`."""

    @staticmethod
    def forward(context: Any, handle: object, places: list[int], count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.handle, context.places, context.count = handle, places, count
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        by_place = dict(zip(context.places, grads))
        replaced = context.handle(tuple(by_place.get(place) for place in range(context.count)))
        return None, None, None, *(replaced[place] for place in context.places)


def _intercept(values: Sequence[Any], handle: Callable[[tuple[Any, ...]], Sequence[Any]]) -> tuple[Any, ...] | None:
    """`values`, with their gradients passing together through `handle`, or `None` if none of them has a gradient."""
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad]
    if not places:
        return None

    watched = dict(zip(places, Intercept.apply(handle, places, len(values), *(values[place] for place in places))))
    return tuple(watched.get(place, value) for place, value in enumerate(values))


class _Backward:
    """The backward hooks of one call."""

    def __init__(self, module: Module, hooks: Hooks) -> None:
        self.module = module
        self.hooks = hooks
        self.is_active = state.grad_enabled and any(hook.moment in _BACKWARD_MOMENTS for hook in hooks)
        self.grad_output: tuple[Any, ...] = ()
        # Set when no input has a gradient: then the hooks that wait for those run along with the outputs' hooks.
        self.absent_grad_input: tuple[None, ...] | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        watched = _intercept(args, self._at_inputs) if self.is_active else args
        if watched is None:
            self.absent_grad_input = (None,) * len(args)
        return args if watched is None else watched

    def watch_outputs(self, output: Any) -> Any:
        watched = _intercept(_as_tuple(output), self._at_outputs) if self.is_active else None
        if watched is None:
            return output
        return getattr(type(output), "_make", tuple)(watched) if isinstance(output, tuple) else watched[0]

    def _run(self, moment: str, grads: tuple[Any, ...], *context: Any) -> tuple[Any, ...]:
        for hook in self.hooks.at(moment):
            result = hook.function(self.module, grads, *context)
            if result is not None and len(result) != len(grads):
                raise RuntimeError(f"a backward hook returned {len(result)} gradients, but was given {len(grads)}")
            grads = grads if result is None else tuple(result)
        return grads

    def _at_outputs(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        self.grad_output = self._run("before_backward", grads)
        if self.absent_grad_input is not None:
            self._at_inputs(self.absent_grad_input)
        return self.grad_output

    def _at_inputs(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.grad_output and any(self.hooks.at("after_backward")):
            raise RuntimeError(
                f"a backward hook of {type(self.module).__name__} cannot be given grad_output: that needs outputs that "
                "are a tensor or a tuple"
            )
        return self._run("after_backward", grads, self.grad_output)
