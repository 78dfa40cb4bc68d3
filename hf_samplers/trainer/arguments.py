"""Our options, as training arguments."""

import inspect
import math
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from ..loading.units import LOSS_UNITS
from ..planning.settings import STRATEGIES, Settings, choice, positive
from ..samplers.job import processes_per_replica
from ..samplers.stream import NEED_A_TABLE

# Training arguments that are sampler keywords under another name, or the same.
_KEYWORDS = {
    "max_batch_size": "max_batch_size",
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
}


def _option(default: Any, text: str, choices: Any = None) -> Any:
    return field(
        default=default, metadata={"help": text, **({"choices": choices} if choices else {})}
    )


@dataclass
class SortishArgumentsMixin:
    """Adds our options to any `TrainingArguments` class. Name it first among the bases."""

    batching_strategy: str | None = _option(
        None,
        "How rows become batches. Unset: token_budget if a budget is set, else sortish.",
        STRATEGIES,
    )
    max_tokens_per_batch: float | None = _option(
        None,
        "The budget: the most that one rank's batch may cost, padding included, in the unit of the "
        "lengths (tokens, frames or seconds). token_budget ignores per_device_train_batch_size.",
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
    batch_cost: str | None = _option(
        None,
        "padded: a batch costs rows × longest row, in tokens. sum: its tokens added up. Unset: sum "
        "for a padding-free collator, else padded.",
        ("padded", "sum"),
    )
    quadratic_length: float | None = _option(
        None,
        "With this set to q tokens, a row of length L costs L + L²/q, to allow for attention.",
    )
    weight_column: str | None = _option(
        None, "A column of numbers. Rows are drawn in proportion to them."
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
        "unweighted. auto goes by the model's class.",
        LOSS_UNITS,
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A class that only joins its bases would otherwise inherit our __init__, without theirs.
        if not inspect.get_annotations(cls) and "__init__" not in vars(cls):
            dataclass(cls)

    def __post_init__(self) -> None:
        if isinstance(self.length_columns, str):
            self.length_columns = [self.length_columns]
        choice("loss_unit", self.loss_unit, LOSS_UNITS)
        for name in ("max_tokens_per_batch", "eval_max_tokens_per_batch", "tokens_per_step"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))
        if self.batching_strategy is not None:
            choice("batching_strategy", self.batching_strategy, STRATEGIES)
        training_settings(self)
        super().__post_init__()  # type: ignore[misc]
        self._derive_accumulation()

    def _derive_accumulation(self: Any) -> None:
        if self.tokens_per_step is None:
            return
        if strategy_of(self) != "token_budget":
            raise ValueError(
                "tokens_per_step needs the token_budget strategy. Set max_tokens_per_batch, and "
                "leave batching_strategy unset."
            )
        ranks = self.world_size // processes_per_replica(self.parallelism_config)
        derived = accumulation_for(self, ranks)
        if self.gradient_accumulation_steps not in (1, derived):
            raise ValueError(
                f"tokens_per_step={self.tokens_per_step:.15g} means accumulation {derived}, but "
                f"gradient_accumulation_steps={self.gradient_accumulation_steps}. Set only one."
            )
        self.gradient_accumulation_steps = derived


@dataclass
class SortishTrainingArguments(SortishArgumentsMixin, TrainingArguments):
    """`TrainingArguments` with the options of `SortishTrainer`."""


@dataclass
class SortishSeq2SeqTrainingArguments(SortishArgumentsMixin, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` with the options of `SortishSeq2SeqTrainer`."""


_DEFAULTS = {entry.name: entry.default for entry in fields(SortishArgumentsMixin)}


def option(args: Any, name: str) -> Any:
    """One of our options. Plain `TrainingArguments` get its default."""
    return getattr(args, name, _DEFAULTS[name])


def strategy_of(args: Any) -> str:
    if option(args, "batching_strategy") is not None:
        return str(args.batching_strategy)
    if option(args, "max_tokens_per_batch") is not None:
        return "token_budget"
    return "balanced" if args.train_sampling_strategy == "batch_rebalance" else "sortish"


def accumulation_for(args: Any, ranks: int) -> int:
    return math.ceil(args.tokens_per_step / (args.max_tokens_per_batch * ranks) - 1e-9)


def sampler_keywords(args: Any) -> dict[str, Any]:
    """The keywords that the arguments set, leaving out those at their defaults."""
    keywords = {
        keyword: option(args, name)
        for name, keyword in _KEYWORDS.items()
        if option(args, name) != _DEFAULTS[name]
    }
    return {
        **keywords,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "shuffle": args.train_sampling_strategy != "sequential",
        "drop_last": args.dataloader_drop_last,
    }


def needing_a_table(args: Any) -> list[str]:
    """The options in use that need all rows at once."""
    draws = ["weight_column", *(name for name in _KEYWORDS if _KEYWORDS[name] in NEED_A_TABLE)]
    strategy = ["The balanced strategy"] if strategy_of(args) == "balanced" else []
    return strategy + [name for name in draws if option(args, name) != _DEFAULTS[name]]


def training_settings(args: Any) -> Settings:
    """Raises for values out of range and for settings that contradict each other."""
    strategy = strategy_of(args)
    rows = None if strategy == "token_budget" else args.per_device_train_batch_size
    return Settings(strategy, option(args, "max_tokens_per_batch"), rows, **sampler_keywords(args))


def evaluation_settings(args: Any, training_budget: float | None) -> Settings:
    training = training_settings(args)
    budget = option(args, "eval_max_tokens_per_batch") or training_budget
    rows = min(args.per_device_eval_batch_size, training.max_batch_size or math.inf)
    kept = ("max_batch_size", "length_scales", "max_row_length", "cost", "quadratic_length", "seed")
    return Settings(
        "token_budget" if budget else "sortish",
        budget,
        None if budget else int(rows),
        shuffle=False,
        # A dropped row would leave a gap among the predictions.
        oversize="error" if training.oversize == "error" else "alone",
        **{name: getattr(training, name) for name in kept},
    )
