"""What the collator is given, the default collator, and which positions of a batch are real."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch

from ..base.arrays import to_numpy
from ..base.log import logger
from ..batch import IGNORED, pad_rows
from ..data.collating import Collator
from ..lengths.columns import MASK
from ..lengths.units import TOKENS

Masks = dict[str, np.ndarray]  # each of shape (rows, width), under its name in the batch or rows

_MODEL_INPUTS = (TOKENS, MASK, "token_type_ids", "input_values", "input_features")


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or _holds_numbers(value[0])
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Real | torch.Tensor)


def default_collator(rows: list[Any], may_be_raw: bool) -> dict[str, Any]:
    """Pads numbers on the right. Raw text is kept, where the rows hold no input for a model."""
    if not isinstance(rows[0], Mapping):
        raise TypeError(f"The rows are {type(rows[0]).__name__}s, not dicts. Pass a collate_fn.")
    batch: dict[str, Any] = {}
    is_raw = may_be_raw and rows[0].keys().isdisjoint([*_MODEL_INPUTS, "pixel_values"])
    for name, first in rows[0].items():
        column = [row.get(name) for row in rows]
        if _holds_numbers(first):
            # Other columns may well have gaps, or be ragged.
            tolerated = () if name in _MODEL_INPUTS else (TypeError, ValueError, RuntimeError)
            with suppress(*tolerated):
                batch[name] = pad_rows(column, IGNORED if name == "labels" else 0)
        elif is_raw:
            batch[name] = column
    if TOKENS in batch and MASK not in batch:
        batch[MASK] = pad_rows([torch.ones(len(row[TOKENS]), dtype=torch.long) for row in rows], 0)
    return batch


class TolerantCollator:
    """Gives a collator whole rows, as a DataLoader does, and fewer columns only if it fails."""

    def __init__(self, collate: Collator, logs: bool) -> None:
        self._collate, self._logs = collate, logs
        self._columns: list[str] | None = None
        self._is_decided = False

    def __call__(self, rows: list[Any], uneven: bool) -> Any:
        """`uneven` says whether the rows differ in length."""
        if not isinstance(rows[0], Mapping):
            return self._collate(rows)
        present = self._columns or list(rows[0])
        numbers = [name for name in present if _holds_numbers(rows[0][name])]
        try:
            batch = self._collate_columns(rows, self._columns)
        except Exception:
            inputs = [name for name in numbers if name in _MODEL_INPUTS]
            fewer = [names for names in (numbers, inputs) if names and names != present]
            batch = None if self._is_decided else self._first_that_works(rows, fewer)
            if batch is None:
                raise
        else:
            # A collator that has taken text means to, so a later error is not the column's fault.
            self._is_decided |= numbers != present
        # Lists that it doesn't pad may pass for as long as the rows have one length.
        self._is_decided |= uneven
        return batch

    def _first_that_works(self, rows: list[Any], choices: list[list[str]]) -> Any:
        for columns in choices:
            try:
                batch = self._collate_columns(rows, columns)
            except Exception:
                continue
            self._columns = columns
            if self._logs:
                left_out = [name for name in rows[0] if name not in columns]
                logger.info("The collator fails on whole rows, so it isn't given %s.", left_out)
            return batch
        return None

    def _collate_columns(self, rows: list[Any], columns: list[str] | None) -> Any:
        # Copies, since collators change rows in place.
        if columns is None:
            return self._collate([dict(row) if type(row) is dict else row for row in rows])
        return self._collate([{name: row[name] for name in columns} for row in rows])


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
    masks = {name: to_numpy(own) != 0 for name, own in tensors.items() if _is_mask(name, own)}
    wanted = {"labels"} & tensors.keys()
    for name in dict.fromkeys(wanted if masks else [*wanted, *columns, TOKENS]):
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


def _is_mask(name: Any, tensor: Any) -> bool:
    # Longformer's global mask marks a few tokens, not the real ones.
    return str(name).endswith(MASK) and name != f"global_{MASK}" and tensor.ndim == 2


def _column(rows: list[Any], name: str) -> list[Any] | None:
    first: Any = _named(rows[0]).get(name)
    if _holds_numbers(first) and (isinstance(first, list | tuple) or np.ndim(first)):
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


def _lies_at(value: Any, padded_row: np.ndarray, real: np.ndarray) -> bool:
    try:
        value = to_numpy(value).astype(padded_row.dtype)
    except ValueError:  # ragged within the row
        return False
    rest = padded_row[~real]
    return np.array_equal(padded_row[real], value) and bool((rest == rest[:1]).all())
