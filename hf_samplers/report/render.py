"""A report as text and as HTML. Column names come from users' files, and stay text in both."""

import shlex
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from .compare import Outcome, Sharing

Figures = dict[str, dict[str, float]]  # by strategy and metric

_NOTICEABLE = 1.05  # a gain
_CELLS = "{useful_share:.1%} {speed_up:.2f}× {steps:,} {drift:.0%} {repeat:.0%} {peak:.2f}"
_LEGEND = """random: the stock Trainer. default: the plain swap. token_budget: the budget.
useful share: real tokens ÷ what all ranks pay for, padding and waiting included.
speed-up: an estimate from the useful share alone, not a measurement.
drift: how much the mean row length varies between steps. repeat: rows of a batch that
meet again in the next epoch. peak: the costliest batch ÷ the budget."""
_SWAP = """from hf_samplers import SortishTrainer, SortishTrainingArguments

trainer = SortishTrainer(model, args, ...)  # in place of Trainer"""


@dataclass(frozen=True)
class Code:
    text: str


Table = list[list[str]]  # its first row is the header
Block = str | Code | Table


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Prints as text, and shows as a table in a notebook."""

    lengths: np.ndarray
    columns: list[str]
    budget: float
    notes: list[str]
    arguments: dict[str, Any]  # for SortishTrainingArguments
    _outcomes: dict[str, Outcome]
    _sharing: Sharing

    def to_dict(self) -> Figures:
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

    def __repr__(self) -> str:
        return "\n\n".join(map(_as_text, self._blocks()))

    def _repr_html_(self) -> str:
        content = "".join(map(_as_html, self._blocks()))
        # The classes keep notebooks from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def _blocks(self) -> list[Block]:
        figures, stock = self.to_dict(), self._outcomes["random"].settings
        arguments = "".join(f"    {name}={value!r},\n" for name, value in self.arguments.items())
        return [
            _plain_swap(figures, stock.num_replicas, self._sharing),
            _budget(figures, self.budget),
            f"{len(self.lengths):,} rows",
            _distribution(self.lengths, self.columns),
            f"One epoch at {stock.num_replicas} × {stock.accumulation_steps} (ranks × accumulation)"
            f", with a budget of {self.budget:,.15g} or {stock.batch_size:,} rows per batch:",
            _strategies(figures),
            _LEGEND,
            *self.notes,
            "To paste, for the plain swap:",
            Code(_SWAP),
            f"For the suggested batches, set these too. As flags: {_flags(self.arguments)}",
            "Training arguments:",
            Code(f"SortishTrainingArguments(\n{arguments})"),
        ]


def _distribution(lengths: np.ndarray, columns: list[str]) -> Table:
    by_column = lengths.reshape(len(lengths), -1).T
    table = [["lengths", "min", "median", "mean", "90%", "99%", "max"]]
    for name, column in zip(columns or ["length"] * len(by_column), by_column, strict=True):
        least, median, *tail = np.percentile(column, [0, 50, 90, 99, 100])
        numbers = (least, median, column.mean(), *tail)
        table.append([_shown(name), *(f"{number:,.1f}".removesuffix(".0") for number in numbers)])
    return table


def _strategies(figures: Figures) -> Table:
    table = [
        ["strategy", "useful share", "speed-up (estimate)", "steps", "drift", "repeat", "peak"]
    ]
    for name, own in figures.items():
        speed_up = own["useful_share"] / figures["random"]["useful_share"]
        table.append([name, *(cell.format(speed_up=speed_up, **own) for cell in _CELLS.split())])
    return table


def _plain_swap(figures: Figures, ranks: int, sharing: Sharing) -> str:
    before, after = (figures[name]["useful_share"] for name in ("random", "default"))
    balance = " Ranks finish each step together." if ranks > 1 else ""
    gain, more = after / before, ""
    if sharing.by_default > _NOTICEABLE:
        more = f", and {gain * sharing.by_default:.1f}× in a causal model, which shares prefixes"
    if sharing.in_one_pass > _NOTICEABLE * sharing.by_default:
        more += (
            f". With max_tokens_per_pass={sharing.room}, if that fits in memory, a causal model "
            f"is {gain * sharing.in_one_pass:.1f}× as fast"
        )
    return (
        f"The plain swap: about {gain:.1f}× as fast{more}. Real tokens are {before:.0%} of "
        f"what the stock Trainer pays for, and {after:.0%} with SortishTrainer in its place. It "
        f"keeps the steps and the weights, and computes no padding.{balance} This is an estimate, "
        "which holds if the trainer's checks find that your model can run without its padding."
    )


def _budget(figures: Figures, budget: float) -> str:
    swap, own = figures["default"], figures["token_budget"]
    return (
        f"What a budget of {budget:,.15g} adds: batches of even size, the costliest "
        f"{own['peak'] * budget:,.0f} where the plain swap's is {swap['peak'] * budget:,.0f}, in "
        f"{own['steps']:,} steps against {swap['steps']:,}. It runs at about "
        f"{own['useful_share'] / swap['useful_share']:.2f}× the plain swap's speed, and doesn't "
        "depend on those checks. It changes which rows make a step."
    )


def _flags(arguments: dict[str, Any]) -> str:
    words = []
    for name, value in arguments.items():
        words += [f"--{name}", *map(_shown, value if isinstance(value, list) else [str(value)])]
    return shlex.join(words)


def _shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def _as_text(block: Block) -> str:
    if isinstance(block, Code):
        return block.text
    if isinstance(block, str):
        return block
    first, *others = (max(map(len, column)) for column in zip(*block, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in block
    )


def _as_html(block: Block) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    if isinstance(block, Code):
        return f"<pre>{escape(block.text)}</pre>"
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    body = "".join(row(cells, "td") for cells in block[1:])
    return f"<table>{row(block[0], 'th')}{body}</table>"
