"""The trainer's own callbacks."""

from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from .summary import announce


class StepTracker(TrainerCallback):
    """Runs before all others, so that they see the true epoch and can save the true position."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            announce(self.trainer._loader, quiet=args.log_level in ("warning", "error", "critical"))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._begin_step()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._substep += 1

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._in_passes = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._meter.end_step()
        self.trainer._end_step()


class CheckpointAtStepEnd(JITCheckpointCallback):
    """On SIGTERM, all ranks save together once the step is finished.

    Trainer's callback saves on whichever rank hears the signal, wherever that rank is.
    """

    def __init__(self, original: JITCheckpointCallback) -> None:
        self.trainer, self.jit_manager = original.trainer, original.jit_manager

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer: Any = self.trainer
        assert self.jit_manager is not None
        asked = torch.tensor([int(self.jit_manager.is_checkpoint_requested)], device=args.device)
        if trainer.accelerator.gather(asked).any():
            self.jit_manager.is_checkpoint_requested = False
            # Saved here, and not by Trainer, which would evaluate first while time runs out.
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
            control.should_save, control.should_training_stop = False, True

    def _wait(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_step_begin = on_pre_optimizer_step = on_epoch_end = _wait
