"""What runs in each worker of a stream's loader: read windows, and collate whole steps."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ...base.kinds import is_datasets_stream
from ...base.rng import GlobalGenerators, fork_rng
from ...loss.sample import SAMPLE_ROWS
from ...planning import seeds
from ..collating import Collator
from .reader import ReaderPosition, Window
from .source import StreamPart
from .stream import TokenBudgetStream


@dataclass(frozen=True, eq=False)
class StepNotes:
    """What the main process needs to know of a step."""

    worker: int
    mark: ReaderPosition  # before the step
    ids: list[np.ndarray]
    lengths: list[np.ndarray]
    columns: list[str]
    filler: tuple[Any, np.ndarray]  # a short row and its lengths, for ranks that have no rows left
    sample: list[Any]  # some rows, with a reader's first step


class CollatedStep(NamedTuple):
    """A named tuple, because pinning memory looks inside one and keeps its type."""

    inputs: list[Any]
    notes: StepNotes


@dataclass(frozen=True, eq=False)
class StepReader(IterableDataset[CollatedStep | None]):
    stream: TokenBudgetStream
    collate: Collator
    epoch: int
    marks: list[ReaderPosition]  # by worker
    turn: int  # the worker whose step comes first
    rank: int

    def __iter__(self) -> Iterator[CollatedStep | None]:
        info = get_worker_info()
        worker = info.id if info else 0
        if worker < self.turn:
            yield None  # a DataLoader always asks worker 0 first
        part, windows = self.stream.read(self.epoch, self.marks[worker])
        size = self.stream.settings.accumulation_steps
        # Readers of the same rows must draw alike, or a source that shuffles would overlap.
        path = (self.epoch, part.group, worker if is_datasets_stream(part.dataset) else 0)
        wanted = SAMPLE_ROWS
        for window in _with_own_rng(
            windows, seeds.derive(self.stream.settings.seed, seeds.DRAW, *path)
        ):
            done = window.mark.done
            for end in range(done - done % size + size, len(window.plan) + 1, size):
                indices = range(max(done, end - size), end)
                yield self._step(part, worker, window, indices, wanted)
                wanted = 0

    def _step(
        self, part: StreamPart, worker: int, window: Window, indices: range, sampled: int
    ) -> CollatedStep:
        settings, table = self.stream.settings, window.table
        path = (self.epoch * settings.shuffle, self.rank, worker, window.mark.start)
        # Row numbers sort by reader first, and then by place in the source.
        first_id = ((part.group * len(self.marks) + worker) << 40) + part.offset
        inputs = []
        ids = []
        lengths = []
        # Copies, since the collator may change the rows.
        sample = list(map(copy.copy, window.take(table.kept[:sampled].tolist()))) if sampled else []
        for index in indices:
            rows = window.plan.batch(index).astype(np.int64)
            filled = rows.tolist() or [table.filler]
            with fork_rng(seeds.derive(settings.seed, seeds.COLLATE, *path, index)):
                inputs.append(self.collate(window.take(filled)))
            ids.append(first_id + (window.mark.start + rows) * part.stride)
            lengths.append(table.lengths[filled])
        mark = replace(window.mark, done=indices.start)
        filler = (window.take([table.filler])[0], table.lengths[[table.filler]])
        return CollatedStep(
            inputs, StepNotes(worker, mark, ids, lengths, window.columns, filler, sample)
        )


def _with_own_rng(windows: Iterator[Window], seed: int) -> Iterator[Window]:
    """Let the source draw from global generators of its own, which a replay finds again."""
    with fork_rng(seed):
        own = GlobalGenerators.capture()
    while True:
        with fork_rng():
            own.restore()
            window = next(windows, None)
            own = GlobalGenerators.capture()
        if window is None:
            return
        yield window
