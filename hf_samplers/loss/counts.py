"""What a loss can average over, and how many of those a batch holds."""

from collections.abc import Mapping
from typing import Any

import torch

LOSS_UNITS = ("auto", "rows", "tokens", "sum", "none")
# "tokens" comes in two kinds: a causal model never predicts a row's first label.
SHIFTED = "shifted tokens"
# So does "rows": those that the collator returned, or those that it was given.
GIVEN = "given rows"
IGNORED = -100


def tensor_in(inputs: Any, key: str) -> torch.Tensor | None:
    value = inputs.get(key) if isinstance(inputs, Mapping) else None
    return value if torch.is_tensor(value) else None


def likely_units(inputs: Any, label_key: str = "labels") -> list[str]:
    """The units that a mean over this batch could have, the likeliest first."""
    labels = tensor_in(inputs, label_key)
    if labels is None:
        masked = tensor_in(inputs, "attention_mask") is not None
        return ["rows", GIVEN, *(["tokens", SHIFTED] if masked else [])]
    if labels.ndim < 2:
        return ["rows", GIVEN]
    if labels.is_floating_point():
        return ["rows", GIVEN, "tokens"]
    ids = tensor_in(inputs, "input_ids")
    # Nobody trains a model to repeat the token that it is shown, so such labels get shifted.
    copied = (
        ids is not None
        and ids.shape == labels.shape
        and ((labels == ids) | (labels == IGNORED)).all()
    )
    return [*([SHIFTED, "tokens"] if copied else ["tokens", SHIFTED]), "rows", GIVEN]


def lines_of(inputs: Any) -> int | None:
    """How many rows a collated batch holds, by its first tensor."""
    values = inputs.values() if isinstance(inputs, Mapping) else ()
    return next((len(value) for value in values if torch.is_tensor(value) and value.ndim), None)


def count_items(inputs: Any, given: int, unit: str, label_key: str = "labels") -> int:
    """How many terms the mean loss has, for a batch that was collated from `given` rows."""
    labels = tensor_in(inputs, label_key)
    if unit in (GIVEN, "sum"):
        return given
    if unit == "rows":
        if labels is None or not labels.ndim:
            # Rows that were laid in one line don't show how many they are.
            lines = lines_of(inputs)
            return given if lines is None or (lines == 1 and "position_ids" in inputs) else lines
        one_class_each = labels.numel() == len(labels) and not labels.is_floating_point()
        return int((labels != IGNORED).sum()) if one_class_each else len(labels)
    if (shifted := tensor_in(inputs, "shift_labels")) is not None:
        return int((shifted != IGNORED).sum())
    counted = tensor_in(inputs, "attention_mask") if labels is None else labels != IGNORED
    if counted is None:
        raise ValueError(
            f"The loss is weighted by tokens, but the batch has no {label_key!r} to count. "
            'Have the collator return them, or set loss_unit to "rows" or "none".'
        )
    return int(counted[..., 1:].sum() if unit == SHIFTED else counted.sum())
