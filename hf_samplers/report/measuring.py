"""The lengths of data as people have it: tokenised, stored with its padding, or still text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..base.kinds import is_plain_table
from ..base.log import logger
from ..lengths.checks import checked
from ..lengths.columns import DEFAULT_COLUMNS, MASK, ColumnChoice
from ..lengths.pairs import ANSWERS, PAIRS, PROMPT, as_pairs, pair_columns
from ..lengths.reader import LengthReader
from ..lengths.sources import real_lengths, row_count
from .row_forms import Row, as_trl_has_it, dialogue_columns, is_chat, text_columns, texts_in
from .tokens import RowTokenizer

_MASK_ROWS = 16  # looked at, before a second pass over rows that are slow to fetch
_TOKENIZER_ROWS = 1000
_SAMPLED_ROWS = 200  # that show which columns hold text

# From the numbers of a batch's rows to the sequences of tokens that the model gets.
ReadTokens = Callable[[list[int]], list[list[int]]]


@dataclass(frozen=True, eq=False)
class Measurement:
    real: np.ndarray
    stored: np.ndarray  # with the padding that the rows hold
    columns: list[str]
    read_tokens: ReadTokens | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_padded(self) -> bool:
        return bool((self.stored > self.real).any())


def measure(data: Any, columns: Any, tokenizer: Any, max_length: Any) -> Measurement:
    """`make_report`'s arguments of these names, as lengths."""
    row_count(data)
    first = {} if callable(columns) else first_row(data)
    if first and (names := _text_columns(data, first, columns, tokenizer is not None)):
        return _measure_text(data, RowTokenizer(tokenizer, names, first), max_length)
    if columns is None:
        columns = pair_columns(list(first)) or None
    lengths, names = as_pairs(max_length, *LengthReader.of(columns).dataset(data))
    if names == [PAIRS]:
        return Measurement(lengths, lengths, names, partial(_stored_pairs, data))
    real, stored = _real_and_stored(data, lengths, names) if MASK in first else (lengths, lengths)
    has_tokens = "input_ids" in first and names in (["input_ids"], ["length"], [MASK])
    read_tokens = partial(_stored_tokens, data) if has_tokens else None
    return Measurement(_cut(real, max_length), _cut(stored, max_length), names, read_tokens)


def _cut(lengths: np.ndarray, max_length: Any) -> np.ndarray:
    return lengths if max_length is None else np.minimum(lengths, max_length)


def _measure_text(data: Any, tokenize: RowTokenizer, max_length: Any) -> Measurement:
    data = _without_media(data)
    rows = enumerate(tqdm(_rows(data), "Tokenising", len(data), leave=False, unit="row"))
    counts: list[int] = []
    while batch := list(islice(rows, _TOKENIZER_ROWS)):
        counts += map(len, tokenize(batch))
    lengths, names = _cut(checked(counts), max_length), ["length"]
    logger.info(tokenize.description())  # --json prints no notes
    notes = [tokenize.description()]
    if warning := tokenize.warning():
        logger.warning(warning)
        notes.append(warning)
    if longer := (lengths.reshape(len(data), -1) > tokenize.limit).any(axis=1).sum():
        notes.append(
            f"{longer:,} rows exceed the tokenizer's limit. If you truncate them for training, "
            f"pass --max-length {tokenize.limit} (max_length= in Python)."
        )
    if len(lengths) > len(data):
        lengths, names = as_pairs(max_length, lengths.reshape(-1, 2), ANSWERS)

    def read_tokens(numbers: list[int]) -> list[list[int]]:
        return tokenize([(number, _as_dict(data[number])) for number in numbers])

    return Measurement(lengths, lengths, names, read_tokens, notes)


def _stored_tokens(data: Any, numbers: list[int]) -> list[list[int]]:
    data, sequences = _only(data, ["input_ids", MASK]), []
    for row in map(data.__getitem__, numbers):
        tokens = row["input_ids"]
        # Beside a length column they may be missing, or nested as in a multiple choice.
        if isinstance(tokens, str | None) or not len(tokens) or np.ndim(tokens[0]):
            continue
        sequences.append(list(map(int, compress(tokens, row[MASK]) if MASK in row else tokens)))
    return sequences


def _stored_pairs(data: Any, numbers: list[int]) -> list[list[int]]:
    rows = map(_only(data, [PROMPT, *ANSWERS]).__getitem__, numbers)
    return [list(map(int, [*row.get(PROMPT, ()), *row[name]])) for row in rows for name in ANSWERS]


def first_row(data: Any) -> Row:
    """Empty where `data` holds the lengths themselves."""
    if hasattr(data, "__array__") or hasattr(data, "get_source_len"):
        return {}
    return next(_rows(_without_media(data)), {})


def _without_media(data: Any) -> Any:
    """Audio and images hold bytes, and are not to be decoded for this."""
    if not is_plain_table(data):
        return data
    return _only(data, [own.name for own in data.data.schema if "binary" not in str(own.type)])


def _only(data: Any, names: list[str]) -> Any:
    """A table with these of its columns, as Python values. Other data sets stay as they are."""
    if not is_plain_table(data):
        return data
    return data.with_format(None, [name for name in data.column_names if name in names])


def _rows(data: Any) -> Iterator[Row]:
    return map(_as_dict, data if is_plain_table(data) else map(data.__getitem__, range(len(data))))


def _as_dict(row: Any) -> Row:
    if isinstance(row, str):
        return {"text": row}
    if hasattr(row, "keys"):
        return row
    return {"messages": row} if is_chat("", row) else {}


def _text_columns(data: Any, first: Row, asked: Any, tokenise: bool) -> list[str]:
    """The columns that must be tokenised to be measured, if any."""
    if asked is not None:
        names = [asked] if isinstance(asked, str) else list(asked)
        first = as_trl_has_it(first)
        texts = [
            name for name, cell in first.items() if tokenise and (cell is None or texts_in(cell))
        ]
        is_text = any(name in texts or is_chat(name, first.get(name, "")) for name in names)
        return ColumnChoice(names)(list(first)) if is_text else []
    if ({"input_ids", *ANSWERS} if tokenise else {*DEFAULT_COLUMNS}) & set(first):
        return []
    if not tokenise:
        return dialogue_columns(first)
    numbers = np.unique(np.linspace(0, len(data) - 1, _SAMPLED_ROWS).astype(int)).tolist()
    return text_columns(list(map(_as_dict, map(_without_media(data).__getitem__, numbers))))


def _real_and_stored(
    data: Any, lengths: np.ndarray, names: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Tell the real tokens from the stored ones, in the column that the mask belongs to."""
    if not names or names[0] not in (MASK, *DEFAULT_COLUMNS):
        return lengths, lengths
    if (real := real_lengths(data)) is not None:
        width = LengthReader.of(MASK).dataset(data)[0]
    elif any(np.ptp(_mask_sizes(data[row])) for row in range(min(len(data), _MASK_ROWS))):
        real, width = LengthReader.of(_mask_sizes).dataset(data)[0].T
    else:
        return lengths, lengths
    own, *others = lengths.reshape(len(lengths), -1).T
    if not (np.array_equal(own, width) or np.array_equal(own, real)):
        return lengths, lengths
    real, width = (np.column_stack([x, *others]).reshape(lengths.shape) for x in (real, width))
    return real, width


def _mask_sizes(row: Row) -> tuple[int, int]:
    mask = np.asarray(row[MASK])
    return int(np.count_nonzero(mask)), mask.size
