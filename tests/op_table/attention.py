"""Attention on dense tensors."""

from op_table import Op

NAME = "nn.functional.scaled_dot_product_attention"


def operands(make, n):
    return make(2, 4, n, 3), make(2, 4, n + 2, 3), make(2, 4, n + 2, 5)


def plain(T, *arguments, **options):
    """PyTorch's fused kernel has no second derivative, so the oracle is its plain definition."""
    if T.__name__ != "torch":
        return T.nn.functional.scaled_dot_product_attention(*arguments, **options)
    with T.nn.attention.sdpa_kernel(T.nn.attention.SDPBackend.MATH):
        return T.nn.functional.scaled_dot_product_attention(*arguments, **options)


OPS = [
    Op(NAME, operands, call=lambda T, q, k, v: (plain(T, q, k, v), plain(T, q, k, v, is_causal=True, scale=0.7))),
    Op(
        NAME,
        lambda make, n: (*operands(make, n), make.mask(n, n + 2), make(4, 1, n + 2)),
        call=lambda T, q, k, v, mask, bias: (plain(T, q, k, v, mask), plain(T, q, k, v, bias)),
    ),
    Op(
        NAME,
        operands,
        call=lambda T, q, k, v: (plain(T, q, k[:, :2], v[:, :2], enable_gqa=True), plain(T, q[0, 0], k[0, 0], v[0, 0])),
    ),
]
