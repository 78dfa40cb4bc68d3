"""Which columns of a table hold the lengths, and their cells as numbers."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..lengths.columns import DEFAULT_COLUMNS, MASK
from ..planning.settings import MAX_LENGTH
from . import spreadsheets, tokens
from .files import Rows
from .measuring import first_row


def _is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _is_numbers(column: Any) -> bool:
    if _is_text(column):
        return spreadsheets.mostly_numbers(column)
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def _find(table: pa.Table, name: str) -> str | None:
    alike = [own for own in table.column_names if own.strip().casefold() == name.strip().casefold()]
    return name if name in alike else next(iter(alike), None)


def _choose(table: pa.Table, asked: Sequence[str] | None, tokenise: bool) -> list[str]:
    names = table.column_names
    if asked:
        if missing := [name for name in asked if _find(table, name) is None]:
            raise ValueError(f"There is no column {missing[0]!r}. The columns are {names}.")
        return [str(_find(table, name)) for name in asked]
    numbers = [name for name in names if _is_numbers(table[name])]
    texts = [name for name in names if _is_text(table[name]) and name not in numbers]
    if tokenise and texts:
        return [text] if (text := _find(table, "text")) in texts and text else texts
    if known := [found for name in DEFAULT_COLUMNS if (found := _find(table, name))]:
        return known[:1]
    lists = [
        name
        for name in names
        if getattr(table[name].type, "value_type", None) in (pa.int32(), pa.int64())
    ]
    # Beside text, a lone number may well be a label or an id, unless its name says otherwise.
    sized = [
        name
        for name in numbers
        if any(word in name.lower() for word in ("len", "token", "dur", "frame", "sec"))
    ]
    numbers = [
        name for name in numbers if name.lower() not in ("id", "idx", "index", "label", "labels")
    ]
    for candidates in (lists, sized, [] if texts else numbers):
        if len(candidates) == 1:
            return candidates
    if sized and sized == names:
        return sized
    remedy = "Pass --tokenizer to measure the text, or" if texts else "Please"
    raise ValueError(f"Can't tell where the lengths are among {names}. {remedy} pass --columns.")


def length_table(
    rows: Rows, asked: Sequence[str] | None, tokenise: bool, decimal: str | None
) -> tuple[Dataset, list[str] | None]:
    """The data and the columns for `make_report`. Without columns, it picks them itself."""
    table = rows.table
    whole = Dataset(table, fingerprint="rows")  # which saves hashing the table
    first = first_row(whole)
    chats = [name for name, cell in first.items() if tokens.is_chat(name, cell)]
    has_lengths = any(_find(table, name) for name in DEFAULT_COLUMNS)
    if not asked and tokens.dialogue_columns(first) and (tokenise or not has_lengths):
        return whole, None
    names = _choose(table, asked, tokenise and not chats)
    texts = [name for name in names if _is_text(table[name]) and not _is_numbers(table[name])]
    if set(names) & set(chats) or (texts and tokenise):
        return whole, names
    if texts and texts[0].strip().casefold() not in DEFAULT_COLUMNS:
        raise ValueError(
            f"The column {texts[0]!r} holds text, not lengths. Pass --tokenizer to measure it."
        )
    lists = [own.name for own in table.schema if own.type.num_fields]
    beside = {name: table[name] for name in ("input_ids", MASK) if name in lists}
    parsed = {name: _checked(rows, name, decimal) for name in names}
    data = Dataset(pa.table(beside | parsed), fingerprint="lengths")
    return data, None if names == ["length"] and not asked else names


def _checked(rows: Rows, name: str, decimal: str | None) -> Any:
    """A column of numbers or lists. A cell that is no length is named by its place in its file."""
    cells = column = rows.table[name]
    if isinstance(cells.type, pa.JsonType):  # Datasets' type for values of several kinds
        column = cells.cast(pa.string())
    if _is_text(column):
        column = spreadsheets.parse_numbers(column, name, decimal)
    good = column.is_valid()
    if _is_numbers(column):
        good = pc.and_(pc.greater_equal(column, 0), pc.less_equal(column, MAX_LENGTH))
    if (row := pc.index(good.fill_null(False), False).as_py()) >= 0:
        raise ValueError(
            f"{rows.place(row)} of the column {name!r} holds {cells[row].as_py()!r}, which is not "
            "a length. Fix or remove that row."
        )
    return column
