"""What a trainer finds out by running the user's own model, loss and collator on a few rows."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from accelerate.utils import (
    DistributedType,
    extract_model_from_parallel,
    gather_object,
    is_compiled_module,
    send_to_device,
)

from ..data.world import World
from ..loss.counts import count_items, likely_units
from ..loss.sample import Sample, scratch_copy
from ..loss.splitting import Items, LossRule, try_loss
from ..padding import Skipper, Verdict, choose_layout
from .fields import option
from .options import chooses_rows
from .standins import LoneAccelerator

_PROBE_ROWS = 4


def label_key(trainer: Any) -> str:
    names = trainer.label_names
    return "labels" if "labels" in names or not names else str(names[0])


def items_in(trainer: Any, inputs: Any, members: int) -> Any:
    """The `num_items_in_batch` of this batch alone. Trainer must not be averaging over devices."""
    count = trainer._get_num_items_in_batch([inputs], trainer.args.device)  # noqa: SLF001 - see hooks
    return count if count is None or members == 1 else count * members


class Rehearsal:
    """Runs the trainer's loss on a copy of the trainer, so that what it notes or logs is lost."""

    def __init__(self, trainer: Any, model: Any, world: World, alone: bool = False) -> None:
        """`alone` makes the loss's gathers return this rank's values, so that it waits for none."""
        self._trainer, self._model, self._world, self._alone = trainer, model, world, alone

    def _stand_in(self) -> Any:
        twin = scratch_copy(self._trainer)
        for name in ("args", "state", "control", "compute_loss_func", "callback_handler"):
            setattr(twin, name, scratch_copy(getattr(twin, name)))
        twin.callback_handler.callbacks = []
        twin.args.average_tokens_across_devices, twin.current_gradient_accumulation_steps = False, 1
        if self._alone:
            twin.accelerator = LoneAccelerator(twin.accelerator)
        return twin

    def _prepared(self, twin: Any, batch: Any) -> Any:
        inputs = send_to_device(batch, twin.args.device)
        return twin._prepare_inputs(inputs)  # noqa: SLF001 - see hooks

    def loss(self, batch: Any, items: Items = "stock") -> Any:
        twin = self._stand_in()

        def computed(count: Any) -> Any:
            if count is not None:
                count = torch.as_tensor(count, device=twin.args.device) * (1 + (items == "double"))
            with twin.compute_loss_context_manager():
                inputs = self._prepared(twin, batch)
                return twin.compute_loss(self._model, inputs, num_items_in_batch=count)

        stock = items_in(twin, send_to_device(batch, twin.args.device), self._world.members)
        count = items if isinstance(items, int) else None if items == "none" else stock
        try:
            return computed(count)
        except TypeError:
            # It may need a count that Trainer doesn't give. In our own batches, it gets ours.
            if count is not None or (stock is not None and not chooses_rows(twin.args)):
                raise
        return computed(count_items(batch, 1, likely_units(batch)[0]))

    def outputs(self, batch: Any) -> Any:
        twin = self._stand_in()
        with twin.compute_loss_context_manager():
            return self._model(**self._prepared(twin, batch))

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Wrappers have a mode of their own, and a compiler would keep the trial's shapes."""
        modes = [(module, module.training) for module in self._model.modules()]
        try:
            for module, _ in modes:
                module.training = False
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for module, training in modes:
                module.training = training


def _why_padded(trainer: Any) -> str | None:
    """Where changing the shapes would cost more than it saves, or can't be done."""
    if option(trainer.args, "max_shapes"):
        return "max_shapes keeps the shapes few."
    if trainer.args.n_gpu > 1:
        return "nn.DataParallel copies the model for each pass."
    if trainer.get_cp_size() * trainer.get_sp_size() > 1:
        return "Each row is shared among ranks."
    if option(trainer.args, "skip_padding") != "auto":
        return None
    if trainer.accelerator.distributed_type == DistributedType.XLA:
        return "XLA compiles each new shape."
    if trainer.args.torch_compile or any(map(is_compiled_module, trainer.model.modules())):
        return "torch.compile compiles each new shape."
    return None


class Findings:
    """The layout and the loss's rule for one model. Each is tried when it is first needed."""

    def __init__(self, trainer: Any, world: World, saved: Mapping[str, Any] | None = None) -> None:
        self._trainer, self._world = trainer, world
        self._model = self._bare_model()
        self._asked = self._options()
        self.verdict: Verdict | None = None
        self.rule: LossRule | None = None
        self._saw_labels = False
        if saved and saved["asked"] == self._asked:
            self.verdict = saved["layout"] and Verdict.from_dict(saved["layout"])
            self.rule, self._saw_labels = saved["loss"] and LossRule(**saved["loss"]), True

    def _bare_model(self) -> Any:
        return extract_model_from_parallel(self._trainer.model, keep_torch_compile=False)

    def _options(self) -> list[Any]:
        trainer = self._trainer
        asked = [option(trainer.args, name) for name in ("skip_padding", "loss_unit")]
        return [*asked, _why_padded(trainer), trainer.args.device.type, self._world.members]

    def still_hold(self) -> bool:
        """The model and the arguments can both be replaced between two calls of a trainer."""
        return self._bare_model() is self._model and self._options() == self._asked

    def to_dict(self) -> dict[str, Any]:
        layout, loss = self.verdict and self.verdict.to_dict(), self.rule and asdict(self.rule)
        return {"asked": self._asked, "layout": layout, "loss": loss}

    def find_layout(self, model: Any, source: Sample | Any) -> Verdict:
        """Call it on every rank, with a sample or else with a collated batch."""
        trainer, asked = self._trainer, option(self._trainer.args, "skip_padding")
        reason = None if asked == "off" else _why_padded(trainer)
        if reason and asked != "auto":
            raise ValueError(f'skip_padding={asked!r} can\'t be used: {reason} Leave it at "auto".')
        if self.verdict is not None and self._saw_labels:
            return self.verdict
        if reason or asked == "off":
            self.verdict = Verdict.off(reason or "It was turned off.")
            return self.verdict
        batch = source
        if isinstance(source, Sample):
            is_even = asked == "auto" and not chooses_rows(trainer.args) and source.is_even()
            if all(self._world.gather(is_even)):
                self.verdict = Verdict.off("Rows from all over the data have no padding.")
                return self.verdict
            rows = max(2, min(_PROBE_ROWS, trainer.args.per_device_train_batch_size))
            few = [row % len(source.rows) for row in range(rows)]
            batch = source.first_collated(few, range(len(source.rows)))  # it may drop all of few
        if not isinstance(batch, Mapping):
            self.verdict = Verdict.off("The collator makes no dict of the trial's rows.")
            return self.verdict
        has_loss = trainer.is_in_train or has_labels(trainer, batch)
        if self.verdict is None or has_loss:
            rehearsal, self._saw_labels = Rehearsal(trainer, model, self._world), has_loss
            with rehearsal.resting():
                self.verdict = choose_layout(
                    self._bare_model(),
                    batch,
                    rehearsal.loss if has_loss else rehearsal.outputs,
                    asked=asked,
                    gather=lambda value: gather_object([value]),
                )
        return self.verdict

    def skipper(self) -> Skipper | None:
        """Apply the layout that was found."""
        if self.verdict is None or self.verdict.layout == "off":
            return None
        cost = option(self._trainer.args, "padding_group_cost")
        return Skipper(self._bare_model(), self.verdict, group_cost=cost)

    def find_rule(self, model: Any, sample: Sample) -> LossRule:
        """Call it on every rank."""
        if self.rule is None:
            trainer, asked = self._trainer, option(self._trainer.args, "loss_unit")
            rehearsal, unit = Rehearsal(trainer, model, self._world), asked.replace("none", "auto")
            with rehearsal.resting():
                rule = try_loss(
                    self._bare_model(),
                    rehearsal.loss,
                    sample,
                    self._world,
                    unit,
                    label_key(trainer),
                )
            if rule.splits and _has_router_loss(trainer):
                rule = replace(
                    rule, splits=False, reason="a router's balance loss counts the batch"
                )
            if rule.is_exact and trainer.neftune_noise_alpha:
                reason = "NEFTune's noise depends on the padded width"
                rule = replace(rule, sees_padding=True, reason=reason)
            self.rule = rule
        return self.rule


def _has_router_loss(trainer: Any) -> bool:
    """Its coefficient is so small that rounding can hide it from the trial."""
    config = getattr(trainer.model, "config", None)
    in_model = getattr(config, "output_router_logits", False)
    return bool(in_model and getattr(config, "router_aux_loss_coef", 0)) or bool(
        getattr(trainer, "aux_loss_enabled", False)
    )


def has_labels(trainer: Any, inputs: Any) -> bool:
    return any(name in inputs for name in (*trainer.label_names, "labels"))


def check_regrouping(rule: LossRule, asked: str) -> None:
    """An option that makes other batches must not change the loss's meaning in silence."""
    if asked != "auto" or rule.is_exact:
        return
    if rule.splits is False:
        raise ValueError(
            f"The loss doesn't split over batches ({rule.reason}), so regrouping the rows would "
            "change what is learned. Leave batching_strategy and the budget unset, which keeps the "
            "stock batches and skips their padding. Or divide a sum by num_items_in_batch. Or "
            'accept the change with loss_unit="rows" or "tokens".'
        )
    if rule.splits:
        warnings.warn(
            f"The loss is not quite the stock Trainer's with less padding: {rule.reason}.",
            stacklevel=2,
        )
    else:
        warnings.warn(
            f"Can't tell what the loss averages over ({rule.reason}); going by its labels, it is "
            f"weighted by {rule.unit}. Set loss_unit to rows, tokens, sum or none to say so "
            "yourself.",
            stacklevel=2,
        )
