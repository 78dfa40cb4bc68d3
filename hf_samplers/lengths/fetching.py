"""Rows made on the fly: fetched under fixed seeds, in several processes, and only once."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..base.log import logger
from ..base.rng import fork_rng, seed_generators
from .columns import ColumnChoice
from .rows import RowReader, Shapes, as_lengths, joined, read_shapes

_SPOT_ROWS = 16
_LEAST_CACHED = 64  # rows; fewer are measured sooner than they are fingerprinted
_CHUNK_ROWS = 256
_ROWS_PER_WORKER = 1024  # at least, to be worth a process
_MOST_WORKERS = 16


def fetch(source: Any, read: RowReader, rows: Iterable[int], draw: int = 0) -> Shapes:
    """Each row has a seed of its own, so it doesn't matter which process fetches it, or when."""

    def seeded(row: int) -> Any:
        seed_generators((row + draw * len(source)) % 2**32, device)
        return source[row]

    device = torch.device("cuda") if torch.cuda.is_initialized() else None
    with fork_rng(device=device):
        return read(map(seeded, map(int, rows)))


def fetch_lengths(source: Any, names: list[str], rows: Any, draw: int = 0) -> list[np.ndarray]:
    return as_lengths(fetch(source, partial(read_shapes, ColumnChoice(names)), rows, draw))[0]


def fetch_all(source: Any, read: RowReader) -> Shapes:
    """What `read` finds in every row, from the cache if that still holds."""
    if len(source) < _LEAST_CACHED:
        return _Measurement(source, read, workers=0).measure(np.arange(len(source)))
    from .cache import fingerprint  # imports Datasets

    key = fingerprint((source, read))
    # What has no fingerprint may hold an open file, whose position the processes would share.
    if key is not None and (workers := _worker_count(len(source))):
        try:
            return _Measurement(source, read, workers).cached(key)
        except Exception as error:  # a fault of the data's own comes again below
            logger.debug("Measuring in one process, since several failed: %s", error)
    return _Measurement(source, read, workers=0).cached(key)


def _worker_count(rows: int) -> int:
    # Without fork, each process would run the user's script again.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    count = min(cores, _MOST_WORKERS, rows // _ROWS_PER_WORKER)
    return count if count > 1 else 0


@dataclass(frozen=True, eq=False)
class _Measurement:
    source: Any
    read: RowReader
    workers: int

    def cached(self, key: str | None) -> Shapes:
        from .cache import locked_entry  # imports Datasets

        spots = np.linspace(0, len(self.source) - 1, _SPOT_ROWS).astype(int)
        seen = self._spot_check(spots)
        with locked_entry(key, list(seen)) as stored:
            known = stored.read()
            if known is not None and _same(seen, _at(known, spots)):
                return known
            others = np.setdiff1d(np.arange(len(self.source)), spots, assume_unique=True)
            order = np.argsort(np.concatenate([spots, others]), kind="stable")
            shapes = _at(joined([seen, self.measure(others)]), order)
            stored.write(shapes)
            return shapes

    def measure(self, rows: np.ndarray) -> Shapes:
        logger.info(
            "Measuring %d rows one by one. To avoid this, store their lengths in a 'length' column "
            "of a datasets.Dataset.",
            len(self.source),
        )
        chunks, parts = np.split(rows, range(_CHUNK_ROWS, len(rows), _CHUNK_ROWS)), []
        with tqdm(total=len(rows), desc="Measuring lengths", unit="row", leave=False) as bar:
            for part, chunk in zip(self._run(chunks, self.workers), chunks, strict=True):
                parts.append(part)
                bar.update(len(chunk))
        return joined(parts)

    def _spot_check(self, spots: np.ndarray) -> Shapes:
        if not self.workers:
            return fetch(self.source, self.read, spots)
        # In a worker too: a file that the data set opened here would be shared by all of them.
        first, again = self._run([spots, spots], workers=1)
        if not _same(first, again):
            raise RuntimeError("rows depend on the order in which they are fetched")
        return first

    def _run(self, chunks: Sequence[np.ndarray], workers: int) -> Iterable[Shapes]:
        work = partial(fetch, self.source, self.read)
        if not workers:
            return map(work, chunks)
        return DataLoader(
            chunks,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=work,
            num_workers=workers,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # or it would draw from the global one
        )


def _at(shapes: Shapes, rows: np.ndarray) -> Shapes:
    return {name: column[rows] for name, column in shapes.items()}


def _same(one: Shapes, other: Shapes) -> bool:
    return all(np.array_equal(one[name], other[name], equal_nan=True) for name in one)
