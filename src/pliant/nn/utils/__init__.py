"""Functions over a model's parameters as a whole, and in `rnn` the padding and packing of sequences."""

from types import ModuleType as _ModuleType

from pliant._aliases import aliased_submodule as _aliased_submodule
from pliant.nn.utils import rnn
from pliant.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from pliant.nn.utils.vectors import parameters_to_vector, vector_to_parameters

clip_grad_norm = clip_grad_norm_  # its name in older programs

__all__ = [
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "parameters_to_vector",
    "rnn",
    "vector_to_parameters",
]


def __getattr__(name: str) -> _ModuleType:
    return _aliased_submodule(__name__, name)
