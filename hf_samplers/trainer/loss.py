"""Weigh each batch's loss, so that a step's gradient is that of one big batch.

Every loss is made to be its own batch's mean, and is then scaled by the batch's share of the
step. So it never matters whether a model honours `num_items_in_batch` or ignores it.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..loading.loader import Delivery, Loader, step_weights
from ..loading.units import IGNORED, SHIFTED, count_items, resolve_unit, unit_of_model, unwrapped
from .arguments import option
from .inexact import inexact_loss, is_dpo
from .loaders import LoadersMixin
from .meter import Meter, batch_usage
from .ragged import RaggedAccelerator
from .trl_logs import BatchCounts


@contextmanager
def _set(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name, None) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


def _scaled(function: Any, weight: float, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs) * weight


def _without_labels(inputs: Any) -> dict[str, Any]:
    labels = [key for key in ("labels", "shift_labels") if torch.is_tensor(inputs.get(key))]
    return {**inputs, **{key: torch.full_like(inputs[key], IGNORED) for key in labels}}


class LossMixin(LoadersMixin):
    _loader: Loader
    _meter: Meter
    _batch_counts: BatchCounts
    _unit: str | None = None
    _unit_is_for: tuple[str, type] | None = None
    _own_count: torch.Tensor | None = None
    _broken_budget: str | None = None
    _in_batch_mean = False
    _substep = 0

    @property
    def _label_key(self) -> str:
        return (
            "labels"
            if "labels" in self.label_names or not self.label_names
            else str(self.label_names[0])
        )

    def _loss_unit(self, inputs: Any) -> str:
        asked, (model, _) = option(self.args, "loss_unit"), unwrapped(self.model)
        # Both can be replaced between two calls of the trainer.
        if self._unit is None or self._unit_is_for != (asked, type(model)):
            self._unit_is_for, known = (asked, type(model)), unit_of_model(self.model)
            if self.label_smoother is not None and known in ("tokens", SHIFTED):
                # The smoother replaces the model's loss, and has its own rule for shifting.
                causal = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
                known = SHIFTED if causal else "tokens"
            known = "rows" if is_dpo(self) else known
            if asked != "none" and (message := inexact_loss(self)):
                warnings.warn(message, stacklevel=2)
            self._unit = resolve_unit(asked, known, inputs, self._label_key)
            if asked == "auto" and known is None:
                warnings.warn(
                    f"Can't tell what the loss of {type(model).__name__} averages over; going by "
                    f"its labels, it is weighted by {self._unit}. Set loss_unit to rows, tokens, "
                    "sum or none to say so yourself.",
                    stacklevel=2,
                )
        return self._unit

    def _count(self, batch: Delivery) -> int:
        return count_items(
            batch.inputs, len(batch.lengths), self._loss_unit(batch.inputs), self._label_key
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        self._meter.start_step()
        samples = list(islice(epoch_iterator, num_batches))
        if not samples:
            return [], None
        step, group, settings = self._loader._step, self._group, self._loader._settings
        unit = self._loss_unit(step[0].inputs)
        self._counts = [0 if batch.is_filler else self._count(batch) for batch in step]
        tokens, load = batch_usage(step, settings)
        lines = group.gather_numbers(tokens, load, self._broken_budget is not None, *self._counts)
        tokens, _, broken, *counts = lines.sum(axis=0)
        if broken:
            raise ValueError(next(filter(None, group.gather(self._broken_budget))))
        self._meter.add(tokens, lines[:, 1].max() * group.size)
        self._batch_counts.add(self, "train", counts)
        self._weights_in_step = step_weights(list(self._counts), sum(counts), unit, group.size)
        self._substep = 0
        if not self._scales_itself():
            return samples, None
        counted = [
            _without_labels(inputs) if batch.is_filler else inputs
            for inputs, batch in zip(samples, step, strict=True)
        ]
        return samples, super()._get_num_items_in_batch(counted, device)

    def _scales_itself(self) -> bool:
        """Whether the loss is left to Trainer's own handling of `num_items_in_batch`."""
        declared = getattr(self, "loss_is_scaled_for_ga", None) is True
        # Under context parallelism a rank sees part of each row, so it has no batch mean.
        return declared or option(self.args, "loss_unit") == "none" or self.get_cp_size() > 1

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        if not self.is_in_train:
            return super().training_step(model, inputs, num_items_in_batch)
        batch = self._loader._step[self._substep]
        if self._scales_itself() and not batch.is_filler:
            with self._uneven_gathers(batch):
                return super().training_step(model, inputs, num_items_in_batch)
        weight = self._weights_in_step[self._substep]
        # Trainer divides a loss that isn't scaled yet by this number before the backward pass.
        switches: dict[str, Any] = {
            "current_gradient_accumulation_steps": 1 / weight if weight else math.inf
        }
        if hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):
            switches["loss_is_scaled_for_ga"] = False
        elif self.compute_loss_func is not None:
            # Before 5.19 it never divides this function's loss.
            switches["compute_loss_func"] = partial(_scaled, self.compute_loss_func, weight)
        with self._batch_mean(batch, self._counts[self._substep]), _set(self, **switches):
            loss = super().training_step(model, inputs, self._own_count)
        return loss if weight else torch.zeros_like(loss)

    @contextmanager
    def _batch_mean(self, batch: Delivery, count: int) -> Iterator[None]:
        """Within this, a loss is the mean over `batch` alone, with no factor for the ranks."""
        # TRL's SFT, given a count, would divide its router loss by our weight a second time.
        wanted = "labels" in batch.inputs and not getattr(self, "aux_loss_enabled", False)
        own_count = torch.tensor(max(count, 1), device=self.args.device) if wanted else None
        with (
            _set(self, model_accepts_loss_kwargs=False, _own_count=own_count, _in_batch_mean=True),
            _set(self.args, average_tokens_across_devices=False),
            self._uneven_gathers(batch),
        ):
            yield

    @contextmanager
    def _uneven_gathers(self, batch: Delivery) -> Iterator[None]:
        accelerator = self.accelerator
        if accelerator.num_processes > 1:
            accelerator = RaggedAccelerator(accelerator, batch.is_filler)
        with _set(self, accelerator=accelerator):
            yield

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """`prediction_step` asks this for its one batch."""
        if self._in_batch_mean:
            return self._own_count
        return super()._get_num_items_in_batch(batch_samples, device)
