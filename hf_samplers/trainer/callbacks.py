"""The checkpoint on SIGTERM."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer_jit_checkpoint import JITCheckpointCallback


class CheckpointAtStepEnd(JITCheckpointCallback):
    """On SIGTERM, all ranks save together once the step is finished.

    Trainer's callback saves on whichever rank hears the signal, wherever that rank is.
    """

    def __init__(self, original: JITCheckpointCallback, save: Callable[[], None]) -> None:
        self._save = save
        self.trainer, self.jit_manager = original.trainer, original.jit_manager

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer: Any = self.trainer
        assert self.jit_manager is not None
        asked = torch.tensor([int(self.jit_manager.is_checkpoint_requested)], device=args.device)
        if trainer.accelerator.gather(asked).any():
            self.jit_manager.is_checkpoint_requested = False
            # Saved here, and not by Trainer, which would evaluate first while time runs out.
            self._save()
            control.should_save, control.should_training_stop = False, True

    def _wait(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_step_begin = on_pre_optimizer_step = on_epoch_end = _wait
