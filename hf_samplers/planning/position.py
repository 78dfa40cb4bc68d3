"""A position in an epoch, and how it is saved and found again under any settings."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .plan import Batches, Plan
from .planner import Planner
from .settings import PLANNER_VERSION, Settings
from .state import make_state, read_state

AFRESH = "start the epoch afresh (ignore_data_skip=True in the training arguments)"


@dataclass(frozen=True)
class Segment:
    """A part of an epoch that ran under one set of settings."""

    settings: Settings
    batches: int  # taken, over all ranks
    checksum: int
    split: int | None = None  # the plan's split_checksum


@dataclass(frozen=True, eq=False)
class Epoch:
    """What is left of an epoch after the segments in `past`. It is planned when first asked."""

    planner: Planner
    number: int
    past: tuple[Segment, ...] = ()
    past_share: float = 0.0  # of the epoch's rows, those that `past` took
    replayed: Plan | None = None
    version: int = PLANNER_VERSION  # of the planner that began it

    @cached_property
    def plan(self) -> Plan:
        return self.planner.plan(self.number) if self.replayed is None else self.replayed


@dataclass(frozen=True)
class Position:
    """How far a run over a table has come."""

    within: Epoch
    done: int = 0  # batches of the plan, over all ranks
    saved_under: Settings | None = None  # if it comes from a state

    @classmethod
    def start(cls, planner: Planner, epoch: int = 0) -> "Position":
        return cls(Epoch(planner.with_shapes(None), epoch))

    def at_epoch(self, epoch: int) -> "Position":
        if epoch == self.epoch and not self.within.past:
            return Position(self.within)  # which keeps the plan
        return Position.start(self.planner, epoch)

    def after(self, batches: int) -> "Position":
        return replace(self, done=self.done + batches)

    @property
    def planner(self) -> Planner:
        return self.within.planner

    @property
    def plan(self) -> Plan:
        return self.within.plan

    @property
    def epoch(self) -> int:
        return self.within.number

    @property
    def begun(self) -> bool:
        return bool(self.done or self.within.past)

    @property
    def finished(self) -> bool:
        return self.begun and self.done >= len(self.plan)

    @property
    def taken(self) -> int:
        return self.done // self.planner.settings.num_replicas

    @property
    def step(self) -> int:
        earlier = sum(part.batches // part.settings.batches_per_step for part in self.within.past)
        per_step = self.planner.settings.batches_per_step
        is_short_last = self.done % per_step > 0 and self.finished
        return earlier + self.done // per_step + is_short_last

    @property
    def steps_left(self) -> int:
        """Steps that have not begun."""
        per_step = self.planner.settings.batches_per_step
        return math.ceil(len(self.plan) / per_step) - math.ceil(self.done / per_step)

    @property
    def share(self) -> float:
        if self.finished:
            return 1.0
        past = self.within.past_share
        return past + (1 - past) * self.done / len(self.plan)

    def state_dict(self) -> dict[str, Any]:
        settings, plan = replace(self.planner.settings, planner=self.within.version), self.plan
        current = Segment(settings, self.done, plan.checksum, plan.split_checksum(self.done))
        return make_state(
            "batches",
            {
                "planner": self.within.version,
                "rows": len(self.planner.table),
                "fingerprint": self.planner.fingerprint,
                "epoch": self.epoch,
                "segments": [asdict(segment) for segment in (*self.within.past, current)],
            },
        )


def restore(planner: Planner, state: Any, stride: int = 1) -> Position:
    """The saved position, for a reader that takes `stride` batches of the plan at a time."""
    content = read_state("batches", state)
    _check_fits(planner, content)
    segments = [
        Segment(**{**part, "settings": Settings(**part["settings"])})
        for part in content["segments"]
    ]
    return follow(planner, content["epoch"], segments, stride)


def _check_fits(planner: Planner, content: dict[str, Any]) -> None:
    if content["planner"] > PLANNER_VERSION:
        raise ValueError(
            f"This state comes from planner version {content['planner']}, and this "
            f"hf_samplers has version {PLANNER_VERSION}. Upgrade hf_samplers."
        )
    rows, fingerprints = len(planner.table), (content["fingerprint"], planner.fingerprint)
    if content["rows"] != rows:
        differs = f"{content['rows']} rows, and this data set has {rows}"
    elif None not in fingerprints and fingerprints[0] != fingerprints[1]:
        differs = "other lengths, weights or sources, or the same rows in another order"
    else:
        return
    raise ValueError(f"This state was saved for {differs}. Resume with the same data, or {AFRESH}.")


def follow(planner: Planner, epoch: int, segments: list[Segment], stride: int) -> Position:
    """Replay `segments`, then plan the rows that they leave under the planner's own settings."""
    last = segments[-1]
    ours = replace(planner.settings, planner=last.settings.planner)
    past: list[Segment] = []
    due: np.ndarray | None = None
    all_rows = 0

    def plan_under(settings: Settings) -> Plan:
        if due is None:
            return planner.under(settings).plan(epoch)
        before = past[-1].settings
        shuffled = before.keeps_order and before.shuffle
        return planner.under(settings).plan_rest(due, epoch, len(past), shuffled)

    def position(plan: Plan, done: int) -> Position:
        past_share = 0.0 if due is None else 1 - len(due) / all_rows
        shapes = plan.shapes if past and isinstance(plan, Batches) else None
        within = Epoch(
            planner.with_shapes(shapes), epoch, tuple(past), past_share, plan, ours.planner
        )
        saved_under = replace(last.settings, planner=PLANNER_VERSION)
        return Position(within, min(done, len(plan)), saved_under)

    for segment in segments:
        if segment is last and (done := _carried_over(last, ours, stride)) is not None:
            plan = plan_under(ours)
            if _is_same(plan, last, compare_split=last.settings == ours):
                return position(plan, done)
        plan = _replayed(planner, segment, plan_under, is_ours=segment.settings == ours)
        if segment.batches:
            finished = segment.batches >= len(plan)
            all_rows = all_rows or len(plan.rest(0))
            due = plan.rest(0)[:0] if finished else plan.rest(segment.batches)
            # A short last step counts as a step.
            spare = -segment.batches % segment.settings.batches_per_step if finished else 0
            past.append(replace(segment, batches=segment.batches + spare))
    return position(plan_under(ours), 0)


def _replayed(
    planner: Planner, segment: Segment, plan_under: Callable[[Settings], Plan], is_ours: bool
) -> Plan:
    """The plan that `segment` ran. Raises if it can't be rebuilt."""
    settings = segment.settings
    if settings.mixes or not settings.keeps_order:
        _require_lengths(planner, settings)
    plan = plan_under(settings)
    in_mid_step = segment.batches % settings.batches_per_step > 0 and segment.batches < len(plan)
    if in_mid_step and not settings.stock_batches:
        _require_lengths(planner, settings)
    # At a step's end, the rows that are left don't depend on the split.
    if not _is_same(plan, segment, compare_split=is_ours or in_mid_step):
        raise ValueError(
            "The plan rebuilt from this state differs from the one that ran. Resume with "
            "the data, and the versions of hf_samplers and torch, that saved it (with lengths "
            f"if it had them, and without if not), or {AFRESH}."
        )
    return plan


def _is_same(plan: Plan, segment: Segment, compare_split: bool) -> bool:
    if plan.checksum != segment.checksum:
        return False
    is_open = segment.split is None or not compare_split
    return is_open or plan.split_checksum(segment.batches) in (None, segment.split)


def _carried_over(last: Segment, ours: Settings, stride: int) -> int | None:
    """How many batches of our own plan `last` stands for, if it took the same steps."""
    if last.settings == ours and last.batches % stride == 0:
        return last.batches
    # The same steps can be assigned to other ranks, unless one of them is half done.
    steps, begun = divmod(last.batches, last.settings.batches_per_step)
    return steps * ours.batches_per_step if last.settings.same_steps(ours) and not begun else None


def _require_lengths(planner: Planner, settings: Settings) -> None:
    if not planner.table.has_lengths:
        what = "a mixture" if settings.mixes else f"the {settings.strategy} strategy"
        raise ValueError(
            f"This state was saved under {what}, and the rows that it left can't be found without "
            f"the lengths. Resume with that, or {AFRESH}."
        )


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
