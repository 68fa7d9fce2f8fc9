"""PyTorch's FlexAttention, as plain tensor code. `pliant.compile` fuses it as it does any attention.

This module can be called, as the function of the same name.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.nn.functional.attention import attention_weights, check_operands, with_repeated_heads
from pliant.ops.making.creation import arange, ones
from pliant.primitives.elementwise import convert
from pliant.primitives.reductions import reduce_max
from pliant.sizes import require, shown, sym_max

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

# Both take 0-d tensors: the numbers of the batch, the head, the query and the key, after the score if there is one.
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class AuxRequest(NamedTuple):
    """Which further results `flex_attention` gives."""

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """Each query's logsumexp and highest score, if they were asked for."""

    lse: Tensor | None = None
    max_scores: Tensor | None = None


@dataclass(frozen=True)
class BlockMask:
    """A mask as its formula. The compiler works out from that which blocks to skip, so none are listed here."""

    mask_mod: MaskMod
    shape: tuple[int, int, int, int]

    def to(self, device: object) -> BlockMask:
        """This mask, which holds no tensor."""
        return self


def noop_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    """The mask that hides nothing."""
    return ones((), dtype=dtypes.bool)


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    """The mask that shows what all of `mask_mods` show."""
    return lambda *place: functools.reduce(operator.and_, (mod(*place) for mod in mask_mods), noop_mask(*place))


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    """The mask that shows what any of `mask_mods` shows."""
    return lambda *place: functools.reduce(operator.or_, (mod(*place) for mod in mask_mods), ~noop_mask(*place))


def _at_every_place(mod: Callable[..., object], shape: tuple[int, ...], *scores: Tensor) -> Tensor:
    from pliant.func import vmap

    for axis in reversed(range(4)):
        mod = vmap(mod, (*(0 for _ in scores), *(0 if own == axis else None for own in range(4))))
    result = mod(*scores, *map(arange, shape))
    if not isinstance(result, Tensor) or result.ndim != 4:
        raise ValueError("flex_attention: score_mod and mask_mod must give one number for one query and one key")
    return result


def create_mask(
    mod_fn: MaskMod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: object = None
) -> Tensor:
    """The whole boolean mask, of shape `(B, H, Q_LEN, KV_LEN)`. A size of `None` stands for 1."""
    return _at_every_place(mod_fn, create_block_mask(mod_fn, B, H, Q_LEN, KV_LEN).shape)


def create_block_mask(
    mask_mod: MaskMod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: object = None, **hints: object
) -> BlockMask:
    """A mask for `flex_attention`. It costs nothing to make. Hints such as `BLOCK_SIZE` are not needed."""
    return BlockMask(mask_mod, (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, object] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]:
    """Attention on `(batch, heads, length, features)`, where `score_mod` changes each score and a mask hides some.

    A query that sees no key gives zeros. Uncompiled, it stores every score. `kernel_options` are ignored.
    """
    op = "flex_attention"
    check_operands(op, query, key, value)
    for x in (query, key, value):
        if x.ndim != 4 or x.is_nested:
            found = shown(x.shape)
            raise ValueError(f"{op}: expected dense operands of 4 dimensions, not {found}; write out other attention")
    if return_lse and return_aux is not None:
        raise ValueError(f"{op}: return_lse cannot be set together with return_aux; ask for AuxRequest(lse=True)")
    if enable_gqa:
        key, value = (with_repeated_heads(op, x, query) for x in (key, value))
    template = op + ": the query has {} heads and the key {}; pass enable_gqa=True if groups of heads share a key"
    require(query.shape[1] == key.shape[1], template, query.shape[1], key.shape[1], error=ValueError)
    dtype, wide = query.dtype, dtypes.computation_dtype(query.dtype)
    query, key, value = (convert(x, wide) for x in (query, key, value))
    scores = query @ key.mT * (sym_max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    shape = tuple(scores.shape)
    if score_mod is not None:
        scores = convert(_at_every_place(score_mod, shape, scores), wide)
    if block_mask is not None:
        fits = (block_mask.shape[2] == shape[2]) & (block_mask.shape[3] == shape[3])
        require(fits, op + ": the mask was made for shape {}, not {}", block_mask.shape, shape, error=ValueError)
        scores = scores.where(_at_every_place(block_mask.mask_mod, shape), -math.inf)
    weights, logsumexp = attention_weights(scores)
    output, logsumexp = convert(weights @ value, dtype), logsumexp.squeeze(-1)
    if return_aux is None:
        return (output, logsumexp) if return_lse else output
    highest = reduce_max(scores.detach(), axes=(3,)).squeeze(-1) if return_aux.max_scores else None
    return output, AuxOutput(logsumexp if return_aux.lse else None, highest)


class _CallableModule(ModuleType):
    __call__ = staticmethod(flex_attention)


sys.modules[__name__].__class__ = _CallableModule
