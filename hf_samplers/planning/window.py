"""The plan of one window of a stream."""

from dataclasses import replace

import numpy as np

from . import seeds
from .arrange import Pool
from .metrics import Usage
from .plan import Batches
from .settings import Settings
from .table import Table


def plan_window(
    table: Table, settings: Settings, reader: tuple[int, int, int], first_step: int, last: bool
) -> tuple[Batches | None, int]:
    """One rank's steps for a window, and how many of its rows they use up.

    The rows left over are the window's tail, so the next window simply starts at them.
    `reader` is the epoch, the worker and the rank.
    """
    alone = replace(settings, num_replicas=1, drop_last=settings.drop_last or not last)
    pool = Pool(table, alone, table.kept, 1 if settings.sort_window == 1 else None)
    steps = pool.whole_steps()
    if not last and settings.max_tokens:
        # The final batch got what was left, and the rows to come may fill it.
        steps = (pool.fewest - 1) // alone.batches_per_step
    if steps <= 0:
        return None, len(table) if last or not pool.size else 0
    kept = pool.trimmed(steps)
    used = len(table) if last or kept.size == pool.size else int(table.kept[kept.size])
    rng = seeds.generator(settings.seed, seeds.STREAM, *reader, first_step)
    plan = kept.arrange(steps, rng, refine=False)
    if settings.shuffle and settings.num_replicas > 1:
        plan = _in_step_with_other_ranks(plan, table, settings, reader[:2], first_step)
    return plan, used


def _in_step_with_other_ranks(
    plan: Batches, table: Table, settings: Settings, path: tuple[int, int], first_step: int
) -> Batches:
    """Order the steps so that all ranks, without talking, have their cheap steps together.

    They share one random number per step, and each gives its costliest step the lowest.
    """
    _, costs = Usage.by_batch(plan, table.lengths, settings)
    loads = np.cumsum(costs.reshape(-1, plan.per_step), axis=1)[:, -1]
    shared = np.random.PCG64(seeds.derive(settings.seed, seeds.STREAM, *path))
    numbers = shared.advance(first_step).random_raw(len(loads))
    if first_step == 0:
        loads[0], numbers[0] = np.inf, 0  # the worst batches stay first
    order = np.empty(len(loads), np.int64)
    order[np.argsort(numbers, kind="stable")] = np.argsort(-loads, kind="stable")
    grid = np.arange(len(plan)).reshape(len(loads), -1)[order].ravel()
    return replace(plan, starts=plan.starts[grid], sizes=plan.sizes[grid])
