"""How good a plan is."""

from dataclasses import dataclass

import numpy as np

from . import cost
from .plan import Batches
from .settings import Settings


@dataclass(frozen=True, eq=False)
class Usage:
    """What the batches of a plan hold and cost. Arrays have shape (steps, accumulation, ranks)."""

    rows: np.ndarray
    tokens: np.ndarray
    costs: np.ndarray

    @classmethod
    def of(cls, plan: Batches, lengths: np.ndarray, settings: Settings) -> "Usage":
        shape = (-1, settings.accumulation_steps, settings.num_replicas)
        missing = (0, -len(plan) % settings.batches_per_step)  # from a short last step
        arrays = (plan.sizes, *cls.by_batch(plan, lengths, settings))
        return cls(*(np.pad(array, missing).reshape(shape) for array in arrays))

    @staticmethod
    def by_batch(
        plan: Batches, lengths: np.ndarray, settings: Settings
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each batch's real tokens, and its size after padding: no quadratic term is added."""
        plan = plan.head(len(plan))
        lengths = lengths.reshape(len(lengths), -1)[plan.rows]
        real = plan.sizes > 0
        bounds = np.append(plan.starts[real], len(plan.rows))
        tokens, costs = np.zeros(len(plan)), np.zeros(len(plan))
        tokens[real], _ = cost.batch_costs(cost.scaled(lengths, settings), bounds, "sum")
        if plan.shapes is not None:
            sizes = plan.sizes[real]
            widths = plan.shapes.widths_for(sizes, np.maximum.reduceat(lengths, bounds[:-1]))
            costs[real] = sizes * cost.total(cost.scaled(widths, settings))
            return tokens, costs
        widths = cost.scaled(cost.padded(lengths, settings), settings)
        costs[real], _ = cost.batch_costs(widths, bounds, settings.cost)
        return tokens, costs

    @property
    def steps(self) -> int:
        return len(self.costs)

    @property
    def loads(self) -> np.ndarray:
        """Each rank's cost in each step."""
        return self.costs.sum(axis=1)

    @property
    def useful_share(self) -> float:
        """Real tokens ÷ what all ranks pay for, in padding and in waiting for the slowest."""
        paid = self.loads.max(axis=1).sum() * self.loads.shape[1]
        return float(self.tokens.sum() / paid) if paid else 1.0

    @property
    def mean_lengths(self) -> np.ndarray:
        """The mean row length of each step that has rows."""
        rows = self.rows.sum(axis=(1, 2))
        return self.tokens.sum(axis=(1, 2))[rows > 0] / rows[rows > 0]

    @property
    def drift(self) -> float:
        """Standard deviation ÷ mean, over steps, of a step's mean row length."""
        means = self.mean_lengths
        return float(means.std() / means.mean()) if means.any() else 0.0


def repeat(first: Batches, second: Batches) -> float:
    """Of the pairs of rows that share a batch in `first`, the share that do so in `second`."""
    first, second = first.head(len(first)), second.head(len(second))
    later = np.full(max(first.rows.max(), second.rows.max()) + 1, -1)
    later[second.rows] = np.repeat(np.arange(len(second)), second.sizes)
    later = later[first.rows]
    earlier = np.repeat(np.arange(len(first)), first.sizes)
    _, shared = np.unique((earlier * len(second) + later)[later >= 0], return_counts=True)
    pairs = (first.sizes * (first.sizes - 1.0)).sum()
    return float((shared * (shared - 1.0)).sum() / pairs) if pairs else 0.0


def random_batches(rows: np.ndarray, batch_size: int, per_step: int) -> Batches:
    """The reference: shuffled `rows` in batches of `batch_size`, the last step left short."""
    count = -(-len(rows) // (batch_size * per_step)) * per_step
    sizes = np.diff(np.minimum(np.arange(count + 1) * batch_size, len(rows)))
    return Batches.in_order(rows, sizes, per_step)
