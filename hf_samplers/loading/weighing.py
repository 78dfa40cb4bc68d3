"""Loss weights for a plain loop."""

import warnings
from collections.abc import Callable
from typing import Any

from ..planning.settings import choice
from .step import Step
from .units import LOSS_UNITS, count_items, resolve_unit, unit_of_model
from .world import World

LossUnit = str | Callable[[Any], float]


def _checked(unit: LossUnit) -> LossUnit:
    return unit if callable(unit) else choice("loss_unit", unit, LOSS_UNITS)


class LoopWeighter:
    def __init__(self, world: World, unit: LossUnit) -> None:
        self._world, self._unit = world, _checked(unit)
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
        total = self._world.gather_numbers(sum(counts)).sum()
        return step.weighed(counts, total, self._world.size, adds_up=unit == "sum")

    def _resolve(self, unit: str, inputs: Any) -> str:
        if unit not in self._resolved:
            models = self._world.accelerator._models  # noqa: SLF001 - no public list of them
            known = next(filter(None, map(unit_of_model, models)), None)
            self._resolved[unit] = resolve_unit(unit, known, inputs)
            if unit == "auto" and known is None and self._resolved[unit] != "rows":
                warnings.warn(
                    f"Can't tell from the model what its loss averages over; going by the labels, "
                    f"it is weighted by {self._resolved[unit]}. Set loss_unit to say so yourself.",
                    stacklevel=5,
                )
        return self._resolved[unit]
