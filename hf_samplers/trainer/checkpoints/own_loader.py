"""Resume a loader that isn't ours in any epoch, with the order that the epoch had."""

from collections import deque
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import has_length

from ...base.kinds import is_stream
from ...base.rng import GlobalGenerators, fork_rng


def epoch_file(folder: Path, trainer: Trainer) -> Path:
    """It holds the global generators from the start of the epoch, which a sampler may draw from."""
    return folder / f"epoch_rng_{trainer.args.process_index}.pth"


def catch_up(loader: Any, epoch: int) -> None:
    """Draw the orders of the epochs before this one, for a sampler that has a state of its own."""
    sampler = getattr(loader, "batch_sampler", None)
    has_order = has_length(sampler) and not is_stream(getattr(loader, "dataset", None))
    for number in range(epoch + 1):
        # As Trainer does. Once it has skipped some batches, its own call may no longer arrive.
        for part in (loader, getattr(sampler, "batch_sampler", None)):
            if hasattr(part, "set_epoch") and (has_order or number == epoch):
                part.set_epoch(number)  # type: ignore[union-attr]
        if has_order and number < epoch:
            with fork_rng():
                deque(sampler, maxlen=0)  # type: ignore[arg-type]


def begin_epoch(
    trainer: Trainer, folder: Path | None, arguments: dict[str, Any]
) -> GlobalGenerators:
    """`arguments` are those of Trainer's `_run_epoch`. Returns what the epoch's file is to hold."""
    is_resumed = folder is not None and arguments["epoch"] == arguments["epochs_trained"]
    if folder is not None and is_resumed and not trainer.args.ignore_data_skip:
        catch_up(arguments["train_dataloader"], arguments["epoch"])
        if not arguments["steps_trained_in_current_epoch"]:
            trainer._load_rng_state(str(folder))  # noqa: SLF001 - see private_api
        elif (path := epoch_file(folder, trainer)).exists():
            GlobalGenerators.load(path).restore()
    return GlobalGenerators.capture()
