"""Which columns of a table hold the lengths, and their cells as numbers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..lengths.columns import DEFAULT_COLUMNS, MASK
from ..lengths.pairs import pair_columns
from ..planning.settings import MAX_LENGTH
from . import spreadsheets
from .files import FileRows
from .measuring import first_row
from .row_forms import CHATS, COMPLETION, PREFERENCE, chat_columns, dialogue_columns, texts_in

_ID_TYPES = (pa.int32(), pa.int64())


def _is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _is_numbers(column: Any) -> bool:
    if _is_text(column):
        return spreadsheets.mostly_numbers(column)
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def _is_prose(column: Any) -> bool:
    return _is_text(column) and not _is_numbers(column)


def _find(table: pa.Table, name: str) -> str | None:
    alike = [own for own in table.column_names if own.strip().casefold() == name.strip().casefold()]
    return name if name in alike else next(iter(alike), None)


def length_table(
    rows: FileRows, asked: Sequence[str] | None, tokenise: bool, decimal: str | None
) -> tuple[Dataset, list[str] | None]:
    """The data and the columns for `make_report`. Without columns, it picks them itself."""
    rows = replace(rows, table=_with_known_names(rows.table))
    table = rows.table
    whole = Dataset(table, fingerprint="rows")  # which saves hashing the table
    first = first_row(whole)
    chats = set(chat_columns(first))
    texts = [name for name in table.column_names if _is_prose(table[name])]
    if asked:
        names = [_named(table, name) for name in asked]
    elif (tokenise and texts) or (
        (tokenise or not _default_column(table)) and dialogue_columns(first)
    ):
        # Numbers in a CSV file are text too, and no part of a row.
        numbers = [
            name for name in table.column_names if _is_text(table[name]) and name not in texts
        ]
        return whole.remove_columns([] if dialogue_columns(first) else numbers), None
    else:
        names = _choose(table, texts)
    texts += [name for name in names if table[name].type.num_fields and texts_in(first.get(name))]
    if chats & set(names) or (tokenise and set(texts) & set(names)):
        return whole, names
    data = _parsed_lengths(rows, names, decimal)
    return data, None if names == ["length"] and not asked else names


def _with_known_names(table: pa.Table) -> pa.Table:
    """A spreadsheet may say "Prompt" for "prompt"."""
    known = {_find(table, name): name for name in ("text", *CHATS, *COMPLETION, *PREFERENCE)}
    names = [known.get(name, name) for name in table.column_names]
    return table if names == table.column_names else table.rename_columns(names)


def _named(table: pa.Table, name: str) -> str:
    if (found := _find(table, name)) is None:
        raise ValueError(f"There is no column {name!r}. The columns are {table.column_names}.")
    return found


def _default_column(table: pa.Table) -> str | None:
    return next(filter(None, (_find(table, name) for name in DEFAULT_COLUMNS)), None)


def _choose(table: pa.Table, texts: list[str]) -> list[str]:
    if pair := pair_columns(table.column_names):
        return pair
    if known := _default_column(table):
        return [known]
    lists = [own.name for own in table.schema if getattr(own.type, "value_type", None) in _ID_TYPES]
    if guessed := lists if len(lists) == 1 else _guess_among_numbers(table, bool(texts)):
        return guessed
    remedy = "Pass --tokenizer to measure the text, or" if texts else "Please"
    raise ValueError(
        f"Can't tell where the lengths are among {table.column_names}. {remedy} pass --columns."
    )


def _guess_among_numbers(table: pa.Table, has_text: bool) -> list[str]:
    numbers = [name for name in table.column_names if _is_numbers(table[name])]
    sizes = [name for name in numbers if re.search("len|token|dur|frame|sec", name.lower())]
    if len(sizes) == 1 or sizes == table.column_names:
        return sizes
    # Beside text, a lone number may well be a label or an id, unless its name says otherwise.
    others = [name for name in numbers if not re.fullmatch("id|idx|index|labels?", name.lower())]
    return others if len(others) == 1 and not has_text else []


def _parsed_lengths(rows: FileRows, names: list[str], decimal: str | None) -> Dataset:
    """The length columns, and beside them the tokens and their mask if the table has those."""
    lists = [own.name for own in rows.table.schema if own.type.num_fields]
    columns = {name: rows.table[name] for name in ("input_ids", MASK) if name in lists}
    columns |= {name: _checked(rows, name, decimal) for name in names}
    return Dataset(pa.table(columns), fingerprint="lengths")


def _checked(rows: FileRows, name: str, decimal: str | None) -> Any:
    """A column of numbers or lists. A cell that is no length is named by its place in its file."""
    cells = column = rows.table[name]
    if _is_prose(cells) and name.strip().casefold() not in DEFAULT_COLUMNS:
        raise ValueError(
            f"The column {name!r} holds text, not lengths. Pass --tokenizer to measure it."
        )
    if isinstance(cells.type, pa.JsonType):  # Datasets' type for values of several kinds
        column = cells.cast(pa.string())
    if _is_text(column):
        column = spreadsheets.parse_numbers(column, name, decimal)
    good = column.is_valid()
    if _is_numbers(column):
        good = pc.and_(pc.greater_equal(column, 0), pc.less_equal(column, MAX_LENGTH))
    if (row := pc.index(good.fill_null(False), False).as_py()) >= 0:
        raise ValueError(
            f"{rows.locate(row)} of the column {name!r} holds {cells[row].as_py()!r}, which is not "
            "a length. Fix or remove that row."
        )
    return column
