"""Programs as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from pliant.compiler import kernel_ir as ir
from pliant.compiler.contraction import Contraction, Product
from pliant.scalar.expression import Scalar, walk
from pliant.sizes.expression import Symbol
from pliant.sizes.scope import describe

_LONGEST_FORMULA = 40


def format_program(program: ir.Program) -> str:
    """One line for each step, and one for each store of a kernel."""
    lines = [f"input {_declared(buffer)}" for buffer in program.inputs]
    lines += [*_block_lines(program.body), f"return {', '.join(map(str, program.outputs))}".rstrip()]
    return "\n".join(lines)


def summary(step: ir.Launch | ir.Call | Contraction) -> str:
    """A step in a few words, which name what it writes as `format_program` does."""
    written = ", ".join(dict.fromkeys(map(str, step.writes)))
    if isinstance(step, ir.Call):
        shapes = " ".join(str([size for size in view.shape if size != 1]) for view in step.operands[:2])
        return f"{step.node.primitive.name} {shapes} -> {written}"
    if isinstance(step, Contraction):
        if step.chain is not None:
            return f"chain of {len(step.all_products)} products{' in a band' if step.chain.band else ''} -> {written}"
        sizes = [ir.extent_of(variable) for variable in (*step.groups, step.row, step.products[0].depth, step.column)]
        shape = "on ragged rows" if step.is_ragged else [*(size for size in sizes[:-3] if size != 1), *sizes[-3:]]
        return f"matmul {shape}{' with epilogue' if step.epilogue else ''} -> {written}"
    kinds = ("update" if k.is_update else "reduce" if k.has_inner_loop else "map" for k, _ in step.stages)
    return f"{'+'.join(kinds)} over {step.rows} -> {written}"


def _declared(buffer: ir.Buffer) -> str:
    return f"{buffer}: {buffer.dtype.name}[{', '.join(map(str, buffer.shape))}]"


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]


def _block_lines(block: ir.Block) -> list[str]:
    return [line for step in block.steps for line in _step_lines(step)]


def _formula(value: Scalar) -> str:
    nodes = walk(value)
    # Text repeats what an expression shares, so a large one is only summarised.
    if len(nodes) <= _LONGEST_FORMULA:
        return str(value)
    read = dict.fromkeys(str(node.buffer) for node in nodes if node.op == "load")
    return f"{len(nodes)} operations on {', '.join(read)}"


def _loops(variables: Iterable[Symbol]) -> str:
    return ", ".join(f"{variable} < {ir.extent_of(variable)}" for variable in variables)


def _store_line(store: ir.Store) -> str:
    sign = "=" if store.combiner == "replace" else f"{store.combiner}="
    return f"{store.buffer}[{store.address}] {sign} {_formula(store.value)}"


def _kernel_lines(kernel: ir.Kernel, title: str = "kernel") -> list[str]:
    stores = list(map(_store_line, kernel.stores))
    return [f"{title} for {_loops(kernel.variables)}  # {kernel.location}", *_indented(stores)]


def _product_line(product: Product) -> str:
    factor = "" if product.factor is None else f"{_formula(product.factor)} * "
    term = f"{_formula(product.left)} * {_formula(product.right)}"
    return f"{product.buffer}[{product.address}] = {factor}add({term} for {_loops([product.depth])})"


def _contraction_lines(step: Contraction) -> list[str]:
    lines = [f"{'unstored ' if step.chain else ''}{_product_line(product)}" for product in step.products]
    if step.chain is not None:
        band = step.chain.band
        lines += [] if band is None else [f"only {band.low} <= {step.column} < {band.high}"]
        lines += [*map(_store_line, step.chain.stores), *map(_product_line, step.chain.products)]
    lines += _kernel_lines(step.epilogue, "epilogue") if step.epilogue else []
    return [f"contraction for {_loops((*step.groups, step.row, step.column))}  # {step.location}", *_indented(lines)]


def _step_lines(step: ir.Step) -> list[str]:
    if isinstance(step, ir.Kernel):
        return _kernel_lines(step)
    if isinstance(step, ir.Launch):
        kernels = [line for stage in step.stages for line in _kernel_lines(stage.kernel)]
        return kernels if len(step.stages) == 1 else [f"for each block of {step.rows} rows", *_indented(kernels)]
    if isinstance(step, ir.Call):
        results = ", ".join(str(result.buffer) for result in step.results)
        operands = ", ".join(f"{operand.buffer}{list(operand.shape)}" for operand in step.operands)
        kind = "routine" if step.is_native else "host call"
        return [f"{results} = {kind} {step.node.primitive.name}({operands})  # {step.node.location}"]
    if isinstance(step, Contraction):
        return _contraction_lines(step)
    if isinstance(step, ir.Branch):
        first, second = (_indented(_block_lines(arm)) for arm in step.arms)
        return [f"if {describe(step.margin)}", *first, "else", *second]
    if isinstance(step, ir.Repeat):
        return [f"while {describe(step.margin)}", *_indented(_block_lines(step.body))]
    return [_simple_line(step)]


def _simple_line(step: ir.Step) -> str:
    match step:
        case ir.Assign(values):
            return ", ".join(f"{symbol} = {value}" for symbol, value in values.items())
        case ir.Check(margin, _, is_guard):
            return f"{'guard' if is_guard else 'require'} {describe(margin)}"
        case ir.Acquire(buffers):
            return f"acquire {', '.join(map(_declared, buffers))}"
        case ir.Release(buffers):
            return f"release {', '.join(map(str, buffers))}"
        case ir.Move(targets, sources):
            return f"move {', '.join(f'{source} to {target}' for target, source in zip(targets, sources))}"
        case ir.Append(stack, _, source):
            return f"append {source} to {stack}"
        case ir.Undo(target, addresses, values):
            return f"on failure restore {target} from {values} at {addresses}"
    raise TypeError(f"no text for the step {step!r}")
