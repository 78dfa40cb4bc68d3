"""Hand a loader's steps to Trainer's loop, and note how far it has come."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from transformers import Trainer, TrainerCallback

from ...base.rng import GlobalGenerators
from ...batch import tensor_in
from ...data.loader import StepLoader
from ...data.step import Batch, Step
from ...data.tables import TableLoader
from ...loss.sample import Sample
from ...loss.splitting import LossRule
from ...padding.run.skip_state import Work
from ..checkpoints.run_state import RunState
from ..config.fields import option
from ..config.own_code import has_own_rows
from ..config.private_api import overrides
from ..logs.meter import Meter, padded_work, planned_work
from ..logs.record import tell
from ..logs.trl_logs import BatchCounts
from ..weighing.loss_rules import LossRules
from ..weighing.weighter import LossWeighter, as_counted
from ..weighing.weighting import RunFacts, plan_run
from .balancing import balance_cost

Order = Callable[[list[Any]], list[int]]  # from a step's batches, on the host
_COUNTING = ("get_batch_samples", "_get_num_items_in_batch")


class StepFeed(TrainerCallback):
    """As a callback it runs first, so that the others see the true epoch and position.

    With `may_balance`, a step's rows may move between ranks if the gradient stays the same.
    """

    weighter: LossWeighter

    def __init__(
        self,
        trainer: Trainer,
        run: RunState,
        rules: LossRules,
        logs: tuple[Meter, BatchCounts],
        may_balance: bool,
    ) -> None:
        self.run = run
        self.step: Step | None = None  # the one that runs
        self.generators: GlobalGenerators | None = None  # as they were before it
        self.in_passes = False  # forward or backward, when the step can still be undone
        self._trainer = trainer
        self._rules = rules
        self._meter, self._counts = logs
        self._may_balance = may_balance
        self._is_planned = self._has_told = False
        self._note: str | None = None
        self._names_unit = option(trainer.args, "loss_unit") not in ("auto", "none")
        self._stock_epoch: tuple[int, int] | None = None  # its steps and batches, once ours differ
        self._taken: list[Step] = []  # each with one batch, for the step that is being fetched
        # Asked now, since the trainer's instance has our own methods while an epoch runs.
        self._has_own_step = overrides(trainer, "training_step")
        self._has_own_fetch = overrides(trainer, "get_batch_samples")
        self._has_own_count = any(overrides(trainer, name) for name in _COUNTING)

    def plan(self) -> None:
        """Call it on every rank. If a dry run must wait for the first step's rows, so does it."""
        trainer, loader, rule = self._trainer, self.run.loader, None
        settings, world = loader.settings, loader.world
        batches = max(settings.batches_per_step, len(self.step.batches) if self.step else 1)
        self._is_unsplit = settings.stock_batches and batches * world.members == 1
        if not self._is_unsplit:
            rule = self._rules.find_for_training(self._sample, not settings.stock_steps)
            if rule is None and self.step is None:
                return
            rule = rule or LossRule("rows", reason="its batches are no dicts")
        facts = RunFacts(
            settings.stock_steps,
            rule,
            option(trainer.args, "loss_unit"),
            self._balance_cost() if self._may_balance and rule and rule.is_exact else None,
            self._has_own_count,
            trainer.get_cp_size() > 1,
            trainer.args.average_tokens_across_devices or trainer.args.world_size == 1,
        )
        plan = plan_run(facts)
        if self._may_balance:
            loader.balance(plan.balance_by)
        if plan.warning:
            warnings.warn(plan.warning, stacklevel=2)
        if plan.note != self._note:
            tell(trainer, plan.note)
        self._note = plan.note
        self.weighter = LossWeighter(world, plan.rule, plan.weighs, self._has_own_step)
        self._is_planned = True

    def _sample(self) -> Sample | None:
        """Unless rows may move, the user's code fetches and collates none an extra time."""
        loader, world = self.run.loader, self.run.loader.world
        may_move = not loader.settings.stock_steps or (self._may_balance and world.size > 1)
        if may_move or not has_own_rows(self._trainer):
            return loader.sample()
        batches = [one for one in self.step.batches if not one.is_filler] if self.step else []
        sample = batches and Sample.of_batches(
            [one.inputs for one in batches], [len(one.ids) for one in batches]
        )
        return world.processes.gather(sample or None)[0]

    def _balance_cost(self) -> str | None:
        """A resumed run keeps its choice, so that each rank goes on with the same rows."""
        saved, loader = self.run.saved_under, self.run.loader
        if saved and saved.stock_steps and saved.num_replicas == loader.world.size > 1:
            return None if saved.stock_batches else str(saved.cost)
        return balance_cost(self._trainer, loader)

    def can_split_batches(self) -> bool:
        """Whether a step may run in smaller batches without changing its meaning."""
        if not self.run.loader.settings.stock_batches:
            return True
        rule = self._rules.find_for_training(self._sample, regroups=False)
        return rule is not None and (rule.is_exact or (rule.is_own and self._names_unit))

    def __iter__(self) -> Iterator[Any]:
        loader = self.run.loader
        for step in loader.steps(self.run.position):
            for batch in step.batches:
                self._taken.append(replace(step, batches=(batch,)))
                yield as_counted(batch, loader.on_device(batch.inputs))

    def rest_of_epoch(self, state: Any) -> dict[str, Any]:
        """Keywords for Trainer's `_run_epoch`. None are left when the epoch is finished."""
        loader, steps = self.run.loader, self.run.position.steps_left
        steps = state.max_steps - state.global_step if steps is None else steps
        batches = loader.batches_left or steps * self._trainer.args.gradient_accumulation_steps
        if self._stock_epoch is not None:
            steps, batches = min(steps, self._stock_epoch[0]), min(batches, self._stock_epoch[1])
        rest = {"train_dataloader": self, "steps_in_epoch": batches}
        return rest | {"num_update_steps_per_epoch": steps} if steps else {}

    def follow_changes(self, build: Callable[[], StepLoader[Any]], stock: dict[str, Any]) -> None:
        """Plan the epoch anew if the data set's size or the accumulation has changed.

        `stock` has the keywords that Trainer has for `_run_epoch`.
        """
        trainer, old = self._trainer, self.run.loader
        if not isinstance(old, TableLoader) or old.position.begun:
            return
        if hasattr(old.dataset, "set_epoch"):
            old.dataset.set_epoch(old.epoch)
        planned = len(old.planner.table), old.settings.accumulation_steps
        if planned == (len(old.dataset), trainer.args.gradient_accumulation_steps):
            return
        self.run.loader = loader = old.world.agree(build, lambda new: new.facts())
        loader.set_epoch(old.epoch)
        self._use(loader)
        if not loader.settings.stock_steps:
            self._lay_out()
            return
        self._stock_epoch = stock["num_update_steps_per_epoch"], stock["steps_in_epoch"]
        if (loader.steps_per_epoch or 0) > self._stock_epoch[0]:
            tell(
                trainer,
                f"An epoch now has {loader.steps_per_epoch} steps. As under the stock Trainer, it "
                f"ends after the {self._stock_epoch[0]} that the run began with.",
            )

    def go_on_with(self, loader: StepLoader[Any]) -> None:
        """Take the rows that are still due from a loader with other settings."""
        self.run.go_on_with(loader)
        self._use(loader)
        self._lay_out()

    def _use(self, loader: StepLoader[Any]) -> None:
        self.step, self._is_planned, self.run.saved_under = None, False, None
        self.plan()
        self._trainer.callback_handler.train_dataloader = loader.detached()

    def _lay_out(self) -> None:
        state = self._trainer.state
        state.max_steps = self.run.lay_out(state.global_step)
        for callback in self._trainer.callback_handler.callbacks:
            if (bar := getattr(callback, "training_bar", None)) is not None:
                bar.total = state.max_steps

    def around_fetch(self, fetch: Callable[..., Any], order: Order) -> Callable[..., Any]:
        """The trainer's `get_batch_samples`, which then also orders and weighs its step."""
        self.in_passes = False
        return partial(self._fetch, fetch, order)

    def _fetch(
        self, fetch: Callable[..., Any], order: Order, batches: Any, count: int, device: Any
    ) -> Any:
        self.step, self._taken, generators = None, [], GlobalGenerators.capture(device)
        samples, items = fetch(batches, count, device)
        if self._taken:
            # Trainer may take another number of batches than planned, if a callback has told it to.
            taken = tuple(one.batches[0] for one in self._taken)
            self.step, self.generators = replace(self._taken[0], batches=taken), generators
            returned = _as_returned(self.step, samples) if self._has_own_fetch else self.step
            numbers = order([batch.inputs for batch in returned.batches])
            samples = [samples[number] for number in numbers]
            self._open(
                self.step, replace(returned, batches=tuple(returned.batches[n] for n in numbers))
            )
            if not self._has_told and self.run.loader.settings.stock_steps:
                line = self.weighter.difference(self._trainer, items)
                self._has_told = line is not None
                tell(self._trainer, line)
        return samples, items

    def _open(self, planned: Step, step: Step) -> None:
        loader, world = self.run.loader, self.run.loader.world
        if not self._is_planned or (len(step.batches) > 1 and self._is_unsplit):
            self.plan()
        error = loader.shapes.broken_budget(planned, loader.settings)
        rows = sum(len(batch.ids) for batch in planned.batches)
        numbers = world.gather_numbers(error is not None, rows, *self.weighter.count(step))
        if numbers[:, 0].any():
            raise ValueError(next(filter(None, world.gather(error))))
        counts = numbers[:, 2:]
        self._meter.add_rows(numbers[:, 1].sum(), has_labels=bool(counts.any()))
        if not loader.settings.stock_steps:
            self._counts.add("train", np.sum(counts, axis=0).tolist())
        self.weighter.open(step, counts)
        self.in_passes = True

    def batch(self, index: int) -> Batch:
        return self.weighter.batches[index]

    def padded_work(self, index: int) -> Work:
        """What a batch of this step computes if nothing is skipped."""
        assert self.step is not None
        batch, loader, work = self.batch(index), self.run.loader, None
        if loader.settings.stock_steps or tensor_in(batch.inputs, "input_ids") is not None:
            work = padded_work(batch.inputs, has_targets="labels" in self.step.columns)
        return work or (planned_work(batch, loader.settings) if loader.has_lengths else Work())

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.in_passes = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.step is not None
        self.run.move_to(self.step.end)
        self.generators = None
        state.epoch = self.run.epochs_done(state.max_steps)


def _as_returned(step: Step, samples: list[Any]) -> Step:
    """The step with the batches that an overridden `get_batch_samples` made of it."""
    batches = step.batches
    if len(samples) != len(batches):
        if any(batch.is_filler for batch in batches):
            raise ValueError(
                "get_batch_samples changed the number of batches in a step that has fillers, so "
                "these can't be left out of the loss. Set dataloader_drop_last=True."
            )
        batches = batches[-1:] * len(samples)
    pairs = zip(batches, samples, strict=True)
    return replace(
        step, batches=tuple(b if b.is_filler else replace(b, inputs=s) for b, s in pairs)
    )
