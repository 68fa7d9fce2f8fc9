"""Attention over jagged rows, in memory that is linear in their length.

Operands: query[Tq, H, D], key[Tk, H, D], value[Tk, H, Dv], query_offsets[B + 1], key_offsets[B + 1] and scale[].
Results: output[Tq, H, Dv] and logsumexp[Tq, H]. Parameter: causal, which lets query i of a row see its keys 0 to i.
A query with no keys, or with only scores of minus infinity, gives an output of 0 and a logsumexp of minus infinity.

Keys arrive a block at a time. Each query keeps its highest score so far, and relative to that the sum of its weights
and of its weighted values; both shrink when a later block brings a higher score.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import numpy as np

from pliant.backends.cpu.builder import Module, Type, Value
from pliant.backends.cpu.routines.attention_tasks import COMMON_RANKS, SPAN, Span, Task, write_routine
from pliant.backends.cpu.routines.attention_tiles import ROW_GROUP, TILE_QUERIES, Matrix, Tiles, blocks, round_up
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.vector_math import apply_function, exp_weight

_RANKS = (*COMMON_RANKS, 3, 2)
_BLOCK_KEYS = 128


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    _write_task(Task(Tiles(module, element, target), _RANKS))
    write_routine(module, _RANKS, _plan, one_round=True)
    return module


def _plan(row: Span, round: Value) -> Iterator[Span]:
    """Cut a row by queries. Each span has all the keys that its queries see."""
    with blocks(row.queries, SPAN) as (start, queries):
        lead = row.lead + start
        yield Span(
            row.first_query + start, queries, row.first_key, round.function.minimum(row.keys, lead + queries), lead
        )


def _write_task(task: Task) -> None:
    function, tiles, span = task.function, task.tiles, task.span
    query, key, value, *_, output, logsumexp = task.arrays
    query_room = round_up(span.queries, TILE_QUERIES)
    key_room = round_up(function.minimum(span.keys, _BLOCK_KEYS), ROW_GROUP)
    with task.workspace(
        (TILE_QUERIES, task.key_width),
        (query_room, task.key_width),
        (key_room, task.key_width),
        (key_room, task.value_width),
        (key_room, TILE_QUERIES),
        (query_room, task.value_width),
        *[(query_room, 1)] * 3,
    ) as (staging, turned_queries, keys, values, scores, sums, highest, totals, factors):

        def query_columns(start: Value) -> Matrix:
            return Matrix(tiles.element, turned_queries.at(start), TILE_QUERIES)

        with blocks(span.queries, TILE_QUERIES) as (start, count):
            tiles.pack(
                staging, task.by_query(query).below(start), (count, task.key_size), tiles.query_group, task.scale
            )
            tiles.transpose(query_columns(start), staging, count)
        # A finite start keeps a score of minus infinity from being subtracted from itself.
        lowest = function.constant(tiles.vector, float(np.finfo(f"float{tiles.element.bits}").min))
        with function.loop(0, query_room, tiles.lanes) as start:
            function.store(lowest, highest.at(start))
            function.store(function.constant(tiles.vector, 0), totals.at(start))
        with function.when(span.keys == 0):
            tiles.clear(sums, span.queries)

        with blocks(span.keys, _BLOCK_KEYS) as (first_key, block_keys):
            tiles.pack(keys, task.by_key(key).below(first_key), (block_keys, task.key_size), ROW_GROUP)
            tiles.pack(values, task.by_key(value).below(first_key), (block_keys, task.value_size), ROW_GROUP)
            with blocks(span.queries, TILE_QUERIES) as (start, count):
                lead = span.lead + start - first_key
                seen = function.minimum(block_keys, lead + count)
                with function.when(seen > 0):
                    columns = round_up(count, tiles.query_group)
                    tiles.multiply(scores, keys, query_columns(start), (seen, task.key_size, columns))
                    with function.loop(0, columns, tiles.lanes) as column:
                        tiles.hide_keys(scores, column, seen, lead)
                        places = (state.at(start + column) for state in (highest, totals, factors))
                        _weigh(tiles, Matrix(tiles.element, scores.at(0, column), TILE_QUERIES), seen, *places)
                    tile_sums, has_begun = sums.below(start), first_key > 0
                    with function.when(has_begun):
                        tiles.unpack(tile_sums, tile_sums, (count, task.value_width), factors.below(start))
                    tiles.multiply(tile_sums, scores.transposed, values, (count, seen, task.value_size), has_begun)

        with function.loop(0, span.queries, tiles.lanes) as start:
            total = function.load(tiles.vector, totals.at(start))
            function.store(function.select(total == 0, 0, 1 / total), factors.at(start))
            logarithm = function.load(tiles.vector, highest.at(start)) + apply_function("log", total)
            function.store(logarithm, totals.at(start))
        tiles.unpack(task.by_query(output), sums, (span.queries, task.value_size), factors)
        logarithms = task.by_query(logsumexp)
        with function.loop(0, span.queries) as index:
            function.store(function.load(tiles.element, totals.at(index)), logarithms.at(index))


def _weigh(tiles: Tiles, scores: Matrix, keys: Value, highest: Value, total: Value, factor: Value) -> None:
    """Turn the scores of one vector of queries into weights, and update what those queries keep.

    `factor` receives how much the sums of earlier blocks shrink.
    """
    function, vector = keys.function, tiles.vector
    earlier = function.load(vector, highest)
    # The maximum passes over NaN, which reaches the result through its weight.
    peak = function.variable(earlier)
    with function.loop(0, keys, ROW_GROUP) as key:
        group = scores.below(key)
        peaks = [function.load(vector, group.at(index)) for index in range(ROW_GROUP)]
        peak.set(function.maximum(functools.reduce(function.maximum, peaks), peak.get()))
    latest = peak.get()
    added = function.variable(function.constant(vector, 0))
    with function.loop(0, keys, ROW_GROUP) as key:
        group = scores.below(key)
        weights = [exp_weight(function.load(vector, group.at(index)) - latest) for index in range(ROW_GROUP)]
        for index, weight in enumerate(weights):
            function.store(weight, group.at(index))
        added.set(added.get() + functools.reduce(operator.add, weights))
    shrink = exp_weight(earlier - latest)
    function.store(latest, highest)
    function.store(function.fused_multiply_add(function.load(vector, total), shrink, added.get()), total)
    function.store(shrink, factor)
