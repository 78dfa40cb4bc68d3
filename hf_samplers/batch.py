"""Collated batches: which axis is padded, and selecting, padding and joining their rows.

In outputs, dicts and tuples are structure. Tensors, arrays and lists have one entry per row.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves, tree_map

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


def pad_rows(rows: Sequence[Any], value: int) -> torch.Tensor:
    """Numbers or sequences as one tensor, padded on the right, in a type that holds them all."""
    tensors = list(map(torch.as_tensor, rows))
    if not tensors[0].ndim:
        return torch.stack(tensors)
    filled = [tensor for tensor in tensors if len(tensor)]  # an empty list would count as floats
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in filled or tensors})
    return pad_sequence([tensor.to(dtype) for tensor in tensors], True, value)


def pad_axis(tensor: torch.Tensor, axis: int, size: int, value: Any, left: bool) -> torch.Tensor:
    """`tensor`, at least `size` long on `axis`."""
    extra = max(0, size - tensor.shape[axis])
    later_axes = [0, 0] * (tensor.ndim - 1 - axis)
    sides = [extra, 0] if left else [0, extra]
    return torch.nn.functional.pad(tensor, later_axes + sides, value=value)


def pad_and_join(parts: Sequence[Any], value: int) -> Any:
    """Batches as one, padded at the end of each axis."""
    sizes = np.cumsum([len(part) for part in parts])
    return _join(np.split(np.arange(sizes[-1]), sizes[:-1]), *parts, fill=value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def map_outputs(function: Callable[..., Any], *outputs: Any) -> Any:
    """Apply `function` to the corresponding parts of outputs that have one structure."""
    plain = [dict(own) if isinstance(own, Mapping) else own for own in outputs]
    return tree_map(
        lambda *parts: None if parts[0] is None else function(*parts), *plain, is_leaf=_is_list
    )


def in_row_order(parts: Sequence[tuple[np.ndarray, Any]]) -> Any:
    """Join outputs, each given with its rows' numbers, sorted by those and padded with -100."""
    ids = np.concatenate([rows for rows, _ in parts])
    positions = np.empty(len(ids), np.int64)
    positions[np.argsort(ids, kind="stable")] = np.arange(len(ids))
    ends = np.cumsum([len(rows) for rows, _ in parts])
    return map_outputs(
        partial(_join, np.split(positions, ends[:-1])), *(outputs for _, outputs in parts)
    )


def _join(positions: list[np.ndarray], *parts: Any, fill: int = IGNORED) -> Any:
    first = parts[0]
    if isinstance(first, np.ndarray) and first.dtype.kind in "biuf":
        return _join(positions, *map(torch.from_numpy, parts)).numpy()
    if not torch.is_tensor(first):
        items = [item for part in parts for item in part]
        return [items[index] for index in np.argsort(np.concatenate(positions))]
    widest = np.max([part.shape for part in parts], axis=0)[1:].tolist()
    joined = first.new_full((sum(map(len, positions)), *widest), fill if first.is_signed() else 0)
    for part, where in zip(parts, positions, strict=True):
        corner: Any = (torch.from_numpy(where), *map(slice, part.shape[1:]))
        joined[corner] = part
    return joined


def output_rows(outputs: Any) -> int | None:
    """The length of the first axis, if all parts of `outputs` have one and the same."""
    sizes = map_outputs(
        lambda x: len(x) if _is_list(x) or getattr(x, "shape", None) else -1, outputs
    )
    counts = set(tree_leaves(sizes)) - {None}
    return counts.pop() if len(counts) == 1 and -1 not in counts else None


def take_rows(outputs: Any, rows: slice | np.ndarray) -> Any:
    """A copy of some rows, on the CPU."""

    def take(part: Any) -> Any:
        if torch.is_tensor(part):
            return part[rows].detach().to("cpu", copy=True)
        if _is_list(part) and not isinstance(rows, slice):
            return [part[row] for row in rows]
        return part[rows]

    return map_outputs(take, outputs)
