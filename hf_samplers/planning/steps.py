"""The plan of the random strategy: the stock Trainer's steps, in its own batches."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from .plan import Batches, checksum
from .settings import Settings
from .table import CostTable

P = TypeVar("P", bound="StepsPlan")


def kept_sizes(layer_sizes: list[int], settings: Settings) -> list[int]:
    """How many rows of each layer are left by `drop_last`."""
    units = [settings.rows_per_step] * (len(layer_sizes) - 1) + [settings.tail_rows]
    return [
        size - size % unit if settings.drop_last else size
        for size, unit in zip(layer_sizes, units, strict=True)
    ]


def batch_count(layer_sizes: list[int], settings: Settings) -> int:
    """The length of the plan for layers of that many rows."""
    sizes = [size for size in kept_sizes(layer_sizes, settings) if size]
    steps = sum(-(-size // settings.rows_per_step) for size in sizes)
    return _length(steps, (sizes[-1] - 1) % settings.rows_per_step + 1, settings) if sizes else 0


def _length(steps: int, last_rows: int, settings: Settings) -> int:
    last = -(-last_rows // settings.tail_rows) * settings.tail_batches
    return (steps - 1) * settings.batches_per_step + last


@dataclass(frozen=True, eq=False)
class StepsPlan:
    """Step k holds `rows[bounds[k]:bounds[k + 1]]`, and each of its batches the next of those."""

    table: CostTable
    settings: Settings
    rows: np.ndarray
    bounds: np.ndarray
    left_out: np.ndarray

    @classmethod
    def of(
        cls: type[P],
        table: CostTable,
        settings: Settings,
        layers: list[np.ndarray],
        left_out: np.ndarray,
    ) -> P:
        """Fill steps from each layer of rows in turn. Only a layer's last step can be short."""
        size = settings.rows_per_step
        counts = kept_sizes([len(layer) for layer in layers], settings)
        parts = [np.split(layer, [count]) for layer, count in zip(layers, counts, strict=True)]
        sizes = [np.diff(np.arange(0, count, size), append=count) for count in counts]
        return cls(
            table,
            settings,
            np.concatenate([kept for kept, _ in parts]),
            np.cumsum(np.concatenate([[0], *sizes])),
            np.concatenate([left_out, *(dropped for _, dropped in parts)]),
        )

    @cached_property
    def _count(self) -> int:
        steps = len(self.bounds) - 1
        return _length(steps, int(self.bounds[-1] - self.bounds[-2]), self.settings) if steps else 0

    def __len__(self) -> int:
        return self._count

    def fits(self) -> bool:
        """Whether every step can be split within the limits."""
        return True

    def batch(self, index: int) -> np.ndarray:
        step, place = divmod(index, self.settings.batches_per_step)
        size = self.settings.most_rows
        return self.rows[self.bounds[step] : self.bounds[step + 1]][place * size :][:size]

    def rest(self, done: int) -> np.ndarray:
        per_step = self.settings.batches_per_step
        next_step = -(-done // per_step)
        begun = [self.batch(index) for index in range(done, min(next_step * per_step, len(self)))]
        return np.concatenate([*begun, self.rows[self.bounds[next_step] :], self.left_out])

    def head(self, count: int) -> Batches:
        per_step, size = self.settings.batches_per_step, self.settings.most_rows
        step, place = np.divmod(np.arange(min(count, len(self))), per_step)
        sizes = np.clip(self.bounds[step + 1] - self.bounds[step] - place * size, 0, size)
        return Batches.in_order(self.rows[: sizes.sum()], sizes, per_step)

    @property
    def fillers(self) -> int:
        return len(self) - int((-(-np.diff(self.bounds) // self.settings.most_rows)).sum())

    @cached_property
    def checksum(self) -> int:
        return checksum(self.rows, self.bounds)

    def split_checksum(self, done: int) -> int | None:
        return None
