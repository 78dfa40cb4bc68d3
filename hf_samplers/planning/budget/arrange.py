"""Cut one set of rows into batches, and assign those to steps and ranks."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ..cost import batch_costs
from ..plan import Batches
from ..settings import Settings
from ..table import CostTable
from . import assign
from .batching import Batching, Grouped, Packed, Windowed

# From the batches' costs and widths to a grid of steps, in running order.
ToSteps = Callable[[np.ndarray, np.ndarray], np.ndarray]


def has_whole_batches(table: CostTable, settings: Settings) -> bool:
    """Whether only rows limit a batch, so that `drop_last` can give each exactly that many."""
    if settings.max_tokens is None:
        return True
    if settings.planner == 1 or not settings.drop_last:
        return False
    return table.widest * settings.most_rows <= settings.max_tokens


class RowsToBatch:
    """Rows to be batched together: `rows` in their drawn order, or None for the whole table."""

    def __init__(
        self,
        table: CostTable,
        settings: Settings,
        rows: np.ndarray | None,
        window: int | None = None,
        whole_batches: bool | None = None,
    ) -> None:
        self.table, self.settings = table, settings
        if whole_batches is None:
            whole_batches = has_whole_batches(table, settings)
        self.whole_batches = whole_batches
        self.rows = table.kept if rows is None and len(table.oversize) else rows
        self.size = len(table) if self.rows is None else len(self.rows)
        self.alone, self._shared = table.alone, self.rows
        if self.rows is not None and len(table.alone):
            is_alone = np.isin(self.rows, table.alone)
            self.alone, self._shared = self.rows[is_alone], self.rows[~is_alone]
        self.window = window if window and (window < self.size or window == 1) else None

    @cached_property
    def _batching(self) -> Batching | None:
        if self.size == len(self.alone):
            return None
        if self._shared is not None and (self.window or self.settings.costs_differ):
            # Where the costs differ, what a batch holds depends on its very rows: one window.
            window = self.window or len(self._shared)
            return Windowed(self.table, self._shared, self.settings, window)
        assert not self.settings.costs_differ
        kind = Packed if self.settings.cost == "sum" else Grouped
        return kind(self.table, self._shared, self.settings)

    @property
    def fewest(self) -> int:
        """The fewest batches that hold the rows."""
        return len(self.alone) + (self._batching.fewest if self._batching else 0)

    def whole_steps(self) -> int:
        """Steps that hold all rows, or under `drop_last` the steps that the rows fill."""
        settings = self.settings
        if not settings.drop_last:
            return math.ceil(self.fewest / settings.batches_per_step)
        if self.whole_batches:
            full = len(self.alone) + (self.size - len(self.alone)) // settings.most_rows
            return full // settings.batches_per_step
        return self.fewest // settings.batches_per_step

    def trimmed(self, steps: int) -> "RowsToBatch":
        """Without the last rows, as far as they don't fit in `steps` steps."""
        assert self.rows is not None
        count, pool = steps * self.settings.batches_per_step, self
        while pool.fewest > count:
            size = pool.size - math.ceil(pool.size * (pool.fewest - count - 0.5) / pool.fewest)
            if self.whole_batches:
                # Here the limit is on rows alone, so the exact number is known.
                places = np.where(np.isin(self.rows, self.alone), self.settings.most_rows, 1)
                size = int(
                    np.searchsorted(np.cumsum(places), count * self.settings.most_rows, "right")
                )
            size = max(count, min(size, pool.size - 1))
            pool = RowsToBatch(
                self.table, self.settings, self.rows[:size], self.window, self.whole_batches
            )
        return pool

    def arrange(
        self,
        steps: int,
        rng: np.random.RandomState,
        to_steps: ToSteps | None = None,
        first: bool = True,
    ) -> Batches:
        """Exactly `steps` steps, with fillers if the rows are fewer than the batches.

        If the rows need more batches, the spare ones are left out: random ones, or the last.
        `to_steps` replaces our own grouping. Steps that come `first` start with the worst batches.
        """
        settings, per_step = self.settings, self.settings.batches_per_step
        rows, bounds = self._cut(max(min(steps * per_step, self.size), self.fewest), rng)
        rows, left_out = rows[: bounds[-1]], rows[bounds[-1] :]
        stays: np.ndarray | slice = slice(None)
        if (count := len(bounds) - 1) > steps * per_step:
            turn = rng.permutation(count) if settings.shuffle else np.arange(count)
            stays, sizes = turn < steps * per_step, np.diff(bounds)
            is_kept = np.repeat(stays, sizes)
            rows, left_out = rows[is_kept], np.concatenate([rows[~is_kept], left_out])
            bounds = np.append(0, np.cumsum(sizes[stays]))
        row_widths = self.table.widths.take(rows, axis=0)
        costs, widths = self._price(row_widths, bounds, stays)
        fillers = (0, steps * per_step - len(costs))
        costs, widths, sizes = (np.pad(x, fillers) for x in (costs, widths, np.diff(bounds)))
        grid = np.arange(len(costs)).reshape(steps, per_step)
        if settings.shuffle and to_steps:
            grid = to_steps(costs, widths)
        elif settings.shuffle:
            grid = self._to_steps(grid, costs, widths, sizes, rng)
        if settings.shuffle and first:
            row_costs = row_widths[:, 0] if row_widths.shape[1] == 1 else self.table.costs[rows]
            longest = np.searchsorted(bounds, np.argmax(row_costs), "right") - 1
            grid = assign.worst_first(grid, costs, int(longest))
        if settings.planner > 1 and self.size >= steps and settings.agreed_steps is None:
            grid = assign.without_idle_steps(grid, sizes)
        if settings.shuffle or min(settings.num_replicas, settings.accumulation_steps) > 1:
            order = assign.onto_ranks(costs[grid], settings.num_replicas)
            grid = np.take_along_axis(grid, order, axis=1)
        starts = np.cumsum(sizes) - sizes
        return Batches(rows, starts[grid.ravel()], sizes[grid.ravel()], per_step, left_out)

    def _price(
        self, row_widths: np.ndarray, bounds: np.ndarray, stays: np.ndarray | slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cost and the width of each batch. They are those that `stays` picked from the cut."""
        return batch_costs(row_widths, bounds, self.settings.cost)

    def _to_steps(
        self,
        in_order: np.ndarray,
        costs: np.ndarray,
        widths: np.ndarray,
        sizes: np.ndarray,
        rng: np.random.RandomState,
    ) -> np.ndarray:
        settings, per_step = self.settings, self.settings.batches_per_step
        if self.window == 1:
            grid = in_order
        elif settings.cost == "sum":
            grid = assign.by_cost(costs, per_step)
        elif settings.strategy == "sortish":
            grid = assign.by_rounds(costs, settings)
        else:
            grid = assign.by_strata(widths, per_step)[rng.permutation(len(in_order))]
            grid = assign.refine(assign.of_like_cost(grid, costs), costs, sizes, rng)
        return assign.shuffle_steps(grid, widths, settings, rng)

    def _cut(self, count: int, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        alone = self.alone[np.argsort(-self.table.costs[self.alone], kind="stable")]
        if self._batching is None:
            return alone, np.arange(len(alone) + 1)
        rows, bounds = self._batching.batches(count - len(alone), rng)
        if not len(alone):
            return rows, bounds
        bounds = np.concatenate([np.arange(len(alone)), bounds + len(alone)])
        return np.concatenate([alone, rows]), bounds
