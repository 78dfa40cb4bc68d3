"""Dry runs of a trainer's loss, and what they show about how it splits over batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel, send_to_device
from torch import nn
from transformers import Trainer

from ...base.dry_runs.dry_run import dry_run
from ...base.overrides import overriding
from ...batch import tensor_in
from ...data.loader import StepLoader
from ...data.world import World
from ...loss.counts import SHIFTED, count_items, likely_units, units_for
from ...loss.sample import Sample
from ...loss.splitting import Items, LossRule, UsersLoss, find_rule
from ...padding.introspection import is_seq2seq, pretrained_models, reshard
from ..config.fields import option
from ..config.options import chooses_rows
from ..config.own_code import has_own_loss
from ..logs.record import tell


def has_labels(trainer: Trainer, inputs: Any) -> bool:
    names = (*trainer.label_names, "labels")
    return isinstance(inputs, Mapping) and any(name in inputs for name in names)


def items_in(trainer: Trainer, inputs: Any, members: int) -> Any:
    """The `num_items_in_batch` of this batch alone. Trainer must not be averaging over devices."""
    count = trainer._get_num_items_in_batch([inputs], trainer.args.device)  # noqa: SLF001 - see private_api
    return count if count is None or members == 1 else count * members


@contextmanager
def trainer_dry_run(trainer: Trainer, model: nn.Module, mutes: bool = True) -> Iterator[None]:
    """What the trainer's code notes, logs or counts in the block is lost."""
    owners = trainer, trainer.state, trainer.control, trainer.compute_loss_func
    large = [trainer.train_dataset, trainer.eval_dataset, trainer.data_collator]
    large += [trainer.processing_class, trainer.optimizer, trainer.lr_scheduler]
    with ExitStack() as stack:
        stack.callback(reshard, model)
        stack.enter_context(dry_run(model, *owners, skip=large, mutes=mutes))
        stack.enter_context(overriding(trainer.callback_handler, callbacks=[]))
        yield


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
            reshard(model)
            inputs = trainer._prepare_inputs(send_to_device(batch, device))  # noqa: SLF001 - see private_api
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

    def find_for_training(
        self, sample: Callable[[], Sample | None], regroups: bool
    ) -> LossRule | None:
        """Call it on every rank. None if `sample` has no rows yet."""
        trainer = self._trainer
        if self.for_training is None and has_own_loss(trainer) and not self._may_try(regroups):
            return self._untried(None)
        if self.for_training is None and (rows := sample()) is not None:
            with trainer_dry_run(trainer, trainer.model_wrapped):
                trainer.model_wrapped.train()
                self.for_training = self._find(trainer.model_wrapped, rows)
        return self.for_training

    def find_for_evaluation(self, loader: StepLoader[Any], model: nn.Module) -> LossRule:
        """Call it on every rank, while a batch with labels runs."""
        trainer, inputs = self._trainer, loader.batch.inputs
        if self._for_evaluation is not None:
            return self._for_evaluation
        is_own = has_own_loss(trainer, evaluating=True)
        labels = tensor_in(inputs, self._label_key)
        if self.for_training is not None:
            rule = self.for_training
        elif is_own and not self._may_try(regroups=not loader.keeps_row_order):
            rule = self._untried(inputs)
        elif not is_own and (labels is None or labels.ndim < 2 or "input_ids" in inputs):
            # A text model's own loss is a mean, and only the batches' weights depend on the unit.
            rule = replace(self._untried(inputs), splits=True, is_own=False)
            is_causal = any(map(_is_causal_lm, pretrained_models(model)))
            rule = replace(rule, unit="tokens") if rule.unit == SHIFTED and not is_causal else rule
        else:
            rule = self._find(model, loader.sample())  # type: ignore[arg-type]
        self._for_evaluation = rule
        return rule

    @property
    def _label_key(self) -> str:
        names = self._trainer.label_names
        return "labels" if "labels" in names or not names else str(names[0])

    def _may_try(self, regroups: bool) -> bool:
        """An own loss runs beforehand only if an option regroups the rows and no unit is named."""
        if regroups and self._asked[0] == "auto":
            tell(
                self._trainer,
                "Your loss is first tried on a few rows, to see how it splits over batches. "
                "Set loss_unit to avoid those calls.",
            )
        return regroups and self._asked[0] == "auto"

    def _untried(self, inputs: Any) -> LossRule:
        asked = self._asked[0].replace("none", "auto")
        unit = units_for(asked, inputs, self._label_key)[0]
        return LossRule(unit, self._label_key, recounts=True, is_own=True)

    def _find(self, model: nn.Module, sample: Sample) -> LossRule:
        trainer = self._trainer
        compute = partial(batch_loss, trainer, model, self._world.members)
        loss = UsersLoss(
            model,
            compute,
            partial(trainer_dry_run, trainer, model),
            has_own_loss(trainer),
            # The members of a tensor-parallel group can't be given different rows.
            self._world.size if self._world.members == 1 else 1,
            trainer.args.average_tokens_across_devices,
        )
        asked = option(trainer.args, "loss_unit").replace("none", "auto")
        rule = find_rule(loss, sample, asked, self._label_key)
        if _sorts_rows(trainer):
            return replace(rule, splits=False, reason="it sorts the rows of a batch")
        if rule.splits and _has_router_loss(trainer):
            return replace(rule, splits=False, reason="a router's balance loss counts the batch")
        if rule.is_exact and trainer.neftune_noise_alpha:
            reason = "NEFTune's noise depends on the padded width"
            return replace(rule, sees_padding=True, reason=reason)
        return rule


def _is_causal_lm(model: Any) -> bool:
    return model.can_generate() and not is_seq2seq(model)


def _sorts_rows(trainer: Trainer) -> bool:
    """DPO's `aot` losses split wherever the rows happen to be in order."""
    return "aot" in str(getattr(trainer.args, "loss_type", ""))


def _has_router_loss(trainer: Trainer) -> bool:
    """Its coefficient is so small that rounding can hide it from a dry run."""
    config = getattr(trainer.model, "config", None)
    in_model = getattr(config, "output_router_logits", False)
    is_weighted = in_model and getattr(config, "router_aux_loss_coef", 0)
    return bool(is_weighted or getattr(trainer, "aux_loss_enabled", False))
