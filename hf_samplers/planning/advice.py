"""When a step is too few batches to mix the lengths, and what to set instead."""

import math
from dataclasses import replace

import numpy as np

from .settings import STRATA_NEEDED, Settings
from .table import Table

_UNEVEN_LENGTHS = 0.3  # standard deviation ÷ mean
_NOTABLE_DRIFT = 0.1


def mixes_poorly(table: Table, settings: Settings, drift: float) -> bool:
    groups = settings.strategy != "balanced" and settings.cost == "padded"
    if not (groups and settings.shuffle) or settings.sort_window == 1:
        return False
    costs = table.costs[table.kept]
    uneven = costs.std() > _UNEVEN_LENGTHS * costs.mean()
    return bool(settings.strata < STRATA_NEEDED and uneven and drift > _NOTABLE_DRIFT)


def accumulation_needed(settings: Settings) -> int:
    return settings.accumulation_steps * math.ceil(STRATA_NEEDED / settings.strata)


def better_mixed(table: Table, settings: Settings) -> Settings | None:
    """The same step in more and smaller batches, if the rows allow that."""
    factor = accumulation_needed(settings) // settings.accumulation_steps
    if settings.batch_size is None:
        budget = settings.budget / factor
        budget = budget // 1 if table.lengths.dtype.kind == "i" else budget
        if budget < longest_cost(table):
            return None
        return replace(
            settings, max_tokens=budget, accumulation_steps=settings.accumulation_steps * factor
        )
    return with_fewer_rows(settings, settings.batch_size // factor)


def with_fewer_rows(settings: Settings, most: int) -> Settings | None:
    """A batch size of `most` or less, with the accumulation that keeps a step's rows."""
    product = settings.rows_per_step // settings.num_replicas
    size = next((size for size in range(most, 0, -1) if product % size == 0), None)
    if size is None:
        return None
    return replace(settings, batch_size=size, accumulation_steps=product // size)


def longest_cost(table: Table) -> float:
    """The lowest budget that makes no further row oversize."""
    return float(np.delete(table.costs, table.oversize).max(initial=0))


def as_arguments(settings: Settings) -> dict[str, float]:
    """The training arguments that set the size of these batches and steps."""
    size: dict[str, float] = {"per_device_train_batch_size": settings.batch_size or 0}
    if settings.batch_size is None:
        budget = settings.budget
        size = {"max_tokens_per_batch": int(budget) if budget.is_integer() else budget}
    return {**size, "gradient_accumulation_steps": settings.accumulation_steps}


def spelled(arguments: dict[str, float]) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())
