"""`pliant.backends.cudnn`: switches for GPUs. They can be set and read, and have no effect."""

from types import SimpleNamespace

from pliant.backends.cuda.switches import sdp_kernel as flags
from pliant.compat.accelerator import is_available

__all__ = ["allow_tf32", "benchmark", "conv", "deterministic", "enabled", "flags", "is_available", "rnn", "version"]

allow_tf32 = enabled = True
benchmark = deterministic = False
conv, rnn = SimpleNamespace(fp32_precision="tf32"), SimpleNamespace(fp32_precision="tf32")


def version() -> None:
    """`None`, which says that cuDNN is not in use."""
