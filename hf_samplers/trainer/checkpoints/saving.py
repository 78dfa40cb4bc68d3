"""Write our part of a checkpoint: around Trainer's own saving, and on SIGTERM."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ...base.files import STATE_FILE, write_json
from ...base.ranks import Ranks
from ...base.rng import GlobalGenerators, fork_rng
from ...planning.state import make_state
from . import saved_run
from .own_loader import epoch_file
from .run_state import RunState
from .saved_run import COPY_KEY, RUN_FILE, SavedRun, batch_sizes, collator_file


@contextmanager
def saving(trainer: Trainer, folder: Path, run: RunState | None, notes: Any) -> Iterator[None]:
    """Around Trainer's own saving: our state goes in first."""
    record = {**notes, "batches": batch_sizes(trainer.args)}
    states = {}
    if run is not None:
        if trainer.control.should_epoch_stop and not trainer.control.should_training_stop:
            run = run.at_next_epoch()
        record |= run.record(trainer.state.global_step)
        states[STATE_FILE] = run.state_dict()
    states[RUN_FILE] = make_state("run", record)
    with saved_run.written_anew(folder, trainer.args.should_save, trainer.accelerator):
        if trainer.args.should_save:
            for name, state in states.items():
                write_json(folder / name, state)
        trainer.state.stateful_callbacks[COPY_KEY] = states
        try:
            yield
        finally:
            SavedRun.take_out_of(trainer.state)


@contextmanager
def saving_generators(
    trainer: Trainer, folder: Path, earlier: GlobalGenerators | None, epoch: GlobalGenerators | None
) -> Iterator[None]:
    """Around Trainer's own. `earlier` is from before an unfinished step, which will run again."""
    with fork_rng(device=trainer.args.device):
        if earlier is not None:
            earlier.restore()
        yield
    if epoch is not None:
        epoch.save(epoch_file(folder, trainer))
    # A masking collator with a seed keeps a generator of its own.
    generator = getattr(trainer.data_collator, "generator", None)
    if isinstance(generator, torch.Generator) and hasattr(trainer.data_collator, "create_rng"):
        torch.save(generator.get_state(), collator_file(folder, trainer))
    # These are each rank's last files. Only now may the checkpoint be finished.
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save:
        saved_run.write_manifest(folder)


class CheckpointAtStepEnd(JITCheckpointCallback):
    """On SIGTERM, all ranks save together once the step is finished.

    Trainer's callback saves on whichever rank hears the signal, wherever that rank is.
    """

    def __init__(self, original: JITCheckpointCallback, save: Callable[[], None]) -> None:
        self._save = save
        self.trainer, self.jit_manager = original.trainer, original.jit_manager

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.jit_manager is not None
        asked = self.jit_manager.is_checkpoint_requested
        if args.device.type == "xla":  # its processes have no group in torch.distributed
            trainer: Any = self.trainer
            asked = trainer.accelerator.gather(torch.tensor([int(asked)], device=args.device)).any()
        if Ranks.world().any(bool(asked)):
            self.jit_manager.is_checkpoint_requested = False
            # Saved here, and not by Trainer, which would evaluate first while time runs out.
            self._save()
            control.should_save, control.should_training_stop = False, True

    def _wait(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_step_begin = on_pre_optimizer_step = on_epoch_end = _wait
