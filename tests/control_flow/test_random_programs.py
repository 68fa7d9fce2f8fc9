"""Random nests of branches, loops and jumps give the same results captured as they do in Python."""

import random

import numpy as np
from control_flow.graphs import captured

import pliant
from pliant.graph.errors import CaptureError
from pliant.graph.interpreter import interpret
from pliant.graph.size_nodes import GuardMiss

STATEMENTS = ["a = (a + b).sin()", "b = a * 0.5 + k", "k += 1", "a, b = b, a", "rows.append(a)", "t = b.cos(); a = t"]
STATEMENTS += ["k = k * 2 % 5", "a += 1", "b = a", "box['v'] = box['v'] - a", "k += len(rows)"]
CONDITIONS = ["a > 0.3", "k % 2", "len(x) > 2", "b < a and k > 0", "not k or a < 0"]
RESULT = "return [a, b + k + box['v'], pliant.stack(rows)]"


def block(rng, depth, jumps):
    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.random() if depth else 1
        if kind < 0.3:
            lines += [f"if {rng.choice(CONDITIONS)}:", *block(rng, depth - 1, jumps)]
            lines += [f"    {rng.choice(jumps)}"] if rng.random() < 0.6 else []
        elif kind < 0.5:
            heads = [["for row in x:", "    b = b + row"], ["for i in range(2):"], ["while k < len(x):", "    k = 9"]]
            head = rng.choice(heads[:2] if depth > 1 else heads)
            body = [] if "while" in head[0] else block(rng, depth - 1, [RESULT, "break", "continue", "break"])
            lines += head + body
        else:
            lines.append(rng.choice(STATEMENTS))
        if kind < 0.5 and rng.random() < 0.3:
            lines += ["else:", *block(rng, depth - 1, jumps)]
    return ["    " + line for line in lines]


def program(seed):
    start = "def f(pliant, x):\n    a, b, k, rows, box = x.sum(), x.prod(), 0, [x.sum()], {'v': 0}"
    return "\n".join([start, *block(random.Random(seed), 3, [RESULT]), "    " + RESULT, ""])


def count_agreements(seed):
    """At how many of five lengths one graph applies. It is right wherever it does."""
    exec(program(seed), names := {})
    function = names["f"]
    arrays = [np.random.default_rng(n).standard_normal(n) for n in (3, 0, 1, 2, 5)]
    try:
        graph = captured(function, arrays[0])
    except CaptureError:
        return 0
    count = 0
    for array in arrays:
        try:
            found = interpret(graph, [array])
        except GuardMiss:
            continue
        count += 1
        for got, want in zip(found, function(pliant, pliant.tensor(array)), strict=True):
            np.testing.assert_allclose(got, want.numpy(), rtol=1e-9, atol=1e-12, err_msg=program(seed))
    return count


def test_captured_programs_agree_with_python():
    # The last four write in place to tensors that they have collected, or collect nothing at one length.
    assert sum(map(count_agreements, (*range(17), 17, 343, 361, 467))) >= 80
