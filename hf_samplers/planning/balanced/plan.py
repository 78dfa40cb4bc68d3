"""The plan of the balanced strategy: steps in a given order, split when they are reached."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ..plan import Batches, checksum
from ..settings import Settings
from ..steps import StepsPlan
from .large_steps import is_large
from .split import split_steps, steps_fit

_CHUNK_ROWS = 1 << 16  # split at a time, so that the first batch comes soon
_BULK_CHUNKS = 8  # at a time where all are wanted, which saves NumPy's overhead per call
_FIT_CHUNKS = 64  # large steps that are checked against the limits at a time


@dataclass(frozen=True, eq=False)
class BalancedPlan(StepsPlan):
    """The same steps, each split by length. Splitting one step never affects another."""

    _latest: dict[int, Batches] = field(default_factory=dict, init=False)
    _checksums: dict[int, int] = field(default_factory=dict, init=False)

    @property
    def _chunk_steps(self) -> int:
        return 1 if is_large(self.settings) else max(16, _CHUNK_ROWS // self.settings.rows_per_step)

    def _runs(self, chunk: int, count: int = 1) -> Iterator[tuple[np.ndarray, Settings]]:
        """Each run of equally large steps in `count` chunks: its rows, and how to split them."""
        settings, start = self.settings, chunk * self._chunk_steps
        sizes = np.diff(self.bounds[start : start + count * self._chunk_steps + 1])
        places = settings.batches_per_step * np.arange(start, start + len(sizes))
        rounds = np.minimum(len(self) - places, settings.batches_per_step) // settings.num_replicas
        edges = [0, *(np.flatnonzero(np.diff(sizes) | np.diff(rounds)) + 1), len(sizes)]
        for first, last in zip(edges, edges[1:], strict=False):
            rows = self.rows[self.bounds[start + first] : self.bounds[start + last]]
            of_run = replace(settings, accumulation_steps=int(rounds[first]))
            yield rows.reshape(last - first, -1), of_run

    def _priced(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' widths, and which of them run alone."""
        return self.table.widths[rows].astype(np.float64), np.isin(rows, self.table.alone)

    def _split(self, chunk: int, count: int = 1) -> Batches:
        parts = []
        for rows, of_run in self._runs(chunk, count):
            batch_of = split_steps(*self._priced(rows), of_run)
            rows = np.take_along_axis(rows, np.argsort(batch_of, kind="stable"), axis=1)
            batch_of += of_run.batches_per_step * np.arange(len(rows))[:, None]
            sizes = np.bincount(batch_of.ravel(), minlength=len(rows) * of_run.batches_per_step)
            parts.append(Batches.in_order(rows.ravel(), sizes, self.settings.batches_per_step))
        return Batches.joined(parts)

    def _chunks(self, batches: int) -> range:
        return range(math.ceil(batches / (self._chunk_steps * self.settings.batches_per_step)))

    def fits(self) -> bool:
        if self.settings.max_tokens is None and not len(self.table.alone):
            return True
        count = _FIT_CHUNKS if is_large(self.settings) else 1
        return all(
            steps_fit(*self._priced(rows), of_run).all()
            for chunk in self._chunks(len(self))[::count]
            for rows, of_run in self._runs(chunk, count)
        )

    def _chunk(self, chunk: int) -> Batches:
        if chunk not in self._latest:
            # Workers run ahead of the loop, so two chunks can be in use.
            for stale in list(self._latest)[:-1]:
                self._latest.pop(stale, None)
            self._latest[chunk] = self._split(chunk)
        return self._latest[chunk]

    def batch(self, index: int) -> np.ndarray:
        chunk, place = divmod(index, self._chunk_steps * self.settings.batches_per_step)
        return self._chunk(chunk).batch(place)

    def split_checksum(self, done: int) -> int | None:
        """Covers the chunk of the latest batch, which is split already."""
        if not 0 < done <= len(self):
            return None
        chunk = self._chunks(done)[-1]
        if chunk not in self._checksums:
            batches = self._chunk(chunk)
            self._checksums[chunk] = checksum(batches.rows, batches.sizes)
        return self._checksums[chunk]

    def head(self, count: int) -> Batches:
        chunks = self._chunks(min(count, len(self)))
        parts = [
            self._split(at, min(_BULK_CHUNKS, len(chunks) - at)) for at in chunks[::_BULK_CHUNKS]
        ]
        return Batches.joined(parts).head(count)

    @property
    def fillers(self) -> int:
        places = np.diff(np.arange(0, len(self), self.settings.batches_per_step), append=len(self))
        return int(np.maximum(places - np.diff(self.bounds), 0).sum())
