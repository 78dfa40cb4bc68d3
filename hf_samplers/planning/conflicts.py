"""Settings that can't hold together, or not for these rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .settings import Settings
    from .table import CostTable


def check_together(settings: Settings) -> None:
    if settings.strategy == "token_budget" and settings.max_tokens is None:
        raise ValueError(
            "The token_budget strategy needs a budget. Set max_tokens "
            "(max_tokens_per_batch in the training arguments), or choose sortish."
        )
    if settings.strategy != "token_budget" and settings.batch_size is None:
        raise ValueError(f"The {settings.strategy} strategy needs a batch_size.")
    runs_alone = settings.oversize == "alone" and settings.max_row_length
    if settings.stock_batches and (settings.max_tokens or runs_alone):
        wish = "keep a budget" if settings.max_tokens else "run a long row alone"
        raise ValueError(
            f"The random strategy takes rows as they come, so it can't {wish}. "
            "Choose token_budget or balanced."
        )
    if (
        settings.batch_size
        and settings.max_batch_size
        and settings.max_batch_size < settings.batch_size
    ):
        raise ValueError(
            f"max_batch_size={settings.max_batch_size} is below the batch size of "
            f"{settings.batch_size}. Lower the batch size, or leave max_batch_size unset."
        )
    if settings.repeats < 1:
        raise ValueError(
            f"repeats must be at least 1, not {settings.repeats}. "
            "To train on part of the rows, set num_samples."
        )
    if settings.max_shapes:
        _check_shapes(settings)
    if settings.mixes:
        _check_mixture(settings)


def check_table(table: CostTable, settings: Settings, weights: np.ndarray | None) -> None:
    if settings.strategy == "sortish" and settings.drop_last and settings.max_tokens:
        _check_whole_batches(table, settings)
    if settings.max_shapes:
        _check_can_shape(table, weights)


def _check_mixture(settings: Settings) -> None:
    if settings.mixture_shares and settings.mixture_temperature:
        raise ValueError("Set mixture_shares or mixture_temperature, not both.")
    if settings.replacement is not None or settings.repeats != 1:
        raise ValueError(without_mixture("repeats" if settings.repeats != 1 else "replacement"))


def without_mixture(name: str) -> str:
    return (
        f"A mixture decides how often each row is drawn, so it can't be combined with {name}. "
        "Leave that out; num_samples sets the rows in an epoch."
    )


def _check_shapes(settings: Settings) -> None:
    if settings.strategy != "token_budget":
        raise ValueError(
            f"max_shapes needs a budget to choose shapes within, not the {settings.strategy} "
            "strategy. Choose token_budget, or bound the shapes with pad_to_multiple_of."
        )
    conflicts = {
        'a cost of "sum"': settings.cost != "padded",
        "sort_window": settings.sort_window,
        "num_samples": settings.num_samples,
        "replacement": settings.replacement,
        "repeats": settings.repeats != 1,
        "a mixture": settings.mixes,
    }
    for name, is_set in conflicts.items():
        if is_set:
            raise ValueError(_without_shapes(name))


def _without_shapes(name: str) -> str:
    return (
        f"max_shapes can't be combined with {name}: it sorts all the rows of the data set into "
        "padded shapes that every epoch fills exactly. Leave one of them out; "
        "pad_to_multiple_of also bounds the widths."
    )


def _check_whole_batches(table: CostTable, settings: Settings) -> None:
    if table.widest * settings.most_rows > settings.budget:
        raise ValueError(
            f"With drop_last, sortish batches have exactly {settings.batch_size} rows, and "
            f"that many long rows exceed the budget of {settings.budget:.15g}. "
            "Lower the batch size, or choose token_budget."
        )


def _check_can_shape(table: CostTable, weights: np.ndarray | None) -> None:
    if weights is not None:
        raise ValueError(_without_shapes("weights"))
    if table.lengths.dtype.kind == "f":
        raise ValueError(
            "max_shapes needs whole lengths to pad to. Count samples or frames instead of "
            "seconds, and set length_scales to keep the budget's unit."
        )
