"""Run the batches of a training step, and run them again if the loss has read a placeholder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import release_memory
from torch import nn
from torch._dynamo.exc import Unsupported as GraphBreak
from transformers import Trainer

from ..base.overrides import overriding
from ..base.ranks import Ranks
from ..base.rng import GlobalGenerators
from ..base.snapshot import Snapshot, version_of
from ..padding.dispatch import Dispatcher
from ..padding.host import HostCopies
from ..padding.reasons import Reason
from ..padding.state import Work
from ..padding.watch import READS_PLACEHOLDERS
from .dry_runs import untouched_by_a_loss
from .feed import StepFeed
from .meter import Meter, padded_work
from .record import tell
from .skipping import has_library_loss, needs_tape

_RUNS_AGAIN = (
    "runs again, padded. What it does beyond the trainer's and the model's attributes, such as "
    "taking from an iterator or stepping an optimizer of its own, happens twice."
)


@dataclass(frozen=True)
class _Batch:
    """One call of `training_step`."""

    arguments: tuple[Any, ...]
    inputs_before: Snapshot | None


class StepRunner:
    """Goes around the trainer's `get_batch_samples` and `training_step`, whoever defines them.

    `feed` is None while the batches come from someone else's loader.
    """

    def __init__(
        self, trainer: Trainer, dispatcher: Dispatcher, feed: StepFeed | None, meter: Meter
    ) -> None:
        self._trainer = trainer
        self._dispatcher = dispatcher
        self._state = dispatcher.state
        self._feed = feed
        self._meter = meter
        self._ranks = Ranks.world()
        self._size = 0  # of the step, in batches
        self._batches: list[_Batch] = []  # that have run in it
        self._has_run = False
        self._first_versions: dict[int, int] = {}
        self._state.allows_unwatched = has_library_loss(trainer)
        self._is_taped = bool(dispatcher.backbones) and needs_tape(trainer)
        self._state.observes_first = not self._state.options.must_skip
        # These optimizers update the weights during the backward pass.
        self._state.watch.raises = any(name in trainer.args.optim for name in ("lomo", "layerwise"))

    @contextmanager
    def running(self) -> Iterator[None]:
        trainer = self._trainer
        fetch, self._training_step = trainer.get_batch_samples, trainer.training_step
        if self._feed is not None:
            fetch = self._feed.around_fetch(fetch)
        methods = {"get_batch_samples": partial(self._fetch, fetch), "training_step": self._train}
        with ExitStack() as stack:
            stack.enter_context(overriding(trainer, **methods))
            if trainer.is_deepspeed_enabled:
                engine = trainer.model_wrapped
                stack.enter_context(overriding(engine, step=partial(self._update, engine.step)))
            yield

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._meter.start_step()
        if self._feed is not None:
            self._feed.run.loader.shapes.skips_padding = self._dispatcher.skips_through_head
        samples, items = fetch(*args, **kwargs)
        self._size, self._batches = len(samples), []
        return samples, items

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed updates the weights inside `training_step`, so a step can't be run again."""
        if self._ranks.any(self._state.take_sightings()):
            raise RuntimeError(READS_PLACEHOLDERS)
        return update(*args, **kwargs)

    def _train(self, model: nn.Module, inputs: Any, *rest: Any) -> torch.Tensor:
        if not self._batches:
            self._begin()
        self._batches.append(_Batch((model, inputs, *rest), self._start and Snapshot(inputs)))
        loss = None
        try:
            loss = self._run(len(self._batches) - 1)
        except RuntimeError as error:
            if not self._can_recover(error):
                raise
        if loss is None:
            release_memory()  # outside the handler, whose traceback holds the failed pass
            loss = self._run_again()
        while len(self._batches) == self._size and not self._finish():
            tell(self._trainer, f"Step {self._trainer.state.global_step + 1} {_RUNS_AGAIN}")
            loss = self._run_again()
        return loss

    def _can_recover(self, error: RuntimeError) -> bool:
        """Whether the step has failed only for the way in which we ran it."""
        if self._start is None:
            return False
        if isinstance(error, torch.OutOfMemoryError):
            return self._ranks.size == 1 and self._state.stop_observing()
        # Code that asks for the gradient of the logits fails on every rank alike.
        is_spoiled = self._state.watch.is_spoiled
        self._state.watch.clear()
        if isinstance(error, GraphBreak):  # a compiler can't trace the lazy logits
            return self._dispatcher.give_up_heads(Reason.LOGITS_COMPILED)
        return is_spoiled

    def _begin(self) -> None:
        trainer, state = self._trainer, self._state
        state.period = (trainer.state.global_step + 1).bit_length()
        state.checks_any_batch = not self._has_run and state.options.layout != "auto"
        state.padded_masks.clear()
        state.watch.clear()
        self._history_before = state.history.to_dict()
        self._work = Work()
        self._start: Snapshot | None = None
        if self._dispatcher.may_spoil_a_step and not trainer.is_deepspeed_enabled:
            # The checks have shown that the backbones keep no state.
            skip = [*untouched_by_a_loss(trainer), *self._dispatcher.backbones]
            owners = trainer, trainer.state.log_history, trainer.compute_loss_func
            self._start = Snapshot(*owners, skip=skip)
            self._save_large_tensors(self._start)
            self._generators = GlobalGenerators.capture(trainer.args.device)

    def _save_large_tensors(self, snapshot: Snapshot) -> None:
        """Only those that an earlier step has changed, such as a queue."""
        first = self._first_versions
        self._first_versions = {}
        for tensor in snapshot.large:
            self._first_versions[id(tensor)] = first.get(id(tensor), version_of(tensor))
            if self._first_versions[id(tensor)] != version_of(tensor):
                snapshot.save(tensor)

    def _run(self, index: int) -> torch.Tensor:
        state, feed, arguments = self._state, self._feed, self._batches[index].arguments
        batch = feed.batch(index) if feed else None
        state.host = HostCopies(batch and batch.inputs, arguments[1])
        state.work, state.was_denied = Work(), False
        taping = state.taping(self._trainer.args.device) if self._is_taped else nullcontext()
        with overriding(self._dispatcher, is_active=True), taping:
            if feed is None:
                loss = self._training_step(*arguments)
            else:
                loss = feed.weighter.run(index, self._trainer, self._training_step, *arguments)
        work, state.host = state.work, HostCopies()
        if not (work.is_complete and work.computed):
            work = feed.padded_work(index) if feed else padded_work(arguments[1]) or Work()
        self._work.add(work, is_filler=bool(batch and batch.is_filler))
        return loss

    def _run_again(self) -> torch.Tensor:
        """The batches so far, from the state before the first. Returns the sum of their losses."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        assert self._start is not None
        operations, syncs = trainer.current_flos, accelerator.sync_gradients
        trainer.model_wrapped.zero_grad()
        trainer.optimizer.zero_grad()
        self._start.restore()
        self._generators.restore()
        trainer.current_flos = operations
        self._work = Work(computed=self._work.computed + self._work.shared)
        losses = []
        for index, batch in enumerate(self._batches):
            assert batch.inputs_before is not None
            batch.inputs_before.restore()
            accelerator.sync_gradients = syncs and index == len(self._batches) - 1
            losses.append(self._run(index))
        return torch.stack(losses).sum(dim=0)

    def _finish(self) -> bool:
        """Whether the step's gradient is right. One exchange carries all that ranks must know."""
        state, work = self._state, self._work
        is_wrong = state.take_sightings()
        history = state.history.to_dict()
        numbers = is_wrong, history != self._history_before, work.real, work.computed, work.shared
        wrong, changed, real, computed, shared = self._ranks.gather_numbers(*numbers).T
        if changed.any():
            state.history.merge(self._ranks.gather(history))
        if state.checks_any_batch and not wrong.any():
            self._ranks.run(self._dispatcher.check_forced_layout)
        for line in state.notes.take_new():
            when = f"At step {self._trainer.state.global_step + 1}, " if self._has_run else ""
            tell(self._trainer, f"{when}skip_padding: {line}")
        if wrong.any():
            return False
        # The members of a tensor-parallel group have all counted the same batches.
        members = self._trainer.get_tp_size() * self._trainer.get_cp_size()
        paid = np.max(computed + shared) * len(computed)
        self._meter.add_tokens(real.sum() / members, paid / members, shared.sum() / members)
        self._has_run, self._start, self._batches = True, None, []
        return True
