"""The older way to parametrize a weight: a hook computes it before each call, and leaves it in a plain attribute."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter


class WeightHook:
    """Computes the attribute `name` of a module from the tensors whose names add a suffix to that."""

    op: ClassVar[str]

    def __init__(self, name: str) -> None:
        self.name = name

    def compute_weight(self, module: Module) -> Tensor:
        """The weight, from its sources as they are."""
        raise NotImplementedError

    def __call__(self, module: Module, inputs: tuple[object, ...]) -> None:
        setattr(module, self.name, self.compute_weight(module))

    @classmethod
    def parameter_of(cls, module: Module, name: str) -> Parameter:
        """The parameter that such a hook would replace."""
        if cls._find(module, name) is not None:
            raise RuntimeError(f"{cls.op}: it has been applied to {name!r} of this {type(module).__name__} already")
        return module.get_parameter(name)

    @classmethod
    def _find(cls, module: Module, name: str) -> WeightHook | None:
        functions = (hook.function for hook in module._hooks_around_calls)
        return next((each for each in functions if isinstance(each, cls) and each.name == name), None)

    def install(self, module: Module, sources: Mapping[str, Tensor]) -> None:
        """Replace the parameter with `sources`, by suffix. Those that are not parameters become buffers."""
        delattr(module, self.name)
        for suffix, tensor in sources.items():
            if isinstance(tensor, Parameter):
                module.register_parameter(self.name + suffix, tensor)
            else:
                module.register_buffer(self.name + suffix, tensor)
        self._suffixes = tuple(sources)
        self._handle = module.register_forward_pre_hook(self)

    @classmethod
    @no_grad()
    def uninstall(cls, module: Module, name: str) -> None:
        """Make the weight a parameter again, with its present value."""
        hook = cls._find(module, name)
        if hook is None:
            raise ValueError(f"remove_{cls.op}: {cls.op} has not been applied to {name!r} of {type(module).__name__}")
        weight, original = hook.compute_weight(module), getattr(module, f"{name}_orig", None)
        hook._handle.remove()
        for suffix in ("", *hook._suffixes):
            delattr(module, name + suffix)
        # An optimizer that holds the original goes on training it.
        module.register_parameter(name, Parameter(weight) if original is None else original.copy_(weight))
