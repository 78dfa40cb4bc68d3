"""Turn the batch that the trial is given into one that is cheap to run and has padding."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .host import IGNORED, label_lengths, mask_lengths
from .verdict import Unfit

MASK = "attention_mask"
NARROW = 16


@dataclass(frozen=True)
class Probe:
    """`sizes` has, for each narrowed width, the original longest row, width and real tokens."""

    batch: Any
    sizes: dict[int, tuple[int, int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Side:
    """The tensors of a batch that share one padding: a tower's, or a decoder's."""

    names: list[str]
    shape: torch.Size
    lengths: np.ndarray


def _sides(tensors: dict[str, Tensor], seq2seq: bool) -> list[_Side]:
    sides, free = [], dict(tensors)

    def take(names: list[str], like: Tensor, lengths: np.ndarray) -> None:
        names = [name for name in names if free[name].shape[: like.ndim] == like.shape]
        sides.append(_Side(names, like.shape, lengths))
        for name in names:
            del free[name]

    if seq2seq and "labels" in free and free["labels"].ndim == 2:
        mask = free.get(f"decoder_{MASK}")
        lengths = label_lengths(free["labels"].cpu()) if mask is None else mask_lengths(mask.cpu())
        names = [name for name in free if name == "labels" or name.startswith("decoder_")]
        take(names, free["labels"], lengths)
    masks = [name for name in free if MASK in name and "global" not in name]
    for name in sorted(masks, key=len, reverse=True):
        if name in free and free[name].ndim >= 2:
            before, _, after = name.partition(MASK)
            names = [one for one in free if one.startswith(before) and one.endswith(after)]
            take(names, free[name], mask_lengths(free[name].flatten(0, -2).cpu()))
    return sides


def _cut(value: Tensor, side: _Side, kept: np.ndarray, width: int, filler: int) -> Tensor:
    """Keep the start and the end of each row, where its special tokens and its answer are."""
    rows = value.flatten(0, len(side.shape) - 2)
    columns = np.arange(width)
    real = columns < kept[:, None]
    dropped = (side.lengths - kept)[:, None] * (columns >= kept[:, None] // 2)
    index = torch.from_numpy((columns + dropped) * real).to(value.device)
    result = rows[torch.arange(len(rows), device=value.device)[:, None], index]
    padded = side.lengths.min() < side.shape[-1]
    result[torch.from_numpy(~real)] = rows[side.lengths.argmin(), -1] if padded else filler
    return result.unflatten(0, side.shape[:-1])


def make_probe(batch: Any, narrow: bool, seq2seq: bool, pad_id: int) -> Probe:
    """The batch with some padding and, if `narrow`, with only a few tokens of each row."""
    if not isinstance(batch, Mapping):
        return Probe(batch)
    tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
    try:
        sides = _sides(tensors, seq2seq)
    except Unfit:
        return Probe(batch)
    result: Any = copy(batch)
    sizes, narrowed = {}, False
    for number, side in enumerate(sides):
        # Each side gets a width of its own, by which its trunk's call is known.
        width = min(side.shape[-1], NARROW + number) if narrow else side.shape[-1]
        kept = side.lengths.clip(max=width)
        if kept.min() > 0.75 * width:
            kept[::-2] = max(1, 2 * width // 3)
        narrowed |= width < side.shape[-1]
        # Rows of equal length may never skip anything, so their length is verified when one does.
        if width < side.shape[-1] and side.lengths.min() < side.shape[-1]:
            sizes[width] = int(side.lengths.max()), side.shape[-1], int(side.lengths.sum())
        for name in side.names:
            filler = IGNORED if "labels" in name else pad_id if "input_ids" in name else 0
            result[name] = _cut(tensors.pop(name), side, kept, width, filler)
    for name, value in tensors.items() if narrowed else ():
        # These may be positions, such as a span's, and must stay inside their rows.
        if value.dtype in (torch.int32, torch.int64) and value.ndim:
            result[name] = torch.where(value < 0, value, value % (NARROW // 2))
    return Probe(result, sizes)
