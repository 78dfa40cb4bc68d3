"""Fetch and collate a rank's batches, none of them above the budget."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..batch import select_rows
from ..data.tables import fetch_rows
from ..lengths.units import LENGTH, TOKENS
from ..planning.table import CostTable
from .collating import Narrowing
from .masks import Masks, find_masks, sequences_in
from .plan import Share


@dataclass(frozen=True)
class Batch:
    rows: np.ndarray
    inputs: Any
    masks: Masks


@dataclass(frozen=True)
class Fetcher:
    dataset: Any
    table: CostTable
    columns: list[str]  # that the lengths came from
    collate: Narrowing

    def batches(self, share: Share, workers: int) -> Iterator[Batch]:
        loader: Any = DataLoader(
            share,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=self.fetch,  # type: ignore[arg-type]
            num_workers=workers,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        return chain.from_iterable(loader)

    def fetch(self, numbers: np.ndarray) -> list[Batch]:
        """One batch, or several if the collator makes more of the rows than their lengths say."""
        batch, settings = self._collated(numbers), self.table.settings
        cost = self._cost(batch.inputs)
        if cost <= settings.budget or (len(numbers) == 1 and settings.oversize == "alone"):
            return [batch]
        if len(numbers) == 1:
            raise ValueError(
                f"The collator makes {cost} tokens of row {numbers[0]} alone, which exceeds "
                f"max_tokens={settings.budget:.15g}. Raise max_tokens, have it pad less, or pass "
                'oversize="alone".'
            )
        fitting = max(1, int(settings.budget * len(numbers) // cost))
        pieces = np.array_split(numbers, math.ceil(len(numbers) / fitting))
        return [batch for piece in pieces for batch in self.fetch(piece)]

    def _collated(self, numbers: np.ndarray) -> Batch:
        lengths = self.table.lengths[numbers]
        # Empty rows are collated beside another, which gives them a width.
        guide = [] if lengths[:, 0].any() else [self.table.filler]
        rows = fetch_rows(self.dataset, guide + numbers.tolist())
        inputs = self.collate(rows, uneven=bool((lengths != lengths[0]).any()))
        if guide:
            rows = rows[1:]
            if isinstance(inputs, Mapping):
                inputs = select_rows(inputs, range(1, len(rows) + 1))
            else:
                inputs = self.collate(rows, uneven=False)
        return Batch(numbers, inputs, find_masks(inputs, rows, self.columns))

    def _cost(self, inputs: Any) -> int:
        """As far as the batch shows it. Seconds and frames can't be read from a shape."""
        tensors = sequences_in(inputs)
        names = [TOKENS] if self.columns in ([], [LENGTH]) else self.columns
        shapes = [tensors[name].shape for name in names if name in tensors]
        return sum(math.prod(shape) for shape in shapes if len(shape) == 2)
