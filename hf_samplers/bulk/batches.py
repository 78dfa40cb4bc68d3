"""Cut the rows that are due into batches, assign them to ranks, and collate one rank's share."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..batch import batch_rows, select_rows
from ..data.tables import fetch_rows
from ..lengths.units import LENGTH, TOKENS
from ..planning.budget.cut import cut_sequence
from ..planning.cost import batch_costs
from .collating import Masks, TolerantCollator, find_masks, sequences_in
from .rows import MeasuredData, in_workers

LEAST_BATCHES = 8  # for each of several ranks, so that one batch more makes little difference


@dataclass(frozen=True)
class CollatedRows:
    rows: np.ndarray
    inputs: Any
    masks: Masks


@dataclass(frozen=True)
class BatchSource:
    data: MeasuredData
    collate: TolerantCollator

    def batches(self, due: np.ndarray, rank: int, workers: int) -> Iterator[CollatedRows]:
        rows, spans = self._planned(due, rank)
        return chain.from_iterable(in_workers(partial(self._fetch_span, rows), spans, workers))

    def _planned(self, due: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows in order, and the start and the stop there of each of this rank's batches.

        The longest rows go first, so that a budget beyond the memory fails at once.
        """
        table, ranks = self.data.table, self.data.table.settings.num_replicas
        rows = due[np.argsort(-table.costs[due], kind="stable")]
        widths = table.widths[rows]
        aim = widths.sum() / (ranks * LEAST_BATCHES) if ranks > 1 else math.inf
        bounds = _with_two_widths(cut_sequence(widths, table.settings, aim), widths)
        costs, _ = batch_costs(widths, bounds, table.settings.cost)
        return rows, own_spans(np.column_stack([bounds[:-1], bounds[1:]]), costs, ranks, rank)

    def _fetch_span(self, rows: np.ndarray, span: np.ndarray) -> list[CollatedRows]:
        return self._fetch(rows[slice(*span)])

    def _fetch(self, numbers: np.ndarray) -> list[CollatedRows]:
        """One batch, or several if the collator makes more of the rows than their lengths say."""
        batch, settings = self._collated(numbers), self.data.table.settings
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
        return [batch for piece in pieces for batch in self._fetch(piece)]

    def _collated(self, numbers: np.ndarray) -> CollatedRows:
        lengths = self.data.table.lengths[numbers]
        # Empty rows are collated beside another, which gives them a width.
        filler = [] if lengths[:, 0].any() else [self.data.table.filler]
        rows = fetch_rows(self.data.dataset, filler + numbers.tolist())
        inputs = self.collate(rows, uneven=bool((lengths != lengths[0]).any()))
        if filler:
            rows = rows[1:]
            if batch_rows(inputs):
                inputs = select_rows(inputs, range(1, len(rows) + 1))
            else:
                inputs = self.collate(rows, uneven=False)
        return CollatedRows(numbers, inputs, find_masks(inputs, rows, self.data.columns))

    def _cost(self, inputs: Any) -> int:
        """As far as the batch shows it. Seconds and frames can't be read from a shape."""
        tensors = sequences_in(inputs)
        names = [TOKENS] if self.data.columns in ([], [LENGTH]) else self.data.columns
        shapes = [tensors[name].shape for name in names if name in tensors]
        return sum(math.prod(shape) for shape in shapes if len(shape) == 2)


def _with_two_widths(bounds: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Only batches of different widths tell an output per token from a vector of that size."""
    for column in widths.T:
        if (np.maximum.reduceat(column, bounds[:-1]) == column.max()).all() and np.ptp(column):
            shortest = len(column) - 1 - np.argmin(column[::-1])
            bounds = np.union1d(bounds, [shortest, shortest + 1])
    return bounds


def own_spans(spans: np.ndarray, costs: np.ndarray, ranks: int, rank: int) -> np.ndarray:
    """Each batch goes to the rank with the least work so far."""
    loads, owners = [(0.0, one) for one in range(ranks)], np.empty(len(costs), np.int32)
    for batch, cost in enumerate(costs):
        load, owners[batch] = loads[0]
        heapq.heapreplace(loads, (load + cost, loads[0][1]))
    return spans[owners == rank]
