"""A job's folder: which data it belongs to, what is saved in it, and the result."""

import atexit
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from ..base.files import read_json, write_json
from ..base.log import logger
from . import outputs
from .crew import Crew
from .order import in_order, read_batches
from .outputs import Declared, Outputs
from .parts import DRAFTS, NOTES, PARTS, new_draft, publish, read_note

_FORMAT = 1
_AFRESH = "Pass another cache_dir, or delete this one to start again."


@dataclass(frozen=True)
class Saved:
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
    def _label(self) -> Path:
        return self.folder / "mapped.json"

    def claim(self, content: int, per_token: Declared | None) -> Saved:
        """Make the folder this data's, unless it holds results for other data."""
        label = {"format": _FORMAT, "rows": self.rows, "content": f"{content:x}"}
        finished, parts = self.result.exists(), sorted(self.folder.glob(PARTS))
        earlier = self._checked_label(label) if finished or parts else {}
        if per_token is None:
            per_token = earlier.get("per_token")
        elif finished and earlier["doubtful"]:  # its parts were kept for this
            self.result.unlink()
            finished = False
        elif finished and set(per_token) != set(earlier["cut"]):
            raise ValueError(
                f"The result in {self.folder} was made with per_token={earlier['cut']}. {_AFRESH}"
            )
        self._remove(DRAFTS)
        if finished:
            if not earlier["doubtful"]:
                self._remove(PARTS, NOTES)
            return Saved(True, [], per_token)
        write_json(self._label, {**label, "per_token": per_token})
        return Saved(False, [part.name for part in parts if read_note(part)], per_token)

    def _checked_label(self, label: dict[str, Any]) -> dict[str, Any]:
        try:
            earlier: dict[str, Any] = read_json(self._label)
        except (FileNotFoundError, ValueError) as error:
            raise ValueError(
                f"{self._label} is missing or damaged, so the results beside it may belong to any "
                f"data. {_AFRESH}"
            ) from error
        if any(earlier.get(key) != value for key, value in label.items()):
            how = "whose content or order differs"
            how = how if earlier.get("rows") == self.rows else f"not {self.rows}"
            raise ValueError(
                f"{self.folder} holds results for other data: {earlier.get('rows')} rows, {how}. "
                f"If you shuffle, give it a seed. {_AFRESH}"
            )
        return earlier

    def survey(self, parts: list[str]) -> tuple[np.ndarray, Outputs]:
        """The rows that are still due, and what the others have shown of the outputs."""
        due, known = np.ones(self.rows, bool), {}  # type: ignore[var-annotated]
        for note in filter(None, (read_note(self.folder / name) for name in parts)):
            due[note[0]] = False
            known = outputs.joined(known, note[1])
        return np.flatnonzero(due).astype(np.int32), known

    def finish(self, parts: list[str], per_token: Declared | None) -> list[str]:
        """Turn the parts into the result. Returns the outputs that may hold padding still."""
        _, known = self.survey(parts)
        cut, paths = outputs.cuts(known, per_token), [self.folder / name for name in parts]
        doubtful = outputs.doubtful(known) if per_token is None else []
        saved = chain.from_iterable(map(read_batches, paths))
        blocks = in_order(
            (outputs.finished(batch, known, cut) for batch in saved),
            sum(path.stat().st_size for path in paths),
            range(self.rows),
            lambda: new_draft(self.folder),
        )
        tables = (block.drop_columns(outputs.ROW).rename_columns(list(known)) for block in blocks)
        try:
            draft, first = new_draft(self.folder), next(tables)
            with pa.ipc.new_stream(str(draft), first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
            write_json(
                self._label, {**read_json(self._label), "cut": list(cut), "doubtful": doubtful}
            )
            publish(draft, self.result)
        finally:
            self._remove(DRAFTS)
        if not doubtful:
            self._remove(PARTS, NOTES)
        return doubtful

    def _remove(self, *patterns: str) -> None:
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            path.unlink(missing_ok=True)


@contextmanager
def held_folder(crew: Crew, cache_dir: Any) -> Iterator[Path]:
    """A folder that all ranks see, and that no other job uses meanwhile."""
    with ExitStack() as held:
        folder = Path(cache_dir or crew.first(_temporary)).expanduser().absolute()
        crew.first(lambda: _lock(folder, held))
        if crew.size > 1:
            sign = crew.first(lambda: _leave_sign(folder))
            crew.each(lambda: _find_sign(folder / sign))
        if not cache_dir:
            crew.each(lambda: _use_until_exit(folder / f"rank-{crew.rank}"))
        yield folder


def _temporary() -> str:
    return tempfile.mkdtemp(prefix="hf_samplers_")


def _use_until_exit(mark: Path) -> None:
    """The last rank to exit removes the folder."""

    def leave() -> None:
        mark.unlink(missing_ok=True)
        if not any(mark.parent.glob("rank-*")):
            shutil.rmtree(mark.parent, ignore_errors=True)

    mark.touch()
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


def _leave_sign(folder: Path) -> str:
    sign = new_draft(folder)
    sign.touch()
    return sign.name


def _find_sign(sign: Path) -> None:
    if not sign.exists():
        raise ValueError(
            f"{sign.parent} is not the folder that rank 0 sees. Give all ranks the same cache_dir, "
            "on a disk that all nodes share."
        )
