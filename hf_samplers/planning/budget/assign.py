"""Which batches share a step, in what order the steps run, and which rank gets which batch.

A grid is an array of batch numbers with one row per step.
"""

import numpy as np

from ..settings import STRATA_NEEDED, Settings

_POOLED_FROM = 8  # batches in a step
_DRIFT_PENALTY = 0.4  # against the share of a step that is spent waiting


def _descending(batches: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.take_along_axis(batches, np.argsort(-keys[batches], kind="stable"), axis=-1)


def _shuffled(members: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Each row of the array in an order of its own."""
    order = np.argsort(rng.random_sample(members.shape), kind="stable")
    return np.take_along_axis(members, order, axis=1)


def by_cost(costs: np.ndarray, per_step: int) -> np.ndarray:
    """A step takes batches of like cost."""
    return np.argsort(-costs, kind="stable").reshape(-1, per_step)


def by_strata(widths: np.ndarray, per_step: int) -> np.ndarray:
    """A step takes one batch from each length stratum."""
    return np.argsort(-widths, kind="stable").reshape(per_step, -1).T


def of_like_cost(grid: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Line the strata up by cost, so that the batches of a step take equally long."""
    strata, per_step = _descending(grid.T, costs), grid.shape[1]
    grid = strata.T.copy()
    if per_step >= _POOLED_FROM:
        # Batches of a few long rows fill the budget unevenly. Pooling the longer half of the
        # strata lets a step give every rank an equally empty one, so that none waits.
        half = per_step // 2
        grid[:, :half] = _descending(strata[:half].ravel(), costs).reshape(-1, half)
    return grid


def by_rounds(costs: np.ndarray, settings: Settings) -> np.ndarray:
    """The ranks run batches of like cost together, and the accumulation spans the strata."""
    rounds = np.argsort(-costs, kind="stable").reshape(-1, settings.num_replicas)
    steps = len(costs) // settings.batches_per_step
    # Steps are evened out just as ranks are: the lightest so far takes the costliest round.
    assigned = onto_ranks(costs[rounds[None, :, 0]], steps).reshape(-1, steps)
    return rounds[assigned.T].reshape(steps, -1)


def refine(
    grid: np.ndarray, costs: np.ndarray, sizes: np.ndarray, rng: np.random.RandomState
) -> np.ndarray:
    """Swap batches of one stratum between steps, wherever that lessens waiting and drift.

    The work is capped: in a large plan, sorting alone finds batches of like cost.
    """
    steps, per_step = grid.shape
    if min(steps, per_step) < 2:
        return grid
    # Whole numbers add up alike on every CPU.
    prices = np.rint(costs * (2**20 / costs.max())).astype(np.int64)
    row_price, step_price = prices.sum() / sizes.sum(), prices.sum() / steps
    spread = np.abs(sizes * steps * per_step - sizes.sum()).sum() / (sizes.sum() * grid.size)
    half = per_step // 2

    def badness(members: np.ndarray) -> np.ndarray:
        ascending = np.sort(prices[members])
        price = ascending.sum(axis=-1)
        # The rows of a step must not depend on the ranks, so it has to suit both of the
        # jobs that wait most: two batches on each rank, and one.
        paired = (ascending[..., :half] + ascending[..., : -half - 1 : -1]).max(axis=-1) * half
        paid = 0.8 * paired + 0.2 * ascending[..., -1] * per_step
        drift = (sizes[members].sum(axis=-1) * row_price - price) / (step_price * max(spread, 0.01))
        return paid / step_price + _DRIFT_PENALTY * drift * drift

    grid = grid.copy()
    pairs = np.arange(steps // 2)
    swaps = np.arange(4)[:, None]
    for _ in range(min(300, grid.size // 2, 500_000 // grid.size)):
        chosen = rng.permutation(steps)[: 2 * len(pairs)].reshape(2, -1)
        members = np.repeat(grid[chosen][:, None], len(swaps) + 1, axis=1)
        places = rng.randint(per_step, size=(len(swaps), len(pairs)), dtype=np.int64)
        members[:, swaps + 1, pairs, places] = members[::-1, swaps + 1, pairs, places]
        first, second = badness(members)
        grid[chosen] = members[:, np.argmin(first + second, axis=0), pairs]
    return grid


def shuffle_steps(
    grid: np.ndarray, widths: np.ndarray, settings: Settings, rng: np.random.RandomState
) -> np.ndarray:
    """Shuffle the steps. If one can't span the lengths, every few neighbours do so together.

    The optimizer's momentum then averages over all lengths, which lowers the held-out loss.
    """
    # With a fixed row count, the longest batch holds most of a step's tokens.
    spans = settings.strata >= STRATA_NEEDED and settings.strategy != "sortish"
    if spans or settings.cost == "sum" or settings.sort_window == 1:
        return grid[rng.permutation(len(grid))]
    by_length = np.argsort(-widths[grid].max(axis=1), kind="stable")
    places = np.arange(-(-len(grid) // STRATA_NEEDED) * STRATA_NEEDED).reshape(STRATA_NEEDED, -1)
    order = _shuffled(_shuffled(places, rng).T, rng).ravel()
    return grid[by_length[order[order < len(grid)]]]


def worst_first(grid: np.ndarray, costs: np.ndarray, longest: int) -> np.ndarray:
    """Bring the costliest batch and the batch `longest` into the first step.

    A step of one batch can hold only the costliest, so `longest` runs second.
    """
    grid = grid.copy()

    def find(batch: int) -> tuple[int, int]:
        return divmod(int(np.argmax(grid == batch)), grid.shape[1])

    # Of equally costly batches the last has the shortest rows, and so keeps the step mixed.
    costliest = int(np.flatnonzero(costs == costs.max())[-1])
    costliest = longest if costs[longest] == costs.max() else costliest
    step, place = find(costliest)
    grid[[0, step]] = grid[[step, 0]]
    source = find(longest)
    if source[0] > 0:
        # A batch of the same stratum leaves, if it can, so both steps stay as mixed as they were.
        swapped = source[1] if source[1] != place else abs(place - 1)
        target = (0, swapped) if grid.shape[1] > 1 else (1, 0)
        grid[source], grid[target] = grid[target], grid[source]
    return grid


def without_idle_steps(grid: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Give each step that holds only fillers a batch from the last step that has two."""
    grid = grid.copy()
    for idle in np.flatnonzero(~sizes[grid].any(axis=1)):
        step = np.flatnonzero(np.count_nonzero(sizes[grid], axis=1) > 1)[-1]
        place = np.flatnonzero(sizes[grid[step]])[-1]
        grid[idle, 0], grid[step, place] = grid[step, place], grid[idle, 0]
    return grid


def onto_ranks(costs: np.ndarray, num_replicas: int) -> np.ndarray:
    """For costs of shape (steps, batches), the order in each step that evens out the ranks."""
    order = np.argsort(-costs, kind="stable")
    loads = np.zeros((len(costs), num_replicas))
    for start in range(0, costs.shape[1], num_replicas):
        batches = order[:, start : start + num_replicas]
        np.put_along_axis(batches, np.argsort(loads, kind="stable"), batches.copy(), axis=1)
        loads += np.take_along_axis(costs, batches, axis=1)
    return order
