"""Collated batches: which axis is padded, and selecting, padding and joining their rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

IGNORED = -100  # the label that no loss counts


def tensor_in(inputs: Any, key: str) -> torch.Tensor | None:
    """The tensor under `key`, or None if `inputs` is no dict or has no such tensor."""
    value = inputs.get(key) if isinstance(inputs, Mapping) else None
    return value if torch.is_tensor(value) else None


def batch_rows(inputs: Any) -> int | None:
    """How many rows a collated batch holds, by its first tensor."""
    values = inputs.values() if isinstance(inputs, Mapping) else ()
    return next((len(value) for value in values if torch.is_tensor(value) and value.ndim), None)


def select_rows(inputs: Mapping[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    """Some rows of a collated batch, without the padding on the right that none of them needs."""
    count, chosen = batch_rows(inputs), dict(inputs)
    for name, value in inputs.items():
        if torch.is_tensor(value) and value.ndim and len(value) == count:
            chosen[name] = value[list(rows)]
        elif isinstance(value, list) and len(value) == count:
            chosen[name] = [value[row] for row in rows]
    mask = tensor_in(chosen, "attention_mask")
    if mask is None or mask.ndim != 2:
        return chosen
    width = int(mask.any(dim=0).nonzero().max()) + 1 if mask.any() else 1
    for name, value in chosen.items():
        if torch.is_tensor(value) and value.shape[:2] == mask.shape:
            chosen[name] = value[:, :width].contiguous()
    return chosen
