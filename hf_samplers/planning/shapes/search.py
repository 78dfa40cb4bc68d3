"""Choose few shapes whose batches hold exactly the rows, in whole steps.

The widths are nested: each is at least the next in every column. A row belongs to the narrowest
that holds it, and fills up the last batch of a wider one where that has room.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from .. import cost
from ..buckets import to_buckets
from ..settings import Settings

_TOLERANCE = 0.005  # between the widths that are tried
_MOST_LEVELS = 1024
_MOST_WIDTHS = 256
_MOST_BITS = 1 << 30  # of the table that fits the rest of an epoch to given shapes

# So many rows in a batch, the number of its width, and so many such batches.
Run = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class ShapeChoice:
    """The batches that the rows, widest first, are cut into. Only `drop_last` leaves rows over."""

    widths: np.ndarray  # (widths, K)
    runs: list[Run]

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each distinct pair of a width's number and a number of rows, costliest first."""
        pairs = {(width, rows) for rows, width, _ in self.runs}
        return sorted(pairs, key=lambda pair: (pair[0], -pair[1]))


def prices(widths: np.ndarray, settings: Settings) -> np.ndarray:
    """What one row of each width costs. An empty row still takes a place."""
    price = cost.total(cost.widths(widths, settings)).astype(np.float64)
    return np.where(price > 0, price, min(1, settings.budget))


def width_numbers(lengths: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """For each row, the narrowest of the nested `widths` that holds it."""
    numbers = np.full(len(lengths), len(widths) - 1, np.int16)
    for column, maxima in zip(lengths.T, widths.T, strict=True):
        holders = len(maxima) - np.searchsorted(maxima[::-1], column)
        np.minimum(numbers, holders - 1, out=numbers, casting="unsafe")
    return numbers


def choose(
    lengths: np.ndarray, shapes: int, others: int, settings: Settings, at_any_cost: bool
) -> ShapeChoice | None:
    """At most `shapes` shapes, whose batches make whole steps together with `others` more.

    One shape may need very small batches for that, which are taken only `at_any_cost`.
    """
    maxima, counts = _levels(lengths, settings)
    if (price := prices(maxima[:1], settings)[0]) > settings.budget:
        raise ValueError(
            f"With max_shapes, one shape holds the longest of every column, {maxima[0].tolist()}, "
            f"and that costs {price:.15g}. Raise the budget to that, or truncate the rows."
        )
    # The narrowest width takes two shapes, one row apart, so that the rows come out even.
    most = shapes if settings.drop_last else max(1, shapes - 1)
    for firsts in _best_widths(prices(maxima, settings), counts, min(most, _MOST_WIDTHS)):
        widths, sizes = maxima[firsts], np.add.reduceat(counts, firsts).tolist()
        if settings.drop_last:
            runs, left = _fill(_capacities(widths, math.inf, settings), sizes)
            # What is left over comes from the shortest rows, and must not always be the same.
            enough = sum(count for *_, count in runs) + others >= settings.batches_per_step
            if (2 * left <= sizes[-1] and enough) or len(sizes) == 1:
                return ShapeChoice(widths, runs)
        elif exact := _exact_runs(widths, sizes, shapes, others, settings, at_any_cost):
            return ShapeChoice(widths, exact)
    return ShapeChoice(maxima[:1], [(1, 0, len(lengths))]) if at_any_cost else None


def _levels(lengths: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Nested widths to choose from, widest first, and the rows that belong to each."""
    columns = cost.padded(lengths, settings).T
    ids = [to_buckets(np.maximum(column, 1)[:, None], _TOLERANCE, 1).ids for column in columns]
    # A row ranks by the column in which the fewest rows are longer.
    longer = [np.cumsum(tally) - tally for tally in map(np.bincount, ids)]
    edges = np.unique(np.concatenate(longer))
    edges = edges[:: math.ceil(len(edges) / _MOST_LEVELS)]
    tables = [(np.searchsorted(edges, each, "right") - 1).astype(np.int16) for each in longer]
    level = np.minimum.reduce([table[each] for table, each in zip(tables, ids, strict=True)])
    maxima = np.zeros((len(columns), len(edges)), columns.dtype)
    for top, column in zip(maxima, columns, strict=True):
        np.maximum.at(top, level, column)
        top[top == 0] = top[top > 0].min(initial=top.max())  # a batch is never 0 wide
    maxima = np.unique(np.maximum.accumulate(maxima.T[::-1]).astype(np.int64), axis=0)[::-1]
    counts = np.bincount(width_numbers(lengths, maxima), minlength=len(maxima))
    return maxima[counts > 0], counts[counts > 0]


def _best_widths(price: np.ndarray, counts: np.ndarray, most: int) -> Iterator[list[int]]:
    """The levels that pad least as widths: `most` of them, then one fewer each time."""
    before = np.concatenate([[0], np.cumsum(counts)])
    rows = before[None, 1:] - before[:-1, None]
    paid = np.where(rows > 0, price[:, None] * rows, np.inf)  # by level i for levels i to j
    best, choices = paid[0], [np.zeros(len(counts), np.int64)]
    for _ in range(1, min(most, len(counts))):
        totals = np.append(np.inf, best[:-1])[:, None] + paid
        best = totals.min(axis=0)
        choices.append(totals.argmin(axis=0))
    while choices:
        firsts = [len(counts)]
        for choice in reversed(choices):
            firsts.append(int(choice[firsts[-1] - 1]))
        yield firsts[:0:-1]
        choices.pop()


def _capacities(widths: np.ndarray, aim: float, settings: Settings) -> list[int]:
    """The rows that bring a batch of each width nearest to the cost `aim`, within the limits."""
    price = prices(widths, settings)
    most = np.minimum(settings.budget // price, settings.most_rows)
    return list(np.clip(aim / price + 0.5, 1, most).astype(np.int64).tolist())


def _fill(capacities: list[int], sizes: list[int]) -> tuple[list[Run], int]:
    """Full batches for `sizes` rows of each width, and how many rows are left over."""
    runs = []
    due = 0
    left = sum(sizes)
    for width, (rows, size) in enumerate(zip(capacities, sizes, strict=True)):
        due += size
        count = max(0, -(-due // rows))
        if count and left >= rows:
            runs.append((rows, width, min(count, left // rows)))
        if count * rows > left:
            return runs, left % rows
        due, left = due - count * rows, left - count * rows
    return runs, left


def _batches_needed(widths: np.ndarray, sizes: list[int], settings: Settings, aim: float) -> int:
    runs, left = _fill(_capacities(widths, aim, settings), sizes)
    return sum(count for *_, count in runs) + (left > 0)


def _exact_runs(
    widths: np.ndarray,
    sizes: list[int],
    shapes: int,
    others: int,
    settings: Settings,
    at_any_cost: bool,
) -> list[Run] | None:
    """Batches of about equal cost that hold every row, in as few whole steps as can be."""
    needed = partial(_batches_needed, widths, sizes, settings)
    rows = sum(sizes)
    last = len(sizes) - 1
    per_step = settings.batches_per_step
    count = needed(math.inf)
    count += -(count + others) % per_step
    if count >= rows:  # fillers make up the rest
        return [(1, width, size) for width, size in enumerate(sizes)]
    if shapes == 1:
        # Batches of less than half the rows that fit would be no remedy.
        counts = np.arange(count, (rows if at_any_cost else min(2 * count, rows)) + 1, per_step)
        return [(rows // int(each), 0, int(each)) for each in counts[rows % counts == 0][:1]]
    low, high = 0.0, 2 * settings.budget
    while high - low > high / 10_000:
        middle = (low + high) / 2
        low, high = (low, middle) if needed(middle) <= count else (middle, high)
    runs = [run for run in _fill(_capacities(widths, high, settings), sizes)[0] if run[1] < last]
    rows -= sum(size * times for size, _, times in runs)
    count -= sum(times for *_, times in runs)
    if not 0 < count <= rows <= sizes[last]:
        return None
    size, larger = divmod(rows, count)
    if larger:
        runs.append((size + 1, last, larger))
    return [*runs, (size, last, count - larger)]


def refit(
    given: ShapeChoice, lengths: np.ndarray, others: int, settings: Settings
) -> ShapeChoice | None:
    """Batches of the `given` shapes for other rows, if some add up to exactly those."""
    numbers = sorted({width for width, _ in given.shapes})
    widths = given.widths[numbers]
    shapes = [(numbers.index(width), rows) for width, rows in given.shapes]
    holders = width_numbers(lengths, widths) if numbers else np.array([-1])
    if holders.min() < 0:
        return None
    sizes = np.bincount(holders, minlength=len(widths)).tolist()
    capacities = [max(rows for at, rows in shapes if at == width) for width in range(len(widths))]
    runs, left = _fill(capacities, sizes)
    if settings.drop_last:
        return ShapeChoice(widths, runs)
    exact = _without_remainder(runs, left, shapes, sizes, others, settings.batches_per_step)
    return None if exact is None else ShapeChoice(widths, exact)


def _without_remainder(
    runs: list[Run],
    left: int,
    shapes: list[tuple[int, int]],
    sizes: list[int],
    others: int,
    per_step: int,
) -> list[Run] | None:
    """Undo the last few batches, and look for others that add up to their rows and those `left`."""
    full = np.repeat(np.reshape(runs, (-1, 3))[:, :2], [run[2] for run in runs], axis=0).tolist()
    fewest = len(full) + (left > 0)
    fewest += -(fewest + others) % per_step
    for count in (fewest, fewest + per_step, fewest + 2 * per_step):
        for undone in (0, 2, 8, 32):
            kept = full[: max(0, len(full) - undone)]
            start = sum(rows for rows, _ in kept)
            widest = np.searchsorted(np.cumsum(sizes), start, "right")
            usable = {rows: width for width, rows in shapes if width <= widest}
            found = _add_up(list(usable), count - len(kept), sum(sizes) - start)
            if found is not None:
                batches = kept + [[rows, usable[rows]] for rows in found]
                return [(rows, width, 1) for rows, width in batches]
    return None


def _add_up(sizes: list[int], count: int, total: int) -> list[int] | None:
    """`count` of the `sizes`, each as often as wanted, that add up to `total`."""
    if count * total > _MOST_BITS:
        return None
    reached, mask = [1], (2 << total) - 1  # bit n of entry i: i sizes can add up to n
    for _ in range(count):
        sums = 0
        for size in sizes:
            sums |= reached[-1] << size
        reached.append(sums & mask)
    if not reached.pop() >> total:
        return None
    found: list[int] = []
    for sums in reversed(reached):
        found.append(next(size for size in sizes if size <= total and sums >> (total - size) & 1))
        total -= found[-1]
    return found
