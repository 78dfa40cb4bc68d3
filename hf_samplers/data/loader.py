"""The interface that tables and streams implement: whole steps, from a position."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from ..batch import in_row_order, output_rows, take_rows
from ..loss.sample import Sample
from ..planning import seeds
from ..planning.cursor import AnyPosition, Cursor
from ..planning.settings import Settings
from .collating import BudgetCheck
from .step import Batch, Step
from .summary import Summary
from .weighing import LoopWeighter, LossUnit
from .world import World, check_epochs

P = TypeVar("P", bound=AnyPosition)

_WORKER_OPTIONS = (
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "pin_memory_device",
)


def unchanged(item: Any) -> Any:
    return item


class StepLoader(DataLoader[Any], DataLoaderStateMixin, ABC, Generic[P]):
    """Yields this rank's batches on the device. Its position is what the loop has received."""

    _is_accelerate_prepared = True  # so that accelerator.prepare doesn't shard it again

    own_data = False  # whether the ranks hold different rows, and so save different states
    remembers_rows = True  # of a pass, for gather_in_order
    on_all_ranks = False  # whether every rank goes through each pass, so that they can compare
    even_batches = False  # whether an epoch's last batches are filled up, as Accelerate's are

    def __init__(self, world: World, dataset: Any, loss_unit: LossUnit = "auto", **kwargs: Any):
        if not kwargs.get("in_order", True):
            raise ValueError(
                "in_order=False (dataloader_in_order) lets batches change steps, so no position "
                "can be saved. Leave it on."
            )
        super().__init__(dataset, **kwargs)
        self.gradient_state, self._options = GradientState(), kwargs
        self.world, self.shapes = world, BudgetCheck()
        self.current: tuple[Step, int] | None = None  # the running step, and a batch's place in it
        self.on_next_pass: list[Any] = []  # functions to call once
        self._weighter = LoopWeighter(world, loss_unit, self.sample)
        self._received: list[tuple[np.ndarray, int]] = []  # this pass's row numbers and sizes

    @property
    @abstractmethod
    def cursor(self) -> Cursor[P]: ...

    @property
    @abstractmethod
    def settings(self) -> Settings: ...

    @abstractmethod
    def steps(self, start: P) -> Iterator[Step]:
        """The rest of an epoch, on the host. This moves nothing."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position after the batches received so far: JSON-able, and equal on all ranks."""

    @abstractmethod
    def position_in(self, state: dict[str, Any]) -> P: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on."""

    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def sample(self) -> Sample | None:
        """The same few rows on every rank. A stream has none before its first step."""

    @abstractmethod
    def detached(self) -> "StepLoader[P]":
        """A loader of the same batches, with a position of its own."""

    @property
    def steps_per_epoch(self) -> int | None:
        return None

    @property
    def rows_per_epoch(self) -> int | None:
        return None

    @property
    def batches_left(self) -> int | None:
        """In this epoch, for each rank."""
        return None

    @property
    def has_lengths(self) -> bool:
        return not self.settings.stock_batches

    @property
    def keeps_row_order(self) -> bool:
        """Whether the ranks' batches, joined in turn, are the data set in its own order."""
        return self.settings.stock_batches and not self.settings.shuffle

    def balance(self, by: str | None) -> None:
        """Balance the stock steps over the ranks by this cost, if the lengths are known."""

    def steps_until(self, epochs: float) -> int:
        """From the present position until that many epochs are done."""
        raise ValueError("A stream's number of steps is unknown, so set max_steps.")

    def check_epochs(self, epochs: Sequence[int]) -> None:
        """Raise now for what would go wrong in these epochs."""

    def lower_budget(self, budget: float) -> None:
        """As far as the rows are known to allow."""

    def smaller(self) -> Settings | None:
        """The same steps in smaller batches, if a run can go on with those."""
        return None

    def position_after(self, settings: Settings, step: int, epoch: float) -> P:
        """Where the stock Trainer stood at this step and epoch. The error says why it's unknown."""
        raise LookupError("the data set is a stream")

    @property
    def position(self) -> P:
        return self.cursor.position

    @property
    def epoch(self) -> int:
        return self.position.epoch

    @property
    def step(self) -> int:
        """Steps finished in this epoch."""
        return self.position.step

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch`. The current epoch keeps a loaded position."""
        self.cursor.set_epoch(epoch)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass yield the rows still due."""
        self.cursor.load(self.position_in(state))

    def _inner_loader(self, dataset: Any, **kwargs: Any) -> DataLoader[Any]:
        """Runs the workers. Its own generator keeps it from drawing from the global one."""
        seed = seeds.derive(self.settings.seed, seeds.COLLATE, self.world.rank)
        return DataLoader(
            dataset,
            batch_size=None,
            collate_fn=unchanged,
            generator=self.generator or torch.Generator().manual_seed(seed),
            **{name: getattr(self, name) for name in _WORKER_OPTIONS},
            **kwargs,
        )

    def catch_up(self) -> None:
        """Do what `load_state` had to leave for later."""
        while self.on_next_pass:
            self.on_next_pass.pop()()

    def on_device(self, inputs: Any) -> Any:
        accelerator = self.world.accelerator
        if not accelerator.device_placement:
            return inputs
        return send_to_device(inputs, accelerator.device, accelerator.non_blocking)

    def __iter__(self) -> Any:
        self.catch_up()
        self._received = []
        start = self.cursor.rewind(moves_on=True)
        self.cursor.move(start, start)
        if start.begun:
            # accumulate() counts batches too, and its saved count may be of other settings.
            self.world.accelerator.step = start.taken % self.settings.accumulation_steps
        self.begin()
        try:
            for step in self.steps(start):
                if error := self.shapes.broken_budget(step, self.settings):
                    raise ValueError(error)
                for index, batch in enumerate(step.batches):
                    self.current = (step, index)
                    self.end_of_dataloader = batch.after.finished
                    self.cursor.move(start, batch.after)  # type: ignore[arg-type]
                    if self.remembers_rows:
                        self._received.append((batch.ids, len(batch.lengths)))
                    yield self.on_device(batch.inputs)
                    # Not before the first batch, which one rank may take alone to look at.
                    if self.on_all_ranks and batch.after.taken == start.taken + 1:
                        check_epochs(self.world.gather_numbers(start.epoch)[:, 0])
            self.set_epoch(start.epoch + 1)
        finally:
            self.current = None
            self.end()

    def _running(self, member: str) -> tuple[Step, int]:
        if self.current is None:
            raise ValueError(f"{member} is about the current batch: use it inside the loop.")
        return self.current

    @property
    def batch(self) -> Batch:
        step, index = self._running("batch")
        return step.batches[index]

    @property
    def row_ids(self) -> list[int]:
        """The current batch's rows, by their numbers in the data set. A filler has none."""
        step, index = self._running("row_ids")
        return step.batches[index].ids.tolist()

    def weigh(self, loss: torch.Tensor, loss_unit: LossUnit | None = None) -> torch.Tensor:
        """Scale the current batch's loss for `accelerator.backward`, on every rank.

        The step's gradient is then that of one big batch, and a filler adds nothing to it.

        Args:
            loss (`torch.Tensor`): The mean over the current batch.
            loss_unit (`str` or function, *optional*): Overrides the one of `prepare_loader`.
        """
        weight = self._weighter.weight(*self._running("weigh()"), loss_unit)
        # accelerator.backward divides by the accumulation.
        weight *= self.settings.accumulation_steps
        # The mean over no labels is NaN, and must count as nothing.
        return loss * weight if weight else loss.nan_to_num(0, 0, 0) * 0

    def gather_in_order(self, outputs: Any) -> Any:
        """All ranks' outputs of the last pass, once per row and in the data set's order.

        Call it on every rank after the loop. Tensors come back on the CPU, padded with -100.

        Args:
            outputs: A list of each batch's outputs, or those already joined. They are tensors,
                arrays or lists with an entry per row, or dicts and tuples of those.
        """
        if not self.remembers_rows:
            raise ValueError("gather_in_order needs a stream that was made with shuffle=False.")
        sizes = [size for _, size in self._received]
        if not (isinstance(outputs, list) and list(map(output_rows, outputs)) == sizes):
            if output_rows(outputs) != sum(sizes) or (self.current and not self.position.finished):
                raise ValueError(
                    f"gather_in_order expects the outputs of the whole pass: {len(sizes)} batches "
                    f"with {sum(sizes)} rows on this rank. Collect every batch's outputs in a "
                    "list, and call it after the loop."
                )
            ends = np.cumsum(sizes).tolist()
            outputs = [
                take_rows(outputs, slice(end - n, end)) for end, n in zip(ends, sizes, strict=True)
            ]
        pairs = zip(self._received, outputs, strict=True)
        ours = [(ids, take_rows(part, slice(len(ids)))) for (ids, _), part in pairs if len(ids)]
        return in_row_order([part for parts in self.world.gather(ours) for part in parts])
