"""The rows of a data set as the planner sees them: priced, and sorted out by the limits."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..base.validation import check_int
from . import cost
from .buckets import Buckets, to_buckets
from .settings import MAX_ROWS, Settings


@dataclass(frozen=True)
class UnknownLengths:
    """Stands for the lengths of `rows` rows that nobody has measured. The random strategy's own."""

    rows: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", check_int("The number of rows", self.rows, most=MAX_ROWS))


class CostTable:
    """Depends on neither the ranks nor the epoch. Raises for oversize rows if asked to."""

    def __init__(self, lengths: np.ndarray | UnknownLengths, settings: Settings) -> None:
        self.settings, self.source = settings, lengths
        self.has_lengths = not isinstance(lengths, UnknownLengths)
        if isinstance(lengths, UnknownLengths):
            self.lengths = self.widths = np.ones((lengths.rows, 1), np.int16)
        else:
            self.lengths = lengths if lengths.ndim == 2 else lengths[:, None]
            self.widths = cost.widths(self.lengths, settings)
            self.widths = _without_zeros(self.widths, settings)
        self.costs = cost.total(self.widths)
        self.oversize = self._oversize() if self.has_lengths else np.zeros(0, np.int32)
        if len(self.oversize) and settings.oversize == "error":
            raise ValueError(
                f"{self.describe_oversize()}. Raise the limit, truncate the rows, or set oversize "
                'to "drop" (leave them out) or "alone" (run each in a batch of its own).'
            )
        none = self.oversize[:0]
        self.dropped = self.oversize if settings.oversize == "drop" else none
        self.alone = self.oversize if settings.oversize == "alone" else none

    def __len__(self) -> int:
        return len(self.lengths)

    def _oversize(self) -> np.ndarray:
        over = self.costs > self.settings.budget
        if self.settings.max_row_length is not None:
            lengths = cost.scaled(self.lengths, self.settings)
            over |= (lengths > self.settings.max_row_length).any(axis=1)
        return np.flatnonzero(over).astype(np.int32)

    def describe_oversize(self) -> str:
        row = self.oversize[np.argmax(self.costs[self.oversize])]
        limits = {"the budget of": self.settings.max_tokens}
        limits["max_row_length of"] = self.settings.max_row_length
        limit = " or ".join(f"{name} {value:.15g}" for name, value in limits.items() if value)
        length = " + ".join(f"{value:.15g}" for value in self.lengths[row])
        price = f"{self.costs[row]:.15g}"
        return (
            f"{len(self.oversize)} of {len(self)} rows exceed {limit}; the longest is row {row}, "
            f"of length {length}" + ("" if price == length else f", which costs {price}")
        )

    @cached_property
    def kept(self) -> np.ndarray:
        return np.delete(np.arange(len(self), dtype=np.int32), self.dropped)

    @cached_property
    def widest(self) -> float:
        """The most that one more row can cost a batch."""
        return math.fsum(np.delete(self.widths, self.oversize, axis=0).max(axis=0, initial=0))

    @cached_property
    def filler(self) -> int:
        """The shortest row that is not empty, for a rank that has nothing else to run."""
        costs = self.costs[self.kept]
        empty = (self.lengths[self.kept] == 0).any(axis=1)
        return int(self.kept[np.argmin(np.where(empty, np.inf, costs))])

    @cached_property
    def buckets(self) -> Buckets:
        settings, widths = self.settings, self.widths
        if settings.cost == "sum":
            widths = self.costs[:, None]
        elif settings.costs_differ:  # only padding is saved by putting like rows together
            widths, _ = cost.by_kind(widths, settings.cost)
        if len(self.oversize):
            # These never share a batch, so they must not raise a bucket's maximum.
            widths = widths.copy()
            widths[self.oversize] = widths.min(axis=0)
        batches = 1.0
        if widths.shape[1] > 1:
            rows = min(len(self), settings.sort_window or len(self))
            mean = np.cumsum(cost.total(widths))[-1] / len(self)
            batches = rows * max(mean / settings.budget, 1 / settings.most_rows)
        return to_buckets(widths, settings.length_tolerance, batches)


def _without_zeros(widths: np.ndarray, settings: Settings) -> np.ndarray:
    """An empty row still takes a place in its batch: price it as the smallest unit."""
    counted = cost.by_kind(widths, settings.cost)[0] if settings.costs_differ else widths
    if counted.min() > 0:
        return widths
    unit = min(1, widths[widths > 0].min(initial=1))
    # Beside a padded column, one that adds up may be empty: a row of text without an image.
    may_be_empty = np.array(settings.cost) == "sum" if settings.costs_differ else False
    return np.where((widths > 0) | may_be_empty, widths, unit).astype(widths.dtype)
