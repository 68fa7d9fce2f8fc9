"""A list that a captured loop has filled has its real length for all code, rewritten or not."""

import pytest

import pliant
from pliant.graph.errors import CaptureError


class Rows:
    def __init__(self):
        self.items = []

    @property
    def count(self):
        return len(self.items)

    def __iter__(self):
        yield from self.items


def filled(x):
    rows = Rows()
    for position in range(x.shape[0]):
        rows.items.append(position)
    return rows


def matched(x):
    match filled(x).items:
        case [_]:
            return "one"
        case _:
            return "other"


def grown_while_looped_over(x):
    items, steps = [0], 0
    for item in items:
        steps += 1
        if len(items) < x.shape[0]:
            items.append(item)
    return steps


USES = {
    "match": matched,
    "text": lambda x: f"{filled(x).items}".count(","),
    "order": lambda x: filled(x).items < [0, 1],
    "view of a dict": lambda x: list(map(len, {"rows": filled(x).items}.values())),
    "property": lambda x: filled(x).count,
    "generator": lambda x: len(list(filled(x))),
    "growth": grown_while_looped_over,
}


@pytest.mark.parametrize("name", USES)
def test_any_use_gives_eagers_answer(name):
    compiled = pliant.compile(USES[name])
    for size in (3, 1):
        assert compiled(pliant.ones(size)) == USES[name](pliant.ones(size))


def test_script_refuses_a_list_that_grows_while_it_is_looped_over():
    with pytest.raises(CaptureError, match="list that"):
        pliant.jit.script(grown_while_looped_over)(pliant.ones(3))


def test_an_arm_may_fill_a_list_of_its_own():
    def function(x):
        total = x.sum()
        if total > 0:
            items = [total]
            for position in range(x.shape[0]):
                items.append(x[position] * 2)
            total = pliant.stack(items).sum()
        return total

    scripted = pliant.jit.script(function)
    assert [scripted(x).item() for x in (pliant.ones(3), -pliant.ones(2), pliant.ones(1))] == [9, -2, 3]
    assert scripted.compile_count == 1
