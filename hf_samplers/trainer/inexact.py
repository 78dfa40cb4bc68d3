"""Spot the common losses that no weighting makes equal to one big batch's."""

import inspect
from typing import Any

from torch.nn import CrossEntropyLoss, NLLLoss

from ..loading.units import unwrapped

_DPO_LOSSES = ("sft", "aot", "aot_unpaired")  # a mean over tokens, and two that compare rows


def is_dpo(trainer: Any) -> bool:
    return any(kind.__name__ == "DPOTrainer" for kind in type(trainer).__mro__)


def inexact_loss(trainer: Any) -> str | None:
    """What to tell the user, if the trainer's loss looks like one of them."""
    if is_dpo(trainer):
        kinds = trainer.args.loss_type
        if found := {*([kinds] if isinstance(kinds, str) else kinds)}.intersection(_DPO_LOSSES):
            return (
                f"DPO's {min(found)} loss is not a mean over rows, so it changes with the "
                "batching, and no weighting makes it that of one big batch."
            )
    model, _ = unwrapped(trainer.model)
    criteria = (*vars(trainer).values(), *model.children())
    functions = (trainer.compute_loss, trainer.compute_loss_func, model.forward)
    if any(map(_is_weighted_mean, criteria)) or any(map(_makes_weighted_mean, functions)):
        return (
            "The loss seems to be a class-weighted mean. That divides by each batch's own sum of "
            "weights, so the weights cancel where rows of like length share a class. Use "
            'reduction="sum", and divide by num_items_in_batch.'
        )
    return None


def _is_weighted_mean(value: Any) -> bool:
    is_criterion = isinstance(value, CrossEntropyLoss | NLLLoss)
    return is_criterion and value.weight is not None and value.reduction == "mean"


def _makes_weighted_mean(function: Any) -> bool:
    """Whether its code names a cross-entropy and passes `weight=`, but no `reduction=`."""
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    if code is None or not {"CrossEntropyLoss", "cross_entropy"}.intersection(code.co_names):
        return False
    keywords = {name for names in code.co_consts if isinstance(names, tuple) for name in names}
    return "weight" in keywords and ("reduction" not in keywords or "mean" in code.co_consts)
