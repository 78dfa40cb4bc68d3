"""One reader's part of an iterable data set, opened at any row."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import gcd
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from tqdm.auto import tqdm

from ...base.kinds import is_datasets_stream
from ...planning.settings import Settings

_ARROW_STAGES = (
    "Arrow",
    "RebatchedArrow",
    "SelectColumns",
    "BufferShuffled",
    "Cycling",
    "InterleavedShards",
)


def _stages(dataset: Any) -> list[Any]:
    """The steps of a Datasets pipeline, the last one first."""
    # Nothing public says what a pipeline is made of.
    stages = [dataset._ex_iterable] if is_datasets_stream(dataset) else []  # noqa: SLF001
    for stage in stages:
        stages += getattr(stage, "ex_iterables", [])
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return stages


def _has_stage(dataset: Any, *kinds: str) -> bool:
    return any(type(stage).__name__.startswith(kinds) for stage in _stages(dataset))


def shard_count(dataset: Any) -> int:
    """Parts that can be read apart.

    After take() or skip() the parts would hold other rows, and a map would see other indices.
    """
    numbered = any(getattr(stage, "with_indices", False) for stage in _stages(dataset))
    if is_datasets_stream(dataset) and not (numbered or _has_stage(dataset, "Take", "Skip")):
        return int(dataset.num_shards)
    return 1


def _can_stay_in_arrow(dataset: Any) -> bool:
    """Whether the rows come straight from Arrow tables, with nothing run on them on the way."""
    # An iterable data set doesn't show its format.
    if not is_datasets_stream(dataset) or dataset._formatting or not dataset.features:  # noqa: SLF001
        return False
    from datasets.features.features import require_decoding

    stages = _stages(dataset)
    plain = all(type(stage).__name__.startswith(_ARROW_STAGES) for stage in stages)
    return plain and bool(stages[0].iter_arrow) and not require_decoding(dataset.features)


def pipeline(dataset: Any) -> list[str]:
    """The source's own state fits only a pipeline of the same steps."""
    return [type(stage).__name__ for stage in _stages(dataset)]


def shuffle_seeds(dataset: Any) -> list[str]:
    """What must be equal on all ranks for their parts to be disjoint."""
    generators = [stage.generator for stage in _stages(dataset) if hasattr(stage, "generator")]
    return [str(generator.bit_generator.state["state"]) for generator in generators]


@dataclass(frozen=True)
class SourceState:
    """The source's own state after `rows` rows of a part."""

    rows: int = 0
    state: Any = None


class StreamPart:
    """Whole shards where they go round, and otherwise every n-th row."""

    def __init__(
        self, dataset: Any, settings: Settings, rank: int, epoch: int, splits_workers: bool | None
    ) -> None:
        # The stock Trainer's steps take the rows in the source's own order.
        shards = 1 if settings.stock_batches else shard_count(dataset)
        num_replicas = settings.num_replicas
        groups = num_replicas if shards >= num_replicas else gcd(shards, num_replicas)
        self.stride = num_replicas // groups
        self.group, self.offset = divmod(rank, self.stride)
        # A window of Python lists takes ten times the memory, and keeps the garbage collector
        # busy. So where it can, a row waits as a table of one row until its batch is due.
        self.in_arrow = _can_stay_in_arrow(dataset)
        if is_datasets_stream(dataset):
            if given := dataset._distributed:  # noqa: SLF001 - the only trace of a split by node
                if (given.world_size, given.rank) != (num_replicas, rank):
                    raise ValueError(
                        f"The stream is already split for rank {given.rank} of {given.world_size}, "
                        f"but this is rank {rank} of {num_replicas}. Drop split_dataset_by_node."
                    )
                groups = 1
                self.stride = 1
                self.group = rank
                self.offset = 0
            # Also with one group: the result is a copy whose state is ours alone.
            dataset = dataset.shard(groups, self.group % groups)
            if self.in_arrow:
                dataset = dataset.with_format("arrow")
        else:
            self._share_among_workers(dataset, splits_workers)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        self.dataset = dataset
        # Datasets' state leaves out the rows that wait in its shuffle buffer.
        self.seekable = hasattr(dataset, "load_state_dict") and not _has_stage(
            dataset, "BufferShuffled"
        )
        self._initial: Any = None

    def _share_among_workers(self, dataset: Any, splits_workers: bool | None) -> None:
        worker = get_worker_info()
        if worker is None or worker.num_workers == 1 or splits_workers:
            return
        if splits_workers is None and isinstance(dataset, IterableDataset):
            raise ValueError(
                f"Can't tell whether {type(dataset).__name__} shares its rows out among workers, "
                "and a wrong guess would lose or repeat rows. Pass source_splits_workers=True or "
                "False to TokenBudgetStream, or use at most one worker."
            )
        self.offset += self.stride * worker.id
        self.stride *= worker.num_workers

    def snapshot(self, rows: int) -> SourceState:
        """Call it when exactly `rows` rows of the part have been taken."""
        if self.seekable:
            try:
                return SourceState(rows, json.loads(json.dumps(self.dataset.state_dict())))
            except TypeError:
                self.seekable = False  # our state is JSON
        return SourceState()

    def open(self, snapshot: SourceState, start: int) -> Iterator[Any]:
        """The part's rows from number `start` on, reading on from `snapshot`."""
        if snapshot.rows:
            self._initial = self.dataset.state_dict()
            self.dataset.load_state_dict(snapshot.state)
        elif self._initial is not None:
            self.dataset.load_state_dict(self._initial)
        first = self.stride - 1 if snapshot.rows else self.offset
        rows = islice(self.dataset, first, None, self.stride)
        skipped = islice(rows, start - snapshot.rows)
        if start and not self.seekable:
            warnings.warn(
                f"Replaying {start} rows to resume the stream, because its source can't restore "
                "its position. To avoid this, use a source with state_dict() and no shuffle "
                "buffer: shuffle the files, and let sort_window mix the rows.",
                stacklevel=2,
            )
            skipped = iter(tqdm(skipped, desc="Replaying", total=start, unit="row", leave=False))
        for _ in skipped:
            pass
        if self.in_arrow and self.stride > 1:
            return (row.take([0]) for row in rows)  # a view would keep other readers' rows alive
        return rows
