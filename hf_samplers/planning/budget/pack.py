"""Batches for padding-free collators, where only the sum of the lengths counts."""

import math

import numpy as np

from ..settings import Settings


def pack(costs: np.ndarray, count: int, settings: Settings) -> np.ndarray | None:
    """Give each row, longest first, to the lightest of `count` batches. None if one overflows.

    The batches end up equally full, and each holds long and short rows.
    """
    batch_of = np.empty(len(costs), np.int32)
    loads, sizes = np.zeros(count), np.zeros(count, np.int64)
    done = 0
    while done < len(costs):
        # One round serves every batch that would get a row before the lightest gets a second.
        takers = np.flatnonzero((loads < loads.min() + costs[done]) | (loads == loads.min()))
        takers = takers[np.argsort(loads[takers], kind="stable")][: len(costs) - done]
        after = loads[takers] + costs[done : done + len(takers)]
        fits = (after <= settings.budget) & np.isfinite(after)
        served = len(takers) if fits.all() else int(np.argmin(fits))
        if served == 0:
            return None
        takers = takers[:served]
        batch_of[done : done + served] = takers
        sizes[takers] += 1
        loads[takers] = np.where(sizes[takers] < settings.most_rows, after[:served], np.inf)
        done += served
    return batch_of


def pack_tightly(costs: np.ndarray, settings: Settings) -> np.ndarray:
    """Pack into about as few batches as `pack` can."""
    least = max(np.cumsum(costs)[-1] / settings.budget, len(costs) / settings.most_rows)
    count = min(math.ceil(least), len(costs))
    failed, stride = count - 1, max(1, count // 200)
    close_enough = stride
    while (best := pack(costs, count, settings)) is None:
        failed = count
        count = min(count + stride, len(costs))
        stride = stride * 2
    while count - failed > close_enough:
        middle = (failed + count) // 2
        if (tighter := pack(costs, middle, settings)) is None:
            failed = middle
        else:
            best, count = tighter, middle
    return best
