"""The loader for a stream: even steps on all ranks, and every reader's position in one state."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from ..planning.settings import Settings, whole
from ..planning.state import seal, unseal
from ..samplers.rng import borrowed
from ..samplers.stream import TokenBudgetStream
from ..samplers.stream_reader import ReaderPosition
from ..samplers.stream_source import from_datasets, shard_count, shuffle_seeds
from .collating import on_global_generators
from .loader import Delivery, Loader, LossUnit
from .stream_worker import Step, StepReader
from .world import World, raise_from_any


class _News(NamedTuple):
    """What a rank that has rows tells the others before each step."""

    worker: int
    mark: ReaderPosition
    is_last: bool


class StreamLoader(Loader):
    dataset: TokenBudgetStream
    _news: list[_News | None]
    _saved_ranks: int

    def __init__(
        self, group: World, stream: TokenBudgetStream, loss_unit: LossUnit = "auto", **kwargs: Any
    ) -> None:
        super().__init__(group, stream, loss_unit, **kwargs)
        self._readers = min(self.num_workers, _useful_workers(stream, self.num_workers))
        self._epoch = stream.epoch
        self._rewind()

    def _rewind(self) -> None:
        self._marks = [[ReaderPosition()] * max(1, self._readers) for _ in range(self._group.size)]
        self._turns = [0] * self._group.size  # the worker whose step comes next
        self._done, self._at_end, self._resumed = 0, False, False
        self._loaded: dict[str, Any] | None = None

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
        self._epoch, self._done = content["epoch"], content["batches"]
        self._at_end, self._resumed = content["finished"], True
        self._loaded, self._saved_ranks = state, content["layout"]["num_replicas"]
        if mid_pass:
            self._marks = [
                [ReaderPosition.from_dict(mark) for mark in marks] for marks in content["marks"]
            ]
            self._turns = list(content["turns"])

    def _twin(self) -> "StreamLoader":
        return StreamLoader(self._group, self.dataset, **self._options)

    def _facts(self) -> dict[str, Any]:
        shuffling = {"the stream's shuffle seeds": shuffle_seeds(self.dataset.dataset)}
        return {**self.dataset._layout(self._readers), **shuffling}

    def _start_pass(self) -> int | None:
        # An endless stream must not pile up row numbers that only an evaluation needs.
        self._received = None if self._settings.shuffle else []
        if self._loaded is not None and not self._at_end:
            self.load_state_dict(self._loaded)  # a pass that was left early starts there again
        elif not self._resumed:
            self._epoch += self._at_end
            self._rewind()
        self._resumed = False
        return self._done or None

    def _steps(self) -> Iterator[list[Delivery]]:
        if self._at_end:
            return
        group, collate = self._group, on_global_generators(self.collate_fn)
        marks, turn = list(self._marks[group.rank]), self._turns[group.rank]
        reader = StepReader(self.dataset, collate, self._epoch, marks, turn)
        steps = filter(None, self._inner_loader(reader, num_workers=self._readers))
        upcoming = self._fetch(steps)
        while not self._at_end:
            # Looking one step ahead tells every rank, in time, which step is the last.
            step, upcoming = upcoming, upcoming and self._fetch(steps)
            self._news = group.gather(
                step and _News(step.notes.worker, step.notes.mark, upcoming is None)
            )
            raise_from_any(self._news)
            live = [rank for rank, news in enumerate(self._news) if news is not None]
            if not live:
                raise ValueError(
                    "The stream is empty, or under drop_last too short for one step. "
                    "Check its files and filters."
                )
            if len(live) < group.size:
                spare: Any = step.notes.filler if step and group.rank == live[0] else None
                row, lengths = group.gather(spare)[live[0]]
            if step is None:
                size = self._settings.accumulation_steps
                with borrowed(self._settings.seed):
                    fillers = [collate([row]) for _ in range(size - self._done % size)]
                yield [Delivery(inputs, np.zeros(0, np.int64), lengths) for inputs in fillers]
            else:
                self._columns = step.notes.columns
                yield list(map(Delivery, step.inputs, step.notes.ids, step.notes.lengths))

    def _fetch(self, steps: Iterator[Step]) -> Step | None:
        try:
            return next(steps, None)
        except (ValueError, TypeError) as error:
            self._group.gather(error)  # the other ranks find it in place of this step's news
            raise

    def _count_batch(self) -> None:
        self._done += 1
        step_ends = self._index + 1 == len(self._step)
        for rank, news in enumerate(self._news):
            if news is not None:
                worker, mark, _ = news
                self._marks[rank][worker] = replace(mark, done=mark.done + self._index + 1)
                self._turns[rank] = (worker + step_ends) % max(1, self._readers)
        self._at_end = step_ends and not any(news and not news.is_last for news in self._news)


def _useful_workers(stream: TokenBudgetStream, asked: int) -> int:
    """More workers than this would idle, or could read a row twice."""
    if from_datasets(stream.dataset):
        return max(1, shard_count(stream.dataset) // stream._settings.num_replicas)
    return 1 if stream._splits_workers is None else asked
