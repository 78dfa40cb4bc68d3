"""The loader for a data set that is read by row number."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..planning import seeds
from ..planning.cursor import Cursor
from ..planning.settings import Settings
from ..samplers.batch import PlannedBatchSampler
from ..samplers.rng import borrowed
from .collating import Collator, on_global_generators
from .loader import Delivery, Loader, LossUnit
from .world import World


class _Ticket(NamedTuple):
    rows: list[int]
    is_filler: bool
    seed: int


@dataclass(frozen=True)
class _Tickets:
    """This rank's batches from the cursor on. Workers run ahead, so this never moves it."""

    sampler: PlannedBatchSampler

    def __iter__(self) -> Iterator[_Ticket]:
        cursor = self.sampler._cursor
        plan, settings, epoch = cursor.plan, cursor.planner.settings, cursor.epoch
        for index in range(
            cursor.done + (self.sampler._rank or 0), len(plan), settings.num_replicas
        ):
            rows = plan.batch(index).tolist()
            filled = rows or [cursor.planner.table.filler]
            # The rank stays out of the seed, so a batch is masked alike wherever it runs.
            path = (
                epoch * settings.shuffle,
                len(cursor.past),
                index // settings.batches_per_step,
                filled[0],
            )
            yield _Ticket(filled, not rows, seeds.derive(settings.seed, seeds.COLLATE, *path))


@dataclass(frozen=True)
class _Fetcher:
    """Fetches and collates under the batch's own seed, in whichever process that happens."""

    dataset: Any
    collate: Collator

    def __getitem__(self, ticket: _Ticket) -> tuple[Any, np.ndarray, bool]:
        with borrowed(ticket.seed):
            fetch_all = getattr(self.dataset, "__getitems__", None)
            rows = (
                fetch_all(ticket.rows) if fetch_all else [self.dataset[row] for row in ticket.rows]
            )
            return self.collate(rows), np.array(ticket.rows), ticket.is_filler

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn finds this object where it expects the data set.
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


class TableLoader(Loader):
    batch_sampler: PlannedBatchSampler

    def __init__(
        self,
        group: World,
        dataset: Any,
        batch_sampler: PlannedBatchSampler,
        loss_unit: LossUnit = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(group, dataset, loss_unit, batch_sampler=batch_sampler, **kwargs)
        rows = len(self._cursor.planner.table)
        if len(dataset) != rows:
            raise ValueError(
                f"The sampler has {rows} lengths, and the data set has {len(dataset)} rows. "
                "Read the lengths from this very data set."
            )
        self._inner = self._inner_loader(
            _Fetcher(dataset, on_global_generators(self.collate_fn)),
            sampler=_Tickets(batch_sampler),
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
        )

    @property
    def _cursor(self) -> Cursor:
        return self.batch_sampler._cursor

    @property
    def _settings(self) -> Settings:
        return self._cursor.planner.settings

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def step(self) -> int:
        return self._cursor.step

    @property
    def _finished(self) -> bool:
        return self._cursor.finished

    def set_epoch(self, epoch: int) -> None:
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cursor.load_state_dict(state, self._settings.num_replicas)

    def _twin(self) -> "TableLoader":
        sampler = copy.copy(self.batch_sampler)
        sampler._cursor = Cursor(self._cursor.planner, self.epoch)
        options: dict[str, Any] = {**self._options, "batch_sampler": sampler}
        return TableLoader(self._group, self.dataset, **options)

    def _facts(self) -> dict[str, Any]:
        planner = self._cursor.planner
        facts = {"steps": planner.steps}
        if self.batch_sampler._own_data:
            return facts
        data = {
            "the number of rows": len(planner.table),
            "the lengths' fingerprint": planner.fingerprint,
        }
        return {**data, **asdict(planner.settings), **facts}

    def _start_pass(self) -> int | None:
        cursor, self._received = self._cursor, []
        if cursor.finished and not cursor.resumed:
            cursor.set_epoch(cursor.epoch + 1)  # the loop left after the last batch
        cursor.rewind()
        cursor.resumed = False
        return cursor.done // self._settings.num_replicas if cursor.done or cursor.past else None

    def _steps(self) -> Iterator[list[Delivery]]:
        self._plan, self._done = self._cursor.plan, self._cursor.done
        lengths, settings = self._cursor.planner.table.lengths, self._settings
        batches = (
            Delivery(inputs, rows[:0] if is_filler else rows, lengths[rows])
            for inputs, rows, is_filler in self._inner
        )
        size = settings.accumulation_steps
        while step := list(islice(batches, size - self._done // settings.num_replicas % size)):
            yield step

    def _count_batch(self) -> None:
        self._done += self._settings.num_replicas
        self._cursor.advance(self._plan, self._done)
