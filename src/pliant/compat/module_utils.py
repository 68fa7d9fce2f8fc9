"""`pliant.nn.modules.utils`: helpers that custom layers borrow from PyTorch, although their names are private."""

from functools import partial

from pliant.nn.functional.spatial import per_dimension

_single, _pair, _triple, _quadruple = (partial(per_dimension, rank=rank) for rank in (1, 2, 3, 4))
