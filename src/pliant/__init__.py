"""Pliant: deep learning on data whose size is not known in advance.

Most names here are gathered when the package is imported, so editors read them from the generated `__init__.pyi`.
"""

import importlib as _importlib
from typing import Any as _Any

from pliant import _platform  # noqa: F401  (importing it checks the system)
from pliant._aliases import aliased_submodule as _aliased_submodule
from pliant.ops.methods import public_functions as _public_functions

_SUBMODULES = (
    *("autograd", "backends", "distributed", "distributions", "fft", "func", "interop", "jagged", "jit"),
    *("linalg", "masked", "nested", "nn", "optim", "signal", "sparse", "special", "testing", "utils"),
)

# The public names that are not ops, by the module that defines them. Each loads on first use.
_NAMES = {
    "pliant.autograd.anomalies": ("is_anomaly_check_nan_enabled", "is_anomaly_enabled"),
    "pliant.autograd.grad_mode": ("enable_grad", "inference_mode", "is_grad_enabled", "no_grad", "set_grad_enabled"),
    "pliant.backends.cpu.threads": ("get_num_threads", "set_num_threads"),
    "pliant.capture.compiled": ("RecompileWarning", "compile"),
    "pliant.capture.control_flow": ("cond", "while_loop"),
    "pliant.capture.lazy_mode": ("lazy", "sync"),
    "pliant.capture.profiling": ("profile",),
    "pliant.capture.statistics": ("stats",),
    "pliant.compat.amp": (
        *("GradScaler", "autocast", "is_autocast_cpu_enabled", "is_autocast_enabled"),
        *("get_autocast_cpu_dtype", "get_autocast_dtype", "get_autocast_gpu_dtype"),
    ),
    "pliant.compat.settings": (
        *("get_default_device", "set_default_device", "set_default_tensor_type", "use_deterministic_algorithms"),
        *("are_deterministic_algorithms_enabled", "get_num_interop_threads", "set_num_interop_threads"),
        "set_flush_denormal",
        *("get_float32_matmul_precision", "set_float32_matmul_precision"),
    ),
    "pliant.compat.tensor_types": (
        *("BoolTensor", "ByteTensor", "CharTensor", "ShortTensor", "IntTensor", "LongTensor"),
        *("HalfTensor", "BFloat16Tensor", "FloatTensor", "DoubleTensor"),
    ),
    "pliant.compat.version": ("__version__",),
    "pliant.core.dtypes": (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("dtype", "get_default_dtype", "promote_types", "set_default_dtype"),
    ),
    "pliant.core.tensor": ("Size", "Tensor"),
    "pliant.func": ("vmap",),
    "pliant.nn.functional": (
        *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        *("cosine_similarity", "pairwise_distance", "pdist", "bilinear", "rms_norm"),
        *("relu_", "celu", "celu_", "selu", "selu_", "prelu", "rrelu", "rrelu_", "hardshrink"),
        *("threshold", "threshold_", "max_pool1d_with_indices"),
        *("avg_pool1d", "adaptive_avg_pool1d", "max_pool1d", "max_pool2d", "max_pool3d"),
        *("channel_shuffle", "pixel_shuffle", "pixel_unshuffle"),
    ),
    "pliant.nn.functional.native": (
        *("batch_norm", "group_norm", "instance_norm", "layer_norm"),
        *("native_batch_norm", "native_group_norm", "native_layer_norm"),
        *("alpha_dropout", "dropout", "embedding", "constant_pad_nd"),
        *("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"),
    ),
    "pliant.sizes": ("sym_max", "sym_min", "sym_not", "upper_bound"),
    "pliant.utils.serialization": ("load", "save"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

_OPS = _public_functions()

__all__ = sorted({*_SUBMODULES, *_HOMES, *_OPS})
globals().update(_OPS)


def __getattr__(name: str) -> _Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"pliant.{name}")
    if name not in _HOMES:
        return _aliased_submodule(__name__, name)
    return globals().setdefault(name, getattr(_importlib.import_module(_HOMES[name]), name))


def __dir__() -> list[str]:
    return __all__
