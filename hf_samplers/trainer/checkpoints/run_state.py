"""How far a run has come, how long it is, and its learning rate when the steps change."""

import copy
import math
import warnings
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from ...base.files import STATE_FILE
from ...data.loader import StepLoader
from ...data.summary import log_changes
from ...planning.cursor import AnyPosition
from ...planning.settings import Settings
from .saved_run import SavedRun
from .stock_checkpoint import stock_position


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


class RunState:
    """The position moves only when a step is finished, so a checkpoint never holds half of one."""

    def __init__(self, args: Any, loader: StepLoader[Any]) -> None:
        self.args, self.loader = args, loader
        self.schedule = Schedule(Fraction(loader.steps_per_epoch or args.max_steps))
        self._saved_rate_place: Fraction | None = None
        self.saved_under: Settings | None = None
        self._pacer: RatePacer | None = None

    @property
    def position(self) -> AnyPosition:
        return self.loader.position

    def move_to(self, position: AnyPosition) -> None:
        self.loader.cursor.load(position)

    def go_on_with(self, loader: StepLoader[Any]) -> None:
        """The same rows that are still due, under other settings."""
        loader.load_state_dict(self.loader.state_dict())
        self.loader = loader

    def start(self, saved: SavedRun, values: Any, may_shrink: bool) -> tuple[Any, ...]:
        """Go to the checkpoint, and correct the `values` that Trainer derives from `len()`."""
        epochs, per_epoch, rows, samples, step_rows, batches, _ = values
        step = self.loader.world.agree(
            lambda: self._restore(saved) if saved.folder else 0,
            lambda step: {"the checkpoint's step": step},
        )
        max_steps = self.lay_out(step)
        if (copies := self.loader.rows_per_epoch) is not None:
            if self.args.max_steps > 0:
                beyond = max(0, max_steps - step - (self.position.steps_left or 0))
                epochs = self.position.epoch + 1 + math.ceil(beyond / per_epoch)
            self.loader.check_epochs(range(self.position.epoch + 1, epochs))
            if not self.loader.settings.stock_batches or copies != rows:
                step_rows = max(1, round(copies / per_epoch))
                samples = round(max_steps * copies / per_epoch)
            if may_shrink and self.args.max_steps > 0:
                epochs *= 2  # smaller batches can make an epoch fewer steps
        return epochs, per_epoch, rows, samples, step_rows, batches, max_steps

    def _restore(self, saved: SavedRun) -> int:
        """Move the loader and the schedule to the checkpoint, and return its step."""
        state = saved.trainer_state
        run = saved.run
        loader = self.loader
        step = int(state["global_step"])
        if "place" in run:
            per_epoch, place = Fraction(run["steps_per_epoch"]), Fraction(run["place"])
            self._saved_rate_place = Fraction(run["rate_place"])
        else:
            per_epoch, place = self._stock_steps_per_epoch(state), Fraction(step)
        self.schedule = Schedule(per_epoch, step, place, skipped=Fraction(run.get("skipped", 0)))
        if self.args.ignore_data_skip:
            loader.set_epoch(math.floor(state["epoch"] or 0))
        elif saved.position is not None:
            loader.load_state_dict(saved.position)
            self.saved_under = self.position.saved_under
        elif "place" in run:
            raise ValueError(
                f"{saved.folder} is incomplete: {STATE_FILE} is missing. Resume from another."
            )
        else:
            self.move_to(stock_position(loader, saved, self.args))
        if self.position.finished:
            loader.set_epoch(loader.epoch + 1)
        return step

    def _stock_steps_per_epoch(self, state: dict[str, Any]) -> Fraction:
        """Trainer's epoch counts batches, and a short last step is a step too."""
        if not state["epoch"]:
            return self.schedule.steps_per_epoch
        return Fraction(math.ceil(round(state["global_step"] / state["epoch"], 6)))

    def begin_epoch(self, epoch: int) -> None:
        if epoch > self.position.epoch:
            self.schedule = self._after_epoch()
        self.loader.set_epoch(epoch)

    def _after_epoch(self) -> Schedule:
        """A callback may end an epoch early. The rate then keeps its pace, as under Trainer."""
        return self.schedule.without(self.position.steps_left or 0)

    def at_next_epoch(self) -> "RunState":
        other = copy.copy(self)
        other.schedule, other.loader = self._after_epoch(), self.loader.detached()
        other.loader.set_epoch(self.position.epoch + 1)
        return other

    def lay_out(self, step: int) -> int:
        """The run's last step as seen from `step`, with the schedule fitted to it."""
        if self.args.max_steps > 0:
            self.schedule = Schedule(Fraction(self.loader.steps_per_epoch or self.args.max_steps))
            last = int(self.args.max_steps)
        else:
            last = step + self.loader.steps_until(self.args.num_train_epochs)
            self.schedule = self.schedule.stretched(step, last, self.args.num_train_epochs)
        if self._pacer is not None:
            self._pacer.follow(self.schedule, self._pacer.place)
        return last

    @property
    def scheduler_steps(self) -> int:
        """The scheduler is made for the run's first length, and then paced."""
        if self.args.max_steps > 0:
            return int(self.args.max_steps)
        return self.schedule.length(self.args.num_train_epochs)

    def pace(self, scheduler: Any, is_ours: bool, state: Any) -> None:
        log_changes(self.saved_under, self.loader.settings, self.loader.world.accelerator)
        self._pacer = RatePacer(scheduler, is_ours, state)
        place = Fraction(self._pacer.count)
        if state.global_step and not place:
            warnings.warn(
                "The checkpoint holds no optimizer or scheduler, so both start anew. The rows go "
                "on exactly.",
                stacklevel=2,
            )
        elif self._saved_rate_place is not None and self.args.max_steps <= 0:
            place = self._saved_rate_place
        self._pacer.follow(self.schedule, place)

    def epochs_done(self, max_steps: int) -> float:
        position = self.position
        if position.share is None and not position.finished:
            return position.epoch + position.step / max_steps
        return position.epoch + (1.0 if position.share is None else position.share)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def record(self, step: int) -> dict[str, str]:
        return {
            "steps_per_epoch": str(self.schedule.steps_per_epoch),
            "place": str(self.schedule.at(step)),
            "skipped": str(self.schedule.skipped),
            "rate_place": str(self._pacer.place if self._pacer else step),
        }
