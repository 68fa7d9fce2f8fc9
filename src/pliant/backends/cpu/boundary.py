"""The native function through which Python calls every program, and the library that holds it.

`pliant_run` is a built-in function, bound to the array of a program's data, of `(host, list arrays, tuple sizes)`. It
checks the arrays against the program's inputs, runs the program without the GIL, and gives its outputs to new arrays.
It returns the list of those, or the status as an int. So a call costs Python the same however many kernels it runs.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pliant.backends.cpu import jit, tables, timeline
from pliant.backends.cpu.allocator import allocator_symbols
from pliant.backends.cpu.runtime import STEP_FUNCTIONS, Cursor, write_steps
from pliant.backends.cpu.threads import thread_symbols
from pliant.backends.llvm.builder import I8, I32, I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.llvm.builder.idioms import load_words
from pliant.backends.llvm.library import once

# NumPy 2's binary interface: fields in bytes after the object header, flags, and entries of its table of functions.
_ARRAY_DATA, _ARRAY_RANK, _ARRAY_SHAPE, _ARRAY_DTYPE, _ARRAY_FLAGS = 0, 8, 16, 40, 48
_DTYPE_KIND, _DTYPE_ITEMSIZE = 8, 24
_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
_NUMPY_FUNCTIONS = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
_MOST_DIMENSIONS = 64
_METH_FASTCALL = 0x80


@once
def _library() -> jit.Library:
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    get_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    numpy_table = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    imports = {name: numpy_table[position] for name, position in _NUMPY_FUNCTIONS.items()}
    imports["pliant_timeline"] = ctypes.addressof(timeline.log)
    library = jit.load(
        f"boundary {sys.implementation.cache_tag} {object.__basicsize__}",
        build,
        ["pliant_run", *STEP_FUNCTIONS],
        imports | allocator_symbols() | thread_symbols(),
    )
    library.keep_for_ever(timeline.log)
    return library


def runtime_symbols() -> dict[str, int]:
    """The imports of a program's code."""
    return {name: _library().address(name) for name in STEP_FUNCTIONS}


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@once
def _definition() -> _MethodDefinition:
    definition = _MethodDefinition(b"pliant_run", _library().address("pliant_run"), _METH_FASTCALL, None)
    _library().keep_for_ever(definition)
    return definition


def runner(data: np.ndarray) -> Callable[[Any, list[Any], tuple[int, ...]], Any]:
    """`pliant_run` for one program. A call through ctypes would cost more than a small program does."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(_definition()), data, None)


def build() -> Module:
    """Write the library."""
    module = Module()
    write_steps(module)
    for write in (_write_bind, _write_undo, _write_free_output, _write_wrap, _write_run):
        write(module)
    return module


def _field(function: Function, type: Type, instance: Value, offset: int) -> Value:
    return function.load(type, function.offset(instance, object.__basicsize__ + offset, I8))


def _header(function: Function, data: Value, field: int, type: Type = I64) -> Value:
    return function.load(type, function.offset(data, field, I64))


def _write_bind(module: Module) -> None:
    """For each input: its slot, dtype kind and size, whether it is written, its rank, and (is known, slot) per size."""
    function = module.function("bind", I64, [POINTER] * 4)
    frame, data, arrays, sizes = function.arguments

    def expect(condition: Value) -> None:
        with function.when(~condition):
            function.return_(tables.INPUT_MISMATCH)

    cursor = Cursor(function, frame, data, _header(function, data, tables.INPUTS))
    with cursor.each() as position:
        array = function.call("PyList_GetItem", POINTER, arrays, position)
        with function.when(array == 0):
            function.return_(tables.PYTHON_ERROR)
        expect(function.call("PyObject_IsInstance", I32, array, function.external("PyArray_Type")) == 1)
        function.store(_field(function, POINTER, array, _ARRAY_DATA), cursor.slot())
        dtype = _field(function, POINTER, array, _ARRAY_DTYPE)
        expect(function.cast(_field(function, I8, dtype, _DTYPE_KIND), I64) == cursor.word())
        expect(_field(function, I64, dtype, _DTYPE_ITEMSIZE) == cursor.word())
        flags = cursor.word() * _WRITEABLE | _C_CONTIGUOUS | _ALIGNED
        expect(function.cast(_field(function, I32, array, _ARRAY_FLAGS), I64) & flags == flags)
        rank = cursor.word()
        expect(function.cast(_field(function, I32, array, _ARRAY_RANK), I64) == rank)
        with function.loop(0, rank) as axis:
            size = function.load(I64, function.offset(_field(function, POINTER, array, _ARRAY_SHAPE), axis, I64))
            is_known, slot = cursor.word() != 0, cursor.slot()
            expect(~is_known | (function.load(I64, slot) == size))
            function.store(size, slot)
    cursor = Cursor(function, frame, data, _header(function, data, tables.SIZE_INPUTS))
    with cursor.each() as position:
        number = function.call("PyTuple_GetItem", POINTER, sizes, position)
        with function.when(number != 0):
            function.store(function.call("PyLong_AsLongLong", I64, number), cursor.slot())
        with function.when(function.call("PyErr_Occurred", POINTER) != 0):
            function.return_(tables.PYTHON_ERROR)
    function.return_(tables.SUCCESS)


def _write_undo(module: Module) -> None:
    """For each write, latest first: the slots of its count, target, addresses and old values, and a scalar's bytes."""
    function = module.function("undo", VOID, [POINTER] * 2)
    frame, data = function.arguments
    cursor = Cursor(function, frame, data, _header(function, data, tables.UNDO_LOG))
    with cursor.each():
        count = cursor.value()
        target, addresses, values = (cursor.value(POINTER) for _ in range(3))
        size = cursor.word()
        with function.loop(0, count) as entry:
            address = function.load(I64, function.offset(addresses, entry, I64))
            function.copy_bytes(function.offset(target, address * size), function.offset(values, entry * size), size)


def _write_free_output(module: Module) -> None:
    function = module.function("free_output", VOID, [POINTER])
    memory = function.call("PyCapsule_GetPointer", POINTER, function.arguments[0], function.constant(POINTER, 0))
    function.call("pliant_release", VOID, memory)


def _write_wrap(module: Module) -> None:
    """For each output: its slot, its NumPy dtype, its rank and the slots of its sizes."""
    function = module.function("wrap", POINTER, [POINTER] * 2)
    frame, data = function.arguments
    null, shape = function.constant(POINTER, 0), function.stack(I64, _MOST_DIMENSIONS)
    cursor = Cursor(function, frame, data, _header(function, data, tables.OUTPUTS))
    count = cursor.word()
    outputs = function.call("PyList_New", POINTER, count)

    def made(instance: Value) -> Value:
        with function.when(instance == 0):
            function.call("Py_DecRef", VOID, outputs)
            function.return_(null)
        return instance

    made(outputs)
    with function.loop(0, count) as position:
        slot, dtype, rank = cursor.slot(), cursor.word(POINTER), cursor.word()
        with function.loop(0, rank) as axis:
            # NumPy refuses a greater rank before it looks at the sizes.
            function.store(cursor.value(), function.offset(shape, function.minimum(axis, _MOST_DIMENSIONS - 1), I64))
        memory = function.load(POINTER, slot)
        function.call("Py_IncRef", VOID, dtype)
        layout = function.cast(rank, I32), shape, null, memory, function.constant(I32, _WRITEABLE), null
        array = made(function.call("PyArray_NewFromDescr", POINTER, function.external("PyArray_Type"), dtype, *layout))
        function.call("PyList_SetItem", I32, outputs, position, array)
        owner = made(function.call("PyCapsule_New", POINTER, memory, null, function.symbol("free_output")))
        function.store(null, slot)
        function.call("PyArray_SetBaseObject", I32, array, owner)
    function.return_(outputs)


def _write_run(module: Module) -> None:
    function = module.function("pliant_run", POINTER, [POINTER, POINTER, I64], exported=True)
    bound, arguments, _ = function.arguments
    data = _field(function, POINTER, bound, _ARRAY_DATA)
    host, arrays, sizes = load_words(arguments, [POINTER] * 3)
    template = function.offset(data, _header(function, data, tables.FRAME), I64)
    frame_bytes = function.load(I64, template) * 8
    frame = function.call("pliant_acquire", POINTER, frame_bytes)
    with function.when(frame == 0):
        function.return_(function.call("PyErr_NoMemory", POINTER))
    function.copy_bytes(frame, function.offset(template, 1, I64), frame_bytes)
    function.store(host, function.offset(frame, tables.HOST, I64))

    status = function.variable(function.call("bind", I64, frame, data, arrays, sizes))
    with function.when(status.get() == tables.SUCCESS):
        thread_state = function.offset(frame, tables.THREAD_STATE, I64)
        function.store(function.call("PyEval_SaveThread", POINTER), thread_state)
        status.set(function.call(_header(function, data, tables.BODY, POINTER), I64, frame, data))
        with function.when(status.get() != tables.SUCCESS):
            function.call("undo", VOID, frame, data)
        function.call("PyEval_RestoreThread", VOID, function.load(POINTER, thread_state))

    result = function.variable(function.constant(POINTER, 0))
    with function.when(status.get() == tables.SUCCESS):
        result.set(function.call("wrap", POINTER, frame, data))
    with function.when((status.get() != tables.SUCCESS) & (status.get() != tables.PYTHON_ERROR)):
        result.set(function.call("PyLong_FromLongLong", POINTER, status.get()))
    function.call("release_all", I64, frame, data, _header(function, data, tables.OWNED))
    function.call("pliant_release", VOID, frame)
    function.return_(result.get())
