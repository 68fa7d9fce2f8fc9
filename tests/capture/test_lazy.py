"""Lazy mode gives eager's answers with few programs."""

import contextlib

import numpy as np
import pytest

import pliant
from pliant import nn, optim
from pliant.testing import assert_close


def train(context, reads_early):
    pliant.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
    optimizer = optim.Adam(model.parameters(), 0.05)
    data, rng, losses, compiles = pliant.randn(60, 2), np.random.default_rng(0), [], []
    with context():
        for step, density in enumerate((0.5, 0.7, 0.0, 0.1, 1.0, 0.3)):
            optimizer.zero_grad()
            rows = data[10 * step : 10 * step + 10][pliant.tensor(rng.random(10) < density)]
            loss = (model(rows).square().sum() + step) / (rows.shape[0] + 1)
            losses.append(loss.item() if reads_early else loss.detach())
            loss.backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
            pliant.sync()
            compiles.append(pliant.stats().compiles)
    return [pliant.tensor([float(loss) for loss in losses]), *model.parameters(), rows], compiles


@pytest.mark.parametrize("reads_early", [False, True])
def test_a_training_loop_compiles_only_in_its_first_step(reads_early):
    got, compiles = train(pliant.lazy, reads_early)
    assert_close(got, train(contextlib.nullcontext, reads_early)[0])
    assert compiles[-1] == compiles[0]


def test_reading_a_shape_forces_nothing():
    x = pliant.tensor([1, 0, 2, 0])
    with pliant.lazy():
        before = pliant.stats().syncs
        positions = x.nonzero()
        size = positions.shape[0]
        assert repr(positions.shape) == "(u0<=4, 1)"
        assert pliant.upper_bound(size) == 4
        assert pliant.stats().syncs == before
        assert f"{size} found" == "2 found"
        assert positions.tolist() == [[0], [2]]
    assert positions.shape == (2, 1)
    assert size == 2


def test_writes_views_and_aliases_follow_eager():
    def run(context):
        x = pliant.arange(6.0).view(2, 3).clone()
        row, alias = x[0], pliant.from_numpy(x.numpy())
        with context():
            before = alias * 1
            x.add_(1)
            after = row * 2
            fresh, twin = x * 2, x * 2
            column = fresh[:, 1]
            kept = x[x > 2]
            tail = kept[1:]
            pliant.sync()
            tail.neg_()
            alias.t()[0] = column
        column.zero_()
        tail.mul_(2)
        return [x, before, after, fresh, twin, kept]

    assert_close(run(pliant.lazy), run(contextlib.nullcontext))


@pytest.mark.parametrize("size", [3, 2**19])
def test_memory_that_numpy_shares_is_read_and_written_in_order(size):
    def run(context):
        buffer, owned, seen = np.zeros(size, "f"), pliant.zeros(3), []
        borrowed, lent = pliant.from_numpy(buffer), owned.numpy()[1:]
        with context():
            kept = pliant.arange(3.0)[owned == 0]
            window, head = kept.numpy(), borrowed[: kept.shape[0]]
            for value in range(3):
                buffer[:], lent[:], window[0] = value, -value, value
                seen += [borrowed[pliant.arange(2) * 2], owned * 2, kept + head]
                owned.add_(seen[-1])
                borrowed[:3] += owned
                kept.mul_(2)
                seen.append(pliant.tensor([*lent, *buffer[:3], *window]))
        return seen

    assert_close(run(pliant.lazy), run(contextlib.nullcontext))


def test_memory_that_numpy_no_longer_reaches_costs_no_sync():
    x, y = pliant.from_numpy(np.ones(4).reshape(2, 2)), pliant.ones(2, 2)
    assert y.numpy()[0].sum() == 2
    before = pliant.stats().syncs
    with pliant.lazy():
        x.add_(y * 2)
        y.add_(x * 2)
    assert pliant.stats().syncs == before + 1 and y.sum() == 28


def test_a_history_outlives_the_block():
    x = pliant.tensor([1.0, -1.0, 2.0], requires_grad=True)
    with pliant.lazy():
        total = x[x > 0].square().mean()
    total.backward()
    assert x.grad.tolist() == [1, 0, 2]


def test_an_error_surfaces_at_the_sync_and_changes_nothing():
    x = pliant.zeros(2)
    with pytest.raises(IndexError), pliant.lazy():
        x.add_(1)
        picked = x[pliant.tensor([5])]
    assert x.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="no elements"):
        picked + 1


def test_an_empty_view_follows_a_pending_write():
    x = pliant.zeros(0, 2, requires_grad=True).clone()
    with pliant.lazy():
        x[-1:] -= x[:1]
    assert (x.shape, x.requires_grad) == ((0, 2), True)


def test_filling_in_a_batch_adds_no_program():
    compiles = []
    with pliant.lazy():
        for count in (2, 0, 5):
            flags = pliant.zeros(6)
            flags[:count] = 1
            total = flags.nonzero().sum()
            flags[:] = 0
            assert total.item() == sum(range(count))
            compiles.append(pliant.stats().compiles)
    assert compiles[-1] == compiles[0]


@pytest.mark.parametrize("syncs", range(8))
@pytest.mark.parametrize("view", [lambda data: data[0], lambda data: data.t()[0].detach()])
def test_a_write_to_a_view_of_data_outdates_nothing_wherever_the_syncs_fall(syncs, view):
    leaf = pliant.ones(2, 2, requires_grad=True)
    with pliant.lazy():
        saved = leaf.clone()
        loss = saved.square().sum()
        pliant.sync() if syncs & 1 else None
        part = view(saved.data)
        pliant.sync() if syncs & 2 else None
        part.copy_(pliant.tensor([3.0, 3.0]))
        pliant.sync() if syncs & 4 else None
        loss.backward()
    assert leaf.grad.sum().item() == 16
