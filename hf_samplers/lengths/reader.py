"""One way of measuring, for whole data sets and for a stream's windows alike."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.kinds import is_a
from . import units
from .checks import checked
from .columns import Chooser, ColumnChoice
from .rows import RowLength, measure_rows
from .sources import apply_function, measure, stack

Measured = tuple[np.ndarray, list[str]]  # lengths, and the columns that they came from


def _in_arrow(rows: list[Any]) -> bool:
    """A stream may hold each row as an Arrow table."""
    return is_a(rows[0], "pyarrow", "Table")


def in_python(rows: list[Any]) -> Iterable[Any]:
    return (row.to_pylist()[0] for row in rows) if _in_arrow(rows) else rows


@dataclass(frozen=True)
class LengthReader:
    choose: Chooser
    function: RowLength | None = None
    # Turns the chosen columns into what the collator will make of them.
    combine: Callable[[np.ndarray, list[str]], Measured] | None = None

    @classmethod
    def of(cls, columns: Any) -> "LengthReader":
        """From `columns` as `read_lengths` takes them."""
        if isinstance(columns, LengthReader):
            return columns
        return cls(ColumnChoice(None), columns) if callable(columns) else cls(ColumnChoice(columns))

    def dataset(self, dataset: Any) -> Measured:
        if self.function is not None:
            return self._combined(apply_function(dataset, self.function), [])
        return self._combined(*measure(dataset, self.choose))

    def rows(self, rows: list[Any]) -> Measured:
        if self.function is not None:
            return self._combined(checked([self.function(row) for row in in_python(rows)]), [])
        choose = units.AlsoTokens(self.choose)
        if _in_arrow(rows):
            from .arrow import read_rows

            columns, names = read_rows(rows, choose)
        else:
            columns, names = measure_rows(rows, choose)
        if units.stands_for_tokens(self.choose, names):
            if units.disagrees(*columns):
                units.warn_of_stream()
            columns, names = columns[:1], names[:1]
        return self._combined(checked(stack(columns)), names)

    def _combined(self, lengths: np.ndarray, names: list[str]) -> Measured:
        return self.combine(lengths, names) if self.combine else (lengths, names)
