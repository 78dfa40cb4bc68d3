"""Where batches end. A cut is an array of bounds: batch i is rows `cut[i]` to `cut[i + 1]`."""

import math
from collections.abc import Callable

import numpy as np

from ..cost import by_kind, total
from ..settings import Settings

_CHUNK = 1 << 15


def cut_evenly(rows: int, count: int) -> np.ndarray:
    """`count` batches that differ by one row at most, the larger ones first."""
    index = np.arange(count + 1)
    return index * (rows // count) + np.minimum(index, rows % count)


def cut_buckets(
    maxima: np.ndarray,
    counts: np.ndarray,
    settings: Settings,
    aim: float = math.inf,
    least: int = 1,
) -> np.ndarray:
    """Fill batches bucket by bucket, each as near to the cost `aim` as the limits allow.

    The cut holds for any rows of those buckets, and takes time by buckets, not by rows.
    """
    budget, most_rows = settings.budget, settings.most_rows

    def capacity(width: float) -> int:
        fits = most_rows if budget == math.inf else budget // width
        return max(1, int(min(most_rows, fits, max(least, aim / width + 0.5))))

    runs: list[tuple[int, int]] = []  # rows in a batch, and how many such batches
    open_rows, open_top = 0, [0.0]
    for top, left in zip(maxima[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True):
        if open_rows:
            open_top = list(map(max, open_top, top))
            room = max(0, capacity(math.fsum(open_top)) - open_rows)
            if room >= left:
                open_rows += left
                continue
            runs.append((open_rows + room, 1))
            left -= room
        size = capacity(math.fsum(top))
        runs.append((size, left // size))
        open_rows, open_top = left % size, top
    runs.append((open_rows, int(open_rows > 0)))
    sizes, times = np.array(runs).T
    return np.concatenate([[0], np.cumsum(np.repeat(sizes, times))])


def cut_sequence(widths: np.ndarray, settings: Settings, aim: float = math.inf) -> np.ndarray:
    """Fill batches up to the cost `aim` with rows in the order given, whatever their widths."""
    pieces = []
    start = 0
    span = _CHUNK
    while start < len(widths):
        part = widths[start : start + span].astype(np.float64)
        starts = _follow(_reach(part, min(aim, settings.budget), settings))
        if start + span >= len(widths):
            pieces.append(start + starts)
            break
        # The last batch may go on beyond this chunk, so the next chunk cuts it again.
        pieces.append(start + starts[:-1])
        start += int(starts[-1])
        span *= 1 if len(starts) > 2 else 2
    return np.concatenate([*pieces, np.array([len(widths)])])


def _reach(widths: np.ndarray, limit: float, settings: Settings) -> np.ndarray:
    """For each row, where the largest batch that starts at it ends."""
    index = np.arange(len(widths))
    last = np.minimum(index + settings.most_rows, len(widths))
    if settings.cost == "sum":
        running = np.concatenate([[0], np.cumsum(total(widths))])
        return np.clip(np.searchsorted(running, running[:-1] + limit, "right") - 1, index + 1, last)
    most = min(len(widths), settings.most_rows, limit / total(widths).min())
    sums = None
    if settings.costs_differ:
        widths, summed = by_kind(widths, settings.cost)
        sums = np.concatenate([[0], np.cumsum(total(summed))])
    widest = [widths]  # widest[level][i] is the maximum over the 2**level rows from i on
    while 2 ** len(widest) < most:
        ahead = widest[-1].take(index + 2 ** (len(widest) - 1), axis=0, mode="clip")
        widest.append(np.maximum(widest[-1], ahead))
    ends, top = index + 1, widths
    for level in reversed(range(len(widest))):
        wider = np.maximum(top, widest[level].take(ends, axis=0, mode="clip"))
        further = ends + 2**level
        costs = (further - index) * total(wider)
        if sums is not None:
            costs += sums.take(further, mode="clip") - sums[:-1]
        fits = (further <= last) & (costs <= limit)
        ends, top = np.where(fits, further, ends), np.where(fits[:, None], wider, top)
    return ends


def _follow(ends: np.ndarray) -> np.ndarray:
    """The chain 0, ends[0], ends[ends[0]], ..., found by doubling the jump."""
    jump, chain = np.append(ends, len(ends)), np.zeros(1, np.int64)
    while chain[-1] < len(ends):
        chain, jump = np.concatenate([chain, jump[chain]]), jump[jump]
    return chain[chain < len(ends)]


def cut_finer(
    cut: Callable[[float], np.ndarray], coarse: np.ndarray, count: int, aim: float
) -> np.ndarray:
    """Exactly `count` batches, by lowering `aim`, at which `cut` gives `coarse`."""
    fine, low = np.arange(coarse[-1] + 1), 0.0
    guess = aim * 0.97 * (len(coarse) - 1) / count
    while aim - low > aim / 1000 and len(fine) - 1 > count:
        bounds = cut(guess)
        if len(bounds) - 1 <= count:
            coarse, aim = bounds, guess
        else:
            fine, low = bounds, guess
        guess = (low + aim) / 2
    return splice(fine, coarse, count)


def splice(fine: np.ndarray, coarse: np.ndarray, count: int) -> np.ndarray:
    """Follow the fine cut, then the coarse one, changing over where that makes `count` batches.

    The batch at the seam is part of a coarse one, so it obeys the same limits.
    """
    if len(fine) - 1 <= count:
        return fine
    after = np.searchsorted(coarse, fine[:-1], "right")
    seams = np.flatnonzero(np.arange(len(after)) + len(coarse) - after == count)
    ends = coarse[after[seams]]
    seam = seams[np.argmax((ends - fine[seams]) / (ends - coarse[after[seams] - 1]))]
    return np.concatenate([fine[: seam + 1], coarse[after[seam] :]])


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
