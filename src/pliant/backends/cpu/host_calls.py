"""Run a primitive that has neither an element nor a routine by its NumPy evaluation, from inside a program."""

from __future__ import annotations

import ctypes
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from pliant.compiler.kernel_ir import Call, Strided
from pliant.core.dispatch import evaluate
from pliant.graph.ir import map_sizes, symbols_in
from pliant.sizes.arithmetic import substitute
from pliant.sizes.expression import Symbol, oldest_first


def host_symbols(call: Call) -> list[Symbol]:
    """The symbols whose values a host call gets after its tensors."""
    return oldest_first(symbols_in(tuple(call.node.params.values())))


def run_host_call(calls: Sequence[Call], address: int) -> None:
    """Carry out the call whose words are at `address`: its number, its tensors, and the values of its symbols."""
    callers_error = sys.exception()
    try:
        _carry_out(calls, address)
    except BaseException as error:
        # The frames hold arrays over memory that is about to be freed, which a debugger or a crash report would read.
        link: BaseException | None = error
        while link is not None and link is not callers_error:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


def _carry_out(calls: Sequence[Call], address: int) -> None:
    memory = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
    words = (memory[position] for position in itertools.count())
    call = calls[next(words)]
    operands = [_array(view, words, is_read_only=True) for view in call.operands]
    results = [_array(view, words, is_read_only=False) for view in call.results]
    sizes = dict(zip(host_symbols(call), words))
    params = {name: map_sizes(param, lambda size: substitute(size, sizes)) for name, param in call.node.params.items()}
    for result, computed in zip(results, evaluate(call.node.primitive, operands, params), strict=True):
        np.copyto(result, computed.reshape(result.shape), casting="same_kind")


def _array(view: Strided, words: Iterator[int], is_read_only: bool) -> np.ndarray:
    dtype, pointer = view.dtype.numpy, next(words)
    shape, strides = (tuple(itertools.islice(words, len(view.shape))) for _ in range(2))
    interface = {
        "version": 3,
        "data": (pointer, is_read_only),
        "typestr": f"|V{dtype.itemsize}",
        # The field is optional, but NumPy 2.1 crashes on raw bytes without it.
        "descr": [("", f"|V{dtype.itemsize}")],
        "shape": shape,
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)
