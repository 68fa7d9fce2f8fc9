"""Ordinary Python control flow becomes one graph for every length, with the derivatives that PyTorch gives."""

import itertools
import math
from dataclasses import dataclass

import pytest
from control_flow.graphs import captured
from graph.test_regions import loops, with_derivatives
from graph.test_tracing import assert_one_graph_fits, normal


def rnn(T, x, weight):
    h = x.new_zeros(x.shape[0], 3)
    outputs = []
    for t in range(x.shape[1]):
        h = T.tanh(x[:, t] + h @ weight)
        outputs.append(h)
    return [h, T.stack(outputs, dim=1) if outputs else x]


def crf(T, x, weight):
    """Sequences are sorted by length, and one fewer is still running at each step."""
    alpha = x[0]
    finished = []
    for t in range(1, len(x[0])):
        running = x.shape[1] - t
        finished.append(alpha[running:])
        alpha = T.logsumexp(alpha[:running, :, None] + weight, 1) + x[1, :running]
    return [T.cat([alpha] + finished)]


def greedy(T, x, weight):
    cache, tokens = None, []
    row = weight[0]
    for _ in range(6):
        cache = row[None] if cache is None else T.cat([cache, row[None]])
        scores = T.softmax(cache @ row, 0) @ cache + x[0].sum(0)
        token = scores.argmax()
        tokens.append(token.item())
        if token == 2 and len(tokens) > x.shape[1]:
            break
        row = weight[token] * scores.tanh()
    return [cache, T.tensor(tokens) * 1.0 * weight[0, :1]]


def jumps(T, x, weight):
    total = 0
    for i, row in enumerate(x[0]):
        if row[0] > 0:
            if row[1] > 0:
                continue
            term = row @ weight[0]
        elif i > 1 and not row[2] < 0:
            break
        else:
            term = row.prod()
        total += term * i
    else:
        total = total * 2
    return [total + weight]


def search(T, x, weight):
    def find(rows):
        for i in range(len(rows)):
            for j in range(i):
                if rows[i] @ rows[j] > 0.5:
                    return rows[i] * rows[j], i - j
        return weight[0], -1

    found, distance = find(x[0] @ weight)
    return [found * distance]


def halving(T, x, weight):
    y, steps, scale = x[0] @ weight, 0, 1
    while y.abs().sum() > 0.5 and steps < 3:
        y = y.sin() / 2
        steps += 1
        scale *= 1.5
    return [y * scale + steps]


def reads_its_list(T, x, weight):
    states = [weight[0]]
    for row, other in zip(x[0], x[1]):
        states.append(T.tanh(states[-1] @ weight + row) * other + T.stack(states).mean(0))
    return [T.stack(states[::-1]), sum(states)]


def filters(T, x, weight):
    kept = [row @ weight for row in reversed(x[0]) if row.sum() > 0]
    total = sum(x[1, t].pow(2).sum() for t in range(x.shape[1] - 1, -1, -2))
    return [T.stack([weight[0], weight[1]] + kept) + total]


@dataclass
class Memory:
    hidden: list
    steps: int = 0


def mutates_objects(T, x, weight):
    memory, table = Memory([weight[0], weight[1]]), {"best": -math.inf}

    def advance(row, *, gain):
        memory.steps += 1
        for layer in range(2):
            row = memory.hidden[layer] = T.tanh(row * memory.hidden[layer] + gain)
        return row

    for row in x.unbind(1):
        table["best"] = max(table["best"], advance(row[0], **{"gain": 0.5}).sum())
    return [*memory.hidden, T.exp(table["best"] - weight) * memory.steps]


def sizes(T, x, weight):
    n = len(x[0])
    assert x.shape[2:] == weight.shape[1:], f"got {x.shape}"
    half = min(n, max(int(n / 2), 1))
    scale = math.sqrt(n + 1) + round(n / 3) + math.log(float(n) + 2, 3) + (n in (1, 3)) + (1 < n <= 3)
    return [x[:, :half] * scale * ((n and 2) or 5)]


def until(T, x, weight):
    y = weight[0]
    for step in itertools.count(1):
        y = T.tanh(y @ weight)
        if step >= x.shape[1]:
            return [y]


def fills_a_cache(T, x, weight):
    cache = T.zeros_like(x[0])
    position = 0
    while True:
        if position >= len(cache):
            break
        cache[position] = T.tanh(cache[:position].sum(0) @ weight + x[1, position])
        position += 1
    return [cache]


PROGRAMS = [
    rnn, crf, greedy, jumps, search, halving, reads_its_list, filters, mutates_objects, sizes, until, fills_a_cache
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_graph_fits_every_length(program):
    graph = assert_one_graph_fits(
        with_derivatives(program), lambda n: (normal(2, n, 3), normal(3, 3)), sizes=(4, 0, 1, 3), trace=captured
    )
    assert loops(graph) or program is sizes
