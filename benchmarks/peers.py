"""Other projects' samplers, run with their own code. Each gives an epoch in dealing order."""

import contextlib
import warnings

import numpy as np
import torch
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

Epoch = list[list[int]]


def group_by_length(
    lengths: np.ndarray, budget: float, size: int, ranks: int, accumulation: int, epoch: int
) -> Epoch:
    generator = torch.Generator().manual_seed(epoch)
    rows = list(
        LengthGroupedSampler(size * accumulation, lengths=lengths.tolist(), generator=generator)
    )
    return [rows[at : at + size] for at in range(0, len(rows), size)]


class _AllRanks(BatchRebalanceSampler):
    """Every rank computes the whole step, so one sampler can hand out all ranks' batches."""

    def _yield_global_batch(self, batch_indices):
        by_rank = self._assign(batch_indices, [self.lengths[row] for row in batch_indices])
        for turn in range(self.grad_accum):
            yield from (batches[turn] for batches in by_rank)


def batch_rebalance(
    lengths: np.ndarray, budget: float, size: int, ranks: int, accumulation: int, epoch: int
) -> Epoch:
    sampler = _AllRanks(
        lengths.tolist(), size * ranks * accumulation, ranks, accumulation, seed=0, drop_last=False
    )
    sampler.set_epoch(epoch)
    return list(iter(sampler))


def lhotse_sampler(lengths: np.ndarray, budget: float, ranks: int):
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet([MonoCut(str(row), 0, length, 0) for row, length in enumerate(lengths.tolist())])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return DynamicBucketingSampler(
            cuts, max_duration=budget, num_buckets=30, shuffle=True, world_size=ranks, rank=0
        )


def lhotse(
    lengths: np.ndarray, budget: float, size: int, ranks: int, accumulation: int, epoch: int
) -> Epoch:
    sampler = lhotse_sampler(lengths, budget, ranks)
    sampler.set_epoch(epoch)
    iter(sampler)
    batches = []
    # Each rank draws all ranks' batches in turn and keeps its own, so these are all of them.
    with contextlib.suppress(StopIteration), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while True:
            batches.append([int(cut.id) for cut in sampler._next_batch()])
    return batches
