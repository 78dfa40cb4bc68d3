"""What a collator does to a batch's size, and running one so that it repeats after a resume."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..base.kinds import is_a
from ..batch import tensor_in
from ..planning import cost
from ..planning.settings import Settings
from .step import Step

Collator = Callable[[list[Any]], Any]

_WIDER = (
    "The length column may be stale, the collator may pad to a fixed length or to a multiple that "
    "it doesn't declare as pad_to_multiple_of, or rows grew after they were measured, as under a "
    "random transform. Make the lengths count the most that the model receives."
)
_MORE_ROWS = "It adds rows. If it makes k of each, set length_scales=[k]."


@dataclass(frozen=True)
class CollatorPadding:
    """How a collator lays rows out."""

    flattens: bool  # into one line, with no padding between them
    multiple: int  # that it rounds widths up to

    @classmethod
    def of(cls, collator: Any) -> "CollatorPadding":
        flattens = is_a(collator, "transformers.data.data_collator", "DataCollatorWithFlattening")
        multiple = getattr(collator, "pad_to_multiple_of", None)
        return cls(
            flattens or getattr(collator, "padding_free", False) is True,
            multiple if isinstance(multiple, int) and multiple > 0 else 1,
        )

    def fitted(self, settings: Settings, in_tokens: bool, copies: int = 1) -> Settings:
        """Allow for the rounding. A row's length may stand for `copies` lines of the batch."""
        # Seconds aren't rounded, and a sampler that was told a multiple keeps it.
        if not in_tokens or self.multiple == 1 or settings.pad_to_multiple_of > 1:
            return settings
        if not self.flattens:
            return replace(settings, pad_to_multiple_of=self.multiple * copies)
        # It rounds the whole batch up, not each row.
        budget = settings.max_tokens
        if budget is None or settings.cost != "sum":
            return settings
        return replace(settings, max_tokens=budget // self.multiple * self.multiple or budget)


def on_global_generators(collator: Collator) -> Collator:
    """A masking collator with a seed keeps a generator that no checkpoint saves: take it away."""
    if hasattr(collator, "data_collator"):  # Trainer's wrapper, which removes columns
        wrapper: Any = copy.copy(collator)
        wrapper.data_collator = on_global_generators(wrapper.data_collator)
        return wrapper
    if getattr(collator, "seed", None) is None or not hasattr(collator, "create_rng"):
        return collator
    unseeded: Any = copy.copy(collator)
    unseeded.seed = unseeded.generator = None
    return unseeded


class BudgetCheck:
    """Compares what the collator returned with what the plan allowed for."""

    def __init__(self) -> None:
        self._warned = False
        self.skips_padding = False  # whether memory follows the real tokens

    def broken_budget(self, step: Step, settings: Settings) -> str | None:
        """The error, if a batch exceeds the budget. One that is only larger warns, once."""
        if settings.stock_steps:
            return None  # these plan no size
        for batch in step.batches:
            inputs = _real_tokens(batch.inputs) if self._counts_real(settings) else batch.inputs
            lengths = batch.lengths
            if batch.widths is not None:
                lengths = np.broadcast_to(batch.widths, lengths.shape)
            found = _larger_than_planned(inputs, lengths, step.columns, settings)
            if found is None:
                continue
            message, broke_budget = found
            if broke_budget:
                return f"A batch exceeds the budget of {settings.budget:.15g}. {message}"
            if not self._warned:
                self._warned = True
                warnings.warn(message, stacklevel=3)
        return None

    def _counts_real(self, settings: Settings) -> bool:
        return self.skips_padding and settings.cost == "sum"


def _real_tokens(inputs: Any) -> Any:
    """The batch as a model that skips its padding sees it: one line."""
    mask = tensor_in(inputs, "attention_mask")
    return inputs if mask is None else {"input_ids": mask[mask != 0][None]}


def _larger_than_planned(
    inputs: Any, lengths: np.ndarray, columns: list[str], settings: Settings
) -> tuple[str, bool] | None:
    """If a collated tensor outgrew its rows' `lengths`: what to say, and if it broke the budget."""
    if not isinstance(inputs, Mapping) or lengths.dtype.kind != "i":
        return None
    padded = cost.padded(lengths, settings)
    scales = settings.length_scales or (1,) * lengths.shape[1]
    for k, name in enumerate(columns or ["input_ids"] * (lengths.shape[1] == 1)):
        # A number column stands for the tokens, once it is scaled.
        stands_in = name not in inputs and lengths.shape[1] == 1 and "duration" not in name
        key, unit = ("input_ids", max(scales[k], 1)) if stands_in else (name, 1)
        tensor = inputs.get(key)
        if (
            not torch.is_tensor(tensor)
            or tensor.ndim < 2
            or (tensor.is_floating_point() and (tensor.ndim > 2 or len(tensor) != len(lengths)))
        ):
            continue
        column = padded[:, k].astype(np.float64) * unit
        planned = (
            (1, math.ceil(column.sum()))
            if settings.cost_of(k) == "sum"
            else (len(column), math.ceil(column.max()))
        )
        excess = tensor.numel() - math.prod(planned)
        if excess <= 0:
            continue
        fits_width = tensor[0].numel() <= planned[1]
        if fits_width and settings.cost_of(k) == "sum" and len(tensor) == len(column):
            # No error, since some models strip the padding themselves.
            return (
                f'The collator pads {key} to shape {tuple(tensor.shape)}, but the cost "sum" '
                f"counts only its {planned[1]} real tokens. Unless the model strips the padding, "
                'use the cost "padded" or a padding-free collator.',
                False,
            )
        (price,), _ = cost.batch_costs(
            cost.widths(lengths, settings), np.array([0, len(lengths)]), settings.cost
        )
        broke_budget = bool(price <= settings.budget < price + excess * scales[k] / unit)
        found = f"The collator returned {key} of shape {tuple(tensor.shape)}, where the lengths "
        found += f"predicted {planned}."
        if not fits_width:
            return f"{found} {_WIDER}", broke_budget
        if settings.max_tokens and scales[k] * len(column) < len(tensor):
            return f"{found} {_MORE_ROWS}", price * len(tensor) / len(column) > settings.budget
    return None
