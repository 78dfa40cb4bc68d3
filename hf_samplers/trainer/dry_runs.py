"""Dry runs of a trainer's loss, and what they show about how it splits over batches."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel, send_to_device
from torch import nn
from transformers import Trainer

from ..base.dry_run import dry_run
from ..base.overrides import overriding
from ..base.snapshot import Snapshot
from ..data.world import World
from ..loss.counts import count_items, likely_units
from ..loss.sample import Sample
from ..loss.splitting import Items, LossRule, UsersLoss, find_rule
from ..padding.introspection import has_custom_head, reshard
from .fields import option
from .hooks import overrides
from .options import chooses_rows


def has_labels(trainer: Trainer, inputs: Any) -> bool:
    names = (*trainer.label_names, "labels")
    return isinstance(inputs, Mapping) and any(name in inputs for name in names)


def items_in(trainer: Trainer, inputs: Any, members: int) -> Any:
    """The `num_items_in_batch` of this batch alone. Trainer must not be averaging over devices."""
    count = trainer._get_num_items_in_batch([inputs], trainer.args.device)  # noqa: SLF001 - see hooks
    return count if count is None or members == 1 else count * members


def untouched_by_a_loss(trainer: Trainer) -> list[Any]:
    """The large parts of a trainer, which a snapshot can leave out."""
    data = [trainer.train_dataset, trainer.eval_dataset, trainer.data_collator]
    return [*data, trainer.processing_class, trainer.optimizer, trainer.lr_scheduler]


@contextmanager
def trainer_dry_run(trainer: Trainer, model: nn.Module) -> Iterator[Snapshot]:
    """What the trainer's code notes, logs or counts in the block is lost."""
    owners = trainer, trainer.state, trainer.control, trainer.compute_loss_func
    with ExitStack() as stack:
        stack.callback(reshard, model)
        snapshot = stack.enter_context(dry_run(model, *owners, skip=untouched_by_a_loss(trainer)))
        stack.enter_context(overriding(trainer.callback_handler, callbacks=[]))
        yield snapshot


def batch_loss(trainer: Trainer, model: nn.Module, members: int, batch: Any, items: Items) -> Any:
    """The loss of a batch that is a step by itself."""
    device = trainer.args.device
    across_ranks = items == "across ranks" and trainer.args.average_tokens_across_devices

    def computed(count: Any) -> Any:
        if count is not None:
            count = torch.as_tensor(count, device=device) * (2 if items == "double" else 1)
        with (
            overriding(trainer.args, average_tokens_across_devices=across_ranks),
            trainer.compute_loss_context_manager(),
        ):
            inputs = trainer._prepare_inputs(send_to_device(batch, device))  # noqa: SLF001 - see hooks
            return trainer.compute_loss(model, inputs, num_items_in_batch=count)

    with (
        overriding(trainer.args, average_tokens_across_devices=False),
        overriding(trainer, current_gradient_accumulation_steps=1),
    ):
        stock = items_in(trainer, send_to_device(batch, device), members)
        count = items if isinstance(items, int) else {"none": None}.get(items, stock)
        try:
            return computed(count)
        except TypeError:
            # It may need a count that Trainer doesn't give. In our own batches, it gets ours.
            if count is not None or (stock is not None and not chooses_rows(trainer.args)):
                raise
        return computed(count_items(batch, 1, likely_units(batch)[0]))


class LossRules:
    """The rule of one model's loss, found when it is first needed."""

    def __init__(self, trainer: Trainer, world: World, saved: Mapping[str, Any]) -> None:
        """`saved` holds the notes of the checkpoint that the run resumes from."""
        self._trainer = trainer
        self._world = world
        self._model = self._bare_model()
        self._asked = self._options()
        self.for_training: LossRule | None = None
        self._for_evaluation: LossRule | None = None
        entry = saved.get("loss_rule")
        if old := saved.get("findings"):  # as the second release saved it
            entry = {"asked": [old["asked"][1], old["asked"][4]], "rule": old["loss"]}
        is_same_world = entry and entry.get("ranks", world.size) == world.size
        if entry and entry["rule"] and entry["asked"] == self._asked and is_same_world:
            self.for_training = LossRule(**entry["rule"])

    def _bare_model(self) -> nn.Module:
        return extract_model_from_parallel(self._trainer.model, keep_torch_compile=False)

    def _options(self) -> list[Any]:
        return [option(self._trainer.args, "loss_unit"), self._world.members]

    def still_hold(self) -> bool:
        """The model and the arguments can both be replaced between two calls of a trainer."""
        return self._bare_model() is self._model and self._options() == self._asked

    def to_dict(self) -> dict[str, Any]:
        rule = self.for_training and asdict(self.for_training)
        return {"asked": self._asked, "ranks": self._world.size, "rule": rule}

    def find_for_training(self, sample: Sample) -> LossRule:
        """Call it on every rank."""
        if self.for_training is None:
            model = self._trainer.model_wrapped
            with trainer_dry_run(self._trainer, model):
                model.train()
                self.for_training = self._find(model, sample)
        return self.for_training

    def find_for_evaluation(self, model: nn.Module, sample: Any) -> LossRule:
        """`sample` returns the rows, if they are needed. Call it on every rank."""
        rule = self.for_training or self._for_evaluation or self._find(model, sample())
        self._for_evaluation = rule
        return rule

    def _find(self, model: nn.Module, sample: Sample) -> LossRule:
        trainer, names = self._trainer, self._trainer.label_names
        compute = partial(batch_loss, trainer, model, self._world.members)
        loss = UsersLoss(
            model,
            compute,
            partial(trainer_dry_run, trainer, model),
            has_custom_loss(trainer),
            # The members of a tensor-parallel group can't be given different rows.
            self._world.size if self._world.members == 1 else 1,
            trainer.args.average_tokens_across_devices,
        )
        asked = option(trainer.args, "loss_unit").replace("none", "auto")
        label_key = "labels" if "labels" in names or not names else str(names[0])
        rule = find_rule(loss, sample, asked, label_key)
        if rule.splits and _has_router_loss(trainer):
            return replace(rule, splits=False, reason="a router's balance loss counts the batch")
        if rule.is_exact and trainer.neftune_noise_alpha:
            reason = "NEFTune's noise depends on the padded width"
            return replace(rule, sees_padding=True, reason=reason)
        return rule


def has_custom_loss(trainer: Trainer) -> bool:
    """Whether the loss is anything but the own one of a model from Transformers."""
    is_own_code = overrides(trainer, "compute_loss") or trainer.compute_loss_func is not None
    return is_own_code or has_custom_head(trainer.model)


def _has_router_loss(trainer: Trainer) -> bool:
    """Its coefficient is so small that rounding can hide it from a dry run."""
    config = getattr(trainer.model, "config", None)
    in_model = getattr(config, "output_router_logits", False)
    is_weighted = in_model and getattr(config, "router_aux_loss_coef", 0)
    return bool(is_weighted or getattr(trainer, "aux_loss_enabled", False))
