"""When a step is too few batches to mix the lengths, and what to set instead."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .settings import STRATA_NEEDED, Settings
from .table import CostTable

_UNEVEN_LENGTHS = 0.3  # standard deviation ÷ mean
_NOTABLE_DRIFT = 0.1
_LEAST_STEPS_KEPT = 0.85


def mixes_poorly(table: CostTable, settings: Settings, drift: float) -> bool:
    groups = not settings.keeps_order and settings.cost != "sum"
    if not (groups and settings.shuffle) or settings.sort_window == 1:
        return False
    costs = table.costs[table.kept]
    uneven = costs.std() > _UNEVEN_LENGTHS * costs.mean()
    return bool(settings.strata < STRATA_NEEDED and uneven and drift > _NOTABLE_DRIFT)


def better_mixed(table: CostTable, settings: Settings) -> Settings | None:
    """The same step in more and smaller batches, if the rows allow that."""
    factor = math.ceil(STRATA_NEEDED / settings.strata)
    if settings.batch_size is not None:
        return with_fewer_rows(settings, settings.batch_size // factor)
    budget = settings.budget / factor
    budget = budget // 1 if table.lengths.dtype.kind == "i" else budget
    oversize = settings.oversize
    if budget < longest_cost(table):
        # A row that runs alone needs no more memory than before, but it makes its step larger.
        costs = table.costs[table.kept]
        before, after = (
            (1 / np.maximum(limit // costs, 1)).sum() for limit in (settings.budget, budget)
        )
        if oversize == "drop" or after / factor < _LEAST_STEPS_KEPT * before:
            return None
        oversize = "alone"
    accumulation = settings.accumulation_steps * factor
    return replace(settings, max_tokens=budget, accumulation_steps=accumulation, oversize=oversize)


def as_balanced(settings: Settings, batch_size: int) -> Settings:
    """Random steps of the same size, in enough batches for their split to save padding."""
    balanced = Settings(
        "balanced",
        batch_size=batch_size,
        num_replicas=settings.num_replicas,
        accumulation_steps=settings.accumulation_steps,
    )
    factor = math.ceil(STRATA_NEEDED / balanced.batches_per_step)
    return with_fewer_rows(balanced, max(1, batch_size // factor)) or balanced


def with_fewer_rows(settings: Settings, most: int) -> Settings | None:
    """A batch size of `most` or less, with the accumulation that keeps a step's rows."""
    product = settings.rows_per_step // settings.num_replicas
    size = next((size for size in range(most, 0, -1) if product % size == 0), None)
    if size is None:
        return None
    return replace(settings, batch_size=size, accumulation_steps=product // size)


def longest_cost(table: CostTable) -> float:
    """The lowest budget that makes no further row oversize."""
    return float(np.delete(table.costs, table.oversize).max(initial=0))


def sizes(settings: Settings) -> dict[str, Any]:
    """The training arguments that set the size of these batches and steps."""
    size: dict[str, Any] = {"per_device_train_batch_size": settings.batch_size}
    if settings.batch_size is None:
        budget = settings.budget
        size = {"max_tokens_per_batch": int(budget) if budget.is_integer() else budget}
    return {**size, "gradient_accumulation_steps": settings.accumulation_steps}


def as_arguments(settings: Settings) -> dict[str, Any]:
    strategy = {"batching_strategy": "balanced"} if settings.strategy == "balanced" else {}
    oversize = {} if settings.oversize == "error" else {"oversize": settings.oversize}
    return {**strategy, **sizes(settings), **oversize}


def format_arguments(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
