"""State on disk: JSON, written whole or not at all."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

STATE_FILE = "sampler_state.json"


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Nodes that share a disk may write at once, so each has a draft of its own.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    with draft.open("w", encoding="utf-8") as file:
        json.dump(content, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(
            f"{path} is cut or damaged ({error}). Resume from another checkpoint."
        ) from error
