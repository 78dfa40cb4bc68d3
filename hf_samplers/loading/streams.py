"""The loader for a stream: even steps on all ranks, and every reader's position in one state."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ..planning import seeds
from ..planning.settings import Settings, whole
from ..planning.state import seal, unseal
from ..samplers.rng import borrowed
from ..samplers.stream import TokenBudgetStream
from ..samplers.stream_reader import Mark, Window
from ..samplers.stream_source import from_datasets, shard_count, shuffle_seeds
from .collating import Collator, on_global_generators
from .group import Group, raise_from_any
from .loader import Delivery, Loader, LossUnit


@dataclass(frozen=True, eq=False)
class _Notes:
    """What the main process needs to know of a step that a worker made."""

    worker: int
    mark: Mark  # before the step
    ids: list[np.ndarray]
    lengths: list[np.ndarray]
    columns: list[str]
    filler: tuple[Any, np.ndarray]  # a short row and its lengths, for ranks that have run dry


@dataclass(frozen=True, eq=False)
class _Reader(IterableDataset[Any]):
    """Runs in each worker, and yields whole collated steps."""

    stream: TokenBudgetStream
    collate: Collator
    epoch: int
    marks: list[Mark]
    turn: int

    def __iter__(self) -> Iterator[tuple[list[Any], _Notes] | None]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if worker < self.turn:
            yield None  # a DataLoader always asks worker 0 first
        part, windows = self.stream._read(self.epoch, self.marks[worker])
        settings = self.stream._settings
        reader = (part.group * workers + worker) << 40
        path = (self.epoch * settings.shuffle, self.stream._rank or 0, worker)
        while (window := self._next(windows)) is not None:
            first, size = window.mark.done, settings.accumulation_steps
            while first < len(window.plan):
                indices = range(first, first - first % size + size)
                batches = [window.plan.batch(index) for index in indices]
                filled = [
                    rows if len(rows) else np.array([window.table.filler]) for rows in batches
                ]
                inputs = []
                for index, rows in zip(indices, filled, strict=True):
                    with borrowed(
                        seeds.derive(settings.seed, seeds.COLLATE, *path, window.mark.start, index)
                    ):
                        inputs.append(self.collate([window.rows[row] for row in rows.tolist()]))
                places = [rows.astype(np.int64) + window.mark.start for rows in batches]
                table = window.table
                yield (
                    inputs,
                    _Notes(
                        worker,
                        replace(window.mark, done=first),
                        [reader + place * part.stride + part.offset for place in places],
                        [table.lengths[rows] for rows in filled],
                        self.stream._columns,
                        (window.rows[table.filler], table.lengths[[table.filler]]),
                    ),
                )
                first = indices.stop

    @staticmethod
    def _next(windows: Iterator[Window]) -> Window | None:
        # A source that draws random numbers must not shift the dropout after a resume.
        with borrowed():
            return next(windows, None)


class StreamLoader(Loader):
    dataset: TokenBudgetStream

    def __init__(
        self, group: Group, stream: TokenBudgetStream, loss_unit: LossUnit = "auto", **kwargs: Any
    ) -> None:
        super().__init__(group, stream, loss_unit, **kwargs)
        self._readers = min(self.num_workers, _useful_workers(stream, self.num_workers))
        self._epoch = stream.epoch
        self._rewind()

    def _rewind(self) -> None:
        self._marks = [[Mark()] * max(1, self._readers) for _ in range(self._group.size)]
        self._turns = [0] * self._group.size  # the worker whose step comes next
        self._done, self._at_end, self._resumed = 0, False, False

    def __len__(self) -> int:
        raise TypeError("A stream has no len().")

    @property
    def _settings(self) -> Settings:
        return self.dataset._settings

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def step(self) -> int:
        return self._done // self._settings.accumulation_steps

    @property
    def _finished(self) -> bool:
        return self._at_end

    def set_epoch(self, epoch: int) -> None:
        if whole("epoch", epoch, least=0) != self._epoch:
            self._epoch = int(epoch)
            self._rewind()

    def state_dict(self) -> dict[str, Any]:
        content = {"epoch": self._epoch, "batches": self._done, "finished": self._at_end}
        marks = [[asdict(mark) for mark in marks] for marks in self._marks]
        layout = self.dataset._layout(self._readers)
        return seal(
            "stream loader", {**content, "layout": layout, "turns": self._turns, "marks": marks}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        content = unseal("stream loader", state)
        mid_pass = content["batches"] and not content["finished"]
        if mid_pass:
            self.dataset._check_layout(content["layout"], self._readers)
        self._rewind()
        self._epoch, self._done, self._at_end = (
            content["epoch"],
            content["batches"],
            content["finished"],
        )
        self._resumed = True
        if mid_pass:
            self._marks = [[Mark.from_dict(mark) for mark in marks] for marks in content["marks"]]
            self._turns = list(content["turns"])

    def _twin(self) -> "StreamLoader":
        return StreamLoader(self._group, self.dataset, **self._options)

    def _facts(self) -> dict[str, Any]:
        shuffling = {"the stream's shuffle seeds": shuffle_seeds(self.dataset.dataset)}
        return {**self.dataset._layout(self._readers), **shuffling}

    def _start_pass(self) -> int | None:
        # An endless stream must not pile up row numbers that only an evaluation needs.
        self._received = None if self._settings.shuffle else []
        if not self._resumed:
            self._epoch += self._at_end
            self._rewind()
        self._resumed = False
        return self._done or None

    def _steps(self) -> Iterator[list[Delivery]]:
        if self._at_end:
            return
        group, collate = self._group, on_global_generators(self.collate_fn)
        reader = _Reader(
            self.dataset,
            collate,
            self._epoch,
            list(self._marks[group.rank]),
            self._turns[group.rank],
        )
        items = filter(None, self._inner_loader(reader, num_workers=self._readers))
        upcoming = _next_or_error(items)
        while not self._at_end:
            item = upcoming
            # Looking one step ahead tells every rank, in time, which step is the last.
            upcoming = _next_or_error(items) if isinstance(item, tuple) else item
            self._share_news(item, upcoming)
            live = [rank for rank, news in enumerate(self._news) if news is not None]
            if not live:
                raise ValueError(
                    "The stream is empty, or under drop_last too short for one step. "
                    "Check its files and filters."
                )
            if len(live) < group.size:
                spare: Any = item[1].filler if group.rank == live[0] else None
                row, lengths = group.gather(spare)[live[0]]
            if item is None:
                size = self._settings.accumulation_steps
                with borrowed(self._settings.seed):
                    fillers = [collate([row]) for _ in range(size - self._done % size)]
                yield [Delivery(inputs, np.zeros(0, np.int64), lengths) for inputs in fillers]
            else:
                self._columns = item[1].columns
                yield list(map(Delivery, item[0], item[1].ids, item[1].lengths))

    def _share_news(self, item: Any, upcoming: Any) -> None:
        """The step's one collective: who has rows, where each reader is, and who has failed."""
        if isinstance(upcoming, Exception):
            self._group.gather(upcoming)
            raise upcoming
        news = self._group.gather(item and (item[1].worker, item[1].mark, upcoming is not None))
        raise_from_any(news)
        self._news: list[Any] = news

    def _count_batch(self) -> None:
        self._done += 1
        step_ends = self._index + 1 == len(self._step)
        for rank, news in enumerate(self._news):
            if news is not None:
                worker, mark, _ = news
                self._marks[rank][worker] = replace(mark, done=mark.done + self._index + 1)
                self._turns[rank] = (worker + step_ends) % max(1, self._readers)
        self._at_end = step_ends and not any(news and news[2] for news in self._news)


def _next_or_error(items: Iterator[Any]) -> Any:
    try:
        return next(items, None)
    except (ValueError, TypeError) as error:
        return error


def _useful_workers(stream: TokenBudgetStream, asked: int) -> int:
    """More workers than this would idle, or could read a row twice."""
    if from_datasets(stream.dataset):
        return max(1, shard_count(stream.dataset) // stream._settings.num_replicas)
    return 1 if stream._splits_workers is None else asked
