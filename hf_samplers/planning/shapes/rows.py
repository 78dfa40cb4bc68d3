"""Rows that are batched in a bounded number of shapes."""

from dataclasses import replace

import numpy as np

from .. import cost
from ..buckets import Buckets, shuffle_within
from ..budget.arrange import RowsToBatch
from ..plan import Batches, Shapes
from ..settings import Settings
from ..table import CostTable
from .search import ShapeChoice, choose, prices, refit, width_numbers

_ALWAYS_ENOUGH = 3  # two shapes that are one row apart, and one for the rows that run alone


class ShapedRows(RowsToBatch):
    """`rows` in at most `max_shapes` shapes: in those of `like`, if they can hold exactly these."""

    def __init__(
        self,
        table: CostTable,
        settings: Settings,
        rows: np.ndarray,
        like: "ShapedRows | None" = None,
    ) -> None:
        super().__init__(table, settings, rows)
        shared = rows[~np.isin(rows, self.alone)]
        lengths, choice = table.lengths[shared], None
        if like is not None and len(lengths):
            choice = refit(like.choice, lengths, len(self.alone), settings)
        self.choice: ShapeChoice = choice or self._choose(lengths, is_rest=like is not None)
        self.shapes: Shapes = like.shapes if like and choice else self._listed()
        self._sizes, self._widths = self._batches()
        ids = width_numbers(lengths, self.choice.widths)
        order, self._counts = Buckets(ids, self.choice.widths).sort(None)
        self._order = shared[order]
        if not settings.shuffle:
            self._order = shared[np.lexsort((-table.costs[shared], ids))]

    def _choose(self, lengths: np.ndarray, is_rest: bool) -> ShapeChoice:
        settings, alone = self.settings, len(self.alone)
        if not len(lengths):
            return ShapeChoice(lengths, [])
        assert settings.max_shapes is not None
        for most in range(settings.max_shapes, max(settings.max_shapes, _ALWAYS_ENOUGH) + 1):
            shapes = most - (alone > 0)
            if choice := shapes and choose(lengths, shapes, alone, settings, is_rest):
                break
        if most > settings.max_shapes or not choice:
            raise ValueError(
                f"max_shapes={settings.max_shapes} is too few for {self.size} rows to come out "
                f"even in steps of {settings.batches_per_step} batches that use the budget. "
                f"The smallest that works is max_shapes={most}."
            )
        return choice

    @property
    def _alone_width(self) -> np.ndarray:
        lengths = cost.padded(self.table.lengths[self.table.alone], self.settings)
        return lengths.max(axis=0, initial=0).astype(np.int64)

    def _listed(self) -> Shapes:
        shapes = [(1, self._alone_width)] if len(self.alone) else []
        shapes += [(rows, self.choice.widths[width]) for width, rows in self.choice.shapes]
        return Shapes(np.array([rows for rows, _ in shapes]), np.array([top for _, top in shapes]))

    def _batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Each batch's rows, and what one of them costs."""
        sizes, numbers, times = np.array(self.choice.runs, np.int64).reshape(-1, 3).T
        price = prices(self.choice.widths[numbers], self.settings)
        alone_price = prices(self._alone_width[None], self.settings)
        times = np.append(len(self.alone), times)
        sizes, price = np.append(1, sizes), np.append(alone_price, price)
        return np.repeat(sizes, times), np.repeat(price, times)

    @property
    def fewest(self) -> int:
        return len(self._sizes)

    def whole_steps(self) -> int:
        spare = 0 if self.settings.drop_last else self.settings.batches_per_step - 1
        return (self.fewest + spare) // self.settings.batches_per_step

    def planned(self, rng: np.random.RandomState, left_out: np.ndarray) -> Batches:
        """All its steps. `left_out` are further rows of the epoch that don't run."""
        assert self.rows is not None
        plan = Batches.in_order(self.rows[:0], self._sizes[:0], self.settings.batches_per_step)
        if steps := self.whole_steps():
            plan = self.arrange(steps, rng)
        left_out = np.concatenate([plan.left_out if steps else self.rows, left_out])
        return replace(plan, left_out=left_out, shapes=self.shapes)

    def _cut(self, count: int, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        rows = self._order
        if self.settings.shuffle:
            rows = shuffle_within(rows, self._counts, rng)
        return np.concatenate([self.alone, rows]), np.append(0, np.cumsum(self._sizes))

    def _price(
        self, row_widths: np.ndarray, bounds: np.ndarray, stays: np.ndarray | slice
    ) -> tuple[np.ndarray, np.ndarray]:
        return (self._sizes * self._widths)[stays], self._widths[stays]
