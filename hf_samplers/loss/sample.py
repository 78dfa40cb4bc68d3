"""A few of the user's rows, to try things on without anyone noticing."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..base.dry_runs.snapshot import restoring
from ..base.rng import fork_rng
from ..batch import IGNORED, batch_rows, output_rows, pad_and_join, select_rows

SAMPLE_ROWS = 16


@dataclass(frozen=True, eq=False)
class Sample:
    """If the data's longest row is known, it is the first of `rows`."""

    rows: list[Any]
    collate: Callable[[list[Any]], Any]
    batch_size: float = math.inf  # how many of the longest rows a real batch may hold

    @classmethod
    def of_batches(cls, batches: Sequence[Any], sizes: Sequence[int]) -> "Sample | None":
        """From collated batches of `sizes` rows. One that can't be cut stands for a row.

        That is a batch with the patches of all its images in one list, for example.
        """
        if not all(isinstance(batch, Mapping) for batch in batches):
            return None
        if list(map(output_rows, batches)) != list(sizes):
            return cls(list(map(dict, batches[:SAMPLE_ROWS])), _joined, 1)
        rows = []
        for batch, size in zip(batches, sizes, strict=True):
            rows += [select_rows(batch, [row]) for row in range(min(size, SAMPLE_ROWS))]
        return cls(rows[:SAMPLE_ROWS], _joined, max(sizes))

    def collated(self, numbers: Sequence[int]) -> Any:
        with fork_rng(0), restoring(self.collate):
            return self.collate(self._copies(numbers))

    def _copies(self, numbers: Sequence[int]) -> list[Any]:
        """Some collators take keys out of the rows that they are given."""
        return [copy.copy(self.rows[row]) for row in numbers]

    def first_collated(self, *choices: Sequence[int]) -> Any:
        """None if the collator joins none of these, as one that doesn't pad."""
        for numbers in choices:
            with suppress(Exception):  # a broken collator still fails on the first real batch
                return self.collated(numbers)
        return None

    def part(self, numbers: Sequence[int]) -> Any:
        """A batch in which each row is as in every other, though the collator masks at random."""
        if self._drawn is None:
            return self.collated(numbers)
        return select_rows(self._drawn, numbers)

    @cached_property
    def _drawn(self) -> Any:
        first = second = None
        with fork_rng(0), restoring(self.collate), suppress(Exception):
            first, second = (self.collate(self._copies(range(len(self.rows)))) for _ in range(2))
        if not isinstance(first, Mapping) or batch_rows(first) != len(self.rows):
            return None
        pairs = zip(tree_leaves(dict(first)), tree_leaves(dict(second or {})), strict=False)
        return None if all(a.equal(b) for a, b in pairs if torch.is_tensor(a)) else first


def _joined(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Padded on the right."""
    batch = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        parts = [row[name] for row in rows if name in row]
        batch[name] = pad_and_join(parts, IGNORED if "labels" in name else 0)
    return batch
