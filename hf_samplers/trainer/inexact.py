"""Spot the common losses that no weighting makes equal to one big batch's."""

import inspect
import warnings
from typing import Any

from torch.nn import CrossEntropyLoss, NLLLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..loading.units import SHIFTED, resolve_unit, unit_of_model, unwrapped
from .arguments import option
from .loss import LossRule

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


class LossRules:
    """The model and the arguments can both be replaced between two calls of a trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._known: dict[tuple[str, type], LossRule] = {}

    def for_batch(self, inputs: Any) -> LossRule:
        key = (option(self._trainer.args, "loss_unit"), type(unwrapped(self._trainer.model)[0]))
        if key not in self._known:
            self._known = {key: _rule_for(self._trainer, inputs)}
        return self._known[key]


def _rule_for(trainer: Any, inputs: Any) -> LossRule:
    asked, (model, _) = option(trainer.args, "loss_unit"), unwrapped(trainer.model)
    known, names = unit_of_model(trainer.model), trainer.label_names
    if trainer.label_smoother is not None and known in ("tokens", SHIFTED):
        # The smoother replaces the model's loss, and has its own rule for shifting.
        causal = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        known = SHIFTED if causal else "tokens"
    known = "rows" if is_dpo(trainer) else known
    if asked != "none" and (message := inexact_loss(trainer)):
        warnings.warn(message, stacklevel=2)
    label_key = "labels" if "labels" in names or not names else str(names[0])
    unit = resolve_unit(asked, known, inputs, label_key)
    if asked == "auto" and known is None:
        warnings.warn(
            f"Can't tell what the loss of {type(model).__name__} averages over; going by its "
            f"labels, it is weighted by {unit}. Set loss_unit to rows, tokens, sum or none to say "
            "so yourself.",
            stacklevel=2,
        )
    declared = getattr(trainer, "loss_is_scaled_for_ga", None) is True
    # Under context parallelism a rank sees part of each row, so it has no batch mean.
    scales_itself = declared or asked == "none" or trainer.get_cp_size() > 1
    # TRL's SFT, given a count, would divide its router loss by the accumulation.
    return LossRule(unit, label_key, scales_itself, not getattr(trainer, "aux_loss_enabled", False))
