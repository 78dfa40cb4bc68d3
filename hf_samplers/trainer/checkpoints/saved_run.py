"""Which checkpoint folders are complete, and what one of them holds.

Trainer writes `trainer_state.json` last, and we make it wait until every rank has written its
own files. So a folder is complete when that file is, and no file listed before it has been cut.
"""

import os
import re
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from ...base.files import STATE_FILE, read_json, write_json
from ...base.kinds import is_stream
from ...base.ranks import Ranks
from ...planning.position import AFRESH
from ...planning.settings import Settings
from ...planning.state import read_state

RUN_FILE = "sampler_run.json"  # the schedule's place, and sizes lowered after running out of memory
MANIFEST_FILE = "checkpoint_files.json"
_SENTINEL = "checkpoint-is-incomplete.txt"  # Trainer's own, on SIGTERM
# People copy only the files that they know, so Trainer's own state holds a copy of ours.
COPY_KEY = "hf_samplers"
_ASIDE = ".previous"
_WEIGHTS = re.compile(r"model.*\.(safetensors|bin|distcp|pt)$")


@contextmanager
def written_anew(folder: Path, writes: bool, accelerator: Any) -> Iterator[None]:
    """A checkpoint that is saved again may be the only one, so it is moved aside meanwhile."""
    aside = folder.with_name(folder.name + _ASIDE)
    accelerator.wait_for_everyone()
    if writes and (folder / TRAINER_STATE_NAME).exists():
        with suppress(OSError):  # nodes that share a disk may all try
            folder.rename(aside)
            os.utime(aside, (1, 1))  # Trainer's rotation then removes no other in its place
    accelerator.wait_for_everyone()
    if writes:
        for name in (TRAINER_STATE_NAME, MANIFEST_FILE, _SENTINEL):
            (folder / name).unlink(missing_ok=True)
    accelerator.wait_for_everyone()
    yield
    if writes:
        shutil.rmtree(aside, ignore_errors=True)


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


def why_incomplete(folder: Path) -> str | None:
    if (folder / _SENTINEL).exists():
        return f"it holds {_SENTINEL}"
    if _content(folder / TRAINER_STATE_NAME) is None:
        return f"{TRAINER_STATE_NAME} is missing or cut"
    sizes = _content(folder / MANIFEST_FILE) if (folder / MANIFEST_FILE).exists() else {}
    if sizes is None:
        return f"{MANIFEST_FILE} is cut"
    # People delete the optimizer and convert the weights, so only what is broken counts.
    for name, size in sizes.items():
        path = folder / name
        if path.is_file() and path.stat().st_size != size and _is_cut(path):
            return f"{name} is cut"
    weights = [name for name in sizes if _WEIGHTS.search(name)]
    if weights and not any(_WEIGHTS.search(str(path)) for path in _files_in(folder)):
        return f"{weights[0]} is missing"
    return None


def _files_in(folder: Path) -> Iterator[Path]:
    return (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _is_cut(path: Path) -> bool:
    if path.suffix != ".safetensors":
        # JSON files may be edited by hand, and ours are checked as they are read.
        return path.suffix in (".bin", ".pt", ".pth") and not zipfile.is_zipfile(path)
    try:
        with safe_open(path, "pt"):
            return False
    except SafetensorError:
        return True


def _candidates(asked: str | bool | Path, output_dir: str) -> dict[int, Path]:
    """This rank's checkpoints by step. One that was moved aside replaces an incomplete one."""
    if asked is not True:
        return {0: Path(str(asked))} if Path(str(asked)).is_dir() else {}
    found: dict[int, Path] = {}
    for path in sorted(Path(output_dir).glob("checkpoint-*")):
        match = re.fullmatch(rf"checkpoint-(\d+)({re.escape(_ASIDE)})?", path.name)
        if match and (int(match[1]) not in found or why_incomplete(found[int(match[1])])):
            found[int(match[1])] = path
    return found


def choose(asked: str | bool | Path | None, output_dir: str) -> Path | None:
    """The checkpoint asked for, or for True the last one that every rank finds complete."""
    if not asked:
        return None
    found = _candidates(asked, output_dir)
    reports = Ranks.world().gather(
        {step: (own, why_incomplete(own)) for step, own in found.items()}
    )
    passed_over: list[str] = []
    for step in sorted(set().union(*reports), reverse=True):
        path = next(report[step][0] for report in reports if step in report)
        reasons = [report[step][1] if step in report else "a rank lacks it" for report in reports]
        if not any(reasons):
            if passed_over:
                warnings.warn(f"{'; '.join(passed_over)}. Resuming from {path}.", stacklevel=3)
            return found[step]
        passed_over.append(f"{path} is incomplete ({next(filter(None, reasons))})")
    if passed_over:
        raise ValueError(
            f"{'; '.join(passed_over)}. Resume from an earlier checkpoint, or from the beginning."
        )
    # In Trainer's own words, which scripts look for.
    problem = f"Can't find a valid checkpoint at {asked}"
    if asked is True:
        problem = f"No valid checkpoint found in output directory ({output_dir})"
    raise ValueError(f"{problem}. Leave out resume_from_checkpoint to start from the beginning.")


def batch_sizes(args: Any) -> list[int]:
    return [args.world_size, args.per_device_train_batch_size, args.gradient_accumulation_steps]


def collator_file(folder: Path, trainer: Trainer) -> Path:
    return folder / f"collator_rng_{trainer.args.process_index}.pth"


@dataclass(frozen=True)
class SavedRun:
    """The checkpoint that a run resumes from. All is empty if there is none."""

    folder: Path | None = None
    trainer_state: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)  # empty if the stock Trainer saved it
    position: dict[str, Any] | None = None

    @classmethod
    def chosen(cls, asked: Any, args: Any) -> "SavedRun":
        folder = choose(asked, args.output_dir)
        if folder is None:
            return cls()
        state = read_json(folder / TRAINER_STATE_NAME)
        copies = (state.get("stateful_callbacks") or {}).get(COPY_KEY, {})
        run, position = (
            read_json(folder / name) if (folder / name).exists() else copies.get(name)
            for name in (RUN_FILE, STATE_FILE)
        )
        return cls(folder, state, read_state("run", run) if run else {}, position)

    @property
    def path(self) -> str | None:
        return None if self.folder is None else str(self.folder)

    @property
    def settings(self) -> list[Settings]:
        """Those that the checkpoint's epoch ran under, in turn."""
        if self.position is None:
            return []
        content = read_state(str(self.position.get("kind")), self.position)
        parts = [part["settings"] for part in content.get("segments", [])] or [content["layout"]]
        return list(map(Settings.from_saved, parts))

    def needs_stock_loader(self, dataset: Any) -> bool:
        """Only its own loader knows where the stock Trainer stood in a stream."""
        return self.folder is not None and self.position is None and is_stream(dataset)

    def check_same_batches(self, args: Any) -> None:
        """Trainer finds its place in someone else's batches by counting them."""
        saved, now = self.run.get("batches", batch_sizes(args)), batch_sizes(args)
        if args.ignore_data_skip or args.auto_find_batch_size:
            return
        grouped = [own for own in self.settings if not own.stock_steps]
        if saved != now or grouped:
            raise ValueError(
                f"{self.folder} was saved with other batches (ranks, batch size and accumulation "
                f"{saved}, now {now}), and this trainer's own loader can't find the rows that are "
                f"still due. Resume with the saved settings, or {AFRESH}."
            )

    @staticmethod
    def take_out_of(state: Any) -> None:
        state.stateful_callbacks.pop(COPY_KEY, None)

    def restore_collator(self, trainer: Trainer) -> None:
        if self.folder is not None and (path := collator_file(self.folder, trainer)).exists():
            trainer.data_collator.create_rng()
            trainer.data_collator.generator.set_state(torch.load(path, weights_only=True))
