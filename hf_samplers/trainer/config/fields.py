"""Our options, with their defaults and their help."""

from dataclasses import dataclass, field, fields
from typing import Any

from ...loss.counts import LOSS_UNITS
from ...padding.run.skip_state import LAYOUTS
from ...planning.settings import STRATEGIES


def _option(default: Any, text: str, choices: Any = None) -> Any:
    return field(
        default=default, metadata={"help": text, **({"choices": choices} if choices else {})}
    )


@dataclass
class Options:
    batching_strategy: str | None = _option(
        None,
        "How rows become batches; random is the stock batches. Unset: token_budget if a budget is "
        "set, else a resumed checkpoint's, else the stock steps, balanced over the ranks.",
        STRATEGIES,
    )
    skip_padding: str = _option(
        "auto",
        "How the model runs without its padding: flat, as one packed sequence; in groups of like "
        "length; or off. auto takes the first that passes the checks on real batches. Naming a "
        "layout vouches that your code inside the backbone treats all positions alike.",
        LAYOUTS,
    )
    padding_group_cost: float | None = _option(
        None,
        "What one more group costs in the groups layout, in tokens. Unset: 64 on the CPU, and 2048 "
        "on an accelerator.",
    )
    max_shapes: int | None = _option(
        None,
        "With a budget: pad batches to at most this many shapes, for torch.compile and for kernels "
        "that plan each shape. Turns skip_padding off.",
    )
    max_tokens_per_batch: float | str | None = _option(
        None,
        "The budget: the most that one rank's batch may cost, padding included, in the unit of the "
        "lengths (tokens, frames or seconds). token_budget ignores per_device_train_batch_size. "
        "auto finds the largest that fits in memory.",
    )
    eval_max_tokens_per_batch: float | None = _option(
        None,
        "The budget for evaluate and predict, in tokens or the lengths' unit. Unset: the training "
        "budget, or without one per_device_eval_batch_size rows.",
    )
    tokens_per_step: float | None = _option(
        None,
        "Tokens in one optimizer step over all ranks, padding included. Derives "
        "gradient_accumulation_steps from the budget and the number of ranks.",
    )
    max_batch_size: int | None = _option(None, "The most rows in a batch.")
    length_columns: list[str] | None = _option(
        None,
        "Columns that are padded separately: numbers, or lists whose length in tokens or frames "
        "counts. Unset: length_column_name if it is there, else the model's input.",
    )
    length_scales: list[float] | None = _option(
        None, "A factor per length column that brings it to the budget's unit, as frames to tokens."
    )
    length_tolerance: float = _option(
        0.01,
        "Lengths within this fraction count as equal. More gives rows new batch-mates more often, "
        "and pads more.",
    )
    sort_window: int | None = _option(
        None,
        "Regroup rows only within windows of this many rows; 1 means no sorting. Unset: the whole "
        "data set, or 4096 rows of a stream.",
    )
    max_row_length: float | None = _option(
        None, "A row longer than this, in tokens or the lengths' unit, is oversize."
    )
    oversize: str = _option(
        "error",
        "What to do with rows over the budget or max_row_length: raise, drop them, or run each "
        "alone. Evaluation never drops a row.",
        ("error", "drop", "alone"),
    )
    batch_cost: list[str] | None = _option(
        None,
        "padded: a batch costs rows × longest row, in tokens. sum: its real tokens, for a model "
        "that skips its padding. Or one of these for each length column. Unset: sum for a "
        "padding-free collator, else padded.",
        ("padded", "sum"),
    )
    quadratic_length: float | None = _option(
        None,
        "With this set to q tokens, a row of length L costs L + L²/q, to allow for attention.",
    )
    weight_column: str | None = _option(
        None, "A column of numbers. Rows are drawn in proportion to them."
    )
    mixture_column: str | None = _option(
        None, "A column that names each row's source, for a mixture by tokens."
    )
    mixture_shares: dict | str | None = _option(
        None, "Each source's relative share of an epoch's tokens, as a dict or as JSON."
    )
    mixture_temperature: float | None = _option(
        None, "Instead of shares: with T, a source's share goes with its tokens to the power 1/T."
    )
    rows_per_epoch: int | None = _option(
        None, "Rows that an epoch draws. Unset: as many as there are."
    )
    sample_with_replacement: bool | None = _option(
        None,
        "Whether a row can be drawn twice in an epoch. Unset: yes with weights, or when "
        "rows_per_epoch exceeds the rows.",
    )
    row_repeats: float = _option(
        1.0, "Copies of each drawn row in an epoch, for repeated augmentation. Fractions work."
    )
    loss_unit: str = _option(
        "auto",
        "What the loss averages over: rows or tokens; sum if it adds up; none to leave it "
        "unweighted. auto tries a library's loss in dry runs, and your own only under a budget.",
        LOSS_UNITS,
    )
    max_tokens_per_pass: float | str | None = _option(
        None,
        "The most distinct tokens of a step's batches that one pass of the backbone computes. "
        "Unset: as many as the largest batch has positions. auto finds what fits in memory, and "
        "0 gives each batch a pass of its own.",
    )
    share_prefixes: bool = _option(
        True,
        "Whether a causal model computes a prefix once for all rows of a pass that start with it. "
        "Under dropout they share its masks, if the loss is a library's sum over rows.",
    )


DEFAULTS = {entry.name: entry.default for entry in fields(Options)}


def option(args: Any, name: str) -> Any:
    """One of our options. Plain `TrainingArguments` get its default."""
    return getattr(args, name, DEFAULTS[name])


def is_set(args: Any, name: str) -> bool:
    return bool(option(args, name) != DEFAULTS[name])


def describe_options() -> str:
    lines = (
        f"    {own.name} (*optional*, defaults to `{own.default!r}`): {own.metadata['help']}"
        for own in fields(Options)
    )
    return "\n".join(["Args:", *lines])
