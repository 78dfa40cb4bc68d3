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
from .step import Batch, Step

Collator = Callable[[list[Any]], Any]

_WIDER = (
    "The length column may be stale, the collator may pad to a fixed length or to a multiple that "
    "it doesn't declare as pad_to_multiple_of, or rows grew after they were measured, as under a "
    "random transform. Make the lengths count the most that the model receives."
)
_ROUNDING = 1 + 1e-9  # of sums of scaled lengths
_MORE_ROWS = "It adds rows. If it makes k of each, set length_scales=[k]."


@dataclass(frozen=True)
class CollatorPadding:
    """How a collator pads the rows of a batch."""

    flattens: bool  # into one packed sequence, with no padding between them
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
        """Allow for the rounding. A row's length may stand for `copies` rows of the batch."""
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
            columns = _columns(batch, step.columns, settings, self.skips_padding)
            message = next(filter(None, (column.surprise() for column in columns)), None)
            if message is None:
                continue
            planned = sum(column.planned_cost() for column in columns)
            returned = sum(column.returned_cost() for column in columns)
            # A row that runs alone is over the budget by plan.
            if planned <= settings.budget * _ROUNDING < returned:
                return (
                    f"A batch exceeds the budget of {settings.budget:.15g}: it costs "
                    f"{returned:.10g}. {message}"
                )
            if not self._warned:
                self._warned = True
                warnings.warn(message, stacklevel=3)
        return None


@dataclass(frozen=True, eq=False)
class _Column:
    """One length column of a batch, and the tensor that the collator made for it."""

    settings: Settings
    lengths: np.ndarray  # as planned, in the tensor's entries
    scale: float  # from those entries to the budget's unit
    is_summed: bool
    skips_padding: bool
    key: str
    tensor: torch.Tensor | None  # None where no tensor shows the column's size
    mask: torch.Tensor | None  # of the same shape

    @property
    def _planned_shape(self) -> tuple[int, int]:
        if self.is_summed:
            return 1, math.ceil(self.lengths.sum())
        return len(self.lengths), math.ceil(self.lengths.max())

    def surprise(self) -> str | None:
        """What to tell the user, if the tensor is larger than planned."""
        tensor, planned = self.tensor, self._planned_shape
        if tensor is not None and self.is_summed and self.skips_padding:
            tensor = None if self.mask is None else self.mask[self.mask != 0][None]
        if tensor is None or tensor.numel() <= math.prod(planned):
            return None
        found = (
            f"The collator returned {self.key} of shape {tuple(tensor.shape)}, where the lengths "
            f"predicted {planned}."
        )
        if tensor[0].numel() > planned[1]:
            return f"{found} {_WIDER}"
        if len(tensor) <= len(self.lengths):
            return (
                f'The collator pads {self.key} to shape {tuple(tensor.shape)}, but the cost "sum" '
                f"counts only its {planned[1]} real tokens. Unless the model strips the padding, "
                'use the cost "padded" or a padding-free collator.'
            )
        if self.settings.max_tokens and self.scale * len(self.lengths) < len(tensor):
            return f"{found} {_MORE_ROWS}"
        return None

    def planned_cost(self) -> float:
        sizes = self.lengths if self.is_summed else np.full(*self._planned_shape)
        return float(cost.with_attention(sizes * self.scale, self.settings).sum())

    def returned_cost(self) -> float:
        if self.tensor is None:
            return self.planned_cost()
        sizes, scale = self._returned_sizes(self.tensor), self.scale
        if scale > 1 and len(self.tensor) != len(self.lengths):
            # The scale may be there to allow for these very rows, which must not count twice.
            scale /= np.clip(sizes.sum() / max(1, math.prod(self._planned_shape)), 1, scale)
        return float(cost.with_attention(sizes * scale, self.settings).sum())

    def _returned_sizes(self, tensor: torch.Tensor) -> np.ndarray:
        """The entries that count, for each row."""
        if self.is_summed:
            if len(tensor) == 1 and self.lengths.any():  # packed: the rows share it as planned
                return self.lengths * (tensor.numel() / self.lengths.sum())
            if self.mask is not None:
                return self.mask.flatten(1).count_nonzero(dim=1).numpy(force=True)
            if len(tensor) == len(self.lengths):
                return self.lengths  # nothing tells its padding from its tokens
        return np.full(len(tensor), math.prod(tensor.shape[1:]))


def _columns(
    batch: Batch, names: list[str], settings: Settings, skips_padding: bool
) -> list[_Column]:
    """Empty where the lengths say nothing of the tensors' sizes, as seconds don't."""
    inputs, lengths = batch.inputs, batch.lengths
    if batch.widths is not None:
        lengths = np.broadcast_to(batch.widths, lengths.shape)
    if not isinstance(inputs, Mapping) or lengths.dtype.kind != "i":
        return []
    is_single = lengths.shape[1] == 1
    if is_single and not names:
        names = ["input_ids"]
    scales = settings.length_scales or (1,) * lengths.shape[1]
    padded = cost.padded(lengths, settings).astype(np.float64)
    columns = []
    for number, key in enumerate(names):
        entries = 1.0  # for each unit of length
        if is_single and key not in inputs and "duration" not in key:
            # A column of numbers counts the tokens, once it is scaled.
            key, entries = "input_ids", max(scales[number], 1)
        tensor = _sized_tensor(inputs, key, len(lengths))
        column = _Column(
            settings,
            lengths=padded[:, number] * entries,
            scale=scales[number] / entries,
            is_summed=settings.cost_of(number) == "sum",
            skips_padding=skips_padding,
            key=key,
            tensor=tensor,
            mask=_mask_of(inputs, key, tensor),
        )
        columns.append(column)
    return columns


def _sized_tensor(inputs: Mapping[str, Any], key: str, rows: int) -> torch.Tensor | None:
    """The tensor, if it has an entry for each unit of length. Features have several."""
    tensor = tensor_in(inputs, key)
    if tensor is None or tensor.ndim < 2:
        return None
    has_features = tensor.is_floating_point() and (tensor.ndim > 2 or len(tensor) != rows)
    return None if has_features else tensor


def _mask_of(inputs: Mapping[str, Any], key: str, tensor: Any) -> torch.Tensor | None:
    mask = tensor_in(inputs, "attention_mask")
    if mask is None or tensor is None or key == "labels":
        return None
    return mask if mask.shape == tensor.shape else None
