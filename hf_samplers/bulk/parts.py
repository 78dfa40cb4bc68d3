"""The files that hold finished rows until all are there. Each appears whole or not at all."""

import os
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..base.files import read_json, write_json
from .outputs import ROW, Output, Outputs

_PART = "mapped-" + "[0-9a-f]" * 32  # strict, since what matches gets deleted
PARTS, NOTES = f"{_PART}.arrow", f"{_PART}.json"
DRAFTS = ".mapped*.tmp"


def new_draft(folder: Path) -> Path:
    return folder / f".mapped-{uuid.uuid4().hex}.tmp"


def publish(draft: Path, path: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(path)


def read_note(part: Path) -> tuple[list[int], Outputs] | None:
    """A part's rows and what was known of its outputs. None if it is damaged."""
    try:
        note = read_json(part.with_suffix(".json"))
    except (FileNotFoundError, ValueError):
        return None
    if note["bytes"] != part.stat().st_size:
        return None
    return note["rows"], {name: Output.from_json(own) for name, own in note["outputs"].items()}


@dataclass(frozen=True)
class _Draft:
    """Replaced in one step after each batch, so an interrupt can't leave it half updated."""

    path: Path
    schema: pa.Schema
    size: int = 0  # in bytes, up to the end of the last whole batch
    batches: int = 0
    rows: int = 0
    outputs: Outputs = field(default_factory=dict)


class PartWriter:
    """Batches go straight to a draft on disk, which becomes a part once it has `rows` rows."""

    def __init__(self, folder: Path, rows: int) -> None:
        self.names: list[str] = []
        self._folder, self._rows = folder, rows
        self._draft: _Draft | None = None
        self._numbers: list[np.ndarray] = []

    def add(self, batch: pa.RecordBatch, outputs: Outputs) -> None:
        if self._draft and self._draft.schema != batch.schema:
            self.save()
        draft = self._draft or _Draft(new_draft(self._folder), batch.schema)
        with draft.path.open("ab") as file:
            if not draft.size:
                file.write(batch.schema.serialize())
            file.write(batch.serialize())
            size = file.tell()
        self._numbers[draft.batches :] = [batch.column(ROW).to_numpy()]
        self._draft = replace(
            draft,
            size=size,
            batches=draft.batches + 1,
            rows=draft.rows + len(batch),
            outputs=outputs,
        )
        if self._draft.rows >= self._rows:
            self.save()

    def save(self) -> None:
        draft, self._draft = self._draft, None
        if draft is None:
            return
        os.truncate(draft.path, draft.size)
        part = self._folder / f"mapped-{uuid.uuid4().hex}.arrow"
        note = {
            "bytes": draft.size,
            "outputs": {name: output.to_json() for name, output in draft.outputs.items()},
            "rows": np.concatenate(self._numbers[: draft.batches]).tolist(),
        }
        write_json(part.with_suffix(".json"), note)
        publish(draft.path, part)
        self.names.append(part.name)
