"""`DataLoader` with worker processes: order, seeds, failures and clean ends."""

import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch

import pliant
from pliant.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Computed:
    def __init__(self, sample, count=6):
        self.sample, self.count = sample, count

    def __getitem__(self, index):
        return self.sample(index)

    def __len__(self):
        return self.count


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def test_batches_are_those_of_one_process():
    samples = [(pliant.arange(size * 40_000).bfloat16(), {"name": str(size), "size": size}) for size in range(7)]

    def epochs(**workers):
        pliant.manual_seed(0)
        loader = data.DataLoader(samples, 2, shuffle=True, collate_fn=data.jagged_collate, **workers)
        next(iter(loader))
        return [(x.values().add_(1).sum().item(), x.lengths().tolist(), y["name"]) for _ in "ab" for x, y in loader]

    assert epochs() == epochs(num_workers=3) == epochs(num_workers=2, persistent_workers=True, prefetch_factor=1)


@pytest.mark.parametrize("drop_last", [False, True])
def test_streams_interleave_as_in_pytorch(drop_last):
    def batches(T):
        class Shares(T.utils.data.IterableDataset):
            def __iter__(self):
                info = T.utils.data.get_worker_info()
                assert info.dataset is self and info.num_workers == 3 and T.initial_seed() == info.seed
                return iter(range(self.start, self.start + (7, 0, 3)[info.id]))

        def prepare(number):
            T.utils.data.get_worker_info().dataset.start = 100 * number

        loader = T.utils.data.DataLoader(Shares(), 2, num_workers=3, worker_init_fn=prepare, drop_last=drop_last)
        return [batch.tolist() for batch in loader]

    assert batches(pliant) == batches(torch)
    assert data.get_worker_info() is None


def test_each_worker_of_each_epoch_has_its_own_repeatable_streams():
    def sample(index):
        return random.random(), np.random.rand(), pliant.rand(()).item(), data.get_worker_info().seed % 2**40

    def epochs():
        loader = data.DataLoader(Computed(sample, 2), None, num_workers=2, generator=pliant.Generator().manual_seed(1))
        return [*loader, *loader]

    drawn = epochs()
    assert drawn == epochs() and len(set(np.ravel(drawn))) == 16 and drawn[1][3] == drawn[0][3] + 1


def test_a_fresh_interpreter_can_be_a_worker():
    loader = data.DataLoader(data.TensorDataset(pliant.arange(5)), 2, num_workers=1, multiprocessing_context="spawn")
    assert [batch.tolist() for (batch,) in loader] == [[0, 1], [2, 3], [4]]


def test_an_error_is_raised_in_its_turn_and_the_epoch_goes_on():
    class Local(KeyError):
        pass

    def sample(index):
        if index == 1:
            raise Local("no such file")
        return (lambda: None) if index == 2 else index

    batches = iter(data.DataLoader(Computed(sample, 4), None, num_workers=2))
    assert (len(batches), next(batches)) == (4, 0)
    with pytest.raises(KeyError, match=r"(?s)Caught Local in DataLoader worker process 1.*in sample.*no such file"):
        next(batches)
    with pytest.raises(Exception, match="local object"):
        next(batches)
    assert list(batches) == [3]
    with pytest.raises(ZeroDivisionError):
        next(iter(data.DataLoader([1], num_workers=1, worker_init_fn=lambda number: 1 / number)))


def test_a_dead_or_slow_worker_is_reported():
    with pytest.raises(RuntimeError, match="exited unexpectedly with code 3"):
        list(data.DataLoader(Computed(lambda index: os._exit(3) if index == 3 else 0), num_workers=2))
    with pytest.raises(RuntimeError, match="timed out"):
        list(data.DataLoader(Computed(lambda index: time.sleep(0.3)), num_workers=1, timeout=0.01))


def test_out_of_order_batches_do_not_wait_for_a_stuck_one():
    released = multiprocessing.Event()
    batches = iter(data.DataLoader(Computed(lambda i: i or released.wait() * 0), None, num_workers=2, in_order=False))
    assert [next(batches) for _ in range(4)] == [1, 3, 4, 5]
    released.set()
    assert list(batches) == [0, 2]
