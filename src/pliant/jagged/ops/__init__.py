"""FBGEMM's jagged operators, by their names and signatures. They take and give dense values and offsets."""

from pliant.jagged.ops.padding import (
    dense_to_jagged,
    jagged_1d_to_dense,
    jagged_2d_to_dense,
    jagged_dense_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_add,
    jagged_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_mul,
    jagged_to_padded_dense,
    stacked_jagged_1d_to_dense,
    stacked_jagged_2d_to_dense,
)
from pliant.jagged.ops.products import (
    batched_dense_vec_jagged_2d_mul,
    jagged_dense_bmm,
    jagged_jagged_bmm,
    jagged_softmax,
)
from pliant.jagged.ops.selection import (
    expand_into_jagged_permute,
    jagged_1d_to_truncated_values,
    jagged_index_select,
    jagged_slice,
    keyed_jagged_index_select_dim1,
    masked_select_jagged_1d,
)
from pliant.jagged.ops.sums import (
    asynchronous_complete_cumsum,
    asynchronous_exclusive_cumsum,
    asynchronous_inclusive_cumsum,
)

__all__ = [
    "asynchronous_complete_cumsum",
    "asynchronous_exclusive_cumsum",
    "asynchronous_inclusive_cumsum",
    "batched_dense_vec_jagged_2d_mul",
    "dense_to_jagged",
    "expand_into_jagged_permute",
    "jagged_1d_to_dense",
    "jagged_1d_to_truncated_values",
    "jagged_2d_to_dense",
    "jagged_dense_bmm",
    "jagged_dense_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
    "jagged_index_select",
    "jagged_jagged_bmm",
    "jagged_slice",
    "jagged_softmax",
    "jagged_to_padded_dense",
    "keyed_jagged_index_select_dim1",
    "masked_select_jagged_1d",
    "stacked_jagged_1d_to_dense",
    "stacked_jagged_2d_to_dense",
]
