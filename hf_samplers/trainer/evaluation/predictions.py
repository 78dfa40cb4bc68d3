"""Bring a batch's outputs to one entry per row, and all batches' to chunks in row order."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ...batch import IGNORED, in_row_order, map_outputs, take_rows
from ...data.loader import StepLoader
from ...lengths.pairs import PAIRS


def by_row(value: Any, loader: StepLoader[Any], is_output: bool = True) -> Any:
    """Give every tensor in `value` one entry per row of the loader's batch along its first axis."""
    if isinstance(value, Mapping):
        return {
            name: by_row(item, loader, is_output and name not in ("label_ids", "inputs"))
            for name, item in value.items()
        }
    if isinstance(value, tuple | list):
        # A model's list holds layers, and a collator's holds rows, as in object detection.
        of_rows = isinstance(value, list) and len(value) == len(loader.batch.lengths)
        if (of_rows and not is_output) or (value and isinstance(value[0], str)):
            return list(value)
        return tuple(by_row(item, loader, is_output) for item in value)
    return None if value is None else _tensor_by_row(torch.as_tensor(value).detach(), loader)


def _tensor_by_row(tensor: torch.Tensor, loader: StepLoader[Any]) -> torch.Tensor:
    assert loader.current is not None
    lengths = loader.batch.lengths[:, 0].tolist()
    rows = len(lengths)
    if tensor.ndim == 0:
        return tensor.expand(rows)
    if len(tensor) == rows:
        return tensor
    is_packed = len(tensor) == 1 and tensor.ndim > 1 and tensor.shape[1] >= sum(lengths)
    if is_packed and loader.settings.cost == "sum":
        pieces = tensor[0, : sum(lengths)].split(lengths)
        return pad_sequence(list(pieces), batch_first=True, padding_value=IGNORED)
    if len(tensor) == 2 * rows and loader.current[0].columns == [PAIRS]:
        return tensor.unflatten(0, (2, rows)).transpose(0, 1)
    raise ValueError(
        f"An output of shape {tuple(tensor.shape)} has no entry for each of {rows} rows, "
        "so it can't be put in row order. Leave it out with ignore_keys, or reshape it in "
        "preprocess_logits_for_metrics. If the collator drops or adds rows, evaluate without a "
        "budget and a strategy."
    )


def in_chunks(parts: list[tuple[np.ndarray, Any]], size: int) -> Iterator[Any]:
    """The outputs of `size` rows at a time, each chunk only as wide as its own rows need."""
    sizes = [len(ids) for ids, _ in parts]
    owners = np.repeat(np.arange(len(parts)), sizes)
    places = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    order = np.argsort(np.concatenate([ids for ids, _ in parts]), kind="stable")
    for at in range(0, len(order), size):
        chunk, pieces = order[at : at + size], []
        for owner in np.unique(owners[chunk]):
            (ids, outputs), rows = parts[owner], places[chunk[owners[chunk] == owner]]
            pieces.append((ids[rows], take_rows(outputs, rows)))
        yield map_outputs(_trimmed, in_row_order(pieces))


def _trimmed(tensor: Any) -> Any:
    """Without the last positions of the second axis that are padding in every row."""
    if not torch.is_tensor(tensor) or tensor.ndim < 2:
        return tensor
    used = (tensor != IGNORED).transpose(0, 1).flatten(1).any(dim=1).nonzero()
    return tensor[:, : int(used[-1]) + 1].clone() if len(used) else tensor
