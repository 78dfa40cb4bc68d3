"""From training arguments to the planner's settings."""

import math
from typing import Any

from ...data.streaming.stream import NEED_A_TABLE
from ...planning.settings import MAX_LENGTH, Settings
from .fields import is_set, option

# Training arguments that are sampler keywords under another name, or the same.
_KEYWORDS = {
    "max_batch_size": "max_batch_size",
    "max_shapes": "max_shapes",
    "length_scales": "length_scales",
    "length_tolerance": "length_tolerance",
    "sort_window": "sort_window",
    "max_row_length": "max_row_length",
    "oversize": "oversize",
    "batch_cost": "cost",
    "quadratic_length": "quadratic_length",
    "rows_per_epoch": "num_samples",
    "sample_with_replacement": "replacement",
    "row_repeats": "repeats",
    "mixture_shares": "mixture_shares",
    "mixture_temperature": "mixture_temperature",
}


_DRAWS = [
    "weight_column",
    "mixture_column",
    *(name for name in _KEYWORDS if _KEYWORDS[name] in NEED_A_TABLE),
]


def strategy_of(args: Any) -> str | None:
    """None is the default: the stock Trainer's steps, balanced where that is exact."""
    if option(args, "batching_strategy") is not None:
        return str(args.batching_strategy)
    if option(args, "max_tokens_per_batch") is not None:
        return "token_budget"
    if args.train_sampling_strategy == "batch_rebalance":
        return "balanced"
    groups = any(is_set(args, name) for name in ("sort_window", "length_tolerance"))
    runs_alone = option(args, "oversize") == "alone" and is_set(args, "max_row_length")
    if groups or runs_alone or args.train_sampling_strategy == "group_by_length":
        return "sortish"
    return None


def finds_budget(args: Any) -> bool:
    return bool(option(args, "max_tokens_per_batch") == "auto")


def asks_for_lengths(args: Any) -> bool:
    return any(is_set(args, name) for name in (*_DRAWS, "max_row_length", "length_columns"))


def chooses_rows(args: Any) -> bool:
    """Whether an option asks for other steps than the stock Trainer's."""
    named = option(args, "batching_strategy") not in (None, "random")
    others = (*_DRAWS, "max_tokens_per_batch", "max_row_length", "sort_window", "length_tolerance")
    return named or any(is_set(args, name) for name in others)


def accumulation_for(args: Any, ranks: int) -> int:
    return math.ceil(args.tokens_per_step / (args.max_tokens_per_batch * ranks) - 1e-9)


def sampler_keywords(args: Any) -> dict[str, Any]:
    """The keywords that the arguments set, leaving out those at their defaults."""
    keywords = {
        keyword: option(args, name) for name, keyword in _KEYWORDS.items() if is_set(args, name)
    }
    return {
        **keywords,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "shuffle": args.train_sampling_strategy != "sequential",
        "drop_last": args.dataloader_drop_last,
    }


def needing_a_table(args: Any) -> list[str]:
    """The options in use that need all rows at once."""
    in_use = {
        "The balanced strategy": strategy_of(args) == "balanced",
        'max_tokens_per_batch="auto"': finds_budget(args),
        **{name: is_set(args, name) for name in _DRAWS},
    }
    return [name for name in in_use if in_use[name]]


def training_settings(args: Any) -> Settings:
    """Raises for values out of range and for settings that contradict each other."""
    strategy = strategy_of(args) or "random"
    rows = None if strategy == "token_budget" else args.per_device_train_batch_size
    budget = option(args, "max_tokens_per_batch")
    if finds_budget(args):
        if strategy != "token_budget":
            raise ValueError('max_tokens_per_batch="auto" needs the token_budget strategy.')
        budget = MAX_LENGTH  # until the search has run
    return Settings(strategy, budget, rows, **sampler_keywords(args))


def evaluation_budget(args: Any) -> float | None:
    inherited = None if finds_budget(args) else option(args, "max_tokens_per_batch")
    budget: float | None = option(args, "eval_max_tokens_per_batch") or inherited
    return budget


def evaluation_settings(args: Any, was_lowered: bool) -> Settings:
    """A budget that `was_lowered` after running out of memory may have fallen below a row."""
    training, budget = training_settings(args), evaluation_budget(args)
    rows = min(args.per_device_eval_batch_size, training.max_batch_size or math.inf)
    if training.stock_batches and not budget:
        return Settings("random", batch_size=int(rows), seed=training.seed, shuffle=False)
    kept = (
        "max_shapes",
        "max_batch_size",
        "length_scales",
        "max_row_length",
        "cost",
        "quadratic_length",
        "seed",
    )
    return Settings(
        "token_budget" if budget else "sortish",
        budget,
        None if budget else int(rows),
        shuffle=False,
        # A dropped row would leave a gap among the predictions.
        oversize="error" if training.oversize == "error" and not was_lowered else "alone",
        **{name: getattr(training, name) for name in kept if budget or name != "max_shapes"},
    )
