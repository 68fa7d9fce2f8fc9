"""Optimizers, in `lr_scheduler` the schedules of their learning rates, and in `swa_utils` averages of weights."""

from types import ModuleType as _ModuleType

from pliant._aliases import aliased_submodule as _aliased_submodule
from pliant.optim import lr_scheduler, swa_utils
from pliant.optim.adadelta import Adadelta
from pliant.optim.adafactor import Adafactor
from pliant.optim.adagrad import Adagrad
from pliant.optim.adam import Adam, AdamW
from pliant.optim.adam_variants import Adamax, NAdam, RAdam, SparseAdam
from pliant.optim.asgd import ASGD
from pliant.optim.lbfgs import LBFGS
from pliant.optim.muon import Muon
from pliant.optim.optimizer import Optimizer
from pliant.optim.rmsprop import RMSprop
from pliant.optim.rprop import Rprop
from pliant.optim.sgd import SGD

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "lr_scheduler",
    "swa_utils",
]


def __getattr__(name: str) -> _ModuleType:
    return _aliased_submodule(__name__, name)
