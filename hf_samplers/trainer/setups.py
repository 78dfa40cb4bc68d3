"""Set-ups under which the trainer couldn't keep its promises."""

from typing import Any

from accelerate.utils import model_has_dtensor
from torch.nn.parallel import DistributedDataParallel
from transformers.integrations.fsdp import is_fsdp_managed_module

from ..lengths.sources import check_one_split, is_stream
from ..loading.units import SHIFTED, unit_of_model
from ..loading.world import World, check_setup
from .arguments import accumulation_for, option


def check_trainer(trainer: Any) -> None:
    check_setup(trainer.accelerator)
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"One process sees {trainer.args.n_gpu} GPUs, so nn.DataParallel would cut each batch "
            "apart. Start one process per GPU with `accelerate launch`, or set "
            "CUDA_VISIBLE_DEVICES to one GPU."
        )
    if not trainer.args.dataloader_in_order:
        raise ValueError(
            "dataloader_in_order=False lets batches change steps, so no position can be saved. "
            "Leave it on."
        )


def check_training(trainer: Any, own_sampler: bool) -> None:
    check_trainer(trainer)
    check_one_split(trainer.train_dataset)
    if is_stream(trainer.train_dataset) and trainer.args.max_steps <= 0:
        raise ValueError("A stream's number of steps is unknown, so set max_steps.")
    if own_sampler:
        raise TypeError(
            f"{type(trainer).__name__} has a sampler of its own (_get_train_sampler), which would "
            "be ignored. If it is yours, remove it and express it with weight_column or "
            "row_repeats. Otherwise use that trainer without the mixin."
        )
    counts_tokens = trainer.model_accepts_loss_kwargs and trainer.args.average_tokens_across_devices
    if trainer.get_cp_size() > 1 and not (
        counts_tokens and unit_of_model(trainer.model) == SHIFTED
    ):
        raise ValueError(
            "Context parallelism needs a causal language model that takes num_items_in_batch, "
            "and average_tokens_across_devices=True. Otherwise set cp_size=1."
        )


def check_evaluation_sets(trainer: Any, world: World) -> None:
    """A row over the budget should stop the run now, not at its first evaluation."""
    if trainer.args.eval_strategy != "no":
        names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
        world.agree(lambda: list(map(trainer.get_eval_dataloader, names)), lambda _: {})


def derive_accumulation(trainer: Any, ranks: int) -> None:
    args = trainer.args
    if option(args, "tokens_per_step") is None:
        return
    args.gradient_accumulation_steps = steps = accumulation_for(args, ranks)
    if trainer.is_deepspeed_enabled:
        # Its configuration was filled in before the accumulation was known.
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        config["gradient_accumulation_steps"] = steps
        config["train_batch_size"] = args.train_batch_size * steps * args.world_size


def let_model_be_wrapped(trainer: Any) -> None:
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
