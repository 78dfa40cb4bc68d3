"""The report's pictures."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .compare import Outcome

_REAL, _PADDING, _WAITING = "#2b6cb0", "#f6ad55", "#e2e8f0"
_BATCHES, _STEPS, _LINE_STEPS = 8, 30, 300


def draw(lengths: np.ndarray, columns: list[str], outcomes: dict[str, Outcome]) -> Figure:
    figure = Figure(figsize=(16, 11), layout="constrained")
    top, rest = np.ravel(figure.subfigures(2, 1, height_ratios=[1, 4], squeeze=False))
    table = lengths.reshape(len(lengths), -1)
    _histogram(top.subplots(), table, columns)
    grid = rest.subplots(3, len(outcomes), sharey="row")
    for (name, outcome), (shapes, loads, means) in zip(outcomes.items(), grid.T, strict=True):
        draw_batches(shapes, table, outcome)
        shapes.set_title(f"{name}: {outcome.usage.useful_share:.0%} useful")
        _loads(loads, outcome)
        means.plot(outcome.usage.mean_lengths[:_LINE_STEPS], color=_REAL, linewidth=1)
        means.set(xlabel="step", title=f"drift {outcome.usage.drift:.0%}")
    for axes, label in zip(grid[:, 0], ("length", "ranks' load", "mean row length"), strict=True):
        axes.set_ylabel(label)
        axes.set_ylim(bottom=0)
    keys = {"real tokens": _REAL, "padding": _PADDING, "waiting for the slowest rank": _WAITING}
    handles = [Patch(color=color, label=label) for label, color in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _histogram(axes: Any, table: np.ndarray, columns: list[str]) -> None:
    axes.hist(
        table, bins=100, histtype="stepfilled", alpha=0.8 if table.shape[1] == 1 else 0.5, log=True
    )
    axes.set_xlabel(" and ".join(map(repr, columns)) or "length", parse_math=False)
    axes.set(ylabel="rows", title="Lengths")


def draw_batches(axes: Any, table: np.ndarray, outcome: Outcome) -> None:
    """A few batches as rectangles of rows × longest row, from the widest to the narrowest."""
    usage, left = outcome.usage, 0
    real = np.flatnonzero(usage.rows)
    by_width = real[
        np.argsort(-usage.costs.ravel()[real] / usage.rows.ravel()[real], kind="stable")
    ]
    picks = np.unique(((np.arange(_BATCHES) + 0.5) / _BATCHES * len(real)).astype(int))
    gap = max(1, usage.rows.ravel()[real].mean() / 6)
    for index in by_width[picks]:
        rows = table[outcome.plan.batch(index)]
        edges = left + np.arange(len(rows) + 1)
        if outcome.settings.cost == "padded":
            width = usage.costs.flat[index] / len(rows)
            axes.stairs([width], edges[[0, -1]], fill=True, color=_PADDING)
        axes.stairs(np.sort(rows.sum(axis=1))[::-1], edges, fill=True, color=_REAL)
        left = edges[-1] + gap
    axes.set(xlabel=f"the rows of {len(picks)} batches", xticks=[])


def _loads(axes: Any, outcome: Outcome) -> None:
    """A bar for each rank in each step: its real tokens, its padding, and its wait."""
    ranks = outcome.usage.loads.shape[1]
    steps = max(2, min(_STEPS, 64 // ranks))
    loads, tokens = outcome.usage.loads[:steps], outcome.usage.tokens.sum(axis=1)[:steps]
    places = (
        np.arange(len(loads))[:, None] + (np.arange(ranks) + 0.5) / ranks * 0.85 - 0.425
    ).ravel()
    slowest = np.repeat(loads.max(axis=1), ranks)
    for heights, color in ((slowest, _WAITING), (loads.ravel(), _PADDING), (tokens.ravel(), _REAL)):
        axes.bar(places, heights, width=0.85 / ranks, color=color)
    axes.set_xlabel("step, with a bar per rank")
