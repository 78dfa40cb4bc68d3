"""CSV files as people save them: any separator and encoding, with titles and blank rows."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = r"^[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?$"
_NAME = r"(?!(nan|na|null|none|inf|infinity)$)[^\W\d][\w ()]*"
_HEAD_BYTES, _HEAD_ROWS = 1 << 20, 200
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def unpacked(path: Path) -> Iterator[Any]:
    with path.open("rb") as raw:
        yield fsspec.compression.compr[fsspec.utils.infer_compression(path.name)](raw, mode="rb")


def read_head(path: Path) -> tuple[str, str]:
    """The start of a file, unpacked and decoded, and its encoding."""
    with unpacked(path) as file:
        head = file.read(_HEAD_BYTES)
    if not head.strip():
        raise ValueError(f"{path} is empty.")
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8")
    try:
        return codecs.getincrementaldecoder(encoding)().decode(head), encoding
    except UnicodeDecodeError:
        return head.decode("cp1252", errors="replace"), "cp1252"


def _is_number(cell: str) -> bool:
    return re.match(_NUMBER, cell.strip()) is not None


def _records(head: str, separator: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _HEAD_BYTES))
    return list(islice(csv.reader(io.StringIO(head, newline=""), delimiter=separator), _HEAD_ROWS))


def _width(record: list[str]) -> int:
    return max((place + 1 for place, cell in enumerate(record) if cell.strip()), default=0)


def _is_title_over(title: list[str], header: list[str], rows_apart: int) -> bool:
    """Or is `title` the header, and `header` a first row of bad numbers, to be reported?"""
    named = all(re.fullmatch(_NAME, cell.strip(), re.IGNORECASE) for cell in header)
    return named and (rows_apart > 1 or " " in title[0].strip())


def _header(records: list[list[str]]) -> tuple[int, int]:
    """The row that the table starts at, below any titles, and the table's number of columns."""
    widths = Counter(width for width in map(_width, records) if width)
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    full = [row for row, record in enumerate(records) if _width(record) >= width] or [0]
    start = full[0]
    # A title can be as wide as the table, but only the header stands right above numbers.
    for above, row in zip(full[:8], full[1:], strict=False):
        if any(map(_is_number, records[above])):
            break
        numbers_follow = all(_is_number(cell) or not cell.strip() for cell in records[row])
        if numbers_follow and _is_title_over(records[start], records[above], above - start):
            start = above
    return start, _width(records[start])


def csv_options(path: Path) -> dict[str, Any]:
    """Keywords for Datasets' CSV reader. Every cell is read as text, for `parse_numbers`."""
    head, encoding = read_head(path)

    def evidence(separator: str) -> float:
        records = [record for record in _records(head, separator) if _width(record)]
        start, width = _header(records) if records else (0, 1)
        # Decimal commas split the rows of a table, but not its header.
        if width == 1 or (start and all(map(_is_number, records[start]))):
            return 0
        return sum(len(record) == len(records[start]) for record in records[start:]) / len(records)

    separator = max("\t;,|", key=evidence)
    if not evidence(separator):
        separator = (
            ";"
            if re.search(r";\s*$", head, re.M)
            else ","
            if re.search(r"\d,\s*$", head, re.M)
            else "\t"
        )
    records = _records(head, separator)
    start, _ = _header(records)
    named = not all(_is_number(cell) or not cell.strip() for cell in records[start])
    cells = [cell.strip() if named else "" for cell in records[start]]
    names = [cell or f"column {place + 1}" for place, cell in enumerate(cells)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    for row, record in enumerate(records[start:], start + 1):
        if _width(record) > len(names):
            raise ValueError(
                f"Row {row} of {path} has {_width(record)} cells, and its header has {len(names)}. "
                f"Quote the cells that hold {separator!r}."
            )
    return {
        "sep": separator,
        "encoding": encoding,
        "skiprows": start + named,
        "header": None,
        "names": names,
        "index_col": False,
        "usecols": [name for name, cell in zip(names, cells, strict=True) if cell or not named],
        "keep_default_na": False,
        "chunksize": 1 << 18,
    }


def tidy(table: pa.Table) -> pa.Table:
    """Without blank rows. A row of totals would pass for one very long row, so it is refused."""
    filled = None
    for place, column in enumerate(table.columns):
        has_text = pc.fill_null(pc.not_equal(pc.utf8_trim_whitespace(column), ""), False)
        filled = pc.or_(filled, has_text) if place else has_text
    table = table.filter(filled)
    last = table.slice(max(0, len(table) - 1)).to_pylist()
    for cell in last[0].values() if last else ():
        if re.fullmatch(r"\s*(grand )?(totals?|sum)\s*:?\s*", cell or "", re.IGNORECASE):
            raise ValueError(f"The last row is labelled {cell!r}. Remove that row of totals.")
    return table


def mostly_numbers(column: Any) -> bool:
    head = pc.utf8_trim_whitespace(column[:_HEAD_ROWS])
    return bool((pc.mean(pc.match_substring_regex(head, _NUMBER)).as_py() or 0) >= 0.5)


def parse_numbers(column: Any, name: str, decimal: str | None) -> Any:
    cells = pc.fill_null(pc.utf8_trim_whitespace(column), "")
    mark = decimal or _decimal_mark(cells, name)
    other = "," if mark == "." else "."
    form = rf"^[+-]?(\d+|\d{{1,3}}(\{other}\d{{3}})+|\{mark}\d+)(\{mark}\d*)?([eE][+-]?\d+)?$"
    row = pc.index(pc.match_substring_regex(cells, form), False).as_py()
    if row >= 0:
        raise ValueError(
            f"Data row {row + 1} of the column {name!r} holds {cells[row].as_py()!r}, which is not "
            "a number. Fix or remove that row."
        )
    return pc.cast(
        pc.replace_substring(pc.replace_substring(cells, other, ""), mark, "."), pa.float64()
    )


def _decimal_mark(cells: Any, name: str) -> str:
    marked = cells.filter(pc.match_substring_regex(cells, r"[.,]"))
    if not len(marked):
        return "."
    could_be_grouped = pc.match_substring_regex(marked, r"^[1-9]\d{0,2}[.,]\d{3}$")
    clear = marked.filter(pc.invert(could_be_grouped))
    if not len(clear) and (len(marked) < len(cells) or "," in marked[0].as_py()):
        raise ValueError(
            f"In the column {name!r}, {marked[0].as_py()!r} may have a decimal mark or a "
            "thousands separator. Name the decimal mark: --decimal . or --decimal ,"
        )
    example = (clear if len(clear) else marked)[0].as_py()
    last = "," if example.rfind(",") > example.rfind(".") else "."
    return last if example.count(last) == 1 else ",."[last == ","]
