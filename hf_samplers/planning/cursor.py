"""A position in an epoch, and how it is saved and found again under any settings."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from .plan import Plan
from .planner import PLANNER_VERSION, Planner
from .settings import Settings, whole
from .state import seal, unseal

AFRESH = "start the epoch afresh (ignore_data_skip=True in the training arguments)"


@dataclass(frozen=True)
class Segment:
    """A part of an epoch that ran under one set of settings."""

    settings: Settings
    batches: int  # taken, over all ranks
    checksum: int


class Cursor:
    """The one mutable thing in planning: an epoch, and how many of its batches are taken."""

    def __init__(self, planner: Planner, epoch: int = 0) -> None:
        self.planner = planner
        self._open(epoch)

    def _open(self, epoch: int) -> None:
        self.epoch = epoch
        self.done = 0
        self.start = 0  # the loaded position
        self.resumed = False  # whether no pass has begun there yet
        self.past: tuple[Segment, ...] = ()
        self.past_share = 0.0  # of the epoch's rows, those that `past` took
        self.changes: list[str] = []  # how the loaded state's settings differ from ours
        self.saved_ranks = self.planner.settings.num_replicas
        self._plan: Plan | None = None

    @property
    def plan(self) -> Plan:
        """What is left of the epoch after `past`."""
        if self._plan is None:
            self._plan = self.planner.plan(self.epoch)
        return self._plan

    @property
    def finished(self) -> bool:
        return self._plan is not None and self.done >= len(self._plan)

    @property
    def step(self) -> int:
        """Steps finished in this epoch."""
        earlier = sum(part.batches // part.settings.batches_per_step for part in self.past)
        return earlier + self.done // self.planner.settings.batches_per_step

    @property
    def steps_left(self) -> int:
        """In this epoch."""
        return (len(self.plan) - self.done) // self.planner.settings.batches_per_step

    @property
    def share(self) -> float:
        """How much of the epoch is done."""
        if self.finished:
            return 1.0
        return self.past_share + (1 - self.past_share) * self.done / len(self.plan)

    def set_epoch(self, epoch: int) -> None:
        if whole("epoch", epoch, least=0) != self.epoch:
            self._open(int(epoch))

    def rewind(self) -> None:
        """Prepare a pass. It begins at the loaded position until one pass has run to the end."""
        if self.finished and not self.resumed:
            if self.past:
                self._open(self.epoch)
            self.start = 0
        self.done = self.start

    def advance(self, plan: Plan, done: int) -> None:
        # An iterator left over from another epoch must not move this one.
        if plan is self._plan:
            self.done = done

    def state_dict(self) -> dict[str, Any]:
        current = Segment(self.planner.settings, self.done, self.plan.checksum)
        return seal(
            "batches",
            {
                "planner": PLANNER_VERSION,
                "rows": len(self.planner.table),
                "fingerprint": self.planner.fingerprint,
                "epoch": self.epoch,
                "segments": [asdict(segment) for segment in (*self.past, current)],
            },
        )

    def load_state_dict(self, state: Any, stride: int = 1) -> None:
        """Go to a saved position. The reader takes `stride` batches of the plan at a time."""
        content = unseal("batches", state)
        self._check_fits(content)
        segments = [
            Segment(Settings(**part["settings"]), part["batches"], part["checksum"])
            for part in content["segments"]
        ]
        self.follow(content["epoch"], segments, stride)

    def _check_fits(self, content: dict[str, Any]) -> None:
        if content["planner"] != PLANNER_VERSION:
            raise ValueError(
                f"This state comes from planner version {content['planner']}, and this "
                f"hf_samplers has version {PLANNER_VERSION}. Upgrade hf_samplers."
            )
        rows = len(self.planner.table)
        if content["rows"] != rows:
            differs = f"{content['rows']} rows, and this data set has {rows}"
        elif content["fingerprint"] != self.planner.fingerprint:
            differs = "other lengths or weights, or the same rows in another order"
        else:
            return
        raise ValueError(
            f"This state was saved for {differs}. Resume with the same data, or {AFRESH}."
        )

    def follow(self, epoch: int, segments: list[Segment], stride: int) -> None:
        """Replay `segments`, then plan the rows that they leave under our own settings."""
        past: list[Segment] = []
        due: np.ndarray | None = None
        all_rows = 0

        def plan_under(settings: Settings) -> Plan:
            planner = self.planner.under(settings)
            if due is None:
                return planner.plan(epoch)
            before = past[-1].settings
            shuffled = before.strategy == "balanced" and before.shuffle
            return planner.plan_rest(due, epoch, len(past), shuffled)

        ours, last = self.planner.settings, segments[-1]
        # The same steps can be dealt to other ranks, unless one of them is half done.
        keeps_plan = (last.settings == ours and last.batches % stride == 0) or (
            last.settings.same_steps(ours) and last.batches % ours.batches_per_step == 0
        )
        for segment in segments:
            plan = plan_under(ours if segment is last and keeps_plan else segment.settings)
            if plan.checksum != segment.checksum:
                raise ValueError(
                    "The plan rebuilt from this state differs from the one that ran. Resume with "
                    f"the versions of hf_samplers and torch that saved it, or {AFRESH}."
                )
            if segment is last and keeps_plan:
                break
            if segment.batches:
                all_rows = all_rows or len(plan.rest(0))
                due = plan.rest(segment.batches)
                due = due if segment.batches < len(plan) else due[:0]
                past.append(segment)
        if not keeps_plan:
            plan = plan_under(ours)
        self._open(epoch)
        self._plan, self.past, self.resumed = plan, tuple(past), True
        self.done = self.start = last.batches if keeps_plan else 0
        self.past_share = 0.0 if due is None else 1 - len(due) / all_rows
        self.changes, self.saved_ranks = last.settings.differences(ours), last.settings.num_replicas
