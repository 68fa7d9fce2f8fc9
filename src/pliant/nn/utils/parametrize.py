"""Make a module compute one of its tensors from others, each time that it is read."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import SupportsIndex, TypeVar

from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.nn.modules.container import ModuleDict, ModuleList
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "transfer_parametrizations_and_params",
    "type_before_parametrizations",
]

Model = TypeVar("Model", bound=Module)


class _Cache(threading.local):
    values: dict[Module, Tensor] | None = None


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within this block, each parametrized tensor is computed only when it is first read."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


@no_grad()
def _assign(target: Tensor, value: object) -> None:
    """Give `target` the elements and the shape of `value`. It stays the object that optimizers hold."""
    if not isinstance(value, Tensor) or value.dtype is not target.dtype:
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"parametrize: right_inverse must give a tensor of {target.dtype}, not {found}")
    if value.shape == target.shape:
        target.copy_(value)
    else:
        target.data = value.detach().clone()


def _expect_like(value: object, model: Tensor, source: str) -> None:
    if not isinstance(value, Tensor) or (value.dtype, value.shape) != (model.dtype, model.shape):
        found = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"register_parametrization: {source} must give a {model.dtype} tensor of shape {tuple(model.shape)}, not "
            f"{found}; pass unsafe=True if that is meant"
        )


@no_grad()
def _inverse_or_same(parametrization: Module, value: Tensor | Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    with contextlib.suppress(NotImplementedError):
        return parametrization.right_inverse(value) if hasattr(parametrization, "right_inverse") else value
    return value


class ParametrizationList(ModuleList):
    """The chain of modules that computes a tensor from `original`, or from `original0`, `original1` and so on."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("ParametrizationList: expected at least one module")
        super().__init__(modules)
        self.unsafe = unsafe
        model = original.detach()
        sources: Tensor | Sequence[Tensor] = original
        for module in reversed(modules):
            sources = _inverse_or_same(module, sources)
        self.is_tensor = not isinstance(sources, Sequence)
        self.ntensors = len(sources) if isinstance(sources, Sequence) else 1
        if isinstance(sources, Sequence):
            for position, source in enumerate(sources):
                if not isinstance(source, Tensor):
                    raise ValueError(f"parametrize: right_inverse must give tensors, not a {type(source).__name__}")
                source = Parameter(source) if isinstance(original, Parameter) else source.detach()
                _register(self, f"original{position}", source.requires_grad_(original.requires_grad))
        else:
            _assign(original, sources)
            _register(self, "original", original)
        if not unsafe:
            _expect_like(self(), model, "the parametrization")

    def _originals(self) -> list[Tensor]:
        return [self.original] if self.is_tensor else [getattr(self, f"original{i}") for i in range(self.ntensors)]

    def forward(self) -> Tensor:
        values = self._originals()
        for module in self:
            values = [module(*values)]
        return values[0]

    @no_grad()
    def right_inverse(self, value: Tensor) -> None:
        """Change the originals so that the chain gives `value`."""
        sources: Tensor | Sequence[Tensor] = value
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(f"parametrize: to assign the tensor, {type(module).__name__} needs a right_inverse")
            sources = module.right_inverse(sources)
        listed = sources if isinstance(sources, Sequence) else [sources]
        if len(listed) != self.ntensors:
            raise ValueError(f"parametrize: right_inverse must give {self.ntensors} tensors, not {len(listed)}")
        for original, source in zip(self._originals(), listed):
            _assign(original, source)


def _computed(name: str) -> property:
    def read(module: Module) -> Tensor:
        chain, values = module.parametrizations[name], _cache.values
        if values is None:
            return chain()
        if chain not in values:
            values[chain] = chain()
        return values[chain]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


@functools.cache
def _parametrized_class(plain: type, names: frozenset[str]) -> type[Module]:
    """The subclass in which `names` are computed. It never changes, so copies of a module may share it."""

    def reduce(module: Module, protocol: SupportsIndex) -> tuple[object, ...]:
        return _blank, (plain, tuple(names)), module.__getstate__()

    members = {"__module__": plain.__module__, "__reduce_ex__": reduce, **{name: _computed(name) for name in names}}
    return type(f"Parametrized{plain.__name__}", (plain,), members) if names else plain


def _blank(plain: type, names: Sequence[str]) -> Module:
    return object.__new__(_parametrized_class(plain, frozenset(names)))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether `module` computes the tensor of that name, or without a name any tensor."""
    chains = getattr(module, "parametrizations", None)
    return isinstance(chains, ModuleDict) and (len(chains) > 0 if tensor_name is None else tensor_name in chains)


def type_before_parametrizations(module: Module) -> type:
    """The class that `module` had before it was parametrized."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(
    module: Model, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Model:
    """From now on, reading the parameter or buffer `tensor_name` of `module` gives `parametrization` of it.

    Its `right_inverse`, if it has one, makes the first original and serves assignments; it may give several tensors.
    Unless `unsafe`, the result must have the tensor's shape and dtype.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            present = getattr(module, tensor_name)
            _expect_like(result := parametrization(present), present, "the parametrization")
            _expect_like(_inverse_or_same(parametrization, result), present, "right_inverse")
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    if (module._parameters | module._buffers).get(tensor_name) is None:
        raise ValueError(f"register_parametrization: the module has no parameter or buffer {tensor_name!r}")
    plain = type_before_parametrizations(module)
    chain = ParametrizationList([parametrization], getattr(module, tensor_name), unsafe).train(module.training)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = chain
    module.__class__ = _parametrized_class(plain, frozenset(module.parametrizations))  # type: ignore[assignment]
    return module


def remove_parametrizations(module: Model, tensor_name: str, leave_parametrized: bool = True) -> Model:
    """Make `tensor_name` a plain tensor again, with its computed value, or else with that of its one original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"remove_parametrizations: {tensor_name!r} of {type(module).__name__} is not parametrized")
    chain, plain = module.parametrizations[tensor_name], type_before_parametrizations(module)
    tensor = chain._originals()[0]
    if not (chain.is_tensor or leave_parametrized):
        raise ValueError(f"remove_parametrizations: {tensor_name!r} has several originals; leave it parametrized")
    if not chain.is_tensor:
        tensor = Parameter(chain(), tensor.requires_grad) if isinstance(tensor, Parameter) else chain().detach()
    elif leave_parametrized:
        tensor.data = chain().detach()
    del module.parametrizations[tensor_name]
    module.__class__ = _parametrized_class(plain, frozenset(module.parametrizations))  # type: ignore[assignment]
    if not is_parametrized(module):
        del module.parametrizations
    _register(module, tensor_name, tensor)
    return module


def transfer_parametrizations_and_params(
    from_module: Module, to_module: Model, tensor_name: str | None = None
) -> Model:
    """Make `to_module` share the parametrizations of `from_module`, and their originals, for one tensor or for all."""
    names = from_module.parametrizations if is_parametrized(from_module) else ()
    for name in names if tensor_name is None or not names else [tensor_name]:
        chain = from_module.parametrizations[name]
        if not hasattr(to_module, name):
            setattr(to_module, name, Parameter(chain()))
        for parametrization in chain:
            register_parametrization(to_module, name, parametrization, unsafe=chain.unsafe)
        for original, tensor in chain._persistent_tensors().items():
            setattr(to_module.parametrizations[name], original, tensor)
    return to_module
