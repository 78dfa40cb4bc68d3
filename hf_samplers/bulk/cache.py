"""A job's folder: which data it belongs to, what is saved in it, and the result.

Finished rows are saved in parts, each an Arrow file with a JSON index that lists its rows. A part
appears whole or not at all. When all rows are there, the parts are sorted into the result.
"""

import atexit
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from ..base.files import publish, read_json, temporary_beside, write_json
from ..base.log import logger
from . import outputs
from .order import in_order, read_batches
from .outputs import ROW, Declared, Output, Outputs
from .ranks import StoreRanks

_FORMAT = 1
_PART = "mapped-" + "[0-9a-f]" * 32  # strict, since what matches gets deleted
PARTS, _INDEXES, TEMPORARIES = f"{_PART}.arrow", f"{_PART}.json", ".mapped*.tmp"
_START_AGAIN = "Pass another cache_dir, or delete this one to start again."


@dataclass(frozen=True)
class CacheState:
    """What rank 0 found. A network disk may show the others an older listing."""

    finished: bool
    parts: list[str]
    per_token: Declared | None


@dataclass(frozen=True)
class Cache:
    folder: Path
    rows: int

    @property
    def result(self) -> Path:
        return self.folder / "mapped.arrow"

    @property
    def _manifest(self) -> Path:
        return self.folder / "mapped.json"

    def claim(self, content: int, per_token: Declared | None) -> CacheState:
        """Make the folder this data's, unless it holds results for other data."""
        manifest = {"format": _FORMAT, "rows": self.rows, "content": f"{content:x}"}
        finished, parts = self.result.exists(), sorted(self.folder.glob(PARTS))
        earlier = self._checked_manifest(manifest) if finished or parts else {}
        if per_token is None:
            per_token = earlier.get("per_token")
        elif finished and earlier["doubtful"]:  # its parts were kept for this
            self.result.unlink()
            finished = False
        elif finished and set(per_token) != set(earlier["cut"]):
            raise ValueError(
                f"The result in {self.folder} was made with per_token={earlier['cut']}. "
                f"{_START_AGAIN}"
            )
        self._remove(TEMPORARIES)
        if finished:
            if not earlier["doubtful"]:
                self._remove(PARTS, _INDEXES)
            return CacheState(True, [], per_token)
        write_json(self._manifest, {**manifest, "per_token": per_token})
        return CacheState(False, [part.name for part in parts if _read_index(part)], per_token)

    def _checked_manifest(self, manifest: dict[str, Any]) -> dict[str, Any]:
        try:
            earlier: dict[str, Any] = read_json(self._manifest)
        except (FileNotFoundError, ValueError) as error:
            raise ValueError(
                f"{self._manifest} is missing or damaged, so the results beside it may belong to "
                f"any data. {_START_AGAIN}"
            ) from error
        if any(earlier.get(key) != value for key, value in manifest.items()):
            how = "whose content or order differs, or that another model scored"
            how = how if earlier.get("rows") == self.rows else f"not {self.rows}"
            raise ValueError(
                f"{self.folder} holds results for other data: {earlier.get('rows')} rows, {how}. "
                f"If you shuffle, give it a seed. {_START_AGAIN}"
            )
        return earlier

    def progress(self, parts: list[str]) -> tuple[np.ndarray, Outputs]:
        """The rows that are still due, and what the others have shown of the outputs."""
        due, known = np.ones(self.rows, bool), {}  # type: ignore[var-annotated]
        for rows, seen in filter(None, (_read_index(self.folder / name) for name in parts)):
            due[rows] = False
            known = outputs.merge(known, seen)
        return np.flatnonzero(due).astype(np.int32), known

    def finish(self, parts: list[str], per_token: Declared | None) -> list[str]:
        """Turn the parts into the result. Returns the outputs that may hold padding still."""
        _, known = self.progress(parts)
        cut = outputs.per_token_outputs(known, per_token)
        paths = [self.folder / name for name in parts]
        doubtful = outputs.ambiguous(known) if per_token is None else []
        saved = chain.from_iterable(map(read_batches, paths))
        blocks = in_order(
            (outputs.finished(batch, known, cut) for batch in saved),
            sum(path.stat().st_size for path in paths),
            range(self.rows),
            lambda: temporary_beside(self.result),
        )
        tables = (block.drop_columns(ROW).rename_columns(list(known)) for block in blocks)
        try:
            temporary, first = temporary_beside(self.result), next(tables)
            with pa.ipc.new_stream(str(temporary), first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
            outcome = {"cut": list(cut), "doubtful": doubtful}
            write_json(self._manifest, read_json(self._manifest) | outcome)
            publish(temporary, self.result)
        finally:
            self._remove(TEMPORARIES)
        if not doubtful:
            self._remove(PARTS, _INDEXES)
        return doubtful

    def _remove(self, *patterns: str) -> None:
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            path.unlink(missing_ok=True)


def _read_index(part: Path) -> tuple[list[int], Outputs] | None:
    """A part's rows and what was known of its outputs. None if it is damaged."""
    with suppress(FileNotFoundError, ValueError):
        index = read_json(part.with_suffix(".json"))
        if index["bytes"] == part.stat().st_size:
            known = {name: Output.from_json(own) for name, own in index["outputs"].items()}
            return index["rows"], known
    return None


class PartWriter:
    """Batches go straight to a temporary file, which becomes a part once it has `rows` rows."""

    def __init__(self, cache: Cache, rows: int) -> None:
        self.names: list[str] = []
        self._cache, self._rows_per_part = cache, rows
        self._schema = None
        self._start_part()

    def _start_part(self) -> None:
        # Each batch's rows, the file's size after it, and the outputs so far. They are appended
        # together, so that an interrupt can't leave a batch half recorded.
        self._written: list[tuple[np.ndarray, int, Outputs]] = []
        self._path = temporary_beside(self._cache.result)
        self._rows = 0

    def add(self, batch: pa.RecordBatch, known: Outputs) -> None:
        if batch.schema != self._schema:
            self.save()
            self._schema = batch.schema
        with self._path.open("ab") as file:
            if not self._written:
                file.write(batch.schema.serialize())
            file.write(batch.serialize())
            size = file.tell()
        self._written.append((batch.column(ROW).to_numpy(), size, known))
        self._rows += len(batch)
        if self._rows >= self._rows_per_part:
            self.save()

    def save(self) -> None:
        path, written = self._path, self._written
        self._start_part()
        if not written:
            return
        _, size, known = written[-1]
        os.truncate(path, size)
        part = self._cache.folder / f"mapped-{uuid.uuid4().hex}.arrow"
        index = {
            "bytes": size,
            "outputs": {name: output.to_json() for name, output in known.items()},
            "rows": np.concatenate([rows for rows, _, _ in written]).tolist(),
        }
        write_json(part.with_suffix(".json"), index)
        publish(path, part)
        self.names.append(part.name)


@contextmanager
def locked_folder(ranks: StoreRanks, cache_dir: Any) -> Iterator[Path]:
    """A folder that all ranks see, and that no other job uses meanwhile."""
    name = cache_dir or ranks.run_on_first(lambda: tempfile.mkdtemp(prefix="hf_samplers_"))
    folder = Path(name).expanduser().absolute()
    with ExitStack() as held:
        ranks.run_on_first(lambda: _lock(folder, held))
        if ranks.size > 1:
            marker = ranks.run_on_first(lambda: _leave_marker(folder))
            ranks.run(lambda: _find_marker(folder / marker))
        if not cache_dir:
            ranks.run(lambda: _use_until_exit(folder / f"rank-{ranks.rank}"))
        yield folder


def _use_until_exit(marker: Path) -> None:
    """The last rank to exit removes the folder."""

    def leave() -> None:
        marker.unlink(missing_ok=True)
        if not any(marker.parent.glob("rank-*")):
            shutil.rmtree(marker.parent, ignore_errors=True)

    marker.touch()
    atexit.register(leave)


def _lock(folder: Path, held: ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "mapped.lock")
    with suppress(OSError, NotImplementedError):  # read-only, or without locks
        try:
            held.enter_context(lock.acquire(blocking=False))
        except Timeout:
            logger.info("Waiting for another job, which is using %s.", folder)
            held.enter_context(lock)


def _leave_marker(folder: Path) -> str:
    marker = temporary_beside(folder / "mapped")
    marker.touch()
    return marker.name


def _find_marker(marker: Path) -> None:
    if not marker.exists():
        raise ValueError(
            f"{marker.parent} is not the folder that rank 0 sees. Give all ranks the same "
            "cache_dir, on a disk that all nodes share."
        )
