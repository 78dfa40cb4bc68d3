"""Weigh each batch's loss, so that a step's gradient is that of one big batch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from ...base.overrides import overriding
from ...batch import IGNORED
from ...data.step import Batch, Step
from ...data.world import World
from ...loss.counts import units_for
from ...loss.splitting import LossRule
from .accelerators import BatchAccelerator

_NOTICEABLE = 1.005  # a factor between two weights


def _labels_of(inputs: Any) -> dict[str, torch.Tensor]:
    names = ("labels", "shift_labels") if isinstance(inputs, Mapping) else ()
    return {name: inputs[name] for name in names if torch.is_tensor(inputs.get(name))}


def as_counted(batch: Batch, inputs: Any) -> Any:
    """Trainer counts a step's labels, and a filler's must not be among them."""
    if not batch.is_filler or not (labels := _labels_of(inputs)):
        return inputs
    return {**inputs, **{name: torch.full_like(own, IGNORED) for name, own in labels.items()}}


class LossWeighter:
    """Scales every backward pass of a batch, and the loss that is logged for it.

    Args:
        rule: How the loss depends on its batch.
        weighs: Otherwise Trainer's own scaling stays, and only fillers are left out.
        own_step: Whether `training_step` is overridden, and so may scale in a way of its own.
    """

    def __init__(self, world: World, rule: LossRule, weighs: bool, own_step: bool) -> None:
        self._world, self._rule, self._weighs, self._own_step = world, rule, weighs, own_step
        self.batches: tuple[Batch, ...] = ()  # of the step, with their weights
        self._counts = np.zeros((1, 1))
        self.batch: Batch | None = None  # the one that runs
        self.loss_so_far: Any = 0  # in this step

    def count(self, step: Step) -> list[float]:
        if (rule := self._rule).is_own and rule.unit == "tokens":  # only a batch shows which
            unit = units_for("tokens", step.batches[0].inputs, rule.label_key)[0]
            self._rule = replace(rule, unit=unit)

        def count(batch: Batch) -> int:
            return self._rule.count(batch.inputs, len(batch.lengths)) if self._weighs else 1

        return [0 if batch.is_filler else count(batch) for batch in step.batches]

    def open(self, step: Step, counts: np.ndarray) -> None:
        """`counts` has each rank's result of `count`."""
        own, adds_up = counts[self._world.rank].tolist(), self._rule.unit == "sum"
        step = step.weighed(own, float(counts.sum()), self._world.size, adds_up)
        self.batches, self._counts = step.batches, counts

    def run(
        self,
        index: int,
        trainer: Trainer,
        training_step: Callable[..., torch.Tensor],
        model: Any,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> torch.Tensor:
        """`training_step` on one of the step's batches."""
        self.batch = batch = self.batches[index]
        if index == 0:
            self.loss_so_far = 0
        if batch.is_filler and (labels := _labels_of(batch.inputs)):
            inputs = {**inputs, **{k: v.to(trainer.args.device) for k, v in labels.items()}}
        with ExitStack() as stack:
            if not self._weighs:
                factor = self._stock_factor(trainer, batch, num_items_in_batch)
            else:
                across_ranks = trainer.args.average_tokens_across_devices
                stack.enter_context(overriding(trainer.args, average_tokens_across_devices=False))
                declared = getattr(trainer, "loss_is_scaled_for_ga", None)
                if self._own_step and not self._rule.uses_count and declared is None:
                    stack.enter_context(_dividing_by_the_accumulation(trainer))
                num_items_in_batch, factor = self._scaling(
                    trainer, batch, num_items_in_batch, across_ranks, declared is True
                )
                factor /= self._world.size if self._rule.times_ranks else 1
            if factor != 1 or self._world.size > 1:
                accelerator = BatchAccelerator(trainer.accelerator, batch.is_filler, factor)
                stack.enter_context(overriding(trainer, accelerator=accelerator))
                if self._own_step and factor != 1:
                    stack.enter_context(accelerator.weighing_other_passes(model))
            loss = training_step(model, inputs, num_items_in_batch)
        if factor != 1:
            loss = loss * factor if factor else torch.zeros_like(loss)
        self.loss_so_far = self.loss_so_far + loss.detach().nan_to_num(0, 0, 0)
        return loss

    def difference(self, trainer: Trainer, items: Any) -> str | None:
        """How the stock Trainer would scale the open step, if it differs."""
        rule, counts, ranks = self._rule, self._counts, self._world.size
        if not self._weighs or rule.is_own or rule.unit == "sum" or not counts.all():
            return None
        is_global = trainer.args.average_tokens_across_devices
        if (
            rule.uses_count
            and items is not None
            and not rule.recounts
            and (is_global or ranks == 1)
        ):
            return None
        # The share of the step's gradient that each batch's mean loss has.
        ours = counts / counts.sum()
        stock = np.full(counts.shape, 1 / ranks / _divisor(trainer, items, counts.shape[1]))
        if rule.uses_count and items is not None:
            counted = np.array(self._world.gather(float(items)))[:, None]
            stock = stock * counts / counted
        if is_global and items is not None and trainer.model_accepts_loss_kwargs:
            stock = stock * ranks
        factor, worst = stock.sum(), np.exp(np.abs(np.log(stock / ours)).max())
        if worst < _NOTICEABLE:
            return None
        finding = f"would weigh a batch up to {worst:.3g} times too much or too little"
        if max(factor, 1 / factor) >= _NOTICEABLE:
            finding = f"would give this model {factor:.3g} times the right gradient"
        return (
            f"In step {trainer.state.global_step + 1}, the stock Trainer {finding}. Batches are "
            f'weighted by their {rule.unit}, as in one big batch; loss_unit="none" keeps its way.'
        )

    def _stock_factor(self, trainer: Trainer, batch: Batch, items: Any) -> float:
        """The real batches of a step with fillers share its weight, unless a count sees to that."""
        is_counted = self._rule.uses_count or (self._rule.is_own and _is_scaled(trainer, items))
        if batch.is_filler or is_counted or self._rule.unit == "sum":
            return float(not batch.is_filler)
        return float(self._counts.size / self._counts.sum())

    def _scaling(
        self, trainer: Trainer, batch: Batch, items: Any, across_ranks: bool, declared: bool
    ) -> tuple[Any, float]:
        """The `num_items_in_batch` to pass, and the factor that makes the batch's share right."""
        rule, ranks, total = self._rule, self._world.size, float(self._counts.sum())
        rounds = self._counts.shape[1]
        # What `items` stands for, in our own count.
        basis = (
            total if across_ranks else self._counts[self._world.rank].sum() / self._world.members
        )
        if (rule.uses_count or rule.is_own) and (items is None or rule.recounts):
            items, basis = torch.tensor(total, device=trainer.args.device), total
        divisor = _divisor(trainer, items, rounds)
        if not batch.weight:
            # A division by no labels would put NaN into the gradient.
            return (items if items is None else items + 1), 0.0
        if rule.uses_count and not self._own_step:
            return items, ranks * divisor * basis / total
        if rule.is_own and not (self._own_step or declared):
            items = items * (batch.count / basis)  # a sum divided by that is the batch's mean
        elif items is not None and (self._own_step or rule.is_own):
            # As if all batches were like this one. A sum divided by that is the mean divided by the
            # accumulation, so it doesn't matter which of the two the step computes.
            items = items * (batch.count * rounds / basis / (divisor if rule.uses_count else 1))
        is_divided = rule.uses_count or (declared and rule.unit != "sum")
        return items, batch.weight * (rounds if is_divided else divisor)


def _dividing_by_the_accumulation(trainer: Trainer) -> AbstractContextManager:
    """Trainer's own `training_step` then scales a mean as a hand-written one does."""
    if hasattr(trainer, "loss_is_scaled_for_ga"):
        return overriding(trainer, loss_is_scaled_for_ga=False)
    return overriding(trainer, model_accepts_loss_kwargs=False)  # in older Transformers


def _is_scaled(trainer: Trainer, items: Any) -> bool:
    """Whether Trainer takes the loss to be divided by the whole step's count."""
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    counted = trainer.model_accepts_loss_kwargs and items is not None
    return bool(counted or trainer.compute_loss_func is not None if declared is None else declared)


def _divisor(trainer: Trainer, items: Any, rounds: int) -> int:
    """What Trainer's own `training_step` divides a loss by."""
    return 1 if _is_scaled(trainer, items) else rounds
