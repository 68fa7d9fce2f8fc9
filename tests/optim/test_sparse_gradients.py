"""With `sparse=True` training gives what it gives without, and SGD and Adagrad touch only the rows that were used."""

import contextlib
import functools
import re
import tracemalloc

import pytest

import pliant
import pliant.nn.functional as F
from pliant import nn, optim
from pliant.testing import assert_close

BATCHES = [[[1, 3, 1], [7, 1, 0]], [[4]], [[], []], [[2, 2], [9, 2], [3, 3]]]
ADAGRAD = functools.partial(optim.Adagrad, lr=0.1, lr_decay=0.1)


def loss_of(table, indices):
    rows = table(indices)
    return (rows * rows.conj()).real.sin().sum()


def plain(table, optimizer, indices):
    optimizer.zero_grad()
    loss_of(table, indices).backward()
    optimizer.step()


def twice_used_and_accumulated(table, optimizer, indices):
    (loss_of(table, indices) + loss_of(table, indices // 2)).backward()
    loss_of(table, 9 - indices).backward()
    optimizer.step()
    optimizer.zero_grad()


def never_cleared(table, optimizer, indices):
    loss_of(table, indices).backward()
    optimizer.step()


def tied_to_the_output(table, optimizer, indices):
    optimizer.zero_grad()
    ((table(indices) @ table.weight.T).sin().sum() + table.weight[2].sum()).backward()
    loss_of(table, indices).backward()
    optimizer.step()


def clipped(table, optimizer, indices):
    optimizer.zero_grad()
    loss_of(table, indices).backward()
    nn.utils.clip_grad_norm_(table.parameters(), 0.5)
    nn.utils.clip_grad_value_(table.parameters(), 0.1)
    optimizer.step()


def zeroed_in_place(table, optimizer, indices):
    loss_of(table, indices).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def jagged_bags(table, optimizer, indices):
    optimizer.zero_grad()
    bags = pliant.jagged.from_padded(indices, (indices > 1).sum(1))
    F.embedding_bag(bags, table.weight, sparse=table.sparse).sin().sum().backward()
    optimizer.step()


def changed_in_a_branch(table, optimizer, indices):
    def halve():
        table.weight.grad.mul_(0.5)

    optimizer.zero_grad()
    loss_of(table, indices).backward()
    pliant.cond(indices.sum() > 10, halve, lambda: None)
    optimizer.step()


def trained(step, make_optimizer, sparse, mode="eager", **options):
    pliant.manual_seed(0)
    table = nn.Embedding(10, 3, sparse=sparse, **{"dtype": pliant.float64, **options})
    optimizer = make_optimizer(table.parameters())
    table = pliant.compile(table) if mode == "compiled table" else table

    def run(indices):
        step(table, optimizer, indices)

    run = pliant.compile(run) if mode == "compiled" else run
    for batch in BATCHES:
        with pliant.lazy() if mode == "lazy" else contextlib.nullcontext():
            run(pliant.tensor(batch, dtype=pliant.int64))
    if mode == "compiled":
        # A gradient that is kept from call to call is missing on the first.
        assert run.compile_count == 1 + (step in (never_cleared, zeroed_in_place))
    return table.weight.detach(), table.weight.grad, optimizer.state_dict()["state"]


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize(
    "step",
    [
        plain,
        twice_used_and_accumulated,
        never_cleared,
        tied_to_the_output,
        clipped,
        zeroed_in_place,
        jagged_bags,
        changed_in_a_branch,
    ],
)
def test_steps_equal_dense_ones(step, mode):
    assert_close(trained(step, ADAGRAD, True, mode), trained(step, ADAGRAD, False))


@pytest.mark.parametrize("step", [twice_used_and_accumulated, tied_to_the_output])
def test_a_compiled_table_in_an_eager_step(step):
    assert_close(trained(step, ADAGRAD, True, "compiled table"), trained(step, ADAGRAD, False))


def test_lazy_steps_equal_dense_ones():
    assert_close(trained(plain, ADAGRAD, True, "lazy"), trained(plain, ADAGRAD, False))


@pytest.mark.parametrize(
    "make_optimizer",
    [
        functools.partial(optim.SGD, lr=0.1, maximize=True),
        functools.partial(optim.SGD, lr=0.1, momentum=0.9),
        functools.partial(optim.SGD, lr=0.1, weight_decay=0.1),
        functools.partial(optim.Adagrad, weight_decay=0.1),
        optim.AdamW,
        optim.RMSprop,
    ],
)
def test_every_optimizer_equals_its_dense_form(make_optimizer):
    assert_close(trained(plain, make_optimizer, True), trained(plain, make_optimizer, False))


@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": 1},
        {"max_norm": 1.0},
        {"scale_grad_by_freq": True},
        {"dtype": pliant.complex128},
        {"dtype": pliant.bfloat16},
    ],
)
def test_options_of_the_table(options):
    assert_close(trained(plain, ADAGRAD, True, **options), trained(plain, ADAGRAD, False, **options))


@pytest.mark.parametrize("wrap", [lambda table: table, pliant.compile])
def test_whatever_looks_at_a_gradient_sees_a_dense_one(wrap):
    table, indices, seen = wrap(nn.Embedding(3, 1, sparse=True)), pliant.tensor([2, 0, 2]), []
    assert pliant.autograd.grad(table(indices).sum(), table.weight)[0].tolist() == [[1], [0], [2]]
    F.embedding(indices, table.weight * 2, sparse=True).sum().backward()
    assert table.weight.grad.tolist() == [[2], [0], [4]]
    table.zero_grad()
    (table(indices) ** 2).sum().backward(create_graph=True)
    assert pliant.autograd.grad(table.weight.grad.sum(), table.weight)[0].tolist() == [[2], [0], [4]]
    table.weight.register_hook(lambda gradient: seen.append(gradient.tolist()))
    table(indices).sum().backward()
    assert seen == [[[1], [0], [2]]]


def test_later_writes_do_not_reach_the_gradient():
    table, indices, seed = nn.Embedding(3, 1, sparse=True), pliant.tensor([2, 0]), pliant.ones(2, 1)
    table(indices).backward(seed)
    indices.zero_()
    seed.zero_()
    assert table.weight.grad.tolist() == [[1], [0], [1]]


def test_a_step_counts_as_a_write():
    table = nn.Embedding(3, 1, sparse=True)
    earlier = (table.weight**2).sum()
    plain(table, optim.SGD(table.parameters()), pliant.tensor([1]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


@pytest.mark.parametrize("step", [plain, twice_used_and_accumulated])
@pytest.mark.parametrize("make_optimizer", [optim.SGD, optim.Adagrad])
def test_a_step_makes_nothing_as_large_as_the_table(make_optimizer, step):
    table, indices = nn.Embedding(100_003, 4, max_norm=9.0, sparse=True), pliant.tensor(BATCHES[0])
    run = functools.partial(step, table, make_optimizer(table.parameters()))
    run(indices)
    tracemalloc.start()
    run(indices)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_003


@pytest.mark.parametrize("make_optimizer", [optim.SGD, optim.Adagrad])
def test_compiled_code_loops_over_nothing_as_large_as_the_table(make_optimizer):
    table, indices = nn.Embedding(100_003, 4, sparse=True), pliant.tensor(BATCHES[0])
    step = pliant.compile(functools.partial(plain, table, make_optimizer(table.parameters())))
    kernels = [line for line in str(step.explain(indices)).splitlines() if line.lstrip().startswith("kernel for")]
    assert kernels
    assert max(int(extent) for line in kernels for extent in re.findall(r"< (\d+)", line)) < 100
