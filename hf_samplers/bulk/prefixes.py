"""Batches of rows with common prefixes, under a budget of distinct tokens."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..base.kinds import is_plain_table
from ..lengths.fetching import fetch
from ..lengths.units import TOKENS
from ..padding.token_map import ranges
from .batches import LEAST_BATCHES, BatchSource, own_spans

# Attention gathers each row's keys, so that memory follows the padded size as well.
_MOST_PADDED = 16  # times the budget
_CHUNK_TOKENS = 2**22


class PrefixSource(BatchSource):
    def _planned(self, due: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The costliest batch goes first, so that a budget beyond the memory fails at once."""
        if np.ndim(self.data.dataset[int(due[0])][TOKENS]) != 1:
            raise ValueError(
                "A row's input_ids must be a flat list. Tokenise without return_tensors."
            )
        table, settings = self.data.table, self.data.table.settings
        lengths = table.lengths[due, 0].astype(np.int64)
        order, common = in_prefix_order(_tokens(self.data.dataset, due, lengths), lengths)
        lengths, ends = lengths[order], np.cumsum(lengths[order] - common)
        ranks = settings.num_replicas
        aim = min(settings.budget, ends[-1] / (ranks * LEAST_BATCHES) if ranks > 1 else np.inf)
        bounds, costs = [0], []
        while (start := bounds[-1]) < len(due):
            distinct = ends[start : start + settings.most_rows] - ends[start] + lengths[start]
            # A batch may always be twice its first row, or small ones would each repeat a prefix.
            count = np.searchsorted(
                distinct, np.clip(2 * distinct[0], aim, settings.budget), "right"
            )
            padded = np.maximum.accumulate(lengths[start : start + count]) * np.arange(1, count + 1)
            fitting = max(1, int(np.searchsorted(padded, _MOST_PADDED * settings.budget, "right")))
            bounds.append(start + fitting)
            costs.append(distinct[fitting - 1])
        first = np.argsort(-np.array(costs), kind="stable")
        spans = np.column_stack([bounds[:-1], bounds[1:]])
        return due[order], own_spans(spans[first], np.array(costs)[first], ranks, rank)

    def _cost(self, inputs: Any) -> int:
        return 0  # the plan has counted it


def in_prefix_order(tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order of the joined rows, and what each has in common with the one before it there."""
    offsets = np.append(0, np.cumsum(lengths))
    buffers = [None, pa.py_buffer(offsets * tokens.itemsize), pa.py_buffer(tokens)]
    rows = pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)
    order = pc.sort_indices(rows).to_numpy().astype(np.int64)
    common = np.append(0, np.minimum(lengths[order[:-1]], lengths[order[1:]]))
    for chunk in _chunks(common):
        sizes = common[chunk]
        column = ranges(np.zeros_like(sizes), sizes)
        one, other = (
            tokens[np.repeat(offsets[order[n]], sizes) + column] for n in (chunk, chunk - 1)
        )
        differs = np.flatnonzero(one != other)
        row, first = np.unique(np.repeat(chunk, sizes)[differs], return_index=True)
        common[row] = column[differs[first]]
    return order, common


def _chunks(sizes: np.ndarray) -> list[np.ndarray]:
    """Runs of rows with a few million tokens, which bounds the memory of the work on them."""
    return np.split(
        np.arange(len(sizes)), np.flatnonzero(np.diff(sizes.cumsum() // _CHUNK_TOKENS)) + 1
    )


def _tokens(dataset: Any, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Those of these rows, joined."""

    def joined(some: Iterable[Any]) -> Any:
        return np.concatenate([np.asarray(row[TOKENS], np.int32) for row in some])

    if not is_plain_table(dataset):
        return np.concatenate([fetch(dataset, joined, rows[one]) for one in _chunks(lengths)])
    column = dataset.with_format("arrow")[TOKENS]
    parts = (pc.list_flatten(column.take(rows[one])) for one in _chunks(lengths))
    return np.concatenate([part.to_numpy().astype(np.int32) for part in parts])
