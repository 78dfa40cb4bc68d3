"""The loader for a stream: even steps on all ranks, and every reader's position in one state."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...base.kinds import is_datasets_stream
from ...base.ranks import Failure, raise_from_any
from ...base.rng import fork_rng
from ...loss.sample import SAMPLE_ROWS, Sample
from ...planning.cursor import Cursor
from ...planning.settings import Settings
from ...planning.state import make_state, read_state
from ..collating import Collator, on_global_generators
from ..loader import StepLoader
from ..step import Batch, Step
from ..summary import Summary, describe_ranks
from ..world import World
from .reader import ReaderPosition
from .source import shard_count, shuffle_seeds
from .stream import TokenBudgetStream
from .worker import CollatedStep, StepReader


class _NextStep(NamedTuple):
    """What a rank that has rows tells the others before each step."""

    worker: int
    mark: ReaderPosition
    is_last: bool


@dataclass(frozen=True)
class StreamPosition:
    """Where a run over a stream stands."""

    epoch: int
    accumulation: int
    marks: list[list[ReaderPosition]]  # by rank and worker
    turns: list[int]  # by rank, the worker whose step comes next
    taken: int = 0
    finished: bool = False
    saved_under: Settings | None = None

    steps_left = share = None

    @property
    def step(self) -> int:
        return self.taken // self.accumulation

    @property
    def begun(self) -> bool:
        return self.taken > 0

    def at_epoch(self, epoch: int) -> "StreamPosition":
        marks = [[ReaderPosition()] * len(marks) for marks in self.marks]
        return StreamPosition(epoch, self.accumulation, marks, [0] * len(marks))

    def after(self, batches: int, announced: list[_NextStep | None]) -> "StreamPosition":
        """Some batches into the step that the ranks have `announced`."""
        marks, turns = [list(marks) for marks in self.marks], list(self.turns)
        step_ends = (self.taken + batches) % self.accumulation == 0
        for rank, own in enumerate(announced):
            if own is not None:
                marks[rank][own.worker] = replace(own.mark, done=own.mark.done + batches)
                turns[rank] = (own.worker + step_ends) % len(marks[rank])
        finished = step_ends and all(own.is_last for own in announced if own)
        return replace(
            self, marks=marks, turns=turns, taken=self.taken + batches, finished=finished
        )


class StreamLoader(StepLoader[StreamPosition]):
    dataset: TokenBudgetStream
    _sample: Sample | None = None

    def __init__(self, world: World, stream: TokenBudgetStream, **kwargs: Any) -> None:
        super().__init__(world, stream, **kwargs)
        self._readers = min(self.num_workers, _useful_workers(stream, self.num_workers))
        # An endless stream must not pile up row numbers that only an evaluation needs.
        self.remembers_rows = not stream.settings.shuffle
        marks = [[ReaderPosition()] * max(1, self._readers)] * world.size
        accumulation = stream.settings.accumulation_steps
        self._cursor = Cursor(StreamPosition(stream.epoch, accumulation, marks, [0] * world.size))

    def sample(self) -> Sample | None:
        return self._sample

    @property
    def keeps_row_order(self) -> bool:
        return super().keeps_row_order and self.world.size == 1

    def __len__(self) -> int:
        raise TypeError("A stream has no len().")

    @property
    def cursor(self) -> Cursor[StreamPosition]:
        return self._cursor

    @property
    def settings(self) -> Settings:
        return self.dataset.settings

    def state_dict(self) -> dict[str, Any]:
        position = self.position
        content = {
            "epoch": position.epoch,
            "batches": position.taken,
            "finished": position.finished,
            "layout": self.dataset.settings_to_save(self._readers),
            "turns": position.turns,
            "marks": [[asdict(mark) for mark in marks] for marks in position.marks],
        }
        return make_state("stream loader", content)

    def position_in(self, state: dict[str, Any]) -> StreamPosition:
        content = read_state("stream loader", state)
        position = replace(
            self.position.at_epoch(content["epoch"]),
            taken=content["batches"],
            finished=content["finished"],
            saved_under=Settings.from_saved(content["layout"]),
        )
        if position.finished or not position.begun:
            return position
        self.dataset.check_saved_settings(content["layout"], self._readers)
        marks = [list(map(ReaderPosition.from_dict, marks)) for marks in content["marks"]]
        return replace(position, marks=marks, turns=content["turns"])

    def facts(self) -> dict[str, Any]:
        shuffling = {"the stream's shuffle seeds": shuffle_seeds(self.dataset.dataset)}
        return {**self.dataset.settings_to_save(self._readers), **shuffling}

    def summary(self) -> Summary:
        settings = self.settings
        if settings.stock_batches:
            return Summary(f"The stock Trainer's steps on a stream, {describe_ranks(settings)}.")
        windows = f"windows of {settings.sort_window} rows"
        return Summary(f"{settings.strategy} on a stream: {windows}, {describe_ranks(settings)}.")

    def detached(self) -> "StreamLoader":
        return StreamLoader(self.world, self.dataset, **self._options)

    def steps(self, start: StreamPosition) -> Iterator[Step]:
        if start.finished:
            return
        world, position = self.world, start
        collate = on_global_generators(self.collate_fn)
        marks, turn = start.marks[world.rank], start.turns[world.rank]
        reader = StepReader(self.dataset, collate, start.epoch, marks, turn, world.rank)
        steps = filter(None, self._inner_loader(reader, num_workers=self._readers))
        upcoming = self._fetch(steps)
        while not position.finished:
            # Looking one step ahead tells every rank, in time, which step is the last.
            own, upcoming = upcoming, upcoming and self._fetch(steps)
            announced = world.gather(
                own and _NextStep(own.notes.worker, own.notes.mark, upcoming is None)
            )
            raise_from_any(announced)
            filler = self._share_rows(own, announced, collate)
            size = position.accumulation - position.taken % position.accumulation
            after = [position.after(batches + 1, announced) for batches in range(size)]
            if own is None:
                row, lengths = filler
                with fork_rng(self.settings.seed):
                    no_ids = np.zeros(0, np.int64)
                    fillers = [Batch(collate([row]), no_ids, lengths, end) for end in after]
                yield Step(tuple(fillers), [])
            else:
                batches = map(Batch, own.inputs, own.notes.ids, own.notes.lengths, after)
                yield Step(tuple(batches), own.notes.columns)
            position = after[-1]

    def _share_rows(
        self, own: CollatedStep | None, announced: list[_NextStep | None], collate: Collator
    ) -> Any:
        """Make the sample at the first step, and return a filler if some rank has no rows left."""
        world = self.world
        with_rows = [rank for rank, step in enumerate(announced) if step is not None]
        if not with_rows:
            raise ValueError(
                "The stream is empty, or under drop_last too short for one step. "
                "Check its files and filters."
            )
        if self._sample is None:
            gives = world.rank in with_rows[:SAMPLE_ROWS]
            parts = world.gather(own.notes.sample if own and gives else [])
            self._sample = Sample(list(chain(*parts))[:SAMPLE_ROWS], collate)
        if len(with_rows) == world.size:
            return None
        giver = with_rows[0]
        return world.gather(own.notes.filler if own and world.rank == giver else None)[giver]

    def _fetch(self, steps: Iterator[CollatedStep]) -> CollatedStep | None:
        try:
            return next(steps, None)
        except Exception as error:
            # The other ranks find it in place of this step's announcement.
            self.world.gather(Failure.of(error))
            raise


def _useful_workers(stream: TokenBudgetStream, asked: int) -> int:
    """More workers than this would idle, or could read a row twice."""
    if is_datasets_stream(stream.dataset):
        groups = 1 if stream.settings.stock_batches else stream.settings.num_replicas
        return max(1, shard_count(stream.dataset) // groups)
    return 1 if stream.splits_workers is None else asked
