"""The plan of one window of a stream."""

from dataclasses import replace

import numpy as np

from .. import seeds
from ..plan import Batches
from ..settings import Settings
from ..table import CostTable
from . import assign
from .arrange import RowsToBatch, has_whole_batches


def plan_window(
    table: CostTable, settings: Settings, reader: tuple[int, int, int], first_step: int, last: bool
) -> tuple[Batches | None, int]:
    """One rank's steps for a window, and how many of its rows they use up.

    The rows left over are the window's tail, so the next window simply starts at them.
    `reader` is the epoch, the worker and the rank.
    """
    one_rank = replace(settings, num_replicas=1, drop_last=settings.drop_last or not last)
    window = 1 if settings.sort_window == 1 else None
    pool = RowsToBatch(table, one_rank, table.kept, window, has_whole_batches(table, settings))
    steps = pool.whole_steps()
    if not last and not pool.whole_batches:
        # The final batch got what was left, and the rows to come may fill it.
        steps = (pool.fewest - 1) // one_rank.batches_per_step
    if steps <= 0:
        return None, len(table) if last or not pool.size else 0
    kept = pool.trimmed(steps)
    used = len(table) if last or kept.size == pool.size else int(table.kept[kept.size])
    rng = seeds.generator(settings.seed, seeds.STREAM, *reader, first_step)

    def to_steps(costs: np.ndarray, widths: np.ndarray) -> np.ndarray:
        grid = _assign_unseen(costs, widths, settings, reader, first_step)
        return (
            grid if settings.num_replicas > 1 else assign.shuffle_steps(grid, widths, one_rank, rng)
        )

    return kept.arrange(steps, rng, to_steps, first=first_step == 0), used


def _assign_unseen(
    costs: np.ndarray,
    widths: np.ndarray,
    settings: Settings,
    reader: tuple[int, int, int],
    first_step: int,
) -> np.ndarray:
    """Order one rank's batches so that they suit the other ranks', without seeing those.

    All ranks draw the same random number for a step. Where they rank batches by cost with it,
    they have their cheap ones together and none waits. Where they rank by length, each turns the
    number by its own share of a circle, and the step gets all lengths.
    """
    epoch, worker, rank = reader
    per_step = settings.accumulation_steps
    strata = assign.by_strata(widths if settings.cost != "sum" else costs, per_step).T
    shared = np.random.PCG64(seeds.derive(settings.seed, seeds.STREAM, epoch, worker))
    numbers = shared.advance(2 * first_step).random_raw((strata.shape[1], 2)).T
    turned = numbers[1] + np.uint64(2**64 * rank // settings.num_replicas)
    # Under a budget it is the batches of few, long rows whose costs differ.
    costs_vary = settings.strategy == "token_budget" and settings.cost != "sum"
    by_cost = per_step // 2 if costs_vary else per_step
    grid = np.empty_like(strata)
    for place, batches in enumerate(strata):
        if place < by_cost:
            batches = batches[np.argsort(-costs[batches], kind="stable")]
        # Every other stratum runs backwards, which evens the steps out.
        order = np.argsort(numbers[0] if place < by_cost else turned, kind="stable")
        grid[place, order] = batches[:: -1 if place % 2 else 1]
    return grid.T
