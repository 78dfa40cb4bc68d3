"""What a model's loss averages over, and how many of those a batch holds."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel

LOSS_UNITS = ("auto", "rows", "tokens", "sum", "none")
# Internally "tokens" comes in two kinds: a causal model never predicts a row's first label.
SHIFTED = "shifted tokens"
IGNORED = -100

_BY_ROW = ("Classification", "MultipleChoice", "QuestionAnswering", "NextSentencePrediction")
_BY_TOKEN = ("TokenClassification", "FrameClassification", "MaskedLM")
_GENERATING = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "ImageTextToText")


def unwrapped(model: Any) -> tuple[Any, bool]:
    """The model behind DDP, compile and PEFT, and whether PEFT puts tokens before each row."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    if not hasattr(model, "active_peft_config"):
        return model, False
    config = model.active_peft_config
    prompted = config.is_prompt_learning and "PREFIX" not in str(config.peft_type)
    return model.get_base_model(), prompted


def unit_of_model(model: Any) -> str | None:
    """The unit of a Transformers head, or of a class derived from one. None for other models."""
    model, prompted = unwrapped(model)
    config = getattr(model, "config", None)
    for kind in type(model).__mro__:
        if not kind.__module__.startswith(("transformers.", "transformers_modules")):
            continue
        if kind.__name__.endswith("ForCTC"):
            # CTC's mean divides each row by its own label count, then averages over rows.
            return "sum" if getattr(config, "ctc_loss_reduction", "mean") == "sum" else "rows"
        if kind.__name__.endswith(_BY_TOKEN):
            return "tokens"
        if kind.__name__.endswith(_BY_ROW):
            return "rows"
        if kind.__name__.endswith((*_GENERATING, "EncoderDecoderModel", "ForSeq2SeqLM")):
            causal = not getattr(config, "is_encoder_decoder", False) and _shifts(kind)
            return SHIFTED if causal and not prompted else "tokens"
    return None


def _shifts(kind: Any) -> bool:
    """A few decoders, BART's among them, expect labels that are already shifted."""
    code = inspect.unwrap(kind.forward).__code__
    names = (*code.co_names, *code.co_varnames)
    return "CrossEntropyLoss" not in names or any("shift" in name for name in names)


def resolve_unit(asked: str, known: str | None, inputs: Any, label_key: str = "labels") -> str:
    """Settle `auto` and `tokens` from the model's unit, or failing that from a batch's labels."""
    if asked not in ("auto", "tokens"):
        return asked
    if known is not None and (asked == "auto" or known in ("tokens", SHIFTED)):
        return known
    labels = _get(inputs, label_key)
    if labels is None or labels.ndim < 2 or labels.is_floating_point():
        return "rows" if asked == "auto" else "tokens"
    ids = _get(inputs, "input_ids")
    # Nobody trains a model to repeat the token that it is shown, so such labels get shifted.
    copied = (
        ids is not None
        and ids.shape == labels.shape
        and ((labels == ids) | (labels == IGNORED)).all()
    )
    return SHIFTED if copied else "tokens"


def _get(inputs: Any, key: str) -> torch.Tensor | None:
    value = inputs.get(key) if isinstance(inputs, Mapping) else None
    return value if torch.is_tensor(value) else None


def count_items(inputs: Any, rows: int, unit: str, label_key: str = "labels") -> int:
    """How many terms the mean loss of this batch has."""
    labels = _get(inputs, label_key)
    if unit not in ("tokens", SHIFTED):
        one_class_each = (
            labels is not None and labels.numel() == rows and not labels.is_floating_point()
        )
        return (
            int((labels != IGNORED).sum())
            if unit == "rows" and labels is not None and one_class_each
            else rows
        )
    if (shifted := _get(inputs, "shift_labels")) is not None:
        return int((shifted != IGNORED).sum())
    counted = _get(inputs, "attention_mask") if labels is None else labels != IGNORED
    if counted is None:
        raise ValueError(
            f"The loss is weighted by tokens, but the batch has no {label_key!r} to count. "
            'Have the collator return them, or set loss_unit to "rows" or "none".'
        )
    return int(counted[..., 1:].sum() if unit == SHIFTED else counted.sum())
