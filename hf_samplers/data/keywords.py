"""The keywords that the batch samplers share."""

import inspect
import re
from dataclasses import replace
from typing import Any, TypeVar

from ..planning.settings import Settings

T = TypeVar("T", bound=type)

_DOCS = """
    num_replicas (`int`, *optional*): Data-parallel ranks. Unset: the job's, at first use.
    rank (`int`, *optional*): Yield this rank's batches. Unset: those of all ranks in turn.
    accumulation_steps (`int`, *optional*, defaults to 1): Batches per rank in a step.
    seed (`int`, *optional*, defaults to 0): The same on all ranks.
    shuffle (`bool`, *optional*, defaults to `True`): Whether the order is random.
    drop_last (`bool`, *optional*, defaults to `False`): Leave out rows that don't fill a step.
    max_batch_size (`int`, *optional*): The most rows in a batch.
    length_scales (`Sequence[float]`, *optional*): For each column, a factor to the budget's unit.
    length_tolerance (`float`, *optional*, defaults to 0.01): Lengths within this fraction count
        as equal.
    sort_window (`int`, *optional*): Regroup only within this many rows; 1 sorts nothing.
    max_row_length (`float`, *optional*): A longer row is oversize, as is one over the budget.
    oversize (`str`, *optional*, defaults to `"error"`): Or `"drop"` such rows, or run them
        `"alone"`.
    pad_to_multiple_of (`int`, *optional*, defaults to 1): What the collator rounds widths up to.
    cost (`str` or `Sequence[str]`, *optional*, defaults to `"padded"`): A batch costs rows ×
        longest row, or the `"sum"` of its lengths. One value for all length columns, or one each.
    quadratic_length (`float`, *optional*): With q, a length L costs L + L²/q, for attention.
    weights (`Sequence[float]`, *optional*): Draw rows in proportion to these.
    num_samples (`int`, *optional*): Rows that an epoch draws. Unset: as many as there are.
    replacement (`bool`, *optional*): Whether a row can be drawn twice. Unset: with weights, or
        when `num_samples` exceeds the rows.
    repeats (`float`, *optional*, defaults to 1): Copies of each drawn row, in different steps.
    mixture_column (`str` or `Sequence`, *optional*): Each row's source, for a mixture: the name of
        a column of the data set, or one label for each row.
    mixture_shares (`dict`, *optional*): Each source's relative share of an epoch's tokens.
    mixture_temperature (`float`, *optional*): With T, a source's share is in proportion to its
        tokens to the power 1/T.
    allow_fillers (`bool`, *optional*, defaults to `False`): Repeat a short row for a rank that
        has none, instead of raising.
"""
NAMES = re.findall(r"^    (\w+) \(", _DOCS, re.MULTILINE)


def documented(sampler: T) -> T:
    """Add the shared keywords to the `Args` at the end of a sampler's docstring."""
    sampler.__doc__ = inspect.cleandoc(sampler.__doc__ or "") + _DOCS
    return sampler


def applied(settings: Settings, options: dict[str, Any]) -> Settings:
    if unknown := [name for name in options if name not in (*NAMES, "max_shapes")]:
        raise TypeError(f"The sampler got an unexpected keyword argument {unknown[0]!r}.")
    if options.get("pad_to_multiple_of", 1) is None:  # as collators spell it
        options = {**options, "pad_to_multiple_of": 1}
    return replace(settings, **options)
