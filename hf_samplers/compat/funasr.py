"""FunASR's batch samplers, from its configuration options."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..base.ranks import Ranks
from ..base.validation import check_choice, check_int, check_positive
from ..data import job
from ..data.samplers import PlannedBatchSampler
from ..lengths import read_lengths
from ..planning.position import Position
from ..planning.settings import Settings


def funasr_dataloader_kwargs(dataset: Any, **options: Any) -> dict[str, Any]:
    """`DataLoader` keywords for a data set with `get_source_len(i)`, from FunASR's options.

    Args:
        dataset: Has `get_source_len(i)`, and for `buffer_size` also `get_target_len(i)`.
        **options: `batch_size`, `batch_type` and the others that docs/reference/switching.md
            lists. The rest are ignored, as those configurations carry many.
    """
    given = {name: value for name, value in options.items() if value is not None}
    batch_type = check_choice(
        "batch_type", given.get("batch_type", "example"), ("example", "length", "token")
    )
    if "batch_size" not in given:
        raise ValueError("batch_size is missing: give rows, or with batch_type='length' a budget.")
    by_rows, own_data = batch_type == "example", bool(given.get("rank_split"))
    size = given["batch_size"]
    settings = Settings("sortish", batch_size=size) if by_rows else Settings("token_budget", size)
    num_replicas, rank = (
        (1, 0) if own_data else job.size_and_rank(given.get("num_replicas"), given.get("rank"))
    )
    window = (
        check_int("sort_size", given["sort_size"]) * num_replicas if "sort_size" in given else 1
    )
    lengths, limit = _lengths(dataset, given, settings)
    sampler = (_OwnDataSampler if own_data else PlannedBatchSampler)(
        lengths,
        settings,
        num_replicas=num_replicas,
        rank=rank,
        sort_window=given.get("buffer_size", window),
        max_row_length=limit,
        oversize="error" if limit is None else "drop",
        shuffle=bool(given.get("is_training", True) and given.get("shuffle", True)),
        drop_last=bool(given.get("drop_last")),
        seed=given.get("seed", 0),
        allow_fillers=bool(given.get("allow_fillers")),
    )
    return {
        "batch_sampler": sampler,
        "num_workers": given.get("num_workers", 4),
        "pin_memory": given.get("pin_memory", True),
    }


def _lengths(
    dataset: Any, given: dict[str, Any], settings: Settings
) -> tuple[np.ndarray, float | None]:
    """The lengths to batch by, and a limit that just the rows over `max_token_length` exceed."""
    both = read_lengths(dataset).reshape(len(dataset), -1)
    source, buffered = both[:, 0], "buffer_size" in given
    target = both[:, 1:].sum(axis=1) if buffered else 0
    default = 5000 if buffered else None if settings.max_tokens is None else 2048
    lengths, limit = source + target, given.get("max_token_length", default)
    if limit is None:
        return lengths, None
    scale = 1 if settings.max_tokens else given.get("length_scale_source", 1)
    checked = source / check_positive("length_scale_source", scale) + target
    too_long = checked > check_positive("max_token_length", limit)
    longest = lengths[~too_long].max(initial=1)
    if longest > settings.budget:
        raise ValueError(
            f"A row of length {longest} passes max_token_length={limit} but exceeds the budget "
            f"batch_size={settings.budget:.15g}. Lower max_token_length, or raise batch_size."
        )
    if not too_long.any():
        return lengths, None
    return np.where(too_long, np.maximum(lengths, longest + 1), lengths), float(longest)


class _OwnDataSampler(PlannedBatchSampler):
    """Each rank plans its own rows, in the number of steps that the ranks agree on."""

    own_data = True

    def __init__(self, lengths: Any, settings: Settings, /, **options: Any) -> None:
        super().__init__(lengths, settings, **options)
        self._agree()

    def bind(self, placement: job.Placement, settings: Settings) -> None:
        super().bind(
            replace(placement, num_replicas=1, rank=0), replace(settings, agreed_steps=None)
        )
        self._agree()

    def _agree(self) -> None:
        planner = self.planner
        try:
            steps = planner.steps
        except ValueError:
            steps = 0  # so that every rank raises, and none waits
        all_steps, all_rows = zip(*Ranks.world().gather((steps, planner.draw.count)), strict=True)
        agreed = min(all_steps) if planner.settings.drop_last else max(all_steps)
        self._short = min(all_rows) < agreed * planner.settings.batches_per_step
        if agreed == 0:
            raise ValueError(
                f"drop_last leaves a rank without a step: the ranks hold {list(all_rows)} rows. "
                "Turn drop_last off, or lower batch_size."
            )
        self.replan(replace(planner.settings, agreed_steps=agreed))

    def _needs_fillers(self, position: Position) -> bool:
        return self._short
