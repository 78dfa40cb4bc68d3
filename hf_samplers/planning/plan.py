"""An epoch as a value."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np


@dataclass(frozen=True, eq=False)
class Shapes:
    """Shape i has `rows[i]` rows, padded to `widths[i]` in each column. Costliest first."""

    rows: np.ndarray
    widths: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def listed(self) -> list[tuple[int, int | tuple[int, ...]]]:
        return [
            (rows, width[0] if len(width) == 1 else tuple(width))
            for rows, width in zip(self.rows.tolist(), self.widths.tolist(), strict=True)
        ]

    def widths_for(self, sizes: np.ndarray, longest: np.ndarray) -> np.ndarray:
        """The cheapest widths for batches of `sizes` rows of up to `longest` in each column."""
        chosen = np.full(len(sizes), -1)
        for index, (rows, width) in enumerate(zip(self.rows, self.widths, strict=True)):
            chosen[(sizes == rows) & (longest <= width).all(axis=1)] = index
        if (chosen < 0).any():
            batch = np.argmin(chosen)
            raise ValueError(
                f"A batch of {sizes[batch]} rows of up to {longest[batch].tolist()} has none of "
                f"the shapes {self.listed()}. Pass a batch of this sampler's current epoch."
            )
        return self.widths[chosen]


class Plan(Protocol):
    """Batch i is for rank `i % num_replicas`. An empty batch is a filler."""

    def __len__(self) -> int: ...

    def batch(self, index: int) -> np.ndarray: ...

    def rest(self, done: int) -> np.ndarray:
        """The rows of the epoch that the first `done` batches don't hold."""

    def head(self, count: int) -> "Batches":
        """The first `count` batches."""

    @property
    def fillers(self) -> int: ...

    @property
    def checksum(self) -> int:
        """Stands for the rows of each step, whichever ranks run them."""

    def split_checksum(self, done: int) -> int | None:
        """Stands for how the steps around batch `done` are split, where that is searched for."""


@dataclass(frozen=True, eq=False)
class Batches:
    """A plan held in arrays. Batch i is the `sizes[i]` rows from `rows[starts[i]]` on."""

    rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    per_step: int
    left_out: np.ndarray
    shapes: Shapes | None = None  # that the batches are padded to

    @classmethod
    def in_order(cls, rows: np.ndarray, sizes: np.ndarray, per_step: int) -> "Batches":
        return cls(rows, np.cumsum(sizes) - sizes, sizes, per_step, rows[:0])

    @classmethod
    def joined(cls, parts: Sequence["Batches"]) -> "Batches":
        if len(parts) == 1:
            return parts[0]
        offsets = np.cumsum([0] + [len(part.rows) for part in parts])
        return cls(
            np.concatenate([part.rows for part in parts]),
            np.concatenate([part.starts + at for part, at in zip(parts, offsets, strict=False)]),
            np.concatenate([part.sizes for part in parts]),
            parts[0].per_step,
            np.concatenate([part.left_out for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def batch(self, index: int) -> np.ndarray:
        return self.rows[self.starts[index] : self.starts[index] + self.sizes[index]]

    def rest(self, done: int) -> np.ndarray:
        order = np.argsort(self.starts, kind="stable")
        due = np.repeat(order >= done, self.sizes[order])
        return np.concatenate([self.rows[due], self.left_out])

    def head(self, count: int) -> "Batches":
        """The first `count` batches, with their rows laid out in that order."""
        starts, sizes = self.starts[:count], self.sizes[:count]
        places = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return replace(
            Batches.in_order(self.rows[places], sizes, self.per_step), shapes=self.shapes
        )

    @property
    def fillers(self) -> int:
        return int(np.count_nonzero(self.sizes == 0))

    @cached_property
    def checksum(self) -> int:
        return checksum(self.rows, np.sort(self.starts.reshape(-1, self.per_step)))

    def split_checksum(self, done: int) -> int | None:
        return None


def checksum(*arrays: np.ndarray) -> int:
    result = 0
    for array in arrays:
        result = zlib.crc32(np.ascontiguousarray(array, "<i4").ravel().data, result)
    return result
