"""The user's data set: its lengths, and digests that tell it from other data.

The digests are of the rows themselves, so data that is loaded or tokenised anew is the same data.
Datasets' fingerprints describe how data was made, and may differ from process to process.
"""

import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..base.digest import digest, digest_table
from ..base.kinds import check_one_split, is_a, is_plain_table, is_stream
from ..lengths.columns import MissingColumnError
from ..lengths.fetching import fetch
from ..lengths.reader import LengthReader
from ..planning.settings import Settings
from ..planning.table import CostTable

_CHUNK_ROWS = 256  # part of the saved digest
_SAMPLE_ROWS = 16


@dataclass(frozen=True)
class MeasuredData:
    dataset: Any
    table: CostTable
    columns: list[str]  # that the lengths came from
    stable_view: Any  # of the rows, for digests; None if there is none

    @classmethod
    def of(cls, dataset: Any, length_columns: Any, settings: Settings) -> "MeasuredData | None":
        """None for an empty data set."""
        _check_kind(dataset, length_columns)
        if not len(dataset):
            return None
        try:
            lengths, columns = LengthReader.of(length_columns).dataset(dataset)
        except MissingColumnError:
            raise ValueError(
                f"map_in_batches needs each row's length, and found no {length_columns or 'tokens'}"
                f" among the columns {list(dataset[0])}. Tokenise the rows first, or pass "
                "length_columns: a column of numbers or lists, or for raw text a function such as "
                'lambda row: len(row["text"]).'
            ) from None
        # The table's own error would offer to drop rows, but the result has to have them all.
        table = CostTable(lengths, replace(settings, oversize="alone"))
        if len(table.oversize) and settings.oversize == "error":
            raise ValueError(
                f"{table.describe_oversize()}. Raise max_tokens, truncate the rows, or pass "
                'oversize="alone" to run each in a batch of its own.'
            )
        return cls(dataset, CostTable(lengths, settings), columns, _stable_view(dataset))

    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        return {
            "the rows' lengths": digest(self.table.lengths),
            "the rows' content": self.stable_view and _sample_digest(self.stable_view),
            **vars(self.table.settings),
        }

    def digest_term(self, rank: int, workers: int) -> int:
        """A digest of this rank's share of the rows. Their sum is the same for any ranks."""
        if self.stable_view is not None:
            stride = self.table.settings.num_replicas * _CHUNK_ROWS
            starts = range(rank * _CHUNK_ROWS, len(self.dataset), stride)
            terms = in_workers(self._chunk_digest, starts, workers)
            return sum(tqdm(terms, "Checking the rows", leave=False, delay=5, disable=rank > 0))
        if rank > 0:
            return 0
        warnings.warn(
            "The rows differ each time they are read, or can't be pickled, so cache_dir can tell "
            "them from other data only by their lengths. Use a new one when the data changes.",
            stacklevel=2,
        )
        return digest(self.table.lengths)

    def _chunk_digest(self, start: int) -> int:
        rows = range(start, min(start + _CHUNK_ROWS, len(self.dataset)))
        return digest((start, _rows_digest(self.stable_view, rows)))


def in_workers(function: Callable[[Any], Any], items: Any, workers: int) -> Iterable[Any]:
    """`map` in that many processes, or in this one."""
    own = torch.Generator()  # or the loader would draw from the global one
    return DataLoader(items, None, collate_fn=function, num_workers=workers, generator=own)


def _check_kind(dataset: Any, length_columns: Any) -> None:
    check_one_split(dataset)
    if is_stream(dataset) or hasattr(dataset, "__next__"):
        raise TypeError(
            "map_in_batches sorts rows by length, so it can't take a stream. Store the stream "
            "first, as with datasets.Dataset.from_generator."
        )
    is_bare = isinstance(dataset, str | Mapping) or hasattr(dataset, "__array__")
    if isinstance(dataset, list | tuple) and dataset and not callable(length_columns):
        is_bare = not isinstance(dataset[0], Mapping)  # it would be taken for the lengths
    if is_bare or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise TypeError(
            "map_in_batches takes a datasets.Dataset, a torch Dataset or a list of dicts, which "
            f"this {type(dataset).__name__} is not. Convert it, as with datasets.Dataset.from_dict."
        )


def _stable_view(dataset: Any) -> Any:
    """None if the rows hold a handle or differ at each reading, and no table lies behind them."""
    if is_plain_table(dataset):
        shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        return dataset.with_format("arrow", columns=shown)
    with suppress(pickle.PicklingError, TypeError, AttributeError, ValueError):
        if _sample_digest(dataset) == _sample_digest(dataset):
            return dataset
    return dataset.with_format("arrow") if is_a(dataset, "datasets", "Dataset") else None


def _sample_digest(source: Any) -> int:
    rows = np.linspace(0, len(source) - 1, _SAMPLE_ROWS).astype(int)
    return _rows_digest(source, np.unique(rows))


def _rows_digest(source: Any, rows: Any) -> Any:
    if type(source) in (list, tuple):
        return digest(list(map(source.__getitem__, rows)))
    if is_plain_table(source):
        return digest_table(source[rows])
    return digest(fetch(source, _digests, rows))


def _digests(rows: Iterable[Any]) -> Any:
    return list(map(digest, rows))
