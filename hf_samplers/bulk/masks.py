"""Which positions of a collated batch are real."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..base.arrays import to_numpy
from ..lengths.columns import MASK
from ..lengths.units import TOKENS
from .collating import holds_numbers

Masks = dict[str, np.ndarray]  # each of shape (rows, width), under its name in the batch or rows


def _named(value: Any) -> Mapping[str, Any]:
    """A bare sequence is the input itself, and in a tuple the input comes first."""
    if isinstance(value, Mapping):
        return value
    return {TOKENS: value[0] if isinstance(value, tuple) else value}


def sequences_in(batch: Any) -> dict[str, Any]:
    """The batch's tensors and arrays that have a width."""
    return {
        name: value
        for name, value in _named(tuple(batch) if isinstance(batch, list) else batch).items()
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 1
    }


def find_masks(batch: Any, rows: list[Any], columns: list[str]) -> Masks:
    """The attention masks, and for a length column or labels without one, where its rows lie."""
    tensors = {name: own for name, own in sequences_in(batch).items() if len(own) == len(rows)}
    masks = {
        name: to_numpy(tensor) != 0
        for name, tensor in tensors.items()
        # Longformer's global mask marks a few tokens, not the real ones.
        if str(name).endswith(MASK) and name != f"global_{MASK}" and tensor.ndim == 2
    }
    wanted = ["labels"] * ("labels" in tensors) + ([] if masks else [*columns, TOKENS])
    for name in dict.fromkeys(wanted):
        if (values := _column(rows, name)) is None:
            continue
        as_wide = MASK in masks and tensors[name].shape[:2] == masks[MASK].shape
        if as_wide and _same_lengths(values, _column(rows, TOKENS)):
            masks[name] = masks[MASK]
            continue
        # A collator may give the column another name.
        for tensor in [tensors[name]] if name in tensors else tensors.values():
            if (mask := _locate(values, to_numpy(tensor))) is not None:
                masks[name] = mask
                break
    return masks


def _column(rows: list[Any], name: str) -> list[Any] | None:
    first: Any = _named(rows[0]).get(name)
    if holds_numbers(first) and (isinstance(first, list | tuple) or np.ndim(first)):
        return [_named(row)[name] for row in rows]
    return None


def _same_lengths(values: list[Any], others: list[Any] | None) -> bool:
    return others is not None and list(map(len, values)) == list(map(len, others))


def _locate(values: list[Any], padded: np.ndarray) -> np.ndarray | None:
    """None unless `padded` is `values`, padded on one side."""
    lengths, width = np.array(list(map(len, values))), padded.shape[1]
    if lengths.max() > width:
        return None
    at_start = np.arange(width) < lengths[:, None]
    at_end = at_start[:, ::-1]
    filled = np.flatnonzero(lengths)
    # The shortest row decides, unless it looks like its own padding.
    for row in filled[np.argsort(lengths[filled])]:
        fits = [_lies_at(values[row], padded[row], mask[row]) for mask in (at_start, at_end)]
        if not all(fits) or lengths[row] == width:
            return at_start if fits[0] else at_end if fits[1] else None
    return at_start


def _lies_at(value: Any, line: np.ndarray, real: np.ndarray) -> bool:
    try:
        value = to_numpy(value).astype(line.dtype)
    except ValueError:  # ragged within the row
        return False
    rest = line[~real]
    return np.array_equal(line[real], value) and bool((rest == rest[:1]).all())
