"""Batch samplers: a cursor in a plan, behind torch's sampler interface."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from ..lengths import read_lengths
from ..planning.cursor import Cursor
from ..planning.draw import check_weights
from ..planning.planner import Planner
from ..planning.settings import Settings, flag, whole
from ..planning.table import CostTable
from . import job
from .rng import stock_order

_USE_PREPARE_LOADER = (
    "A loader from accelerator.prepare fetches ahead of the loop and sets the epoch itself, so "
    "this sampler can't save or restore its position. Use "
    "hf_samplers.prepare_loader(accelerator, dataset, sampler), which save_state and load_state "
    "carry along, and don't register the sampler for checkpointing."
)


class PlannedBatchSampler(Sampler[list[int]]):
    """What the three batch samplers share. docs/options.md describes the keywords.

    It has no `batch_size` attribute: Accelerate would drop or refill batches of another size.
    """

    # Whether each rank holds rows of its own, so that plans and states differ between ranks.
    _own_data = False

    def __init__(
        self,
        lengths: Any,
        settings: Settings,
        /,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        accumulation_steps: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        max_batch_size: int | None = None,
        length_scales: Any = None,
        length_tolerance: float = 0.01,
        sort_window: int | None = None,
        max_row_length: float | None = None,
        oversize: str = "error",
        pad_to_multiple_of: int | None = 1,
        cost: str = "padded",
        quadratic_length: float | None = None,
        weights: Any = None,
        num_samples: int | None = None,
        replacement: bool | None = None,
        repeats: float = 1,
        allow_fillers: bool = False,
    ) -> None:
        settings = replace(
            settings,
            num_replicas=1 if num_replicas is None else num_replicas,
            accumulation_steps=1 if accumulation_steps is None else accumulation_steps,
            seed=seed,
            shuffle=shuffle,
            drop_last=drop_last,
            max_batch_size=max_batch_size,
            length_scales=length_scales,
            length_tolerance=length_tolerance,
            sort_window=sort_window,
            max_row_length=max_row_length,
            oversize=oversize,
            pad_to_multiple_of=1 if pad_to_multiple_of is None else pad_to_multiple_of,
            cost=cost,
            quadratic_length=quadratic_length,
            num_samples=num_samples,
            replacement=replacement,
            repeats=repeats,
        )
        self._num_replicas, self._accumulation_steps = num_replicas, accumulation_steps
        self._rank = None if rank is None else job.check_rank(rank, num_replicas)
        self._allow_fillers = flag("allow_fillers", allow_fillers)
        table = CostTable(_narrow(read_lengths(lengths)), settings)
        if weights is not None:
            weights = check_weights(weights, len(table))
        self._cursor = Cursor(Planner(table, settings, weights, stock_order))
        if len(table.dropped):
            warnings.warn(f"{table.describe_oversize()}. They are dropped.", stacklevel=3)
        self._resolved = num_replicas is not None
        self._loaded: Any = None  # a state that no pass has used yet
        self._prepared = False

    def _replan(self, **changes: Any) -> None:
        planner = self._cursor.planner
        settings = replace(planner.settings, **changes)
        if settings != planner.settings:
            old, self._cursor = self._cursor, Cursor(planner.under(settings), self._cursor.epoch)
            if old.resumed:
                self._cursor.load_state_dict(self._loaded, self._stride)

    def _resolve(self) -> Cursor:
        """People build the sampler before the process group, so the ranks are read at first use."""
        if not self._resolved:
            size = job.data_parallel_size()
            if self._rank is not None:
                job.check_rank(self._rank, size)
            self._replan(num_replicas=size)
            self._resolved = True
        return self._cursor

    def _bind(self, num_replicas: int, rank: int, accumulation_steps: int, **collator: Any) -> None:
        """Take the job's layout from a loader that marks fillers."""
        if self._own_data:
            num_replicas, rank = 1, 0
        job.check_same("num_replicas", self._num_replicas, num_replicas)
        job.check_same("rank", self._rank, rank)
        job.check_same("accumulation_steps", self._accumulation_steps, accumulation_steps)
        self._rank, self._allow_fillers, self._resolved = rank, True, True
        self._replan(num_replicas=num_replicas, accumulation_steps=accumulation_steps, **collator)

    @property
    def _stride(self) -> int:
        return 1 if self._rank is None else self._cursor.planner.settings.num_replicas

    def _check_rank_rule(self) -> None:
        if self._rank is None and job.data_parallel_size() > 1 and not job.under_accelerate():
            raise ValueError(
                f"This job has {job.data_parallel_size()} ranks and the sampler has no rank, so "
                "every rank would train on all rows. Pass rank=torch.distributed.get_rank()."
            )

    def __len__(self) -> int:
        """Batches in a whole epoch: this rank's, or without a rank all ranks'."""
        if job.in_process_group():
            self._check_rank_rule()
        planner = self._resolve().planner
        return planner.steps * planner.settings.batches_per_step // self._stride

    def __iter__(self) -> Iterator[list[int]]:
        self._check_rank_rule()
        cursor = self._resolve()
        cursor.rewind()
        if self._needs_fillers(cursor) and not self._allow_fillers:
            raise ValueError(
                "There are too few rows to give every rank a batch in every pass of every step. "
                "Use prepare_loader or "
                "SortishTrainer, which add fillers without weight in the loss; or set "
                "allow_fillers=True to repeat a short row, or drop_last=True."
            )
        return self._batches(cursor)

    def _needs_fillers(self, cursor: Cursor) -> bool:
        return cursor.plan.fillers > 0

    def _batches(self, cursor: Cursor) -> Iterator[list[int]]:
        # A DataLoader makes iterators that it never uses, so the position is spent only here.
        cursor.resumed, self._loaded = False, None
        plan, stride = cursor.plan, self._stride
        for start in range(cursor.done, len(plan), stride):
            rows = plan.batch(start + (self._rank or 0))
            cursor.advance(plan, start + stride)
            yield rows.tolist() or [cursor.planner.table.filler]

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch`. The current epoch keeps a loaded position."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches yielded so far: small, JSON-able, equal on all ranks."""
        if self._prepared:
            raise ValueError(_USE_PREPARE_LOADER)
        return self._resolve().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass yield the rows still due, under this sampler's own settings."""
        if self._prepared:
            raise ValueError(_USE_PREPARE_LOADER)
        cursor = self._resolve()
        chosen = cursor.epoch
        cursor.load_state_dict(state, self._stride)
        self._loaded = state
        # StatefulDataLoader loads at the start of a pass, after the loop has set the epoch.
        if cursor.finished and chosen == cursor.epoch + 1:
            cursor.set_epoch(chosen)

    @property
    def sampler(self) -> "_PreparedLoaderHook":
        """Behind its shard, Accelerate sets the epoch only on `batch_sampler.sampler`."""
        return _PreparedLoaderHook(self)


class _PreparedLoaderHook:
    """Being called is how a sampler learns that `accelerator.prepare` has wrapped it."""

    def __init__(self, owner: PlannedBatchSampler) -> None:
        self.owner = owner

    def set_epoch(self, epoch: int) -> None:
        owner, ranks = self.owner, job.data_parallel_size()
        if not job.under_accelerate():  # other frameworks look for the same attribute
            owner.set_epoch(epoch)
            return
        if owner._loaded is not None:
            raise ValueError(_USE_PREPARE_LOADER)
        if (
            owner._rank is not None
            and max(ranks, owner._resolve().planner.settings.num_replicas) > 1
        ):
            raise ValueError(
                f"The sampler yields only the batches of rank={owner._rank}, and "
                "accelerator.prepare would shard them again. Leave out rank, or use prepare_loader."
            )
        if owner._resolve().planner.settings.num_replicas != ranks > 1:
            job.check_same("num_replicas", owner._cursor.planner.settings.num_replicas, ranks)
        owner._prepared = True
        owner.set_epoch(epoch)


def _narrow(lengths: np.ndarray) -> np.ndarray:
    """A copy of our own, in the least memory."""
    if lengths.dtype.kind == "f":
        return lengths.copy()
    longest = lengths.max()
    return lengths.astype(
        np.int16 if longest < 2**15 else np.int32 if longest < 2**31 else np.int64
    )


class TokenBudgetBatchSampler(PlannedBatchSampler):
    """Batches of as many rows as fit in a budget, with all lengths mixed in every step.

    Args:
        lengths: One length per row, shape (N,) or (N, K), or anything `read_lengths` reads.
        max_tokens: The most that a batch may cost, padding included, in the lengths' unit.
        **options: The keywords of `PlannedBatchSampler`.
    """

    def __init__(self, lengths: Any, max_tokens: float, **options: Any) -> None:
        super().__init__(lengths, Settings("token_budget", max_tokens), **options)


class SortishBatchSampler(PlannedBatchSampler):
    """Batches of up to `batch_size` rows of like length; exactly that many under `drop_last`.

    Args:
        lengths: One length per row, shape (N,) or (N, K), or anything `read_lengths` reads.
        batch_size: The most rows in a batch.
        max_tokens: A budget that also holds, by making batches of long rows smaller.
        **options: The keywords of `PlannedBatchSampler`.
    """

    def __init__(
        self, lengths: Any, batch_size: int, *, max_tokens: float | None = None, **options: Any
    ) -> None:
        settings = Settings("sortish", max_tokens, whole("batch_size", batch_size))
        super().__init__(lengths, settings, **options)


class BalancedBatchSampler(PlannedBatchSampler):
    """The stock Trainer's random steps, each split so that the slowest rank finishes early.

    Args:
        lengths: One length per row, shape (N,) or (N, K), or anything `read_lengths` reads.
        batch_size: Rows in a batch, on average.
        max_tokens: A budget that each epoch is checked against as it starts.
        **options: The keywords of `PlannedBatchSampler`.
    """

    def __init__(
        self, lengths: Any, batch_size: int, *, max_tokens: float | None = None, **options: Any
    ) -> None:
        settings = Settings("balanced", max_tokens, whole("batch_size", batch_size))
        super().__init__(lengths, settings, **options)
