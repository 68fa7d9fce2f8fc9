"""The kernel IR: a program is a list of steps over flat buffers.

A kernel is a loop nest around stores of scalar expressions, and a contraction (`contraction.py`) is a matrix product.
Every other step is something that the program's entry point does itself: size arithmetic, checks, allocation, calls
and control flow.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pliant.core.dtypes import DType
from pliant.core.location import NOWHERE, Location
from pliant.graph.ir import Node
from pliant.scalar.expression import Scalar, computed_in, walk
from pliant.sizes.expression import Extent, Symbol, product


class Buffer:
    """Contiguous memory for a tensor. Addresses count scalars, so a complex element has two."""

    def __init__(self, name: str, shape: tuple[Extent, ...], dtype: DType, is_borrowed: bool = False) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.length = product(shape) * (2 if dtype.is_complex else 1)
        # A borrowed buffer is an input or a constant: the program neither allocates nor frees it.
        self.is_borrowed = is_borrowed
        self.shares: Buffer | None = None
        # Whether it is known to hold indices that never decrease, so that what they select is read in order.
        self.ascends = False

    @property
    def home(self) -> Buffer:
        """The buffer whose memory this one uses: itself, unless it has been put in place of another."""
        buffer = self
        while buffer.shares is not None:
            buffer = buffer.shares
        return buffer

    def __repr__(self) -> str:
        return self.home.name


class Store(NamedTuple):
    """Write `value` at `address`. With a combiner other than `replace`, combine it with what is there."""

    buffer: Buffer
    address: Extent
    value: Scalar
    combiner: str = "replace"


class Step:
    """Something that a program does."""

    # Whether the step can stop the program, or gives a symbol its value. No later step may move ahead of it.
    is_barrier = False

    @property
    def can_fail(self) -> bool:
        """Whether a program can stop at this step, other than for want of memory for the buffers that it writes."""
        return self.is_barrier

    @property
    def reads(self) -> Iterable[Buffer]:
        """The buffers whose contents the step uses."""
        return ()

    @property
    def writes(self) -> Iterable[Buffer]:
        """The buffers whose contents the step changes."""
        return ()

    @property
    def blocks(self) -> Iterable[Block]:
        """The blocks that the step owns."""
        return ()


def loads_in(*scalars: Scalar) -> list[Scalar]:
    """Every load under `scalars`."""
    return [scalar for scalar in walk(*scalars) if scalar.op == "load"]


def _buffers_in(sizes: Iterable[Extent]) -> list[Buffer]:
    return [load.buffer for load in loads_in(*(scalar for size in sizes for scalar in computed_in(size)))]


@dataclass(eq=False)
class Kernel(Step):
    """Loops over `variables`, outermost first and each within its bounds, around `stores`.

    An iteration loads all that it needs before it stores. A kernel is not changed once made.
    """

    variables: tuple[Symbol, ...]
    stores: tuple[Store, ...]
    location: Location = NOWHERE
    # An update writes some elements of a buffer that is initialised already. Any other kernel writes each once.
    is_update: bool = False
    # The variables whose iterations may store to the same address, and so must run one by one, in order.
    ordered: frozenset[Symbol] = frozenset()
    # Set if the kernel only copies this whole buffer, which lets the copy be skipped where the source is dead.
    source: Buffer | None = None

    @functools.cached_property
    def scalars(self) -> list[Scalar]:
        """Every node of the kernel's expressions."""
        in_addresses = (scalar for store in self.stores for scalar in computed_in(store.address))
        return walk(*(store.value for store in self.stores), *in_addresses)

    @functools.cached_property
    def loads(self) -> list[Scalar]:
        """Every load that the kernel makes."""
        return [scalar for scalar in self.scalars if scalar.op == "load"]

    @functools.cached_property
    def has_inner_loop(self) -> bool:
        """Whether an iteration reduces or searches."""
        return any(scalar.variable is not None for scalar in self.scalars)

    @property
    def extents(self) -> tuple[Extent, ...]:
        """How many times each loop runs."""
        return tuple(map(extent_of, self.variables))

    @functools.cached_property
    def reads(self) -> Iterable[Buffer]:
        updated = self.writes if self.is_update else ()
        return list(dict.fromkeys([*(load.buffer for load in self.loads), *updated]))

    @property
    def writes(self) -> Iterable[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))


def extent_of(variable: Symbol) -> Extent:
    """How many values a kernel's loop variable takes."""
    assert variable.upper is not None
    return variable.upper + 1


def loop_variable(name: str, extent: Extent) -> Symbol:
    """A variable that counts from 0 up to `extent`."""
    return Symbol(name, 0, extent - 1)


class Strided(NamedTuple):
    """Part of a buffer, seen as a tensor. The offset and strides count elements of `dtype`."""

    buffer: Buffer
    dtype: DType  # the buffer's, or a real one for one part of complex elements
    offset: Extent
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]


@dataclass(eq=False)
class Call(Step):
    """Run `node`'s primitive as a whole: by the backend's routine of that name, or else on the host with NumPy."""

    node: Node
    operands: tuple[Strided, ...]
    results: tuple[Strided, ...]
    is_native: bool

    @property
    def can_fail(self) -> bool:
        return True

    @property
    def reads(self) -> Iterable[Buffer]:
        return [operand.buffer for operand in self.operands]

    @property
    def writes(self) -> Iterable[Buffer]:
        return [result.buffer for result in self.results]


@dataclass(eq=False)
class Assign(Step):
    """Give symbols their values, all at once. The values may be loaded from buffers."""

    values: dict[Symbol, Extent]
    is_barrier = True

    @property
    def reads(self) -> Iterable[Buffer]:
        return _buffers_in(self.values.values())


@dataclass(eq=False)
class Check(Step):
    """Stop the program unless `margin >= 0`. `node` is the check of the graph that this one carries out."""

    margin: Extent
    node: Node
    # Whether failing means that the program does not fit the call, rather than that the call is an error.
    is_guard: bool
    is_barrier = True

    @property
    def reads(self) -> Iterable[Buffer]:
        return _buffers_in([self.margin])


@dataclass(eq=False)
class Move(Step):
    """Hand the memory of each source to its target, all at once, and free what the target held."""

    targets: tuple[Buffer, ...]
    sources: tuple[Buffer, ...]
    is_barrier = True

    @property
    def reads(self) -> Iterable[Buffer]:
        return self.sources

    @property
    def writes(self) -> Iterable[Buffer]:
        return self.targets


@dataclass(eq=False)
class Append(Step):
    """Copy all of `source` to `stack` after its first `used` scalars, growing the stack's memory as needed."""

    stack: Buffer
    used: Extent
    source: Buffer
    is_barrier = True

    @property
    def reads(self) -> Iterable[Buffer]:
        return (self.source, self.stack)

    @property
    def writes(self) -> Iterable[Buffer]:
        return (self.stack,)


@dataclass(eq=False)
class Block:
    """Steps that run in order. A block frees what it allocates, unless it moves it out."""

    steps: list[Step] = field(default_factory=list)
    # The buffers that the block may overwrite once their contents are dead: its own, and a loop's carries.
    owned: set[Buffer] = field(default_factory=set)
    # Those of `owned` that already have memory when the block starts.
    carried: set[Buffer] = field(default_factory=set)


class _Region(Step):
    is_barrier = True
    margin: Extent
    results: tuple[Buffer, ...]

    @property
    def writes(self) -> Iterable[Buffer]:
        return self.results

    @property
    def reads(self) -> Iterable[Buffer]:
        inside = (buffer for block in self.blocks for step in block.steps for buffer in step.reads)
        return [*_buffers_in([self.margin]), *inside]


@dataclass(eq=False)
class Branch(_Region):
    """Run the first block if `margin >= 0`, else the second. Each ends by moving its results to `results`."""

    margin: Extent
    arms: tuple[Block, Block]
    results: tuple[Buffer, ...]

    @property
    def blocks(self) -> Iterable[Block]:
        return self.arms


@dataclass(eq=False)
class Repeat(_Region):
    """Run `body` for as long as `margin >= 0`. The body changes `results`: carries and stacks."""

    margin: Extent
    body: Block
    results: tuple[Buffer, ...]

    @property
    def blocks(self) -> Iterable[Block]:
        return (self.body,)


class Stage(NamedTuple):
    """A kernel in a launch. Each of the launch's rows stands for `scale` iterations of the kernel's first loop."""

    kernel: Kernel
    scale: Extent


@dataclass(eq=False)
class Launch(Step):
    """Kernels that share their rows. A thread takes some rows through every stage while they are in its cache."""

    rows: Extent
    stages: list[Stage]

    @property
    def reads(self) -> Iterable[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.kernel.reads]

    @property
    def writes(self) -> Iterable[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.kernel.writes]


@dataclass(eq=False)
class Acquire(Step):
    """Allocate buffers."""

    buffers: list[Buffer]


@dataclass(eq=False)
class Release(Step):
    """Free buffers."""

    buffers: list[Buffer]


@dataclass(eq=False)
class Undo(Step):
    """From here on, a program that stops first puts each of `values` back in `target`, at its one of `addresses`."""

    target: Buffer
    addresses: Buffer
    values: Buffer
    is_barrier = True

    @property
    def reads(self) -> Iterable[Buffer]:
        return (self.addresses, self.values)


@dataclass(eq=False)
class Program:
    """A whole graph. Each size of `input_shapes` is a constant to compare, or a symbol that appears only there."""

    inputs: list[Buffer] = field(default_factory=list)
    input_shapes: list[tuple[Extent, ...]] = field(default_factory=list)
    size_inputs: list[Symbol] = field(default_factory=list)
    constants: dict[Buffer, np.ndarray] = field(default_factory=dict)
    body: Block = field(default_factory=Block)
    outputs: list[Buffer] = field(default_factory=list)
    output_shapes: list[tuple[Extent, ...]] = field(default_factory=list)
    # The inputs that the program overwrites, each with the buffer that holds its final contents.
    updates: dict[Buffer, Buffer] = field(default_factory=dict)

    @property
    def results(self) -> set[Buffer]:
        """The buffers whose contents the caller sees."""
        return {*self.outputs, *self.updates.values()}


def safe_tail(steps: list[Step]) -> int:
    """The position from which no step can fail, so that inputs may be overwritten without an undo log."""
    return 1 + max((position for position, step in enumerate(steps) if step.can_fail), default=-1)


def all_blocks(block: Block) -> Iterator[Block]:
    """`block` and those inside it, innermost first."""
    for step in block.steps:
        for inner in step.blocks:
            yield from all_blocks(inner)
    yield block
