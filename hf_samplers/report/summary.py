"""`make_report`: measure the data, compare the strategies, and suggest settings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from ..base.validation import check_positive
from ..lengths.columns import DEFAULT_COLUMNS
from ..lengths.pairs import PAIRS
from ..planning import advice
from ..planning.settings import Settings
from ..planning.table import CostTable
from .compare import (
    Outcome,
    Sharing,
    at_random,
    budget_for_steps,
    plain_swap,
    planned,
    shared_prefixes,
    with_budget,
)
from .measuring import Measurement, measure
from .render import Report

_TRAINER_BATCH_SIZE = 8


def make_report(
    data: Any,
    max_tokens: float | None = None,
    *,
    batch_size: int | None = None,
    num_replicas: int = 1,
    accumulation_steps: int = 1,
    columns: str | Sequence[str] | None = None,
    max_length: float | None = None,
    tokenizer: Any = None,
) -> Report:
    """Estimate what the plain swap and a budget save on `data`, and suggest training arguments.

    Args:
        data (`datasets.Dataset`, `torch.utils.data.Dataset`, sequence or array):
            Lengths, anything that `read_lengths` reads, or with a `tokenizer` rows of text or
            chat. Rows stored with their padding are measured through their `attention_mask`.
        max_tokens (`float`, *optional*):
            The budget per batch and rank, padding included, in the lengths' unit. Defaults to
            the budget that keeps `batch_size`'s number of steps.
        batch_size (`int`, *optional*):
            Rows per batch and rank today. Defaults to the budget ÷ the mean length, or else to 8.
        num_replicas (`int`, *optional*, defaults to `1`):
            Data-parallel ranks.
        accumulation_steps (`int`, *optional*, defaults to `1`):
            Batches per rank in a step.
        columns (`str`, `list[str]` or `Callable`, *optional*):
            The length columns, or a function from a row to its length, as for `read_lengths`.
            With a `tokenizer`, also the text or chat columns to join.
        max_length (`float`, *optional*):
            Count longer rows as cut to this length, in the lengths' unit.
        tokenizer (`PreTrainedTokenizerBase`, `str` or path, *optional*):
            A tokenizer, or its name or folder. It measures rows that have no `input_ids`:
            `chosen` and `rejected` after their prompt, else `prompt` and `completion`, else
            `messages`, else `text`, else all text columns.
    """
    if isinstance(tokenizer, str | PathLike):
        tokenizer = _load_tokenizer(tokenizer)
    if max_length is not None:
        max_length = check_positive("max_length", max_length)
        max_length = int(max_length) if max_length.is_integer() else max_length
    measured = measure(data, columns, tokenizer, max_length)
    lengths, names = measured.real, measured.columns
    if not lengths.any():
        raise ValueError("Every row has length 0, so there is nothing to batch. Check the column.")
    by_rows = Settings(
        "sortish",
        batch_size=_default_batch_size(lengths, max_tokens) if batch_size is None else batch_size,
        num_replicas=num_replicas,
        accumulation_steps=accumulation_steps,
    )
    random = at_random(lengths, by_rows, measured.stored if measured.is_padded else None)
    notes, sharing = _notes_on_data(measured, random), Sharing()
    if measured.read_tokens:
        longest = int(max_length) if max_length else None
        sharing = shared_prefixes(random.plan, random.settings, measured.read_tokens, longest)
        notes.append(
            f"Shared prefixes: in the stock Trainer's steps, {1 - 1 / sharing.by_default:.0%} of "
            "the real tokens repeat the start of another sequence in their pass. The table "
            "leaves that saving out."
        )
    if max_tokens is None:
        max_tokens = budget_for_steps(lengths, by_rows, random.usage.steps)
        notes += [
            f"To stay nearest to the {random.usage.steps:,} steps of batch size "
            f"{by_rows.batch_size}: max_tokens_per_batch={max_tokens:.15g}.",
            "To keep its memory peak, in fewer steps: "
            f"max_tokens_per_batch={math.ceil(random.usage.costs.max())}.",
        ]
    by_budget = with_budget(by_rows, max_tokens)
    if not len(CostTable(lengths, by_budget).oversize):
        by_budget = replace(by_budget, oversize="error")
    outcomes = {
        "random": random,
        "default": plain_swap(lengths, by_rows),
        "token_budget": planned(lengths, by_budget),
        "sortish": planned(lengths, by_rows),
        "balanced": planned(lengths, replace(by_rows, strategy="balanced")),
    }
    suggested, advice_notes = _suggest(lengths, outcomes["token_budget"])
    arguments = advice.as_arguments(suggested)
    if len(names) > 1 or set(names) - {PAIRS, *DEFAULT_COLUMNS}:
        arguments["length_columns"] = names
    notes += advice_notes
    return Report(lengths, names, by_budget.budget, notes, arguments, outcomes, sharing)


def _load_tokenizer(name: str | PathLike[str]) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise ValueError(f"Can't load the tokenizer {str(name)!r}: {error}") from error


def _default_batch_size(lengths: np.ndarray, max_tokens: float | None) -> int:
    if max_tokens is None:
        return _TRAINER_BATCH_SIZE
    return max(
        1, round(check_positive("max_tokens", max_tokens) * len(lengths) / lengths.sum(dtype=float))
    )


def _notes_on_data(measured: Measurement, random: Outcome) -> list[str]:
    notes = list(measured.notes)
    if measured.columns == [PAIRS]:
        notes.append(
            "A row is a preference pair. As in training, its length is twice the prompt and the "
            "longer answer, since both answers are padded together."
        )
    if measured.is_padded:
        notes.append(
            "The rows are stored with their padding, and lengths are those of their attention "
            "mask. The plain swap skips that padding as it is. The figures of a budget, sortish "
            "and balanced hold once you tokenise with padding=False."
        )
    elif random.settings.batches_per_step == 1:
        notes.append("balanced equals random here: a step of one batch can't be split.")
    return notes


def _suggest(lengths: np.ndarray, budgeted: Outcome) -> tuple[Settings, list[str]]:
    """The settings to train with, and what the user should know about them."""
    settings, notes = budgeted.settings, []
    table = CostTable(lengths, settings)
    if advice.mixes_poorly(table, settings, budgeted.usage.drift):
        batch_size = max(1, round(len(lengths) / len(budgeted.plan)))
        settings = advice.better_mixed(table, settings) or advice.as_balanced(settings, batch_size)
        usage, table = planned(lengths, settings).usage, CostTable(lengths, settings)
        remedy = "a smaller budget and more accumulation" if settings.max_tokens else "random steps"
        notes.append(
            "A step has too few batches to mix short and long rows, which can raise the loss. So "
            f"the arguments below use {remedy}: {usage.steps:,} steps, useful share "
            f"{usage.useful_share:.1%}, drift {usage.drift:.0%}, and a costliest batch of "
            f"{usage.costs.max():,.0f}. For a causal language model there is another remedy: keep "
            f"{advice.format_arguments(advice.sizes(budgeted.settings))} and add "
            "batch_cost='sum'. With an ordinary collator, the budget then counts real tokens and "
            "each batch mixes lengths."
        )
    if len(table.oversize):
        notes.append(
            f"{table.describe_oversize()}. With oversize='alone' each is a batch by itself. "
            "Truncating them would keep the budget."
        )
    return settings, notes
