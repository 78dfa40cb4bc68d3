"""The plan of the balanced strategy: steps in a given order, split when they are reached."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .plan import Batches, checksum
from .settings import Settings
from .split import split_steps, steps_fit
from .table import CostTable

_CHUNK_ROWS = 1 << 16  # split at a time, so that the first batch comes soon
_BULK_CHUNKS = 8  # at a time where all are wanted, which saves NumPy's overhead per call


@dataclass(frozen=True, eq=False)
class BalancedPlan:
    """Step k holds `rows[bounds[k]:bounds[k + 1]]`. Splitting one step never affects another."""

    table: CostTable
    settings: Settings
    rows: np.ndarray
    bounds: np.ndarray
    left_out: np.ndarray
    _latest: dict[int, Batches] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, table: CostTable, settings: Settings, layers: list[np.ndarray], left_out: np.ndarray
    ) -> "BalancedPlan":
        """Fill steps from each layer of rows in turn. Only a layer's last step can be short."""
        size = settings.rows_per_step
        spare = [len(layer) % size if settings.drop_last else 0 for layer in layers]
        parts = [np.split(x, [len(x) - n]) for x, n in zip(layers, spare, strict=True)]
        sizes = [np.diff(np.arange(0, len(kept), size), append=len(kept)) for kept, _ in parts]
        return cls(
            table,
            settings,
            np.concatenate([kept for kept, _ in parts]),
            np.cumsum(np.concatenate([[0], *sizes])),
            np.concatenate([left_out, *(dropped for _, dropped in parts)]),
        )

    def __len__(self) -> int:
        return (len(self.bounds) - 1) * self.settings.batches_per_step

    @property
    def _chunk_steps(self) -> int:
        return max(16, _CHUNK_ROWS // self.settings.rows_per_step)

    def _runs(
        self, chunk: int, count: int = 1
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Rows, widths and oversize marks of each run of equally large steps in `count` chunks."""
        bounds = self.bounds[chunk * self._chunk_steps : (chunk + count) * self._chunk_steps + 1]
        sizes = np.diff(bounds)
        edges = [0, *(np.flatnonzero(np.diff(sizes)) + 1), len(sizes)]
        for first, last in zip(edges, edges[1:], strict=False):
            rows = self.rows[bounds[first] : bounds[last]].reshape(last - first, -1)
            yield rows, self.table.widths[rows].astype(np.float64), np.isin(rows, self.table.alone)

    def _split(self, chunk: int, count: int = 1) -> Batches:
        per_step, parts = self.settings.batches_per_step, []
        for rows, widths, alone in self._runs(chunk, count):
            batch_of = split_steps(widths, alone, self.settings)
            rows = np.take_along_axis(rows, np.argsort(batch_of, kind="stable"), axis=1)
            batch_of += per_step * np.arange(len(rows))[:, None]
            sizes = np.bincount(batch_of.ravel(), minlength=len(rows) * per_step)
            parts.append(Batches.in_order(rows.ravel(), sizes, per_step))
        return Batches.joined(parts)

    def _chunks(self, batches: int) -> range:
        return range(math.ceil(batches / (self._chunk_steps * self.settings.batches_per_step)))

    def fits(self) -> bool:
        """Whether every step can be split within the limits."""
        if self.settings.max_tokens is None and not len(self.table.alone):
            return True
        return all(
            steps_fit(widths, alone, self.settings).all()
            for chunk in self._chunks(len(self))
            for _, widths, alone in self._runs(chunk)
        )

    def batch(self, index: int) -> np.ndarray:
        chunk, place = divmod(index, self._chunk_steps * self.settings.batches_per_step)
        if chunk not in self._latest:
            self._latest.clear()
            self._latest[chunk] = self._split(chunk)
        return self._latest[chunk].batch(place)

    def rest(self, done: int) -> np.ndarray:
        per_step = self.settings.batches_per_step
        next_step = math.ceil(done / per_step)
        begun = [self.batch(index) for index in range(done, next_step * per_step)]
        return np.concatenate([*begun, self.rows[self.bounds[next_step] :], self.left_out])

    def head(self, count: int) -> Batches:
        chunks = self._chunks(min(count, len(self)))
        parts = [
            self._split(at, min(_BULK_CHUNKS, len(chunks) - at)) for at in chunks[::_BULK_CHUNKS]
        ]
        return Batches.joined(parts).head(count)

    @property
    def fillers(self) -> int:
        return int(np.maximum(self.settings.batches_per_step - np.diff(self.bounds), 0).sum())

    @cached_property
    def checksum(self) -> int:
        return checksum(self.rows, self.bounds)
