"""Which of the rows that are still due make a batch, and which rank runs it."""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from ..planning.budget.cut import cut_sequence
from ..planning.cost import batch_costs
from ..planning.table import CostTable

_LEAST_BATCHES = 8  # for each of several ranks, so that one batch more makes little difference


@dataclass(frozen=True)
class Share:
    """One rank's batches."""

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, batch: int) -> np.ndarray:
        return self.rows[self.starts[batch] : self.stops[batch]]


def plan_share(table: CostTable, due: np.ndarray, rank: int) -> Share:
    """The longest rows go first, so that a budget beyond the memory fails at once."""
    settings, ranks = table.settings, table.settings.num_replicas
    rows = due[np.argsort(-table.costs[due], kind="stable")]
    widths = table.widths[rows]
    aim = widths.sum() / (ranks * _LEAST_BATCHES) if ranks > 1 else math.inf
    bounds = _with_two_widths(cut_sequence(widths, settings, aim), widths)
    costs, _ = batch_costs(widths, bounds, settings.cost)
    own = _deal(costs, ranks) == rank
    return Share(rows, bounds[:-1][own], bounds[1:][own])


def _with_two_widths(bounds: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Only batches of different widths tell an output per token from a vector of that size."""
    for column in widths.T:
        if (np.maximum.reduceat(column, bounds[:-1]) == column.max()).all() and np.ptp(column):
            shortest = len(column) - 1 - np.argmin(column[::-1])
            bounds = np.union1d(bounds, [shortest, shortest + 1])
    return bounds


def _deal(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Each batch goes to the rank with the least work so far."""
    loads, owners = [(0.0, rank) for rank in range(ranks)], np.empty(len(costs), np.int32)
    for batch, cost in enumerate(costs):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        owners[batch] = rank
    return owners
