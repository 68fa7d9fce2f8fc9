"""The gradients of `attention_forward`, from its operands and results.

Operands: the forward routine's six, then output[Tq, H, Dv], logsumexp[Tq, H] and grad_output[Tq, H, Dv].
Results: grad_query, grad_key and grad_value. Parameter: causal.

Weights are recomputed a tile at a time, as exp(score - logsumexp). The gradient of a score is its weight times
`grad_output . (value - output)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from pliant.backends.cpu.builder import Module, Type, Value
from pliant.backends.cpu.routines.attention_tasks import COMMON_RANKS, SPAN, Span, Task, span_count, write_routine
from pliant.backends.cpu.routines.attention_tiles import ROW_GROUP, TILE_QUERIES, Matrix, Tiles, blocks, round_up
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.vector_math import exp_weight

_RANKS = (*COMMON_RANKS, 3, 2, 3, 3, 3, 3)
_BLOCK_KEYS = 64


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    _write_task(Task(Tiles(module, element, target), _RANKS))
    write_routine(module, _RANKS, _plan, one_round=False)
    return module


def _plan(row: Span, round: Value) -> Iterator[Span]:
    """Cut a row's queries and keys into parts, and pair them along one wrapped diagonal each round.

    No part appears twice in a round, so a long row uses every thread with neither extra sums nor extra memory.
    Round 0 has every part, alone if need be, and so writes every result. Later rounds add to them.
    """
    function = round.function
    query_parts, key_parts = span_count(row.queries), span_count(row.keys)
    most, fewest = function.maximum(query_parts, key_parts), function.minimum(query_parts, key_parts)
    pairs = function.select(round == 0, most, function.select(round < most, fewest, 0))
    with function.loop(0, pairs) as part:
        partner = (part + round) % most
        query_start = function.minimum(function.select(query_parts == fewest, part, partner) * SPAN, row.queries)
        key_start = function.minimum(function.select(query_parts == fewest, partner, part) * SPAN, row.keys)
        yield Span(
            row.first_query + query_start,
            function.minimum(row.queries - query_start, SPAN),
            row.first_key + key_start,
            function.minimum(row.keys - key_start, SPAN),
            row.lead + query_start - key_start,
        )


def _write_task(task: Task) -> None:
    function, tiles, span = task.function, task.tiles, task.span
    query, key, value, _, _, scale, output, logsumexp, grad_output, grad_query, grad_key, grad_value = task.arrays
    has_begun = task.round > 0
    with function.when(has_begun & (span.lead + span.queries <= 0)):
        function.return_()
    scales = Matrix(tiles.element, scale.data, 0)
    ones = Matrix(tiles.element, function.variable(function.constant(tiles.element, 1)).slot, 0)
    key_room = round_up(span.keys, ROW_GROUP)
    with task.workspace(
        *[(key_room, task.key_width), (key_room, task.value_width)] * 2,
        *[(TILE_QUERIES, task.key_width), (TILE_QUERIES, task.value_width)] * 2,
        (task.key_width, TILE_QUERIES),
        (task.value_width, TILE_QUERIES),
        *[(_BLOCK_KEYS, TILE_QUERIES)] * 2,
        *[(TILE_QUERIES, 1)] * 2,
    ) as matrices:
        keys, values, key_sums, value_sums, queries, gradients, query_sums, outputs = matrices[:8]
        query_columns, gradient_columns, weights, slopes, logarithms, baselines = matrices[8:]
        tiles.pack(keys, task.by_key(key), (span.keys, task.key_size), ROW_GROUP)
        tiles.pack(values, task.by_key(value), (span.keys, task.value_size), ROW_GROUP)
        tiles.clear(key_sums, key_room)
        tiles.clear(value_sums, key_room)

        with blocks(span.queries, TILE_QUERIES) as (start, count):
            group, columns = tiles.query_group, round_up(count, tiles.query_group)
            tiles.pack(queries, task.by_query(query).below(start), (count, task.key_size), group, task.scale)
            tiles.pack(gradients, task.by_query(grad_output).below(start), (count, task.value_size), group)
            tiles.pack(outputs, task.by_query(output).below(start), (count, task.value_size), 1)
            _gather_logarithms(tiles, logarithms, task.by_query(logsumexp).below(start), count)
            _dot_rows(tiles, baselines, gradients, outputs, count)
            tiles.transpose(query_columns, queries, count)
            tiles.transpose(gradient_columns, gradients, count)
            visible = function.minimum(span.keys, span.lead + start + count)
            with function.when(visible <= 0):
                tiles.clear(query_sums, count)

            with blocks(visible, _BLOCK_KEYS) as (first_key, seen):
                block_keys = keys.below(first_key)
                tiles.multiply(weights, block_keys, query_columns, (seen, task.key_size, columns))
                tiles.multiply(slopes, values.below(first_key), gradient_columns, (seen, task.value_size, columns))
                with function.loop(0, columns, tiles.lanes) as column:
                    tiles.hide_keys(weights, column, seen, span.lead + start - first_key)
                    _differentiate(tiles, weights, slopes, logarithms, baselines, column, seen)
                tiles.multiply(value_sums.below(first_key), weights, gradients, (seen, count, task.value_size), True)
                tiles.multiply(key_sums.below(first_key), slopes, queries, (seen, count, task.key_size), True)
                tiles.multiply(query_sums, slopes.transposed, block_keys, (count, seen, task.key_size), first_key > 0)
            tiles.unpack(task.by_query(grad_query).below(start), query_sums, (count, task.key_size), scales, has_begun)

        # The packed queries carry the scale already.
        tiles.unpack(task.by_key(grad_key), key_sums, (span.keys, task.key_size), ones, has_begun)
        tiles.unpack(task.by_key(grad_value), value_sums, (span.keys, task.value_size), ones, has_begun)


def _gather_logarithms(tiles: Tiles, packed: Matrix, logsumexp: Matrix, count: Value) -> None:
    """Copy a tile's logsumexp. Padding, and queries that saw nothing, get infinity, which makes every weight 0."""
    function = count.function
    function.store(function.constant(tiles.element.vector(TILE_QUERIES), math.inf), packed.data)
    with function.loop(0, count) as index:
        logarithm = function.load(tiles.element, logsumexp.at(index))
        function.store(function.select(logarithm == -math.inf, math.inf, logarithm), packed.at(index))


def _dot_rows(tiles: Tiles, result: Matrix, left: Matrix, right: Matrix, count: Value) -> None:
    """Store the dot product of each pair of packed rows in a tile."""
    function = count.function
    function.store(function.constant(tiles.element.vector(TILE_QUERIES), 0), result.data)
    with function.loop(0, count) as row:
        total = function.variable(function.constant(tiles.vector, 0))
        with function.loop(0, left.row_stride, tiles.lanes) as column:
            pair = (function.load(tiles.vector, side.at(row, column)) for side in (left, right))
            total.set(function.fused_multiply_add(next(pair), next(pair), total.get()))
        function.store(function.reduce("add", total.get()), result.at(row))


def _differentiate(
    tiles: Tiles, weights: Matrix, slopes: Matrix, logarithms: Matrix, baselines: Matrix, column: Value, keys: Value
) -> None:
    """For one vector of queries, turn scores into weights, and the weights' gradients into the scores'."""
    function, vector = keys.function, tiles.vector
    logarithm, baseline = function.load(vector, logarithms.at(column)), function.load(vector, baselines.at(column))
    with function.loop(0, keys, ROW_GROUP) as key:
        places = [(weights.at(key + index, column), slopes.at(key + index, column)) for index in range(ROW_GROUP)]
        loaded = [(function.load(vector, score), function.load(vector, slope)) for score, slope in places]
        for (weight_place, slope_place), (score, slope) in zip(places, loaded):
            weight = exp_weight(score - logarithm)
            function.store(weight, weight_place)
            function.store(weight * (slope - baseline), slope_place)
