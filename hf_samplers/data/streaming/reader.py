"""Read a part of a stream window by window, and yield its steps."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from ...lengths.reader import Measured, in_python
from ...planning.budget.window import plan_window
from ...planning.metrics import random_batches
from ...planning.plan import Batches, checksum
from ...planning.settings import PLANNER_VERSION, Settings
from ...planning.table import CostTable
from .source import SourceState, StreamPart

DEFAULT_WINDOW = 4096
_SNAPSHOTS_PER_WINDOW = 8


@dataclass(frozen=True)
class ReaderPosition:
    """Where a reader is: the window that starts at row `start` of its part, and a batch in it."""

    start: int = 0
    steps: int = 0  # before this window
    done: int = 0  # batches of this window
    checksum: int | None = None
    snapshot: SourceState = SourceState()
    planner: int = PLANNER_VERSION  # the version that began this pass

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "ReaderPosition":
        """Format 1 names no planner: there was only one."""
        return cls(**{"planner": 1, **content, "snapshot": SourceState(**content["snapshot"])})


@dataclass(frozen=True, eq=False)
class Window:
    mark: ReaderPosition  # at its first batch that is still due
    rows: list[Any]
    table: CostTable
    plan: Batches
    columns: list[str]  # that the lengths came from

    def take(self, numbers: list[int]) -> list[Any]:
        return list(in_python([self.rows[number] for number in numbers]))

    def after(self, index: int) -> ReaderPosition:
        return replace(self.mark, done=index + 1)


Measure = Callable[[list[Any]], Measured]


def read_windows(
    part: StreamPart,
    mark: ReaderPosition,
    settings: Settings,
    measure: Measure,
    reader: tuple[int, int, int],
) -> Iterator[Window]:
    """`reader` is the epoch, the worker and the rank. The window of `mark` is read again."""
    settings = replace(settings, planner=mark.planner)
    buffer = _Buffer(part, mark, settings.sort_window or DEFAULT_WINDOW)
    size, warned = buffer.window, False
    while True:
        rows = buffer.first(size)
        plan = None
        used = 0
        found = None
        if rows:
            lengths, columns = measure(rows)
            found = checksum(lengths.astype("<f8").view("<i4"))
            table = _table(lengths, settings, mark)
            if settings.stock_batches:
                plan, used = _plan_in_order(table, settings, last=len(rows) < size)
            else:
                plan, used = plan_window(table, settings, reader, mark.steps, len(rows) < size)
        if len(rows) == size and not used:
            size *= 2  # too few rows for a step
            continue
        if mark.checksum not in (None, found):
            buffer, size = _replayed(part, mark, buffer.window), buffer.window
            mark = replace(mark, snapshot=SourceState())
            continue
        if rows and len(table.dropped) and not warned:
            warned = True
            warnings.warn(
                f"{_counting_from(mark)}, {table.describe_oversize()}. They are dropped, as "
                "later ones will be.",
                stacklevel=2,
            )
        if plan is not None:
            yield Window(replace(mark, checksum=found), rows, table, plan, columns)
        if len(rows) < size:
            return
        rows.clear()  # the reader may still hold this window while the next one is filled
        steps = 0 if plan is None else len(plan) // plan.per_step
        mark = ReaderPosition(
            mark.start + used, mark.steps + steps, snapshot=buffer.drop(used), planner=mark.planner
        )
        size = buffer.window


def _plan_in_order(table: CostTable, settings: Settings, last: bool) -> tuple[Batches | None, int]:
    """Like `plan_window`, for batches that take the rows as they come."""
    size, kept = settings.most_rows, table.kept
    multiple = size * settings.accumulation_steps
    if last:
        multiple = size if settings.drop_last else 1
    rows = kept[: len(kept) - len(kept) % multiple]
    used = len(table) if last or len(rows) == len(kept) else int(kept[len(rows)])
    return random_batches(rows, size, settings.accumulation_steps) if len(rows) else None, used


def _counting_from(mark: ReaderPosition) -> str:
    return f"Counting from row {mark.start} of this reader's part of the stream"


def _table(lengths: np.ndarray, settings: Settings, mark: ReaderPosition) -> CostTable:
    try:
        return CostTable(lengths, settings)
    except ValueError as error:
        raise ValueError(f"{_counting_from(mark)}: {error}") from None


def _replayed(part: StreamPart, mark: ReaderPosition, window: int) -> "_Buffer":
    """The source's own state led to other rows: fall back on reading from its start."""
    if not mark.snapshot.rows:
        raise ValueError(
            "The stream doesn't yield the rows that it did when this state was saved. Resume with "
            "the same files and seeds, or start afresh (ignore_data_skip=True in the training "
            "arguments)."
        )
    part.seekable = False
    return _Buffer(part, replace(mark, snapshot=SourceState()), window)


class _Buffer:
    """The rows from the current window's start on, and snapshots of the source among them."""

    def __init__(self, part: StreamPart, mark: ReaderPosition, window: int) -> None:
        self.part = part
        self.window = window
        self.start = mark.start
        self._source = part.open(mark.snapshot, mark.start)
        self._rows: list[Any] = []
        self._snapshots = [mark.snapshot]

    def first(self, count: int) -> list[Any]:
        while (wanted := min(count - len(self._rows), -(-count // _SNAPSHOTS_PER_WINDOW))) > 0:
            chunk = list(islice(self._source, wanted))
            self._rows += chunk
            if len(chunk) < wanted:
                break
            if (snapshot := self.part.snapshot(self.start + len(self._rows))).rows:
                self._snapshots.append(snapshot)
        return self._rows[:count]

    def drop(self, count: int) -> SourceState:
        """Move the start on, and return the last snapshot before it."""
        del self._rows[:count]
        self.start += count
        while len(self._snapshots) > 1 and self._snapshots[1].rows <= self.start:
            del self._snapshots[0]
        return self._snapshots[0]
