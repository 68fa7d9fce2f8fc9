"""Layers, losses and containers from which models are built. `functional` has them as plain functions."""

from types import ModuleType as _ModuleType

from pliant._aliases import aliased_submodule as _aliased_submodule
from pliant.nn import attention as attention
from pliant.nn import functional as functional
from pliant.nn import init as init
from pliant.nn import modules as _modules
from pliant.nn import parallel as parallel
from pliant.nn import utils as utils
from pliant.nn.modules import *  # noqa: F403
from pliant.nn.parallel import DataParallel as DataParallel
from pliant.nn.parameter import Buffer as Buffer
from pliant.nn.parameter import Parameter as Parameter
from pliant.nn.parameter import UninitializedBuffer as UninitializedBuffer
from pliant.nn.parameter import UninitializedParameter as UninitializedParameter
from pliant.nn.quantization import QuantizedLinear as QuantizedLinear
from pliant.nn.quantization import quantize as quantize

__all__ = ["Buffer", "DataParallel", "Parameter", "attention", "functional", "init", "parallel", "utils"]
__all__ += ["QuantizedLinear", "UninitializedBuffer", "UninitializedParameter", "quantize"]
__all__ += _modules.__all__


def __getattr__(name: str) -> _ModuleType:
    return _aliased_submodule(__name__, name)
