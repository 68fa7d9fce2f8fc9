"""What each primitive expects of its operands and parameters. The names here are those of the saved format.

Ops establish these facts before they call a primitive, so only a graph from a file has to be held against them.
A rule yields conditions in an order in which each may rely on those before it. A condition is a bool, or a margin:
a size that must not be negative.
"""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, FLOATING, INTEGER, DType
from pliant.core.primitive import Index, TensorType
from pliant.graph.ir import Graph
from pliant.graph.regions import seen_from_outside
from pliant.graph.verify import kinds_of
from pliant.primitives.elementwise import broadcast_shape
from pliant.primitives.views import replaced
from pliant.sizes.arithmetic import floor_divide, maximum, minimum, remainder
from pliant.sizes.expression import Expression, Size, Symbol, product
from pliant.sizes.scope import equality_margin

Conditions = Iterator[Size]
Test = Callable[[Any], bool]


class Signature(NamedTuple):
    """The contract of one primitive."""

    # A pattern with a letter for each operand: `i` is int64, `b` is bool, `a` is any dtype, and every `T` has one
    # dtype, of one of the `kinds`.
    operands: str
    kinds: tuple[int, ...]
    params: dict[str, Test]
    rule: Callable[..., Conditions]

    def accepts(self, types: Sequence[TensorType]) -> bool:
        """Whether the operands have the right number and dtypes."""
        letters = self.operands.rstrip("*")
        is_open = letters != self.operands
        if len(types) < len(letters) - is_open or (len(types) > len(letters) and not is_open):
            return False
        paired = list(zip(letters.ljust(len(types), letters[-1:] or "a"), (each.dtype for each in types)))
        shared = {dtype for letter, dtype in paired if letter == "T"}
        fixed = all(dtype is _FIXED[letter] for letter, dtype in paired if letter in _FIXED)
        return fixed and len(shared) <= 1 and all(dtype.kind in self.kinds for dtype in shared)


SIGNATURES: dict[str, Signature] = {}

_FIXED = {"i": dtypes.int64, "b": dtypes.bool}
_ANY = (BOOLEAN, INTEGER, FLOATING, COMPLEX)
_REAL = (BOOLEAN, INTEGER, FLOATING)
_INEXACT = (FLOATING, COMPLEX)


def _signature(names: str, operands: str, kinds: tuple[int, ...] = _ANY, /, **params: Test) -> Callable[[Any], Any]:
    def register(rule: Callable[..., Conditions]) -> Callable[..., Conditions]:
        SIGNATURES.update(dict.fromkeys(names.split(), Signature(operands, kinds, params, rule)))
        return rule

    return register


# Kinds of parameters.


def _is(*kinds: type) -> Test:
    return lambda param: isinstance(param, kinds)


def _one_of(*choices: str) -> Test:
    return lambda param: isinstance(param, str) and param in choices


def _tuple_of(test: Test) -> Test:
    return lambda param: isinstance(param, tuple) and all(map(test, param))


def _optional(test: Test) -> Test:
    return lambda param: param is None or test(param)


def _size(param: Any) -> bool:
    return isinstance(param, Expression) or (isinstance(param, int) and -(2**63) <= param < 2**63)


def _count(param: Any) -> bool:
    return isinstance(param, int) and 0 <= param < 2**31


def _shown(param: Any) -> bool:
    return all(map(_shown, param)) if isinstance(param, tuple) else isinstance(param, str) or _number(param)


def _error(param: Any) -> bool:
    return isinstance(param, type) and issubclass(param, Exception)


_flag, _text, _dtype, _region = _is(bool), _is(str), _is(DType), _is(Graph)
_number = _is(int, float, complex, Expression)
_sizes, _counts = _tuple_of(_size), _tuple_of(_count)


# Parts of rules.


def _same(first: Sequence[Size], second: Sequence[Size]) -> Conditions:
    yield len(first) == len(second)
    for left, right in zip(first, second):
        yield equality_margin(left, right)


def _spreads_to(shape: Index, whole: Index) -> Conditions:
    yield len(shape) <= len(whole)
    for size, target in zip(reversed(shape), reversed(whole)):
        if size != 1:
            yield from _same([size], [target])


def _are_axes(axes: Sequence[int], x: TensorType) -> bool:
    return len(set(axes)) == len(axes) and all(axis < len(x.shape) for axis in axes)


def _have_ranks(types: Sequence[TensorType], *ranks: int) -> bool:
    return tuple(len(each.shape) for each in types) == ranks


def _stays_inside(size: Size, origin: Size, steps: Sequence[Size], counts: Sequence[Size]) -> Conditions:
    """Every `origin + sum(index * step)` lies in `range(size)`, unless some count is zero."""
    reaches = [(maximum(count, 1) - 1) * step for step, count in zip(steps, counts)]
    lowest = origin + sum(minimum(reach, 0) for reach in reaches)
    highest = origin + sum(maximum(reach, 0) for reach in reaches)
    for margin in (lowest, size - 1 - highest):
        for count in counts:
            margin = maximum(margin, -count)
        yield margin


def _can_fill(template: str, count: int) -> bool:
    """Whether the fields of `template` only show `count` values, and reach no attribute or item of them."""
    fields = [field[1:] for field in string.Formatter().parse(template) if field[1] is not None]
    is_numbered = any(name for name, _, _ in fields)
    for position, (name, style, conversion) in enumerate(fields):
        if not re.fullmatch("[0-9]{1,4}" if is_numbered else "", name or "") or int(name or position) >= count:
            return False
        if conversion not in (None, "r", "s") or not re.fullmatch(r"(\.[0-9]{1,2})?[defg]?", style or ""):
            return False
    return True


# Elements.


def _broadcast(*inputs: TensorType) -> Conditions:
    for x in inputs:
        yield from _spreads_to(x.shape, broadcast_shape(*(each.shape for each in inputs)))


def _nothing(*inputs: TensorType, **params: Any) -> Conditions:
    yield from ()


for _names, _operands, _kinds in (
    ("add subtract multiply equal not_equal overwrite", "TT", _ANY),
    ("floor_divide remainder fmod maximum minimum at_least at_most less less_equal", "TT", _REAL),
    ("and or xor shift_left shift_right", "TT", (BOOLEAN, INTEGER)),
    ("not", "T", (BOOLEAN, INTEGER)),
    ("divide pow", "TT", _INEXACT),
    ("copysign hypot atan2 complex", "TT", (FLOATING,)),
    ("where", "bTT", _ANY),
    ("negate sign conj detach", "T", _ANY),
    ("absolute relu floor ceil trunc round", "T", _REAL),
    ("magnitude imaginary_part as_real", "T", (COMPLEX,)),
    ("sqrt exp exp2 expm1 log log2 log10 log1p sigmoid", "T", _INEXACT),
    ("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", "T", _INEXACT),
    ("erf erfc erfinv lgamma log_sigmoid", "T", (FLOATING,)),
):
    _signature(_names, _operands, _kinds)(_broadcast)

_signature("cast", "T", dtype=_dtype)(_nothing)
_signature("polygamma", "T", (FLOATING,), order=_count)(_nothing)
_signature("iota", "", length=_size)(_nothing)
_signature("full", "", shape=_sizes, value=_number, dtype=_dtype)(_nothing)
_signature("literal", "", array=_is(np.ndarray))(_nothing)


@_signature("bitcast", "T", _REAL, dtype=_dtype)
def _bitcast(x: TensorType, dtype: DType) -> Conditions:
    yield dtype.itemsize == x.dtype.itemsize and not dtype.is_complex


@_signature("random_bits", "i", shape=_sizes, dtype=_dtype)
def _random_bits(state: TensorType, shape: Index, dtype: DType) -> Conditions:
    yield not state.shape and dtype in (dtypes.int32, dtypes.int64)


# Views.


@_signature("reshape", "T", shape=_sizes)
def _reshape(x: TensorType, shape: Index) -> Conditions:
    yield from _same([product(x.shape)], [product(shape)])


@_signature("refine", "T", shape=_sizes)
def _refine(x: TensorType, shape: Index) -> Conditions:
    yield from _same(x.shape, shape)


@_signature("expand", "T", shape=_sizes)
def _expand(x: TensorType, shape: Index) -> Conditions:
    yield from _spreads_to(x.shape, shape)


@_signature("permute", "T", axes=_counts)
def _permute(x: TensorType, axes: tuple[int, ...]) -> Conditions:
    yield sorted(axes) == list(range(len(x.shape)))


@_signature("slice", "T", axis=_count, start=_size, length=_size, step=_size)
def _slice(x: TensorType, axis: int, start: Size, length: Size, step: Size) -> Conditions:
    yield _are_axes([axis], x)
    yield from _stays_inside(x.shape[axis], start, [step], [length])


@_signature("update_slice", "TT", axis=_count, start=_size, step=_size, combiner=_one_of("replace", "add"))
def _update_slice(base: TensorType, update: TensorType, axis: int, start: Size, step: Size, **_: Any) -> Conditions:
    yield _are_axes([axis], base) and _are_axes([axis], update)
    yield from _same(replaced(base.shape, axis, 0), replaced(update.shape, axis, 0))
    yield from _slice(base, axis, start, update.shape[axis], step)


@_signature("affine", "T", shape=_sizes, origin=_sizes, steps=_tuple_of(_sizes))
def _affine(x: TensorType, shape: Index, origin: Index, steps: tuple[Index, ...]) -> Conditions:
    yield len(steps) == len(shape) and all(len(vector) == len(x.shape) for vector in (origin, *steps))
    for axis, size in enumerate(x.shape):
        yield from _stays_inside(size, origin[axis], [vector[axis] for vector in steps], shape)


@_signature("as_complex", "T", (FLOATING,))
def _as_complex(x: TensorType) -> Conditions:
    yield x.dtype.to_complex().to_real() is x.dtype
    yield from _same(x.shape[-1:], [2])


@_signature("concatenate", "TT*", axis=_count)
def _concatenate(*inputs: TensorType, axis: int) -> Conditions:
    for x in inputs:
        yield _are_axes([axis], x)
        yield from _same(replaced(x.shape, axis, 0), replaced(inputs[0].shape, axis, 0))


# Positions.


@_signature("gather look_up_rows", "Tii*")
def _gather(x: TensorType, *indices: TensorType) -> Conditions:
    yield len(indices) <= len(x.shape)
    yield from _broadcast(*indices)


@_signature("scatter", "TTii*", combiner=_one_of("replace", "add", "multiply", "minimum", "maximum"))
@_signature("scatter_reduce", "TTii*", combiner=_one_of("multiply", "minimum", "maximum"))
def _scatter(base: TensorType, update: TensorType, *indices: TensorType, combiner: str) -> Conditions:
    yield from _gather(base, *indices)
    yield from _same(update.shape, broadcast_shape(*(index.shape for index in indices)) + base.shape[len(indices) :])


@_signature("relocate", "TTii", fuses=_flag)
def _relocate(x: TensorType, filler: TensorType, sources: TensorType, targets: TensorType, **_: Any) -> Conditions:
    yield _have_ranks([x, filler, sources], 2, 0, 1)
    yield from _same(targets.shape, x.shape[:1])


@_signature("true_positions", "b", count=_size)
def _true_positions(mask: TensorType, count: Size) -> Conditions:
    yield _have_ranks([mask], 1)
    yield mask.shape[0] - count


@_signature("argsort", "T", _REAL, count=_size, descending=_flag)
@_signature("argsort_rows", "T", _REAL)
def _argsort(rows: TensorType, count: Size = 0, **_: Any) -> Conditions:
    yield _have_ranks([rows], 2)
    yield rows.shape[1] - count


@_signature("search_sorted", "TT", _REAL, right=_flag)
def _search_sorted(rows: TensorType, values: TensorType, right: bool) -> Conditions:
    yield _have_ranks([rows, values], 2, 2)
    yield from _spreads_to(rows.shape[:1], values.shape[:1])


# Reductions, scans and segments.


@_signature("sum product", "T", axes=_counts)
@_signature("max min", "T", _REAL, axes=_counts)
def _reduction(x: TensorType, axes: tuple[int, ...]) -> Conditions:
    yield _are_axes(axes, x)


@_signature("running_sum running_product running_maximum", "T", reverse=_flag)
@_signature("recurrence", "TT", reverse=_flag)
def _scan(*inputs: TensorType, reverse: bool) -> Conditions:
    yield _have_ranks(inputs[:1], 3)
    yield from _same(inputs[0].shape, inputs[-1].shape)


@_signature("segment_ids", "i", total=_size)
def _offsets(offsets: TensorType, **_: Any) -> Conditions:
    yield _have_ranks([offsets], 1)
    yield offsets.shape[0] - 1


@_signature("segment_sum", "Ti", combiner=_one_of("add"))
@_signature("segment_extremum", "Ti", _REAL, combiner=_one_of("maximum", "minimum"))
@_signature("segment_fft", "Ti", (COMPLEX,), power=_is(int, float), inverse=_flag)
def _segments(x: TensorType, offsets: TensorType, **_: Any) -> Conditions:
    yield len(x.shape) > 0
    yield from _offsets(offsets)


@_signature("spread", "Tii")
def _spread(per_segment: TensorType, ids: TensorType, offsets: TensorType) -> Conditions:
    yield len(per_segment.shape) > 0 and _have_ranks([ids, offsets], 1, 1)
    yield from _same([per_segment.shape[0] + 1], offsets.shape)


@_signature("segment_running_maximum", "Ti", _REAL, reverse=_flag)
def _segment_scan(x: TensorType, ids: TensorType, reverse: bool) -> Conditions:
    yield len(x.shape) > 0
    yield from _same(x.shape[:1], ids.shape)


# Products and windows.


@_signature("matmul", "TT")
def _matmul(left: TensorType, right: TensorType) -> Conditions:
    yield len(left.shape) >= 2 and len(right.shape) >= 2
    yield from _same((*left.shape[:-2], left.shape[-1]) if len(right.shape) > 2 else left.shape[-1:], right.shape[:-1])


@_signature("block_matmul", "TT" + "i" * 15, heads=_size, total=_size)
def _block_matmul(*inputs: TensorType, heads: Size, total: Size) -> Conditions:
    yield all(len(x.shape) == 1 for x in inputs)
    yield heads
    for vector in inputs[3:]:
        yield from _same(vector.shape, inputs[2].shape)


@_signature("attention_forward", "TTTiiT", (FLOATING,), causal=_flag)
@_signature("attention_backward", "TTTiiTTTT", (FLOATING,), causal=_flag)
def _attention(*inputs: TensorType, causal: bool) -> Conditions:
    yield _have_ranks(inputs[:6], 3, 3, 3, 1, 1, 0)
    query, key, value, query_offsets, key_offsets, _, *results = (x.shape for x in inputs)
    yield from _offsets(inputs[3])
    yield from _same((*query[1:], *key[:2], *query_offsets), (*key[1:], *value[:2], *key_offsets))
    for shape, expected in zip(results, ((*query[:2], value[2]), query[:2], (*query[:2], value[2]))):
        yield from _same(shape, expected)


_WINDOW: dict[str, Test] = {"kernel": _sizes, "stride": _sizes, "padding": _sizes, "dilation": _sizes, "groups": _size}


def _convolved(image: Index, filters: Index, response: Index, groups: Size, **window: Index) -> Conditions:
    yield (len(image), len(filters), len(response)) == (5, 2, 5) and all(len(each) == 3 for each in window.values())
    yield from (size - 1 for size in (groups, *window["kernel"], *window["stride"], *window["dilation"]))
    yield from _same((image[0], filters[0], remainder(filters[0], groups)), (*response[:2], 0))
    yield from _same((filters[1] * groups, remainder(image[1], groups)), (image[1] * product(window["kernel"]), 0))


@_signature("convolution", "TT", size=_sizes, **_WINDOW)
def _convolution(image: TensorType, filters: TensorType, size: Index, **window: Any) -> Conditions:
    yield from _convolved(image.shape, filters.shape, (*image.shape[:1], *filters.shape[:1], *size), **window)


@_signature("transposed_convolution", "TT", size=_sizes, **_WINDOW)
def _transposed_convolution(response: TensorType, filters: TensorType, size: Index, **window: Any) -> Conditions:
    yield from _convolved((*response.shape[:1], *size), filters.shape, response.shape, **window)


@_signature("convolution_filters", "TT", depth=_size, **_WINDOW)
def _convolution_filters(image: TensorType, response: TensorType, depth: Size, **window: Any) -> Conditions:
    yield from _convolved(image.shape, (*response.shape[1:2], depth), response.shape, **window)


_STEPS: dict[str, Test] = {"axis": _count, "stride": _size, "padding": _size, "dilation": _size}


@_signature("windows", "T", taps=_size, count=_size, fill=_number, **_STEPS)
def _windows(x: TensorType, axis: int, stride: Size, dilation: Size, **_: Any) -> Conditions:
    yield _are_axes([axis], x)
    yield from (stride - 1, dilation - 1)


@_signature("overlap_add", "T", length=_size, **_STEPS)
def _overlap_add(taps: TensorType, axis: int, **steps: Any) -> Conditions:
    yield from _windows(taps, axis + 1, **steps)


# NumPy evaluates these in every mode, and checks the rest itself.


@_signature("determinant adjugate log_determinant eigh", "T", _INEXACT)
@_signature("cholesky", "T", _INEXACT, upper=_flag)
def _square(a: TensorType, **_: Any) -> Conditions:
    yield len(a.shape) >= 2
    yield from _same(a.shape[-1:], a.shape[-2:-1])


@_signature("solve", "TT", _INEXACT, op=_optional(_text))
def _solve(a: TensorType, b: TensorType, op: str | None) -> Conditions:
    yield from _square(a)
    yield from _same(a.shape[:-1], b.shape[:-1])


@_signature("qr", "T", _INEXACT)
def _tall(a: TensorType) -> Conditions:
    yield len(a.shape) >= 2
    yield a.shape[-2] - a.shape[-1]


@_signature("svd", "T", _INEXACT, is_full=_flag)
def _matrices(a: TensorType, is_full: bool) -> Conditions:
    yield len(a.shape) >= 2


@_signature("fft", "T", (COMPLEX,), axes=_counts, power=_is(int, float), inverse=_flag)
@_signature("rfft", "T", (FLOATING,), axes=_counts, power=_is(int, float))
def _transform(x: TensorType, axes: tuple[int, ...], **_: Any) -> Conditions:
    yield _are_axes(axes, x)


@_signature("irfft", "T", (COMPLEX,), axes=_counts, power=_is(int, float), length=_size)
def _inverse_real_transform(x: TensorType, axes: tuple[int, ...], length: Size, **_: Any) -> Conditions:
    yield len(axes) > 0 and _are_axes(axes, x)
    yield from _same([x.shape[axes[-1]]], [floor_divide(length, 2) + 1])


# Checks and regions.


@_signature("item", "i")
def _item(value: TensorType) -> Conditions:
    yield not value.shape


@_signature("check", "", margin=_size, error=_error, template=_text, values=_tuple_of(_shown))
@_signature("ensure", "ba*", error=_error, template=_text, values=_tuple_of(_shown))
def _message(*inputs: TensorType, template: str, values: tuple[Any, ...], **_: Any) -> Conditions:
    yield _can_fill(template, len(inputs[1:]) + len(values))
    yield all(len(detail.shape) <= len(inputs[0].shape) for detail in inputs[1:])


def _enters(region: Graph, inputs: Sequence[TensorType], symbols: Sequence[Symbol], sizes: Index) -> Conditions:
    """The region takes operands of these sizes, and its `symbols` may have these values. `verify` checks the rest."""
    outer = dict(zip(symbols, sizes))
    for value, operand in zip(region.inputs, inputs):
        for declared, size in zip(value.shape, operand.shape):
            if isinstance(declared, Symbol):
                outer.setdefault(declared, size)
            expected = seen_from_outside(declared, outer)
            yield from [False] if expected is None else _same([size], [expected])
    for symbol, size in outer.items():
        for bound, sign in ((symbol.lower, 1), (symbol.upper, -1)):
            if bound is not None and (limit := seen_from_outside(bound, outer)) is not None:
                yield (size - limit) * sign


@_signature("cond", "ba*", if_true=_region, if_false=_region, sizes=_sizes)
def _cond(predicate: TensorType, *inputs: TensorType, if_true: Graph, if_false: Graph, sizes: Index) -> Conditions:
    for arm in (if_true, if_false):
        yield from _enters(arm, inputs, arm.size_inputs, sizes)


@_signature("loop", "a*", body=_region, carry_count=_count, sizes=_sizes, limit=_optional(_size), is_conditional=_flag)
def _loop(*inputs: TensorType, body: Graph, sizes: Index, limit: Size | None, **_: Any) -> Conditions:
    yield 0 if limit is None else limit
    yield from _enters(body, inputs, body.size_inputs[1:], sizes)


@_signature(
    "custom_gradient",
    "a*",
    backward=_optional(_region),
    sizes=_sizes,
    reads_results=_flag,
    positions=_counts,
    output_count=_count,
    captured_count=_count,
    refused=_counts,
    reason=_text,
)
def _custom_gradient(
    *inputs: TensorType, backward: Graph | None, output_count: int, captured_count: int, **params: Any
) -> Conditions:
    yield output_count + captured_count <= len(inputs)
    yield all(position < len(inputs) for position in (*params["positions"], *params["refused"]))
    yield len(params["positions"]) == (0 if backward is None else len(backward.outputs))
    if backward is not None:
        # The region is replayed, which compares its inputs' sizes with those that it gets.
        operands = inputs[:output_count] * (1 + params["reads_results"]) + inputs[len(inputs) - captured_count :]
        yield kinds_of(backward.inputs) == kinds_of(operands) and len(backward.size_inputs) == len(params["sizes"])
