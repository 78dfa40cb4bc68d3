"""Set-ups in which our batches can't be used, and what the others need before training starts."""

import warnings
from typing import Any

from accelerate.utils import model_has_dtensor
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.trainer_utils import has_length

from ...base.kinds import is_datasets_stream, is_stream
from ...data.streaming.stream import TokenBudgetStream
from ...data.world import World, unsupported_reason
from ..config.fields import option
from ..config.options import accumulation_for, chooses_rows
from ..config.private_api import overrides

_WITHOUT_OPTIONS = "leave our options for batching unset, and the padding is skipped all the same"


def why_not_ours(trainer: Trainer, training: bool) -> str | None:
    """Why the trainer's batches can't be ours, and the remedy."""
    args = trainer.args
    if args.n_gpu > 1:
        return (
            f"One process sees {args.n_gpu} GPUs, so nn.DataParallel would cut each batch apart. "
            "Start one process per GPU with `accelerate launch`, or set CUDA_VISIBLE_DEVICES to "
            "one GPU."
        )
    if not args.dataloader_in_order:
        return (
            "dataloader_in_order=False lets batches change steps, so no position can be saved. "
            "Leave it on."
        )
    for name in ("_get_train_sampler" if training else "_get_eval_sampler", "_get_dataloader"):
        if overrides(trainer, name, below_the_mixin=name == "_get_dataloader"):
            return (
                f"{type(trainer).__name__} has a sampler of its own ({name}). Express it with "
                f"weight_column or row_repeats, or {_WITHOUT_OPTIONS}."
            )
    return unsupported_reason(trainer.accelerator)


def only_stock_can(trainer: Trainer, dataset: Any, training: bool) -> bool:
    """Whether the stock steps over this data set are known only to the stock loader."""
    args = trainer.args
    if not is_stream(dataset):
        is_sized = has_length(dataset) and len(dataset) > 0
        return not is_sized if not training else not args.accelerator_config.use_seedable_sampler
    if isinstance(dataset, TokenBudgetStream):
        return False
    # Its workers may each read their own rows, or not.
    in_workers = args.dataloader_num_workers > 1 and not is_datasets_stream(dataset)
    return training and (has_length(dataset) or (in_workers and args.world_size == 1))


def check_foreign_loader(trainer: Trainer, args: Any, loader: Any) -> None:
    if chooses_rows(args):
        raise TypeError(
            f"{type(trainer).__name__} makes batches of its own (get_train_dataloader returned a "
            f"{type(loader).__name__}), which our options would be ignored by. Return the loader "
            f"from super().get_train_dataloader(), or {_WITHOUT_OPTIONS}."
        )


def check_evaluation_sets(trainer: Trainer, world: World) -> None:
    """A row over the budget should stop the run now, not at its first evaluation."""
    budget = option(trainer.args, "eval_max_tokens_per_batch")
    if trainer.args.eval_strategy != "no" and (budget or chooses_rows(trainer.args)):
        names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
        world.agree(lambda: list(map(trainer.get_eval_dataloader, names)), lambda _: {})


def warn_if_search_is_idle(args: Any, trial: Any, batch_size_before: int) -> None:
    searched = "per_device_train_batch_size" in (getattr(trial, "params", trial) or ())
    changed = args.train_batch_size != batch_size_before
    budgeted = option(args, "batching_strategy") in (None, "token_budget")
    if (searched or changed) and budgeted and option(args, "max_tokens_per_batch"):
        warnings.warn(
            "The search varies per_device_train_batch_size, which a budget ignores. Search "
            "max_tokens_per_batch or tokens_per_step instead.",
            stacklevel=2,
        )


def compile_each_shape(trainer: Trainer) -> None:
    """With few shapes, a graph for each is faster than one for all sizes."""
    plugin = trainer.accelerator.state.dynamo_plugin
    if option(trainer.args, "max_shapes") and plugin.dynamic is None:
        plugin.dynamic = False


def derive_accumulation(trainer: Trainer, ranks: int) -> None:
    args = trainer.args
    if option(args, "tokens_per_step") is None:
        return
    args.gradient_accumulation_steps = steps = accumulation_for(args, ranks)
    if trainer.is_deepspeed_enabled:
        # Its configuration was filled in before the accumulation was known.
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        config["gradient_accumulation_steps"] = steps
        config["train_batch_size"] = args.train_batch_size * steps * args.world_size


def let_model_be_wrapped(trainer: Trainer) -> None:
    """Evaluating marks a model as prepared, and training would then skip DDP without a word."""
    model, outer = trainer.model, trainer.model_wrapped
    if not any(getattr(own, "_is_accelerate_prepared", False) for own in (model, outer)):
        return
    if model_has_dtensor(model) or any(
        isinstance(module, DistributedDataParallel) or is_fsdp_managed_module(module)
        for module in outer.modules()
    ):
        return
    if trainer.accelerator.distributed_type.value.startswith("MULTI_"):
        model._is_accelerate_prepared = False  # noqa: SLF001 - nothing public undoes the mark
        trainer.model_wrapped = model
    elif trainer.is_fsdp_enabled:
        raise ValueError(
            "The model was prepared for evaluation without FSDP, so the ranks would train apart. "
            "Use eval_on_start=True in place of evaluating before train()."
        )
