"""A report as text and as HTML. Column names come from users' files, and stay text in both."""

import shlex
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from ..planning.settings import Settings

_LEGEND = [
    "random: the stock Trainer. default: the plain swap. token_budget: the budget.",
    "useful share: real tokens ÷ what all ranks pay for, padding and waiting included.",
    "speed-up: an estimate from the useful share alone, not a measurement.",
    "drift: how much the mean row length varies between steps. repeat: batch-mates that meet",
    "again in the next epoch. peak: the costliest batch ÷ the budget.",
]
_SWAP = """from hf_samplers import SortishTrainer, SortishTrainingArguments

trainer = SortishTrainer(model, args, ...)  # in place of Trainer"""


@dataclass(frozen=True)
class Code:
    text: str


Part = str | Code | list[list[str]]  # a paragraph, code, or a table whose first line is the header
Page = list[Part]


def page(
    lengths: np.ndarray,
    columns: list[str],
    budget: float,
    layout: Settings,
    figures: dict[str, dict[str, float]],
    notes: list[str],
    arguments: dict[str, Any],
) -> Page:
    table = lengths.reshape(len(lengths), -1)
    distribution = [["lengths", "min", "median", "mean", "90%", "99%", "max"]]
    for name, column in zip(columns or ["length"] * table.shape[1], table.T, strict=True):
        least, median, most_of, nearly_all, most = np.percentile(column, [0, 50, 90, 99, 100])
        numbers = (least, median, column.mean(), most_of, nearly_all, most)
        distribution.append(
            [_shown(name), *(f"{number:,.1f}".removesuffix(".0") for number in numbers)]
        )
    strategies = [
        ["strategy", "useful share", "speed-up (estimate)", "steps", "drift", "repeat", "peak"]
    ]
    for name, own in figures.items():
        strategies.append(
            [
                name,
                f"{own['useful_share']:.1%}",
                f"{own['useful_share'] / figures['random']['useful_share']:.2f}×",
                f"{own['steps']:,}",
                f"{own['drift']:.0%}",
                f"{own['repeat']:.0%}",
                f"{own['peak']:.2f}",
            ]
        )
    setting = (
        f"One epoch at {layout.num_replicas} × {layout.accumulation_steps} (ranks × accumulation), "
        f"with a budget of {budget:,.15g} or {layout.batch_size:,} rows per batch:"
    )
    lines = "".join(f"    {name}={value!r},\n" for name, value in arguments.items())
    return [
        _plain_swap(figures, layout),
        _budget(figures, budget),
        f"{len(lengths):,} rows",
        distribution,
        setting,
        strategies,
        "\n".join(_LEGEND),
        *notes,
        "To paste, for the plain swap:",
        Code(_SWAP),
        f"For the suggested batches, set these too. As flags: {_flags(arguments)}",
        "Training arguments:",
        Code(f"SortishTrainingArguments(\n{lines})"),
    ]


def _plain_swap(figures: dict[str, dict[str, float]], layout: Settings) -> str:
    before, after = (figures[name]["useful_share"] for name in ("random", "default"))
    dealt = ". Ranks finish each step together" * (layout.num_replicas > 1)
    return (
        f"The plain swap: about {after / before:.1f}× as fast. Real tokens are {before:.0%} of "
        f"what the stock Trainer pays for, and {after:.0%} with SortishTrainer in its place. It "
        f"keeps the steps and the weights, and computes no padding{dealt}. This is an estimate, "
        "which holds where the trial at start-up accepts your model."
    )


def _budget(figures: dict[str, dict[str, float]], budget: float) -> str:
    swap, own = figures["default"], figures["token_budget"]
    return (
        f"What a budget of {budget:,.15g} adds: batches of even size, the costliest "
        f"{own['peak'] * budget:,.0f} where the plain swap's is {swap['peak'] * budget:,.0f}, in "
        f"{own['steps']:,} steps against {swap['steps']:,}. It runs at about "
        f"{own['useful_share'] / swap['useful_share']:.2f}× the plain swap's speed, and doesn't "
        "depend on the trial. It changes which rows make a step."
    )


def _flags(arguments: dict[str, Any]) -> str:
    words = []
    for name, value in arguments.items():
        words += [f"--{name}", *map(_shown, value if isinstance(value, list) else [str(value)])]
    return shlex.join(words)


def _shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def as_text(page: Page) -> str:
    def aligned(table: list[list[str]]) -> str:
        first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in table
        )

    def block(part: Part) -> str:
        if isinstance(part, Code):
            return part.text
        return part if isinstance(part, str) else aligned(part)

    return "\n\n".join(map(block, page))


def as_html(page: Page) -> str:
    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    def block(part: Part) -> str:
        if isinstance(part, Code):
            return f"<pre>{escape(part.text)}</pre>"
        if isinstance(part, str):
            return f"<p>{escape(part)}</p>"
        body = "".join(line(cells, "td") for cells in part[1:])
        return f"<table>{line(part[0], 'th')}{body}</table>"

    content = "".join(map(block, page))
    # The classes keep notebooks from reading dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'
