"""What the collator is given, and the collator for those who pass none."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..base.log import logger
from ..batch import IGNORED
from ..data.collating import Collator
from ..lengths.columns import MASK
from ..lengths.units import TOKENS

_MODEL_INPUTS = (TOKENS, MASK, "token_type_ids", "input_values", "input_features")


def holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or holds_numbers(value[0])
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Real | torch.Tensor)


def pad_with_zeros(rows: list[Any]) -> dict[str, torch.Tensor]:
    if not isinstance(rows[0], Mapping):
        raise TypeError(f"The rows are {type(rows[0]).__name__}s, not dicts. Pass a collate_fn.")
    batch = {}
    for name in filter(lambda name: holds_numbers(rows[0][name]), rows[0]):
        try:
            batch[name] = _padded([row[name] for row in rows], IGNORED if name == "labels" else 0)
        except (TypeError, ValueError, RuntimeError):
            if name in _MODEL_INPUTS:  # other columns may well have gaps, or be ragged
                raise
    if TOKENS in batch and MASK not in batch:
        lengths = torch.tensor([len(row[TOKENS]) for row in rows])
        batch[MASK] = (torch.arange(batch[TOKENS].shape[1]) < lengths[:, None]).long()
    return batch


def _padded(entries: list[Any], padding: int) -> torch.Tensor:
    values = list(map(torch.as_tensor, entries))
    if not values[0].ndim:
        return torch.stack(values)
    dtype = max(values, key=len).dtype  # an empty list would count as floats
    return pad_sequence([value.to(dtype) for value in values], True, padding)


class Narrowing:
    """Gives a collator whole rows, as a DataLoader does, and fewer columns only if it fails."""

    def __init__(self, collate: Collator, speaks: bool) -> None:
        self._collate, self._speaks = collate, speaks
        self._columns: list[str] | None = None
        self._settled = False

    def __call__(self, rows: list[Any], uneven: bool) -> Any:
        """`uneven` says whether the rows differ in length."""
        if not isinstance(rows[0], Mapping):
            return self._collate(rows)
        present = self._columns or list(rows[0])
        numbers = [name for name in present if holds_numbers(rows[0][name])]
        try:
            batch = self._given(rows, self._columns)
        except Exception:
            inputs = [name for name in numbers if name in _MODEL_INPUTS]
            fewer = [names for names in (numbers, inputs) if names and names != present]
            batch = None if self._settled else self._first_that_works(rows, fewer)
            if batch is None:
                raise
        else:
            # A collator that has taken text means to, so a later error is not the column's fault.
            self._settled |= numbers != present
        # Lists that it doesn't pad may pass for as long as the rows have one length.
        self._settled |= uneven
        return batch

    def _first_that_works(self, rows: list[Any], choices: list[list[str]]) -> Any:
        for columns in choices:
            try:
                batch = self._given(rows, columns)
            except Exception:
                continue
            self._columns = columns
            if self._speaks:
                left_out = [name for name in rows[0] if name not in columns]
                logger.info("The collator fails on whole rows, so it isn't given %s.", left_out)
            return batch
        return None

    def _given(self, rows: list[Any], columns: list[str] | None) -> Any:
        # Copies, since collators change rows in place.
        if columns is None:
            return self._collate([dict(row) if type(row) is dict else row for row in rows])
        return self._collate([{name: row[name] for name in columns} for row in rows])
