"""A GPU kernel as a function of LLVM IR: the builder, with threads, barriers, shuffles and shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.backends.cuda import elementary
from pliant.backends.llvm.builder import I32, I64, POINTER, VOID, Function, Type, Value
from pliant.backends.llvm.builder.types import listed

WARP = 32


class DeviceFunction(Function):
    """A kernel that is launched with at most `threads` threads in a block. Its pointer parameters are global."""

    math_library = staticmethod(elementary.apply_function)

    def __init__(self, name: str, parameters: Sequence[Type], threads: int) -> None:
        super().__init__(name, VOID, parameters, exported=True)
        attributes = f'convergent nounwind "nvvm.maxntid"="{threads}"'
        self._header = f"define ptx_kernel void @{name}({listed(self.arguments)}) {attributes} {{"

    def module_text(self) -> str:
        """The function and what it declares."""
        return "\n".join([*self.declarations.values(), self.text()])

    def prefer_registers(self) -> None:
        """Keep the assembler from spilling values to memory just so that more blocks can run at once."""
        self._header = self._header.removesuffix("{") + '"nvvm.minctasm"="1" {'

    def special(self, register: str, type: Type = I64) -> Value:
        """A special register, such as "tid.x", "ctaid.y" or "laneid"."""
        return self.cast(self.call(f"llvm.nvvm.read.ptx.sreg.{register}", I32), type, signed=False)

    def thread_in_grid(self) -> Value:
        """This thread's number along x, over all blocks."""
        return self.special("ctaid.x") * self.special("ntid.x") + self.special("tid.x")

    def barrier(self) -> None:
        """Wait for all threads of the block, and see what they have stored."""
        self.call("llvm.nvvm.barrier0", VOID)

    def warp_barrier(self, members: Value | int = -1) -> None:
        """Wait for the `members` of the warp, and see what they have stored."""
        self.call("llvm.nvvm.bar.warp.sync", VOID, self.coerce(members, I32))

    def exchange(self, mode: str, value: Value, operand: Value | int, members: Value | int = -1) -> Value:
        """The `value` of another lane, by the shuffle "bfly", "idx", "up" or "down". All `members` must get here."""
        type = value.type
        if type.is_float:
            return self.bitcast(self.exchange(mode, self.bitcast(value, type.as_integer), operand, members), type)
        if type == I64:
            halves = (self.exchange(mode, self.cast(half, I32), operand, members) for half in (value, value >> 32))
            low, high = (self.cast(half, I64, signed=False) for half in halves)
            return low | high << 32
        # The last argument is the furthest lane that may be read.
        words = (self.coerce(members, I32), self.cast(value, I32), self.coerce(operand, I32))
        limit = self.constant(I32, 0 if mode == "up" else WARP - 1)
        return self.cast(self.call(f"llvm.nvvm.shfl.sync.{mode}.i32", I32, *words, limit), type)

    def shared(self, size: int | None = None) -> Value:
        """`size` new bytes of the block's shared memory, aligned to 16. Without a size, those given at launch."""
        name = "dynamic" if size is None else f"shared{len(self.declarations)}"
        storage = "external addrspace(3) global [0 x i8]"
        if size is not None:
            storage = f"internal addrspace(3) global [{size} x i8] undef"
        self.declarations[name] = f"@{name} = {storage}, align 16"
        return self.emit(POINTER, f"addrspacecast ptr addrspace(3) @{name} to ptr")
