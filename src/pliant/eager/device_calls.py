"""The call of an op that is given tensors on the GPU.

Primitives take operands from either device, since ops make small tensors of their own on the host, and jagged tensors
may keep their offsets there. So it is here, at the outermost op, that mixing devices is refused, and that results are
taken to the device of the arguments.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import ParamSpec, TypeVar

from pliant.core import arrays
from pliant.core.devices import is_meta, is_on_gpu
from pliant.core.location import is_internal
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.primitives.transfer import placed

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# These move tensors, run the user's code, or take an argument on the CPU only for its shape, sizes or positions.
CROSSING = frozenset(
    {"backward", "copy_", "cpu", "cuda", "pin_memory", "set_", "to", "type", "type_as"}
    | {"expand_as", "is_same_size", "is_set_to", "reshape_as", "resize_as_", "result_type", "view_as"}
    | {"ctc_loss", "index_put", "index_put_", "tensor_split"}
)
# The parts of the framework that call ops with the user's own tensors.
_FOR_THE_USER = tuple(
    os.path.join("pliant", *path.split("."), "") for path in ("capture.interpreter", "capture.models", "nn.modules")
)


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def needs_device(args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
    """Whether a call has to go through `call_on_device`, which then makes it again."""
    if state.device is not None:
        return False
    tensors = _tensors((*args, *kwargs.values()))
    return any(state.default_device == "cuda" or is_on_gpu(tensor) for tensor in tensors)


def call_on_device(op: Callable[..., _Result], args: tuple[object, ...], kwargs: Mapping[str, object]) -> _Result:
    """Call `op` so that whatever it makes, and all that it returns, is where its arguments are."""
    tensors = list(_tensors((*args, *kwargs.values())))
    strays = [tensor for tensor in tensors if not is_on_gpu(tensor)]
    if len(strays) == len(tensors):
        with setting(default_device="cpu"):
            return op(*args, **kwargs)
    # As in PyTorch, a 0-d tensor on the CPU counts as a number.
    if (stray := next((x for x in strays if x.ndim and not is_meta(x)), None)) is not None and _is_users_call():
        raise RuntimeError(
            f"{op.__name__}: expected all tensors to be on the same device, but one of shape {tuple(stray.shape)} is "
            "on cpu and another on cuda:0; move it with to('cuda')"
        )
    with setting(device="cuda", default_device="cpu"):
        return _on_gpu(op(*args, **kwargs), strays)


def refuse_gpu_indices(indexed: Tensor, indices: Iterable[Tensor]) -> None:
    """An index may be on the CPU for a tensor on the GPU, but not the other way round."""
    if not is_on_gpu(indexed) and any(index.ndim and is_on_gpu(index) for index in indices) and _is_users_call():
        raise RuntimeError(
            "index: indices must be on the cpu or on the same device as the indexed tensor, but that is on cpu and "
            "they are on cuda:0; move them with cpu()"
        )


def _is_users_call() -> bool:
    """Whether the op's caller answers for its arguments. A function of the framework may pass tensors of its own."""
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and frame.f_code.co_name == "op" and is_internal(frame.f_code.co_filename):
        frame = frame.f_back
    file = "" if frame is None else frame.f_code.co_filename
    return not is_internal(file) or any(part in file for part in _FOR_THE_USER)


def _on_gpu(result: _Result, given: list[Tensor]) -> _Result:
    if isinstance(result, Tensor):
        return result if any(result is x for x in given) else placed(result, on_gpu=True)  # type: ignore[return-value]
    if not isinstance(result, tuple | list) or all(map(is_on_gpu, _tensors(result))):
        return result
    return getattr(result, "_make", type(result))([_on_gpu(item, given) for item in result])


def on_one_device(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Mark an op of several tensors that no other decorator sends through `call_on_device`."""

    @functools.wraps(function)
    def op(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if arrays.gpu_in_use and needs_device(args, kwargs):
            return call_on_device(op, args, kwargs)
        return function(*args, **kwargs)

    return op
