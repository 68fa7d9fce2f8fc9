"""The gradients of `attention_forward`, from its operands and results.

Operands: the forward routine's six, then output[Tq, H, Dv], logsumexp[Tq, H] and grad_output[Tq, H, Dv].
Results: grad_query, grad_key and grad_value. Parameter: causal.

Weights are recomputed a tile at a time, as exp(score - logsumexp). The gradient of a score is its weight times
`grad_output . (value - output)`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator

from pliant.backends.cpu.builder import Module, Type, Value
from pliant.backends.cpu.builder.idioms import blocks, divide_up, fold_lanes, round_up
from pliant.backends.cpu.routines.attention.tasks import SPAN, Span, Task, write_routine
from pliant.backends.cpu.routines.attention.tiles import PANEL, ROW_GROUP, Matrix, Packed, Shape, Tiles
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.vector_math import exp_weight

_RANKS = (3, 2, 3, 3, 3, 3)
_BLOCK_KEYS = 64


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    _write_task(Task(module, element, target, _RANKS))
    write_routine(module, element, _RANKS, _plan, one_round=False)
    return module


def _plan(row: Span, round_index: Value) -> Iterator[Span]:
    """Cut a row's queries and keys into parts, and pair them along one wrapped diagonal each round.

    No part appears twice in a round, so a long row uses every thread with neither extra sums nor extra memory.
    Round 0 has every part, alone if need be, and so writes every result. Later rounds add to them.
    """
    function = round_index.function
    query_parts, key_parts = divide_up(row.queries, SPAN), divide_up(row.keys, SPAN)
    most, fewest = function.maximum(query_parts, key_parts), function.minimum(query_parts, key_parts)
    pairs = function.select(round_index == 0, most, function.select(round_index < most, fewest, 0))
    with function.loop(0, pairs) as part:
        partner = (part + round_index) % most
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
    key_size, value_size, has_begun = task.key_size, task.value_size, task.round_index > 0
    with function.when(has_begun & (span.lead + span.queries <= 0)):
        function.return_()
    task.look_ahead([grad_query, output, grad_output, query], [grad_value, grad_key, value, key])
    scales = Matrix(tiles.element, scale.data, 0)
    ones = Matrix(tiles.element, function.variable(function.constant(tiles.element, 1)).slot, 0)
    key_room = round_up(span.keys, ROW_GROUP)
    with task.workspace(
        *[(key_room, key_size), (key_room, value_size)] * 2,
        *[(PANEL, key_size), (PANEL, value_size)] * 2,
        *[(round_up(size, tiles.lanes), PANEL) for size in (key_size, value_size)],
        *[(_BLOCK_KEYS, PANEL)] * 2,
        *[(1, PANEL)] * 2,
    ) as matrices:
        keys, values, key_sums, value_sums, queries, gradients, query_sums, outputs = matrices[:8]
        query_columns, gradient_columns, weights, slopes, logarithms, baselines = matrices[8:]
        tiles.pack(keys, task.by_key(key), (span.keys, key_size), ROW_GROUP)
        tiles.pack(values, task.by_key(value), (span.keys, value_size), ROW_GROUP)
        tiles.clear(key_sums, (key_room, key_size))
        tiles.clear(value_sums, (key_room, value_size))

        with blocks(0, span.queries, PANEL) as (start, count):
            group, columns = tiles.query_group, round_up(count, tiles.query_group)
            tiles.pack(queries, task.by_query(query).part(start), (count, key_size), group, task.scale)
            tiles.pack(gradients, task.by_query(grad_output).part(start), (count, value_size), group)
            tiles.pack(outputs, task.by_query(output).part(start), (count, value_size), 1)
            tiles.transpose(query_columns, queries, (count, key_size))
            tiles.transpose(gradient_columns, gradients, (count, value_size))
            _gather_logarithms(logarithms.flat, task.by_query(logsumexp).part(start), count)
            _dot_rows(tiles, baselines.flat, gradients, outputs, (count, value_size))
            visible = function.minimum(span.keys, span.lead + start + count)
            with function.when(visible <= 0):
                tiles.clear(query_sums, (count, key_size))

            with blocks(0, visible, _BLOCK_KEYS) as (first, seen):
                tiles.multiply(weights, keys.part(first), query_columns, (seen, columns), key_size)
                tiles.multiply(slopes, values.part(first), gradient_columns, (seen, columns), value_size)
                with function.loop(0, columns, tiles.lanes) as column:
                    tiles.hide_keys(weights.panel(column), seen, span.lead + start + column - first)
                    strips = (packed.panel(column) for packed in (weights, slopes, logarithms, baselines))
                    _differentiate(tiles, seen, *strips)
                tiles.multiply(value_sums.part(first), weights, gradients, (seen, value_size), count, True)
                tiles.multiply(key_sums.part(first), slopes, queries, (seen, key_size), count, True)
                tiles.multiply_transposed(query_sums, slopes, keys.part(first), (count, key_size), seen, first > 0)
            tiles.unpack(task.by_query(grad_query).part(start), query_sums, (count, key_size), scales, has_begun)

        # The packed queries carry the scale already.
        tiles.unpack(task.by_key(grad_key), key_sums, (span.keys, key_size), ones, has_begun)
        tiles.unpack(task.by_key(grad_value), value_sums, (span.keys, value_size), ones, has_begun)


def _gather_logarithms(result: Matrix, logsumexp: Matrix, count: Value) -> None:
    """Copy a tile's logsumexp. Padding, and queries that saw nothing, get infinity, which makes every weight 0."""
    function = count.function
    function.store(function.constant(result.element.vector(PANEL), math.inf), result.data)
    with function.loop(0, count) as index:
        logarithm = function.load(result.element, logsumexp.at(index))
        function.store(function.select(logarithm == -math.inf, math.inf, logarithm), result.at(index))


def _dot_rows(tiles: Tiles, result: Matrix, left: Packed, right: Packed, shape: Shape) -> None:
    """Store the dot product of each pair of rows in a tile, and pad with zeros."""
    function = tiles.function
    function.store(function.constant(tiles.element.vector(PANEL), 0), result.data)
    with function.loop(0, shape[0]) as row:
        total = function.variable(function.constant(tiles.vector, 0))
        with function.loop(0, shape[1], tiles.lanes) as column:
            first, second = (function.load(tiles.vector, side.panel(column).at(row)) for side in (left, right))
            total.set(function.fused_multiply_add(first, second, total.get()))
        function.store(fold_lanes(total.get(), operator.add), result.at(row))


def _differentiate(
    tiles: Tiles, keys: Value, weights: Matrix, slopes: Matrix, logarithms: Matrix, baselines: Matrix
) -> None:
    """For one vector of queries, turn scores into weights, and the weights' gradients into the scores'."""
    function, vector = tiles.function, tiles.vector
    logarithm, baseline = function.load(vector, logarithms.data), function.load(vector, baselines.data)
    with function.loop(0, keys, ROW_GROUP) as key:
        weight_group, slope_group = weights.part(key), slopes.part(key)
        for index in range(ROW_GROUP):
            weight = exp_weight(function.load(vector, weight_group.at(index)) - logarithm)
            slope = weight * (function.load(vector, slope_group.at(index)) - baseline)
            function.store(weight, weight_group.at(index))
            function.store(slope, slope_group.at(index))
