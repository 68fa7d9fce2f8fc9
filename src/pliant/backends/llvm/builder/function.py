"""A function of LLVM IR, written one instruction after another, and its values, whose operators emit instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pliant.backends.llvm.builder.types import F64, I1, I8, I32, I64, POINTER, VOID, Type, listed

_ARITHMETIC = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "ashr": 0, "mul": 1, "sdiv": 1}
_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "sdiv": "fdiv", "srem": "frem"}
# Operator: the predicate for floats, signed integers and unsigned integers.
_PREDICATES = {
    "==": ("oeq", "eq", "eq"),
    "!=": ("une", "ne", "ne"),
    "<": ("olt", "slt", "ult"),
    "<=": ("ole", "sle", "ule"),
    ">": ("ogt", "sgt", "ugt"),
    ">=": ("oge", "sge", "uge"),
}


def _binary(opcode: str) -> Callable[[Value, Operand], Value]:
    return lambda value, other: value.function.binary(opcode, value, other)


def _reflected(opcode: str) -> Callable[[Value, Operand], Value]:
    return lambda value, other: value.function.binary(opcode, other, value)


def _comparison(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda value, other: value.function.compare(operator, value, other)


class Value:
    """A value in a function. Operators emit instructions at the function's current position.

    `//` and `%` round toward zero, as the machine does, and `>>` keeps the sign. `number` is the
    Python value of every lane when the value is a constant, and otherwise None.
    """

    __slots__ = ("function", "number", "text", "type")

    def __init__(self, type: Type, text: str, function: Function, number: float | None = None):
        self.type = type
        self.text = text
        self.function = function
        self.number = number

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time: use Function.when or Function.select")

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("fdiv"), _reflected("fdiv")
    __floordiv__, __rfloordiv__ = _binary("sdiv"), _reflected("sdiv")
    __mod__, __rmod__ = _binary("srem"), _reflected("srem")
    __and__, __rand__ = _binary("and"), _reflected("and")
    __or__, __ror__ = _binary("or"), _reflected("or")
    __xor__, __rxor__ = _binary("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _binary("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _binary("ashr"), _reflected("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Value:
        return self.function.compare("==", self, other)

    def __ne__(self, other: Operand) -> Value:
        return self.function.compare("!=", self, other)

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        return self // other, self % other

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.is_float:
            return self.function.intrinsic("fabs", self)
        return self.function.intrinsic("abs", self, self.function.constant(I1, 0))


Operand = Value | int | float


@dataclass(frozen=True, eq=False)
class Variable:
    """A mutable value: a stack slot, which LLVM keeps in a register when it can."""

    type: Type
    slot: Value

    def get(self) -> Value:
        """Return the current value."""
        return self.slot.function.load(self.type, self.slot)

    def set(self, value: Operand) -> None:
        """Replace the value."""
        self.slot.function.store(self.slot.function.coerce(value, self.type), self.slot)


@dataclass(frozen=True, eq=False)
class Loop:
    """The ways out of the body of `Function.forever`."""

    function: Function
    top: str
    end: str

    def break_if(self, condition: Value) -> None:
        """Leave the loop if `condition` holds."""
        onward = self.function.label()
        self.function.branch(condition, self.end, onward)
        self.function.place(onward)

    def continue_(self) -> None:
        """Start the next pass."""
        self.function.jump(self.top)


class Function:
    """A function being written. Each method appends at the current position."""

    # Where there is no C library: emits one of its functions, given the name and the operands.
    math_library: Callable[..., Value] | None = None

    def __init__(self, name: str, result: Type, parameters: Sequence[Type], exported: bool = False) -> None:
        # What the module must hold for this function, by name: the text of declarations, and functions of its own.
        self.declarations: dict[str, str] = {}
        self.helpers: dict[str, Function] = {}
        self.name = name
        self.result = result
        self.arguments = [Value(type, f"%a{index}", self) for index, type in enumerate(parameters)]
        linkage = "" if exported else "internal "
        self._header = f"define {linkage}{result} @{name}({listed(self.arguments)}) #0 {{"
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._names = 0
        self._open = True
        self._last_when: tuple[int, int, str] | None = None

    def text(self) -> str:
        """Return the function as LLVM IR. One that returns nothing may omit its last `return_`."""
        ending = ["ret void" if self.result == VOID else "unreachable"] if self._open else []
        return "\n".join([self._header, "entry:", *self._slots, *self._lines, *ending, "}"])

    # Instructions and constants

    def emit(self, type: Type, instruction: str) -> Value:
        """Append any instruction, given as text, and return its result."""
        if not self._open:
            self.place(self.label())
        if type.name == "void":
            self._lines.append(instruction)
            return Value(VOID, "", self)
        self._names += 1
        self._lines.append(f"%v{self._names} = {instruction}")
        return Value(type, f"%v{self._names}", self)

    def constant(self, type: Type, number: float) -> Value:
        """Return `number` in every lane, rounded or wrapped to the type."""
        if type.is_integer:
            number = type.wrapped(int(number))
        text = type.literal(number)
        return Value(type, text if type.lanes == 1 else f"splat ({type.name} {text})", self, number)

    def constant_vector(self, element: Type, numbers: Sequence[float]) -> Value:
        """Return a vector with the given number in each lane."""
        if len(numbers) == 1:
            return self.constant(element, numbers[0])
        lanes = listed(self.constant(element.element, number) for number in numbers)
        return Value(element.vector(len(numbers)), f"<{lanes}>", self)

    def iota(self, type: Type) -> Value:
        """Return the vector 0, 1, 2 and so on."""
        return self.constant_vector(type, range(type.lanes))

    def symbol(self, name: str) -> Value:
        """Return a pointer to a global or to a function of the module."""
        return Value(POINTER, f"@{name}", self)

    def external(self, name: str) -> Value:
        """Return a pointer to data that the process or an import defines."""
        self.declarations[name] = f"@{name} = external global i8"
        return self.symbol(name)

    def coerce(self, value: Operand, type: Type) -> Value:
        """Return a Python number or a value as `type`, splatting a scalar. Never converts."""
        if not isinstance(value, Value):
            if isinstance(value, float) and not type.is_float:
                raise TypeError(f"expected {type} in {self.name}, got the float {value}")
            return self.constant(type, value)
        if value.type.name != type.name or value.type.lanes not in (1, type.lanes):
            raise TypeError(f"expected {type} in {self.name}, got {value}")
        return self.splat(value, type.lanes)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """Bring operands to one type. Python numbers alone become `I64` or `F64`."""
        types = [operand.type for operand in operands if isinstance(operand, Value)]
        if not types:
            types = [F64 if any(isinstance(operand, float) for operand in operands) else I64]
        common = types[0].vector(max(lanes, *(type.lanes for type in types)))
        return [self.coerce(operand, common) for operand in operands]

    # Arithmetic

    def binary(self, opcode: str, left: Operand, right: Operand) -> Value:
        """Apply a two-operand instruction, such as "lshr" or "udiv". Floats take "add" as "fadd"."""
        left, right = self.unify(left, right)
        if left.type.is_float:
            opcode = _FLOAT_OPCODES.get(opcode, opcode)
        elif (folded := self._folded(opcode, left, right)) is not None:
            return folded
        return self.emit(left.type, f"{opcode} {left}, {right.text}")

    def _folded(self, opcode: str, left: Value, right: Value) -> Value | None:
        if opcode in _ARITHMETIC and left.number is not None and right.number is not None:
            number = _ARITHMETIC[opcode](int(left.number), int(right.number))
            return self.constant(left.type, number)
        if opcode in ("add", "mul") and left.number is not None:
            left, right = right, left
        if opcode == "mul" and right.number == 0:
            return right
        if right.number is not None and right.number == _RIGHT_IDENTITY.get(opcode):
            return left
        return None

    def compare(self, operator: str, left: Operand, right: Operand, signed: bool = True) -> Value:
        """Compare with a Python operator such as "<=". As in Python, only "!=" holds for NaN."""
        left, right = self.unify(left, right)
        for_floats, for_signed, for_unsigned = _PREDICATES[operator]
        if left.type.is_float:
            test = f"fcmp {for_floats}"
        else:
            signed = signed and left.type.name not in ("i1", "ptr")
            test = f"icmp {for_signed if signed else for_unsigned}"
        return self.emit(I1.vector(left.type.lanes), f"{test} {left}, {right.text}")

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """Choose between two values, lane by lane."""
        if_true, if_false = self.unify(if_true, if_false, lanes=condition.type.lanes)
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def fused_multiply_add(self, left: Operand, right: Operand, addend: Operand) -> Value:
        """Return `left * right + addend`, rounded once where the processor can."""
        return self.intrinsic("fmuladd", *self.unify(left, right, addend))

    def minimum(self, left: Operand, right: Operand) -> Value:
        """Return the smaller value, or `right` if either is NaN: one instruction on x86."""
        left, right = self.unify(left, right)
        return self.select(left < right, left, right)

    def maximum(self, left: Operand, right: Operand) -> Value:
        """Return the larger value, or `right` if either is NaN: one instruction on x86."""
        left, right = self.unify(left, right)
        return self.select(left > right, left, right)

    # Conversions and lanes

    def cast(self, value: Value, type: Type, signed: bool = True) -> Value:
        """Convert each lane to `type`'s element. `signed` describes the integer side.

        A cast to `I1` tests for nonzero. A float beyond the integer's range gives an arbitrary
        value.
        """
        source = value.type
        type = type.vector(source.lanes)
        signed = signed and source.name != "i1"
        if type == source:
            return value
        if type.name == "i1":
            return value != 0
        if source.name == "ptr" or type.name == "ptr":
            opcode = "ptrtoint" if source.name == "ptr" else "inttoptr"
        elif source.is_float and type.is_float:
            opcode = "fpext" if type.bits > source.bits else "fptrunc"
        elif source.is_float:
            converted = self.emit(type, f"{'fptosi' if signed else 'fptoui'} {value} to {type}")
            return self.emit(type, f"freeze {converted}")
        elif type.is_float:
            opcode = "sitofp" if signed else "uitofp"
        elif type.bits < source.bits:
            opcode = "trunc"
        else:
            opcode = "sext" if signed else "zext"
        return self.emit(type, f"{opcode} {value} to {type}")

    def bitcast(self, value: Value, type: Type) -> Value:
        """Reinterpret the bits. A scalar `type` as wide as one lane applies to each lane."""
        if type.lanes == 1 and type.bits == value.type.bits:
            type = type.vector(value.type.lanes)
        return value if type == value.type else self.emit(type, f"bitcast {value} to {type}")

    def splat(self, value: Value, lanes: int) -> Value:
        """Repeat a scalar in every lane. A value that has `lanes` lanes is returned as it is."""
        if value.type.lanes == lanes:
            return value
        type = value.type.vector(lanes)
        if value.number is not None:
            return self.constant(type, value.number)
        first = self.emit(type, f"insertelement {type} poison, {value}, i64 0")
        return self.emit(type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

    def shuffle(self, first: Value, second: Value | None, indices: Sequence[int]) -> Value:
        """Pick lanes by index from `first` followed by `second`."""
        lanes = first.type.lanes
        if len(indices) == 1:
            source = second if second is not None and indices[0] >= lanes else first
            return self.extract(source, indices[0] % lanes)
        other = f"{first.type} poison" if second is None else second
        order = listed(f"i32 {index}" for index in indices)
        return self.emit(
            first.type.vector(len(indices)),
            f"shufflevector {first}, {other}, <{len(indices)} x i32> <{order}>",
        )

    def extract(self, vector: Value, lane: int) -> Value:
        """Return one lane."""
        if vector.type.lanes == 1:
            return vector
        return self.emit(vector.type.element, f"extractelement {vector}, i64 {lane}")

    def insert(self, vector: Value, lane: int, value: Value) -> Value:
        """Return the vector with one lane replaced."""
        return self.emit(vector.type, f"insertelement {vector}, {value}, i64 {lane}")

    def lane_mask(self, count: Value, lanes: int) -> Value:
        """Return the mask of the lanes below `count`, which may be any integer."""
        clamped = self.maximum(self.minimum(count, lanes), 0)
        return self.iota(I32.vector(lanes)) < self.cast(clamped, I32)

    # Memory

    def offset(self, pointer: Value, index: Value | int, element: Type = I8) -> Value:
        """Advance a pointer by `index` elements. A vector of indices gives a vector of pointers."""
        index = index if isinstance(index, Value) else self.constant(I64, index)
        if index.number == 0 and index.type.lanes == 1:
            return pointer
        lanes = max(pointer.type.lanes, index.type.lanes)
        return self.emit(POINTER.vector(lanes), f"getelementptr {element}, {pointer}, {index}")

    def load(self, type: Type, pointer: Value, mask: Value | None = None) -> Value:
        """Load from element-aligned memory. Masked-off lanes are not read, and hold zero."""
        if mask is None:
            return self.emit(type, f"load {type}, {pointer}, align {type.bytes}")
        if type.lanes == 1:
            result = self.variable(self.constant(type, 0))
            with self.when(mask):
                result.set(self.load(type, pointer))
            return result.get()
        return self._masked("load", type, pointer, mask, self.constant(type, 0))

    def store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        """Store to element-aligned memory. Masked-off lanes are not written."""
        if mask is None:
            self.emit(VOID, f"store {value}, {pointer}, align {value.type.bytes}")
        elif value.type.lanes == 1:
            with self.when(mask):
                self.store(value, pointer)
        else:
            self._masked("store", VOID, pointer, mask, value)

    def gather(self, type: Type, pointers: Value, mask: Value | None = None) -> Value:
        """Load one element through each lane of a vector of pointers."""
        type = type.vector(pointers.type.lanes)
        if type.lanes == 1:
            return self.load(type, pointers, mask)
        return self._masked("gather", type, pointers, mask, self.constant(type, 0))

    def scatter(self, value: Value, pointers: Value, mask: Value | None = None) -> None:
        """Store each lane through its pointer. Where pointers repeat, the last lane wins."""
        if pointers.type.lanes == 1:
            self.store(value, pointers, mask)
        else:
            self._masked("scatter", VOID, pointers, mask, self.splat(value, pointers.type.lanes))

    def _masked(self, access: str, result: Type, pointer: Value, mask: Value | None, data: Value) -> Value:
        mask = self.coerce(1 if mask is None else mask, I1.vector(data.type.lanes))
        # The form with an alignment operand is the one that every LLVM version reads.
        arguments = [pointer, self.constant(I32, data.type.bytes), mask]
        arguments.insert(0 if result == VOID else 3, data)
        name = f"llvm.masked.{access}.{data.type.suffix}.{pointer.type.suffix}"
        return self.call(name, result, *arguments)

    def stack(self, type: Type, count: int = 1) -> Value:
        """Reserve `count` values in the function's frame. Keep it to kilobytes."""
        self._names += 1
        alignment = 64 if count > 1 or type.lanes > 1 else 8
        self._slots.append(f"%v{self._names} = alloca [{count} x {type}], align {alignment}")
        return Value(POINTER, f"%v{self._names}", self)

    def variable(self, initial: Operand) -> Variable:
        """Make a mutable variable, and set it here. A Python integer makes an `I64`."""
        (value,) = self.unify(initial)
        self._names += 1
        self._slots.append(f"%v{self._names} = alloca {value.type}")
        variable = Variable(value.type, Value(POINTER, f"%v{self._names}", self))
        variable.set(value)
        return variable

    def copy_bytes(self, destination: Value, source: Value, size: Value | int) -> None:
        """Copy memory that does not overlap."""
        volatile = self.constant(I1, 0)
        self.call("llvm.memcpy.p0.p0.i64", VOID, destination, source, size, volatile)

    def zero_bytes(self, destination: Value, size: Value | int) -> None:
        """Fill memory with zeros."""
        zero, volatile = self.constant(I8, 0), self.constant(I1, 0)
        self.call("llvm.memset.p0.i64", VOID, destination, zero, size, volatile)

    def prefetch(self, pointer: Value, *, locality: int = 3) -> None:
        """Ask for a cache line: `locality` 3 is the first level, 2 the second. Never faults."""
        is_write, is_data = 0, 1
        options = [self.constant(I32, option) for option in (is_write, locality, is_data)]
        self.call("llvm.prefetch.p0", VOID, pointer, *options)

    def atomic_load(self, type: Type, pointer: Value, ordering: str = "seq_cst") -> Value:
        """Load a scalar atomically."""
        return self.emit(type, f"load atomic {type}, {pointer} {ordering}, align {type.bytes}")

    def atomic_store(self, value: Operand, pointer: Value, ordering: str = "seq_cst") -> None:
        """Store a scalar atomically."""
        (value,) = self.unify(value)
        self.emit(VOID, f"store atomic {value}, {pointer} {ordering}, align {value.type.bytes}")

    def atomic_update(self, operation: str, pointer: Value, value: Operand) -> Value:
        """Apply "add", "sub", "xchg", "max", "min", "and" or "or", and return the old value."""
        (value,) = self.unify(value)
        return self.emit(value.type, f"atomicrmw {operation} {pointer}, {value} seq_cst")

    def compare_exchange(self, pointer: Value, expected: Operand, new: Operand) -> Value:
        """Atomically replace `expected` with `new`, and return whether that happened."""
        expected, new = self.unify(expected, new)
        pair = Type(f"{{{new.type}, i1}}")
        outcome = self.emit(pair, f"cmpxchg {pointer}, {expected}, {new} seq_cst seq_cst")
        return self.emit(I1, f"extractvalue {outcome}, 1")

    # Calls

    def call(self, callee: str | Value, result: Type, *arguments: Operand) -> Value:
        """Call a function by name, declaring it on demand, or through a pointer.

        Python integers are passed as `I64`, and floats as `F64`.
        """
        values = [self.unify(argument)[0] for argument in arguments]
        if isinstance(callee, str) and callee not in self.declarations:
            self.declarations[callee] = f"declare {result} @{callee}({listed(value.type for value in values)})"
        pointer = callee if isinstance(callee, Value) else self.symbol(callee)
        return self.emit(result, f"call {result} {pointer.text}({listed(values)})")

    def intrinsic(self, name: str, *arguments: Value, result: Type | None = None) -> Value:
        """Call the version of `llvm.<name>` for the first argument's type, which is also the default result."""
        return self.call(f"llvm.{name}.{arguments[0].type.suffix}", result or arguments[0].type, *arguments)

    # Control flow

    def label(self) -> str:
        """Return a fresh label, to be given to `place` once."""
        self._names += 1
        return f"b{self._names}"

    def place(self, label: str) -> None:
        """Start the block named `label`. The block before falls through to it."""
        self.jump(label)
        self._lines.append(f"{label}:")
        self._open = True

    def jump(self, label: str) -> None:
        """Go to `label`."""
        if self._open:
            self._terminate(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str) -> None:
        """Go to one of two labels."""
        self._terminate(f"br {condition}, label %{if_true}, label %{if_false}")

    def return_(self, value: Operand | None = None) -> None:
        """Return from the function, from anywhere in it."""
        self._terminate("ret void" if value is None else f"ret {self.coerce(value, self.result)}")

    def _terminate(self, instruction: str) -> None:
        self.emit(VOID, instruction)
        self._open = False

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the body only if `condition` holds. `otherwise` may follow at once."""
        body, end = self.label(), self.label()
        self.branch(condition, body, end)
        position = len(self._lines) - 1
        self.place(body)
        yield
        self.place(end)
        self._last_when = (len(self._lines), position, end)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Run the body only if the condition of the `when` that has just ended did not hold."""
        if self._last_when is None or self._last_when[0] != len(self._lines):
            raise RuntimeError("otherwise() must come directly after a when() block")
        _, position, end = self._last_when
        body = self.label()
        # The false edge now leads here, and the label that it led to moves below this body.
        self._lines[position] = self._lines[position].removesuffix(end) + body
        self._lines[-1] = f"{body}:"
        yield
        self.place(end)

    @contextmanager
    def forever(self) -> Iterator[Loop]:
        """Repeat the body until it leaves through the yielded `Loop`, or returns."""
        loop = Loop(self, self.label(), self.label())
        self.place(loop.top)
        yield loop
        self.jump(loop.top)
        self.place(loop.end)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Count as `range` does. Only a negative Python integer as `step` counts down."""
        start, stop = self.unify(start, stop)
        inside = ">" if isinstance(step, int) and step < 0 else "<"
        counter = self.variable(start)
        body, end = self.label(), self.label()
        self.branch(self.compare(inside, start, stop), body, end)
        self.place(body)
        index = counter.get()
        yield index
        following = self.binary("add nsw", index, step)
        counter.set(following)
        self.branch(self.compare(inside, following, stop), body, end)
        self.place(end)
