"""Hand a loader's steps to Trainer's loop, and note how far it has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback

from ..base.overrides import overriding
from ..base.rng import GlobalGenerators
from ..data.loader import StepLoader
from ..data.step import Step
from .hooks import overrides
from .loss import as_counted
from .meter import Meter, batch_usage
from .run_state import RunState
from .startup import Startup
from .trl import BatchCounts


class StepFeed(TrainerCallback):
    """As a callback it runs first, so that the others see the true epoch and position."""

    def __init__(self, run: RunState, startup: Startup, counts: BatchCounts) -> None:
        self.run, self.startup, self.meter, self._counts = run, startup, Meter(), counts
        self.step: Step | None = None  # the one that runs
        self.generators: GlobalGenerators | None = None  # as they were before it
        self.in_passes = False  # forward or backward, when the step can still be undone

    def __iter__(self) -> Iterator[Any]:
        loader = self.run.loader
        for step in loader.steps(self.run.position):
            self.step = step
            for batch in step.batches:
                yield as_counted(batch, loader.on_device(batch.inputs))

    def rest_of_epoch(self, state: Any) -> dict[str, Any]:
        """Keywords for Trainer's `_run_epoch`. None are left when the epoch is finished."""
        loader, steps = self.run.loader, self.run.position.steps_left
        steps = state.max_steps - state.global_step if steps is None else steps
        rest = {
            "train_dataloader": self,
            "steps_in_epoch": loader.batches_left or steps * loader.settings.accumulation_steps,
            "num_update_steps_per_epoch": steps,
        }
        return rest if steps else {}

    def go_on_with(self, loader: StepLoader[Any], callbacks: Any, state: Any) -> None:
        """Take the rows that are still due from a loader with other settings."""
        self.run.go_on_with(loader)
        self.startup.settle(loader)
        callbacks.train_dataloader = loader.detached()
        state.max_steps = self.run.lay_out(state.global_step)
        for callback in callbacks.callbacks:
            if (bar := getattr(callback, "training_bar", None)) is not None:
                bar.total = state.max_steps

    @contextmanager
    def feeding(self, trainer: Any) -> Iterator[None]:
        """Get around the trainer's own two methods, wherever a subclass has overridden them."""
        self.in_passes, may_change = False, overrides(trainer, "get_batch_samples")
        with overriding(
            trainer,
            get_batch_samples=partial(self._fetch, trainer.get_batch_samples, may_change),
            training_step=partial(self._train, trainer, trainer.training_step),
        ):
            yield

    def _fetch(
        self, fetch: Callable[..., Any], may_change: bool, batches: Any, count: int, device: Any
    ) -> Any:
        self.meter.start_step()
        self.step, generators = None, GlobalGenerators.capture(device)
        samples, items = fetch(batches, count, device)
        if self.step is not None:
            self.generators = generators
            self._open(self.step, _as_returned(self.step, samples) if may_change else self.step)
        return samples, items

    def _open(self, planned: Step, step: Step) -> None:
        loader, world, startup = self.run.loader, self.run.loader.world, self.startup
        if startup.weighter is None:
            startup.settle(loader)
        assert startup.weighter is not None
        flaw = loader.shapes.broken_budget(planned, loader.settings)
        usage = batch_usage(planned, loader, startup.skipper)
        rows = sum(len(batch.ids) for batch in planned.batches)
        # One collective carries all that the ranks must know of each other.
        lines = world.gather_numbers(flaw is not None, *usage, rows, *startup.weighter.count(step))
        (flaws, real, paid, all_rows), counts = lines.T[:4], lines[:, 4:]
        if flaws.any():
            raise ValueError(next(filter(None, world.gather(flaw))))
        self.meter.add(real.sum(), paid.max() * world.size, all_rows.sum(), bool(counts.any()))
        self._counts.add("train", np.sum(counts, axis=0).tolist())
        startup.weighter.open(step, counts)
        self._hosted, self.in_passes = iter(step.batches), True

    def _train(self, trainer: Trainer, step: Any, model: Any, inputs: Any, *rest: Any) -> Any:
        assert self.startup.weighter is not None
        if self.startup.skipper is not None:
            self.startup.skipper.expect(next(self._hosted).inputs, inputs)
        loss: torch.Tensor = self.startup.weighter.run(trainer, step, model, inputs, *rest)
        return loss

    @property
    def loss_so_far(self) -> Any:
        return self.startup.weighter.loss_so_far if self.startup.weighter else 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.in_passes = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.step is not None
        self.meter.end_step()
        self.run.move_to(self.step.end)
        self.generators, state.epoch = None, self.run.epochs_done(state.max_steps)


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
