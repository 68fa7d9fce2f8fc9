"""Sparse tensors against the dense op in PyTorch: values, gradients, layouts, and one compile for all sizes."""

import numpy as np
import pytest
import torch

import pliant

LAYOUTS = ("coo", "csr", "csc")
# Rows, columns and entries. Places repeat, and the first sample shares no size by chance.
SIZES = ((5, 7, 11), (4, 4, 30), (1, 1, 2), (3, 2, 0))


def operands(T, rows, columns, count):
    generator = np.random.default_rng(count)
    indices = np.stack([generator.integers(size, size=count) for size in (rows, columns)])
    arrays = [generator.standard_normal(shape) for shape in (count, (rows, columns), (columns, 3))]
    return T.tensor(indices), *(T.tensor(array).requires_grad_() for array in arrays)


def matrix(T, layout, indices, values, shape):
    """For PyTorch the dense matrix, whose derivatives are the true ones."""
    if T is torch:
        return torch.zeros(shape, dtype=values.dtype).index_put(tuple(indices), values, accumulate=True)
    return getattr(pliant.sparse_coo_tensor(indices, values, shape), "to_sparse_" + layout)()


# Each takes a sparse matrix, another with other entries, a dense one of their shape, and one to multiply by.
CASES = {
    "product": lambda T, s, t, d, w: s @ w,
    "vector_product": lambda T, s, t, d, w: (s @ w[:, 0], d[:, 0] @ s),
    "transposed_product": lambda T, s, t, d, w: (s.t() @ d, d @ s.T, T.addmm(w[:1], s, w, beta=2)),
    "sparse_product": lambda T, s, t, d, w: s @ t.t(),
    "batched_product": lambda T, s, t, d, w: (s @ T.stack([w, -w]), T.stack([s, t]) @ w, T.stack([d, -d]) @ s.t()),
    "sums": lambda T, s, t, d, w: (s + t, s.sub(t, alpha=2), d + s, s.sum(), s.sum(0), s.sum(1, keepdim=True)),
    "scaling": lambda T, s, t, d, w: (s * 2, s / 4, -s, s * d, d[:, :1] * s, s * d[0], s * t, s * s),
    "functions": lambda T, s, t, d, w: (
        s.sin(),
        T.relu(s),
        s**2,
        s.abs(),
        T.maximum(s, t).detach(),
        (s > 0).double(),
        s.signbit().double(),
    ),
    "parts": lambda T, s, t, d, w: (s[0], s[0, -1], s[1:, ::2], s.index_select(1, T.tensor([0, -0, 0]))),
    "shapes": lambda T, s, t, d, w: (T.cat([s, t]), T.cat([s, t], 1), s.unsqueeze(1), s.flatten(), s.unsqueeze(-1)),
}


def derivatives(T, results, variables):
    results = [result.to_dense() for result in (results if isinstance(results, tuple) else (results,))]
    loss = sum(result.sin().sum() for result in results) + sum(x.square().sum() for x in variables)
    first = T.autograd.grad(loss, variables, create_graph=True)
    second = T.autograd.grad(sum(x.sin().sum() for x in first), variables)
    return [x.detach().numpy() for x in (*results, *first, *second)]


def check(name, layout, wrap):
    def function(T, indices, values, dense, weight):
        first = matrix(T, layout, indices, values, dense.shape)
        second = matrix(T, layout, T.stack([indices[0], indices[1].flip(0)]), values.cos(), dense.shape)
        return CASES[name](T, first, second, dense, weight)

    ours = wrap(lambda *tensors: function(pliant, *tensors))
    for sizes in SIZES:
        theirs, own = operands(torch, *sizes), operands(pliant, *sizes)
        wanted = derivatives(torch, function(torch, *theirs), theirs[1:])
        for pair in zip(derivatives(pliant, ours(*own), own[1:]), wanted, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-9, atol=1e-9, strict=True)
    return ours


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_eager(name, layout):
    check(name, layout, lambda function: function)


@pytest.mark.parametrize(("name", "layout"), [("product", "csr"), ("transposed_product", "coo")])
def test_compiles_once(name, layout):
    assert check(name, layout, pliant.compile).compile_count == 1


def described(x):
    """Everything that the accessors of a sparse tensor say."""
    layout = str(x.layout).rpartition("_")[2]
    names = {"coo": ("_indices", "_values"), "csr": ("crow_indices", "col_indices", "values")}
    parts = [getattr(x, name)() for name in names.get(layout, ("ccol_indices", "row_indices", "values"))]
    facts = layout, tuple(x.shape), x._nnz(), x.sparse_dim(), x.dense_dim(), x.is_sparse, x.is_sparse_csr, x.numel()
    return *facts, [(part.tolist(), str(part.dtype).partition(".")[2]) for part in parts], x.to_dense().tolist()


def cube(T):
    return T.tensor([[[1.0, 0, 2], [0, 0, 3]], [[0, 4, 0], [5, 6, 0]]])


STORED = {
    "as_given": lambda T: T.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [3, 4, 5]),
    "coalesced": lambda T: T.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [3.0, 4, 5], (2, 4)).coalesce(),
    "hybrid": lambda T: T.sparse_coo_tensor([[1, 0, 1]], [[1.0, 2], [3, 4], [5, 6]]).coalesce(),
    "empty": lambda T: T.sparse_coo_tensor(size=(2, 3)),
    "boolean": lambda T: T.sparse_coo_tensor([[1, 1, 0]], [True, True, False]).coalesce(),
    "legacy": lambda T: T.sparse.FloatTensor(T.tensor([[0, 2]]), T.tensor([1.0, 2]), T.Size([3])),
    "csr": lambda T: T.sparse_csr_tensor(T.tensor([0, 2, 2, 3]).int(), T.tensor([0, 3, 1]).int(), [1.0, 2, 3]),
    "csc": lambda T: T.sparse_csc_tensor([0, 2, 3], [0, 2, 1], [1.0, 2, 3], (4, 2)),
    "batched_csr": lambda T: T.sparse_csr_tensor([[0, 1, 2], [0, 0, 2]], [[0, 1], [0, 2]], [[1.0, 2], [3, 4]]),
    "from_scalar": lambda T: T.tensor(2.0).to_sparse(),
    "from_cube": lambda T: cube(T).to_sparse(),
    "from_rows": lambda T: cube(T).to_sparse(2),
    "from_batch": lambda T: cube(T).to_sparse_csc(),
    "from_hybrid": lambda T: cube(T).to_sparse_csr(dense_dim=1),
    "transposed": lambda T: cube(T)[0].to_sparse_csr().t(),
    "converted": lambda T: cube(T)[1].to_sparse_csc().to_sparse_csr().to_sparse_coo(),
    "masked": lambda T: (cube(T) + 1).sparse_mask(cube(T).to_sparse()),
    "summed": lambda T: T.sparse.sum(cube(T).to_sparse(2), (0, 2)),
    "diagonals": lambda T: T.sparse.spdiags(T.arange(9).reshape(3, 3), T.tensor([0, -1, 2]), (3, 3)).coalesce(),
    "sampled": lambda T: T.sparse.sampled_addmm(cube(T)[0].to_sparse_csr(), cube(T)[1], T.ones(3, 3).tril(), alpha=2),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", STORED)
def test_what_is_stored(name):
    assert described(STORED[name](pliant)) == described(STORED[name](torch))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ops_on_the_stored_entries(layout):
    def results(T, layout):
        indices, values, dense, weight = operands(T, 5, 7, 11)
        x = T.sparse_coo_tensor(indices, values, dense.shape).coalesce()
        own = getattr(x, "to_sparse_" + layout)()
        outputs = [function(own, dim) for function in (T.sparse.softmax, T.sparse.log_softmax) for dim in (0, 1)]
        outputs += [T.sparse.mm(x.to_sparse_csr(), weight, reduce) for reduce in ("sum", "mean", "amax", "amin")]
        outputs = [output.to_dense() for output in outputs]
        gradients = T.autograd.grad(sum(output.sin().sum() for output in outputs), (values, weight))
        return [x.detach().numpy() for x in (*outputs, *gradients)]

    for pair in zip(results(pliant, layout), results(torch, "coo"), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-12)
