"""Set-ups under which the trainer can't keep its promises."""

from typing import Any

from transformers import Trainer

from ..loading.group import check_setup
from ..loading.units import SHIFTED, unit_of_model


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
            "be ignored. Remove it, and express it with weight_column or row_repeats."
        )
    counts_tokens = trainer.model_accepts_loss_kwargs and trainer.args.average_tokens_across_devices
    if trainer.get_cp_size() > 1 and not (
        counts_tokens and unit_of_model(trainer.model) == SHIFTED
    ):
        raise ValueError(
            "Context parallelism needs a causal language model that takes num_items_in_batch, "
            "and average_tokens_across_devices=True. Otherwise set cp_size=1."
        )
