"""The map from the positions of a padded batch to the tokens that are computed for them.

A position is numbered `row * width + column`. Padding on either side, holes in the mask and shared
prefixes are all inputs of `map_tokens`, so no other code needs to know where the padding is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

NO_TOKEN = -1


@dataclass(frozen=True, eq=False)
class Segments:
    """Which tokens attend to which. A segment is a run of tokens that have the same keys.

    `cu_seq_q` and `cu_seq_k` are the segments' offsets among the tokens and among the keys, as
    variable-length kernels take them. Tokens after the last segment attend to nothing.
    """

    cu_seq_q: np.ndarray
    cu_seq_k: np.ndarray
    row: np.ndarray  # of each segment
    key_token: np.ndarray  # of each key
    key_column: np.ndarray
    query_column: np.ndarray

    @property
    def query_counts(self) -> np.ndarray:
        return np.diff(self.cu_seq_q)

    @property
    def key_counts(self) -> np.ndarray:
        return np.diff(self.cu_seq_k)

    @property
    def has_gaps(self) -> bool:
        """Whether columns are left out between a segment's first key and its last query."""
        first = self.key_column[self.cu_seq_k[:-1]]
        return bool((self.query_column[self.cu_seq_q[1:] - 1] - first >= self.key_counts).any())

    def to_array(self) -> np.ndarray:
        """All fields in one array, which a compiled graph can take as one tensor."""
        arrays = [getattr(self, field.name) for field in fields(self)]
        return np.concatenate([np.cumsum([len(array) for array in arrays]), *arrays])

    @classmethod
    def from_array(cls, array: np.ndarray) -> "Segments":
        count = len(fields(cls))
        return cls(*np.split(array[count:], array[: count - 1]))


@dataclass(frozen=True, eq=False)
class TokenMap:
    """Packing is a gather by `source`, and unpacking a gather by `slot`."""

    slot: np.ndarray  # (rows, width): the token that a position shows. Many may show one
    source: np.ndarray  # (tokens,): a position that the token is read from

    @classmethod
    def identity(cls, rows: int, width: int) -> "TokenMap":
        positions = np.arange(rows * width)
        return cls(positions.reshape(rows, width), positions)

    @property
    def tokens(self) -> int:
        return len(self.source)

    @property
    def skipped(self) -> np.ndarray:
        """(rows, width): the positions that aren't computed."""
        return self.slot == NO_TOKEN


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` numbers from `starts[i]` on, for each `i`, joined."""
    offsets = np.cumsum(counts) - counts
    numbers = np.arange(counts.sum(), dtype=np.int32)
    numbers += np.repeat((starts - offsets).astype(np.int32), counts)
    return numbers


def map_tokens(
    mask: np.ndarray, scored: np.ndarray | None = None, inputs: Sequence[np.ndarray] = ()
) -> tuple[TokenMap, Segments]:
    """Number the distinct tokens of a batch, and say which keys each of them attends to.

    Args:
        mask: (rows, width), true at the real positions.
        scored: Positions whose output is needed. Those that are masked are computed too, as
            queries of the real tokens before them.
        inputs: Integers of the mask's shape. Under causal attention, rows that agree in all of
            them share their tokens up to the first difference. Without any, nothing is shared.
    """
    rows, width = mask.shape
    lengths = np.count_nonzero(mask, axis=1)
    row_starts = np.cumsum(lengths) - lengths
    # These two have an entry for each real position, row by row.
    column = np.broadcast_to(np.arange(width, dtype=np.int32), mask.shape)[mask]
    if inputs:
        order, token, new_counts = _share_prefixes(mask, inputs)
    else:
        order, token, new_counts = np.arange(rows), np.arange(len(column), dtype=np.int32), lengths
    slot = np.full(mask.shape, NO_TOKEN, np.int32)
    slot[mask] = token
    # A row's new tokens are its last ones, and its keys are all of them.
    order = order[new_counts[order] > 0]
    new_column = column.take(ranges((row_starts + lengths - new_counts)[order], new_counts[order]))

    extra_row, extra_column, extra_keys = _scored_padding(mask, scored)
    slot[extra_row, extra_column] = len(new_column) + np.arange(len(extra_row))
    row = np.concatenate([order, extra_row])
    query_counts = np.concatenate([new_counts[order], np.ones_like(extra_row)])
    query_column = np.concatenate([new_column, extra_column.astype(np.int32)])
    source = np.repeat(row * width, query_counts) + query_column

    key_counts = np.concatenate([lengths[order], extra_keys[extra_keys > 0]])
    row, query_counts = row[: len(key_counts)], query_counts[: len(key_counts)]
    keys = ranges(row_starts[row], key_counts)
    segments = Segments(
        cu_seq_q=np.append(0, np.cumsum(query_counts)),
        cu_seq_k=np.append(0, np.cumsum(key_counts)),
        row=row,
        key_token=token.take(keys),
        key_column=column.take(keys),
        query_column=query_column[: query_counts.sum()],
    )
    return TokenMap(slot, source), segments


def _scored_padding(mask: np.ndarray, scored: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """Its rows and columns, and the real tokens before each. Those without any come last."""
    positions = np.flatnonzero(scored & ~mask) if scored is not None else np.zeros(0, np.int64)
    row, column = np.divmod(positions, mask.shape[1])
    rows, place = np.unique(row, return_inverse=True)
    keys = mask[rows].cumsum(axis=1, dtype=np.int32)[place, column]
    order = np.argsort(keys == 0, kind="stable")
    return row[order], column[order], keys[order]


def _share_prefixes(
    mask: np.ndarray, inputs: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows in sorted order, the token of each real position, and each row's new tokens."""
    rows, width = mask.shape
    codes: np.ndarray = np.empty((rows, width, len(inputs)), np.int32)
    for index, values in enumerate(inputs):
        codes[..., index] = values
    np.copyto(codes, np.iinfo(np.int32).min, where=~mask[..., None])
    if (first := mask.argmax(axis=1)).any():
        codes = _shifted_left(codes, first, np.iinfo(np.int32).min)
        mask = _shifted_left(mask, first, False)

    # Sorted as bytes, a row has more in common with the one before it than with any earlier one.
    codes = codes.reshape(rows, -1)
    order = np.argsort(codes.view(f"V{codes[0].nbytes}")[:, 0], kind="stable")
    codes = codes[order]
    differs = codes[1:] != codes[:-1]
    common = np.where(differs.any(axis=1), differs.argmax(axis=1) // len(inputs), width)
    is_new = mask[order] & (np.arange(width) >= np.append(0, common)[:, None])

    # Numbers grow from row to row, so the largest one above a position is the token that it shares.
    numbers = np.cumsum(is_new, dtype=np.int32).reshape(rows, width) * is_new
    token = np.maximum.accumulate(numbers, axis=0) - 1
    place = np.argsort(order)
    return order, token[place][mask], is_new.sum(axis=1)[place]


def _shifted_left(values: np.ndarray, shifts: np.ndarray, fill: int) -> np.ndarray:
    rows, width = values.shape[:2]
    longer = np.concatenate([values, np.full_like(values, fill)], axis=1).reshape(rows, -1)
    size = values[0].size
    shifted = sliding_window_view(longer, size, axis=1)[np.arange(rows), shifts * (size // width)]
    return shifted.reshape(values.shape)
