"""Keep the loader's position in every checkpoint, and tell Trainer where a run really is."""

import math
import warnings
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers.trainer import TRAINER_STATE_NAME

from ..loading.files import STATE_FILE, read_json, write_json
from ..loading.loader import Loader
from ..loading.tables import TableLoader
from ..messages import logger
from ..planning.state import seal, unseal
from ..samplers.rng import GlobalGenerators, borrowed
from . import checkpoints, schedule
from .evaluation import EvaluationMixin
from .schedule import Schedule
from .setups import let_model_be_wrapped
from .stock import cannot_rebuild, follow_stock_checkpoint


class ResumingMixin(EvaluationMixin):
    _checkpoint: Path | None = None
    _rates: Schedule  # like `_schedule`, but from the scheduler's own count
    # As they were after the last finished step: what a checkpoint holds, whenever it is taken.
    _position: dict[str, Any] | None = None
    _generators: GlobalGenerators | None = None  # set only while a step runs

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Trainer would derive the run's length and position from a constant `len(dataloader)`."""
        if not isinstance(dataloader, Loader):
            raise TypeError(
                f"get_train_dataloader returned a {type(dataloader).__name__}, whose position is "
                "unknown. Return the loader from super().get_train_dataloader()."
            )
        epochs, per_epoch, rows, samples, step_rows, batches, max_steps = (
            super().set_initial_training_values(args, dataloader)
        )
        self._use(dataloader)
        self._schedule = Schedule(Fraction(per_epoch))
        step = self._group.agree(self._restore, lambda step: {"the checkpoint's step": step})
        if isinstance(dataloader, TableLoader):
            cursor = dataloader._cursor
            max_steps = self._lay_out(step)
            epochs = schedule.epochs_for(cursor, max_steps - step) if args.max_steps > 0 else epochs
            cursor.planner.check_epochs(range(cursor.epoch + 1, epochs))
            step_rows = max(1, round(cursor.planner.draw.copies / per_epoch))
            samples = round(max_steps * cursor.planner.draw.copies / per_epoch)
        return epochs, per_epoch, rows, samples, step_rows, batches, max_steps

    def _use(self, loader: Loader) -> None:
        self._loader, self._broken_budget = loader, None
        loader._on_broken_budget = lambda message: setattr(self, "_broken_budget", message)

    def _lay_out(self, step: int) -> int:
        """The run's last step as seen from `step`, with the schedule fitted to it."""
        assert isinstance(self._loader, TableLoader)
        if self.args.max_steps > 0:
            self._schedule = Schedule(Fraction(self._loader._cursor.planner.steps))
            return int(self.args.max_steps)
        last = step + schedule.steps_until(self._loader._cursor, self.args.num_train_epochs)
        self._schedule = self._schedule.stretched(step, last, self.args.num_train_epochs)
        return last

    def _restore(self) -> int:
        """Move the loader and the schedule to the checkpoint, and return its step."""
        folder, loader = self._checkpoint, self._loader
        if folder is None:
            return 0
        state = read_json(folder / TRAINER_STATE_NAME)
        step = int(state["global_step"])
        if (run := self._saved_run()) is not None:
            self._schedule = Schedule(
                Fraction(run["steps_per_epoch"]), step, Fraction(run["place"])
            )
        else:
            epochs = Fraction(self.args.num_train_epochs) or 1
            self._schedule = Schedule(state["max_steps"] / Fraction(epochs), step, Fraction(step))
        if self.args.ignore_data_skip:
            loader.set_epoch(math.floor(state["epoch"] or 0))
        elif checkpoints.is_ours(folder):
            if not (folder / STATE_FILE).exists():
                raise ValueError(
                    f"{folder} is incomplete: {STATE_FILE} is missing. Resume from another."
                )
            loader.load_state_dict(read_json(folder / STATE_FILE))
        elif isinstance(loader, TableLoader):
            follow_stock_checkpoint(loader._cursor, folder, state, self._group.members)
        else:
            raise cannot_rebuild(folder, "the data set is a stream")
        if (
            isinstance(loader, TableLoader)
            and loader._cursor.changes
            and self.is_world_process_zero()
        ):
            logger.info("Resuming under other settings: %s.", ", ".join(loader._cursor.changes))
        if loader._finished:
            loader.set_epoch(loader.epoch + 1)
        return step

    def _saved_run(self) -> dict[str, Any] | None:
        path = self._checkpoint and self._checkpoint / checkpoints.RUN_FILE
        return unseal("run", read_json(path)) if path and path.exists() else None

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(max_steps, *args, **kwargs)
        # This run's settings win over those that the checkpoint brought along.
        self.state.compute_steps(self.args, max_steps)
        self.state.train_batch_size = self.args.train_batch_size
        self._position, self._generators = self._loader.state_dict(), None
        return self._loader.epoch, 0  # the loader is in place, so Trainer skips nothing

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        """The scheduler is made for the run's first length, and then paced."""
        if self.args.max_steps <= 0:
            max_steps = self._schedule.length(self.args.num_train_epochs)
        given = self.lr_scheduler
        let_model_be_wrapped(self)
        prepared = super()._prepare_for_training(max_steps, *args, **kwargs)
        self._show_loader_to_callbacks()
        self._can_pace = isinstance(self.lr_scheduler, LambdaLR) and self.lr_scheduler is not given
        self._paced = False
        count, run = self._scheduler_count(), self._saved_run()
        place = Fraction(count)
        if self.state.global_step and not count:
            warnings.warn(
                "The checkpoint holds no optimizer or scheduler (save_only_model), so both start "
                "anew. The rows go on exactly.",
                stacklevel=2,
            )
        elif run is not None and self.args.max_steps <= 0:
            place = Fraction(run["rate_place"])
        self._rates = replace(self._schedule, step=count, place=place)
        self._pace_scheduler()
        return prepared

    def _scheduler_count(self) -> int:
        """It lags behind the steps after a skipped fp16 step, or if no scheduler was saved."""
        by_step = isinstance(self.lr_scheduler, LambdaLR)
        return int(self.lr_scheduler.last_epoch if by_step else self.state.global_step)

    def _show_loader_to_callbacks(self) -> None:
        """A callback that takes a batch to look at must not move the run's position."""
        self.callback_handler.train_dataloader = self._loader._twin()

    def _pace_scheduler(self) -> None:
        """Go on from the present rate, at the schedule's pace."""
        count = self._scheduler_count()
        self._rates = replace(self._schedule, step=count, place=self._rates.at(count))
        unchanged = self._rates.pace == 1 and self._rates.place == count
        if unchanged or self._paced or isinstance(self.lr_scheduler, ReduceLROnPlateau):
            return
        self._paced = True
        if not self._can_pace:
            warnings.warn(
                f"The run's number of steps has changed, and a {type(self.lr_scheduler).__name__} "
                "that the trainer didn't make from lr_scheduler_type can't be fitted to it. Its "
                "schedule goes on by step number.",
                stacklevel=2,
            )
            return

        def paced(factor: Any) -> Any:
            return lambda step: factor(float(self._rates.at(step)))

        self.lr_scheduler.lr_lambdas = [paced(factor) for factor in self.lr_scheduler.lr_lambdas]

    def _run_epoch(self, **kwargs: Any) -> None:
        """Present what is left of the epoch to Trainer as if it were a whole one."""
        loader = self._loader
        steps = self.state.max_steps - self.state.global_step
        if steps <= 0:
            self.control.should_training_stop = True
            return
        loader.set_epoch(kwargs["epoch"])
        self._position = loader.state_dict()
        if isinstance(loader, TableLoader):
            steps = loader._cursor.steps_left
        if steps:
            batches = steps * self.args.gradient_accumulation_steps
            rest = {
                "train_dataloader": loader,
                "steps_in_epoch": batches,
                "num_update_steps_per_epoch": steps,
            }
            super()._run_epoch(**{**kwargs, **rest})

    def _begin_step(self) -> None:
        self._generators = GlobalGenerators.capture(self.args.device)

    def _end_step(self) -> None:
        loader = self._loader
        self._position, self._generators = loader.state_dict(), None
        if isinstance(loader, TableLoader):
            self.state.epoch = loader.epoch + loader._cursor.share
        else:
            self.state.epoch = loader.epoch + (
                1.0 if loader._finished else loader.step / self.state.max_steps
            )

    def _run_record(self) -> dict[str, Any]:
        return {
            "steps_per_epoch": str(self._schedule.steps_per_epoch),
            "place": str(self._schedule.at(self.state.global_step)),
            "rate_place": str(self._rates.at(self._scheduler_count())),
        }

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save and self._position is not None:
            checkpoints.open_for_writing(folder)
            write_json(folder / STATE_FILE, self._position)
            write_json(folder / checkpoints.RUN_FILE, seal("run", self._run_record()))
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        with borrowed(device=self.args.device):
            if self._generators is not None:
                self._generators.restore()  # the unfinished step will run again
            super()._save_rng_state(output_dir)
        # These are each rank's last files. Only now may the checkpoint be finished.
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            checkpoints.write_manifest(Path(output_dir))
