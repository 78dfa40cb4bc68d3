"""Give the outputs of a line, or of several groups, the shapes of the padded batch."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .packing import Packing, upload
from .verdict import Unfit

CACHES = ("cache", "past_key_values", "cache_params", "mems", "state")
# Takes an output's name and its values for the line, and gives the tensor to return.
Spread = Callable[[str, Tensor], Tensor]


class NoCache:
    """Stands where the padded run's cache would, so that tuples keep their order."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "This call skipped its padding and kept no cache. Pass use_cache=True to get one."
        )


def rebuilt(output: ModelOutput, values: dict[str, Any]) -> ModelOutput:
    declared = {field.name for field in fields(output)}
    result = type(output)(**{name: values[name] for name in values.keys() & declared})
    for name in values.keys() - declared:
        result[name] = values[name]
    return result


def assemble(
    outputs: list[Any], parts: list[Packing], whole: Packing, spread: Spread
) -> ModelOutput:
    """One output from those of `parts`, which hold the rows of `whole` from the longest down."""

    def line(values: list[Tensor]) -> Tensor:
        packed = [part.pack(value) for part, value in zip(parts, values, strict=True)]
        return torch.cat(packed) if len(packed) > 1 else packed[0]

    def join(name: str, values: list[Any]) -> Any:
        first = values[0]
        if first is None:
            return None
        if name in CACHES:
            return NoCache()
        if isinstance(first, tuple | list):
            return type(first)(join(name, list(each)) for each in zip(*values, strict=True))
        if isinstance(first, Tensor) and first.ndim >= 2:
            pairs = list(zip(parts, values, strict=True))
            if first.ndim == 2 and name == "pooler_output":
                return torch.cat(values)[upload(np.argsort(whole.order), first.device)]
            if first.ndim > 2 and all(v.shape[:2] == (p.rows, p.width) for p, v in pairs):
                return spread(name, line(values))
            if first.ndim == 2 and all(len(v) == p.rows * p.width for p, v in pairs):
                # A router's logits have rows and positions in one dimension.
                values = [v.unflatten(0, (p.rows, p.width)) for p, v in pairs]
                return spread(name, line(values)).flatten(0, 1)
        raise Unfit(f"the output `{name}` has no value for each token")

    if not isinstance(outputs[0], ModelOutput):
        raise Unfit("the trunk doesn't return a ModelOutput")
    joined = {name: join(name, [output[name] for output in outputs]) for name in outputs[0]}
    return rebuilt(outputs[0], joined)


class Watch:
    """The last guard: in the first backward passes, no gradient may reach a padded position."""

    def __init__(self, passes: int = 8) -> None:
        self._left = passes
        self._last: Packing | None = None

    def __call__(self, padded: Tensor, packing: Packing) -> Tensor:
        if padded.requires_grad and (self._left or packing is self._last):
            self._left -= packing is not self._last
            self._last = packing
            padded.register_hook(lambda gradient: self._check(gradient, packing))
        return padded

    @staticmethod
    def _check(gradient: Tensor | None, packing: Packing) -> None:
        if gradient is None:
            return
        cells = gradient.reshape(packing.rows, packing.width, -1)
        # An overflow under float16 leaves NaN, which is greater than nothing.
        reached = (cells.amax(dim=-1) > 0) | (cells.amin(dim=-1) < 0)
        if (reached & ~packing.on(gradient.device, "real")).any():
            raise RuntimeError(
                "The loss reads the model's output at padded positions, which were skipped. "
                'Mask them in the loss, or set skip_padding="off" (in a plain loop, leave out '
                "skip_padding)."
            )
