"""Fetching the next task's rows while this task multiplies.

One head of one token is a short run of memory, far from the next token's, which the processor's own prefetchers miss.
So a task lists the strips that the next one will touch, and each pass of a product's inner loop asks for one row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pliant.backends.cpu.builder import I64, POINTER, Function, Value
from pliant.backends.cpu.builder.idioms import store_words
from pliant.backends.cpu.target import CACHE_LINE_BYTES

_STRIP_BYTES = 2 * CACHE_LINE_BYTES
# Rows any longer are runs that the processor does follow.
_MOST_ROW_BYTES = 4 * _STRIP_BYTES
_MOST_MATRICES = 8
# Byte offsets in the record of a strip: its next row, the bytes between rows, and how many rows remain.
_ROW, _STRIDE, _REMAINING = 0, 8, 16
_RECORD_BYTES = 24


class Lookahead:
    """A stack of strips in a task's frame. `top` is the variable that points to the strip being fetched."""

    def __init__(self, function: Function) -> None:
        self.function = function
        records = function.stack(I64, (1 + _MOST_MATRICES * _MOST_ROW_BYTES // _STRIP_BYTES) * _RECORD_BYTES // 8)
        self.top = function.variable(records)
        # The bottom strip never ends and never moves, so taking from the stack needs no test.
        self._fill(records, 0, 2**62)

    def add(self, first_row: Value, stride_bytes: Value, rows: Value, row_bytes: Value) -> None:
        """List one of at most eight matrices. The last one listed is fetched first."""
        function = self.function
        with function.loop(0, function.minimum(row_bytes, _MOST_ROW_BYTES), _STRIP_BYTES) as start:
            self.top.set(function.offset(self.top.get(), _RECORD_BYTES))
            # A strip is named by its last byte: where it straddles three lines, the head before has the first.
            last = function.minimum(start + _STRIP_BYTES, row_bytes) - 1
            self._fill(function.offset(first_row, last), stride_bytes, rows)

    def _fill(self, row: Value, stride: Value | int, remaining: Value | int) -> None:
        store_words(self.top.get(), [row, stride, remaining])


@contextmanager
def fetching(top: Value, passes: Value) -> Iterator[Callable[[], None]]:
    """Surround a loop of `passes` passes, and give what to emit in each. `top` points to a `Lookahead.top`."""
    function = top.function
    record = function.load(POINTER, top)
    row = function.variable(function.load(POINTER, function.offset(record, _ROW)))
    stride = function.load(I64, function.offset(record, _STRIDE))

    def fetch_row() -> None:
        for back in range(0, _STRIP_BYTES, CACHE_LINE_BYTES):
            function.prefetch(function.offset(row.get(), -back), locality=2)
        row.set(function.offset(row.get(), stride))

    yield fetch_row
    remaining = function.load(I64, function.offset(record, _REMAINING)) - passes
    function.store(row.get(), function.offset(record, _ROW))
    function.store(remaining, function.offset(record, _REMAINING))
    function.store(function.offset(record, function.select(remaining > 0, 0, -_RECORD_BYTES)), top)
