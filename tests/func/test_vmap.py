"""What `vmap` does beyond PyTorch's, against a loop over rows, and what it refuses."""

import os

import pytest

import pliant
from pliant import func, jagged, nn, vmap
from pliant.testing import assert_close


def halved(row):
    steps = pliant.zeros(())
    while row.abs().sum() > 0.5:
        row, steps = row / 2, steps + 1
    return row * steps


def branched(row):
    if row.sum() > 0:
        return row[row > 0].sqrt()
    return -row.flatten()


def filled(row):
    result = pliant.zeros(3)
    result[(row > 0).sum() % 3] = row.sum()
    return result


def cleared(row):
    result = row.exp() + row
    with pliant.no_grad():
        result.fill_(2)
    return result + row.sum(0).fill_(1)


def grown(row):
    return pliant.while_loop(
        lambda x: x.shape[0] < (row > 0).sum(), lambda x: (pliant.cat([x, x + 1]),), (row[:1, 0],)
    )[0]


RECURRENT = nn.GRU(2, 3)
# Each takes a matrix with at least one row.
FUNCTIONS = {
    "mask": lambda row: row[row[:, 0] > 0].softmax(0),
    "masked_sum": lambda row: row[row > 0].log().sum(),
    "nonzero": lambda row: (row > 0).nonzero() * row.sum(),
    "two_masks": lambda row: row[row > 0][:, None] * row[row < 0],
    "regrouped": lambda row: (row[:, :1] * row[row > 0]).reshape(-1, row.shape[0]),
    "unique": lambda row: (row * 2).long().unique() * row.mean(),
    "size": lambda row: pliant.arange((row > 0).sum()) * row.mean() / row.shape[0],
    "scores": lambda row: (row @ row.T).tril().softmax(-1) @ row,
    "gradient": func.grad(lambda row: row[row > 0].square().cumsum(0).sum()),
    "jacobian": lambda row: func.jacrev(lambda x: x.softmax(0))(row[:, 0]),
    "inner_vmap": lambda row: vmap(lambda entry: entry[entry > 0].sum())(row),
    "recurrent": lambda row: RECURRENT(row[:, None])[0],
    "choice": lambda row: pliant.cond(RECURRENT.bias_hh_l0.sum() > 0, pliant.sin, pliant.cos, (row,)),
    "filters": lambda row: nn.functional.conv1d(row.T[None], row[:1, :, None])[0],
    "loop": halved,
    "branch": branched,
    "write": filled,
    "unseen_write": cleared,
    "growth": grown,
    "gradient_of_branch": func.grad(
        lambda row: branched(row.square() - 1).sum() if row[0, 0] > 0 else row.new_ones(())
    ),
}
BATCHES = ((3, 1, 4), (2, 2), (1,))


def check(name, wrap, is_jagged):
    function, mapped = FUNCTIONS[name], wrap(vmap(FUNCTIONS[name]))
    pliant.manual_seed(1)
    for lengths in BATCHES:
        rows = [pliant.randn(length if is_jagged else lengths[0], 2).requires_grad_() for length in lengths]
        outcomes = list(map(function, rows)), mapped((jagged.from_list if is_jagged else pliant.stack)(rows)).unbind()
        losses = (sum(y.sin().sum() for y in results) + rows[0].sum() for results in outcomes)
        gradients = [pliant.autograd.grad(loss, rows, materialize_grads=True) for loss in losses]
        for got, wanted in zip((*outcomes[1], *gradients[1]), (*outcomes[0], *gradients[0]), strict=True):
            assert_close(got, wanted, rtol=1e-4, atol=1e-5)
    return mapped


@pytest.mark.parametrize("is_jagged", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_eager(name, is_jagged):
    check(name, lambda function: function, is_jagged)


@pytest.mark.parametrize("is_jagged", [False, True])
@pytest.mark.parametrize(
    "name",
    FUNCTIONS if os.environ.get("ALL_OPS") else ["mask", "loop", "branch"],
)
def test_compiles_once(name, is_jagged):
    uncompiled = pliant.stats().eager_calls
    assert check(name, pliant.compile, is_jagged).compile_count == 1
    assert pliant.stats().eager_calls == uncompiled


def test_a_result_is_jagged_by_where_its_size_came_from():
    x = pliant.ones(2, 3)
    assert vmap(lambda row: row[row > 0])(x).is_nested
    assert vmap(lambda row: row[row > 0] if row[0] > 0 else row[row < 0])(pliant.tensor([[1.0], [-1.0]])).is_nested
    assert not vmap(lambda row: row[x[0] > 0])(x).is_nested


def test_an_empty_batch():
    assert vmap(lambda row: row.sum(0))(pliant.ones(0, 3, 2)).shape == (0, 2)
    assert vmap(lambda row: row.unique())(pliant.ones(0, 3)).tolist() == []
    assert pliant.compile(vmap(halved))(pliant.ones(0, 3)).shape == (0, 3)
    with pytest.raises(RuntimeError, match="no rows"):
        vmap(halved)(pliant.ones(0, 3))


def test_jagged_rows_and_results():
    documents = jagged.from_list([[[1.0, 2.0], [3.0]], [], [[4.0]]], levels=2)
    assert vmap(lambda document: document.sum(1))(documents).tolist() == [[3, 3], [], [4]]
    assert vmap(vmap(lambda sentence: sentence[sentence > 1]))(documents).tolist() == [[[2], [3]], [], [[4]]]
    sentences = jagged.from_list([[1.0, 2.0], [3.0]])
    assert vmap(lambda scale: sentences * scale)(pliant.tensor([1.0, 2.0])).tolist() == [[[1, 2], [3]], [[2, 4], [6]]]
    wide = jagged.from_list([[[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]])
    assert vmap(lambda column: column.sum(1), 2, 1)(wide).tolist() == [[1, 2], [8, 10]]
    assert (vmap(pliant.sin)(sentences) - sentences.sin()).abs().sum() == 0


def test_a_function_that_leaves_for_numpy_runs_on_each_row():
    assert vmap(lambda row: pliant.tensor(row.numpy() * 2))(pliant.eye(2)).tolist() == [[2, 0], [0, 2]]


def test_results_share_memory_as_they_would_for_one_row():
    x = pliant.zeros(2, 2)
    view, first, second, copied = vmap(lambda row: (row[:1], row + 1, row + 1, pliant.ones(2).copy_(row)))(x)
    for result in (first, copied):
        result.add_(5)
    view.add_(2)
    assert (x.tolist(), second.tolist()) == ([[2, 0], [2, 0]], [[1, 1], [1, 1]])


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize(("randomness", "distinct"), [("different", 3), ("same", 1)])
def test_randomness(randomness, distinct, branches):
    def draw(row):
        return pliant.cond(row > 0, pliant.rand_like, pliant.rand_like, (row,)) if branches else pliant.rand_like(row)

    function, x = vmap(draw, randomness=randomness), pliant.tensor([1.0, -1.0, 2.0])
    runs = []
    for each in (function, pliant.compile(function)):
        pliant.manual_seed(0)
        runs.append([each(x).tolist(), each(x).tolist()])
        assert [len(set(values)) for values in (*runs[-1], runs[-1][0] + runs[-1][1])] == [
            distinct,
            distinct,
            2 * distinct,
        ]
    # Where eager code calls the function for each row, those rows draw one after another.
    assert runs[0] == runs[1] or (branches and randomness == "different")
    with pytest.raises(RuntimeError, match="randomness="):
        vmap(draw)(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: vmap(pliant.add)(x, x[:1]), ValueError, "same size in the mapped dimension"),
        (lambda x: vmap(pliant.add)(x, 1), ValueError, "give it None"),
        (lambda x: vmap(pliant.add, (0,))(x, x), ValueError, "nested as the arguments"),
        (lambda x: vmap(pliant.sin, 2)(x), ValueError, "tensor of 2 dimensions"),
        (lambda x: vmap(pliant.sin, (None,))(x), ValueError, "no tensor to map over"),
        (lambda x: vmap(pliant.sin, out_dims=None)(x), ValueError, "the same for all rows"),
        (lambda x: vmap(lambda row: 1)(x), ValueError, "only tensors"),
        (lambda x: vmap(pliant.sin, 1)(jagged.from_list([[1.0]])), ValueError, "along a jagged dimension"),
        (lambda x: vmap(lambda row: row[0])(jagged.from_list([[1.0], []])), IndexError, "row 1"),
        (lambda x: vmap(nn.BatchNorm1d(3))(x[:, None].expand(2, 4, 3)), RuntimeError, "all rows share"),
        (lambda x: vmap(lambda row: (row * x).sum().backward())(x.requires_grad_()), RuntimeError, "func.grad"),
        (lambda x: func.grad(pliant.sin)(x), RuntimeError, "real 0-d tensor"),
        (lambda x: func.grad(pliant.sum)(x.long()), RuntimeError, "only floating-point"),
        (lambda x: func.grad(pliant.sum, 1)(x), RuntimeError, "argnums"),
        (lambda x: func.grad(pliant.sum, has_aux=True)(x), RuntimeError, "must return a tuple"),
        (lambda x: func.jvp(pliant.sin, (x,), (x[0],)), RuntimeError, "has shape"),
        (lambda x: func.jvp(pliant.sin, (x,), (x, x)), RuntimeError, "nested"),
        (lambda x: func.jvp(pliant.ones_like, (x,), (x,), strict=True), RuntimeError, "independent"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(pliant.ones(2, 3))


def test_functional_call_leaves_the_module_as_it_was():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = weight = model[0].weight
    assert func.functional_call(model, {"0.weight": 2 * pliant.eye(2)}, pliant.ones(2)).tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        func.functional_call(model, {"0.weight": pliant.eye(3)}, pliant.ones(2))
    with pytest.raises(ValueError, match="tied"):
        func.functional_call(model, {"0.weight": pliant.eye(2), "1.weight": pliant.eye(2)}, pliant.ones(2))
    with pytest.raises(RuntimeError, match="missing keys"):
        func.functional_call(model, {}, pliant.ones(2), strict=True)
    assert model[0].weight is model[1].weight is weight


def test_lazy_mode():
    with pliant.lazy():
        result = vmap(func.grad(lambda row: row.square().sum()))(pliant.ones(2, 2) * 3) + 1
    assert result.tolist() == [[7, 7], [7, 7]]


@pytest.mark.parametrize("branches", [False, True])
def test_a_table_that_the_function_caches_stays_usable(branches):
    cache = {}

    def shifted(row):
        if not cache:
            cache.update(first=pliant.arange(2.0), second=pliant.arange(2.0))
        return row + cache["first"] if not branches or row[0] > 0 else row

    assert vmap(shifted)(pliant.eye(2)).tolist() == [[1, 1], [0, 1 if branches else 2]]
    cache["first"] += 1
    assert (cache["first"].tolist(), cache["second"].tolist()) == ([1, 2], [0, 1])


def test_a_hook_in_the_function_sees_each_row():
    def clipped(row):
        doubled = 2 * row
        doubled.register_hook(lambda gradient: gradient / gradient.sum())
        return doubled

    x = pliant.ones(3, 2, requires_grad=True)
    vmap(clipped)(x).sum().backward()
    assert x.grad.tolist() == [[1, 1]] * 3


def test_compiled_rows_broadcast_and_check_their_indices():
    function = pliant.compile(vmap(lambda row, shift, index: (row + shift)[index], (0, None, 0)))
    rows, shift = jagged.from_list([[1.0, 2.0], [3.0, 4.0, 5.0]]), pliant.ones(1)
    assert function(rows, shift, pliant.tensor([[1], [2]])).tolist() == [[3], [6]]
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        function(rows, shift, pliant.tensor([[2], [2]]))


def test_functional_call_compiles_for_a_module_without_data():
    models = [nn.Linear(2, 1) for _ in range(3)]
    (parameters, _), shell, x = func.stack_module_state(models), nn.Linear(2, 1).to("meta"), pliant.randn(4, 2)
    ensemble = pliant.compile(vmap(lambda weights: func.functional_call(shell, weights, x)), fullgraph=True)
    assert_close(ensemble(parameters), pliant.stack([model(x) for model in models]))
    assert shell.weight.is_meta


def test_batched_gradients():
    x = pliant.randn(3, requires_grad=True)
    rows = pliant.autograd.grad(x.sin(), x, pliant.eye(3), is_grads_batched=True)
    assert_close(rows, (x.detach().cos().diag(),))
