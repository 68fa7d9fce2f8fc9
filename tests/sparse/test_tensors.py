"""Sparse tensors as objects: errors, writes, copies, gradients of leaves, and the boundary of compiled code."""

import copy
import pickle

import pytest

import pliant
from pliant.testing import assert_close


def repeated(**options):
    return pliant.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [3.0, 4, 5], (2, 3), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pliant.sparse_coo_tensor([[0, 2]], [1.0, 2], (2,)), "index 2 is out of bounds"),
        (lambda: pliant.sparse_coo_tensor([[0, -1]], [1.0, 2]), "index -1 is out of bounds"),
        (lambda: pliant.sparse_coo_tensor([[0, 1]], [1.0]), "a column of indices for each value"),
        (lambda: pliant.sparse_coo_tensor([[0, 1]], [1.0, 2], (2, 2)), "do not make a tensor of 2"),
        (lambda: pliant.sparse_coo_tensor([[1, 0]], [1.0, 2], is_coalesced=True), "out of order"),
        (lambda: pliant.sparse_coo_tensor([[0], [0]], [1.0], (2**40, 2**40)), "2\\*\\*63"),
        (lambda: pliant.sparse_csr_tensor([0, 3], [0, 1], [1.0, 2]), "from 0 to 3 of 2"),
        (lambda: pliant.sparse_csr_tensor([0, 3, 2], [0, 1], [1.0, 2]), "must not decrease"),
        (lambda: pliant.sparse_csr_tensor([0, 2], [0, 5], [1.0, 2], (1, 5)), "index 5 is out of bounds"),
        (lambda: pliant.sparse_csr_tensor([0, 2], [0, 1], [1.0, 2], (2, 5)), "do not fit the size"),
        (lambda: repeated().values(), "call coalesce"),
        (lambda: repeated().crow_indices(), "to_sparse_csr"),
        (lambda: repeated().cos(), "turns the zeros of a sparse tensor into 1.0"),
        (lambda: repeated() + 1, "turns the zeros"),
        (lambda: repeated().cumsum(0), "to_dense"),
        (lambda: repeated().fill_(1), "dense"),
    ],
)
def test_errors(make, message):
    with pytest.raises(RuntimeError, match=message):
        make()


def test_compiled_code_checks_indices():
    total = pliant.compile(lambda indices, x: pliant.sparse_coo_tensor(indices, x, (3,)).to_dense())
    assert total(pliant.tensor([[2, 2]]), pliant.ones(2)).tolist() == [0, 0, 2]
    with pytest.raises(RuntimeError, match="index 3 is out of bounds"):
        total(pliant.tensor([[2, 3]]), pliant.ones(2))


def test_values_are_shared_and_indices_are_not():
    indices, values = pliant.tensor([[0, 1]]), pliant.tensor([1.0, 2])
    x = pliant.sparse_coo_tensor(indices, values)
    values *= 2
    indices += 100
    x._indices().fill_(100)
    assert x.to_dense().tolist() == [2, 4]
    assert x.requires_grad_().is_leaf and not values.requires_grad


def test_writes_count_a_repeated_place_once():
    x = repeated()
    x.square_()
    x *= 2
    x += pliant.eye(2, 3).to_sparse()
    assert x.to_dense().tolist() == [[33, 0, 0], [0, 1, 128]]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate):
    for x in (repeated(), repeated().to_sparse_csr()):
        assert duplicate(x).layout is x.layout
        assert_close(duplicate(x).to_dense(), x.to_dense())


def test_the_gradient_of_a_leaf_counts_a_repeated_place_once():
    x, weight = repeated(requires_grad=True), pliant.tensor([[1.0], [2], [3]])
    (x @ weight).sum().backward()
    (direct,) = pliant.autograd.grad((x @ weight).sum(), x)
    assert x.grad.is_sparse
    assert x.grad.to_dense().tolist() == direct.to_dense().tolist() == [[1, 0, 0], [0, 0, 3]]
    (passed,) = pliant.autograd.grad(x * 2, x, pliant.ones(2, 3))
    assert passed.to_dense().tolist() == [[2, 0, 0], [0, 0, 2]]
    computed = repeated() * pliant.ones((), requires_grad=True)
    assert pliant.autograd.grad((computed @ weight).sum(), computed)[0].to_dense().tolist() == [[1, 0, 0], [0, 0, 3]]


@pytest.mark.parametrize("layout", [pliant.sparse_coo, pliant.sparse_csr])
def test_arguments_and_results_compile_once(layout):
    function = pliant.compile(lambda a, x: (a @ x, (a * 2).t()))
    for rows, columns in ((3, 5), (6, 6), (1, 1), (0, 2)):
        dense, x = pliant.randn(rows, columns).relu(), pliant.randn(columns, 2)
        product, transposed = function(dense.to_sparse(layout=layout), x)
        assert_close(product, dense @ x)
        assert_close(transposed.to_dense(), 2 * dense.t())
    assert function.compile_count == 1


def test_a_huge_matrix_takes_memory_for_its_entries_only():
    size = 2**31
    x = pliant.sparse_coo_tensor([[size - 1, 5, 5], [0, 7, 7]], [1.0, 2, 3], (size, size))
    assert ((x + x.t()).sqrt() * x).coalesce().indices().tolist() == [[5, size - 1], [7, 0]]
    assert x[5, 7].item() == 5
    assert x.index_select(0, pliant.tensor([5])).sum().item() == 5


def test_printing():
    assert repr(repeated()).splitlines() == [
        "tensor(indices=tensor([[1, 0, 1],",
        "                       [2, 0, 2]]),",
        "       values=tensor([3., 4., 5.]),",
        "       size=(2, 3), nnz=3, layout=pliant.sparse_coo)",
    ]


@pytest.mark.parametrize("wrap", [lambda function: function, pliant.compile])
def test_a_sparse_parameter_trains_its_entries(wrap):
    model = pliant.nn.Module()
    model.weight = pliant.nn.Parameter(repeated())
    model = copy.deepcopy(model)
    optimizer = pliant.optim.SGD(model.parameters(), lr=1, momentum=0.5)

    @wrap
    def step(x):
        optimizer.zero_grad()
        (model.weight @ x).sum().backward()
        optimizer.step()

    for _ in range(2):
        step(pliant.ones(3))
    assert model.weight.to_dense().tolist() == [[1.5, 0, 0], [0, 0, 5.5]]
