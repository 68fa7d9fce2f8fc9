"""The public functions. Each imports PyTorch when it is called."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from pliant.capture.dialects import dialect_of
from pliant.core.tensor import Tensor

Model = TypeVar("Model")


def as_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, which is usually compiled, as a differentiable function of PyTorch's tensors. Nothing is copied.

    Arguments and results may be nested in tuples, lists and dicts. If `fn` uses parameters of Pliant's own,
    PyTorch's backward pass adds to their `.grad`.
    """
    if importlib.import_module("torch").Tensor is Tensor:
        # Under `pliant.run` there is nothing to convert.
        return fn
    from pliant.interop.pytorch.as_torch import call_on_pytorch_tensors

    @functools.wraps(fn, updated=())
    def call(*args: object, **kwargs: object) -> object:
        return call_on_pytorch_tensors(fn, *args, **kwargs)

    return call


def without_padding(model: Model) -> Model:
    """A compiled PyTorch model that does no work on the positions where its `attention_mask` is 0.

    It takes the same arguments and shares the weights. Each row gets what it would get alone, and padded positions
    are zero. If `model` takes no mask itself, as a `SentenceTransformer` does not, this applies to its parts that do.
    """
    if dialect_of(model) is None or not callable(model):
        raise TypeError(
            f"without_padding: expected a torch.nn.Module, not a {type(model).__name__}; give a module of Pliant's a "
            "jagged tensor instead"
        )
    from pliant.interop.pytorch.modules import unpadded

    return unpadded(model)
