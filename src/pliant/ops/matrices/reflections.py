"""Householder's reflections: the packed QR factorization, and products with its `Q`."""

from __future__ import annotations

from typing import NamedTuple

from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_same_dtype
from pliant.ops.making.creation import eye
from pliant.ops.matrices.linear_algebra import expect_matrices, solve_matrices
from pliant.primitives.decompositions import reflections
from pliant.primitives.elementwise import copy
from pliant.primitives.factorizations import identity_like
from pliant.sizes import require, require_equal, require_shape

__all__ = ["geqrf", "orgqr", "ormqr"]


class PackedQR(NamedTuple):
    """`R` from the diagonal up and the vectors of the reflections below it, and their weights."""

    a: Tensor
    tau: Tensor


def geqrf(input: Tensor) -> PackedQR:
    """The QR factorization as LAPACK packs it, for `ormqr` and `linalg.householder_product`."""
    return PackedQR(*reflections(expect_matrices("geqrf", input)))


def _reflected(op: str, packed: Tensor, weights: Tensor, x: Tensor, transpose: bool = False) -> Tensor:
    """`Q @ x`, or with `transpose` `Q.mH @ x`. All reflections together are `I - V @ T @ V.mH` for a triangular `T`."""
    expect_same_dtype(op, packed, weights, "tau")
    template = op + ": tau has shape {}, but the reflections of shape {} call for their batch and one more dimension"
    require(weights.ndim == packed.ndim - 1, template, tuple(weights.shape), tuple(packed.shape))
    require_shape(weights.shape[:-1], packed.shape[:-2], op + ": tau has the batch {}, but the reflections have {}")
    count, (rows, columns) = weights.shape[-1], packed.shape[-2:]
    template = op + ": {} weights are too many for reflections of shape {}"
    require((count <= rows) & (count <= columns), template, count, tuple(packed.shape))
    vectors = packed.narrow(-1, 0, count).tril(-1) + eye(rows, count, dtype=packed.dtype)
    coupling = weights.unsqueeze(-1) * (vectors.mH @ vectors).triu(1)
    triangle = solve_matrices(op, coupling + identity_like(coupling), weights.diag_embed(), raises=False)
    return x - vectors @ ((triangle.mH if transpose else triangle) @ (vectors.mH @ x))


def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """The leading columns of the product of the reflections that `geqrf` gives, in the shape of `input`."""
    op = "linalg.householder_product"
    rows, columns = expect_matrices(op, input).shape[-2:]
    require(rows >= columns, op + ": expected no more columns than rows, but got shape {}", tuple(input.shape))
    return _reflected(op, input, tau, eye(rows, columns, dtype=input.dtype))


def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    """The older name of `linalg.householder_product`."""
    return householder_product(input, input2)


def ormqr(input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    """`Q @ input3`, or unless `left` `input3 @ Q`, for the `Q` that `geqrf` gives. `transpose` takes `Q.mH`."""
    other = expect_same_dtype("ormqr", expect_matrices("ormqr", input), expect_matrices("ormqr", input3), "input3")
    template, shapes = "ormqr: reflections of shape {} do not fit shape {}", (tuple(input.shape), tuple(other.shape))
    require_equal(input.shape[-2], other.shape[-2 if left else -1], template, *shapes)
    if left:
        return _reflected("ormqr", input, input2, other, transpose)
    return copy(_reflected("ormqr", input, input2, other.mH, not transpose).mH)
