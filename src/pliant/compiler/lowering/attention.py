"""Lower the attention primitives to chains, like those that `compiler/chains/` finds in hand-written attention."""

from __future__ import annotations

import math

from pliant.compiler.contraction import Band, Chain, Contraction, Product, weight_of
from pliant.compiler.indices import as_polynomial
from pliant.compiler.kernel_ir import Buffer, Store, loop_variable
from pliant.compiler.lowering.formulas import Formula, Writer, loads_of
from pliant.compiler.schedule import Schedule
from pliant.graph.ir import Node
from pliant.scalar import Scalar, constant, from_size, operation, reduce_over, select
from pliant.sizes.arithmetic import flatten_index
from pliant.sizes.expression import Extent, Symbol


class _Pairs:
    """The queries and keys of one row of the batch and one head, and their scores."""

    def __init__(self, writer: Writer, node: Node, query: Formula, key: Formula, value: Formula, *rest: Formula):
        self._writer, self._node = writer, node
        group, self._head = loop_variable("g", rest[0].shape[0] - 1), loop_variable("h", query.shape[1])
        self._groups = group, self._head
        starts, stops = ([as_polynomial(offsets[(group + step,)]) for offsets in rest[:2]] for step in (0, 1))
        self.row, self.column = loop_variable("m", stops[0] - starts[0]), loop_variable("n", stops[1] - starts[1])
        self.query, self.key = (starts[0] + self.row, self._head), (starts[1] + self.column, self._head)
        self.feature, self.value_feature = loop_variable("d", query.shape[2]), loop_variable("e", value.shape[2])
        self.scale: Scalar = rest[2][()]
        self.queries, self.keys = query[(*self.query, self.feature)] * self.scale, key[(*self.key, self.feature)]
        self.values = value[(*self.key, self.value_feature)]
        self._products: list[Product] = []
        self.score, self._band = self.product(self.feature, self.queries, self.keys), None
        if node.params["causal"]:
            self.score = select(from_size(self.row - self.column) >= 0, self.score, self.number(-math.inf))
            self._band = Band(0, self.row + 1)

    def number(self, value: float) -> Scalar:
        return constant(value, self.scale.dtype)

    def product(self, depth: Symbol, left: Scalar, right: Scalar) -> Scalar:
        """A product for each pair, which is never stored."""
        name = self._writer.buffer((), self._node.inputs[0].dtype)
        self._products.append(Product(name, self._head + self.row + self.column, depth, left, right))
        return self._products[-1].element

    def result(self, position: int, *index: Extent) -> tuple[Buffer, Extent]:
        """A buffer like one of the node's results, and an address in it."""
        like = self._node.outputs[position]
        return self._writer.buffer(like.shape, like.dtype), flatten_index(index, like.shape)

    def add(self, chain: Chain) -> list[Formula]:
        """Append the contraction, and return the results of its second products."""
        domain, chain = (self._groups, self.row, self.column), chain._replace(band=self._band)
        self._writer.add(Contraction(*domain, tuple(self._products), self._node.location, is_ragged=True, chain=chain))
        return [self._writer.read(product.buffer) for product in chain.products]


def lower_attention(writer: Writer, schedule: Schedule, node: Node, *operands: Formula) -> list[Formula]:
    """The output and the logsumexp, from each query's highest score and the total of its weights."""
    pairs = _Pairs(writer, node, *operands)
    highest, totals = pairs.result(1, *pairs.query), pairs.result(1, *pairs.query)
    (peak,), (total,), zero = loads_of(*highest), loads_of(*totals), pairs.number(0)
    weight = weight_of(pairs.score - select(peak.equals(-math.inf), zero, peak))
    stages = (Store(*highest, pairs.score, "maximum"),), (Store(*totals, weight, "add"),)
    place, share = pairs.result(0, *pairs.query, pairs.value_feature), select(total.equals(0), zero, 1 / total)
    (output,) = pairs.add(
        Chain(stages, (Product(*place, pairs.column, weight, pairs.values, pairs.value_feature, share),))
    )
    peaks, sums = writer.read(highest[0]), writer.read(totals[0])
    return [output, writer.formula(peaks.shape, peaks.dtype, lambda at: peaks[at] + operation("log", sums[at]))]


def lower_attention_gradients(writer: Writer, schedule: Schedule, node: Node, *operands: Formula) -> list[Formula]:
    """The gradient of a score is its weight times `grad_output . (value - output)`."""
    pairs, (output, logsumexp, grad_output) = _Pairs(writer, node, *operands), operands[6:]
    feature, value_feature, logarithm = pairs.feature, pairs.value_feature, logsumexp[pairs.query]
    # A query that saw nothing gets weights of 0.
    weight = weight_of(pairs.score - select(logarithm.equals(-math.inf), pairs.number(math.inf), logarithm))
    gradients, summed = grad_output[(*pairs.query, value_feature)], loop_variable("r", output.shape[2])
    baselines = writer.formula(
        output.shape[:2],
        output.dtype,
        lambda at: reduce_over("add", summed, grad_output[(*at, summed)] * output[(*at, summed)]),
    )
    if schedule.has_matrix_units:
        writer.settle(baselines)
    slope = weight * (pairs.product(value_feature, gradients, pairs.values) - baselines[pairs.query])
    products = (
        Product(*pairs.result(0, *pairs.query, feature), pairs.column, slope, pairs.keys, feature, pairs.scale),
        Product(*pairs.result(1, *pairs.key, feature), pairs.row, slope, pairs.queries, feature),
        Product(*pairs.result(2, *pairs.key, value_feature), pairs.row, weight, gradients, value_feature),
    )
    return pairs.add(Chain(products=products))
