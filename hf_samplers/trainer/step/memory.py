"""Running out of memory: go on with smaller batches, or say which batch it was."""

import warnings
from typing import Any

import torch

from ...base.dry_runs.dry_run import is_out_of_memory
from ...batch import tensor_in
from ...data.loader import StepLoader
from ...planning import advice
from ..config.fields import option
from ..config.options import finds_budget
from .feed import StepFeed

_SIZES = ("max_tokens_per_batch", "per_device_train_batch_size", "gradient_accumulation_steps")


class _NoRetryError(torch.OutOfMemoryError):
    """Trainer's own retry would start the run over. It looks for phrases that these errors lack."""


class MemoryGuard:
    """Lowers the sizes in the training arguments, and remembers those that were asked for."""

    def __init__(self) -> None:
        self._asked: list[Any] | None = None
        self._lowered: list[Any] | None = None
        self.has_lowered = False

    def notes(self, args: Any) -> dict[str, Any]:
        return {"asked_sizes": self._asked, "sizes": _sizes(args)}

    def adopt(self, args: Any, notes: dict[str, Any]) -> None:
        """Don't run out of memory again to find what a checkpoint already knows."""
        if finds_budget(args) and (found := notes.get("sizes", [None])[0]):
            args.max_tokens_per_batch = found
        if self._lowered != _sizes(args):  # the user, or a search, has asked for others since
            self._asked = None
        if can_lower(args) and notes.get("asked_sizes") == _sizes(args):
            self._set(args, dict(zip(_SIZES, notes["sizes"], strict=True)))

    def _set(self, args: Any, sizes: dict[str, Any]) -> None:
        self._asked = self._asked or _sizes(args)
        budget = sizes.get("max_tokens_per_batch")
        if budget and option(args, "eval_max_tokens_per_batch"):
            args.eval_max_tokens_per_batch *= budget / args.max_tokens_per_batch
        self.has_lowered = True
        for name, size in sizes.items():
            if size is not None:
                setattr(args, name, size)
        self._lowered = _sizes(args)

    def lower(self, args: Any, feed: StepFeed, error: RuntimeError) -> None:
        """Set smaller sizes for the step that failed to run again with, or raise."""
        if not is_out_of_memory(error) or not (feed.in_passes or args.auto_find_batch_size):
            raise error
        if not feed.in_passes:
            if feed.run.loader.settings.stock_batches:
                raise error  # for Trainer's own retry, as without us
            raise _NoRetryError(
                "Memory ran out in an evaluation, a save or the optimizer, where "
                "auto_find_batch_size can't help. For an evaluation, set a lower "
                "eval_max_tokens_per_batch. Then resume from the last checkpoint."
            ) from error
        if can_lower(args) and not feed.can_split_batches():
            raise error  # Trainer's own retry starts over with smaller steps
        smaller = feed.run.loader.smaller() if can_lower(args) else None
        if smaller is None:
            raise _NoRetryError(_describe_failed_batch(args, feed)) from error
        sizes = advice.sizes(smaller)
        self._set(args, sizes)
        warnings.warn(
            f"Out of memory. Going on with {advice.format_arguments(sizes)}.", stacklevel=2
        )

    def lower_evaluation(self, args: Any, loader: StepLoader[Any], error: RuntimeError) -> None:
        """Halve an evaluation's budget for it to run again with, or raise."""
        # Metrics that are computed batch by batch have already counted some rows.
        can_repeat = can_lower(args) and is_out_of_memory(error) and not args.batch_eval_metrics
        before = loader.settings.max_tokens
        if not (can_repeat and before):
            raise error
        loader.lower_budget(before / 2)
        if loader.settings.budget >= before:
            raise error
        args.eval_max_tokens_per_batch, self.has_lowered = loader.settings.budget, True
        warnings.warn(
            f"Out of memory. Going on with eval_max_tokens_per_batch={loader.settings.budget:g}.",
            stacklevel=2,
        )


def can_lower(args: Any) -> bool:
    return bool(args.auto_find_batch_size and args.world_size == 1 and not args.deepspeed_plugin)


def _sizes(args: Any) -> list[Any]:
    return [getattr(args, name, None) for name in _SIZES]


def _describe_failed_batch(args: Any, feed: StepFeed) -> str:
    loader, weighter = feed.run.loader, feed.weighter
    assert weighter is not None and weighter.batch is not None
    batch = weighter.batch
    lengths, ids = batch.lengths, tensor_in(batch.inputs, "input_ids")
    if not loader.has_lengths and ids is not None:
        lengths = lengths * ids.shape[-1]
    longest = " + ".join(f"{length:g}" for length in lengths.max(axis=0))
    size = "max_tokens_per_batch" if loader.settings.max_tokens else "per_device_train_batch_size"
    remedy = (
        f"Lowering {size} and resuming from the last checkpoint is safe: no row is lost or "
        "repeated. Raise gradient_accumulation_steps to keep the step's size."
    )
    if loader.steps_per_epoch is None:
        remedy = f"Lower {size}, and start the stream's pass afresh (ignore_data_skip=True)."
    elif len(lengths) == 1:
        remedy = 'That is a single row: truncate it, or set max_row_length with oversize="drop".'
    return (
        f"Rank {args.process_index} ran out of memory on a batch of "
        f"{len(lengths)} rows × {longest}. {remedy}"
    )
