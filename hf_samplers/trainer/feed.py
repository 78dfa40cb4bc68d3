"""Hand a loader's steps to Trainer's loop, and note how far it has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from ..loading.loader import StepLoader
from ..loading.step import Step
from ..samplers.rng import GlobalGenerators
from .loss import LossWeighter, as_counted
from .meter import Meter, batch_usage
from .run_state import RunState
from .standins import standing_in
from .trl import BatchCounts


class StepFeed(TrainerCallback):
    """As a callback it runs first, so that the others see the true epoch and position."""

    def __init__(self, run: RunState, weighter: LossWeighter, counts: BatchCounts) -> None:
        self.run, self.weighter, self.meter, self._counts = run, weighter, Meter(), counts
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
        steps = self.run.position.steps_left
        steps = state.max_steps - state.global_step if steps is None else steps
        rest = {
            "train_dataloader": self,
            "steps_in_epoch": steps * self.run.loader.settings.accumulation_steps,
            "num_update_steps_per_epoch": steps,
        }
        return rest if steps else {}

    def go_on_with(self, loader: StepLoader[Any], callbacks: Any, state: Any) -> None:
        """Take the rows that are still due from a loader with other settings."""
        self.run.go_on_with(loader)
        callbacks.train_dataloader = loader.detached()
        state.max_steps = self.run.lay_out(state.global_step)
        for callback in callbacks.callbacks:
            if (bar := getattr(callback, "training_bar", None)) is not None:
                bar.total = state.max_steps

    @contextmanager
    def feeding(self, trainer: Any) -> Iterator[None]:
        """Get around the trainer's own two methods, wherever a subclass has overridden them."""
        self.in_passes = False
        with standing_in(
            trainer,
            get_batch_samples=partial(self._fetch, trainer.get_batch_samples),
            training_step=partial(self.weighter.run, trainer, trainer.training_step),
        ):
            yield

    def _fetch(
        self, get_batch_samples: Callable[..., Any], batches: Any, count: int, device: torch.device
    ) -> Any:
        self.meter.start_step()
        self.step, generators = None, GlobalGenerators.capture(device)
        fetched = get_batch_samples(batches, count, device)
        if self.step is not None:
            self.generators = generators
            self._open(self.step)
        return fetched

    def _open(self, step: Step) -> None:
        loader, world = self.run.loader, self.run.loader.world
        flaw = loader.shapes.broken_budget(step, loader.settings)
        counts = self.weighter.count(step)
        # One collective carries all that the ranks must know of each other.
        lines = world.gather_numbers(flaw is not None, *batch_usage(step, loader.settings), *counts)
        if lines[:, 0].any():
            raise ValueError(next(filter(None, world.gather(flaw))))
        self.meter.add(lines[:, 1].sum(), lines[:, 2].max() * world.size)
        self._counts.add("train", np.sum(lines[:, 3:], axis=0).tolist())
        self.weighter.open(step, lines[:, 3:])
        self.in_passes = True

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.in_passes = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.step is not None
        self.meter.end_step()
        self.run.move_to(self.step.end)
        self.generators, state.epoch = None, self.run.epochs_done(state.max_steps)
