"""Loss weights for a plain loop."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate.utils import send_to_device
from torch.nn.parallel import DistributedDataParallel

from ..base.dry_runs.dry_run import dry_run
from ..base.validation import check_choice
from ..loss.counts import LOSS_UNITS, count_items, likely_units
from ..loss.sample import Sample
from ..loss.splitting import UsersLoss, find_rule
from .step import Step
from .world import World, check_epochs

LossUnit = str | Callable[[Any], float]


def _checked(unit: LossUnit) -> LossUnit:
    return unit if callable(unit) else check_choice("loss_unit", unit, LOSS_UNITS)


class LoopWeighter:
    def __init__(self, world: World, unit: LossUnit, sample: Callable[[], Sample | None]) -> None:
        self._world, self._unit, self._sample = world, _checked(unit), sample
        self._resolved: dict[str, str] = {}
        self._step: Step | None = None
        self._weighed: dict[LossUnit, Step] = {}

    def weight(self, step: Step, index: int, unit: LossUnit | None) -> float:
        """The first call for a step and a unit must come from all ranks."""
        unit = self._unit if unit is None else _checked(unit)
        if unit == "none":
            accumulation: int = self._world.accelerator.gradient_accumulation_steps
            return (not step.batches[index].is_filler) / accumulation
        if step is not self._step:
            self._step, self._weighed = step, {}
        if unit not in self._weighed:
            self._weighed[unit] = self._weigh(step, unit)
        return self._weighed[unit].batches[index].weight

    def _weigh(self, step: Step, asked: LossUnit) -> Step:
        unit = asked if callable(asked) else self._resolve(asked, step.batches[0].inputs)

        def count(inputs: Any, rows: int) -> float:
            return float(unit(inputs)) if callable(unit) else count_items(inputs, rows, unit)

        counts = [0 if b.is_filler else count(b.inputs, len(b.ids)) for b in step.batches]
        totals, epochs = self._world.gather_numbers(sum(counts), step.end.epoch).T
        check_epochs(epochs)
        return step.weighed(counts, totals.sum(), self._world.size, adds_up=unit == "sum")

    def _resolve(self, asked: str, inputs: Any) -> str:
        if asked not in self._resolved:
            is_open = asked in ("auto", "tokens")
            self._resolved[asked] = self._tried(asked, inputs) if is_open else asked
        return self._resolved[asked]

    def _tried(self, asked: str, inputs: Any) -> str:
        """Run the prepared model's own loss. The loop may compute another, so none is refused."""
        accelerator, sample = self._world.accelerator, self._sample()
        unit = likely_units(inputs)[0]
        unit = "tokens" if asked == "tokens" and unit == "rows" else unit
        for model in accelerator._models if sample else ():  # noqa: SLF001 - no public list of them
            assert sample is not None
            # DDP must not see a pass between the loop's forward and backward ones.
            bare = model.module if isinstance(model, DistributedDataParallel) else model

            def loss(batch: Any, _: Any, bare: Any = bare) -> Any:
                return bare(**send_to_device(batch, accelerator.device))["loss"]

            rule = find_rule(UsersLoss(bare, loss, partial(dry_run, bare)), sample, asked, "labels")
            if rule.splits:
                return rule.unit
            if rule.splits is False and asked == "auto":
                warnings.warn(
                    f"The model's own loss doesn't split over batches ({rule.reason}), so no "
                    "weighting makes it that of one big batch. Set loss_unit to accept that.",
                    stacklevel=6,
                )
                return unit
        if asked == "auto" and unit != "rows":
            warnings.warn(
                "Can't tell from the model what its loss averages over; going by the labels, it "
                f"is weighted by {unit}. Set loss_unit to say so yourself.",
                stacklevel=6,
            )
        return unit
