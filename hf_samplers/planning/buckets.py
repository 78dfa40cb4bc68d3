"""Length buckets: groups of rows so alike that any one can take another's place."""

import math
from dataclasses import dataclass

import numpy as np

_SMALL = 1 << 16
_FINEST_TOLERANCE = 1e-4
_CHUNK = 1 << 18


@dataclass(frozen=True, eq=False)
class Buckets:
    """`ids[row]` is the row's bucket. Neighbours are alike, and bucket 0 is the longest."""

    ids: np.ndarray
    maxima: np.ndarray  # (buckets, K): the largest width in each bucket and column

    def sort(self, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Counting-sort `rows` (None: all of them) by bucket. Returns them and the bucket sizes."""
        ids = self.ids if rows is None else self.ids[rows]
        if ids.itemsize > 2:
            # NumPy's stable sort is quick only up to 16 bits. Distinct keys need no stable one.
            keys = np.sort(ids.astype(np.int64) << 32 | np.arange(len(ids)))
            places = (keys & 0xFFFFFFFF).astype(np.int32)
            counts = np.bincount(keys >> 32, minlength=len(self.maxima))
            return places if rows is None else rows[places], counts
        # Chunks keep the sort in the processor's cache and its 64-bit temporaries small.
        starts = range(0, len(ids), _CHUNK)
        tallies = [np.bincount(ids[at : at + _CHUNK], minlength=len(self.maxima)) for at in starts]
        counts = sum(tallies, np.zeros(len(self.maxima), np.int64))
        order = np.empty(len(ids), np.int32)
        free = np.cumsum(counts) - counts
        for at, tally in zip(starts, tallies, strict=True):
            local = np.argsort(ids[at : at + _CHUNK], kind="stable")
            places = np.repeat(free - (np.cumsum(tally) - tally), tally) + np.arange(len(local))
            order[places] = local + at
            free += tally
        return order if rows is None else rows[order], counts


def shuffle_within(order: np.ndarray, counts: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Shuffle each bucket's stretch of `order`."""
    rows = order.copy()
    ends = np.cumsum(counts)
    for end, count in zip(ends[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True):
        rng.shuffle(rows[end - count : end])
    return rows


def to_buckets(widths: np.ndarray, tolerance: float, batches: float) -> Buckets:
    """Buckets for widths of shape (N, K), of which about `batches` batches are cut at a time."""
    if widths.shape[1] == 1:
        ids, maxima = _geometric(widths[:, 0], tolerance)
        return Buckets(ids, maxima[:, None])
    columns = np.ascontiguousarray(widths.T)
    ids = _cells(columns, tolerance, batches)
    return Buckets(ids, np.stack([_maxima(ids, column) for column in columns], axis=1))


def _geometric(values: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Buckets `tolerance` wide, counted down from the longest value, and the maximum of each."""
    exact = values.dtype.kind == "i" and values.max() < _SMALL
    if exact:
        keys, offset = values, 0
    else:
        # A float's leading bits are a logarithm that, unlike np.log, is the same on every CPU.
        keys = np.ascontiguousarray(values, np.float64).view(np.int64) >> 40
        offset = int(keys.min())
        keys -= offset
    present = np.zeros(int(keys.max()) + 1, bool)
    present[keys] = True
    used = np.flatnonzero(present)[::-1]
    levels = used.astype(np.float64) if exact else ((used + offset) << 40).view(np.float64)
    opens = np.ones(len(used), bool)
    if tolerance >= _FINEST_TOLERANCE:
        span = (math.log(levels[0]) - math.log(levels[-1])) / math.log1p(tolerance)
        edges = levels[0] * np.cumprod(np.full(int(span) + 2, 1 / (1 + tolerance)))
        opens[1:] = np.diff(np.searchsorted(-edges, -levels)) > 0
    table = np.zeros(len(present), np.min_scalar_type(int(opens.sum()) - 1))
    table[used] = np.cumsum(opens) - 1
    ids = table[keys]
    return ids, levels[opens] if exact else _maxima(ids, values)


def _maxima(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    maxima = np.zeros(int(ids.max()) + 1, values.dtype)
    np.maximum.at(maxima, ids, values)
    return maxima.astype(np.float64)


def _cells(widths: np.ndarray, tolerance: float, batches: float) -> np.ndarray:
    """Cut all columns of `widths` (K, N) but the widest-ranging into strips; snake along that."""
    columns = [_geometric(column, tolerance) for column in widths]
    # With a row density f, strips of equal ∫√f pad least, and the padding grows with its square.
    roots = [
        np.cumsum(np.sqrt(np.bincount(ids) * -np.diff(maxima, append=maxima[-1])))
        for ids, maxima in columns
    ]
    spreads = [root[-1] * root[-1] for root in roots]
    varying = [k for k in np.argsort(spreads, kind="stable").tolist() if spreads[k] > 0] or [0]
    strips = _strip_counts([spreads[k] for k in varying], batches)
    cell, cells = np.zeros(widths.shape[1], np.int64), 1
    for k, count in zip(varying, strips, strict=True):
        ids, maxima = columns[k]
        size = len(maxima) if k == varying[-1] else count
        if k != varying[-1]:
            before = np.concatenate([[0], roots[k][:-1]])
            ids = np.minimum(before * count // roots[k][-1], count - 1).astype(np.int16).take(ids)
        cell *= size
        cell += ids
        # Every other cell is crossed backwards. Numbering only the occupied parts keeps the turns
        # of the snake alternating.
        snake = np.arange(cells * size).reshape(cells, size)
        snake[1::2] = snake[1::2, ::-1]
        numbers = np.cumsum(np.bincount(cell, minlength=snake.size)[snake] > 0) - 1
        cell, cells = numbers[snake.ravel()].take(cell), int(numbers[-1]) + 1
    return cell.astype(np.min_scalar_type(cells - 1))


def _strip_counts(spreads: list[float], batches: float) -> list[int]:
    """Keep dividing the column with the widest strips until there is a cell per batch."""
    counts = [1] * len(spreads)
    while math.prod(counts) < min(batches, 4096):
        widest = max(range(len(counts)), key=lambda k: spreads[k] / counts[k])
        counts[widest] += 1
    return counts
