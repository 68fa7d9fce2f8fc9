"""Attention over jagged rows, in memory that is linear in their length.

Operands: query[Tq, H, D], key[Tk, H, D], value[Tk, H, Dv], query_offsets[B + 1], key_offsets[B + 1] and scale[].
Results: output[Tq, H, Dv] and logsumexp[Tq, H]. Parameter: causal, which lets query i of a row see its keys 0 to i.
A query with no keys, or with only scores of minus infinity, gives an output of 0 and a logsumexp of minus infinity.
A hidden value has a weight of 0, so as in the plain definition it can spoil an output by being NaN or infinite.

Keys arrive a block at a time. Each query keeps its highest score so far, and relative to that the sum of its weights
and of its weighted values; both shrink when a later block brings a higher score.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import numpy as np

from pliant.backends.cpu.builder import Module, Type, Value
from pliant.backends.cpu.builder.idioms import blocks, round_up
from pliant.backends.cpu.routines.attention.tasks import SPAN, Span, Task, write_routine
from pliant.backends.cpu.routines.attention.tiles import PANEL, ROW_GROUP, Matrix, Packed, Shape, Tiles
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.vector_math import apply_function, exp_weight

_RANKS = (3, 2)
_BLOCK_KEYS = 128


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    _write_task(Task(module, element, target, _RANKS))
    write_routine(module, element, _RANKS, _plan, one_round=True)
    return module


def _plan(row: Span, round_index: Value) -> Iterator[Span]:
    """Cut a row by queries. Each span has all the keys that its queries see."""
    with blocks(0, row.queries, SPAN) as (start, queries):
        lead = row.lead + start
        yield Span(
            row.first_query + start,
            queries,
            row.first_key,
            round_index.function.minimum(row.keys, lead + queries),
            lead,
        )


def _write_task(task: Task) -> None:
    function, tiles, span = task.function, task.tiles, task.span
    query, key, value, *_, output, logsumexp = task.arrays
    task.look_ahead([output, query], [value, key])
    key_room = round_up(function.minimum(span.keys, _BLOCK_KEYS), ROW_GROUP)
    with task.workspace(
        (PANEL, task.key_size),
        (round_up(task.key_size, tiles.lanes), span.queries),
        (key_room, task.key_size),
        (key_room, task.value_size),
        (key_room, PANEL),
        (round_up(span.queries, ROW_GROUP), task.value_size),
        *[(1, span.queries)] * 3,
    ) as (queries, query_columns, keys, values, scores, sums, *per_query):
        highest, totals, factors = (packed.flat for packed in per_query)
        with blocks(0, span.queries, PANEL) as (start, count):
            tiles.pack(queries, task.by_query(query).part(start), (count, task.key_size), tiles.query_group, task.scale)
            tiles.transpose(query_columns.part(0, start), queries, (count, task.key_size))
        # A finite start keeps a score of minus infinity from being subtracted from itself.
        lowest = function.constant(tiles.vector, float(np.finfo(f"float{tiles.element.bits}").min))
        with function.loop(0, round_up(span.queries, tiles.query_group), tiles.lanes) as start:
            function.store(lowest, highest.at(start))
            function.store(function.constant(tiles.vector, 0), totals.at(start))
        with function.when(span.keys == 0):
            tiles.clear(sums, (span.queries, task.value_size))

        with blocks(0, span.keys, _BLOCK_KEYS) as (first_key, block_keys):
            tiles.pack(keys, task.by_key(key).part(first_key), (block_keys, task.key_size), ROW_GROUP)
            tiles.pack(values, task.by_key(value).part(first_key), (block_keys, task.value_size), ROW_GROUP)
            with blocks(0, span.queries, PANEL) as (start, count):
                lead = span.lead + start - first_key
                seen = function.minimum(block_keys, lead + count)
                with function.when(seen > 0):
                    columns = round_up(count, tiles.query_group)
                    tiles.multiply(scores, keys, query_columns.part(0, start), (seen, columns), task.key_size)
                    with function.loop(0, columns, tiles.lanes) as column:
                        tiles.hide_keys(scores.panel(column), seen, lead + column)
                        places = (state.at(start + column) for state in (highest, totals, factors))
                        _weigh(tiles, scores.panel(column), seen, *places)
                    shape, has_begun = (count, task.value_size), first_key > 0
                    with function.when(has_begun):
                        _scale_rows(sums.part(start), shape, factors.part(start))
                    tiles.multiply_transposed(sums.part(start), scores, values, shape, seen, has_begun)

        with function.loop(0, span.queries, tiles.lanes) as start:
            total = function.load(tiles.vector, totals.at(start))
            function.store(function.select(total == 0, 0, 1 / total), factors.at(start))
            logarithm = function.load(tiles.vector, highest.at(start)) + apply_function("log", total)
            function.store(logarithm, totals.at(start))
        tiles.unpack(task.by_query(output), sums, (span.queries, task.value_size), factors)
        logarithms = task.by_query(logsumexp)
        with function.loop(0, span.queries) as index:
            function.store(function.load(tiles.element, totals.at(index)), logarithms.at(index))


def _scale_rows(sums: Packed, shape: Shape, factors: Matrix) -> None:
    function = sums.data.function
    with function.loop(0, shape[1], PANEL) as column, function.loop(0, shape[0]) as row:
        place, factor = sums.panel(column).at(row), function.load(sums.element, factors.at(row))
        function.store(function.load(sums.element.vector(PANEL), place) * factor, place)


def _weigh(tiles: Tiles, scores: Matrix, keys: Value, highest: Value, total: Value, factor: Value) -> None:
    """Turn the scores of one vector of queries into weights, and update what those queries keep.

    `factor` receives how much the sums of earlier blocks shrink.
    """
    function, vector = keys.function, tiles.vector
    earlier = function.load(vector, highest)
    # The maximum passes over NaN, which reaches the result through its weight.
    peak = function.variable(earlier)
    with function.loop(0, keys, ROW_GROUP) as key:
        group = scores.part(key)
        peaks = [function.load(vector, group.at(index)) for index in range(ROW_GROUP)]
        peak.set(function.maximum(functools.reduce(function.maximum, peaks), peak.get()))
    latest = peak.get()
    added = function.variable(function.constant(vector, 0))
    with function.loop(0, keys, ROW_GROUP) as key:
        group = scores.part(key)
        weights = [exp_weight(function.load(vector, group.at(index)) - latest) for index in range(ROW_GROUP)]
        for index, weight in enumerate(weights):
            function.store(weight, group.at(index))
        added.set(added.get() + functools.reduce(operator.add, weights))
    shrink = exp_weight(earlier - latest)
    function.store(latest, highest)
    function.store(function.fused_multiply_add(function.load(vector, total), shrink, added.get()), total)
    function.store(shrink, factor)
