"""From what the command line was given to a table of lengths."""

import glob
import io
import tempfile
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset
from tqdm.auto import tqdm

from ..lengths.checks import check_row_count
from ..lengths.columns import DEFAULT_COLUMNS
from . import spreadsheets

_FORMATS = {
    "csv": "csv",
    "tsv": "csv",
    "txt": "csv",
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "parquet": "parquet",
}


def open_table(sources: Sequence[str], split: str) -> pa.Table:
    """Files of one layout, a folder of them, a saved data set, or a data set on the Hub."""
    tables = [table for source in sources for table in _open(source, split)]
    check_row_count(sum(map(len, tables)))
    return pa.concat_tables(tables, promote_options="permissive")


def _format(path: Path) -> str | None:
    suffixes = [suffix[1:].lower() for suffix in path.suffixes[-2:]]
    return next((_FORMATS[suffix] for suffix in reversed(suffixes) if suffix in _FORMATS), None)


def _open(source: str, split: str) -> list[pa.Table]:
    path = Path(source)
    if path.is_file():
        return [_read_file(path)]
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return [_pick_split(datasets.load_from_disk(source), split)]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and _format(file))
        if not files:
            raise ValueError(
                f"{source} holds no saved data set, and no Parquet, JSON Lines or CSV file."
            )
        return [_read_file(file) for file in files]
    if _format(path) or path.is_absolute() or source.startswith(".") or len(path.parts) > 2:
        raise FileNotFoundError(f"There is no file or folder {source!r}.")
    try:
        return [_pick_split(datasets.load_dataset(source, split=split), split)]
    except Exception as error:
        raise ValueError(
            f"{source!r} is no file, and it can't be loaded from the Hub: {error}"
        ) from error


def _pick_split(data: Any, split: str) -> pa.Table:
    if not isinstance(data, Dataset):
        if split not in data:
            raise ValueError(f"There is no split {split!r}. Pass --split with one of {list(data)}.")
        data = data[split]
    return data.with_format("arrow")[:]


def _read_file(path: Path) -> pa.Table:
    kind = _format(path)
    if kind is None:
        raise ValueError(f"Can't tell the format of {path}. Name it .parquet, .jsonl or .csv.")
    options: dict[str, Any] = {}
    if kind == "csv":
        options = spreadsheets.csv_options(path)
        options["features"] = datasets.Features(
            dict.fromkeys(options["usecols"], datasets.Value("string"))
        )
    with tempfile.TemporaryDirectory() as cache:
        source = _clean_json(path, Path(cache)) if kind == "json" else path
        try:
            read = getattr(Dataset, f"from_{kind}")
            data = read(
                glob.escape(str(source.absolute())), cache_dir=cache, keep_in_memory=True, **options
            )
        except Exception as error:
            if "corresponds to no data" in str(error):
                raise ValueError(f"{path} is empty: it has no rows.") from error
            raise ValueError(
                f"Can't read {path} as {kind.upper()}: {error.__cause__ or error}"
            ) from error
    return spreadsheets.tidy(data.data.table) if kind == "csv" else data.data.table


def _clean_json(path: Path, folder: Path) -> Path:
    """Older Datasets can't read JSON with blank lines, a byte-order mark or another encoding."""
    _, encoding = spreadsheets.read_head(path)
    copy = folder / "rows.json"
    with spreadsheets.unpacked(path) as file, copy.open("w", encoding="utf-8") as out:
        lines = io.TextIOWrapper(file, encoding, errors="replace")
        out.writelines(filterfalse(str.isspace, lines))
    return copy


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
    table: pa.Table, columns: Sequence[str] | None, tokenizer: Any, decimal: str | None
) -> tuple[Dataset, list[str]]:
    """The length columns alone, and the text columns that were tokenised to make them."""
    names = _choose(table, columns, tokenizer is not None)
    texts = [name for name in names if _is_text(table[name]) and not _is_numbers(table[name])]
    if texts and tokenizer is None and texts[0].strip().casefold() not in DEFAULT_COLUMNS:
        raise ValueError(
            f"The column {texts[0]!r} holds text, not lengths. Pass --tokenizer to measure it."
        )
    if texts and tokenizer is not None:
        return Dataset(pa.table({"length": _token_counts(table.select(names), tokenizer)})), names
    parsed = {
        name: spreadsheets.parse_numbers(table[name], name, decimal)
        if _is_text(table[name])
        else table[name]
        for name in names
    }
    return Dataset(pa.table(parsed), fingerprint="lengths"), []


def _token_counts(table: pa.Table, tokenizer: Any) -> list[int]:
    counts: list[int] = []
    with tqdm(total=len(table), desc="Tokenising", unit="row", leave=False) as bar:
        for batch in table.to_batches(max_chunksize=1000):
            rows = zip(*batch.to_pydict().values(), strict=True)
            texts = ["\n".join(str(cell) for cell in row if cell not in (None, "")) for row in rows]
            counts += map(len, tokenizer(texts, verbose=False)["input_ids"])
            bar.update(len(texts))
    return counts
