"""How long a run is, and where the learning rate stands, when the steps per epoch change."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from ..planning.cursor import Cursor


@dataclass(frozen=True)
class Schedule:
    """Maps our steps onto the schedule as it was first laid out.

    Exact fractions let a resumed run find the very learning rates of an uninterrupted one.
    """

    steps_per_epoch: Fraction  # when the run began
    step: int = 0
    place: Fraction = Fraction(0)  # on the first schedule, at `step`
    pace: Fraction = Fraction(1)

    def length(self, epochs: float) -> int:
        return math.ceil(round(epochs * self.steps_per_epoch, 9))

    def at(self, step: int) -> Fraction:
        return self.place + (step - self.step) * self.pace

    def stretched(self, step: int, last_step: int, epochs: float) -> "Schedule":
        """From `step` on, at the pace that reaches the schedule's end at `last_step`."""
        place = self.at(step)
        pace = max(self.length(epochs) - place, Fraction(0)) / max(last_step - step, 1)
        return replace(self, step=step, place=place, pace=pace)


def steps_until(cursor: Cursor, epochs: float) -> int:
    """Steps from the cursor until `epochs` epochs are done."""
    ahead = epochs - cursor.epoch
    if ahead <= 0:
        return 0
    if ahead >= 1:
        return cursor.steps_left + math.ceil(round((ahead - 1) * cursor.planner.steps, 9))
    steps = len(cursor.plan) // cursor.planner.settings.batches_per_step
    wanted = math.ceil(round((ahead - cursor.past_share) / (1 - cursor.past_share) * steps, 9))
    return max(0, wanted - (steps - cursor.steps_left))


def epochs_for(cursor: Cursor, steps: int) -> int:
    """The number of epochs, counted from the run's start, that `steps` more steps reach into."""
    return cursor.epoch + 1 + math.ceil(max(0, steps - cursor.steps_left) / cursor.planner.steps)
