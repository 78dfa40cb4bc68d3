"""Where the table is in a CSV file that a person saved, and how its numbers are spelled."""

import csv
import io
import re
from collections import Counter
from functools import reduce
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = r"^[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?$"
_NAME = r"(?!(nan|na|null|none|inf|infinity)$)[^\W\d][\w ()]*"
_HEAD_CHARACTERS, _HEAD_ROWS = 1 << 20, 200

Records = list[list[str]]


def read_csv(text: str) -> pa.Table:
    """Every cell as text, without titles and blank rows."""
    head = text[:_HEAD_CHARACTERS]
    separator = _separator(head)
    quoting = _quoting(text, separator)
    records = _records(head, separator, quoting)
    start = _first_row(records)
    has_header = not _all_numbers(records[start])
    header = (
        records[start] if has_header else [f"column {n + 1}" for n in range(len(records[start]))]
    )
    _check_header(header, records, start, separator)
    frame = pd.read_csv(
        io.BytesIO(text.encode()),
        sep=separator,
        quoting=quoting,
        skiprows=start + has_header,
        names=[name or position for position, name in enumerate(header)],
        index_col=False,
        usecols=[position for position, name in enumerate(header) if name],
        dtype=str,
        keep_default_na=False,
    )
    return _data_rows(pa.Table.from_pandas(frame, pa.schema(dict.fromkeys(frame, pa.string()))))


def _check_header(header: list[str], records: Records, start: int, separator: str) -> None:
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"it has two columns named {twice[0]!r}. Rename one.")
    for row, record in enumerate(records[start:], start + 1):
        if _width(record) > len(header):
            raise ValueError(
                f"row {row} has {_width(record)} cells, and the header has {len(header)}. "
                f"Quote the cells that hold {separator!r}."
            )


def _data_rows(table: pa.Table) -> pa.Table:
    filled = (pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in table.columns)
    table = table.filter(reduce(pc.or_kleene, filled))
    if not len(table):
        raise ValueError("it is empty: it has no rows.")
    for cell in (column[-1].as_py() for column in table.columns):
        # Totals would pass for one very long row.
        if re.fullmatch(r"\s*(grand )?(totals?|sum)\s*:?\s*", cell or "", re.IGNORECASE):
            raise ValueError(f"the last row is labelled {cell!r}. Remove that row of totals.")
    return table


def _quoting(text: str, separator: str) -> Any:
    """Whether quotation marks enclose cells, or are ordinary characters as in GLUE's files."""
    if '"' not in text:
        return csv.QUOTE_MINIMAL
    text = re.sub(r"\r\n?", "\n", text)
    inside = rf"[^{separator}\n]"
    # A mark that starts a cell, up to the next one that is not doubled, and what follows that.
    quotes = re.findall(rf'(?<!{inside})"([^"]*(?:""[^"]*)*)(" *(?!{inside}))?', text)
    unclosed = [content for content, end in quotes if not end]
    if not unclosed and not any(separator in own and "\n" in own for own, _ in quotes):
        return csv.QUOTE_MINIMAL
    separators_per_line = {line.count(separator) for line in text.split("\n")} - {0}
    if len(separators_per_line) == 1 or (unclosed and separator == "\t"):
        return csv.QUOTE_NONE
    if runaway := next((content for content in unclosed if "\n" in content), None):
        line = text.count("\n", 0, text.index(f'"{runaway}')) + 1
        raise ValueError(
            f"line {line} opens a quotation mark that doesn't close at the end of a cell. "
            "Quote that cell, and double the marks in it."
        )
    return csv.QUOTE_MINIMAL


def _records(head: str, separator: str, quoting: Any) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), _HEAD_CHARACTERS))
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator, quoting=quoting)
    return [[cell.strip() for cell in record] for record in islice(reader, _HEAD_ROWS)]


def _width(record: list[str]) -> int:
    return max((place for place, cell in enumerate(record, 1) if cell), default=0)


def _all_numbers(record: list[str]) -> bool:
    return all(re.match(_NUMBER, cell) for cell in record if cell)


def _separator(head: str) -> str:
    """Libraries' sniffers split a column at its decimal commas, which gives wrong lengths."""

    def evidence(dialect: tuple[str, int]) -> float:
        records = list(filter(any, _records(head, *dialect))) or [[]]
        start = _first_row(records)
        # Decimal commas split the rows of a table, but not its header.
        if _width(records[start]) <= 1 or (start and _all_numbers(records[start])):
            return 0
        return sum(len(record) == len(records[start]) for record in records[start:]) / len(records)

    dialects = [("\t", csv.QUOTE_NONE), *((mark, csv.QUOTE_MINIMAL) for mark in "\t;,|")]
    if evidence(best := max(dialects, key=evidence)):
        return best[0]
    # There is one column, whose lines may still end with a separator.
    ends = {";": r";\s*$", ",": r"\d,\s*$"}
    return next((mark for mark, end in ends.items() if re.search(end, head, re.M)), "\t")


def _first_row(records: Records) -> int:
    """The row that the table starts at, below any titles."""
    widths = Counter(filter(None, map(_width, records)))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    full = [row for row, record in enumerate(records) if _width(record) >= width] or [0]
    start = full[0]
    # A title can be as wide as the table, but only the header stands right above numbers.
    for above, row in zip(full[:8], full[1:], strict=False):
        if any(re.match(_NUMBER, cell) for cell in records[above]):
            break
        # Otherwise `start` is the header, and `above` a row of bad numbers, to be reported.
        is_title = above - start > 1 or " " in records[start][0]
        is_header = all(re.fullmatch(_NAME, cell, re.IGNORECASE) for cell in records[above])
        if is_title and is_header and _all_numbers(records[row]):
            start = above
    return start


def mostly_numbers(column: Any) -> bool:
    head = pc.utf8_trim_whitespace(column[:_HEAD_ROWS])
    return bool((pc.mean(pc.match_substring_regex(head, _NUMBER)).as_py() or 0) >= 0.5)


def parse_numbers(column: Any, name: str, decimal: str | None) -> Any:
    """Text as floats, with a null for each cell that is no number."""
    cells = pc.utf8_trim_whitespace(column)
    mark = decimal or _decimal_mark(cells, name)
    other = "," if mark == "." else "."
    form = rf"^[+-]?(\d+|\d{{1,3}}(\{other}\d{{3}})+|\{mark}\d+)(\{mark}\d*)?([eE][+-]?\d+)?$"
    plain = pc.replace_substring(pc.replace_substring(cells, other, ""), mark, ".")
    return pc.if_else(pc.match_substring_regex(cells, form), plain, None).cast(pa.float64())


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
