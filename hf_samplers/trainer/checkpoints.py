"""Which checkpoint folders are whole.

Trainer writes `trainer_state.json` last, and we make it wait until every rank has written its
own files. So a folder is whole when that file is, and the files listed before it are there.
"""

import re
import warnings
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME

from ..loading.files import read_json, write_json

RUN_FILE = "sampler_run.json"  # the schedule's place, and sizes lowered after running out of memory
MANIFEST_FILE = "checkpoint_files.json"
_SENTINEL = "checkpoint-is-incomplete.txt"  # Trainer's own, on SIGTERM


def open_for_writing(folder: Path) -> None:
    """A folder that is being written over must not pass for whole meanwhile."""
    for name in (TRAINER_STATE_NAME, MANIFEST_FILE, _SENTINEL):
        (folder / name).unlink(missing_ok=True)


def write_manifest(folder: Path) -> None:
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    for name in (TRAINER_STATE_NAME, MANIFEST_FILE, _SENTINEL):
        sizes.pop(name, None)
    write_json(folder / MANIFEST_FILE, sizes)


def _content(path: Path) -> dict[str, Any] | None:
    try:
        content = read_json(path)
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def flaw(folder: Path) -> str | None:
    """Why the checkpoint is incomplete, if it is."""
    if (folder / _SENTINEL).exists():
        return f"it holds {_SENTINEL}"
    if _content(folder / TRAINER_STATE_NAME) is None:
        return f"{TRAINER_STATE_NAME} is missing or cut"
    sizes = _content(folder / MANIFEST_FILE) if (folder / MANIFEST_FILE).exists() else {}
    if sizes is None:
        return f"{MANIFEST_FILE} is cut"
    for name, size in sizes.items():
        if not (folder / name).exists():
            return f"{name} is missing"
        # JSON files may be edited by hand, and ours are checked as they are read.
        if not name.endswith(".json") and (folder / name).stat().st_size != size:
            return f"{name} is cut"
    return None


def choose(asked: str | bool | Path | None, output_dir: str) -> Path | None:
    """The checkpoint asked for, or for True the last one that every rank finds whole."""
    if not asked:
        return None
    if asked is True:
        folders = [
            path
            for path in Path(output_dir).glob("*")
            if re.fullmatch(r"checkpoint-\d+", path.name)
        ]
        found = {int(path.name.split("-")[1]): path for path in folders}
    else:
        found = {0: Path(str(asked))} if Path(str(asked)).is_dir() else {}
    reports = gather_object([{step: (path, flaw(path)) for step, path in found.items()}])
    passed_over: list[str] = []
    for step in sorted(set().union(*reports), reverse=True):
        path = next(report[step][0] for report in reports if step in report)
        flaws = [report[step][1] if step in report else "a rank lacks it" for report in reports]
        if not any(flaws):
            if passed_over:
                warnings.warn(f"{'; '.join(passed_over)}. Resuming from {path}.", stacklevel=3)
            return found[step]
        passed_over.append(f"{path} is incomplete ({next(filter(None, flaws))})")
    if passed_over:
        raise ValueError(
            f"{'; '.join(passed_over)}. Resume from an earlier checkpoint, or from the beginning."
        )
    raise ValueError(
        f"No valid checkpoint found in {output_dir if asked is True else asked}. "
        "Leave out resume_from_checkpoint to start from the beginning."
    )
