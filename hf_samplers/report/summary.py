"""The report: measured outcomes, and the settings that they suggest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..lengths.columns import DEFAULT_COLUMNS
from ..planning import advice
from ..planning.settings import Settings, positive
from ..planning.table import CostTable
from . import render
from .compare import Outcome, at_random, budget_for_steps, plain_swap, planned
from .measuring import measure
from .tokens import load_tokenizer

_TRAINER_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Prints as text, and shows as a table in a notebook."""

    lengths: np.ndarray
    columns: list[str]
    budget: float
    notes: list[str]
    arguments: dict[str, Any]  # for SortishTrainingArguments
    _outcomes: dict[str, Outcome]

    def to_dict(self) -> dict[str, dict[str, float]]:
        """For each strategy: `useful_share`, `drift`, `repeat`, `peak` and `steps`.

        `random` is the stock Trainer, and `default` is `SortishTrainer` with no options.
        """
        return {name: outcome.figures(self.budget) for name, outcome in self._outcomes.items()}

    def plot(self, path: str | Path | None = None) -> Any:
        """A Matplotlib figure of the lengths and the batches, saved to `path` if one is given."""
        try:
            from .plots import draw
        except ImportError as error:
            raise ImportError("Plots need Matplotlib: pip install matplotlib") from error
        figure = draw(self.lengths, self.columns, self._outcomes)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure

    def _page(self) -> render.Page:
        layout = self._outcomes["random"].settings
        return render.page(
            self.lengths,
            self.columns,
            self.budget,
            layout,
            self.to_dict(),
            self.notes,
            self.arguments,
        )

    def __repr__(self) -> str:
        return render.as_text(self._page())

    def _repr_html_(self) -> str:
        return render.as_html(self._page())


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
            `prompt` and `completion`, else `messages`, else `text`, else all text columns.
    """
    if isinstance(tokenizer, str | PathLike):
        tokenizer = load_tokenizer(tokenizer)
    limit = None if max_length is None else positive("max_length", max_length)
    measured = measure(data, columns, tokenizer, limit)
    lengths, names, notes = measured.real, measured.columns, list(measured.notes)
    if not lengths.any():
        raise ValueError("Every row has length 0, so there is nothing to batch. Check the column.")
    if batch_size is None and max_tokens is not None:
        batch_size = max(
            1, round(positive("max_tokens", max_tokens) * len(lengths) / lengths.sum(dtype=float))
        )
    rows = Settings(
        "sortish",
        batch_size=_TRAINER_BATCH_SIZE if batch_size is None else batch_size,
        num_replicas=num_replicas,
        accumulation_steps=accumulation_steps,
    )
    random = at_random(lengths, rows, measured.stored if measured.is_padded else None)
    budget = (
        budget_for_steps(lengths, rows, random.usage.steps) if max_tokens is None else max_tokens
    )
    budgeted = _with_budget(lengths, rows, budget)
    outcomes = {
        "random": random,
        "default": plain_swap(lengths, rows),
        "token_budget": planned(lengths, budgeted),
        "sortish": planned(lengths, rows),
        "balanced": planned(lengths, replace(rows, strategy="balanced")),
    }
    if measured.is_padded:
        notes.append(
            "The rows are stored with their padding, and lengths are those of their attention "
            "mask. The plain swap skips that padding as it is. The figures of a budget, sortish "
            "and balanced hold once you tokenise with padding=False."
        )
    elif rows.batches_per_step == 1:
        notes.append("balanced equals random here: a step of one batch can't be split.")
    if max_tokens is None:
        notes += [
            f"To stay nearest to the {random.usage.steps:,} steps of batch size {rows.batch_size}: "
            f"max_tokens_per_batch={budget:.15g}.",
            "To keep its memory peak, in fewer steps: "
            f"max_tokens_per_batch={math.ceil(random.usage.costs.max())}.",
        ]
    suggested, more_notes = _suggest(lengths, outcomes["token_budget"])
    arguments = advice.as_arguments(suggested)
    if names and (len(names) > 1 or names[0] not in DEFAULT_COLUMNS):
        arguments["length_columns"] = names
    return Report(lengths, names, budgeted.budget, notes + more_notes, arguments, outcomes)


def _with_budget(lengths: np.ndarray, rows: Settings, budget: float) -> Settings:
    settings = replace(
        rows, strategy="token_budget", batch_size=None, max_tokens=budget, oversize="alone"
    )
    return (
        settings
        if len(CostTable(lengths, settings).oversize)
        else replace(settings, oversize="error")
    )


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
            f"{advice.spelled(advice.sizes(budgeted.settings))} and add batch_cost='sum'. With an "
            "ordinary collator, the budget then counts real tokens and each batch mixes lengths."
        )
    if len(table.oversize):
        notes.append(
            f"{table.describe_oversize()}. With oversize='alone' each is a batch by itself. "
            "Truncating them would keep the budget."
        )
    return settings, notes
