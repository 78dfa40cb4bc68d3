"""What the loaders for tables and for streams share: whole steps, loss weights, row order."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from ..planning import seeds
from ..planning.settings import Settings, choice
from .collating import larger_than_planned
from .ordering import in_row_order, row_count, take_rows
from .units import LOSS_UNITS, count_items, resolve_unit, unit_of_model
from .world import World

LossUnit = str | Callable[[Any], float]

_WORKER_OPTIONS = (
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "pin_memory_device",
)


@dataclass(frozen=True, eq=False)
class Delivery:
    """A collated batch, and what the plan knows about it."""

    inputs: Any
    ids: np.ndarray  # its rows' numbers; none for a filler
    lengths: np.ndarray  # (rows, K), a filler's one row included

    @property
    def is_filler(self) -> bool:
        return not len(self.ids)


def step_weights(counts: list[float], total: float, unit: LossUnit, ranks: int) -> list[float]:
    """Factors for the batches' losses, to be summed over the accumulation and averaged by DDP."""
    if unit == "sum":
        return [ranks * (count > 0) for count in counts]
    return [count * ranks / total if count else 0.0 for count in counts]


def unchanged(item: Any) -> Any:
    return item


class Loader(DataLoader[Any], DataLoaderStateMixin):
    """Yields this rank's batches on the device. Its position is what the loop has received."""

    _is_accelerate_prepared = True  # so that accelerator.prepare doesn't shard it again

    def __init__(self, group: World, dataset: Any, loss_unit: LossUnit, **kwargs: Any) -> None:
        if not kwargs.get("in_order", True):
            raise ValueError(
                "in_order=False (dataloader_in_order) lets batches change steps, so no position "
                "can be saved. Leave it on."
            )
        super().__init__(dataset, **kwargs)
        self.gradient_state = GradientState()
        self._group, self._options = group, kwargs
        self._loss_unit = self._checked_unit(loss_unit)
        self._columns: list[str] = []  # that the lengths came from
        self._step: list[Delivery] = []
        self._index = 0  # of the current batch in `_step`
        self._weights: dict[LossUnit, list[float]] = {}
        self._units: dict[str, str] = {}
        self._received: list[np.ndarray] | None = []  # row numbers of this pass's batches
        self._said_shape = False
        # The trainer takes this over, to raise on all ranks together.
        self._on_broken_budget: Callable[[str], None] = _raise
        self._before_pass: Callable[[], None] | None = None  # runs once

    @property
    def _settings(self) -> Settings:
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        raise NotImplementedError

    @property
    def step(self) -> int:
        """Steps finished in this epoch."""
        raise NotImplementedError

    @property
    def _finished(self) -> bool:
        """Whether the loop has received this epoch's last batch."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch`. The current epoch keeps a loaded position."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches received so far: JSON-able, and equal on all ranks."""
        raise NotImplementedError

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass yield the rows still due."""
        raise NotImplementedError

    def _twin(self) -> "Loader":
        """A loader of the same batches, with a position of its own."""
        raise NotImplementedError

    def _facts(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        raise NotImplementedError

    def _start_pass(self) -> int | None:
        """Rewind, unless a position was loaded. If it is mid-epoch, this rank's batches so far."""
        raise NotImplementedError

    def _steps(self) -> Iterator[list[Delivery]]:
        raise NotImplementedError

    def _count_batch(self) -> None:
        raise NotImplementedError

    def _inner_loader(self, dataset: Any, **kwargs: Any) -> DataLoader[Any]:
        """Runs the workers. Its own generator keeps it from drawing from the global one."""
        seed = seeds.derive(self._settings.seed, seeds.COLLATE, self._group.rank)
        return DataLoader(
            dataset,
            batch_size=None,
            collate_fn=unchanged,
            generator=self.generator or torch.Generator().manual_seed(seed),
            **{name: getattr(self, name) for name in _WORKER_OPTIONS},
            **kwargs,
        )

    def _catch_up(self) -> None:
        pending, self._before_pass = self._before_pass, None
        if pending is not None:
            pending()

    def __iter__(self) -> Any:
        accelerator = self._group.accelerator
        self._catch_up()
        if (taken := self._start_pass()) is not None:
            # accumulate() counts batches too, and its saved count may be of other settings.
            accelerator.step = taken % self._settings.accumulation_steps
        epoch = self.epoch
        self.begin()
        try:
            for step in self._steps():
                self._step, self._weights = step, {}
                self._check_shapes(step)
                for index, batch in enumerate(step):
                    self._index = index
                    self._count_batch()
                    self.end_of_dataloader = self._finished
                    if self._received is not None:
                        self._received.append(batch.ids)
                    inputs = batch.inputs
                    if accelerator.device_placement:
                        inputs = send_to_device(
                            inputs, accelerator.device, accelerator.non_blocking
                        )
                    yield inputs
            self.set_epoch(epoch + 1)
        finally:
            self._step = []
            self.end()

    def _check_shapes(self, step: list[Delivery]) -> None:
        for batch in step:
            found = larger_than_planned(batch.inputs, batch.lengths, self._columns, self._settings)
            if found is None:
                continue
            message, broke_budget = found
            if broke_budget:
                self._on_broken_budget(
                    f"A batch exceeds the budget of {self._settings.budget:.15g}. {message}"
                )
            elif not self._said_shape:
                self._said_shape = True
                warnings.warn(message, stacklevel=3)

    @staticmethod
    def _checked_unit(unit: LossUnit) -> LossUnit:
        return unit if callable(unit) else choice("loss_unit", unit, LOSS_UNITS)

    def _resolved(self, unit: str) -> str:
        if unit not in self._units:
            known = filter(None, map(unit_of_model, self._group.accelerator._models))
            model_unit = next(known, None)
            self._units[unit] = resolve_unit(unit, model_unit, self._step[0].inputs)
            if unit == "auto" and model_unit is None and self._units[unit] != "rows":
                warnings.warn(
                    f"Can't tell from the model what its loss averages over; going by the labels, "
                    f"it is weighted by {self._units[unit]}. Set loss_unit to say so yourself.",
                    stacklevel=3,
                )
        return self._units[unit]

    def weigh(self, loss: torch.Tensor, loss_unit: LossUnit | None = None) -> torch.Tensor:
        """Scale the current batch's loss for `accelerator.backward`, on every rank.

        The step's gradient is then that of one big batch, and a filler adds nothing to it.
        `loss_unit` overrides the one given to `prepare_loader`.
        """
        if not self._step:
            raise ValueError("weigh() scales the current batch's loss: call it inside the loop.")
        unit = self._loss_unit if loss_unit is None else self._checked_unit(loss_unit)
        if unit == "none":
            weight = float(not self._step[self._index].is_filler)
        else:
            if unit not in self._weights:
                counts = [
                    0 if batch.is_filler else self._count(batch, unit) for batch in self._step
                ]
                total = self._group.gather_numbers(sum(counts)).sum()
                self._weights[unit] = step_weights(
                    counts,
                    total,
                    unit if callable(unit) else self._resolved(unit),
                    self._group.size,
                )
            # accelerator.backward divides by the accumulation.
            weight = self._weights[unit][self._index] * self._settings.accumulation_steps
        # The mean over no labels is NaN, and must count as nothing.
        return loss * weight if weight else loss.nan_to_num(0, 0, 0) * 0

    def _count(self, batch: Delivery, unit: LossUnit) -> float:
        if callable(unit):
            return float(unit(batch.inputs))
        return count_items(batch.inputs, len(batch.ids), self._resolved(unit))

    def gather_in_order(self, outputs: Any) -> Any:
        """All ranks' outputs of the last pass, once per row and in the data set's order.

        Call it on every rank after the loop, with a list of each batch's outputs, or with them
        already joined. Outputs are tensors, arrays or lists with an entry per row, or dicts and
        tuples of those. Tensors come back on the CPU, padded with -100 to one shape.
        """
        if self._received is None:
            raise ValueError("gather_in_order needs a stream that was made with shuffle=False.")
        sizes = [max(1, len(ids)) for ids in self._received]
        if not (isinstance(outputs, list) and list(map(row_count, outputs)) == sizes):
            if row_count(outputs) != sum(sizes) or (self._step and not self._finished):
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
        ours = [(ids, take_rows(part, slice(None))) for ids, part in pairs if len(ids)]
        return in_row_order([part for parts in self._group.gather(ours) for part in parts])


def _raise(message: str) -> None:
    raise ValueError(message)
