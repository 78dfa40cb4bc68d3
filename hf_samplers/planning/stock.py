"""Where the stock Trainer stood, as one of our positions."""

import math
from dataclasses import replace

from .planner import Planner
from .position import Position, Segment, follow
from .settings import Settings


def position_after_stock(planner: Planner, stock: Settings, step: int, epoch: float) -> Position:
    """Its steps are those of our balanced strategy, so they are replayed as such a segment."""
    rows = len(planner.table)
    rounds = rows * stock.accumulation_steps / stock.rows_per_step
    rounds = math.floor(rounds) if stock.drop_last else math.ceil(rounds)
    number, steps = divmod(step, max(1, math.ceil(rounds / stock.accumulation_steps)))
    if not rounds or not math.isclose(epoch, number + steps * stock.accumulation_steps / rounds):
        raise LookupError(f"its step and epoch don't fit a data set of {rows} rows")
    if not planner.draw.is_fixed or planner.draw.layer_count > 1:
        raise LookupError("this run draws or repeats rows, and that one didn't")
    stock = replace(stock, drop_last=False)
    checksum = planner.under(stock).plan(number).checksum
    segment = Segment(stock, steps * stock.batches_per_step, checksum)
    return follow(planner, number, [segment], planner.settings.num_replicas)
