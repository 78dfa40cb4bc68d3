"""Every setting that shapes a plan, checked once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from ..base.validation import (
    check_bool,
    check_choice,
    check_cost,
    check_int,
    check_positive,
    check_scales,
    check_shares,
)

STRATEGIES = ("token_budget", "sortish", "balanced", "random")
MAX_ROWS = 2**31 - 1  # row numbers are 32-bit
MAX_LENGTH = 10**15  # whole numbers up to here are exact as floats
MAX_BATCHES_PER_STEP = 2**20
# From the training benchmark in docs/reference/performance.md: four length strata in a step
# train like random shuffling, and fewer don't.
STRATA_NEEDED = 4
# Saved states name one of these. A change to any plan needs a new version, and the old one kept.
# Version 2 has whole batches under drop_last, no step of fillers, and quick ways for large plans.
PLANNER_VERSION = 2

# Each check raises for a wrong value, and returns a right one as plain Python.
_CHECKS: list[tuple[Callable[[str, Any], Any], list[str]]] = [
    (partial(check_choice, choices=STRATEGIES), ["strategy"]),
    (partial(check_choice, choices=("error", "drop", "alone")), ["oversize"]),
    (check_bool, ["shuffle", "drop_last", "stock_tail", "replacement"]),
    (check_int, ["pad_to_multiple_of", "sort_window"]),
    (partial(check_int, least=0), ["seed"]),
    (partial(check_int, most=MAX_BATCHES_PER_STEP), ["num_replicas", "accumulation_steps"]),
    (partial(check_int, most=MAX_ROWS), ["batch_size", "max_batch_size", "num_samples"]),
    (partial(check_int, most=MAX_ROWS), ["max_shapes", "agreed_steps"]),
    (check_positive, ["max_tokens", "max_row_length", "quadratic_length"]),
    (check_positive, ["repeats", "mixture_temperature"]),
    (partial(check_positive, or_zero=True), ["length_tolerance"]),
    (check_cost, ["cost"]),
    (check_scales, ["length_scales"]),
    (check_shares, ["mixture_shares"]),
]


@dataclass(frozen=True)
class Settings:
    """The fields are the samplers' keywords. They hold plain values, so they go into JSON."""

    strategy: str
    max_tokens: float | None = None
    batch_size: int | None = None
    max_batch_size: int | None = None
    num_replicas: int = 1
    accumulation_steps: int = 1
    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False
    length_scales: tuple[float, ...] | None = None
    length_tolerance: float = 0.01
    sort_window: int | None = None
    max_row_length: float | None = None
    oversize: str = "error"
    pad_to_multiple_of: int = 1
    cost: str | tuple[str, ...] = "padded"  # a tuple only if the columns differ
    quadratic_length: float | None = None
    num_samples: int | None = None
    replacement: bool | None = None
    repeats: float = 1.0
    max_shapes: int | None = None
    # Given as a dict, and kept as pairs of a source's name and its share, in the names' order.
    mixture_shares: Any = None
    mixture_temperature: float | None = None
    # Steps in an epoch, where ranks that hold different data have agreed on them.
    agreed_steps: int | None = None
    # Whether balanced ends an epoch as random does: with only as many rounds as the rows need.
    stock_tail: bool = False
    # Older only while an epoch or a pass that an older release began is finished.
    planner: int = field(default=PLANNER_VERSION, compare=False)

    def __post_init__(self) -> None:
        for check, names in _CHECKS:
            for name in names:
                value = getattr(self, name)
                # None is allowed where it is the default.
                if value is not None or getattr(Settings, name, ...) is not None:
                    object.__setattr__(self, name, check(name, value))
        _check_strategy(self)
        if self.max_shapes:
            _check_shapes(self)
        if self.mixes:
            _check_mixture(self)
        if self.repeats < 1:
            raise ValueError(
                f"repeats must be at least 1, not {self.repeats}. "
                "To train on part of the rows, set num_samples."
            )
        if self.batches_per_step > MAX_BATCHES_PER_STEP:
            raise ValueError(
                f"num_replicas × accumulation_steps is {self.batches_per_step:,}; "
                f"the limit is {MAX_BATCHES_PER_STEP:,}. Lower the accumulation."
            )

    @classmethod
    def from_saved(cls, content: Mapping[str, Any]) -> "Settings":
        """From a part of a state, which may hold other keys too."""
        return cls(**{own.name: content[own.name] for own in fields(cls) if own.name in content})

    @property
    def batches_per_step(self) -> int:
        return self.num_replicas * self.accumulation_steps

    @property
    def strata(self) -> int:
        """How many stretches of the length range one step draws from."""
        return self.accumulation_steps if self.strategy == "sortish" else self.batches_per_step

    @property
    def rows_per_step(self) -> int:
        """For the strategies that have a batch size."""
        assert self.batch_size is not None
        return self.batch_size * self.batches_per_step

    def cost_of(self, column: int) -> str:
        """Whether the length column with this number is "padded", or counts by its "sum"."""
        return self.cost if isinstance(self.cost, str) else self.cost[column]

    @property
    def costs_differ(self) -> bool:
        """Whether some length columns are padded and others add up."""
        return not isinstance(self.cost, str)

    @property
    def mixes(self) -> bool:
        """Whether an epoch is a mixture of sources."""
        return self.mixture_shares is not None or self.mixture_temperature is not None

    @property
    def stock_batches(self) -> bool:
        """Whether batches take the rows as they come, like the stock Trainer's, without lengths."""
        return self.strategy == "random"

    @property
    def stock_steps(self) -> bool:
        """Whether these are the default's steps: the stock Trainer's, balanced or not."""
        return self.stock_batches or self.stock_tail

    @property
    def keeps_order(self) -> bool:
        """Whether each step simply takes the next rows, as the stock Trainer's does."""
        return self.strategy in ("random", "balanced")

    @property
    def tail_batches(self) -> int:
        """The last step of an epoch has a multiple of this many batches."""
        by_rounds = self.keeps_order and self.stock_steps
        return self.num_replicas if by_rounds else self.batches_per_step

    @property
    def tail_rows(self) -> int:
        """The rows that fill `tail_batches`, for the strategies that have a batch size."""
        return self.rows_per_step // self.batches_per_step * self.tail_batches

    @property
    def budget(self) -> float:
        return self.max_tokens or math.inf

    @property
    def most_rows(self) -> int:
        """The most rows that one batch may hold."""
        limit = self.batch_size if self.strategy in ("sortish", "random") else self.max_batch_size
        return limit or MAX_ROWS

    def as_stock_steps(self, balanced_by: str | None) -> "Settings":
        """The stock Trainer's steps: in its own batches, or balanced over the ranks by a cost."""
        if balanced_by is None:
            return replace(
                self, strategy="random", max_batch_size=None, cost="padded", stock_tail=False
            )
        most = self.batch_size
        return replace(
            self, strategy="balanced", max_batch_size=most, cost=balanced_by, stock_tail=True
        )

    def same_steps(self, other: "Settings") -> bool:
        """Whether both put the same rows in each step, however they spread them over ranks."""
        if self.keeps_order and other.keeps_order:
            return _what_fills_steps(self) == _what_fills_steps(other)
        if self.strategy == "sortish" or self.batches_per_step != other.batches_per_step:
            return self == other
        ranks, accumulation = other.num_replicas, other.accumulation_steps
        return replace(self, num_replicas=ranks, accumulation_steps=accumulation) == other

    def differences(self, other: "Settings") -> list[str]:
        return [
            f"{name} {value} → {getattr(other, name)}"
            for name, value in vars(self).items()
            if value != getattr(other, name) and name != "planner"
        ]


def _what_fills_steps(settings: Settings) -> list[Any]:
    """What decides the rows of each step, under the strategies that keep the order."""
    names = ["rows_per_step", "seed", "shuffle", "num_samples", "replacement", "repeats"]
    if settings.mixes:
        names += ["mixture_shares", "mixture_temperature", "length_scales"]
    if settings.drop_last:
        names += ["tail_rows"]
    if settings.oversize == "drop":
        names += ["max_tokens", "max_row_length", "length_scales"]
    if settings.oversize == "drop" and settings.max_tokens:
        names += ["pad_to_multiple_of", "quadratic_length"]
    return [(name, getattr(settings, name)) for name in names]


def _check_strategy(settings: Settings) -> None:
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
    if settings.max_batch_size and settings.max_batch_size < (settings.batch_size or 0):
        raise ValueError(
            f"max_batch_size={settings.max_batch_size} is below the batch size of "
            f"{settings.batch_size}. Lower the batch size, or leave max_batch_size unset."
        )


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
            raise ValueError(without_shapes(name))


def without_shapes(name: str) -> str:
    return (
        f"max_shapes can't be combined with {name}: it sorts all the rows of the data set into "
        "padded shapes that every epoch fills exactly. Leave one of them out; "
        "pad_to_multiple_of also bounds the widths."
    )
