"""Token-budget batches from an iterable data set."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ...base.kinds import check_one_split
from ...base.validation import check_int
from ...lengths.reader import LengthReader, Measured
from ...lengths.rows import RowLength
from ...planning.cursor import Cursor
from ...planning.settings import PLANNER_VERSION, Settings
from ...planning.state import make_state, read_state
from .. import job
from .reader import DEFAULT_WINDOW, ReaderPosition, Window, read_windows
from .source import StreamPart, pipeline, shard_count, shuffle_seeds

NEED_A_TABLE = (
    "weights",
    "num_samples",
    "replacement",
    "repeats",
    "agreed_steps",
    "mixture_column",
    "mixture_shares",
    "mixture_temperature",
)


def _workers() -> tuple[int, int]:
    """How many workers there are, and which one this is."""
    info = get_worker_info()
    return (info.num_workers, info.id) if info else (0, 0)


def _unmeasured(rows: list[Any]) -> Measured:
    return np.ones(len(rows), np.int64), []


@dataclass(frozen=True)
class _PassPosition:
    """Where a stream stands that is iterated without one of our loaders."""

    epoch: int = 0
    reader: ReaderPosition = ReaderPosition()
    saved_settings: dict[str, Any] | None = None  # if it comes from a state
    finished: bool = False

    def at_epoch(self, epoch: int) -> "_PassPosition":
        return _PassPosition(epoch)


class TokenBudgetStream(IterableDataset[list[Any]]):
    """Yields batches of rows from a stream, planned a window at a time.

    A bare stream can't know about the other ranks, so ranks may get different numbers of
    batches. `prepare_loader` and the trainers even that out. In a plain `DataLoader`, pass
    `batch_size=None`.

    Args:
        iterable_dataset: A `datasets.IterableDataset`, a torch iterable data set, or any iterable
            that yields the same rows each time.
        max_tokens (`float`, *optional*): The most that a batch may cost, padding included.
        batch_size (`int`, *optional*): Makes `sortish` batches of this many rows instead.
        length_columns (`str`, `list[str]` or function, *optional*): As `read_lengths` takes them.
        sort_window (`int`, *optional*, defaults to 4096): Rows that each reader plans at once.
        num_replicas (`int`, *optional*): Data-parallel ranks. Unset: the job's.
        rank (`int`, *optional*): Whose part to read. `prepare_loader` and the trainers supply it.
        accumulation_steps (`int`, *optional*, defaults to 1): Batches per rank in a step.
        source_splits_workers (`bool`, *optional*): Whether a torch iterable data set gives each
            worker its own rows.
        **options: The batch samplers' keywords, but for those that draw rows.
    """

    def __init__(
        self,
        iterable_dataset: Iterable[Any],
        max_tokens: float | None = None,
        *,
        batch_size: int | None = None,
        length_columns: str | Sequence[str] | RowLength | LengthReader | None = None,
        sort_window: int | None = DEFAULT_WINDOW,
        num_replicas: int | None = None,
        rank: int | None = None,
        accumulation_steps: int | None = None,
        source_splits_workers: bool | None = None,
        **options: Any,
    ) -> None:
        check_one_split(iterable_dataset)
        if isinstance(iterable_dataset, str) or not isinstance(iterable_dataset, Iterable):
            raise TypeError(f"A stream reads an iterable of rows, not {iterable_dataset!r}.")
        if draws := [name for name in NEED_A_TABLE if name in options]:
            raise ValueError(
                f"{draws[0]} needs all rows at once, which a stream can't give. Load the data set "
                "as a table, or mix streams with datasets.interleave_datasets."
            )
        if options.get("max_shapes") is not None:
            raise ValueError(
                "max_shapes needs all lengths at once, which a stream can't give. Load the data "
                "set as a table, or bound the widths with pad_to_multiple_of."
            )
        self.dataset = iterable_dataset
        self._placement = job.Placement(num_replicas, rank, accumulation_steps)
        strategy = "token_budget" if batch_size is None else "sortish"
        window = DEFAULT_WINDOW if sort_window is None else sort_window
        self.settings = self._placement.applied_to(
            Settings(strategy, max_tokens, batch_size, sort_window=window, **options)
        )
        self._length_reader = LengthReader.of(length_columns)
        self.splits_workers = source_splits_workers
        # The epoch, and whether a worker's copy has run. Persistent workers see only shared memory.
        self._shared = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()
        self._cursor = Cursor(_PassPosition())

    def bind(self, placement: job.Placement, settings: Settings) -> None:
        """Take the job's ranks and the collator's settings from a loader."""
        self._placement.check(placement)
        self._placement = replace(placement, accumulation_steps=self._placement.accumulation_steps)
        self.settings = placement.applied_to(settings)

    def _resolve(self) -> Settings:
        size = self._placement.num_replicas or job.data_parallel_size()
        if self._placement.rank is None and size > 1:
            raise ValueError(
                f"The stream has no rank in a job of {size} ranks, so every rank would read all "
                "rows. Use prepare_loader(accelerator, stream), or pass rank."
            )
        return replace(self._placement, num_replicas=size).applied_to(self.settings)

    def read(self, epoch: int, mark: ReaderPosition) -> tuple[StreamPart, Iterator[Window]]:
        """This rank's and worker's part of the source, and its windows from `mark` on."""
        settings = self._resolve()
        rank, worker = self._reader
        part = StreamPart(self.dataset, settings, rank, epoch, self.splits_workers)
        needs_lengths = not settings.stock_batches or settings.max_row_length
        measure = self._length_reader.rows if needs_lengths else _unmeasured
        return part, read_windows(part, mark, settings, measure, (epoch, worker, rank))

    @property
    def _reader(self) -> list[int]:
        """This process's rank and worker."""
        return [self._placement.rank or 0, _workers()[1]]

    @property
    def epoch(self) -> int:
        return int(self._shared[0])

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch`. The current epoch keeps a loaded position."""
        self._shared[0] = check_int("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[list[Any]]:
        self._resolve()
        self._shared[1] = get_worker_info() is not None
        self._cursor.set_epoch(self.epoch)
        start = self._cursor.rewind()
        if start.saved_settings is not None:
            # A state loaded in the main process must not be followed by several workers.
            self.check_saved_settings(start.saved_settings, _workers()[0])
        return self._batches(start)

    def _batches(self, start: _PassPosition) -> Iterator[list[Any]]:
        position = start
        for window in self.read(start.epoch, start.reader)[1]:
            for index in range(window.mark.done, len(window.plan)):
                if rows := window.plan.batch(index).tolist():
                    position = replace(start, reader=window.after(index))
                    self._cursor.move(start, position)
                    yield window.take(rows)
        self._cursor.move(start, replace(position, finished=True))

    def settings_to_save(self, workers: int) -> dict[str, Any]:
        """What a position in a stream depends on."""
        # Datasets shuffles otherwise in a worker than in the main process.
        workers = workers if shuffle_seeds(self.dataset) else max(1, workers)
        saved = {**asdict(self._resolve()), "workers": workers}
        saved |= {"shards": shard_count(self.dataset), "pipeline": pipeline(self.dataset)}
        return dict(json.loads(json.dumps(saved)))

    def check_saved_settings(self, saved: dict[str, Any], workers: int) -> None:
        # Each reader's position names its planner, so any that we have will do.
        ours = {**self.settings_to_save(workers), "planner": min(saved["planner"], PLANNER_VERSION)}
        changes = [f"{k} {saved[k]} → {ours[k]}" for k in saved if saved[k] != ours[k]]
        if changes:
            raise ValueError(
                f"A stream can't go on mid-pass under other settings ({', '.join(changes)}): its "
                "parts would hold other rows. Resume with the saved settings, or start the pass "
                "afresh (ignore_data_skip=True in the training arguments)."
            )

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the batches yielded so far. It holds no rows."""
        if self._shared[1] and get_worker_info() is None:
            raise ValueError(
                "Workers read copies of this stream, so it doesn't know its position. "
                "Use prepare_loader or torchdata's StatefulDataLoader, and save their state."
            )
        self._cursor.set_epoch(self.epoch)
        mark = asdict(self._cursor.position.reader)
        position = {"epoch": self.epoch, "reader": self._reader, "mark": mark}
        return make_state("stream", {"layout": self.settings_to_save(_workers()[0]), **position})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass yield the rest of the saved one."""
        content = read_state("stream", state)
        self.check_saved_settings(content["layout"], _workers()[0])
        reader = self._reader
        if content["reader"] != reader:
            raise ValueError(
                f"This state belongs to rank and worker {content['reader']}, not {reader}. Save "
                "each rank's own, or use prepare_loader, whose state holds them all."
            )
        self.set_epoch(content["epoch"])
        mark = ReaderPosition.from_dict(content["mark"])
        self._cursor.load(_PassPosition(content["epoch"], mark, content["layout"]))
