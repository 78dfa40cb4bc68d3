"""What a loss can average over, and how many of those a batch holds."""

from typing import Any

from ..batch import IGNORED, batch_rows, tensor_in

LOSS_UNITS = ("auto", "rows", "tokens", "sum", "none")
# "tokens" comes in two kinds: a causal model never predicts a row's first label.
SHIFTED = "shifted tokens"
# So does "rows": those that the collator returned, or those that it was given.
GIVEN = "given rows"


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


def units_for(asked: str, inputs: Any, label_key: str) -> list[str]:
    """The likely units that a value of `loss_unit` allows."""
    units = likely_units(inputs, label_key)
    if asked == "auto":
        return [*units, "sum"]
    return [unit for unit in units if unit.endswith(asked)] or [asked]


def count_items(inputs: Any, given: int, unit: str, label_key: str = "labels") -> int:
    """How many terms the mean loss has, for a batch that was collated from `given` rows."""
    labels = tensor_in(inputs, label_key)
    if unit in (GIVEN, "sum"):
        return given
    if unit == "rows":
        if labels is None or not labels.ndim:
            # Rows that were packed into one sequence don't show how many they are.
            rows = batch_rows(inputs)
            return given if rows is None or (rows == 1 and "position_ids" in inputs) else rows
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
