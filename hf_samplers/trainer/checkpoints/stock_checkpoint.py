"""Go on from a checkpoint of the stock Trainer, by rebuilding the order that it trained in."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from transformers.trainer import TRAINING_ARGS_NAME

from ...base.files import STATE_FILE
from ...data.loader import StepLoader
from ...planning.cursor import AnyPosition
from ...planning.position import AFRESH
from ...planning.settings import Settings
from .saved_run import SavedRun


class _Inert:
    """Takes the place of every class in a pickle, so that reading it runs none of its code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _read_arguments(path: Path) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def stock_position(loader: StepLoader[Any], checkpoint: SavedRun, args: Any) -> AnyPosition:
    folder, state = checkpoint.folder, checkpoint.trainer_state
    assert folder is not None
    try:
        if loader.steps_per_epoch and float(state["epoch"] or 0).is_integer():
            return loader.position.at_epoch(int(state["epoch"] or 0))
        settings = _stock_settings(folder, checkpoint, args, loader)
        return loader.position_after(settings, state["global_step"], state["epoch"])
    except LookupError as error:
        raise ValueError(
            f"{folder} has no sampler state ({STATE_FILE}), and the order that it trained in "
            f"can't be rebuilt: {error}. To go on from its weights, {AFRESH}."
        ) from error


def _stock_settings(
    folder: Path, checkpoint: SavedRun, args: Any, loader: StepLoader[Any]
) -> Settings:
    """Without the saved arguments these are the present ones, as the stock Trainer assumes."""
    path = folder / TRAINING_ARGS_NAME
    try:
        saved = _read_arguments(path) if path.exists() else args
        order, config = saved.train_sampling_strategy, saved.accelerator_config
    except (OSError, ValueError, RuntimeError, UnpicklingError, AttributeError) as error:
        raise LookupError(f"its {TRAINING_ARGS_NAME} can't be read") from error
    # The first release kept no copy of its state, and grouped rows with no option set.
    is_first_release = hasattr(saved, "batching_strategy") and not hasattr(saved, "skip_padding")
    if is_first_release or checkpoint.run:
        raise LookupError("it was not saved by the stock Trainer with its own batches")
    if not config.use_seedable_sampler or config.split_batches or config.dispatch_batches:
        raise LookupError("its sampler was not seeded")
    if order not in ("random", "sequential"):
        raise LookupError(f"it sampled by {order!r}")
    seed = saved.seed if saved.data_seed is None else saved.data_seed
    # Trainer's sampler takes torch's seed, which a script may set after building the trainer.
    seeds_alike = (saved.seed, saved.data_seed) == (args.seed, args.data_seed)
    processes = getattr(saved.distributed_state, "num_processes", 1)
    return Settings(
        "random",
        batch_size=checkpoint.trainer_state["train_batch_size"],
        num_replicas=max(1, processes // loader.world.members),
        accumulation_steps=saved.gradient_accumulation_steps,
        seed=loader.settings.seed if seeds_alike else seed,
        shuffle=order == "random",
        drop_last=saved.dataloader_drop_last,
    )
