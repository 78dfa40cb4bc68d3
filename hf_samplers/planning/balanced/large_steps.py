"""Split one step of very many batches, where the ways for small steps would stall."""

from dataclasses import replace
from functools import partial

import numpy as np

from ..budget.cut import cut_finer, cut_sequence
from ..cost import batch_costs
from ..settings import Settings

_MANY_BATCHES = 256


def is_large(settings: Settings) -> bool:
    """Planner 1 has only the search for small steps. Packing gives the same batches either way."""
    has_method = settings.planner > 1 or settings.cost == "sum"
    return has_method and settings.batches_per_step > _MANY_BATCHES


def fill_sorted(
    settings: Settings, widths: list[float], alone: int, cap: float, load: float
) -> tuple[list[int], list[int], float]:
    """Hand out the sorted rows of one column, aiming at `load` on each rank.

    Returns each batch's size and rank, and the slowest rank's load. Rows may be left over.
    Plain numbers are many times quicker here than arrays with one step in them.
    """
    sizes = []
    ranks = []
    loads = [0.0] * settings.num_replicas
    start, most_rows = 0, settings.most_rows
    spare = len(widths) - settings.batches_per_step  # rows beyond one for each batch
    for rounds_left in range(settings.accumulation_steps, 0, -1):
        for rank in sorted(range(len(loads)), key=loads.__getitem__):
            width, limit = widths[start], min((load - loads[rank]) / rounds_left, cap)
            size = 1 if start < alone else max(1, int(min(limit / width + 1, spare + 1, most_rows)))
            while size > 1 and size * width > limit:
                size -= 1
            loads[rank] += size * width
            start, spare = start + size, spare + 1 - size
            sizes.append(size)
            ranks.append(rank)
    return sizes, ranks, max(loads)


def cut_sorted(
    widths: np.ndarray, alone: int, cap: float, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """For several columns, the sizes and costs of equally costly batches, after `alone` rows.

    So many batches hold little padding wherever they end, and assigning them evens out the ranks.
    """
    shared, count = widths[alone:], settings.batches_per_step - alone
    cut = partial(cut_sequence, shared, replace(settings, max_tokens=None))
    # Without a limit, no batch can cost more than all rows in one.
    cap = min(cap, len(shared) * float(shared.max(axis=0).sum()))
    bounds = np.concatenate([np.arange(alone), alone + cut_finer(cut, cut(cap), count, cap)])
    return np.diff(bounds), batch_costs(widths, bounds, settings.cost)[0]


def pack_in_rounds(
    costs: np.ndarray, alone: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Give each row, longest first, to the lightest batch. A row that fits none gets -1."""
    order = np.argsort(np.where(alone, -np.inf, -costs), kind="stable")
    loads = np.zeros(settings.batches_per_step)
    room = np.full(len(loads), settings.most_rows)
    batch_of, done = np.full(len(costs), -1), 0
    while done < len(costs) and room.any():
        takers = np.flatnonzero(room)
        takers = takers[np.argsort(loads[takers], kind="stable")][: len(costs) - done]
        rows = order[done : done + len(takers)]
        after = loads[takers] + costs[rows]
        # A round ends where a batch that it has served could be the lightest again.
        in_turn = loads[takers[1:]] < np.minimum.accumulate(after)[:-1]
        served = 1 + int(np.argmin(np.append(in_turn, False)))
        takers = takers[:served]
        rows = rows[:served]
        after = after[:served]
        batch_of[rows] = np.where(alone[rows] | (after <= settings.budget), takers, -1)
        loads[takers], room[takers] = after, np.where(alone[rows], 0, room[takers] - 1)
        done += served
    return batch_of, loads
