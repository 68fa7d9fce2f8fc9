"""Optimizers, and in `lr_scheduler` the schedules of their learning rates."""

from pliant.optim import lr_scheduler
from pliant.optim.adadelta import Adadelta
from pliant.optim.adagrad import Adagrad
from pliant.optim.adam import Adam, AdamW
from pliant.optim.optimizer import Optimizer
from pliant.optim.rmsprop import RMSprop
from pliant.optim.sgd import SGD

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
