"""What a record of the op table says, and how it becomes a function of tensors in either library."""

import dataclasses
import functools
import importlib
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import pliant

REAL = ("float64", "float32")
COMPLEX = ("complex128",)
INTEGER = ("int64",)
BOOLEAN = ("bool",)
HALF = ("float16",)


@dataclasses.dataclass(frozen=True)
class Op:
    """One op, or one variant of it.

    name: the path from the package, such as "nn.functional.gelu", or else the name of a method.
    inputs: `lambda make, n: (make(n, 3), ...)` gives the positional arguments at size `n`, nested in any way. NumPy
        arrays become tensors. A number that changes with `n` is an argument of the compiled function, and anything
        else is a constant.
    kwargs: constant keyword arguments. Pliant's dtypes are translated for PyTorch.
    call: `lambda T, *inputs: ...` replaces the call by name. `T` is `pliant` or `torch`.
    reference: replaces the call for PyTorch alone, where it lacks the op. It has the signature of `call`.
    variant: tells apart records of one name in test ids. They are numbered otherwise.
    dtypes: the dtypes of `make`, such as `REAL + COMPLEX`. All are checked against PyTorch. The first, and the first
        complex one, are also compiled. Derivatives are checked in float64 and complex128.
    domain: the range of `make`'s values. Integers include both ends.
    order: the highest derivative to check. Finite differences stand in where PyTorch has none.
    sizes: the values of `n`. One compile must serve all of them, unless `compiles` says otherwise.
    """

    name: str
    inputs: Callable
    kwargs: dict = dataclasses.field(default_factory=dict)
    call: Callable | None = None
    reference: Callable | None = None
    variant: str = ""
    dtypes: tuple = REAL
    domain: tuple = (-2, 2)
    order: int = 2
    sizes: tuple = (5, 0, 1, 19)
    compiles: int = 1

    @property
    def modes(self):
        """The modes of `check_op` that the suite runs.

        The first compiles the op and both of its derivatives as a single program, which is the cheapest full check.
        """
        return ("compile_backward", *(("trace", "script", "reload") if self.name.startswith("nn.functional.") else ()))

    def bind(self, dtype):
        """`function(T, *arguments)`, and its arguments at each size: arrays, and numbers that change."""
        samples = [self.inputs(Maker(self, dtype, n), n) for n in self.sizes]
        columns = list(zip(*map(leaves, samples), strict=True))
        slots = [i for i, column in enumerate(columns) if _is_argument(column)]

        def function(T, *arguments):
            given = dict(zip(slots, arguments))
            filled = (given[i] if i in given else _translate(T, column[0]) for i, column in enumerate(columns))
            kwargs = {key: _translate(T, value) for key, value in self.kwargs.items()}
            return self._callable(T)(*_rebuild(samples[0], filled), **kwargs)

        return function, [[columns[i][row] for i in slots] for row in range(len(samples))]

    def _callable(self, T):
        call = self.call if T is pliant else self.reference or self.call
        if call is not None:
            return functools.partial(call, T)
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), self.name.split("."), T)
        return found if callable(found) else lambda x, *args, **kwargs: getattr(x, self.name)(*args, **kwargs)


class Constant(np.ndarray):
    """An input that is not differentiated."""


class Maker:
    """The `make` of a record: seeded random arrays. `make.rng` and `make.dtype` serve for anything else."""

    def __init__(self, op, dtype, size):
        self.rng = np.random.default_rng([zlib.crc32(op.name.encode()), size])
        self.dtype = np.dtype(dtype)
        self.domain = op.domain

    def __call__(self, *shape, low=None, high=None, dtype=None, grad=True):
        """An array of the record's dtype and domain. `dtype="real"` is the real counterpart of that dtype."""
        dtype = np.zeros(0, self.dtype).real.dtype if dtype == "real" else np.dtype(dtype or self.dtype)
        low, high = self.domain[0] if low is None else low, self.domain[1] if high is None else high
        if dtype.kind == "b":
            values = self.rng.random(shape) < 0.5
        elif dtype.kind in "iu":
            values = self.rng.integers(np.ceil(low), np.floor(high), shape, endpoint=True)
        else:
            values = self.rng.uniform(low, high, shape)
            values = values + 1j * self.rng.uniform(low, high, shape) if dtype.kind == "c" else values
        array = np.array(values, dtype)
        return array if grad else array.view(Constant)

    def index(self, size, *shape):
        """Indices into a dimension of `size`."""
        return self(*shape, low=0, high=max(size - 1, 0), dtype="int64")

    def mask(self, *shape):
        """Booleans, about half of them true."""
        return self(*shape, dtype="bool")


def leaves(value):
    """What is inside nested tuples and lists."""
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple | list) else [value]


def _rebuild(template, filled):
    return type(template)(_rebuild(x, filled) for x in template) if isinstance(template, tuple | list) else next(filled)


def _is_argument(column):
    return isinstance(column[0], np.ndarray) or (isinstance(column[0], int | float) and len(set(column)) > 1)


def _translate(T, value):
    return getattr(T, str(value).rpartition(".")[2]) if isinstance(value, pliant.dtype) else value


def families():
    """The names of the files that hold records."""
    stems = sorted(path.stem for path in Path(__file__).parent.glob("*.py"))
    return [stem for stem in stems if stem != "record" and not stem.startswith(("_", "test_"))]


def records(family):
    """The records of one family."""
    return importlib.import_module(f"op_table.{family}").OPS
