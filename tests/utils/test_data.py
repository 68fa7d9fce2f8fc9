"""Datasets, samplers, collation and the loader."""

import collections
from collections.abc import Mapping

import numpy as np
import pytest
import torch

import pliant
from pliant.utils import data

Pair = collections.namedtuple("Pair", "left right")


def plain(value):
    """Nested containers of tensors, in a form that can be compared between libraries."""
    if hasattr(value, "tolist"):
        return str(value.dtype).split(".")[1], value.tolist()
    if isinstance(value, Mapping):
        return type(value), {key: plain(item) for key, item in value.items()}
    return (type(value), [plain(item) for item in value]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize(
    "source",
    [
        "DataLoader(rows, 2)",
        "DataLoader(rows, 2, drop_last=True)",
        "DataLoader(rows, None)",
        "DataLoader(rows + Subset(rows, [4, 0]), 3, sampler=[6, -2, 1, 5])",
        "DataLoader(rows, batch_sampler=[[1], [4, 2]], collate_fn=len)",
        "DataLoader(rows, None, sampler=BatchSampler(SequentialSampler(rows), 3, False))",
        "DataLoader(mixed, 2)",
        "DataLoader(mixed, None)",
        "DataLoader(Stream() + Stream(), 4)",
        "DataLoader(Stream(), None)",
        "DataLoader([OrderedDict(text='a', more=UserDict(count=n)) for n in range(3)], 2)",
        "DataLoader(Subset(InBulk(), [2, 0, 1]), 2)",
    ],
)
def test_batches_are_pytorchs(source):
    def batches(T):
        class Stream(T.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(3))

            def __len__(self):
                return 3

        class InBulk(T.utils.data.Dataset):
            def __getitems__(self, indices):
                return [index + len(indices) for index in indices]

        rows = T.utils.data.TensorDataset(T.arange(10.0).reshape(5, 2), T.arange(5))
        mixed = [{"a": Pair(n, n / 2), "b": (np.full(2, n, np.int16), "text", n > 0, np.float32(n))} for n in range(3)]
        loader = eval(source, vars(collections) | vars(T.utils.data) | locals())
        return len(loader), plain(list(loader))

    assert batches(pliant) == batches(torch)


def test_shuffling_is_fresh_complete_and_repeatable():
    def epochs():
        loader = data.DataLoader(range(20), 8, True, num_workers=2, generator=pliant.Generator().manual_seed(3))
        return [pliant.cat(list(loader)).tolist() for _ in range(2)]

    first, second = epochs()
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert [first, second] == epochs()


def test_a_subclass_of_subset_sees_each_sample():
    class Doubled(data.Subset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert [batch.tolist() for batch in data.DataLoader(Doubled(range(5), [4, 1]), 2)] == [[8, 2]]


def test_a_batch_of_rows_is_the_stack_of_its_samples():
    whole = data.TensorDataset(pliant.arange(12.0).view(6, 2).requires_grad_(), pliant.arange(6))
    part = data.Subset(data.Subset(whole, [5, -2, 0, 1]), range(3))
    (batch,) = data.DataLoader(part, 3)
    pliant.testing.assert_close(batch, data.default_collate([part[index] for index in range(3)]))
    assert batch[0].requires_grad
    with pytest.raises(IndexError):
        next(iter(data.DataLoader(whole, sampler=[6])))


def test_datasets_side_by_side():
    assert data.StackDataset("ab", [1, 2])[1] == ("b", 2) and data.StackDataset(x="ab")[0] == {"x": "a"}
    with pytest.raises(ValueError, match="one length"):
        data.StackDataset("ab", "abc")


def test_random_samplers():
    pliant.manual_seed(0)
    assert sorted(collections.Counter(data.RandomSampler(range(4), num_samples=9)).values()) == [2, 2, 2, 3]
    assert set(data.RandomSampler(range(3), True, 60)) == {0, 1, 2}
    assert sorted(data.SubsetRandomSampler([7, 3, 5])) == [3, 5, 7]
    counts = collections.Counter(data.WeightedRandomSampler([1, 0, 3], 2000))
    assert (counts[1], counts[2]) == (0, pytest.approx(1500, abs=80))


@pytest.mark.parametrize(("lengths", "expected"), [([3, 8], [3, 8]), ([0.3, 0.3, 0.4], [4, 3, 4])])
def test_random_split_is_a_partition(lengths, expected):
    parts = data.random_split(range(11), lengths)
    assert [len(part) for part in parts] == expected
    assert sorted(sample for part in parts for sample in part) == list(range(11))


def test_token_budget_gives_jagged_batches():
    lengths = [3, 2, 5, 0, 1, 1]
    samples = [{"ids": np.arange(length), "label": length, "user": pliant.ones(2)} for length in lengths]
    sampler = data.TokenBudgetBatchSampler(lengths, 5)
    loader = data.DataLoader(
        samples, batch_sampler=sampler, collate_fn=lambda x: data.jagged_collate(x, dense=["user"])
    )
    batches = list(loader)
    assert [batch["ids"].lengths().tolist() for batch in batches] == [[3, 2], [5, 0], [1, 1]]
    first = batches[0]
    assert (first["ids"].values().tolist(), first["label"].tolist()) == ([0, 1, 2, 0, 1], [3, 2])
    assert first["user"].shape == (2, 2)
    assert list(data.TokenBudgetBatchSampler(lengths, 6, sampler=[2, 4, 0])) == [[2, 4], [0]]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("default_collate([T.ones(2), T.ones(3)])", RuntimeError, "jagged_collate"),
        ("default_collate([[1], [1, 2]])", RuntimeError, "equal size"),
        ("default_collate([None])", TypeError, "collate_fn"),
        ("TensorDataset(T.ones(2), T.ones(3))", AssertionError, "size mismatch"),
        ("DataLoader([1], 0)", ValueError, "batch_size"),
        ("DataLoader([1], shuffle=True, sampler=[0])", ValueError, "only one"),
        ("DataLoader([1], 2, batch_sampler=[[0]])", ValueError, "takes the place"),
        ("DataLoader([1], timeout=-1)", ValueError, "timeout"),
        ("setattr(DataLoader([1]), 'batch_size', 2)", ValueError, "make a new loader"),
        ("RandomSampler([1], 5)", TypeError, "replacement must be True or False"),
        ("BatchSampler([1], 1, 2)", ValueError, "drop_last must be True or False"),
        ("random_split(range(5), [2, 2])", ValueError, "sum to 5"),
        ("TokenBudgetBatchSampler([2, 9], 8)", ValueError, "sample 1 has length 9"),
    ],
)
def test_bad_arguments_are_explained(source, error, message):
    with pytest.raises(error, match=message):
        eval(source, {**vars(data), "T": pliant})
