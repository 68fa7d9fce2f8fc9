"""Layers, losses and containers from which models are built. `functional` has them as plain functions."""

from pliant.nn import functional as functional
from pliant.nn import init as init
from pliant.nn import utils as utils
from pliant.nn.modules import *  # noqa: F403
from pliant.nn.parameter import Buffer as Buffer
from pliant.nn.parameter import Parameter as Parameter
