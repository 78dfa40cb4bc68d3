"""Set-ups under which the trainer couldn't keep its promises."""

from typing import Any

from accelerate.utils import model_has_dtensor
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.integrations.fsdp import is_fsdp_managed_module

from ..loading.units import SHIFTED, unit_of_model
from ..loading.world import check_setup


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


def check_training(trainer: Any) -> None:
    check_trainer(trainer)
    if type(trainer)._get_train_sampler is not Trainer._get_train_sampler:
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
        model._is_accelerate_prepared, trainer.model_wrapped = False, model
    elif trainer.is_fsdp_enabled:
        raise ValueError(
            "The model was prepared for evaluation without FSDP, so the ranks would train apart. "
            "Use eval_on_start=True in place of evaluating before train()."
        )
