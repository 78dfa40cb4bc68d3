"""Which rows an epoch holds."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from ..settings import MAX_ROWS, Settings, without_mixture
from ..table import CostTable
from .mixture import Mixture, Sources

_DRAWS_PER_STRATUM = 16


def check_weights(weights: Any, rows: int) -> np.ndarray:
    array = np.asarray(weights)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"weights must be numbers, not {array.dtype} values.")
    if array.shape != (rows,):
        raise ValueError(f"weights has shape {array.shape}. Give one for each of the {rows} rows.")
    bad = np.flatnonzero(~np.isfinite(array) | (array < 0))
    if len(bad):
        raise ValueError(
            f"weights must be finite and not negative, but row {bad[0]} has {array[bad[0]]}."
        )
    return array.astype(np.float64)


def _positive_weights(weights: np.ndarray) -> int:
    if not weights.any():
        raise ValueError("All weights are 0. Give at least one row a positive weight.")
    return int(np.count_nonzero(weights))


def _mixture(
    table: CostTable,
    settings: Settings,
    weights: np.ndarray | None,
    sources: Sources | None,
    count: int,
) -> Mixture:
    if weights is not None:
        raise ValueError(without_mixture("weights"))
    if sources is None:
        raise ValueError("A mixture needs mixture_column, which tells each row's source.")
    if len(sources.ids) != len(table):
        raise ValueError(
            f"mixture_column has {len(sources.ids)} labels. Give one for each of the "
            f"{len(table)} rows."
        )
    if settings.drop_last:
        # Rows that were left out after the draw would bend the shares, so fewer are drawn.
        if settings.strategy == "token_budget" or len(table.alone):
            raise ValueError(
                "drop_last would bend a mixture's shares, where lengths decide how many rows fill "
                "a step. Turn drop_last off: the steps are whole without it."
            )
        count = count - count % settings.tail_rows or count
    return Mixture(table, settings, sources, count)


class Draw:
    """Draws an epoch's rows, and parts them into layers that hold a row's copies apart."""

    def __init__(
        self,
        table: CostTable,
        settings: Settings,
        weights: np.ndarray | None,
        sources: Sources | None = None,
    ) -> None:
        self.table = table
        self.settings = settings
        self.weights = weights
        candidates = len(table) - len(table.dropped)
        if candidates == 0:
            raise ValueError(f"No row is left: {table.describe_oversize()}. Raise the limit.")
        self.count = settings.num_samples or candidates
        self.mixture: Mixture | None = None
        if settings.mixes:
            self.mixture = _mixture(table, settings, weights, sources, self.count)
            self.count = self.mixture.count
        self.replacement = settings.mixes or settings.replacement
        if self.replacement is None:
            self.replacement = weights is not None or self.count > candidates
        self.takes_all = weights is None and not self.replacement and self.count == candidates
        if weights is not None:
            candidates = _positive_weights(weights[table.kept])
        if not self.replacement:
            self.count = settings.num_samples or candidates
            if self.count > candidates:
                raise ValueError(
                    f"num_samples={self.count} rows can't be drawn from {candidates} without "
                    "replacement. Lower num_samples, or set replacement=True."
                )
        self.copies = round(self.count * settings.repeats)
        if self.copies > MAX_ROWS:
            raise ValueError(
                f"An epoch of {self.copies:,} rows is over the limit of {MAX_ROWS:,}. "
                "Lower num_samples or repeats."
            )

    @property
    def layer_count(self) -> int:
        return math.ceil(self.copies / self.count)

    @property
    def layer_sizes(self) -> list[int]:
        layers = self.layer_count
        return [(self.copies + extra) // layers for extra in reversed(range(layers))]

    @property
    def is_fixed(self) -> bool:
        """Whether every layer of every epoch holds the same rows."""
        return self.takes_all and self.copies % self.count == 0

    def layers(self, rows: np.ndarray) -> list[np.ndarray]:
        """Repeat the drawn rows round and round, and cut before any comes round again."""
        if self.copies == len(rows):
            return [rows]
        return np.array_split(np.resize(rows, self.copies), self.layer_count)

    def rows(self, rng: np.random.RandomState) -> np.ndarray:
        """The drawn rows: shuffled, or with `shuffle=False` in the data set's order."""
        rows = self.table.kept if self.takes_all else np.sort(self._sample(rng))
        return rng.permutation(rows) if self.settings.shuffle else rows

    def _sample(self, rng: np.random.RandomState) -> np.ndarray:
        """Lay the rows on a line by length, each as long as its expected count, and pick points.

        Points spread evenly along the line give each row exactly its expected frequency, and
        give every epoch nearly the same lengths, so the number of steps needs little margin.
        """
        if self.mixture is not None:
            return self.mixture.rows(rng)
        rows, _ = self.table.buckets.sort(rng.permutation(np.flatnonzero(self._expected)))
        ends = np.cumsum(self._expected[rows])
        index = np.arange(self.count)
        if self.replacement:
            first = index // _DRAWS_PER_STRATUM * _DRAWS_PER_STRATUM
            width = np.minimum(_DRAWS_PER_STRATUM, self.count - first)
            picks = np.searchsorted(ends, first + width * rng.random_sample(self.count), "right")
            return rows[np.minimum(picks, len(rows) - 1)].astype(np.int32)
        picks = np.searchsorted(ends, index + rng.random_sample(), "right")
        # Rounding in the sums must not let two points fall on one row.
        picks = np.minimum(np.maximum.accumulate(picks - index), len(rows) - self.count) + index
        return rows[picks].astype(np.int32)

    @cached_property
    def _expected(self) -> np.ndarray:
        """How often an epoch draws each row, on average. Without replacement, once at most."""
        weights = np.ones(len(self.table)) if self.weights is None else self.weights.copy()
        weights[self.table.dropped] = 0
        weights /= weights.max()
        if self.replacement:
            return weights * (self.count / np.cumsum(weights)[-1])
        ascending = np.sort(weights)
        # If the k heaviest rows are certain, the others share the remaining draws by weight.
        others = np.cumsum(ascending)[::-1][: self.count]
        factors = (self.count - np.arange(self.count)) / others
        certain = np.argmax(ascending[::-1][: self.count] * factors <= 1 + 1e-12)
        return np.minimum(weights * factors[certain], 1)


def copies_apart(rows: np.ndarray, layers: int) -> list[np.ndarray]:
    """Put equal rows in different layers, keeping the order within each."""
    if layers == 1:
        return [rows]
    layer_of = np.empty(len(rows), np.int64)
    layer_of[np.argsort(rows, kind="stable")] = np.arange(len(rows)) % layers
    return [rows[layer_of == layer] for layer in range(min(layers, len(rows)))]
