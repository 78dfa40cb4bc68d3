"""Split the given rows of each step into batches, so that the slowest rank finishes early.

Every array's first axis is the step: all steps are solved at once.
"""

from dataclasses import replace

import numpy as np

from ..budget.assign import onto_ranks
from ..cost import by_kind, total
from ..settings import Settings
from .large_steps import is_large, pack_in_rounds
from .sorted_steps import SortedSteps


def split_steps(widths: np.ndarray, alone: np.ndarray, settings: Settings) -> np.ndarray:
    """For widths of shape (steps, rows, K), each row's batch in its step's order of batches."""
    steps, rows, _ = widths.shape
    if rows <= settings.batches_per_step:
        with_fillers = np.pad(total(widths), ((0, 0), (0, settings.batches_per_step - rows)))
        return np.argsort(onto_ranks(with_fillers, settings.num_replicas))[:, :rows]
    if settings.cost == "sum":
        batch_of, loads = _pack(total(widths), alone, settings)
        places = np.argsort(onto_ranks(loads, settings.num_replicas))
        return np.take_along_axis(places, batch_of, axis=1)
    sorted_steps = SortedSteps(widths, alone, settings)
    sizes, places = sorted_steps.solve()
    batch_of = np.empty((steps, rows), np.int64)
    in_order = np.repeat(places.ravel(), sizes.ravel()).reshape(steps, rows)
    np.put_along_axis(batch_of, sorted_steps.order, in_order, axis=1)
    if settings.costs_differ:
        # Where the columns that add up weigh most, evening out the sums beats saving padding.
        packed = split_steps(widths, alone, replace(settings, cost="sum", max_tokens=None))
        ours, other = (_slowest(widths, alone, each, settings) for each in (batch_of, packed))
        batch_of = np.where((other < ours)[:, None], packed, batch_of)
    return batch_of


def _slowest(
    widths: np.ndarray, alone: np.ndarray, batch_of: np.ndarray, settings: Settings
) -> np.ndarray:
    """Each step's load on its slowest rank; infinite if a batch exceeds the budget."""
    padded, summed = by_kind(widths, settings.cost)
    places = (np.arange(len(widths))[:, None], batch_of)
    maxima = np.zeros((len(widths), settings.batches_per_step, padded.shape[2]))
    np.maximum.at(maxima, places, padded)
    costs = np.zeros(maxima.shape[:2])
    np.add.at(costs, places, total(maxima)[places] + total(summed))
    fits = (alone | (costs[places] <= settings.budget)).all(axis=1)
    loads = np.cumsum(costs.reshape(len(costs), -1, settings.num_replicas), axis=1)[:, -1]
    return np.where(fits, loads.max(axis=1), np.inf)


def steps_fit(widths: np.ndarray, alone: np.ndarray, settings: Settings) -> np.ndarray:
    """Whether `split_steps` can keep each step within the limits."""
    if widths.shape[1] <= settings.batches_per_step:
        return np.ones(len(widths), bool)
    if settings.cost == "sum":
        return _pack(total(widths), alone, settings)[0].min(axis=1) >= 0
    sizes, _, _ = SortedSteps(widths, alone, settings).fill(np.full(len(widths), np.inf))
    return sizes.sum(axis=1) == widths.shape[1]


def _pack(
    costs: np.ndarray, alone: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Give each row, longest first, to the lightest batch. A row that fits none gets -1."""
    if is_large(settings):
        steps = [pack_in_rounds(*step, settings) for step in zip(costs, alone, strict=True)]
        return np.stack([step[0] for step in steps]), np.stack([step[1] for step in steps])
    step = np.arange(len(costs))
    loads = np.zeros((len(costs), settings.batches_per_step))
    room = np.full(loads.shape, settings.most_rows)
    batch_of = np.empty(costs.shape, np.int64)
    for row in np.argsort(np.where(alone, -np.inf, -costs), kind="stable").T:
        batch = np.argmin(np.where(room > 0, loads, np.inf), axis=1)
        loads[step, batch] += costs[step, row]
        within_budget = alone[step, row] | (loads[step, batch] <= settings.budget)
        fits = within_budget & (room[step, batch] > 0)
        batch_of[step, row] = np.where(fits, batch, -1)
        room[step, batch] = np.where(alone[step, row], 0, room[step, batch] - 1)
    return batch_of, loads
