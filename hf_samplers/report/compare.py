"""The metrics of random batching and of our strategies, from the samplers' own planner."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..base.rng import stock_order
from ..planning import metrics
from ..planning.metrics import Usage
from ..planning.plan import Batches
from ..planning.planner import Planner
from ..planning.settings import Settings
from ..planning.table import CostTable
from .measuring import ReadTokens

_PREFIX_ROWS = 2000  # the share of repeated tokens is measured on about this many


@dataclass(frozen=True, eq=False)
class Outcome:
    """One strategy's first epoch."""

    settings: Settings
    plan: Batches
    usage: Usage
    repeat: float

    @classmethod
    def of(
        cls, first: Batches, second: Batches, lengths: np.ndarray, settings: Settings
    ) -> "Outcome":
        return cls(
            settings, first, Usage.of(first, lengths, settings), metrics.repeat(first, second)
        )

    def figures(self, budget: float) -> dict[str, float]:
        return {
            "useful_share": self.usage.useful_share,
            "drift": self.usage.drift,
            "repeat": self.repeat,
            "peak": float(self.usage.costs.max() / budget),
            "steps": self.usage.steps,
        }


def planner_for(lengths: np.ndarray, settings: Settings) -> Planner:
    return Planner(CostTable(lengths, settings), settings, None, stock_order)


def planned(lengths: np.ndarray, settings: Settings) -> Outcome:
    planner = planner_for(lengths, settings)
    first, second = (
        planner.plan(epoch).head(planner.steps * settings.batches_per_step) for epoch in (0, 1)
    )
    return Outcome.of(first, second, lengths, settings)


def at_random(lengths: np.ndarray, settings: Settings, stored: np.ndarray | None = None) -> Outcome:
    """The stock Trainer's batches, without the rows that it repeats to fill the last step.

    Rows that are `stored` with their padding cost that width.
    """
    size = settings.rows_per_step // settings.batches_per_step
    first, second = (
        metrics.random_batches(stock_order(len(lengths), epoch), size, settings.batches_per_step)
        for epoch in (0, 1)
    )
    outcome = Outcome.of(first, second, lengths, settings)
    if stored is None:
        return outcome
    costs = Usage.of(first, stored, settings).costs
    return replace(outcome, usage=replace(outcome.usage, costs=costs))


def plain_swap(lengths: np.ndarray, settings: Settings) -> Outcome:
    """The stock Trainer's steps without their padding, each split evenly over its batches."""
    balanced = replace(
        settings, strategy="balanced", max_batch_size=settings.batch_size, cost="sum"
    )
    return planned(lengths, balanced)


def _distinct(sequences: list[Any]) -> int:
    """In sorted order, a sequence shares its longest prefix with the one before it."""
    pairs = pairwise(sorted(sequences))
    agreeing = (np.equal(one[: len(other)], other[: len(one)]) for one, other in pairs)
    return sum(map(len, sequences)) - sum(int(np.logical_and.accumulate(a).sum()) for a in agreeing)


@dataclass(frozen=True)
class Sharing:
    """A rank's real tokens in a step, divided by those that it computes."""

    by_default: float = 1
    in_one_pass: float = 1
    room: int = 0  # that one pass needs


def shared_prefixes(
    batches: Batches, settings: Settings, read_tokens: ReadTokens, max_length: Any
) -> Sharing:
    steps: dict[tuple[int, int], list[list[Any]]] = {}
    for batch in np.flatnonzero((batches.starts < _PREFIX_ROWS) & (batches.sizes > 0)).tolist():
        sequences = [one[:max_length] for one in read_tokens(batches.batch(batch).tolist())]
        place = batch // settings.batches_per_step, batch % (settings.num_replicas or 1)
        steps.setdefault(place, []).append(sorted(sequences))
    room = total = computed = least = enough = 0
    for step in steps.values():
        room = max(room, *(len(batch) * max(map(len, batch)) for batch in step))
        passes: list[list[Any]] = [[]]
        for rows in sorted(step):
            if passes[-1] and _distinct(passes[-1] + rows) > room:
                passes.append([])
            passes[-1] += rows
        whole = [sequence for batch in step for sequence in batch]
        distinct = _distinct(whole)
        total, least = total + sum(map(len, whole)), least + distinct
        computed, enough = computed + sum(map(_distinct, passes)), max(enough, distinct)
    return Sharing(total / computed, total / least, enough) if total else Sharing()


def with_budget(settings: Settings, budget: float) -> Settings:
    return replace(
        settings, strategy="token_budget", batch_size=None, max_tokens=budget, oversize="alone"
    )


def budget_for_steps(lengths: np.ndarray, settings: Settings, steps: int) -> float:
    """About the smallest budget that takes at most `steps` steps, longer rows running alone."""
    costs = lengths.reshape(len(lengths), -1).sum(axis=1)
    scale = 1 if lengths.dtype.kind == "i" else 100  # the budget is whole tokens, or hundredths

    def fits(budget: int) -> bool:
        return planner_for(lengths, with_budget(settings, budget / scale)).steps <= steps

    even = costs.sum(dtype=float) / (steps * settings.batches_per_step)
    low = high = max(1, math.ceil(even * scale))
    stride = max(1, low // 32)
    while not fits(high):
        low, high, stride = high + 1, high + stride, stride * 2
    while high - low > high // 1000:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle + 1, high)
    return high / scale
