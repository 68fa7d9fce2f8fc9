"""Moving, repeating, joining and splitting, and diagonals."""

from op_table import BOOLEAN, COMPLEX, HALF, INTEGER, REAL, Op

ANY = REAL + INTEGER + BOOLEAN + HALF


def reshaped_in_place(T, x):
    y = x * 2
    earlier = y[:, 1]
    y.unsqueeze_(0).transpose_(0, 2).squeeze_(2).t_().t_()
    y[1] *= 3
    earlier += 1
    return y, earlier


OPS = [
    Op(
        "movedim",
        lambda make, n: (make(n, 2, 3),),
        call=lambda T, x: (x.movedim(0, -1), T.moveaxis(x, (2, 0), (0, 1)), x.swapaxes(0, 2), x.swapdims(0, 1)),
        dtypes=ANY,
    ),
    Op(
        "mH",
        lambda make, n: (make(2, n, 3),),
        call=lambda T, x: (x.mT, x[0].T, x.mH * 1, x[1].H * 1, x.adjoint() * 1),
        dtypes=COMPLEX + REAL,
    ),
    Op(
        "view_as",
        lambda make, n: (make(n, 4), make(n, 2, 2)),
        call=lambda T, x, y: (x.view_as(y), y.mT.reshape_as(x), x[:, :1].expand_as(x), y.mT.ravel()),
    ),
    Op(
        "broadcast_tensors",
        lambda make, n: (make(n), make(3)),
        call=lambda T, x, y: (*T.broadcast_tensors(x[:, None], y), x.broadcast_to(T.broadcast_shapes((2, 1), x.shape))),
    ),
    Op("meshgrid", lambda make, n: (make(n), make(3), make()), kwargs={"indexing": "xy"}, dtypes=ANY),
    Op("flip", lambda make, n: (make(n, 3),), call=lambda T, x: (x.flip(0, 1), x.fliplr(), x.flipud()), dtypes=ANY),
    Op(
        "roll",
        lambda make, n: (make(n, 3), n - 7),
        call=lambda T, x, k: (x.roll(k), x.roll((k, 4), (0, 1))),
        dtypes=ANY,
    ),
    Op(
        "repeat",
        lambda make, n: (make(n, 3), n % 3),
        call=lambda T, x, k: (x.repeat(2, k, 1), x.tile((2,))),
        dtypes=ANY,
    ),
    Op("unfold", lambda make, n: (make(2, n + 3), 1, 3, 2), dtypes=ANY),
    Op(
        "diff",
        lambda make, n: (make(n, 3), make(1, 3)),
        call=lambda T, x, y: (x.diff(2, 0), x.diff(dim=0, prepend=y, append=y)),
        dtypes=ANY,
    ),
    Op(
        "hstack",
        lambda make, n: ([make(n), make(n)],),
        call=lambda T, xs: (
            T.hstack(xs),
            T.vstack(xs),
            T.dstack(xs),
            T.column_stack(xs),
            T.concat(xs),
            T.concatenate(xs, axis=0),
        ),
    ),
    Op(
        "atleast_3d",
        lambda make, n: (make(n), make()),
        call=lambda T, x, y: (T.atleast_1d(y), *T.atleast_2d(x, y), *T.atleast_3d(x, y)),
    ),
    Op(
        "tensor_split",
        lambda make, n: (make(n, 2), make.index(9, 2)),
        call=lambda T, x, cuts: (*x.tensor_split(3), *x.tensor_split([1, -2]), *x.tensor_split([cuts[0].item()])),
    ),
    Op("squeeze_", lambda make, n: (make(n, 3),), call=reshaped_in_place),
    Op(
        "diagonal",
        lambda make, n: (make(n, 2, 4),),
        call=lambda T, x: (x.diagonal(1, 0, 2), x.diagonal(-2, 0, 2), x[:, 0].diag(), x[:, 1].trace()),
        dtypes=REAL + INTEGER,
    ),
    Op(
        "diag_embed",
        lambda make, n: (make(2, n),),
        call=lambda T, x: (x.diag_embed(-1, 2, 0), x[0].diag(2)),
        dtypes=ANY,
    ),
    Op(
        "tril",
        lambda make, n: (make(2, n, 4), n - 4),
        call=lambda T, x, k: (x.tril(k), x.triu(k), x.clone().triu_(1)),
        dtypes=ANY,
    ),
    Op("fill_diagonal_", lambda make, n: (make(n, 4),), call=lambda T, x: x.clone().fill_diagonal_(7)),
]
