"""Views, joining and splitting, and indexing with brackets."""

from op_table import Op


def block(make, n):
    return (make(n, 3, 4),)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


OPS = [
    Op("reshape", block, call=lambda T, x: (x.reshape(-1, 6), x.mT.reshape(x.shape[0], 12), x.view(-1))),
    Op("flatten", block, call=lambda T, x: (x.flatten(), x.flatten(0, 1), x.unflatten(2, (-1, 2)))),
    Op("permute", block, call=lambda T, x: (x.permute(2, 0, 1).contiguous(), x.transpose(0, -1), x[:, 0].t())),
    Op("squeeze", block, call=lambda T, x: (x[:, :1].squeeze(1), x.unsqueeze(-2), x[:, :1].expand(2, -1, 5, -1))),
    Op("narrow", block, call=lambda T, x: (x.narrow(2, -3, 2), x.narrow(0, 0, x.shape[0] // 2), x.select(1, -1))),
    Op("split", block, call=lambda T, x: (*x.split(3, 2), *x.split([1, 2], 1), *x.chunk(2, -1), *x.unbind(1))),
    Op("cat", block, call=lambda T, x: (T.cat([x, x[1:]]), T.cat([x, x.sin()], -1), T.stack([x, x.cos()], 1))),
    Op("__getitem__", block, variant="views", call=lambda T, x: (x[1::2], x[-3:, None, 1], x[..., :-1])),
    Op(
        "__getitem__",
        lambda make, n: (make(n, 3, 4), make.index(3, 2, n), make.mask(n)),
        variant="tensors",
        call=lambda T, x, index, mask: (x[:, index], x[mask], x[:, index, index - 3], x[x > 0]),
    ),
    Op(
        "__setitem__",
        lambda make, n: (make(n, 3, 4), make(4), make.mask(n)),
        call=lambda T, x, y, mask: (assigned(x, (slice(1, None), 0), y), assigned(x, mask, y), assigned(x, x > 0, 2)),
    ),
]
