"""Datasets, and the loader that draws batches from them."""

from pliant.utils.data.collate import default_collate, default_convert, jagged_collate
from pliant.utils.data.dataloader import DataLoader
from pliant.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from pliant.utils.data.distributed import DistributedSampler, TokenBalancedBatchSampler
from pliant.utils.data.fetching import get_worker_info
from pliant.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    TokenBudgetBatchSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "ChainDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "StackDataset",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "TokenBalancedBatchSampler",
    "TokenBudgetBatchSampler",
    "WeightedRandomSampler",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "jagged_collate",
    "random_split",
]
