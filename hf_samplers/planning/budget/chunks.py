"""Cut very many length buckets, as several columns make them, without a loop over the buckets."""

from collections.abc import Callable

import numpy as np

from ..cost import total
from ..settings import Settings
from .cut import splice

_MANY_BUCKETS = 1 << 15
# A chunk ends in a batch that is half empty on average, so this adds 0.2% to the batches.
_BATCHES_PER_CHUNK = 256
_MOST_CUTS = 12


def are_many(maxima: np.ndarray, counts: np.ndarray, settings: Settings) -> bool:
    """Planner 1 has only the loop."""
    is_offered = settings.planner > 1 and maxima.shape[1] > 1
    return is_offered and int(np.count_nonzero(counts)) > _MANY_BUCKETS


def cut_in_chunks(
    maxima: np.ndarray, counts: np.ndarray, settings: Settings, aim: float = np.inf, least: int = 1
) -> np.ndarray:
    """As `cut_buckets`, on stretches of the rows that are cut side by side."""
    if not counts.all():
        maxima, counts = maxima[counts > 0], counts[counts > 0]
    ends = np.cumsum(counts)
    if min(aim, settings.budget) == np.inf:
        return np.append(np.arange(0, ends[-1], settings.most_rows), ends[-1])

    def capacity(width: np.ndarray) -> np.ndarray:
        rows = np.minimum(np.maximum(aim / width + 0.5, least), settings.most_rows)
        if settings.max_tokens:
            rows = np.minimum(rows, np.floor(settings.max_tokens / width))
            rows -= rows.astype(np.int64) * width > settings.max_tokens  # if the division rounds up
        return np.maximum(rows, 1).astype(np.int64)

    batches = np.cumsum(counts / capacity(total(maxima)))
    start, stop = _chunks(batches, ends, settings.most_rows)
    # Each chunk's open batch begins at `start`, has the widths `top`, and takes bucket `at` next.
    at, top = np.searchsorted(ends, start, "right"), np.zeros((len(start), maxima.shape[1]))
    span = np.arange(min(int(len(counts) / batches[-1]) + 2, len(counts)))[:, None]
    bounds = [np.zeros(1, np.int64)]
    while len(start):
        ahead, chunk = np.minimum(at + span, len(counts) - 1), np.arange(len(start))
        widest = maxima.take(ahead, axis=0)
        np.maximum(widest[0], top, out=widest[0])
        widest = np.maximum.accumulate(widest)
        reach = np.minimum(start + capacity(total(widest)), stop)
        closes = (reach < ends[ahead]) | (stop == ends[ahead]) & (reach == stop)
        first, closed = closes.argmax(axis=0), closes.any(axis=0)
        last = ahead[first, chunk]
        start = np.where(closed, np.maximum(reach[first, chunk], ends[last] - counts[last]), start)
        at, top = np.where(closed, last, at + len(span)), widest[-1] * ~closed[:, None]
        bounds.append(start[closed])
        if not (going := start < stop).all():
            start = start[going]
            stop = stop[going]
            at = at[going]
            top = top[going]
    return np.sort(np.concatenate(bounds))


def cut_finer_roughly(
    cut: Callable[[float], np.ndarray], coarse: np.ndarray, count: int, aim: float
) -> np.ndarray:
    """As `cut_finer`, in fewer cuts: among so many batches, it matters little which are smaller."""
    fine = coarse
    for _ in range(_MOST_CUTS):
        if len(fine) - 1 >= count:
            break
        coarse, aim = fine, aim * 0.6
        fine = cut(aim)
    return splice(fine if len(fine) > count else np.arange(fine[-1] + 1), coarse, count)


def _chunks(batches: np.ndarray, ends: np.ndarray, most_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's first row and its end, from the batches and rows up to each bucket's end."""
    marks = np.arange(_BATCHES_PER_CHUNK, batches[-1], _BATCHES_PER_CHUNK)
    edges = ends[np.searchsorted(batches, marks)]
    # Where only the rows limit a batch, every chunk but the last then ends in a full one.
    if len(edges) and most_rows * len(edges) <= edges[-1]:
        edges = edges - edges % most_rows
    edges = np.unique(np.concatenate([[0], edges]))
    edges = np.append(edges[edges < ends[-1]], ends[-1])
    return edges[:-1], edges[1:]


def shuffle_at_once(
    order: np.ndarray, counts: np.ndarray, rng: np.random.RandomState
) -> np.ndarray:
    """Shuffle each bucket's stretch of `order`."""
    # One plain sort, of keys that hold the bucket, then random bits, then the place.
    place_bits, below_bucket = len(order).bit_length(), 63 - len(counts).bit_length()
    keys = rng.randint(1 << below_bucket, size=len(order), dtype=np.int64)
    keys &= -1 << place_bits
    keys |= np.arange(len(order))
    keys |= np.repeat(np.arange(len(counts), dtype=np.int64) << below_bucket, counts)
    keys.sort()
    return order.take(keys & ((1 << place_bits) - 1))
