"""The lengths of data as people have it: tokenised, stored with its padding, or still text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..lengths.checks import checked
from ..lengths.columns import DEFAULT_COLUMNS, MASK, ColumnChoice
from ..lengths.reader import LengthReader
from ..lengths.sources import is_plain_table, real_lengths, row_count
from . import tokens

_MASK_ROWS = 16  # looked at, before a second pass over rows that are slow to fetch


@dataclass(frozen=True, eq=False)
class Lengths:
    real: np.ndarray
    stored: np.ndarray  # with the padding that the rows hold
    columns: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def is_padded(self) -> bool:
        return bool((self.stored > self.real).any())

    def cut_to(self, limit: float) -> "Lengths":
        most = int(limit) if limit.is_integer() else limit
        return replace(self, real=np.minimum(self.real, most), stored=np.minimum(self.stored, most))


def measure(data: Any, columns: Any, tokenizer: Any, max_length: float | None) -> Lengths:
    """`make_report`'s arguments of these names, as lengths."""
    row_count(data)
    first = {} if callable(columns) else next(_rows(data), {})
    if first and (texts := _text_columns(first, columns, tokenizer is not None)):
        if tokenizer is None:
            raise tokens.needs_tokenizer(texts)
        chat = any(tokens.is_chat(name, first[name]) for name in texts)
        counts = checked(tokens.count_tokens(_rows(data, texts), len(data), texts, chat, tokenizer))
        found = Lengths(counts, counts, ["length"], [tokens.described(texts, chat)])
    else:
        lengths, names = LengthReader.of(columns).dataset(data)
        found = (
            _unpadded(data, lengths, names) if MASK in first else Lengths(lengths, lengths, names)
        )
    if max_length is not None:
        found = found.cut_to(max_length)
    if found.notes and (longer := int((found.real > tokenizer.model_max_length).sum())):
        found.notes.append(
            f"{longer:,} rows exceed the tokenizer's limit. If you truncate them for training, "
            f"pass --max-length {tokenizer.model_max_length} (max_length= in Python)."
        )
    return found


def first_row(table: Any) -> Mapping[str, Any]:
    return next(_rows(table), {})


def _rows(data: Any, names: list[str] | None = None) -> Iterator[Mapping[str, Any]]:
    """Rows as dicts, with `names` if given. Nothing, where `data` holds the lengths themselves."""
    if is_plain_table(data):
        # Audio and images hold bytes, and are not to be decoded for this.
        light = [own.name for own in data.data.schema if "binary" not in str(own.type)]
        kept = [name for name in data.column_names if name in [*(names or light), *tokens.EXTRAS]]
        yield from data.with_format(None).select_columns(kept)
    elif not (hasattr(data, "__array__") or hasattr(data, "get_source_len")):
        for row in map(data.__getitem__, range(len(data))):
            if isinstance(row, str):
                yield {"text": row}
            elif tokens.is_chat("", row):
                yield {"messages": row}
            else:
                yield row if isinstance(row, Mapping) else {}


def _text_columns(
    first: Mapping[str, Any], asked: str | Sequence[str] | None, tokenise: bool
) -> list[str]:
    """The columns that must be tokenised to be measured, if any."""
    texts = [name for name, cell in first.items() if isinstance(cell, str) or cell is None]
    if asked is not None:
        names = [asked] if isinstance(asked, str) else list(asked)
        chats = [name for name in names if name in first and tokens.is_chat(name, first[name])]
        is_text = chats or (tokenise and set(names) & set(texts))
        return ColumnChoice(names)(list(first)) if is_text else []
    dialogue = tokens.dialogue_columns(first)
    if not tokenise:
        return [] if set(first) & set(DEFAULT_COLUMNS) else dialogue
    if len(dialogue) > 1 and dialogue != tokens.PAIR:
        raise ValueError(
            f"There are several chats in a row: {dialogue}. Name those to join with --columns "
            "(columns= in Python)."
        )
    if dialogue or "input_ids" in first:
        return dialogue
    return ["text"] if "text" in texts else texts


def _unpadded(data: Any, lengths: np.ndarray, names: list[str]) -> Lengths:
    """Tell the real tokens from the stored ones, in the column that the mask belongs to."""
    if not names or names[0] not in (MASK, *DEFAULT_COLUMNS):
        return Lengths(lengths, lengths, names)
    if (real := real_lengths(data)) is not None:
        width = LengthReader.of(MASK).dataset(data)[0]
    elif any(np.ptp(_mask_sizes(data[row])) for row in range(min(len(data), _MASK_ROWS))):
        real, width = LengthReader.of(_mask_sizes).dataset(data)[0].T
    else:
        return Lengths(lengths, lengths, names)
    own, *others = lengths.reshape(len(lengths), -1).T
    if not (np.array_equal(own, width) or np.array_equal(own, real)):
        return Lengths(lengths, lengths, names)
    real, width = (np.column_stack([x, *others]).reshape(lengths.shape) for x in (real, width))
    return Lengths(real, width, names)


def _mask_sizes(row: Mapping[str, Any]) -> tuple[int, int]:
    mask = np.asarray(row[MASK])
    return int(np.count_nonzero(mask)), mask.size
