"""A list that a captured loop has filled has its real length for all code, rewritten or not."""

import pytest

import pliant
from pliant.graph.region_tracer import CaptureError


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


FROZEN = {
    "match": matched,
    "text": lambda x: f"{filled(x).items}".count(","),
    "order": lambda x: filled(x).items < [0, 1],
    "view of a dict": lambda x: list(map(len, {"rows": filled(x).items}.values())),
}
REFUSED = {
    "property": lambda x: filled(x).count,
    "generator": lambda x: len(list(filled(x))),
    "growth": grown_while_looped_over,
}


@pytest.mark.parametrize("name", [*FROZEN, *REFUSED])
def test_any_use_gives_eagers_answer(name):
    function = (FROZEN | REFUSED)[name]
    for compiled in (pliant.compile(function), *([pliant.jit.script(function)] if name in FROZEN else [])):
        for size in (3, 1):
            assert compiled(pliant.ones(size)) == function(pliant.ones(size))


@pytest.mark.parametrize("name", REFUSED)
def test_script_refuses_a_use_that_it_cannot_see(name):
    with pytest.raises(CaptureError, match="list that"):
        pliant.jit.script(REFUSED[name])(pliant.ones(3))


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
