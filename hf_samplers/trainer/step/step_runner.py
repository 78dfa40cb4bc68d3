"""Run the batches of a training step with their padding skipped, and count what they computed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import Trainer

from ...base.overrides import overriding
from ...base.ranks import Ranks
from ...padding.host import HostCopies
from ...padding.intercept.dispatch import Dispatcher
from ...padding.outputs.origins import settle
from ...padding.run.skip_state import Work
from ..config.own_code import has_tested_loss
from ..logs.meter import Meter, padded_work
from ..logs.savings import SavingsLog
from .feed import StepFeed
from .lookahead import Lookahead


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
        self._size = self._done = 0  # batches of the step
        self._has_run = False
        self.history_before: dict[str, Any] = {}  # while a step runs
        self._state.has_tested_loss = has_tested_loss(trainer)
        self._lookahead = Lookahead(trainer, dispatcher)
        self.log = SavingsLog(trainer, self._state, feed.run.loader.settings if feed else None)

    @contextmanager
    def running(self) -> Iterator[None]:
        trainer = self._trainer
        fetch, self._training_step = trainer.get_batch_samples, trainer.training_step
        if self._feed is not None:
            fetch = self._feed.around_fetch(fetch, self._lookahead.order)
        methods = {"get_batch_samples": partial(self._fetch, fetch), "training_step": self._train}
        with ExitStack() as stack:
            stack.enter_context(overriding(trainer, **methods))
            if trainer.is_deepspeed_enabled:  # which updates the weights inside `training_step`
                engine = trainer.model_wrapped
                stack.enter_context(overriding(engine, step=partial(_settled, engine.step)))
            yield

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, state = self._trainer, self._state
        self._meter.start_step()
        if self._feed is not None:
            self._feed.run.loader.shapes.skips_padding = self._dispatcher.skips_through_head
        before = state.history.to_dict()
        samples, items = fetch(*args, **kwargs)
        self._size, self._done, self._work = len(samples), 0, Work()
        step = trainer.state.global_step
        state.period = (step + 1).bit_length()
        state.horizon = len(samples) * (min(2**state.period - 1, trainer.state.max_steps) - step)
        state.checks_any_batch = not self._has_run and state.options.is_named
        self.history_before = before if samples else {}
        feed = self._feed
        self._lookahead.begin_step(
            samples, [feed and feed.batch(n).inputs for n in range(self._size)]
        )
        return samples, items

    def _train(self, model: nn.Module, inputs: Any, *rest: Any) -> torch.Tensor:
        state, feed, index = self._state, self._feed, self._done
        batch = feed.batch(index) if feed else None
        state.host, state.work = HostCopies(batch and batch.inputs, inputs), Work()
        with overriding(self._dispatcher, is_active=True), self._lookahead.running(index):
            if feed is None:
                loss = self._training_step(model, inputs, *rest)
            else:
                arguments = self._trainer, self._training_step, model, inputs, *rest
                loss = feed.weighter.run(index, *arguments)
        settle()
        state.commit()
        work, state.host = state.work, HostCopies()
        if not (work.is_complete and work.computed):
            work = feed.padded_work(index) if feed else padded_work(inputs) or Work()
        self._work.add(work, is_filler=bool(batch and batch.is_filler))
        self._done += 1
        if self._done == self._size:
            self._finish()
        return loss

    def _finish(self) -> None:
        """One exchange carries all that the ranks must know."""
        state, work, history = self._state, self._work, self._state.history
        numbers = (
            history.to_dict() != self.history_before | {"credit": history.credit},
            history.credit,
        )
        numbers += work.real, work.computed, work.shared, work.padded  # type: ignore[assignment]
        changed, credit, real, computed, shared, padded = self._ranks.gather_numbers(*numbers).T
        history.credit = float(credit.mean())
        if changed.any():
            history.merge(self._ranks.gather(history.to_dict()))
        if state.checks_any_batch:
            self._ranks.run(self._dispatcher.check_forced_layout)
        # The members of a tensor-parallel group have all counted the same batches.
        members = self._trainer.get_tp_size() * self._trainer.get_cp_size()
        paid = np.max(computed + shared) * len(computed)
        self._meter.add_tokens(real.sum() / members, paid / members, shared.sum() / members)
        self.log.after_step(*(one.sum() / members for one in (real, computed, padded)))
        self._has_run, self.history_before = True, {}


def _settled(update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    settle()
    return update(*args, **kwargs)
