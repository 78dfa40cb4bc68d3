"""Weigh each batch's loss, so that a step's gradient is that of one big batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..loading.step import Batch, Step
from ..loading.units import IGNORED, count_items
from ..loading.world import World
from .standins import BatchAccelerator, standing_in


@dataclass(frozen=True)
class LossRule:
    """How a trainer's loss depends on its batch."""

    unit: str
    label_key: str = "labels"
    scales_itself: bool = False  # with Trainer's own handling of num_items_in_batch
    takes_count: bool = True

    def count(self, inputs: Any, rows: int) -> int:
        return count_items(inputs, rows, self.unit, self.label_key)

    def own_count(self, inputs: Any, count: float, device: torch.device) -> torch.Tensor | None:
        """The `num_items_in_batch` that makes a loss its batch's mean."""
        if not self.takes_count or "labels" not in inputs:
            return None
        return torch.tensor(max(int(count), 1), device=device)


def labels_of(inputs: Any) -> dict[str, torch.Tensor]:
    names = ("labels", "shift_labels") if isinstance(inputs, Mapping) else ()
    return {name: inputs[name] for name in names if torch.is_tensor(inputs.get(name))}


def as_counted(batch: Batch, inputs: Any) -> Any:
    """Trainer counts a step's labels, and a filler's must not be among them."""
    if not batch.is_filler or not (labels := labels_of(inputs)):
        return inputs
    return {**inputs, **{name: torch.full_like(own, IGNORED) for name, own in labels.items()}}


@contextmanager
def as_batch_mean(trainer: Any, batch: Batch, factor: float = 1) -> Iterator[None]:
    """Within this, a loss has no factor for the ranks, and may gather rows of any number."""
    accelerator = BatchAccelerator(trainer.accelerator, batch.is_filler, factor)
    with (
        standing_in(trainer, accelerator=accelerator),
        standing_in(trainer.args, average_tokens_across_devices=False),
    ):
        yield


class LossWeighter:
    """Each loss is made its own batch's mean, and its backward passes get the batch's weight."""

    def __init__(self, world: World, rule_for: Callable[[Any], LossRule]) -> None:
        self._world, self._rule_for = world, rule_for
        self._due: Iterator[Batch] = iter(())
        self.batch: Batch | None = None  # the one that runs
        self.loss_so_far: Any = 0  # in this step

    def count(self, step: Step) -> list[float]:
        self._rule = self._rule_for(step.batches[0].inputs)
        return [
            0 if batch.is_filler else self._rule.count(batch.inputs, len(batch.lengths))
            for batch in step.batches
        ]

    def open(self, step: Step, counts: np.ndarray) -> None:
        """`counts` has a line from `count` for each rank."""
        own, adds_up = counts[self._world.rank].tolist(), self._rule.unit == "sum"
        step = step.weighed(own, float(counts.sum()), self._world.size, adds_up)
        self._due, self.batch, self.loss_so_far = iter(step.batches), step.batches[0], 0

    def run(
        self,
        trainer: Any,
        training_step: Callable[..., torch.Tensor],
        model: Any,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> torch.Tensor:
        """`training_step` on the step's next batch."""
        self.batch = batch = next(self._due)
        if batch.is_filler and (labels := labels_of(batch.inputs)):
            inputs = {**inputs, **{k: v.to(trainer.args.device) for k, v in labels.items()}}
        if self._rule.scales_itself and not batch.is_filler:
            with standing_in(trainer, accelerator=BatchAccelerator(trainer.accelerator, False)):
                loss = training_step(model, inputs, num_items_in_batch)
        else:
            count = self._rule.own_count(inputs, batch.count, trainer.args.device)
            factor = batch.weight * _divisor(trainer, count)
            with as_batch_mean(trainer, batch, factor):
                loss = training_step(model, inputs, count)
            loss = loss * factor if factor else torch.zeros_like(loss)
        self.loss_so_far += loss.detach().nan_to_num(0, 0, 0)
        return loss


def _divisor(trainer: Any, count: Any) -> int:
    """What Trainer divides a loss by before the backward pass."""
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_scaled is None:
        counted = trainer.model_accepts_loss_kwargs and count is not None
        is_scaled = counted or trainer.compute_loss_func is not None
    return 1 if is_scaled else int(trainer.current_gradient_accumulation_steps)
