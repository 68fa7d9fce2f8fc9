"""Compiled programs on the GPU: every schedule at sizes around its limits, control flow, failures, and the demo."""

import copy

import numpy as np
import pytest
from simulator.assembling import assert_assembles

import pliant
from pliant.demo.__main__ import LanguageModel
from pliant.testing import assert_close, simulated_gpu


def agree(function, make_inputs, sizes, **tolerances):
    """One program on the GPU gives at each size what eager code does on the CPU. Returns what the GPU did."""
    compiled = pliant.compile(function, fullgraph=True)
    pliant.manual_seed(0)
    with simulated_gpu() as report:
        for size in sizes:
            inputs = make_inputs(size)
            moved = [x.cuda() for x in inputs]
            actual, expected = (compiled(*moved), moved), (function(*inputs), inputs)
            assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)
    assert compiled.compile_count == 1
    return report


def test_reductions_along_each_axis():
    def totals(x, y):
        return x.sum(), x.sum(0), x.sum(1), x[:, :3].prod(1), y.sum((0, 2)), (y > 0).sum(1), x.mean(1).cumsum(0)

    def make(size):
        return pliant.randn(size, dtype=pliant.float64), pliant.randn(size[0], 2, 3, dtype=pliant.float64)

    agree(totals, make, [(5, 7), (0, 3), (1, 3), (33, 65), (1100, 3)])


def test_a_long_float32_sum_keeps_its_precision():
    total = pliant.compile(lambda x: x.sum(1))(pliant.full((1, 20_000), 0.1, device="cuda"))
    assert total.item() == pytest.approx(2000, rel=2e-7)


def test_rows_of_any_length_are_normalised_in_one_launch_while_they_are_short():
    report = agree(lambda x: x.softmax(-1), lambda size: [pliant.randn(size)], [(9, 70)])
    assert len(report.launches) == 1
    agree(lambda x: x.log_softmax(-1), lambda size: [pliant.randn(size)], [(3, 5), (0, 4), (4, 0), (2, 2100)])


def test_segments_of_any_length():
    def per_row(values, lengths):
        rows = pliant.jagged.from_lengths(values, lengths)
        return rows.sum(1), rows.softmax(1).values(), rows.to_padded(), rows[:, 1:].cumsum(1).values()

    def make(lengths):
        return pliant.randn(sum(lengths), 3), pliant.tensor(lengths, dtype=pliant.int64)

    agree(per_row, make, [(2, 5), (0, 40, 0, 1), (0,), (1,)], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [pliant.float32, pliant.complex64, pliant.int64])
def test_scatters_have_the_cpus_bits(dtype):
    def scatters(table, rows, index):
        by_element = table.scatter_add(0, index[:, None].expand_as(rows), rows)
        return table.index_add(0, index, rows), table.index_put((index,), rows), by_element

    def make(count):
        table, rows = ((pliant.randn(size, 3) * 100).to(dtype) for size in (7, count))
        return table, rows, pliant.randint(6, (count,))

    agree(scatters, make, [5, 0, 64, 65, 300], rtol=0, atol=0)


def test_sizes_that_depend_on_data():
    report = agree(lambda x: x[x > 0].exp().flip(0), lambda size: [pliant.randn(size)], [9, 0, 1, 700])
    assert_assembles(report.modules)


def test_branches_and_loops():
    def collatz(x):
        steps, seen = 0, []
        while x.max() > 1:
            x = pliant.where(x % 2 == 0, x // 2, pliant.where(x == 1, x, 3 * x + 1))
            if x.sum() % 2 == 0:
                steps += 1
            seen.append(x.sum())
        return x, steps, pliant.stack(seen)

    agree(collatz, lambda size: [pliant.arange(2, size)], [4, 3, 7])


def test_a_failed_check_raises_as_in_eager_code_and_changes_nothing():
    @pliant.compile
    def write_then_look_up(cache, total, row, index):
        cache[1] = row
        total += pliant.rand(total.shape, device=total.device)
        found = cache[index]
        cache[2] = row
        return found + cache[index + 1]

    cache, total, row = (pliant.ones(shape, device="cuda") for shape in ((4, 3), (3,), (3,)))
    state = pliant.get_rng_state()
    for bad, shown in ((10**9, "1000000000"), (3, "4")):
        with pytest.raises(IndexError, match=shown):
            write_then_look_up(cache, total, row * 5, pliant.tensor([0, bad], device="cuda"))
        assert cache.eq(1).all() and total.eq(1).all() and pliant.equal(state, pliant.get_rng_state())
    assert write_then_look_up(cache, total, row * 5, pliant.tensor([0, 1], device="cuda")).tolist() == [
        [6] * 3,
        [10] * 3,
    ]
    assert not total.eq(1).any()


def test_the_first_failure_is_the_one_that_is_raised():
    @pliant.compile
    def two_checks(x, index, on_host):
        return x[index], on_host[on_host]

    x, good, bad = pliant.ones(3, device="cuda"), pliant.tensor([0]), pliant.tensor([7])
    two_checks(x, good.cuda(), good)
    with pytest.raises(IndexError, match="9"):
        two_checks(x, (bad + 2).cuda(), bad)
    with pytest.raises(IndexError, match="7"):
        two_checks(x, good.cuda(), bad)


def test_inputs_that_share_memory_see_each_others_writes():
    def add_then_read(part, whole):
        part += 1
        return whole * 2

    compiled, x = pliant.compile(add_then_read), pliant.zeros(3, 2, device="cuda")
    assert compiled(x[:, 1], x).tolist() == [[0, 2]] * 3
    assert x.tolist() == [[0, 1]] * 3


def test_each_device_gets_a_program():
    double = pliant.compile(lambda x: x * 2)
    assert [double(pliant.ones(1, device=device)).device.type for device in ("cpu", "cuda") * 2] == ["cpu", "cuda"] * 2
    assert double.compile_count == 2


def test_explain_shows_a_round_trip_to_the_host():
    def spectrum(x):
        return pliant.fft.rfft(x * 2).abs()

    agree(spectrum, lambda size: [pliant.randn(size)], [8, 5])
    assert "round trips to the host" in pliant.compile(spectrum).explain(pliant.ones(4, device="cuda"))


def test_a_step_of_the_demo_matches_the_cpu_and_hardly_waits():
    def stepper(model):
        optimizer = pliant.optim.AdamW(model.parameters(), lr=4e-3)

        @pliant.compile
        def step(batch):
            optimizer.zero_grad()
            loss = model(batch)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    pliant.manual_seed(0)
    model, batch = LanguageModel(32), pliant.jagged.from_list([pliant.randint(32, (n,)) for n in (20, 7, 1)])
    twin, moved = copy.deepcopy(model).to("cuda"), batch.to("cuda")
    step = stepper(twin)
    with simulated_gpu(count_traffic=True) as report:
        loss = step(moved).item()
    assert loss == pytest.approx(stepper(model)(batch).item(), rel=1e-6)
    for ours, theirs in zip(twin.parameters(), model.parameters()):
        assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-3, atol=1e-5 * theirs.grad.abs().max().item())
    assert report.reads_back <= 2 and "round trips" not in step.explain()
    traffic = [each.traffic for each in report.launches if each.name not in ("pliant_product", "pliant_chain")]
    moved, ideal, distinct = np.sum([(each.sectors, each.ideal_sectors, each.needed_sectors) for each in traffic], 0)
    print(f"{len(report.launches)} launches; sectors: {moved / ideal:.2f} of ideal, {moved / distinct:.2f} of distinct")
    assert all(each.sectors <= 1.25 * each.ideal_sectors for each in traffic)
    assert moved <= 1.25 * distinct


def test_a_reduction_may_overwrite_what_its_whole_team_has_read():
    agree(lambda x: (x - x.amax(1, keepdim=True)).exp().sum(1), lambda size: [pliant.randn(size)], [(5, 3)])
    weights = pliant.ones(3)
    agree(lambda x: (weights.to(x.device) - x.exp().sin()[:, None]).sum(1), lambda size: [pliant.randn(size)], [5])


def test_kernels_side_by_side_may_each_need_the_same_size():
    def curvature(std, x):
        result = std(x.requires_grad_())
        (slope,) = pliant.autograd.grad(result, x, pliant.ones_like(result, requires_grad=True), create_graph=True)
        return pliant.autograd.grad(slope.square().sum(), x)[0].cpu()

    x = pliant.randn(5, 5, 5, dtype=pliant.float64)
    assert_close(curvature(pliant.compile(pliant.std), x.cuda()), curvature(pliant.std, x))
