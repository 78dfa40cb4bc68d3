"""The batches within a budget that need the most memory."""

import numpy as np

from ..cost import by_kind
from ..settings import Settings
from ..table import CostTable


def worst_batches(
    table: CostTable, settings: Settings, budget: float
) -> list[tuple[list[int], float]]:
    """The rows and the cost of each: copies of the longest row, and the shortest rows."""
    rows = np.setdiff1d(table.kept, table.oversize)
    rows = rows[np.argsort(table.costs[rows], kind="stable")]
    longest, most = int(rows[-1]), min(len(rows), settings.most_rows)
    copies = int(np.clip(budget // table.costs[longest], 1, most))
    batches = [([longest] * copies, float(copies * table.costs[longest]))]
    # Where only real tokens count, one long row can widen a batch of many short ones.
    starts = [rows[:0]] if settings.cost == "padded" else [rows[:0], rows[-1:]]
    for start in starts:
        chosen = np.concatenate([start, rows[:most]])[:most]
        padded, summed = by_kind(table.widths[chosen].astype(np.float64), settings.cost)
        costs = np.maximum.accumulate(padded).sum(axis=1) * np.arange(1, len(chosen) + 1)
        costs += np.cumsum(summed.sum(axis=1))
        count = max(1, int(np.searchsorted(costs, budget, "right")))
        batches.append((chosen[:count].tolist(), float(costs[count - 1])))
    return batches
