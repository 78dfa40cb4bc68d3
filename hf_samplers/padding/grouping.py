"""Cut rows, sorted from the longest down, into groups that each cost as their first row does."""

from itertools import pairwise

import numpy as np


def cheapest_cut(costs: np.ndarray, fixed: float) -> list[slice]:
    """The groups with the least total cost, where each group also costs `fixed`."""
    if np.isinf(fixed):
        return [slice(0, len(costs))]
    # Parting rows of one cost never pays.
    edges = np.append(np.flatnonzero(np.diff(costs, prepend=-1)), len(costs))
    firsts = costs[edges[:-1]].astype(float)
    best = np.zeros(len(edges))
    start = np.zeros(len(edges), dtype=int)
    for end in range(1, len(edges)):
        totals = best[:end] + (edges[end] - edges[:end]) * firsts[:end] + fixed
        start[end] = totals.argmin()
        best[end] = totals[start[end]]
    chosen = [len(edges) - 1]
    while chosen[-1]:
        chosen.append(start[chosen[-1]])
    return [slice(start, end) for start, end in pairwise(edges[chosen[::-1]].tolist())]
