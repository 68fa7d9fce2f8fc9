"""A result of a branch or a loop requires grad exactly when it does in eager code."""

import io

import pytest

import pliant


def nested_branches(x, w):
    y = x.sum(0)
    if x.sum() > 0:
        y = y + 1
        if x.sum() > 4:
            y = y * w
    return [y * 2]


def a_branch_in_a_loop(x, w):
    kept, dropped = x.sum(0), w * 2
    for row in x:
        if row[0] > 1:
            kept, dropped = kept + row * w, dropped.detach() + 1
    return [kept, dropped]


def carries_that_pass_it_on(x, w):
    first, second, third = w * 2, x.sum(0), x.sum(0) + 1
    for row in x:
        first, second, third = third + row, first.sin(), second * 2
    return [first, second, third]


def a_loop_in_a_branch(x, w):
    y = x.sum(0)
    if x.sum() > -9:
        for row in x[x[:, 0] > 1]:
            y = y + row * w
    return [y]


def a_list_of_which_some_items_have_one(x, w):
    items, step = [x.sum(0)], 0
    while step < x.sum():
        step, item = step + 1, x.sum(0) * step
        items.append(item * w if step == 3 else item)
    return [pliant.stack(items)]


ROWS = [[1, 1], [], [2], [-1, 0, 1], [2, 0, 2, 1], [1], [-9, 2]]
PROGRAMS = [nested_branches, a_branch_in_a_loop, carries_that_pass_it_on, a_loop_in_a_branch]


def observed(function, rows):
    x, w = pliant.tensor(rows, dtype=pliant.float32)[:, None].repeat(1, 2), pliant.full((2,), 0.5, requires_grad=True)
    return [(y, y.requires_grad and pliant.autograd.grad(y.sum(), w, retain_graph=True)[0]) for y in function(x, w)]


@pytest.mark.parametrize("program", [*PROGRAMS, a_list_of_which_some_items_have_one])
def test_one_program_tells_for_every_call(program):
    compiled = pliant.compile(program, fullgraph=True)
    for rows in ROWS:
        pliant.testing.assert_close(observed(compiled, rows), observed(program, rows))
    assert compiled.compile_count == 1


@pytest.mark.parametrize("program", PROGRAMS[:3])
def test_so_does_a_loaded_one(program):
    file = io.BytesIO()
    pliant.jit.save(program, file, example_inputs=(pliant.ones(3, 2), pliant.ones(2, requires_grad=True)))
    loaded = pliant.jit.load(io.BytesIO(file.getvalue()))
    for rows in ROWS:
        pliant.testing.assert_close(observed(loaded, rows), observed(program, rows))


def test_a_loop_that_only_writes_to_a_view_has_nothing_to_free():
    @pliant.compile(fullgraph=True)
    def cleared(x):
        diagonal = x.diagonal()
        for _ in range(x.shape[0] % 3):
            diagonal[1:] = 0
        return diagonal

    x = pliant.ones(4, 2, requires_grad=True)
    total = cleared(x.clone()).sum()
    total.backward()
    total.backward()
    assert x.grad.flatten().tolist() == [2, *[0] * 7]
