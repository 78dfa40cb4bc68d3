"""Digests of the rows themselves, so that data that is loaded or tokenised anew is the same data.

Fingerprints won't do: they describe how data was made, and may differ from process to process.
"""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..base.digest import digest, digest_table
from ..base.kinds import is_a, is_plain_table
from ..lengths.fetching import fetch

_CHUNK_ROWS = 256
_SPOT_ROWS = 16


def _digest_of_fetched(rows: Iterable[Any]) -> Any:
    return digest(list(map(digest, rows)))


@dataclass(frozen=True)
class Content:
    source: Any

    @classmethod
    def of(cls, dataset: Any) -> "Content | None":
        """None if the rows can't be told again: they hold a handle, or differ each time."""
        if is_plain_table(dataset):
            shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
            return cls(dataset.with_format("arrow", columns=shown))
        content = cls(dataset)
        try:
            if content.spots() == content.spots():
                return content
        except (pickle.PicklingError, TypeError, AttributeError, ValueError):
            pass
        return cls(dataset.with_format("arrow")) if is_a(dataset, "datasets", "Dataset") else None

    def spots(self) -> int:
        """Of a few rows from the first to the last."""
        return self._of(np.unique(np.linspace(0, len(self.source) - 1, _SPOT_ROWS).astype(int)))

    def share(self, rank: int, ranks: int, workers: int) -> int:
        """Of one rank's share of the rows. The sum over the ranks is the same for any number."""
        chunks: Any = DataLoader(
            range(rank * _CHUNK_ROWS, len(self.source), ranks * _CHUNK_ROWS),  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=self._chunk,
            num_workers=workers,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        return sum(tqdm(chunks, "Checking the rows", leave=False, delay=5, disable=rank > 0))

    def _chunk(self, start: Any) -> int:
        return digest((start, self._of(range(start, min(start + _CHUNK_ROWS, len(self.source))))))

    def _of(self, rows: Any) -> int:
        if type(self.source) in (list, tuple):
            return digest(list(map(self.source.__getitem__, rows)))
        if not is_plain_table(self.source):
            return fetch(self.source, _digest_of_fetched, rows)  # type: ignore[return-value]
        return digest_table(self.source[rows])
