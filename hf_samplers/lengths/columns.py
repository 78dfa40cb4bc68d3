"""Which columns hold the lengths, and which axis of a column is its length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

DEFAULT_COLUMNS = ("length", "input_ids", "input_values", "input_features", "duration")
MASK = "attention_mask"

# Picks the length columns from those that a data set has.
Chooser = Callable[[Sequence[str]], list[str]]


class MissingColumnError(ValueError):
    """The rows have none of the columns that their lengths could come from."""


@dataclass(frozen=True)
class ColumnChoice:
    """Chooses `columns`, or without them the first default column that is there."""

    columns: str | Sequence[str] | None

    def __call__(self, present: Sequence[str]) -> list[str]:
        if self.columns is None:
            return first_of(DEFAULT_COLUMNS, present)
        wanted = [self.columns] if isinstance(self.columns, str) else list(self.columns)
        if not wanted:
            raise ValueError(f"No length column is named. The columns are {list(present)}.")
        return [first_of([name], present)[0] for name in wanted]


def first_of(candidates: Sequence[str], present: Sequence[str]) -> list[str]:
    for name in candidates:
        if name in present:
            return [name]
    raise MissingColumnError(
        f"Found no length column {' or '.join(map(repr, dict.fromkeys(candidates)))}. The columns "
        f"are {list(present)}. Tokenise the data set first, or name a column of numbers or lists "
        "(length_columns in the training arguments), or give the trainer a length_function."
    )


def not_a_length(name: str, found: str) -> TypeError:
    return TypeError(
        f"The column {name!r} holds {found}, not numbers or lists. Cast it to numbers, tokenise "
        "it, or for audio name a column of durations."
    )


def from_shapes(name: str, shapes: np.ndarray) -> np.ndarray:
    """Lengths from the rows' shapes, given as an array (rows, axes)."""
    if shapes.shape[1] == 1:
        return shapes[:, 0]
    if name.endswith(("_ids", "labels", "_mask", "tokens")):
        # Every token counts: a row shaped (1, L) has L, and one of C choices has C × L.
        return shapes.prod(axis=1)
    known = np.nan_to_num(shapes[~np.isnan(shapes[:, 0])])
    varying = np.flatnonzero((known != known[:1]).any(axis=0))
    if len(varying) > 1:
        raise ValueError(
            f"Rows of the column {name!r} vary along {len(varying)} axes, so none of them is the "
            "length. Add a number column named 'length'."
        )
    return shapes[:, varying[0] if len(varying) else np.argmax(known.max(axis=0, initial=0))]
