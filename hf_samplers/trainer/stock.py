"""Go on from a checkpoint of the stock Trainer, by rebuilding the order that it trained in."""

import math
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from transformers.trainer import TRAINING_ARGS_NAME

from ..planning.cursor import AFRESH, Cursor, Segment
from ..planning.settings import Settings


class _Inert:
    """Takes the place of every class in a pickle, so that reading it runs none of its code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _read_arguments(path: Path) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def cannot_rebuild(folder: Path, why: str) -> ValueError:
    return ValueError(
        f"{folder} has no sampler state, and the order of the stock Trainer that saved it can't be "
        f"rebuilt: {why}. To go on from its weights, {AFRESH}."
    )


def follow_stock_checkpoint(
    cursor: Cursor, folder: Path, state: dict[str, Any], members: int
) -> None:
    """Its steps are those of our balanced strategy, so they are replayed as such a segment."""
    if float(state["epoch"]).is_integer():
        cursor.set_epoch(int(state["epoch"]))
        return
    try:
        saved = _read_arguments(folder / TRAINING_ARGS_NAME)
        order, config = saved.train_sampling_strategy, saved.accelerator_config
        seeded = config.use_seedable_sampler and not (
            config.split_batches or config.dispatch_batches
        )
    except (OSError, ValueError, RuntimeError, UnpicklingError, AttributeError) as error:
        raise cannot_rebuild(folder, f"its {TRAINING_ARGS_NAME} can't be read") from error
    if order not in ("random", "sequential") or not seeded:
        raise cannot_rebuild(
            folder, f"it sampled by {order!r}" if seeded else "its sampler was not seeded"
        )
    processes = getattr(saved.distributed_state, "num_processes", 1)
    settings = Settings(
        "balanced",
        batch_size=state["train_batch_size"],
        num_replicas=max(1, processes // members),
        accumulation_steps=saved.gradient_accumulation_steps,
        seed=saved.seed if saved.data_seed is None else saved.data_seed,
        shuffle=order == "random",
    )
    rows = len(cursor.planner.table)
    rounds = rows / (state["train_batch_size"] * settings.num_replicas)
    rounds = math.floor(rounds) if saved.dataloader_drop_last else math.ceil(rounds)
    epoch, step = divmod(
        state["global_step"], max(1, math.ceil(rounds / settings.accumulation_steps))
    )
    if not rounds or not math.isclose(
        state["epoch"], epoch + step * settings.accumulation_steps / rounds
    ):
        raise cannot_rebuild(folder, f"its step and epoch don't fit a data set of {rows} rows")
    if not cursor.planner.draw.is_fixed or cursor.planner.draw.layer_count > 1:
        raise cannot_rebuild(folder, "this run draws or repeats rows, and that one didn't")
    checksum = cursor.planner.under(settings).plan(epoch).checksum
    segment = Segment(settings, step * settings.batches_per_step, checksum)
    cursor.follow(epoch, [segment], cursor.planner.settings.num_replicas)
