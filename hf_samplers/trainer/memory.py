"""Running out of memory: go on with smaller batches, or say which batch it was."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import release_memory
from accelerate.utils.memory import should_reduce_batch_size

from ..loading.tables import TableLoader
from ..planning import advice
from ..planning.settings import Settings
from .resuming import ResumingMixin

_SIZES = ("max_tokens_per_batch", "per_device_train_batch_size", "gradient_accumulation_steps")


class _NoRetryError(torch.OutOfMemoryError):
    """Worded so that Trainer's own retry, which would start the run over, lets it through."""


class MemoryMixin(ResumingMixin):
    _asked_sizes: list[Any] | None = None  # before they were lowered
    _in_passes = False  # forward or backward, when a step can still be undone

    def _sizes(self) -> list[Any]:
        return [getattr(self.args, name, None) for name in _SIZES]

    def _set_sizes(self, sizes: dict[str, Any]) -> None:
        self._asked_sizes = self._asked_sizes or self._sizes()
        for name, size in sizes.items():
            if size is not None:
                setattr(self.args, name, size)

    def _asked_budget(self) -> float | None:
        return self._asked_sizes[0] if self._asked_sizes else super()._asked_budget()

    def _run_record(self) -> dict[str, Any]:
        return {**super()._run_record(), "asked_sizes": self._asked_sizes, "sizes": self._sizes()}

    def _adopt_lowered_sizes(self) -> None:
        """Don't run out of memory again to find what the checkpoint already knows."""
        run = self._saved_run()
        if self._can_lower() and run is not None and run["asked_sizes"] == self._sizes():
            self._set_sizes(dict(zip(_SIZES, run["sizes"], strict=True)))

    def _can_lower(self) -> bool:
        alone = self.accelerator.num_processes == 1 and not self.is_deepspeed_enabled
        return bool(self.args.auto_find_batch_size and alone)

    def _begin_step(self) -> None:
        super()._begin_step()
        self._in_passes = True
        if self._can_lower():
            self._loss_before_step = self._tr_loss.clone()

    def _run_epoch(self, **kwargs: Any) -> None:
        while True:
            self._in_passes = False
            try:
                return super()._run_epoch(**kwargs)
            except RuntimeError as error:
                if not (
                    isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)
                ):
                    raise
                if not self._in_passes:
                    if not self.args.auto_find_batch_size:
                        raise
                    raise _NoRetryError(
                        "Memory ran out in an evaluation, a save or the optimizer, where "
                        "auto_find_batch_size can't help. For an evaluation, set a lower "
                        "eval_max_tokens_per_batch. Then resume from the last checkpoint."
                    ) from error
                smaller = self._smaller() if self._can_lower() else None
                if smaller is None:
                    raise _NoRetryError(self._describe_failed_batch()) from error
            # Outside the handler, the failed pass's tensors are no longer held by its traceback.
            self._go_on_with(smaller, kwargs["model"])
            kwargs["resume_from_checkpoint"] = None

    def _describe_failed_batch(self) -> str:
        lengths = self._loader._step[self._substep].lengths
        longest = " + ".join(f"{length:g}" for length in lengths.max(axis=0))
        size = (
            "max_tokens_per_batch"
            if self._loader._settings.max_tokens
            else "per_device_train_batch_size"
        )
        remedy = (
            f"Lowering {size} and resuming from the last checkpoint is safe: no row is lost or "
            "repeated. Raise gradient_accumulation_steps to keep the step's size."
        )
        if not isinstance(self._loader, TableLoader):
            remedy = f"Lower {size}, and start the stream's pass afresh (ignore_data_skip=True)."
        elif len(lengths) == 1:
            remedy = (
                'That is a single row: truncate it, or set max_row_length with oversize="drop".'
            )
        return (
            f"Rank {self.args.process_index} ran out of memory on a batch of "
            f"{len(lengths)} rows × {longest}. {remedy}"
        )

    def _smaller(self) -> Settings | None:
        if not isinstance(self._loader, TableLoader):
            return None
        settings = self._loader._settings
        if settings.batch_size is not None:
            return advice.with_fewer_rows(settings, settings.batch_size // 2)
        budget = max(settings.budget / 2, advice.longest_cost(self._loader._cursor.planner.table))
        if budget >= settings.budget:
            return None
        accumulation = round(settings.accumulation_steps * settings.budget / budget)
        return replace(settings, max_tokens=budget, accumulation_steps=accumulation)

    def _go_on_with(self, smaller: Settings, model: Any) -> None:
        """Undo the failed step, and plan the rows that are still due."""
        assert self._position is not None
        model.zero_grad()
        release_memory()
        self._tr_loss.copy_(self._loss_before_step)
        sizes = advice.sizes(smaller)
        self._set_sizes(sizes)
        warnings.warn(f"Out of memory. Going on with {advice.spelled(sizes)}.", stacklevel=2)
        self._use(self.get_train_dataloader())
        self._loader.load_state_dict(self._position)
        self._show_loader_to_callbacks()
        self.state.max_steps = self._lay_out(self.state.global_step)
        self._pace_scheduler()
        for callback in self.callback_handler.callbacks:
            if (bar := getattr(callback, "training_bar", None)) is not None:
                bar.total = self.state.max_steps

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, *others = super().set_initial_training_values(args, dataloader)
        if self._can_lower() and args.max_steps > 0 and isinstance(dataloader, TableLoader):
            epochs *= 2  # smaller batches can make an epoch fewer steps, and max_steps ends the run
        return (epochs, *others)
