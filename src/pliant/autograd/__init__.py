"""Automatic differentiation, to any order."""

from pliant.autograd import forward_ad, function, functional
from pliant.autograd.anomalies import detect_anomaly, set_detect_anomaly
from pliant.autograd.engine import backward, grad
from pliant.autograd.function import Function
from pliant.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from pliant.autograd.gradcheck import gradcheck, gradgradcheck
from pliant.autograd.variable import Variable

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "function",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]
