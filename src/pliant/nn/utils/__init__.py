"""Functions over a model's parameters as a whole, and in `rnn` the padding and packing of sequences."""

from types import ModuleType as _ModuleType

from pliant._aliases import aliased_submodule as _aliased_submodule
from pliant.nn.utils import parametrizations, parametrize, prune, rnn
from pliant.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from pliant.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights, fuse_linear_bn_eval
from pliant.nn.utils.init import skip_init
from pliant.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from pliant.nn.utils.vectors import parameters_to_vector, vector_to_parameters
from pliant.nn.utils.weight_norm import remove_weight_norm, weight_norm

clip_grad_norm = clip_grad_norm_  # its name in older programs

__all__ = [
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "fuse_conv_bn_eval",
    "fuse_conv_bn_weights",
    "fuse_linear_bn_eval",
    "get_total_norm",
    "parameters_to_vector",
    "parametrizations",
    "parametrize",
    "prune",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "skip_init",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]


def __getattr__(name: str) -> _ModuleType:
    return _aliased_submodule(__name__, name)
