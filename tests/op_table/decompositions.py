"""Packed factorizations, the general eigenproblem, least squares, and the forms that are older than `linalg`."""

from op_table.linear_algebra import NOT_EMPTY, linalg, oblong, positive, regular, system

SHAPES = (3, 0, 1, 4, 6)


def by_elimination(T, a, b):
    factors = T.linalg.lu_factor(a)
    from_right = T.linalg.lu_solve(*factors, b.mT, left=False)
    return factors, T.linalg.lu_solve(*factors, b), from_right, b.lu_solve(*a.lu()), T.lu_unpack(*factors)


def reported(T, a, b):
    return T.linalg.inv_ex(a), T.linalg.solve_ex(a, b), T.linalg.cholesky_ex(positive(T, a), upper=True)


def indefinite(T, a, b):
    # A zero diagonal calls for blocks of two.
    symmetric = a.tril(-1) + a.tril(-1).mH + T.eye(a.shape[-1]) / 64
    factors = T.linalg.ldl_factor(symmetric, hermitian=True)
    return factors, T.linalg.ldl_factor_ex(a).info, T.linalg.ldl_solve(*factors, b, hermitian=True)


def reflectors(make, n):
    return make(2, n + 2, n), make(2, n, low=0, high=0.3), make(2, n + 2, 3)


def reflected(T, a, tau, b):
    return T.linalg.householder_product(a, tau), a.orgqr(tau), a.ormqr(tau, b), a.ormqr(tau, b.mT, False, True)


def eigen_projections(T, a):
    # Neither the order of the eigenvalues nor the phases of the vectors are defined.
    values, vectors = T.linalg.eig(a)
    return T.linalg.eigvals(a).square().sum(-1), (vectors * values.unsqueeze(-2)) @ vectors.mH


def older(T, a, b):
    square = positive(T, a)
    left, values, right = a.svd()
    return (
        square.cholesky().tril().cholesky_inverse(),
        a.pinverse(),
        a.qr(),
        values,
        left @ right.mH,
        b.triangular_solve(a)[0],
    )


def tensor_equations(T, a, b):
    folded = a[0].unflatten(1, (1, -1))
    chains = T.linalg.multi_dot([b[0].mT, a[0], a[1], b[1, :, 0]]), T.chain_matmul(a[0], a[1], b[0])
    return T.linalg.tensorinv(folded, 1), T.linalg.tensorsolve(folded, b[0, :, 0]), chains, T.linalg.diagonal(a)


def conditions(T, a):
    return (
        [T.linalg.cond(a, p) for p in (None, -2, "fro", 1)],
        T.linalg.matrix_rank(a),
        T.linalg.matrix_rank(a, atol=2.0),
    )


def low_rank(T, a):
    # With as many directions as the matrix has, the random basis does not matter.
    return T.svd_lowrank(a, 4)[1], T.pca_lowrank(a, 4)[1]


OPS = [
    linalg("linalg.lu", oblong, call=lambda T, a: (T.linalg.lu(a), T.linalg.lu_factor_ex(a)), sizes=SHAPES),
    linalg("linalg.lu_solve", system, call=by_elimination, order=1),
    linalg("linalg.inv_ex", system, call=reported, order=1),
    linalg("linalg.ldl_solve", system, call=indefinite, order=0),
    linalg("geqrf", oblong, call=lambda T, a: (a.geqrf(), T.linalg.qr(a, "complete")), sizes=SHAPES, order=0),
    linalg("linalg.householder_product", reflectors, call=reflected, order=1),
    linalg("linalg.eig", regular, call=eigen_projections),
    linalg("linalg.matrix_exp", regular, call=lambda T, a: (T.linalg.matrix_exp(a), a.matrix_exp())),
    linalg(
        "linalg.lstsq",
        lambda make, n: (make(2, n, 4), make(2, n, 2)),
        call=lambda T, a, b: T.linalg.lstsq(a, b)[::2],
        sizes=(3, 1, 4, 6),
        order=1,
    ),
    linalg("linalg.cond", regular, call=conditions, sizes=NOT_EMPTY, order=1),
    linalg("cholesky_inverse", system, call=older, sizes=NOT_EMPTY, order=0),
    linalg("linalg.tensorinv", system, call=tensor_equations, sizes=NOT_EMPTY, order=1),
    linalg("linalg.vander", oblong, call=lambda T, a: (T.linalg.vander(a), T.vander(a.flatten().detach(), 3))),
    linalg("svd_lowrank", oblong, call=low_rank, sizes=(6, 9), order=0),
]
