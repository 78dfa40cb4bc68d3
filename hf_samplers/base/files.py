"""State on disk: JSON, written whole or not at all."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

STATE_FILE = "sampler_state.json"


def temporary_beside(path: Path) -> Path:
    """A hidden name that is new each time, since nodes that share a disk may write at once."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")


def publish(temporary: Path, path: Path) -> None:
    """Give a finished file its name, once all of it is on the disk."""
    with temporary.open("r+b") as file:
        os.fsync(file.fileno())
    temporary.replace(path)


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    temporary.write_text(json.dumps(content, indent=1), encoding="utf-8")
    publish(temporary, path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(
            f"{path} is cut or damaged ({error}). Resume from another checkpoint."
        ) from error
