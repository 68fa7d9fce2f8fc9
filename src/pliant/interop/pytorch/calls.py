"""What a call of one of PyTorch's functions means in a trace. For most it is Pliant's op of the same name."""

from __future__ import annotations

import importlib
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

import pliant
from pliant.capture.dialects import MissingOp
from pliant.capture.log.values import Unsupported
from pliant.capture.models import pure
from pliant.capture.origins import Origin, name_of
from pliant.capture.structures import MISSING
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.interop.pytorch import followed, libraries, ops

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

# Each takes the machine, and then the call's arguments, which may be lazy.
Model = Callable[..., object]

# Where both libraries keep their ops. For a function that is in several, the last counts.
_NAMESPACES = ("special", "fft", "linalg", "", "nn.functional")
# Pliant has these too, but they are about the state of one library.
_STATEFUL = """
    manual_seed seed initial_seed get_rng_state set_rng_state get_num_threads set_num_threads compile save load
    from_dlpack to_dlpack set_printoptions set_default_dtype set_default_device set_default_tensor_type
    use_deterministic_algorithms set_num_interop_threads set_flush_denormal set_float32_matmul_precision
"""
# What only PyTorch's autograd or memory could tell or do.
_PYTORCHS_OWN = """
    backward grad grad_fn is_leaf register_hook register_post_accumulate_grad_hook retain_grad retains_grad data_ptr
    storage untyped_storage _version _base share_memory_ is_shared is_inference as_subclass
"""
_REFUSED_ATTRIBUTES = frozenset(_PYTORCHS_OWN.split())


def _calling(function: object) -> Model:
    return lambda machine, /, *args, **kwargs: machine.call(function, *args, **kwargs)


def _answering(answer: object) -> Model:
    return lambda machine, /, *args, **kwargs: answer


def _asked_before_each_call(function: Callable[..., object]) -> Model:
    def model(machine: Machine, /, *args: object) -> object:
        if (derived := pure.derive(machine, function, *args)) is None:
            raise Unsupported(f"it gives {name_of(function)} something that is not known before the call")
        return derived

    return model


def _set_grad_enabled(machine: Machine, mode: object) -> None:
    state.grad_enabled = machine.decide(machine.truth(mode))


def _apply_function(machine: Machine, kind: Any, /, *args: object, **kwargs: object) -> object:
    """`torch.autograd.Function.apply`."""
    values = map(machine.use, (*args, *kwargs.values()))
    if state.grad_enabled and any(isinstance(value, Tensor) and value.requires_grad for value in values):
        raise Unsupported(f"it needs the derivative of {name_of(machine.use(kind))}, a torch.autograd.Function")
    return machine.call(followed.forward_of, kind, args, machine.heap.made(dict(kwargs)))


def _type_name(machine: Machine, tensor: object, /, *args: object, **kwargs: object) -> object:
    result = machine.bridge.call(Tensor.type, (tensor, *args), kwargs)
    return result.replace("pliant", "torch") if isinstance(result, str) else result


def _differentiate(machine: Machine, /, *args: object, **kwargs: object) -> object:
    raise Unsupported("it runs a backward pass, which is for PyTorch's engine to do")


def _special_models() -> dict[object, Model]:
    internals, compiler = torch._C, torch.compiler
    answers = {
        # Libraries ask this to keep away from what a compiler cannot follow.
        **dict.fromkeys((compiler.is_compiling, compiler.is_dynamo_compiling), True),
        # A program does not run while any of these holds.
        **dict.fromkeys((internals._get_tracing_state, internals._log_api_usage_once), None),
        **dict.fromkeys((internals._is_tracing, internals._are_functorch_transforms_active), False),
        **dict.fromkeys((internals._has_torch_function, internals._has_torch_function_unary), False),
        **dict.fromkeys((internals._has_torch_function_variadic, torch.cuda.is_current_stream_capturing), False),
        # PyTorch's fused kernels for whole layers are of no use here.
        torch.backends.mha.get_fastpath_enabled: False,
    }
    questions = (
        *(torch.cuda.is_available, torch.backends.mps.is_available, torch.get_num_threads),
        *(torch.is_inference_mode_enabled, torch.are_deterministic_algorithms_enabled),
        *(torch.distributed.is_available, torch.get_float32_matmul_precision),
    )
    replacements = {
        torch.autocast.__init__: followed.make_autocast,
        torch.autocast.__enter__: followed.enter_autocast,
        torch.autocast.__exit__: followed.leave_autocast,
        internals._InferenceMode: pliant.inference_mode,
        **dict.fromkeys((torch.nn.attention.sdpa_kernel, torch.backends.cudnn.flags), followed.no_effect),
        importlib.import_module("torch.utils.checkpoint").checkpoint: pliant.utils.checkpoint.checkpoint,
        torch.get_default_device: pliant.get_default_device,
        torch.is_autocast_enabled: pliant.is_autocast_enabled,
        torch.is_autocast_cpu_enabled: pliant.is_autocast_cpu_enabled,
        torch.get_autocast_dtype: pliant.get_autocast_dtype,
        torch.is_grad_enabled: pliant.is_grad_enabled,
        torch.nn.RNNBase._update_flat_weights: followed.update_flat_weights,
        torch.nn.RNNBase.flatten_parameters: followed.no_effect,
        **dict.fromkeys((torch._check, torch._assert, torch._check_tensor_all, torch._assert_async), followed.check),
        **dict.fromkeys((torch._check_with, torch._check_tensor_all_with), followed.check_with),
        **{getattr(torch, name): getattr(ops, name) for name in ops.__all__},
        **{torch.sym_int: int, torch.sym_float: float, torch._grouped_mm: ops.grouped_mm},
        torch.nn.functional.grouped_mm: ops.grouped_mm,
    }
    return {
        **{function: _answering(answer) for function, answer in answers.items()},
        **{function: _asked_before_each_call(function) for function in questions},
        **{function: _calling(replacement) for function, replacement in replacements.items()},
        **dict.fromkeys((torch.autograd.grad, torch.autograd.backward, Tensor.backward), _differentiate),
        internals._set_grad_enabled: _set_grad_enabled,
        vars(torch.autograd.Function)["apply"].__func__: _apply_function,
        Tensor.type: _type_name,
    }


# By identity, as not everything that is called has a hash. Each entry keeps its function alive.
_MODELS = {id(function): (function, model) for function, model in _special_models().items()}


def _functions() -> dict[int, tuple[object, str, str]]:
    """Each of PyTorch's ops, with its namespace and its name."""
    found: dict[int, tuple[object, str, str]] = {}
    kinds = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
    spaces = {
        "Tensor": {**vars(torch._C.TensorBase), **vars(torch.Tensor)},
        **{path: vars(importlib.import_module(f"torch.{path}".rstrip("."))) for path in _NAMESPACES},
    }
    hidden = {name: getattr(torch._C._VariableFunctions, name) for name in dir(torch._C._VariableFunctions)}
    for path, members in (("", hidden), *spaces.items()):
        for name, member in members.items():
            is_new = id(member) not in found or _own(path, name) is not None
            if type(member) in kinds and _is_pytorchs(member) and name not in _STATEFUL.split() and is_new:
                found[id(member)] = member, path, name
    return found


def _is_pytorchs(function: object) -> bool:
    return str(getattr(getattr(function, "__objclass__", function), "__module__", "")).startswith("torch")


def _own(path: str, name: str) -> object:
    """Pliant's op of a name, or `None`."""
    if path == "Tensor":
        return None if name in _REFUSED_ATTRIBUTES else getattr(Tensor, name, None)
    namespace = importlib.import_module(f"pliant.{path}".rstrip("."))
    return getattr(namespace, name) if name in namespace.__all__ else None


_FUNCTIONS = _functions()


def call(machine: Machine, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """The result of a call of one of PyTorch's functions, or `MISSING` for any other."""
    if (special := _MODELS.get(id(function))) is not None:
        return special[1](machine, *args, **kwargs)
    if (known := _FUNCTIONS.get(id(function))) is not None:
        return _call_op(machine, *known, args, kwargs)
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        pure.fix(machine, function)
        library, name = str(function).split(".")[:2]
        own = libraries.OPERATORS.get((library, name))
        if own is None:
            raise MissingOp(f"torch.ops.{function}")
        return machine.call(own, *args, **kwargs)
    return libraries.call(machine, function, args, kwargs)


def _call_op(
    machine: Machine, function: Any, path: str, name: str, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    if (own := _own(path, name)) is not None:
        return machine.call(own, *args, **kwargs)
    if type(function) is types.FunctionType:
        return machine.interpret(function, Origin.LIBRARY, args, kwargs)
    if not _is_op(name):
        return MISSING
    raise MissingOp(".".join(filter(None, ("torch", path, name))))


def _is_op(name: str) -> bool:
    """Whether a function that is written in C computes on tensors, as opposed to changing a setting."""
    return not name.startswith(("set_", "get_", "is_", "_is_", "_set_")) and name not in _REFUSED_ATTRIBUTES


def attribute(machine: Machine, tensor: Tensor, name: str) -> object:
    """An attribute of a tensor that is not simply that of Pliant's, or `MISSING`."""
    if name in _REFUSED_ATTRIBUTES:
        raise Unsupported(f"it uses .{name} of a tensor, which only PyTorch has the state for")
    if name == "is_nested":
        return False
    if not hasattr(Tensor, name) and hasattr(torch.Tensor, name):
        if callable(member := inspect.getattr_static(torch.Tensor, name)):
            return types.MethodType(member, tensor)
        if name.startswith("is_"):
            # It asks for a device or a layout, and a tensor of such a kind has no twin.
            return False
        raise MissingOp(f"torch.Tensor.{name}")
    return MISSING
