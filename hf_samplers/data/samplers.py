"""Batch samplers: a position in a plan, behind torch's sampler interface."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Sampler

from ..base.rng import stock_order
from ..base.validation import check_bool, check_int
from ..lengths import read_lengths
from ..lengths.sources import is_quick_to_measure, stored_lengths
from ..lengths.units import warn_of_saved_column
from ..planning.cursor import Cursor
from ..planning.planner import Planner, fingerprint_of
from ..planning.position import Position, restore
from ..planning.sampling.draw import check_weights
from ..planning.settings import Settings
from ..planning.table import CostTable, UnknownLengths
from . import job
from .sources import read_sources

T = TypeVar("T", bound=type)

# The settings that a caller may give as keywords. The sampler's class or a loader sets the others.
_NOT_KEYWORDS = {"strategy", "max_tokens", "batch_size", "agreed_steps", "stock_tail", "planner"}
_KEYWORDS = {field.name for field in fields(Settings)} - _NOT_KEYWORDS
_SHARED_ARGS = """
    num_replicas (`int`, *optional*): Data-parallel ranks. Unset: the job's, at first use.
    rank (`int`, *optional*): Yield this rank's batches. Unset: those of all ranks in turn.
    accumulation_steps (`int`, *optional*, defaults to 1): Batches per rank in a step.
    seed (`int`, *optional*, defaults to 0): The same on all ranks.
    shuffle (`bool`, *optional*, defaults to `True`): Whether the order is random.
    drop_last (`bool`, *optional*, defaults to `False`): Leave out rows that don't fill a step.
    max_batch_size (`int`, *optional*): The most rows in a batch.
    length_scales (`Sequence[float]`, *optional*): For each column, a factor to the budget's unit.
    length_tolerance (`float`, *optional*, defaults to 0.01): Lengths within this fraction count
        as equal.
    sort_window (`int`, *optional*): Regroup only within this many rows; 1 sorts nothing.
    max_row_length (`float`, *optional*): A longer row is oversize, as is one over the budget.
    oversize (`str`, *optional*, defaults to `"error"`): Or `"drop"` such rows, or run them
        `"alone"`.
    pad_to_multiple_of (`int`, *optional*, defaults to 1): What the collator rounds widths up to.
    cost (`str` or `Sequence[str]`, *optional*, defaults to `"padded"`): A batch costs rows ×
        longest row, or the `"sum"` of its lengths. One value for all length columns, or one each.
    quadratic_length (`float`, *optional*): With q, a length L costs L + L²/q, for attention.
    weights (`Sequence[float]`, *optional*): Draw rows in proportion to these.
    num_samples (`int`, *optional*): Rows that an epoch draws. Unset: as many as there are.
    replacement (`bool`, *optional*): Whether a row can be drawn twice. Unset: with weights, or
        when `num_samples` exceeds the rows.
    repeats (`float`, *optional*, defaults to 1): Copies of each drawn row, in different steps.
    mixture_column (`str` or `Sequence`, *optional*): Each row's source, for a mixture: the name of
        a column of the data set, or one label for each row.
    mixture_shares (`dict`, *optional*): Each source's relative share of an epoch's tokens.
    mixture_temperature (`float`, *optional*): With T, a source's share is in proportion to its
        tokens to the power 1/T.
    allow_fillers (`bool`, *optional*, defaults to `False`): Repeat a short row for a rank that
        has none, instead of raising.
"""
_USE_PREPARE_LOADER = (
    "A loader from accelerator.prepare fetches ahead of the loop and sets the epoch itself, so "
    "this sampler can't save or restore its position. Use "
    "hf_samplers.prepare_loader(accelerator, dataset, sampler), which save_state and load_state "
    "carry along, and don't register the sampler for checkpointing."
)


class PlannedBatchSampler(Sampler[list[int]]):
    """What the batch samplers share.

    It has no `batch_size` attribute: Accelerate would drop or refill batches of another size.
    """

    # Whether each rank holds rows of its own, so that plans and states differ between ranks.
    own_data = False

    def __init__(
        self,
        lengths: Any,
        settings: Settings,
        /,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        accumulation_steps: int | None = None,
        weights: Any = None,
        mixture_column: Any = None,
        allow_fillers: bool = False,
        **options: Any,
    ) -> None:
        self._placement = job.Placement(num_replicas, rank, accumulation_steps)
        self._allow_fillers = check_bool("allow_fillers", allow_fillers)
        settings = self._placement.applied_to(_with_keywords(settings, options))
        if mixture_column is not None and not settings.mixes:
            raise ValueError("mixture_column needs mixture_shares or mixture_temperature.")
        sources = None if mixture_column is None else read_sources(lengths, mixture_column)
        stored = stored_lengths(lengths) if is_quick_to_measure(lengths) else None
        if not isinstance(lengths, UnknownLengths):
            lengths = _narrow(read_lengths(lengths))
        # A `length` column that gave way to the tokens, which a state may have been saved with.
        self._unused_column = None if np.array_equal(stored, lengths) else stored  # type: ignore[arg-type]
        table = CostTable(lengths, settings)
        _check_has_lengths(table, settings)
        if weights is not None:
            weights = check_weights(weights, len(table))
        planner = Planner(table, settings, weights, stock_order, sources)
        self.cursor = Cursor(Position.start(planner))
        if len(table.dropped):
            warnings.warn(f"{table.describe_oversize()}. They are dropped.", stacklevel=3)
        self._knows_ranks = num_replicas is not None
        self._loaded: Any = None  # a state that no pass has used yet
        self._prepared = False

    @property
    def planner(self) -> Planner:
        return self.cursor.position.planner

    def replan(self, settings: Settings) -> None:
        if settings != self.planner.settings:
            _check_has_lengths(self.planner.table, settings)
            before, planner = self.cursor, self.planner.under(settings)
            self.cursor = Cursor(Position.start(planner, self.epoch))
            if before.is_loaded:
                # A loader moves the cursor without a state of ours.
                state = self._loaded or before.position.state_dict()
                self.cursor.load(restore(planner, state, self._stride))

    def bind(self, placement: job.Placement, settings: Settings) -> None:
        """Take the job's ranks and the collator's settings from a loader that marks fillers."""
        self._placement.check(placement)
        self._placement = replace(self._placement, rank=placement.rank)
        self._allow_fillers = self._knows_ranks = True
        self.replan(placement.applied_to(settings))

    def _find_ranks(self) -> None:
        """People build the sampler before the process group, so the ranks are read at first use."""
        if not self._knows_ranks:
            placement = job.Placement(job.data_parallel_size(), self._placement.rank, None)
            self.replan(placement.applied_to(self.planner.settings))
            self._knows_ranks = True

    @property
    def rank(self) -> int | None:
        return self._placement.rank

    @property
    def _stride(self) -> int:
        return 1 if self.rank is None else self.planner.settings.num_replicas

    def _check_rank_rule(self) -> None:
        if self.rank is None and job.data_parallel_size() > 1 and not job.under_accelerate():
            raise ValueError(
                f"This job has {job.data_parallel_size()} ranks and the sampler has no rank, so "
                "every rank would train on all rows. Pass rank=torch.distributed.get_rank()."
            )

    def __len__(self) -> int:
        """Batches in a whole epoch: this rank's, or without a rank all ranks'."""
        if job.in_process_group():
            self._check_rank_rule()
        self._find_ranks()
        return self.planner.batches // self._stride

    def __iter__(self) -> Iterator[list[int]]:
        self._check_rank_rule()
        self._find_ranks()
        start = self.cursor.rewind()
        if self._needs_fillers(start) and not self._allow_fillers:
            raise ValueError(
                "There are too few rows to give every rank a batch in every pass of every step. "
                "Use prepare_loader or SortishTrainer, which add fillers without weight in the "
                "loss; or set allow_fillers=True to repeat a short row, or drop_last=True."
            )
        return self._batches(start)

    def _needs_fillers(self, position: Position) -> bool:
        return position.plan.fillers > 0

    def _batches(self, start: Position) -> Iterator[list[int]]:
        # A DataLoader makes iterators that it never uses, so the position is spent only here.
        self.cursor.move(start, start)
        self._loaded = None
        plan, stride = start.plan, self._stride
        for done in range(start.done, len(plan), stride):
            self.cursor.move(start, Position(start.within, done + stride))
            yield plan.batch(done + (self.rank or 0)).tolist() or [self.planner.table.filler]

    @property
    def shapes(self) -> list[tuple[int, int | tuple[int, ...]]] | None:
        """Under `max_shapes`, each shape's rows and width: a tuple, with several columns."""
        self._find_ranks()
        shapes = self.planner.shapes
        return None if shapes is None else shapes.listed()

    def width_of(self, batch: Sequence[int]) -> tuple[int, ...]:
        """Under `max_shapes`, the width in each length column to pad the rows `batch` to."""
        self._find_ranks()
        return self.planner.width_of(list(batch))

    @property
    def epoch(self) -> int:
        return self.cursor.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch`. The current epoch keeps a loaded position."""
        self.cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches yielded so far: small, JSON-able, equal on all ranks."""
        if self._prepared:
            raise ValueError(_USE_PREPARE_LOADER)
        self._find_ranks()
        return self.cursor.position.state_dict()

    def position_in(self, state: dict[str, Any], dataset: Any = None) -> Position:
        """The saved position. The first release planned by a `length` column whatever it counted.

        Such a state goes on under that column, which is looked for in `dataset` too.
        """
        planner = self.planner
        saved = state.get("fingerprint") if isinstance(state, Mapping) else None
        if planner.table.has_lengths and saved not in (None, planner.fingerprint):
            column = self._unused_column if dataset is None else stored_lengths(dataset)
            weights, sources = planner.weights, planner.sources
            if column is not None and fingerprint_of(column, weights, sources) == saved:
                warn_of_saved_column()
                table = CostTable(column, planner.settings)
                planner = Planner(table, planner.settings, weights, stock_order, sources)
        return restore(planner, state, self._stride)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass yield the rows still due, under this sampler's own settings."""
        if self._prepared:
            raise ValueError(_USE_PREPARE_LOADER)
        self._find_ranks()
        chosen, position = self.epoch, self.position_in(state)
        self.cursor.load(position)
        self._loaded = state
        # StatefulDataLoader loads at the start of a pass, after the loop has set the epoch.
        if position.finished and chosen == position.epoch + 1:
            self.set_epoch(chosen)

    @property
    def sampler(self) -> Any:
        """Behind its shard, Accelerate sets the epoch only on `batch_sampler.sampler`."""
        return SimpleNamespace(set_epoch=self._set_epoch_when_prepared)

    def _set_epoch_when_prepared(self, epoch: int) -> None:
        """Being called is how a sampler learns that `accelerator.prepare` has wrapped it."""
        if job.under_accelerate():  # other frameworks look for the same attribute
            if self._loaded is not None:
                raise ValueError(_USE_PREPARE_LOADER)
            self._find_ranks()
            ours, ranks = self.planner.settings.num_replicas, job.data_parallel_size()
            if self.rank is not None and max(ours, ranks) > 1:
                raise ValueError(
                    f"The sampler yields only the batches of rank={self.rank}, and "
                    "accelerator.prepare would shard them again. Leave out rank, or use "
                    "prepare_loader."
                )
            if ranks > 1:
                job.Placement(ours, None, None).check(job.Placement(ranks, None, None))
            self._prepared = True
        self.set_epoch(epoch)


def _with_keywords(settings: Settings, options: dict[str, Any]) -> Settings:
    if unknown := [name for name in options if name not in _KEYWORDS]:
        raise TypeError(f"The sampler got an unexpected keyword argument {unknown[0]!r}.")
    if options.get("pad_to_multiple_of", 1) is None:  # as collators spell it
        options = {**options, "pad_to_multiple_of": 1}
    return replace(settings, **options)


def _with_shared_args(sampler: T) -> T:
    """Add the shared keywords to the `Args` at the end of a sampler's docstring."""
    sampler.__doc__ = inspect.cleandoc(sampler.__doc__ or "") + _SHARED_ARGS
    return sampler


def _check_has_lengths(table: CostTable, settings: Settings) -> None:
    needs = {
        f"The {settings.strategy} strategy": not settings.stock_batches,
        "max_row_length": settings.max_row_length,
        "A mixture": settings.mixes,
    }
    for what, is_set in needs.items():
        if is_set and not table.has_lengths:
            raise ValueError(f"{what} needs the rows' lengths. Give them, or a length column.")


def _narrow(lengths: np.ndarray) -> np.ndarray:
    """A copy of our own, in the least memory."""
    if lengths.dtype.kind == "f":
        return lengths.copy()
    longest = lengths.max()
    return lengths.astype(
        np.int16 if longest < 2**15 else np.int32 if longest < 2**31 else np.int64
    )


@_with_shared_args
class TokenBudgetBatchSampler(PlannedBatchSampler):
    """Batches of as many rows as fit in a budget, with all lengths mixed in every step.

    Args:
        lengths: One length per row, shape (N,) or (N, K), or anything `read_lengths` reads.
        max_tokens (`float`): The most that a batch may cost, in the lengths' unit.
        max_shapes (`int`, *optional*): Make batches of at most this many shapes, for compiled
            models. `shapes` lists them, and `width_of` tells what to pad a batch to.
    """

    def __init__(
        self, lengths: Any, max_tokens: float, *, max_shapes: int | None = None, **options: Any
    ) -> None:
        settings = Settings("token_budget", max_tokens, max_shapes=max_shapes)
        super().__init__(lengths, settings, **options)


@_with_shared_args
class SortishBatchSampler(PlannedBatchSampler):
    """Batches of up to `batch_size` rows of like length; exactly that many under `drop_last`.

    Args:
        lengths: One length per row, shape (N,) or (N, K), or anything `read_lengths` reads.
        batch_size (`int`): The most rows in a batch.
        max_tokens (`float`, *optional*): A budget that also holds, by making batches of long rows
            smaller.
    """

    def __init__(
        self, lengths: Any, batch_size: int, *, max_tokens: float | None = None, **options: Any
    ) -> None:
        settings = Settings("sortish", max_tokens, check_int("batch_size", batch_size))
        super().__init__(lengths, settings, **options)


@_with_shared_args
class BalancedBatchSampler(PlannedBatchSampler):
    """The stock Trainer's random steps, each split so that the slowest rank finishes early.

    Args:
        lengths: One length per row, shape (N,) or (N, K), or anything `read_lengths` reads.
        batch_size (`int`): Rows in a batch, on average.
        max_tokens (`float`, *optional*): A budget that each epoch is checked against as it starts.
    """

    def __init__(
        self, lengths: Any, batch_size: int, *, max_tokens: float | None = None, **options: Any
    ) -> None:
        settings = Settings("balanced", max_tokens, check_int("batch_size", batch_size))
        super().__init__(lengths, settings, **options)
