"""The user's data set, measured and checked to be the same on every rank."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..base.digest import digest
from ..base.kinds import check_one_split, is_stream
from ..lengths.reader import LengthReader
from ..planning.settings import Settings
from ..planning.table import CostTable
from .content import Content


@dataclass(frozen=True)
class Data:
    table: CostTable
    columns: list[str]  # that the lengths came from
    content: Content | None

    @classmethod
    def of(cls, dataset: Any, length_columns: Any, settings: Settings) -> "Data":
        lengths, columns = LengthReader.of(length_columns).dataset(dataset)
        # The table's own error would offer to drop rows, but the result has to have them all.
        table = CostTable(lengths, replace(settings, oversize="alone"))
        if len(table.oversize) and settings.oversize == "error":
            raise ValueError(
                f"{table.describe_oversize()}. Raise max_tokens, truncate the rows, or pass "
                'oversize="alone" to run each in a batch of its own.'
            )
        return cls(CostTable(lengths, settings), columns, Content.of(dataset))

    def facts(self) -> dict[str, Any]:
        return {
            "the rows' lengths": digest(self.table.lengths),
            "the rows' content": self.content and self.content.spots(),
            **vars(self.table.settings),
        }

    def identity(self, rank: int, ranks: int, workers: int) -> int:
        """This rank's term of a sum that tells the data from other data."""
        if self.content:
            return self.content.share(rank, ranks, workers)
        if rank > 0:
            return 0
        warnings.warn(
            "The rows differ each time they are read, or can't be pickled, so cache_dir can tell "
            "them from other data only by their lengths. Use a new one when the data changes.",
            stacklevel=2,
        )
        return digest(self.table.lengths)


def count_rows(dataset: Any, length_columns: Any) -> int:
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
    return len(dataset)


def check_same(facts: list[dict[str, Any]]) -> None:
    for rank, theirs in enumerate(facts):
        if keys := [key for key, value in facts[0].items() if theirs.get(key) != value]:
            raise ValueError(
                f"Ranks 0 and {rank} disagree on {', '.join(keys)}. Pass every rank the whole data "
                "set and the same arguments, and give shuffle() a seed."
            )
