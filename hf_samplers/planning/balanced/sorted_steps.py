"""Split steps whose rows are padded: sort each, and search for the bounds of its batches."""

import math
from collections.abc import Callable
from functools import partial
from itertools import starmap

import numpy as np

from ..budget.assign import onto_ranks
from ..cost import by_kind, total
from ..settings import Settings
from .large_steps import cut_sorted, fill_sorted, is_large

_SHIFTS = np.array([0, 1, -1, 2, -2, 3, -3, 5, -5, 8, -8, 13, -13, 21, -21])
# Each climb starts from a lower power, which shakes the split out of a poorer local optimum.
_LADDERS = [squarings for lowest in (3, 2, 1, 0) for squarings in range(lowest, 7)]
_Filled = tuple[np.ndarray, np.ndarray, np.ndarray]


class SortedSteps:
    """Steps whose rows are sorted, so that a batch is a run of neighbours."""

    def __init__(self, widths: np.ndarray, alone: np.ndarray, settings: Settings) -> None:
        self.settings = settings
        self.step = np.arange(len(widths))
        self.rows = widths.shape[1]
        self.order = _sort(by_kind(widths, settings.cost)[0], alone, settings.batches_per_step)
        self.widths = np.take_along_axis(widths, self.order[..., None], axis=1)
        self.alone = np.take_along_axis(alone, self.order, axis=1)
        # No batch needs more memory than random batching's worst on the same rows.
        even = math.ceil(self.rows / settings.batches_per_step) * total(widths.max(axis=1))
        self.cap = np.minimum(np.where(alone.any(axis=1), np.inf, even), settings.budget)

    def solve(self) -> tuple[np.ndarray, np.ndarray]:
        """Each batch's size, and its place in the step's order of batches."""
        settings, one_column = self.settings, self.widths.shape[2] == 1
        if is_large(settings) and not one_column:
            return self._cut_and_assign()
        sizes, ranks = self.search(self._fill_each if is_large(settings) else self.fill)
        places = np.arange(sizes.shape[1]) // settings.num_replicas * settings.num_replicas + ranks
        if settings.accumulation_steps > 1 and one_column and not is_large(settings):
            return self.polish(sizes, places)
        return sizes, places

    def _fill_each(self, load: np.ndarray) -> _Filled:
        arrays = (self.widths[..., 0], self.alone.sum(axis=1), self.cap, load)
        steps = zip(*(array.tolist() for array in arrays), strict=True)
        filled = starmap(partial(fill_sorted, self.settings), steps)
        sizes, ranks, loads = zip(*filled, strict=True)
        return np.array(sizes), np.array(ranks), np.array(loads)

    def _cut_and_assign(self) -> tuple[np.ndarray, np.ndarray]:
        steps = zip(self.widths, self.alone.sum(axis=1), self.cap, strict=True)
        sizes, costs = zip(*(cut_sorted(*step, self.settings) for step in steps), strict=True)
        return np.stack(sizes), np.argsort(onto_ranks(np.stack(costs), self.settings.num_replicas))

    def fill(self, load: np.ndarray) -> _Filled:
        """Hand out rows, longest first, aiming at `load` on each rank.

        Returns each batch's size and rank, and the slowest rank's load. Rows may be left over.
        """
        settings, step = self.settings, self.step
        sizes: list[np.ndarray] = []
        ranks = []
        loads = np.zeros((len(step), settings.num_replicas))
        start = np.zeros(len(step), np.int64)
        for rounds_left in range(settings.accumulation_steps, 0, -1):
            for rank in np.argsort(loads, kind="stable").T:
                limit = np.minimum((load - loads[step, rank]) / rounds_left, self.cap)
                batches_after = settings.batches_per_step - len(sizes) - 1
                most = np.minimum(self.rows - start - batches_after, settings.most_rows)
                size, cost = self._take(start, limit, np.where(self.alone[step, start], 1, most))
                loads[step, rank] += cost
                start = start + size
                sizes.append(size)
                ranks.append(rank)
        return np.stack(sizes, axis=1), np.stack(ranks, axis=1), loads.max(axis=1)

    def _take(
        self, start: np.ndarray, limit: np.ndarray, most: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The size and cost of the largest batch from `start` on within `limit`, or of one row."""
        if self.widths.shape[2] == 1:
            width = self.widths[self.step, start, 0]
            size = np.clip(np.floor(limit / width), 1, most)
            # The division may round either way.
            size += (size < most) & ((size + 1) * width <= limit)
            size -= (size > 1) & (size * width > limit)
            return size.astype(np.int64), size * width
        first, _ = by_kind(self.widths[self.step, start], self.settings.cost)
        span = int(np.minimum(most, limit / total(first) + 1).max(initial=1))
        ahead = np.minimum(start[:, None] + np.arange(span), self.rows - 1)
        padded, summed = by_kind(self.widths[self.step[:, None], ahead], self.settings.cost)
        costs = total(np.maximum.accumulate(padded, axis=1)) * np.arange(1, span + 1)
        if self.settings.costs_differ:
            costs += np.cumsum(total(summed), axis=1)
        size = np.clip((costs <= limit[:, None]).sum(axis=1), 1, most)
        return size, costs[self.step, size - 1]

    def search(self, fill: Callable[[np.ndarray], _Filled]) -> tuple[np.ndarray, np.ndarray]:
        """Bisect on the load. At accumulation 1, with one column, the result is optimal."""
        low = np.zeros(len(self.step))
        sizes, ranks, best = fill(np.full(len(self.step), np.inf))
        high = best
        precision = 1e-9 if self.settings.accumulation_steps == 1 else 1e-3
        while (unsettled := high - low > precision * high).any():
            middle = (low + high) / 2
            new_sizes, new_ranks, load = fill(middle)
            whole = unsettled & (new_sizes.sum(axis=1) == self.rows)
            better = whole & (load < best)
            sizes[better], ranks[better] = new_sizes[better], new_ranks[better]
            best = np.where(better, load, best)
            high = np.where(whole, np.minimum(middle, load), high)
            low = np.where(whole, low, middle)
        return sizes, ranks

    def polish(self, sizes: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move the bounds between neighbouring batches, and the batches between ranks.

        Lowering a sum of powers of the loads first saves padding, then, as the power grows,
        evens out the ranks.
        """
        ranks = self.settings.num_replicas
        best = self._loads(sizes, places).max(axis=1)
        best_sizes, best_places = sizes.copy(), places.copy()
        for squarings in _LADDERS if ranks > 1 else [0] * 4:
            sizes = self._move_bounds(sizes, places, squarings)
            reassigned = np.argsort(onto_ranks(self._costs(sizes), ranks), kind="stable")
            slowest, kept = (
                self._loads(sizes, option).max(axis=1) for option in (reassigned, places)
            )
            places = np.where((slowest < kept)[:, None], reassigned, places)
            better = np.minimum(slowest, kept) < best
            best_sizes[better], best_places[better] = sizes[better], places[better]
            best = np.minimum(best, np.minimum(slowest, kept))
        return best_sizes, best_places

    def _costs(self, sizes: np.ndarray) -> np.ndarray:
        starts = np.cumsum(sizes, axis=1) - sizes
        return sizes * np.take_along_axis(self.widths[..., 0], starts, axis=1)

    def _loads(self, sizes: np.ndarray, places: np.ndarray) -> np.ndarray:
        loads = np.zeros((len(sizes), self.settings.num_replicas))
        np.add.at(loads, (self.step[:, None], places % loads.shape[1]), self._costs(sizes))
        return loads

    def _move_bounds(self, sizes: np.ndarray, places: np.ndarray, squarings: int) -> np.ndarray:
        step, widths = self.step, self.widths[..., 0]
        bounds = np.pad(np.cumsum(sizes, axis=1), ((0, 0), (1, 0)))
        loads = self._loads(sizes, places)
        unit = loads.max(axis=1)
        reach = _SHIFTS[np.abs(_SHIFTS) <= max(1, self.rows / sizes.shape[1] / 2)]
        for batch in range(sizes.shape[1] - 1):
            start, bound, end = bounds[:, batch : batch + 3].T
            shifts = reach[:, None] * ~self.alone[step, start]
            candidates = np.clip(bound + shifts, start + 1, end - 1)
            costs = np.stack(
                [
                    (candidates - start) * widths[step, start],
                    (end - candidates) * widths[step, candidates],
                ]
            )
            ranks = places[:, batch : batch + 2].T % loads.shape[1]
            changes = costs - costs[:, :1]
            after = loads[step, ranks][:, None] + changes + (ranks[0] == ranks[1]) * changes[::-1]
            powers = np.minimum(after / unit, 2)
            for _ in range(squarings):
                powers = powers * powers
            too_large = np.maximum(candidates - start, end - candidates) > self.settings.most_rows
            too_large[1:] |= costs[:, 1:].max(axis=0) > self.cap
            pick = np.argmin(np.where(too_large, np.inf, powers[0] + powers[1]), axis=0)
            loads[step, ranks] = after[:, pick, step]
            bounds[:, batch + 1] = candidates[pick, step]
        return np.diff(bounds, axis=1)


def _sort(widths: np.ndarray, alone: np.ndarray, batches: int) -> np.ndarray:
    """Longest first, after the rows that run alone. Several columns: strips of one, snaking."""
    if widths.shape[2] == 1:
        return np.argsort(np.where(alone, -np.inf, -widths[..., 0]), kind="stable")
    step = np.arange(len(widths))
    narrowest = np.argmin(np.ptp(widths, axis=1), axis=1)
    across = widths[step, :, narrowest]
    # Equal values share a strip, so a column that doesn't vary leaves the other fully sorted.
    places = np.arange(1, math.isqrt(batches)) * widths.shape[1] // math.isqrt(batches)
    strip = (across[..., None] < np.sort(across)[:, None, places]).sum(axis=2)
    along = total(widths) - across
    return np.lexsort((np.where(strip % 2, along, -along), strip, ~alone))
