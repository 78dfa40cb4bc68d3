"""How long a run is, and where the learning rate stands, when the steps per epoch change."""

import math
import warnings
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau


@dataclass(frozen=True)
class Schedule:
    """Maps our steps onto the schedule as it was first laid out.

    Exact fractions let a resumed run find the very learning rates of an uninterrupted one.
    """

    steps_per_epoch: Fraction  # when the run began
    step: int = 0
    place: Fraction = Fraction(0)  # on the first schedule, at `step`
    pace: Fraction = Fraction(1)
    skipped: Fraction = Fraction(0)  # what epochs that ended early have left of it

    def without(self, steps: int) -> "Schedule":
        return replace(self, skipped=self.skipped + steps * self.pace)

    def length(self, epochs: float) -> int:
        return math.ceil(round(epochs * self.steps_per_epoch, 9))

    def at(self, step: int) -> Fraction:
        return self.place + (step - self.step) * self.pace

    def stretched(self, step: int, last_step: int, epochs: float) -> "Schedule":
        """From `step` on, at the pace that reaches the schedule's end at `last_step`."""
        place = self.at(step)
        left = max(self.length(epochs) - self.skipped - place, Fraction(0))
        pace = left / max(last_step - step, 1)
        return replace(self, step=step, place=place, pace=pace)


class RatePacer:
    """Keeps a scheduler going on from its present rate, at a schedule's pace."""

    def __init__(self, scheduler: Any, is_ours: bool, state: Any) -> None:
        self._scheduler, self._state = scheduler, state
        self._can_pace = is_ours and isinstance(scheduler, LambdaLR)
        self._paced = False
        self._rates = Schedule(Fraction(1))  # from the scheduler's own count

    @property
    def count(self) -> int:
        """It lags behind the steps after a skipped fp16 step, or if no scheduler was saved."""
        by_step = isinstance(self._scheduler, LambdaLR)
        return int(self._scheduler.last_epoch if by_step else self._state.global_step)

    @property
    def place(self) -> Fraction:
        return self._rates.at(self.count)

    def follow(self, schedule: Schedule, place: Fraction) -> None:
        self._rates = replace(schedule, step=self.count, place=place)
        unchanged = schedule.pace == 1 and place == self.count
        if unchanged or self._paced or isinstance(self._scheduler, ReduceLROnPlateau):
            return
        self._paced = True
        if not self._can_pace:
            warnings.warn(
                f"The run's number of steps has changed, and a {type(self._scheduler).__name__} "
                "that the trainer didn't make from lr_scheduler_type can't be fitted to it. Its "
                "schedule goes on by step number.",
                stacklevel=2,
            )
            return

        def paced(factor: Any) -> Any:
            return lambda step: factor(float(self._rates.at(step)))

        self._scheduler.lr_lambdas = [paced(factor) for factor in self._scheduler.lr_lambdas]
