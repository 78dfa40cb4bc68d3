"""Go on from a checkpoint of the stock Trainer, by rebuilding the order that it trained in."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from transformers.trainer import TRAINING_ARGS_NAME

from ..loading.loader import StepLoader
from ..planning.bookmark import Place
from ..planning.position import AFRESH
from ..planning.settings import Settings


class _Inert:
    """Takes the place of every class in a pickle, so that reading it runs none of its code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _read_arguments(path: Path) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def stock_position(loader: StepLoader[Any], folder: Path, state: dict[str, Any]) -> Place:
    try:
        if loader.steps_per_epoch and float(state["epoch"]).is_integer():
            return loader.position.at_epoch(int(state["epoch"]))
        settings = _stock_settings(folder, state["train_batch_size"], loader.world.members)
        return loader.position_after(settings, state["global_step"], state["epoch"])
    except LookupError as error:
        raise ValueError(
            f"{folder} has no sampler state, and the order of the stock Trainer that saved it "
            f"can't be rebuilt: {error}. To go on from its weights, {AFRESH}."
        ) from error


def _stock_settings(folder: Path, batch_size: int, members: int) -> Settings:
    try:
        saved = _read_arguments(folder / TRAINING_ARGS_NAME)
        order, config = saved.train_sampling_strategy, saved.accelerator_config
    except (OSError, ValueError, RuntimeError, UnpicklingError, AttributeError) as error:
        raise LookupError(f"its {TRAINING_ARGS_NAME} can't be read") from error
    if not config.use_seedable_sampler or config.split_batches or config.dispatch_batches:
        raise LookupError("its sampler was not seeded")
    if order not in ("random", "sequential"):
        raise LookupError(f"it sampled by {order!r}")
    return Settings(
        "balanced",
        batch_size=batch_size,
        num_replicas=max(1, getattr(saved.distributed_state, "num_processes", 1) // members),
        accumulation_steps=saved.gradient_accumulation_steps,
        seed=saved.seed if saved.data_seed is None else saved.data_seed,
        shuffle=order == "random",
        drop_last=saved.dataloader_drop_last,
    )
