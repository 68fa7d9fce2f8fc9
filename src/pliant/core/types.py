"""Names for the values that flow between the layers.

Above the graph a size is annotated as `int`: a `SymInt` stands for one, and passes every test that an int does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from pliant.core.tensor import Tensor

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]
# A Python number, or a symbolic one.
Number: TypeAlias = bool | int | float | complex
# A primitive's parameters by name. Its `Signature` has their types.
Params: TypeAlias = Mapping[str, Any]
# A gradient for each of some tensors, with `None` for zero.
Gradients: TypeAlias = "Sequence[Tensor | None]"
