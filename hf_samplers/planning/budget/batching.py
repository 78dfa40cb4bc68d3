"""Three ways to make batches of a set of rows: by bucket, by packing, and within windows."""

import math
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from ..buckets import shuffle_within
from ..cost import total
from ..settings import Settings
from ..table import CostTable
from .chunks import are_many, cut_finer_roughly, cut_in_chunks, shuffle_at_once
from .cut import cut_buckets, cut_evenly, cut_finer, cut_sequence, pack, pack_tightly, splice


class Batching(Protocol):
    @property
    def fewest(self) -> int:
        """The fewest batches that hold the rows."""

    def batches(self, count: int, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """The rows in order, and their cut into `count` batches: from `fewest` to one per row."""


class _ByBucket:
    """Batch shapes come from the bucket sizes alone, so they are cut once and refilled."""

    def __init__(self, table: CostTable, rows: np.ndarray | None, settings: Settings) -> None:
        self.settings = settings
        self.maxima = table.buckets.maxima
        self.order, self.counts = table.buckets.sort(rows)
        if not settings.shuffle and self.maxima.shape[1] == 1:
            self.order = self.order[np.argsort(-table.costs[self.order], kind="stable")]
        many = are_many(self.maxima, self.counts, settings)
        self._shuffle = shuffle_at_once if many else shuffle_within
        self._cut = partial(
            cut_in_chunks if many else cut_buckets, self.maxima, self.counts, settings
        )
        self._finer = cut_finer_roughly if many else cut_finer
        self._shapes: dict[int, tuple[np.ndarray | slice, np.ndarray]] = {}

    def _shape(self, count: int) -> tuple[np.ndarray | slice, np.ndarray]:
        """Which places of the bucket order make up the batches, and their cut."""
        raise NotImplementedError

    def batches(self, count: int, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        if count not in self._shapes:
            self._shapes[count] = self._shape(count)
        places, bounds = self._shapes[count]
        rows = self._shuffle(self.order, self.counts, rng) if self.settings.shuffle else self.order
        return rows[places], bounds


class Grouped(_ByBucket):
    """Rows of like length share a batch."""

    @cached_property
    def _coarse(self) -> np.ndarray:
        return self._cut()

    @property
    def fewest(self) -> int:
        return len(self._coarse) - 1

    def _shape(self, count: int) -> tuple[np.ndarray | slice, np.ndarray]:
        settings = self.settings
        full = total(self.maxima[self.counts > 0]).max() * settings.most_rows
        if settings.max_tokens is None and settings.num_replicas == 1:
            # No rank waits for another, so nothing is gained by uneven row counts.
            return slice(None), cut_evenly(len(self.order), count)
        # The spare places go to the batches of long rows, which the other ranks wait for.
        least = 1 if settings.max_tokens else len(self.order) * 3 // (count * 4)
        cut = partial(self._cut, least=least)
        bounds = self._finer(cut, self._coarse, count, min(settings.budget, full))
        return slice(None), self._without_runt(bounds)

    def _without_runt(self, bounds: np.ndarray) -> np.ndarray:
        """Let the last batch, which got what was left, share with the one before it."""
        if len(bounds) < 3:
            return bounds
        middle = (bounds[-3] + bounds[-1] + 1) // 2
        first = np.searchsorted(np.cumsum(self.counts), middle, "right")
        width = total(self.maxima[first:][self.counts[first:] > 0].max(axis=0))
        if middle < bounds[-2] and (bounds[-1] - middle) * width <= self.settings.budget:
            return np.concatenate([bounds[:-2], [middle, bounds[-1]]])
        return bounds


class Packed(_ByBucket):
    """Nothing is padded, so each batch takes rows of every length."""

    @cached_property
    def _costs(self) -> np.ndarray:
        return np.repeat(self.maxima[:, 0], self.counts)

    @cached_property
    def _tightest(self) -> np.ndarray:
        return pack_tightly(self._costs, self.settings)

    @property
    def fewest(self) -> int:
        return int(self._tightest.max()) + 1

    def _shape(self, count: int) -> tuple[np.ndarray | slice, np.ndarray]:
        batch_of = pack(self._costs, count, self.settings) if count > self.fewest else None
        if batch_of is None:
            batch_of = self._tightest
        bounds = np.concatenate([[0], np.cumsum(np.bincount(batch_of))])
        places = np.argsort(batch_of, kind="stable").astype(np.int32)
        return places, splice(np.arange(len(places) + 1), bounds, count)


class Windowed:
    """Rows keep their order, but for sorting within each run of `window` rows."""

    def __init__(self, table: CostTable, rows: np.ndarray, settings: Settings, window: int) -> None:
        self.settings = settings
        self.rows = rows
        if window > 1 and settings.cost != "sum":
            self.rows = _sort_windows(rows, table.buckets.ids[rows], window)
        self._cut = partial(cut_sequence, table.widths[self.rows], settings)

    @cached_property
    def _coarse(self) -> np.ndarray:
        return self._cut()

    @property
    def fewest(self) -> int:
        if self.settings.max_tokens is None:
            return math.ceil(len(self.rows) / self.settings.most_rows)
        return len(self._coarse) - 1

    def batches(self, count: int, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        if self.settings.max_tokens is None:
            return self.rows, cut_evenly(len(self.rows), count)
        return self.rows, cut_finer(self._cut, self._coarse, count, self.settings.budget)


def _sort_windows(rows: np.ndarray, ids: np.ndarray, window: int) -> np.ndarray:
    """Sort down and up in turn, so that a batch across two windows holds like lengths too."""
    windows = math.ceil(len(rows) / window)
    keys = np.resize(ids, (windows, window))
    keys[1::2] = ids.max() - keys[1::2]
    order = np.argsort(keys, axis=1, kind="stable") + window * np.arange(windows)[:, None]
    return rows[order[order < len(rows)]]
