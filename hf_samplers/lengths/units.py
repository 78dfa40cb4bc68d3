"""Whether a `length` column that nobody named counts the model's tokens."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .columns import Chooser, MissingColumnError
from .fetching import fetch_lengths

LENGTH, TOKENS = "length", "input_ids"
_SAMPLE_ROWS = 16  # on which the column is compared with a transform's tokens
_DRAWS = 6  # of each of those rows, to find what a random transform can make of it
_NAME_IT = 'to use it as it is, name it (length_columns=["length"]).'


def stands_for_tokens(choose: Chooser, present: Sequence[str]) -> bool:
    """Whether `choose` takes `length` only because it is there, and else would take the tokens."""
    others = [name for name in present if name != LENGTH]
    try:
        return choose(present) == [LENGTH] and choose(others) == [TOKENS]
    except MissingColumnError:  # it was named
        return False


@dataclass(frozen=True)
class AlsoTokens:
    """Chooses `input_ids` too, where `length` stands for them, so that one pass reads both."""

    choose: Chooser

    def __call__(self, present: Sequence[str]) -> list[str]:
        return [LENGTH, TOKENS] if stands_for_tokens(self.choose, present) else self.choose(present)


def disagrees(lengths: np.ndarray, tokens: np.ndarray) -> bool:
    """Too low breaks the budget, and far too high starves it. A modest upper bound is fine."""
    return bool((lengths < tokens).any() or lengths.sum() >= 2 * tokens.sum() > 0)


def _tokens(source: Any, rows: np.ndarray, draw: int = 0) -> np.ndarray:
    return fetch_lengths(source, [TOKENS], rows, draw)[0]


def _sample(lengths: np.ndarray) -> np.ndarray:
    """Rows from the shortest to the longest."""
    places = np.unique(np.linspace(0, len(lengths) - 1, _SAMPLE_ROWS).astype(int))
    return np.argsort(lengths, kind="stable")[places]


def transform_disagrees(dataset: Any, choose: Chooser, lengths: np.ndarray) -> bool:
    """Whether the stored `lengths` must give way to the tokens that the transform makes."""
    if not stands_for_tokens(choose, [*dataset.column_names, TOKENS]):
        return False
    rows = _sample(lengths)
    try:
        tokens = _tokens(dataset, rows)
    except Exception:  # it makes no tokens, or can't run here: nothing speaks against the column
        return False
    if not disagrees(lengths[rows], tokens) or bounds_random_rows(dataset, lengths):
        return False
    warn_of_switch(lengths[rows], tokens)
    return True


def bounds_random_rows(source: Any, lengths: np.ndarray) -> bool:
    """Whether rows are random. Raises if `lengths` is no modest bound of their longest draws."""
    rows = _sample(lengths)
    draws = np.stack([_tokens(source, rows, draw) for draw in range(_DRAWS)])
    if not (np.ptp(draws, axis=0) > 0).any():
        return False
    if disagrees(lengths[rows], draws.max(axis=0)):
        raise ValueError(
            f"{_problem(lengths[rows], draws.max(axis=0))} The input_ids are random, so they can't "
            "be counted instead. Store the most tokens that each row can have in that column, or "
            f"{_NAME_IT}"
        )
    return True


def _problem(lengths: np.ndarray, tokens: np.ndarray) -> str:
    row = np.argmax(tokens - lengths if (lengths < tokens).any() else lengths - tokens)
    return (
        f"The column 'length' doesn't count tokens: a row has length={lengths[row]:g} but "
        f"{tokens[row]:g} input_ids. It may be stale, or count characters."
    )


def warn_of_switch(lengths: np.ndarray, tokens: np.ndarray) -> None:
    warnings.warn(
        f"{_problem(lengths, tokens)} The input_ids are counted. Remove the column, or {_NAME_IT}",
        stacklevel=2,
    )


def warn_of_saved_column() -> None:
    warnings.warn(
        "The checkpoint's batches were planned by the column 'length', so this run goes on with "
        "that column instead of the input_ids. To count the input_ids, start the epoch afresh "
        "(ignore_data_skip=True in the training arguments).",
        stacklevel=2,
    )


def warn_of_stream() -> None:
    """A stream can't switch: its windows might decide differently. One text is shown once."""
    warnings.warn(
        "The stream's column 'length' doesn't count tokens, so batches may break the budget or "
        'fall far short of it. Remove it, or choose "input_ids" (length_columns=["input_ids"]).',
        stacklevel=2,
    )
