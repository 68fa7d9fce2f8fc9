"""Pliant: deep learning on data whose size is not known in advance."""

import importlib as _importlib
from typing import Any as _Any

import pliant.ops.methods
from pliant.autograd import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from pliant.core.dtypes import DType as dtype
from pliant.core.dtypes import (
    bfloat16,
    bool,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    set_default_dtype,
    uint8,
)
from pliant.core.tensor import Size, Tensor
from pliant.sizes import sym_max, sym_min, sym_not, upper_bound

globals().update(pliant.ops.methods.public_functions())

_SUBMODULES = ("fft", "jagged", "jit", "linalg", "nested", "nn", "optim", "testing", "utils")
_LAZY = {
    "compile": "pliant.capture",
    "cond": "pliant.capture.control_flow",
    "while_loop": "pliant.capture.control_flow",
    "lazy": "pliant.capture.lazy_mode",
    "sync": "pliant.capture.lazy_mode",
    "stats": "pliant.capture.statistics",
    "profile": "pliant.capture.profiling",
    "get_num_threads": "pliant.backends.cpu.threads",
    "set_num_threads": "pliant.backends.cpu.threads",
    "save": "pliant.utils.serialization",
    "load": "pliant.utils.serialization",
}


def __getattr__(name: str) -> _Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"pliant.{name}")
    if name in _LAZY:
        return getattr(_importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'pliant' has no attribute {name!r}")
