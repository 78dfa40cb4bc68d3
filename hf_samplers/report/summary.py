"""The report: measured outcomes, and the settings that they suggest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..lengths.columns import DEFAULT_COLUMNS
from ..lengths.ruler import Ruler
from ..planning import advice
from ..planning.settings import Settings, positive
from ..planning.table import Table
from . import render
from .compare import Outcome, at_random, budget_for_steps, planned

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
        """For each strategy: `useful_share`, `drift`, `repeat`, `peak` and `steps`."""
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
) -> Report:
    """Compare random batching with each strategy on `data`, and suggest training arguments.

    Args:
        data: Lengths, or anything that `read_lengths` reads.
        max_tokens: The budget. Unset: the one that keeps `batch_size`'s number of steps.
        batch_size: Rows per batch and rank today. Unset: the budget ÷ the mean length, or 8.
        num_replicas: Data-parallel ranks.
        accumulation_steps: Batches per rank in a step.
        columns: As for `read_lengths`.
        max_length: Count longer rows as cut to this length.
    """
    lengths, names = Ruler.of(columns).dataset(data)
    if max_length is not None:
        limit = positive("max_length", max_length)
        lengths = np.minimum(lengths, int(limit) if limit.is_integer() else limit)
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
    random, notes = at_random(lengths, rows), []
    if max_tokens is None:
        max_tokens = budget_for_steps(lengths, rows, random.usage.steps)
        peak = math.ceil(random.usage.costs.max())
        notes += [
            f"To keep the {random.usage.steps:,} steps of batch size {rows.batch_size}: "
            f"max_tokens_per_batch={max_tokens:.15g}.",
            f"To keep its memory peak, in fewer steps: max_tokens_per_batch={peak}.",
        ]
    budgeted = replace(
        rows, strategy="token_budget", batch_size=None, max_tokens=max_tokens, oversize="alone"
    )
    table = Table(lengths, budgeted)
    if len(table.oversize):
        notes.append(
            f"{table.describe_oversize()}. Here each runs alone; "
            "truncating them would keep the budget."
        )
    else:
        budgeted = replace(budgeted, oversize="error")
    outcomes = {
        "random": random,
        "token_budget": planned(lengths, budgeted),
        "sortish": planned(lengths, rows),
        "balanced": planned(lengths, replace(rows, strategy="balanced")),
    }
    suggested = budgeted
    if advice.mixes_poorly(table, budgeted, outcomes["token_budget"].usage.drift):
        suggested = advice.better_mixed(table, budgeted) or advice.as_balanced(rows, rows.most_rows)
        notes.append(
            "A step has too few batches to mix short and "
            "long rows, which can raise the loss. The arguments below keep the step's size, with "
            "a smaller budget or batch size and more accumulation."
        )
    arguments = advice.as_arguments(suggested)
    if names and (len(names) > 1 or names[0] not in DEFAULT_COLUMNS):
        arguments["length_columns"] = names
    return Report(lengths, names, budgeted.budget, notes, arguments, outcomes)
