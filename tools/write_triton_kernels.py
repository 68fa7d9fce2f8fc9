"""Write the PTX that Triton emits for a few known kernels to tests/simulator/triton/. It needs Triton, and no GPU.

Triton's code runs on real GPUs every day. If the simulator gets the right results from it, the two read the
instruction set alike, above all the layouts of `mma.sync` and `ldmatrix`.
"""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

FOLDER = Path(__file__).parents[1] / "tests" / "simulator" / "triton"


@triton.jit
def product(left, right, result, transposed: tl.constexpr):
    """[32, 32] by [32, 16]. With `transposed`, both operands are stored transposed."""
    rows, depth, columns = tl.arange(0, 32), tl.arange(0, 32), tl.arange(0, 16)
    if transposed:
        a = tl.load(left + rows[:, None] + depth[None, :] * 32)
        b = tl.load(right + depth[:, None] + columns[None, :] * 32)
    else:
        a = tl.load(left + rows[:, None] * 32 + depth[None, :])
        b = tl.load(right + depth[:, None] * 16 + columns[None, :])
    tl.store(result + rows[:, None] * 16 + columns[None, :], tl.dot(a, b, out_dtype=result.dtype.element_ty))


@triton.jit
def softmax_and_scan(values, shares, sums, width):
    """The softmax and the running sum of a row of up to 128 elements."""
    columns = tl.arange(0, 128)
    places, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(values + places, inside, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(shares + places, weights / tl.sum(weights), inside)
    tl.store(sums + places, tl.cumsum(row), inside)


def write(name, kernel, types, **constants):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)]))
    aligned = {(place,): [["tt.divisibility", 16]] for place, type in enumerate(types) if type.startswith("*")}
    source = ASTSource(kernel, signature, constants, aligned)
    ptx = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 2, "num_stages": 1}).asm["ptx"]
    code = re.sub(r"//.*|\.(loc|file)\s.*|\$L__(tmp|func_\w+?)\d+:", "", ptx.split(".section")[0])
    lines = [" ".join(line.split()) for line in code.splitlines() if line.strip()]
    header = f"// Written by tools/write_triton_kernels.py with Triton {triton.__version__}."
    (FOLDER / f"{name}.ptx").write_text("\n".join([header, *lines, ""]))


if __name__ == "__main__":
    write("float16", product, ["*fp16", "*fp16", "*fp32"], transposed=False)
    write("bfloat16_transposed", product, ["*bf16", "*bf16", "*fp32"], transposed=True)
    write("float32", product, ["*fp32", "*fp32", "*fp32"], transposed=False)
    write("float64", product, ["*fp64", "*fp64", "*fp64"], transposed=False)
    write("softmax_and_scan", softmax_and_scan, ["*fp32", "*fp32", "*fp32", "i32"])
