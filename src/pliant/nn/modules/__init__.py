"""The modules, one file to a family. Each file lists its public classes in `__all__`."""

# ruff: noqa: F403
from pliant.nn.modules.activation import *
from pliant.nn.modules.attention import *
from pliant.nn.modules.batch_norm import *
from pliant.nn.modules.container import *
from pliant.nn.modules.convolution import *
from pliant.nn.modules.distance import *
from pliant.nn.modules.dropout import *
from pliant.nn.modules.embedding import *
from pliant.nn.modules.linear import *
from pliant.nn.modules.loss import *
from pliant.nn.modules.module import *
from pliant.nn.modules.normalization import *
from pliant.nn.modules.padding import *
from pliant.nn.modules.pooling import *
from pliant.nn.modules.rearranging import *
from pliant.nn.modules.recurrent import *
from pliant.nn.modules.transformer import *
