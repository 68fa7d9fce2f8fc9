"""What the passes make of a graph: which kernels run, and what they store."""

import subprocess
import sys

import numpy as np
import pytest

import pliant
from pliant.backends.cpu import allocator
from pliant.backends.cpu.executable import Executable
from pliant.backends.cpu.target import AVX2, host_target
from pliant.compiler import kernel_ir as ir
from pliant.compiler.contraction import Contraction
from pliant.core.dispatch import current
from pliant.graph.interpreter import interpret
from pliant.graph.tracer import Tracer
from pliant.graph.verify import verify
from pliant.nn import functional as F


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def build(function, *examples, target=None):
    """The executable for `function`, in which only the first size of each input is symbolic."""
    tracer = Tracer()
    with tracer.recording():
        inputs = [
            tracer.add_input([tracer.new_symbol("s"), *array.shape[1:]], pliant.from_numpy(array).dtype, array)
            for array in examples
        ]
        before = [tensor._data for tensor in inputs]
        outputs = list(function(*inputs))
        written = [position for position, tensor in enumerate(inputs) if current(tensor)._data is not before[position]]
    graph = tracer.finish([*outputs, *(inputs[position] for position in written)])
    verify(graph)
    return Executable(graph, dict(enumerate(written, len(outputs))), target)


def run(executable, *arrays):
    """Call an executable, check it against the interpreter, and return its steps."""
    expected = [array.copy() for array in interpret(executable.graph, arrays)]
    results = [*executable(arrays), *(arrays[position] for position in executable.updates.values())]
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
    return executable.program.body.steps


def steps_of(function, *arrays):
    return run(build(function, *arrays), *arrays)


def only(steps, kind):
    return [step for step in steps if isinstance(step, kind)]


def kernels(steps):
    return [stage.kernel for launch in only(steps, ir.Launch) for stage in launch.stages]


def acquired(steps):
    return [buffer for step in only(steps, ir.Acquire) for buffer in step.buffers]


def test_an_elementwise_chain_is_one_flat_loop_with_no_temporaries():
    steps = steps_of(lambda x, y: [(x * y + 1).tanh() * x, x - y], normal(9, 5), normal(9, 5))
    (kernel,) = kernels(steps)
    assert len(kernel.variables) == 1
    assert len(acquired(steps)) == 2


def test_a_softmax_is_one_launch():
    assert len(only(steps_of(lambda x: [x.softmax(-1)], normal(700, 300)), ir.Launch)) == 1


def test_a_reduction_down_columns_does_not_share_a_launch_with_its_reader():
    steps = steps_of(lambda x: [x / x.exp().sum(0)], normal(900, 130))
    assert len(only(steps, ir.Launch)) >= 3


def test_a_linear_layer_is_one_call_that_overwrites_its_own_product():
    steps = steps_of(lambda x, w, b: [F.linear(x, w, b).relu()], normal(70, 24), normal(40, 24), normal(40))
    (call,) = only(steps, Contraction)
    assert call.epilogue is not None
    assert not kernels(steps)
    assert len(acquired(steps)) == 1


def test_transposed_operands_and_results_cost_no_copy():
    assert not kernels(steps_of(lambda x, y: [(x.t() @ y).t()], normal(30, 7), normal(30, 9)))


def test_splitting_heads_leaves_no_division_in_the_inner_loop():
    (kernel,) = kernels(steps_of(lambda x: [x.transpose(1, 2).flatten(1) * 2], normal(70, 16, 4)))
    assert kernel.extents[1:] == (4, 16)


def test_the_gradient_of_a_split_is_written_without_zeros():
    def program(x):
        first, second = x.requires_grad_().chunk(2, 1)
        return pliant.autograd.grad((first * second).sum(), x)

    steps = steps_of(program, normal(9, 8))
    assert not any(kernel.is_update for kernel in kernels(steps))
    assert len(acquired(steps)) == 1


def test_the_unused_part_of_a_complex_product_is_not_computed():
    z = normal(20, 8) + 1j * normal(20, 8)[::-1]
    assert len(only(steps_of(lambda a, b: [(a @ b.conj().t()).real], z, z + 1), Contraction)) == 2


def test_an_elementwise_update_allocates_nothing():
    def program(weight, velocity, gradient):
        velocity.mul_(0.9).add_(gradient)
        weight.sub_(velocity, alpha=0.1)
        return []

    steps = steps_of(program, normal(50, 3), normal(50, 3) + 1, normal(50, 3) * 2)
    assert len(kernels(steps)) == 1
    assert not acquired(steps)


def write_then_look_up(cache, row, index):
    old = cache[2].clone()
    cache[2] += row
    return [cache[index], old]


def test_writing_a_row_costs_a_row():
    cache, row, index = normal(100_000, 8), normal(8), np.array([2, 5])
    executable = build(write_then_look_up, cache, row, index)
    run(executable, cache, row, index)
    allocator.reset_peak_bytes()
    before = allocator.live_bytes()
    executable([cache, row, index])
    assert allocator.peak_bytes() - before < cache.nbytes / 100


def test_a_failed_call_undoes_its_writes_and_frees_its_memory():
    cache, row = normal(10, 8), normal(8)
    executable = build(write_then_look_up, cache, row, np.array([2, 5]))
    before = allocator.live_bytes()
    with pytest.raises(IndexError, match="index 10 is out of bounds for dimension 0 with size 10"):
        executable([cache, row, np.array([2, 10])])
    np.testing.assert_array_equal(cache, normal(10, 8))
    assert allocator.live_bytes() <= before


def test_exchanging_two_inputs_reads_both_before_writing_either():
    def program(x, y):
        old = x.clone()
        x.copy_(y.flip(0))
        y.copy_(old)
        return []

    x, y = normal(40, 3), normal(40, 3) + 1
    steps_of(program, x, y)
    np.testing.assert_array_equal(y, normal(40, 3))


@pytest.mark.parametrize("length", [2**40, 2**62])
def test_an_impossible_allocation_raises(length):
    executable = build(lambda n: [pliant.ones(n[0].item(), 64, 64)], np.array([1]))
    with pytest.raises(MemoryError):
        executable([np.array([length])])


def test_a_long_float32_sum_is_accurate():
    values = np.full(5_000_000, 0.1, np.float32)
    (total,) = build(lambda x: [x.sum()], values)([values])
    assert abs(total / values.sum(dtype=np.float64) - 1) < 2e-6


def mixed_program(x, weight, index):
    x.requires_grad_()
    hidden = F.gelu(F.layer_norm(x, (19,)) @ weight)[index]
    spectrum = pliant.exp(1j * hidden)
    total = spectrum.real.sum() + hidden[hidden > 0].square().sum()
    return [spectrum, hidden.half().float().amax(0), hidden.t() > 0, *pliant.autograd.grad(total, x)]


def mixed_inputs(rows):
    return normal(rows, 19), normal(19, 11), np.arange(rows + 3) % rows


def test_results_have_the_same_bits_on_any_number_of_threads():
    arrays = mixed_inputs(9000)
    executable, default = build(mixed_program, *arrays), pliant.get_num_threads()
    results = []
    try:
        for count in (1, 2, 5):
            pliant.set_num_threads(count)
            results.append([array.tobytes() for array in executable(arrays)])
    finally:
        pliant.set_num_threads(default)
    assert results[0] == results[1] == results[2]


@pytest.mark.skipif("+avx2" not in host_target().features, reason="this processor cannot run AVX2 code")
def test_kernels_with_separate_tails_give_the_same_answers():
    executable = build(mixed_program, *mixed_inputs(5), target=AVX2)
    for rows in (1, 8, 37):
        run(executable, *mixed_inputs(rows))


def test_kernels_are_generated_for_every_target():
    # In a process of its own, because LLVM aborts on what a target cannot do.
    script = f"""
import runpy
from pliant.backends.cpu import entry, jit, target
tests = runpy.run_path({__file__!r})
program = tests["build"](tests["mixed_program"], *tests["mixed_inputs"](5)).program
for processor, register in ((target.AVX2, "ymm"), (target.AVX512, "zmm"), (target.NEON, ".4s")):
    text = entry.ProgramWriter(program, processor, lambda name, dtype: 0).finish().text()
    assert register in jit.emit_assembly(text, processor), processor
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_concatenation_of_concatenations_copies_each_piece_once():
    def joined(x, y):
        return [pliant.cat([x + 1, pliant.cat([y * 2, x * 3], 1), pliant.cat([x, y], 0)[: x.shape[0]]], 1)]

    arrays = normal(5, 8), normal(5, 8) + 1
    executable = build(joined, *arrays)
    run(executable, *arrays)
    launches = [step for step in executable.program.body.steps if isinstance(step, ir.Launch)]
    # The result, and the concatenation along the other axis.
    assert len({buffer for launch in launches for buffer in launch.writes}) == 2


def test_a_product_with_a_weight_of_one_row_is_elementwise():
    steps = steps_of(lambda x, w: [(x @ w.sum(0, keepdim=True)).relu()], normal(7, 1), normal(3, 20))
    assert not only(steps, Contraction)


@pytest.mark.parametrize("width", [16, 64, 256])
def test_rows_at_random_are_read_and_added_to_in_order(width):
    """Such kernels prefetch, and a scatter's threads share its columns. Neither may change a bit."""
    table = pliant.randn(9000, width)

    def propagate(rows, columns, lengths):
        messages = table[columns]
        sums = pliant.jagged.from_lengths(messages, lengths).sum(1)
        return pliant.zeros_like(table).index_add(0, rows, messages), sums

    compiled = pliant.compile(propagate)
    for lengths in (pliant.tensor([0]), pliant.tensor([1, 0]), pliant.randint(0, 50, (400,))):
        rows, columns = pliant.randint(0, 9000, (2, int(lengths.sum()))).clone()
        scattered, sums = compiled(rows, columns, lengths)
        expected = np.zeros((9000, width), np.float32)
        np.add.at(expected, rows.numpy(), table.numpy()[columns.numpy()])
        assert np.array_equal(scattered.numpy(), expected)
        pliant.testing.assert_close(sums, propagate(rows, columns, lengths)[1], atol=1e-4, rtol=1e-4)
    assert compiled.compile_count == 1
