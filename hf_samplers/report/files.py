"""From the paths and names on the command line to a table of rows."""

import io
import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from ..base.log import logger
from ..lengths.checks import check_row_count
from .spreadsheets import read_csv

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    ".parquet": "Parquet",
}
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the first that fits is taken


@dataclass(frozen=True)
class FileRows:
    """The rows of several sources as one table, and how many each source gave."""

    table: pa.Table
    counts: list[tuple[Path, int]]

    def locate(self, row: int) -> str:
        """Where the user finds a row of the table."""
        for path, count in self.counts:
            if row < count:
                lines = _lines(path) if _format(path) == "JSON" else {}
                if len(lines) == count:
                    return f"{path}: line {list(lines)[row]}"
                break
            row -= count
        return f"{path}: data row {row + 1}"


def open_rows(sources: Sequence[str], split: str) -> FileRows:
    """Files of one layout, a folder of them, a saved data set, or a data set on the Hub."""
    parts = [part for source in sources for part in _open(source, split)]
    check_row_count(sum(len(table) for _, table in parts))
    whole = pa.concat_tables([table for _, table in parts], promote_options="permissive")
    return FileRows(whole, [(path, len(table)) for path, table in parts])


def _format(path: Path) -> str | None:
    return next(filter(None, (_FORMATS.get(end.lower()) for end in path.suffixes[:-3:-1])), None)


def _open(source: str, split: str) -> list[tuple[Path, pa.Table]]:
    path = Path(source)
    if path.is_file():
        return [(path, _read_file(path))]
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return [(path, _pick_split(datasets.load_from_disk(source), split))]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and _format(file))
        if not files:
            raise ValueError(
                f"{source} holds no saved data set, and no Parquet, JSON Lines or CSV file."
            )
        return [(file, _read_file(file)) for file in files]
    if _format(path) or path.is_absolute() or source.startswith(".") or len(path.parts) > 2:
        raise FileNotFoundError(f"There is no file or folder {source!r}.")
    try:
        return [(path, _pick_split(datasets.load_dataset(source, split=split), split))]
    except Exception as error:
        raise ValueError(
            f"{source!r} is no file, and it can't be loaded from the Hub: {error}"
        ) from error


def _pick_split(data: Any, split: str) -> pa.Table:
    if not isinstance(data, datasets.Dataset):
        if split not in data:
            raise ValueError(f"There is no split {split!r}. Pass --split with one of {list(data)}.")
        data = data[split]
    return data.with_format("arrow")[:]


def _read_file(path: Path) -> pa.Table:
    kind = _format(path)
    if kind is None:
        raise ValueError(f"Can't tell the format of {path}. Name it .parquet, .jsonl or .csv.")
    try:
        if kind == "Parquet":
            return pq.read_table(pa.BufferReader(_unpacked(path)))
        return read_csv(_text(path, newline="").read()) if kind == "CSV" else _read_json(path)
    except Exception as error:
        raise ValueError(f"Can't read {path} as {kind}: {error}") from error


def _unpacked(path: Path) -> bytes:
    with fsspec.filesystem("file").open(str(path), compression="infer") as file:
        return file.read()


def _text(path: Path, newline: str | None = None) -> TextIO:
    content = _unpacked(path)
    if not content.strip():
        raise ValueError("it is empty.")
    fits = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    names = [name for fit in fits for name in fit.could_be_from_charset]
    if not names:
        raise ValueError("its bytes are not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    encoding = min(names, key=_ENCODINGS.index)
    if encoding == "cp1252":  # nearly any bytes fit it, so it is only a guess
        logger.warning("%s is not UTF-8, and is read as Windows-1252.", path)
    codec = "utf-8-sig" if encoding == "utf_8" else encoding
    return io.TextIOWrapper(io.BytesIO(content), codec, newline=newline)


def _lines(path: Path) -> dict[int, str]:
    return {number: line for number, line in enumerate(_text(path), 1) if line.strip()}


def _read_json(path: Path) -> pa.Table:
    with tempfile.TemporaryDirectory() as folder:
        # Datasets needs UTF-8 without blank lines.
        copy = Path(folder, "rows.json")
        with copy.open("w", encoding="utf-8") as out:
            out.writelines(filterfalse(str.isspace, _text(path)))
        try:
            data = datasets.Dataset.from_json(str(copy), cache_dir=folder, keep_in_memory=True)
        except Exception as error:
            raise ValueError(_bad_line(path) or error.__cause__ or error) from error
    return data.data.table


def _bad_line(path: Path) -> str | None:
    """Arrow's own errors count rows from the start of a block, if at all."""
    is_lines = ".json" not in map(str.lower, path.suffixes) or _text(path).read(2) == '{"'
    for number, text in (_lines(path) if is_lines else {1: _text(path).read()}).items():
        try:
            if not isinstance(json.loads(text.rstrip()), dict) and is_lines:
                return f"line {number} is not an object."
        except json.JSONDecodeError as error:
            return f"line {number + error.lineno - 1}, column {error.colno}: {error.msg}."
    return None
