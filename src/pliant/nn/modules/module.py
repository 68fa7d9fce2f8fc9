"""`Module`: a function with parameters, buffers and submodules."""

from __future__ import annotations

import builtins
import functools
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import pliant
from pliant.autograd.grad_mode import no_grad
from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.nn.modules.hooks import HookHandle, Hooks
from pliant.nn.modules.state_loading import EXTRA_STATE, IncompatibleKeys, load_state, planned_writes
from pliant.nn.parameter import Buffer, Parameter
from pliant.ops.conversion import target_of
from pliant.ops.placing import device_type
from pliant.ops.types import DeviceLike


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """The base of all layers and models. Assign parameters and submodules to attributes, and define `forward`."""

    training: bool
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: frozenset[str]
    _hooks_around_calls: Hooks
    # What `_load_from_state_dict` is told about the class that saved a state dict.
    _version: int = 1
    # Entries that a state dict may lack.
    _optional_state: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        vars(self).update({registry: {} for registry in _REGISTRIES})
        vars(self).update(training=True, _non_persistent_buffers_set=frozenset(), _hooks_around_calls=Hooks())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call computes. Call the module itself, not this, so that hooks run."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method; define one")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward, hooks = self.forward, self._hooks_around_calls
        return hooks.call(self, forward, args, kwargs) if hooks else forward(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Replace this module's `forward` with its compiled form. Takes the keywords of `pliant.compile`."""
        vars(self)["forward"] = pliant.compile(self.forward, *args, **kwargs)

    # Attributes

    def __getattr__(self, name: str) -> Any:
        attributes = vars(self)
        for registry in _REGISTRIES:
            if name in attributes.get(registry, ()):
                return attributes[registry][name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        known = self._registry_of(name)
        # A plain tensor is a buffer only under a name that is one already.
        is_registered = isinstance(value, Parameter | Module | Buffer)
        if known is None and not is_registered:
            super().__setattr__(name, value)
            return
        registry = next(
            each for each, kind in _REGISTRIES.items() if each == known or (is_registered and isinstance(value, kind))
        )
        if registry != known and (known or name in vars(self)):
            delattr(self, name)
        self._set_registered(registry, name, value)
        if isinstance(value, Buffer):
            self._set_persistence(name, value.persistent)

    def __delattr__(self, name: str) -> None:
        if (registry := self._registry_of(name)) is None:
            super().__delattr__(name)
        else:
            del vars(self)[registry][name]
            self._set_persistence(name, True)

    def __dir__(self) -> list[str]:
        names = (*super().__dir__(), *self._parameters, *self._buffers, *self._modules)
        return sorted(name for name in names if not name[0].isdigit())

    def _registry_of(self, name: str) -> str | None:
        attributes = vars(self)
        return next((registry for registry in _REGISTRIES if name in attributes.get(registry, ())), None)

    def _set_registered(self, registry: str, name: str, value: Any) -> None:
        owner, kind = type(self).__name__, _REGISTRIES[registry]
        if registry not in vars(self):
            raise AttributeError(f"{owner}: cannot assign {name!r} before Module.__init__(); call super().__init__()")
        if not isinstance(name, str):
            raise TypeError(f"{owner}: the name of a {kind.__name__} must be a string, not {name!r}")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{owner}: {name!r} must be a {kind.__name__} or None, not a {type(value).__name__}")
        if not name or "." in name:
            raise KeyError(f"{owner}: the name of a {kind.__name__} cannot be empty or contain a dot, as {name!r} does")
        if name not in vars(self)[registry] and kind is not Module and hasattr(self, name):
            raise KeyError(f"{owner}: attribute {name!r} already exists; delete it first, or choose another name")
        vars(self)[registry][name] = value

    def _set_persistence(self, name: str, persistent: bool) -> None:
        if persistent == (name in self._non_persistent_buffers_set):
            self._non_persistent_buffers_set ^= {name}

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter. `None` reserves the name, and is left out of the state dict."""
        self._set_registered("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. It is in the state dict if it is `persistent`."""
        self._set_registered("_buffers", name, tensor)
        self._set_persistence(name, persistent)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule."""
        if isinstance(name, str) and self._registry_of(name) != "_modules" and hasattr(self, name):
            raise KeyError(f"{type(self).__name__}: attribute {name!r} already exists; choose another name")
        self._set_registered("_modules", name, module)

    register_module = add_module

    def _find_by_dotted_name(self, target: str, kind: builtins.type) -> Any:
        found: Any = functools.reduce(getattr, target.split("."), self) if target else self
        if not isinstance(found, kind):
            raise AttributeError(
                f"{type(self).__name__}: {target!r} is a {type(found).__name__}, not a {kind.__name__}"
            )
        return found

    def get_submodule(self, target: str) -> Module:
        """The submodule with a dotted name."""
        return self._find_by_dotted_name(target, Module)

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Replace the submodule with a dotted name. Unless `strict`, it may be a new one."""
        path, _, name = target.rpartition(".")
        if strict:
            self.get_submodule(target)
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with a dotted name."""
        return self._find_by_dotted_name(target, Parameter)

    def get_buffer(self, target: str) -> Any:
        """The buffer with a dotted name."""
        path, _, name = target.rpartition(".")
        buffers = self.get_submodule(path)._buffers
        if name not in buffers:
            raise AttributeError(f"{type(self).__name__}: {target!r} is not a buffer; register it with register_buffer")
        return buffers[name]

    # Walking the tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each direct submodule, once, with its name."""
        seen = {id(None)}
        for name, module in self._modules.items():
            if id(module) not in seen:
                seen.add(id(module))
                yield name, module

    def children(self) -> Iterator[Module]:
        """Each direct submodule, once."""
        return (module for _, module in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, with their dotted names. Those in `memo` are skipped."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, module in self._modules.items():
            if module is not None:
                yield from module.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        """This module and all below it."""
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def _named_tensors(self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[Any]:
        seen = {id(None)}
        for path, module in self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]:
            for name, tensor in getattr(module, registry).items():
                if id(tensor) not in seen:
                    if remove_duplicate:
                        seen.add(id(tensor))
                    yield _joined(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, with their dotted names."""
        return self._named_tensors("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once even if it is shared."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, with their dotted names."""
        return self._named_tensors("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once even if it is shared."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module below this one, children first, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes, gradients and dtypes

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode, or in evaluation mode."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradient of every parameter, or replace it with zeros."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().zero_()

    @no_grad()
    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. Parameters keep their identity, since optimizers hold them."""
        for parameter in self.parameters(recurse):
            converted, gradient = convert(parameter), parameter.grad
            if converted is not parameter:
                parameter.data = converted
                parameter.grad = None if gradient is None else convert(gradient)
        buffers = {id(buffer): (buffer, convert(buffer)) for buffer in self.buffers(recurse)}
        for module in self.modules() if recurse else [self]:
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if buffers[id(buffer)][1] is not buffer:
                    setattr(module, name, buffers[id(buffer)][1])
        return self

    def to(self, *target: Any, memory_format: Any = None, **keywords: Any) -> Self:
        """Move parameters and buffers, and convert the inexact ones, in place. Takes what `Tensor.to` takes."""
        device, dtype, _ = target_of(*target, **keywords)
        device_type("Module.to", device)
        if dtype is not None and not dtype.is_inexact:
            raise TypeError(f"Module.to: expected a floating-point or complex dtype, not {dtype}")
        return self._apply(lambda x: x.to(device=device, dtype=dtype if x.dtype.is_inexact else None))

    def to_empty(self, *, device: DeviceLike, recurse: bool = True) -> Self:
        """Give the parameters and buffers fresh memory on `device`, as a module on the meta device needs."""
        return self._apply(lambda tensor: pliant.empty_like(tensor, device=device), recurse)

    def type(self, dst_type: Any) -> Self:
        """Convert every parameter and buffer, also those of integers, to a dtype or a tensor type."""
        return self._apply(lambda tensor: tensor.type(dst_type))

    def _to_real(self, dtype: dtypes.DType) -> Self:
        return self._apply(lambda tensor: tensor.to(dtype) if tensor.dtype.is_floating_point else tensor)

    def float(self) -> Self:
        """Convert real floating-point parameters and buffers to float32."""
        return self._to_real(dtypes.float32)

    def double(self) -> Self:
        """Convert real floating-point parameters and buffers to float64."""
        return self._to_real(dtypes.float64)

    def half(self) -> Self:
        """Convert real floating-point parameters and buffers to float16."""
        return self._to_real(dtypes.float16)

    def bfloat16(self) -> Self:
        """Convert real floating-point parameters and buffers to bfloat16."""
        return self._to_real(dtypes.bfloat16)

    def cpu(self) -> Self:
        """Move parameters and buffers to the CPU."""
        return self.to("cpu")

    def cuda(self, device: DeviceLike = None) -> Self:
        """Move parameters and buffers to the GPU."""
        return self.to("cuda" if device is None else device)

    def share_memory(self) -> Self:
        """Move the parameters and buffers to memory that processes started later by `multiprocessing` share.

        A process gets them by a fork or among its arguments. Sending one through a queue or a pipe raises.
        """
        for tensor in (*self.parameters(), *self.buffers()):
            tensor.share_memory_()
        return self

    # Hooks

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args)` before `forward`. It may return new arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and may return a new pair of the two.
        """
        return HookHandle(self, "before", hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> HookHandle:
        """Call `hook(module, args, output)` after `forward`. It may return a new output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. With `always_call` it runs after an error too.
        """
        return HookHandle(self, "after", hook, prepend, with_kwargs, always_call)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_output)` when the outputs' gradients arrive. It may return new ones."""
        return HookHandle(self, "before_backward", hook, prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_input, grad_output)` when the inputs' gradients are known. It may return new ones."""
        return HookHandle(self, "after_backward", hook, prepend)

    def register_backward_hook(self, hook: Callable[..., object]) -> HookHandle:
        """`register_full_backward_hook`. PyTorch's sees only the last op of a call, but programs mean all of it."""
        return self.register_full_backward_hook(hook)

    # State dicts

    def _persistent_tensors(self) -> dict[str, Tensor]:
        tensors = {**self._parameters, **self._buffers}
        skipped = self._non_persistent_buffers_set
        return {name: tensor for name, tensor in tensors.items() if tensor is not None and name not in skipped}

    def register_state_dict_pre_hook(self, hook: Callable[..., object]) -> HookHandle:
        """Call `hook(module, prefix, keep_vars)` before `state_dict` reads this module."""
        return HookHandle(self, "before_saving", hook, False)

    def register_state_dict_post_hook(self, hook: Callable[..., object]) -> HookHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` after `state_dict` has read this module's tree."""
        return HookHandle(self, "after_saving", hook, False)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Callable[..., object]) -> HookHandle:
        """Call `hook` with the module and the arguments of `_load_from_state_dict`, before this module is loaded."""
        return HookHandle(self, "before_loading", hook, False)

    def _register_load_state_dict_pre_hook(self, hook: Callable[..., object], with_module: bool = False) -> HookHandle:
        return HookHandle(self, "before_loading" if with_module else "before_loading_without_module", hook, False)

    def register_load_state_dict_post_hook(self, hook: Callable[..., object]) -> HookHandle:
        """Call `hook(module, incompatible_keys)` after this module's tree is loaded. It may change those lists."""
        return HookHandle(self, "after_loading", hook, False)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Add the state of this module itself, without its submodules. A subclass may extend this."""
        for name, tensor in self._persistent_tensors().items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if hasattr(self, "get_extra_state"):
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """The parameters and persistent buffers by dotted name. They share memory with the module's own."""
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] = metadata
        for hook in self._hooks_around_calls.at("before_saving"):
            hook.function(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, module in self._modules.items():
            if module is not None:
                module.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in self._hooks_around_calls.at("after_saving"):
            replaced = hook.function(self, destination, prefix, metadata)
            destination = destination if replaced is None else replaced
        return destination

    def _adapts_loaded_state(self) -> bool:
        """Whether loading this module runs code of its own."""
        is_overridden = getattr(self._load_from_state_dict, "__func__", None) is not Module._load_from_state_dict
        return is_overridden or any(hook.moment.startswith("before_loading") for hook in self._hooks_around_calls)

    @no_grad()
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load the state of this module itself, without its submodules. A subclass may extend this."""
        arguments = state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        for hook in self._hooks_around_calls:
            if hook.moment.startswith("before_loading"):
                hook.function(*((self, *arguments) if hook.moment == "before_loading" else arguments))
        keys = IncompatibleKeys(missing_keys, unexpected_keys) if strict else IncompatibleKeys([], [])
        assign = local_metadata.get("assign_to_params_buffers", False)
        for write in planned_writes(self, state_dict, prefix, assign, keys, error_msgs):
            write()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy in the tensors of `state_dict`, or with `assign` adopt them. If any does not fit, none is loaded.

        With `strict`, the keys must be exactly those of `state_dict()`. What a loading hook or an override of
        `_load_from_state_dict` may read is loaded before that runs, whether or not the rest fits.
        """
        return load_state(self, state_dict, strict, assign)

    # Printing

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """What `repr` shows about this module besides its submodules."""
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        if len(lines) <= 1 and not self._modules:
            return f"{self._get_name()}({''.join(lines)})"
        lines += (f"({name}): {module!r}" for name, module in self._modules.items())
        return "{}(\n{}\n)".format(self._get_name(), textwrap.indent("\n".join(lines), "  "))


# Where a module keeps each kind of attribute. A name can move to an earlier registry, but never to a later one.
_REGISTRIES: dict[str, type] = {"_parameters": Parameter, "_modules": Module, "_buffers": Tensor}
