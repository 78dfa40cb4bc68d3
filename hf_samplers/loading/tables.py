"""The loader for a data set that is read by row number."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..planning import advice, seeds
from ..planning.bookmark import Bookmark
from ..planning.planner import Planner
from ..planning.position import Position, restore
from ..planning.settings import Settings
from ..planning.stock import position_after_stock
from ..samplers.batch import PlannedBatchSampler
from ..samplers.rng import borrowed
from .collating import Collator, on_global_generators
from .loader import StepLoader
from .step import Batch, Step
from .summary import Summary, summarise
from .world import World


class _Ticket(NamedTuple):
    rows: list[int]
    is_filler: bool
    seed: int


@dataclass
class _Tickets:
    """A rank's batches from `start` on. Persistent workers keep their sampler, so that changes."""

    start: Position
    rank: int

    def __iter__(self) -> Iterator[_Ticket]:
        start, settings = self.start, self.start.planner.settings
        for index in range(start.done + self.rank, len(start.plan), settings.num_replicas):
            rows = start.plan.batch(index).tolist()
            filled = rows or [start.planner.table.filler]
            # The rank stays out of the seed, so a batch is masked alike wherever it runs.
            path = (
                start.epoch * settings.shuffle,
                len(start.within.past),
                index // settings.batches_per_step,
                filled[0],
            )
            yield _Ticket(filled, not rows, seeds.derive(settings.seed, seeds.COLLATE, *path))


def fetch_rows(dataset: Any, rows: list[int]) -> list[Any]:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(rows) if fetch_all else [dataset[row] for row in rows]


@dataclass(frozen=True)
class _Fetcher:
    """Fetches and collates under the batch's own seed, in whichever process that happens."""

    dataset: Any
    collate: Collator

    def __getitem__(self, ticket: _Ticket) -> tuple[Any, np.ndarray, bool]:
        with borrowed(ticket.seed):
            inputs = self.collate(fetch_rows(self.dataset, ticket.rows))
        return inputs, np.array(ticket.rows), ticket.is_filler

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn finds this object where it expects the data set.
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


class TableLoader(StepLoader[Position]):
    batch_sampler: PlannedBatchSampler

    def __init__(
        self,
        world: World,
        dataset: Any,
        sampler: PlannedBatchSampler,
        columns: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(world, dataset, batch_sampler=sampler, **kwargs)
        if len(dataset) != len(self.planner.table):
            raise ValueError(
                f"The sampler has {len(self.planner.table)} lengths, and the data set has "
                f"{len(dataset)} rows. Read the lengths from this very data set."
            )
        self.own_data, self._columns = sampler.own_data, list(columns)
        self._tickets = _Tickets(self.position, self.batch_sampler.rank or 0)
        self._inner = self._inner_loader(
            _Fetcher(self.dataset, on_global_generators(self.collate_fn)),
            sampler=self._tickets,
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
        )

    @property
    def bookmark(self) -> Bookmark[Position]:
        return self.batch_sampler.bookmark

    @property
    def planner(self) -> Planner:
        return self.batch_sampler.planner

    @property
    def settings(self) -> Settings:
        return self.planner.settings

    def steps(self, start: Position) -> Iterator[Step]:
        self._tickets.start = position = start
        size, fetched = self.settings.accumulation_steps, iter(self._inner)
        while not position.finished:
            batches = []
            for inputs, rows, is_filler in islice(fetched, size - position.taken % size):
                position = position.after(self.settings.num_replicas)
                ids = rows[:0] if is_filler else rows
                batches.append(Batch(inputs, ids, self.planner.table.lengths[rows], position))
            yield Step(tuple(batches), self._columns)

    def state_at(self, position: Position) -> dict[str, Any]:
        return position.state_dict()

    def position_in(self, state: dict[str, Any]) -> Position:
        return restore(self.planner, state, self.settings.num_replicas)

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
        return {**data, **asdict(self.settings), **steps}

    def summary(self) -> Summary:
        return summarise(self.planner, self.position.plan)

    def detached(self) -> "TableLoader":
        sampler = copy.copy(self.batch_sampler)
        sampler.bookmark = Bookmark(self.position.at_epoch(self.epoch))
        options = {name: own for name, own in self._options.items() if name != "batch_sampler"}
        return TableLoader(self.world, self.dataset, sampler, self._columns, **options)

    @property
    def steps_per_epoch(self) -> int:
        return self.planner.steps

    @property
    def rows_per_epoch(self) -> int:
        return self.planner.draw.copies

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
