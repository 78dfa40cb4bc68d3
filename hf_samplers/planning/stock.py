"""Where the stock Trainer stood, as one of our positions."""

import math
from dataclasses import replace

from .planner import Planner
from .position import Position, Segment, follow
from .settings import Settings


def position_after_stock(planner: Planner, stock: Settings, step: int, epoch: float) -> Position:
    """Its steps are those of our random strategy, so they are replayed as such a segment."""
    rows = len(planner.table)
    rounds = rows * stock.accumulation_steps / stock.rows_per_step
    rounds = math.floor(rounds) if stock.drop_last else math.ceil(rounds)
    number, steps = divmod(step, max(1, math.ceil(rounds / stock.accumulation_steps)))
    if not rounds or not math.isclose(epoch, number + steps * stock.accumulation_steps / rounds):
        raise LookupError(f"its step and epoch don't fit a data set of {rows} rows")
    if not planner.draw.is_fixed or planner.draw.layer_count > 1:
        raise LookupError("this run draws or repeats rows, and that one didn't")
    checksum = planner.under(stock).plan(number).checksum
    segment = Segment(stock, steps * stock.batches_per_step, checksum)
    return follow(planner, number, [segment], planner.settings.num_replicas)


def stock_steps(settings: Settings, dealt_by: str | None) -> Settings:
    """The stock Trainer's steps: in its own batches, or dealt by a cost with as many rows."""
    if dealt_by is None:
        plain = {"max_batch_size": None, "cost": "padded", "stock_tail": False}
        return replace(settings, strategy="random", **plain)  # type: ignore[arg-type]
    most = settings.batch_size
    return replace(
        settings, strategy="balanced", max_batch_size=most, cost=dealt_by, stock_tail=True
    )
