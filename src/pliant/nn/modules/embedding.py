"""Tables of vectors that are looked up by index."""

from __future__ import annotations

from typing import Any, Self

from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn import init
from pliant.nn.functional.operands import expect_rank
from pliant.nn.modules.layer import Layer, new_parameter
from pliant.nn.parameter import Parameter
from pliant.ops.types import DeviceLike


class _Table(Layer):
    """A `weight` with one row for each index. The settings are the keywords of the function that reads it."""

    weight: Parameter

    def _make_table(
        self, rows: int, width: int, weight: Tensor | None, device: DeviceLike, dtype: DType | None
    ) -> None:
        name = type(self).__name__
        self.num_embeddings = rows
        self.embedding_dim = width
        padding = self.padding_idx
        if padding is not None:
            if not -rows <= padding < rows:
                raise AssertionError(f"{name}: padding_idx {padding} is outside a table of {rows} rows")
            self.padding_idx: Any = padding % rows
        if weight is None:
            self.register_parameter("weight", new_parameter((rows, width), device, dtype))
            self.reset_parameters()
        elif tuple(weight.shape) == (rows, width):
            self.weight = Parameter(weight, requires_grad=weight.dtype.is_inexact)
        else:
            raise AssertionError(f"{name}: expected a weight of shape {(rows, width)}, got {tuple(weight.shape)}")

    def reset_parameters(self) -> None:
        """Draw fresh rows. That of `padding_idx` is zero."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx].zero_()

    @classmethod
    def _holding(cls, embeddings: Tensor, freeze: bool, *settings: Any, **named_settings: Any) -> Self:
        expect_rank("from_pretrained", "embeddings", embeddings, 2, 2, AssertionError)
        return cls(*embeddings.shape, *settings, _weight=embeddings, **named_settings).requires_grad_(not freeze)

    def extra_repr(self) -> str:
        chosen = (f"{name}={value!r}" for name, value in self._settings().items() if value is not None)
        return ", ".join((str(self.num_embeddings), str(self.embedding_dim), *chosen))


class Embedding(_Table):
    """Gives the row of `weight` for each index."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
        )
        self._make_table(num_embeddings, embedding_dim, _weight, device, dtype)
        if _freeze:
            self.requires_grad_(False)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A layer whose weight shares the memory of `embeddings`, and with `freeze` is not trained."""
        return cls._holding(embeddings, freeze, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, **self._settings())


class EmbeddingBag(_Table):
    """Gives the sum, mean or maximum of the rows of `weight` for each bag of indices."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            mode=mode,
            sparse=sparse,
            include_last_offset=include_last_offset,
            padding_idx=padding_idx,
        )
        self._make_table(num_embeddings, embedding_dim, _weight, device, dtype)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A layer whose weight shares the memory of `embeddings`, and with `freeze` is not trained."""
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        return cls._holding(
            embeddings, freeze, *settings, include_last_offset=include_last_offset, padding_idx=padding_idx
        )

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        return F.embedding_bag(input, self.weight, offsets, per_sample_weights=per_sample_weights, **self._settings())
