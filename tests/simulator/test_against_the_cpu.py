"""LLVM compiles one random program for the CPU and for the GPU, and both must give the same bits.

So the meaning of each instruction is checked against that of LLVM's authors, and not against the simulator's own.
"""

import ctypes
import random

import numpy as np
import pytest
from backend.native import load
from simulator.launching import launch

from pliant.backends.cpu import jit
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import F16, F32, F64, I8, I16, I32, I64, POINTER, VOID, Module, Type

GPU = Target("nvptx64-nvidia-cuda", "sm_80", "+ptx80", 4, 255, False)
INTEGERS, FLOATS = (I8, I16, I32, I64), (F16, F32, F64)
THREADS, INPUTS, OUTPUTS = 200, 6, 60


class Program:
    """Random instructions with no undefined result, inside random branches and loops."""

    def __init__(self, function, source, target, thread, seed):
        self.f, self.rng = function, random.Random(seed)
        words = [function.load(I64, self.place(source, thread, i)) for i in range(INPUTS)]
        self.values = [function.cast(word, type) for word in words for type in INTEGERS]
        self.values += [function.bitcast(function.cast(w, t.as_integer), t) for w in words[:3] for t in FLOATS]
        self.values += [function.cast(function.cast(w, I16), t) * 0.25 for w in words[3:] for t in FLOATS]
        for i in range(OUTPUTS):
            value = self.statement(self.rng.choice(INTEGERS + FLOATS), depth=2)
            self.values.append(value)
            if value.type.is_float:
                # Processors differ in the bits of a NaN.
                value = function.select(value != value, -1, function.bitcast(value, value.type.as_integer))
            function.store(function.cast(value, I64, self.flip()), self.place(target, thread, i))

    def place(self, pointer, thread, row):
        return self.f.emit(POINTER, f"getelementptr i64, {pointer}, {thread + row * THREADS}")

    def flip(self):
        return self.rng.random() < 0.5

    def pick(self, type):
        if self.rng.random() < 0.25:
            return self.f.constant(type, self.rng.choice([0, 1, 2, 3, 7, 8, 10, 16, 255, -1, -256, 0xFF00]))
        return self.rng.choice([value for value in self.values if value.type == type])

    def condition(self):
        type = self.rng.choice(INTEGERS + FLOATS)
        holds = self.f.compare(
            self.rng.choice(["<", "<=", "==", "!=", ">"]), self.pick(type), self.pick(type), self.flip()
        )
        return ~holds if self.flip() else holds

    def statement(self, type, depth):
        f, roll = self.f, self.rng.random()
        if depth == 0 or roll < 0.7:
            return self.float(type) if type.is_float else self.integer(type)
        result = f.variable(self.pick(type))
        if roll < 0.85:
            with f.when(self.condition()):
                result.set(self.statement(type, depth - 1))
            with f.otherwise():
                result.set(self.statement(type, depth - 1))
        else:
            count = f.variable(self.pick(I32) & 7)
            with f.forever() as loop:
                count.set(count.get() - 1)
                loop.break_if(count.get() < 0)
                with f.when(self.condition() & (count.get() == 2)):
                    loop.continue_()
                result.set(result.get() + self.statement(type, depth - 1))
                loop.break_if(self.condition() & (count.get() == 3))
        return result.get()

    def integer(self, type):
        f, choice, a, b = self.f, self.rng.choice, self.pick(type), self.pick(type)
        count, signed, no = self.pick(type) & (type.bits - 1), self.flip(), f.constant(Type("i1"), 0)
        double = Type(f"i{2 * type.bits}")

        def high_product():
            x, y = (f.emit(double, f"{'sext' if signed else 'zext'} {value} to {double}") for value in (a, b))
            high = f.emit(double, f"lshr {f.emit(double, f'mul {x}, {y.text}')}, {type.bits}")
            return f.emit(type, f"trunc {high} to {type}")

        def from_float():
            source = self.pick(choice(FLOATS))
            return f.call(f"llvm.fpto{'s' if signed else 'u'}i.sat.{type.suffix}.{source.type.suffix}", type, source)

        return choice(
            [
                lambda: f.binary(choice(["add", "sub", "mul", "and", "or", "xor"]), a, b),
                lambda: a * b + self.pick(type),
                lambda: f.binary(choice(["shl", "lshr", "ashr"]), a, count) & self.pick(type),
                lambda: (
                    f.binary(choice(["lshr", "ashr"]), a << choice([0, 3, 5]), choice([1, 5, 7])) & choice([15, -1])
                ),
                lambda: f.binary(choice(["sdiv", "udiv", "srem", "urem"]), a, f.select((b == 0) | (b == -1), 3, b)),
                lambda: f.intrinsic(choice(["smin", "smax", "umin", "umax", "uadd.sat", "ssub.sat"]), a, b),
                lambda: f.intrinsic(choice(["ctpop", "bitreverse", *(["bswap"] if type != I8 else [])]), a),
                lambda: f.intrinsic(choice(["ctlz", "cttz", "abs"]), a, no),
                lambda: f.intrinsic(choice(["fshl", "fshr"]), a, b, self.pick(type)),
                lambda: f.cast(self.pick(choice(INTEGERS)), type, signed),
                lambda: f.select(self.condition(), a, b),
                high_product,
                from_float,
            ]
        )()

    def float(self, type):
        f, choice, a, b = self.f, self.rng.choice, self.pick(type), self.pick(type)
        return choice(
            [
                lambda: f.binary(choice(["add", "sub", "mul", "fdiv"]), a, b),
                lambda: f.intrinsic("fma", a, b, choice([self.pick(type), -(a * b)])) if type != F16 else a * b,
                lambda: f.intrinsic(choice(["sqrt", "fabs", "floor", "ceil", "trunc", "roundeven"]), a),
                lambda: f.intrinsic(choice(["minimum", "maximum"]), a, b),
                lambda: f.intrinsic("copysign", a, f.select(b == b, b, 1.0)),
                lambda: f.cast(self.pick(choice(FLOATS if type != F16 else [F32])), type),
                lambda: f.cast(self.pick(choice(INTEGERS)), type, self.flip()),
                lambda: f.select(self.condition(), -a, b),
            ]
        )()


def on_the_cpu(seed, source):
    module, target = Module(), np.zeros((OUTPUTS, THREADS), np.int64)
    function = module.function("program", VOID, [POINTER, POINTER], exported=True)
    with function.loop(0, THREADS) as thread:
        Program(function, *function.arguments, thread, seed)
    library = load(module, ["program"])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address("program"))(
        source.ctypes.data, target.ctypes.data
    )
    return target


def as_ptx(seed):
    module = Module()
    function = module.function("program", VOID, [POINTER, POINTER], exported=True)
    block, size, within = (function.call(f"llvm.nvvm.read.ptx.sreg.{x}.x", I32) for x in ("ctaid", "ntid", "tid"))
    thread = function.cast(block * size + within, I64)
    with function.when(thread < THREADS):
        Program(function, *function.arguments, thread, seed)
    return jit.emit_assembly(module.text().replace("define void", "define ptx_kernel void"), GPU)


@pytest.mark.parametrize("seed", [*range(20), 26, 60])
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    edges = [0, 1, -1, -(2**63), 2**63 - 1, 2**31, 2**31 - 1, 2**15, 128, 0x7C00, 0x7F80_0000, 0x7FF << 52]
    source = rng.integers(-(2**63), 2**63, (INPUTS, THREADS))
    source = np.where(rng.random(source.shape) < 0.3, rng.choice(edges, source.shape), source)
    expected = on_the_cpu(seed, source)
    _, result = launch(as_ptx(seed), "program", [source, expected * 0], blocks=5, threads=48)
    np.testing.assert_array_equal(result, expected)
