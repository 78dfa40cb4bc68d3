"""What a checkpoint holds of ours, and how that is written and read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer import TRAINER_STATE_NAME

from ..base.files import STATE_FILE, read_json, write_json
from ..base.rng import GlobalGenerators, fork_rng
from ..lengths.sources import is_stream
from ..planning.position import AFRESH
from ..planning.settings import Settings
from ..planning.state import seal, unseal
from . import checkpoints
from .checkpoints import RUN_FILE

if TYPE_CHECKING:
    from .run_state import RunState

# People copy only the files that they know, so Trainer's own state holds a copy of ours.
_COPY = "hf_samplers"


def _batch_sizes(args: Any) -> list[int]:
    return [args.world_size, args.per_device_train_batch_size, args.gradient_accumulation_steps]


def _collator_file(folder: Path, trainer: Any) -> Path:
    return folder / f"collator_rng_{trainer.args.process_index}.pth"


@dataclass(frozen=True)
class Saved:
    """The checkpoint that a run resumes from. All is empty if there is none."""

    folder: Path | None = None
    trainer_state: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)  # empty if the stock Trainer saved it
    position: dict[str, Any] | None = None

    @classmethod
    def chosen(cls, asked: Any, args: Any) -> "Saved":
        folder = checkpoints.choose(asked, args.output_dir)
        if folder is None:
            return cls()
        state = read_json(folder / TRAINER_STATE_NAME)
        copies = (state.get("stateful_callbacks") or {}).get(_COPY, {})
        run, position = (
            read_json(folder / name) if (folder / name).exists() else copies.get(name)
            for name in (RUN_FILE, STATE_FILE)
        )
        return cls(folder, state, unseal("run", run) if run else {}, position)

    @property
    def path(self) -> str | None:
        return None if self.folder is None else str(self.folder)

    @property
    def settings(self) -> list[Settings]:
        """Those that the checkpoint's epoch ran under, in turn."""
        if self.position is None:
            return []
        content = unseal(str(self.position.get("kind")), self.position)
        parts = [part["settings"] for part in content.get("segments", [])] or [content["layout"]]
        names = {entry.name for entry in fields(Settings)}
        return [Settings(**{k: v for k, v in part.items() if k in names}) for part in parts]

    def needs_stock_loader(self, dataset: Any) -> bool:
        """Only its own loader knows where the stock Trainer stood in a stream."""
        return self.folder is not None and self.position is None and is_stream(dataset)

    def check_same_batches(self, args: Any) -> None:
        """Trainer finds its place in someone else's batches by counting them."""
        saved, now = self.run.get("batches", _batch_sizes(args)), _batch_sizes(args)
        if args.ignore_data_skip or args.auto_find_batch_size:
            return
        grouped = [own for own in self.settings if own.strategy != "random" and not own.stock_tail]
        if saved != now or grouped:
            raise ValueError(
                f"{self.folder} was saved with other batches (ranks, batch size and accumulation "
                f"{saved}, now {now}), and this trainer's own loader can't find the rows that are "
                f"still due. Resume with the saved settings, or {AFRESH}."
            )

    @staticmethod
    def take_out_of(state: Any) -> None:
        state.stateful_callbacks.pop(_COPY, None)

    def restore_collator(self, trainer: Any) -> None:
        if self.folder is not None and (path := _collator_file(self.folder, trainer)).exists():
            trainer.data_collator.create_rng()
            trainer.data_collator.generator.set_state(torch.load(path, weights_only=True))


@contextmanager
def saving(trainer: Any, folder: Path, run: "RunState | None", notes: Any) -> Iterator[None]:
    """Around Trainer's own saving: our state goes in first."""
    record = {**notes, "batches": _batch_sizes(trainer.args)}
    states = {}
    if run is not None:
        if trainer.control.should_epoch_stop and not trainer.control.should_training_stop:
            run = run.at_next_epoch()
        record |= run.record(trainer.state.global_step)
        states[STATE_FILE] = run.state_dict()
    states[RUN_FILE] = seal("run", record)
    with checkpoints.written_anew(folder, trainer.args.should_save, trainer.accelerator):
        if trainer.args.should_save:
            for name, state in states.items():
                write_json(folder / name, state)
        trainer.state.stateful_callbacks[_COPY] = states
        try:
            yield
        finally:
            Saved.take_out_of(trainer.state)


@contextmanager
def saving_generators(
    trainer: Any, folder: Path, earlier: GlobalGenerators | None
) -> Iterator[None]:
    """Around Trainer's own. `earlier` is from before an unfinished step, which will run again."""
    with fork_rng(device=trainer.args.device):
        if earlier is not None:
            earlier.restore()
        yield
    # A masking collator with a seed keeps a generator of its own.
    generator = getattr(trainer.data_collator, "generator", None)
    if isinstance(generator, torch.Generator) and hasattr(trainer.data_collator, "create_rng"):
        torch.save(generator.get_state(), _collator_file(folder, trainer))
    # These are each rank's last files. Only now may the checkpoint be finished.
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save:
        checkpoints.write_manifest(folder)
