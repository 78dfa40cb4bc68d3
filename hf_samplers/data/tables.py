"""The loader for a data set that is read by row number."""

import copy
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..base.digest import digest
from ..base.dry_runs.snapshot import restoring
from ..base.rng import fork_rng
from ..batch import select_rows
from ..loss.sample import SAMPLE_ROWS, Sample
from ..planning import advice, cost, seeds
from ..planning.cursor import Cursor
from ..planning.planner import Planner
from ..planning.position import Position, position_after_stock
from ..planning.settings import Settings
from .collating import Collator, on_global_generators
from .loader import StepLoader
from .samplers import PlannedBatchSampler
from .shaping import Shaper, allow_compiling
from .step import Batch, Step
from .summary import Summary, summarise
from .world import World

_COMPARED_ROWS = 8  # between the ranks
_PLAIN_DATA = (Number, str, bytes, np.ndarray, torch.Tensor)


@dataclass(frozen=True)
class _BatchRequest:
    rows: list[int]
    real: int  # how many of them are due; the others only fill the batch
    seed: int | None  # None leaves the global generators to the collator
    guide: list[int]  # a row to collate with rows that are all empty, which gives them a width
    widths: tuple[int, ...] | None  # to pad each length column to


@dataclass
class _BatchRequests:
    """A rank's batches from `start` on. Persistent workers keep their sampler, so that changes."""

    start: Position
    rank: int
    seeded: bool
    least_rows: int = 1

    def __iter__(self) -> Iterator[_BatchRequest]:
        start = self.start
        settings = self.start.planner.settings
        table = self.start.planner.table
        for index in range(start.done + self.rank, len(start.plan), settings.num_replicas):
            rows = start.plan.batch(index).tolist()
            filled = rows + [table.filler] * (self.least_rows - len(rows))
            # The rank stays out of the seed, so a batch is masked alike wherever it runs.
            path = (
                start.epoch * settings.shuffle,
                len(start.within.past),
                index // settings.batches_per_step,
                filled[0],
            )
            seed = seeds.derive(settings.seed, seeds.COLLATE, *path) if self.seeded else None
            is_empty = not settings.stock_batches and not table.lengths[filled, 0].any()
            widths = start.planner.width_of(filled) if settings.max_shapes else None
            guide = [table.filler] if is_empty else []
            yield _BatchRequest(filled, len(rows), seed, guide, widths)


def fetch_rows(dataset: Any, rows: list[int]) -> list[Any]:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(rows) if fetch_all else [dataset[row] for row in rows]


def dry_run_batch(dataset: Any, rows: list[int], collate: Collator) -> Any:
    """These rows as a batch, made without a trace in the collator."""
    return Sample(fetch_rows(dataset, rows), collate).collated(range(len(rows)))


def _content_digest(dataset: Any) -> int | None:
    """Of the numbers and the text in a few rows. None if the rows are random."""
    numbers = np.unique(np.linspace(0, len(dataset) - 1, _COMPARED_ROWS).astype(int)).tolist()
    digests = set()
    for seed in (0, 1):
        with fork_rng(seed), restoring(dataset):
            rows = [dataset[number] for number in numbers]
        leaves = tree_leaves([dict(row) if isinstance(row, Mapping) else row for row in rows])
        # Other objects may pickle differently in each process.
        digests.add(digest([leaf for leaf in leaves if isinstance(leaf, _PLAIN_DATA)]))
    return digests.pop() if len(digests) == 1 else None


@dataclass(frozen=True)
class _Fetcher:
    """Fetches and collates under the batch's own seed, in whichever process that happens."""

    dataset: Any
    collate: Collator
    shaper: Shaper | None

    def __getitem__(self, request: _BatchRequest) -> tuple[Any, _BatchRequest]:
        with nullcontext() if request.seed is None else fork_rng(request.seed):
            inputs = self.collate(fetch_rows(self.dataset, request.guide + request.rows))
        if request.guide and isinstance(inputs, Mapping):
            inputs = select_rows(inputs, range(1, len(request.rows) + 1))
        if self.shaper is not None and request.widths is not None:
            inputs = self.shaper.widened(inputs, request.widths)
        return inputs, request

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn finds this object where it expects the data set.
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


class TableLoader(StepLoader[Position]):
    """With `as_stock`, it uses the random generators as the stock Trainer's loader does."""

    with_all_columns: Any = None  # the data set, if a trainer has removed columns from it

    batch_sampler: PlannedBatchSampler
    dataset: Any

    def __init__(
        self,
        world: World,
        dataset: Any,
        sampler: PlannedBatchSampler,
        columns: Sequence[str] = (),
        as_stock: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(world, dataset, batch_sampler=sampler, **kwargs)
        self._check_size()
        self.own_data = sampler.own_data
        self._columns, self._as_stock = list(columns), as_stock
        # A worker's generators are in no checkpoint, so there each batch gets a seed.
        seeded = not as_stock or self.num_workers > 0
        self._requests = _BatchRequests(self.position, self.batch_sampler.rank or 0, seeded)
        collate = on_global_generators(self.collate_fn) if seeded else self.collate_fn
        if self.settings.stock_batches:
            # Code written for the stock loader reads these.
            size = self.settings.most_rows
            object.__setattr__(self, "batch_size", size)  # which a DataLoader refuses to have set
            self.total_batch_size = size * world.size
        self._inner = self._inner_loader(
            _Fetcher(self.dataset, collate, self._shaper(collate)),
            sampler=self._requests,
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
        )

    def _shaper(self, collate: Collator) -> Shaper | None:
        if not self.settings.max_shapes:
            return None

        def collated(rows: list[int]) -> Any:
            with fork_rng(0):
                return dry_run_batch(self.dataset, rows, collate)

        allow_compiling(self.settings.max_shapes)
        table = self.planner.table
        return Shaper.learnt(collated, cost.padded(table.lengths, self.settings), table.kept)

    @property
    def cursor(self) -> Cursor[Position]:
        return self.batch_sampler.cursor

    @property
    def planner(self) -> Planner:
        return self.batch_sampler.planner

    @property
    def settings(self) -> Settings:
        return self.planner.settings

    def begin(self) -> None:
        super().begin()
        if self.even_batches:  # gather_for_metrics cuts the last batches by this
            self.remainder = len(self.dataset) % (self.settings.most_rows * self.world.size)

    def steps(self, start: Position) -> Iterator[Step]:
        self._requests.start = position = start
        self._requests.least_rows = self.settings.most_rows if self.even_batches else 1
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(start.epoch)
            self._check_size()
        if self._as_stock and not start.begun:
            torch.empty((), dtype=torch.int64).random_()  # as a DataLoader does for its workers
        size, fetched = self.settings.accumulation_steps, iter(self._inner)
        if self.persistent_workers:
            # Keep the queues until the loader is gone. If the garbage collector closes them first,
            # the workers never hear that they may stop, and each is waited for in vain.
            queues = getattr(fetched, "_index_queues", None)
            weakref.finalize(self, lambda kept_until_now: None, queues)
        while not position.finished:
            batches = []
            for inputs, request in islice(fetched, size - position.taken % size):
                position = position.after(self.settings.num_replicas)
                rows = np.array(request.rows)
                lengths = self.planner.table.lengths[rows]
                ids = rows[: request.real]
                batches.append(Batch(inputs, ids, lengths, position, request.widths))
            yield Step(tuple(batches), self._columns)

    def _check_size(self) -> None:
        if len(self.dataset) != len(self.planner.table):
            raise ValueError(
                f"The sampler has {len(self.planner.table)} lengths, and the data set has "
                f"{len(self.dataset)} rows. Read the lengths from this very data set, and keep its "
                "size from epoch to epoch."
            )

    def sample(self) -> Sample:
        table = self.planner.table
        numbers = table.kept[np.linspace(0, len(table.kept) - 1, SAMPLE_ROWS).astype(int)]
        longest = table.kept[np.argmax(table.costs[table.kept])]
        with fork_rng(0), restoring(self.dataset):
            numbers = list(dict.fromkeys([int(longest), *numbers.tolist()]))
            rows = fetch_rows(self.dataset, numbers)
        size = self.settings.batch_size or self.settings.budget / max(table.costs[longest], 1e-9)
        return Sample(rows, on_global_generators(self.collate_fn), size)

    def state_dict(self) -> dict[str, Any]:
        return self.position.state_dict()

    def position_in(self, state: dict[str, Any]) -> Position:
        return self.batch_sampler.position_in(state, self.with_all_columns or self.dataset)

    def position_after(self, settings: Settings, step: int, epoch: float) -> Position:
        return position_after_stock(self.planner, settings, step, epoch)

    def facts(self) -> dict[str, Any]:
        steps = {"steps": self.planner.steps}
        if self.own_data:
            return steps
        data = {
            "the number of rows": len(self.planner.table),
            "the lengths' fingerprint": self.planner.fingerprint,
        }
        if self.world.size > 1:
            data["the rows' content"] = _content_digest(self.dataset)
        return {**data, **asdict(self.settings), **steps}

    def summary(self) -> Summary:
        return summarise(self.planner, self.position.plan)

    def detached(self) -> "TableLoader":
        sampler = copy.copy(self.batch_sampler)
        sampler.cursor = Cursor(self.position.at_epoch(self.epoch))
        options = {name: own for name, own in self._options.items() if name != "batch_sampler"}
        return TableLoader(self.world, self.dataset, sampler, self._columns, **options)

    @property
    def steps_per_epoch(self) -> int:
        return self.planner.steps

    @property
    def rows_per_epoch(self) -> int:
        return self.planner.draw.copies

    @property
    def batches_left(self) -> int:
        return (len(self.position.plan) - self.position.done) // self.settings.num_replicas

    @property
    def has_lengths(self) -> bool:
        return self.planner.table.has_lengths

    def balance(self, by: str | None) -> None:
        settings = self.settings.as_stock_steps(by if self.has_lengths else None)
        if settings != self.settings:
            state = self.state_dict()
            self.batch_sampler.replan(settings)
            self.load_state_dict(state)

    def steps_until(self, epochs: float) -> int:
        position, ahead = self.position, epochs - self.epoch
        if ahead >= 1:
            return position.steps_left + math.ceil(round((ahead - 1) * self.planner.steps, 9))
        if ahead <= 0:
            return 0
        steps, past = Position(position.within).steps_left, position.within.past_share
        wanted = math.ceil(round((ahead - past) / (1 - past) * steps, 9))
        return max(0, wanted - (steps - position.steps_left))

    def check_epochs(self, epochs: Sequence[int]) -> None:
        self.planner.check_epochs(epochs)

    def lower_budget(self, budget: float) -> None:
        budget = min(max(budget, advice.longest_cost(self.planner.table)), self.settings.budget)
        self.batch_sampler.replan(replace(self.settings, max_tokens=budget))

    def smaller(self) -> Settings | None:
        settings = self.settings
        if settings.batch_size is not None:
            return advice.with_fewer_rows(settings, settings.batch_size // 2)
        budget = max(settings.budget / 2, advice.longest_cost(self.planner.table))
        if budget >= settings.budget:
            return None
        accumulation = round(settings.accumulation_steps * settings.budget / budget)
        return replace(settings, max_tokens=budget, accumulation_steps=accumulation)
